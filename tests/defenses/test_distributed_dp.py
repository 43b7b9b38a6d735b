"""Distributed DP: its noise, who takes part, and its accounts against `dp-accounting`'s."""

import json
import math

import numpy as np
import pytest
from dp_accounting import NeighboringRelation
from dp_accounting.pld import privacy_loss_distribution as pld

from fedlpl.audit.auditor import audit
from fedlpl.config.commands import AuditSettings
from fedlpl.defenses.aggregation import DistributedDp
from fedlpl.defenses.proofs import Footprint
from fedlpl.errors import InputError
from fedlpl.federation.schedule import ClientSampler
from fedlpl.report.simulation import sentences
from fedlpl.results.guarantees import PrivacyQuestion

MANY = {"clients": 60, "clients_per_round": 20, "rounds": 6, "rows": 4000, "sensitive": "none"}


def caught(distribution):
    """The most true positives at 1% false positives, from the whole privacy curve."""
    epsilons = np.linspace(0, 4, 400)
    return (0.01 * np.exp(epsilons) + distribution.get_delta_for_epsilon(epsilons)).min()


@pytest.mark.parametrize("drop_out", [None, 0.2])
def test_the_noise_in_the_real_sums_keeps_the_stated_epsilon(scenario_of, federate, drop_out):
    scenario = scenario_of(**MANY, drop_out=drop_out, defense="distributed-dp:epsilon=1,clip=0.01")
    job, _, views = federate(scenario)
    turns = np.bincount([client for view in views for client in view.clients]).max()
    weakest = min(float(view.messages.sum(dim=0).std()) for view in views)
    spent = pld.from_gaussian_mechanism(weakest, sensitivity=0.02).self_compose(turns)
    assert turns == 2
    assert (0.8 if drop_out else 0.97) < spent.get_epsilon_for_delta(1e-5) < 1.02
    assert job.observer.name == "aggregate"


def test_the_published_check_values(scenario_of):
    plan = scenario_of(clients=1000, clients_per_round=100, rounds=300, sensitive="none").plan
    defense = DistributedDp(epsilon=1).calibrated(plan)
    privacy, multiplier = defense.privacy(plan, []), defense.message_noise(plan) * 10 / 0.1
    assert (defense.turns, defense.honest) == (30, 100)
    assert plan.turns > 40  # which free sampling would give
    assert multiplier == pytest.approx(40.9, abs=0.05)
    asked = PrivacyQuestion("client"), Footprint.of_messages(30)
    assert privacy.gain_bits(*asked) == pytest.approx(0.1462, abs=1e-4)
    theirs = pld.from_gaussian_mechanism(multiplier, sensitivity=2).self_compose(30)
    assert privacy.power(*asked) == pytest.approx(caught(theirs), rel=0.01)
    by_gain = DistributedDp(gain=0.15).calibrated(plan).privacy(plan, [])
    assert 0.15 - 1e-6 < by_gain.gain_bits(*asked) <= 0.15


@pytest.mark.parametrize(
    "settings", [{}, {"share": "updates", "local_epochs": 1, "partition": "dirichlet:1"}], ids=str
)
def test_dp_sgd_accounts_for_its_worst_off_client(simulate, settings):
    result = simulate(
        rows=1500, clients=4, rounds=3, sensitive="none", defense="dp-sgd:epsilon=2", **settings
    )
    (run,) = result.runs

    def theirs(neighbors):
        return [
            pld.from_gaussian_mechanism(
                run.settings["noise"],
                sampling_prob=min(32 / rows, 1),
                value_discretization_interval=1e-3,
                neighboring_relation=neighbors,
            ).self_compose(3 * (math.ceil((rows - 1) / 32) if settings else 1))
            for rows in set(result.data.client_rows)
        ]

    (guarantee,) = run.guarantees
    worst = max(
        x.get_epsilon_for_delta(1e-5) for x in theirs(NeighboringRelation.ADD_OR_REMOVE_ONE)
    )
    assert worst - 0.01 <= guarantee.epsilon <= min(worst * 1.03, 2)
    assert guarantee.neighbors == "zero-out"
    replaced = max(map(caught, theirs(NeighboringRelation.REPLACE_ONE)))
    assert run.membership_bound == pytest.approx(replaced, rel=0.01)


@pytest.mark.parametrize(
    ("clients", "sampled", "attacker"), [(10, 3, None), (7, 6, 0), (12, 4, None)]
)
def test_clients_take_turns_in_passes(clients, sampled, attacker):
    attendance = ClientSampler(0, clients, sampled, attacker=attacker, fewest=1)
    rounds = [attendance.of(number) for number in range(1, 24)]
    assert {len(set(each)) for each in rounds} == {sampled}
    turns = attendance.turns(23)[attacker is not None :]
    assert turns.max() - turns.min() <= 1
    assert len(set(map(tuple, rounds))) > 4


def test_a_round_with_too_few_is_abandoned_and_a_trace_replays_it(
    scenario_of, federate, fedlpl_command
):
    settings = MANY | {"drop_out": 0.2, "defense": "distributed-dp:honest=16", "rounds": 12}
    views = federate(scenario_of(**settings))[2]
    assert min(len(view.clients) for view in views) >= 16
    flags = "--clients 60 --clients-per-round 20 --rounds 12 --drop-out 0.2 --sensitive none"
    words = f"simulate {flags} --engine local --defense distributed-dp:honest=16 --keep-trace"
    live = fedlpl_command(*words.split(), "--out", "run", "--json").stdout
    for printed in (live, fedlpl_command("attack", "run", "--json").stdout):
        assert json.loads(printed)["runs"][0]["abandoned_rounds"] == 12 - len(views) > 0


@pytest.mark.parametrize(
    ("spec", "settings", "remedy"),
    [
        ("honest=21", {}, "at most 20 honest"),
        ("honest=20", {"observer": "participant"}, "at most 19 honest"),
        ("honest=20", {"drop_out": 0.5}, "lower honest"),
        ("turns=1", {}, "each client needs 2"),
        ("epsilon=1,gain=0.1", {}, "only one"),
        ("epsilon=1", {"share": "activations"}, "use ldp"),
    ],
)
def test_what_it_cannot_prove_is_refused(scenario_of, spec, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        scenario_of(**MANY | settings, defense=f"distributed-dp:{spec}")


def test_the_output_says_what_is_proved_and_that_few_clients_pay_dearly(simulate):
    text = " ".join(sentences(simulate(**MANY, defense="distributed-dp:epsilon=2")))
    assert "proved to find at most 3.5% of those that did" in text
    assert "shared by only 20 a round" in text


def test_the_audit_passes_it_and_catches_noise_sized_for_one_turn(monkeypatch):
    spec, settings = "distributed-dp:epsilon=2,honest=3,turns=9", AuditSettings(trials=2000, size=4)
    sound = audit(spec, settings)
    assert (sound.violated, sound.unit, sound.against) == (False, "client", "server")
    assert sound.separation_lower > 0.6 * sound.separation_claimed
    monkeypatch.setattr(DistributedDp, "_each_turn", property(lambda self: self.separation))
    assert audit(spec, settings).violated
