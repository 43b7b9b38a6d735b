import shutil
from dataclasses import replace

import pytest
import torch

from fedlpl import InputError
from fedlpl.audit.auditor import audit
from fedlpl.config.commands import AuditSettings
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.proofs import Footprint
from fedlpl.defenses.registry import parse_defense
from fedlpl.results.guarantees import PrivacyQuestion
from fedlpl.sharing.view import RoundView
from fedlpl.sharing.ways import Gradients, Inference
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol

PLAN = Plan(Gradients(), 10, 100, 1, 32, 1000, 2000)


def test_a_plus_in_a_number_or_a_path_joins_nothing(tmp_path, root):
    (tmp_path / "c++").mkdir()
    path = shutil.copy(root / "strategies/plugin.py", tmp_path / "c++" / "my+ldp.py")
    spec = f"noise:scale=1e+2+{path}:BoxLaplace:epsilon=+3 + {path}:BoxLaplace+ldp:epsilon=1E+1"
    noise, first, second, ldp = parse_defense(spec).links
    assert (noise.scale, first.epsilon, second.epsilon, ldp.epsilon) == (100, 3, 1, 10)


def test_a_leading_plus_continues_the_defense_before(scenario_of):
    scenario = scenario_of(rows=2000, defense=["none", "topk", "+ldp", "+secagg"])
    assert list(scenario.defenses) == ["none", "topk+ldp+secagg"]
    assert scenario.defenses["topk+ldp+secagg"].at_server.hides_single_messages


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("+ldp", "a defense on each side"),
        ("topk+", "a defense on each side"),
        ("topk+lpd", "in lpd, no defense is called"),
        ("none+ldp", "leave it out"),
        ("ldp+maxent:hide=sex", "put maxent:hide=sex first"),
        ("topk+dp-sgd", "put dp-sgd first"),
        ("secagg+ldp", "put ldp first"),
        ("central-dp+secagg", "each decide what the server does"),
        ("ldp+rr", "keep one"),
        ("dp-sgd+dp-sgd", "the same defense"),
        ("grad:hide=sex+grad:hide=race", "hide=sex/race"),
        ("dp-sgd+leace:hide=sex", "voids the guarantee"),
    ],
)
def test_a_chain_without_meaning_is_refused(spec, words):
    with pytest.raises(InputError, match=words) as caught:
        parse_defense(spec)
    assert len(caught.value.problems) == 1


@pytest.mark.parametrize("spec", ["topk+ldp", "ldp+sign", "maxent:hide=sex+ldp+secagg"])
def test_a_local_guarantee_holds_whatever_comes_before_or_after(spec):
    chained, alone = (parse_defense(each).privacy(PLAN, []) for each in (spec, "ldp"))
    assert chained.guarantees == alone.guarantees
    asked = PrivacyQuestion("message"), Footprint.of_messages(1)
    assert chained.gain_bits(*asked) == alone.gain_bits(*asked) == pytest.approx(0.2606, abs=1e-4)


def test_central_dp_still_lists_what_the_server_sees_unless_that_is_private():
    assert parse_defense("topk+central-dp").privacy(PLAN, []).unprotected
    private = parse_defense("ldp+central-dp").privacy(PLAN, [])
    assert not private.unprotected
    assert [each.unit for each in private.guarantees] == ["message", "message", "client"]


def test_censoring_with_dp_sgd_spends_what_dp_sgd_does(simulate):
    specs = ["dp-sgd", "maxent:hide=sex+dp-sgd", "dp-sgd+maxent:hide=sex"]
    alone, one, other = simulate(rows=2000, defense=specs, sensitive="none", rounds=3).runs
    assert one.guarantees == alone.guarantees != []
    assert one.model_sha256 == other.model_sha256 != alone.model_sha256
    assert one.settings["links"][1]["noise"] == 1


def test_the_noise_of_a_chain_is_what_its_last_link_leaves():
    def noise(spec, plan=PLAN):
        return parse_defense(spec).gradient_noise(plan)

    assert noise("dp-sgd+secagg") == noise("dp-sgd")
    assert noise("topk+ldp") == pytest.approx(noise("ldp"), rel=0.03)
    assert noise("ldp+sign") == pytest.approx(2000**-0.5, rel=0.03)
    assert noise("dp-sgd+ldp", replace(PLAN, sharing=Inference())) == noise("dp-sgd")


@pytest.mark.parametrize("clients", [(0, 1, 2), (2, 0, 1)])
def test_secure_aggregation_shows_the_plain_sum_in_any_order(clients):
    messages = torch.tensor([[1.0, 2], [30, 40], [500, 600]])[list(clients)]
    view = RoundView(1, torch.zeros(2), clients, messages, torch.zeros(2))
    protocol = Protocol(None, parse_defense("secagg"), Gradients(), 0.1)
    assert Observer("aggregate").see(view, protocol).messages.tolist() == [[531, 642]]


def test_an_audit_takes_a_chains_one_claim_or_says_why_not():
    settings = AuditSettings(trials=2000, size=2)
    found = audit("topk+rr:epsilon=1", settings)
    assert 0.5 < found.epsilon_lower <= found.epsilon_claimed == 1
    for spec in ("maxent:hide=sex+dp-sgd", "ceb", "topk+central-dp", "dp-sgd+ldp"):
        with pytest.raises(InputError, match=r"audit .* alone"):
            audit(spec, settings)
