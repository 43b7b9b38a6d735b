"""Which questions a proof answers, and what is left of it for a person or a site."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from dp_accounting import NeighboringRelation
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.stats import norm

import fedlpl
from fedlpl import InputError, Study
from fedlpl.defenses.ldp import GaussianLdp
from fedlpl.defenses.plan import Holding
from fedlpl.defenses.proofs import guarantee
from fedlpl.defenses.turn import Step
from fedlpl.errors import RefutedError
from fedlpl.federation.bounds import Bounds
from fedlpl.metrics.refutation import check_membership, check_rebuilt
from fedlpl.preparation.prepare import prepare
from fedlpl.report import delivery
from fedlpl.report.words import proofs_in_words
from fedlpl.results.benchmark import Score
from fedlpl.results.guarantees import OWN_CLIENT, PrivacyQuestion
from fedlpl.theory.curves import Gaussian, sampled_gaussian
from fedlpl.training.step import Trainer

QUICK = {"task": "y", "sensitive": "none", "engine": "local", "device": "cpu"}


def visits(people=60, each=5, sites=1):
    """Each person's rows are alike, and go round so many of three sites."""
    rng, rows = np.random.default_rng(0), np.arange(people * each)
    own = rng.normal(size=(people, 12))
    table = pd.DataFrame(own.repeat(each, axis=0) + 0.1 * rng.normal(size=(len(rows), 12)))
    return table.add_prefix("x").assign(
        y=np.where(own[:, 0] > 0, "yes", "no").repeat(each),
        patient=[f"P{row // each}" for row in rows],
        ward=np.array(list("abc"))[(rows // each + rows % sites) % 3],
    )


def job_of(table, defense, **settings):
    return prepare(Study(data=table, defense=defense, **QUICK | settings)).federation(defense)


@pytest.mark.parametrize(
    ("unit", "binds_server", "question", "answered"),
    [
        ("record", True, PrivacyQuestion("person"), True),
        ("record", True, PrivacyQuestion("message"), False),
        ("person", True, PrivacyQuestion("site"), False),
        ("client", True, PrivacyQuestion("site"), True),
        ("client", False, PrivacyQuestion("person"), False),
        ("client", False, PrivacyQuestion("person", "participant"), True),
        ("record", True, PrivacyQuestion("person", seen=("training", "releases")), False),
    ],
)
def test_a_guarantee_answers_only_for_its_unit_its_attacker_and_its_traffic(
    unit, binds_server, question, answered
):
    assert guarantee(unit, 1, 0, binds_server=binds_server).answers(question) == answered


@pytest.mark.parametrize(
    "run", [(1.0, 0.01, 300), (5.5, 0.08, 300), (0.6, 0.02, 1000), (3, 0.9, 7)]
)
def test_the_curve_of_replacing_a_record_is_dp_accountings(run):
    noise, rate, steps = run
    theirs = pld.from_gaussian_mechanism(
        noise,
        sampling_prob=rate,
        neighboring_relation=NeighboringRelation.REPLACE_ONE,
        value_discretization_interval=2e-4,
    ).self_compose(steps)
    ours = sampled_gaussian(*run)
    assert ours.epsilon(1e-5) == pytest.approx(theirs.get_epsilon_for_delta(1e-5), rel=0.01)
    assert 2 ** ours.gain_bits(2) - 1 == pytest.approx(theirs.get_delta_for_epsilon(0), rel=0.01)


def test_under_much_noise_a_person_is_as_exposed_as_their_records_together():
    for records in (1, 3, 10):
        alike = Gaussian(2 * records * 0.02 * math.sqrt(400) / 20)
        ours = sampled_gaussian(20, 0.02, 400, records)
        assert ours.power(0.01) == pytest.approx(alike.power(0.01), rel=0.002)
        assert ours.gain_bits(5) == pytest.approx(alike.gain_bits(5), rel=0.01)
    assert sampled_gaussian(1, 0.01, 300, 5000).power(0.01) == 1


def test_the_plan_knows_the_worst_that_anyone_holds():
    table = visits(each=6, sites=3)
    table.loc[: 6 * 30 - 1, "ward"] = "a"
    plan = job_of(table, "none", partition="by:ward").plan
    assert (plan.clients, plan.holdings) == (3, (Holding(2, 3), Holding(6, 1)))


@pytest.mark.parametrize(
    ("defense", "factor"), [("distributed-dp:epsilon=1", 3), ("ldp:epsilon=1", math.sqrt(3))]
)
def test_parts_of_a_sum_add_and_messages_that_are_noised_apart_compose(defense, factor):
    bounds = Bounds(job_of(visits(each=6, sites=3), defense, partition="by:ward", rounds=1))
    assert bounds.membership() == pytest.approx(
        norm.cdf(norm.ppf(0.01) + 0.2681 * factor), abs=1e-4
    )
    assert bounds.guarantees()[-1].unit == "person"
    assert bounds.of_site() == pytest.approx(0.1462, abs=1e-4)


def test_a_sites_bound_is_for_all_its_clients_in_each_round():
    settings = {"partition": "by:ward", "clients": 12, "clients_per_round": 4, "rounds": 9}
    job = job_of(visits(each=1, people=600), "distributed-dp:epsilon=1", **settings)
    wards = [job.data.dataset.table["ward"][rows[0]] for rows in job.data.partitions]
    present = [[wards[c] for c in job.schedule.present(number)] for number in range(1, 10)]
    overlap = max(sum(each.count(ward) ** 2 for each in present) for ward in "abc")
    expected = Gaussian(0.2681 * math.sqrt(overlap / 3)).gain_bits(2)
    assert Bounds(job).of_site() == pytest.approx(expected, abs=1e-3)
    assert expected > 0.35


def test_by_person_a_batch_holds_whole_people_at_the_accounted_rate():
    job = job_of(visits(), "dp-sgd:unit=person", clients=2, batch_size=20)
    people, rows = job.data.people, job.data.partitions[0]
    counts = [np.bincount(people[job.schedule.draw(0, n).rows]) for n in range(1500)]
    assert set(np.concatenate(counts)) == {0, 5}
    assert np.mean([sum(each) for each in counts]) == pytest.approx(20, rel=0.05)
    assert job.schedule.highest_rate(0) == 20 / len(rows)


@pytest.mark.parametrize("stacking", [True, False])
def test_by_person_each_ones_mean_gradient_is_clipped(stacking):
    table = visits().iloc[np.random.default_rng(0).permutation(300)[:220]]
    job = job_of(table, "dp-sgd:unit=person,noise=0.01,clip=1.5", clients=2, batch_size=40)
    trainer, records = Trainer(job.protocol, torch.device("cpu"), stacking), job.clients.records
    network, weight = job.protocol.network(torch.device("cpu")), job.plan.records_a_person
    batches = [job.schedule.draw(client, 1).batches for client in (0, 1)]
    steps = [Step(40, 0.5, torch.Generator().manual_seed(0), {}) for _ in batches]
    sent = trainer.messages(network.weights, records, batches, steps)
    norms = []
    for (rows,), message in zip(batches, sent, strict=True):
        own = [rows[job.data.people[rows] == x] for x in set(job.data.people[rows])]
        means = [network.gradient(network.loss(records.subset(x))) / len(x) for x in own]
        norms += [x.norm() for x in means]
        expected = sum(x * min(1, 1.5 / x.norm()) for x in means) * weight / 40
        assert (message - expected).std() == pytest.approx(0.01 * 1.5 * weight / 40, rel=0.03)
    assert min(norms) < 1.5 < max(norms)


def test_by_person_needs_to_know_the_people():
    with pytest.raises(InputError, match="names no people"):
        job_of(visits(each=1).drop(columns="patient"), "dp-sgd:unit=person")


@pytest.mark.slow
def test_assess_tries_people_too_and_bounds_membership_only_for_them():
    table = visits(people=80, each=25).drop(columns="ward")
    study = {"data": table, "rounds": 25, "clients": 4} | QUICK
    searched = fedlpl.assess(Study(**study, effort=0.05, model="linear")).runs[-1]
    assert (searched.guarantees[0].unit, searched.membership_bound < 0.03) == ("person", True)
    found = fedlpl.assess(
        Study(**study, defense=["dp-sgd:epsilon=1", "dp-sgd:epsilon=1,unit=person"])
    )
    risks = {x.defense: x for x in found.risks if x.risk == "membership"}
    by_record, by_person = risks["dp-sgd:epsilon=1"], risks["dp-sgd:epsilon=1,unit=person"]
    assert (by_record.status, by_record.bound > 0.99) == ("leaks", True)
    assert (by_person.status, 0.02 < by_person.bound < 0.04) == ("bounded", True)


@pytest.mark.slow
def test_central_dp_bounds_a_curious_site_and_never_the_server():
    settings = {"defense": "central-dp:epsilon=1", "rounds": 3, "group": "none", "clients": 4}
    settings |= {"data": visits(people=400, each=1).drop(columns="patient")} | QUICK
    assert "bounded" not in [x.status for x in fedlpl.assess(Study(**settings)).risks]
    page = delivery.page(fedlpl.assess(Study(**settings, observer="participant")))
    assert "Can a curious site learn" in page
    assert 'bounded by proof<span class="whom"> for a curious site' in page
    assert "nothing binds the server" in page
    assert "the server can learn" not in page.lower()


def test_assess_asks_about_a_column_that_might_name_people():
    table = visits(people=15, each=20)
    with pytest.raises(InputError, match="--group patient, or --group none"):
        fedlpl.assess(Study(data=table, **QUICK))


@pytest.mark.slow
def test_a_defense_that_adds_no_noise_is_refuted_and_the_others_are_kept(simulate, monkeypatch):
    monkeypatch.setattr(GaussianLdp, "noise_multiplier", 1e-6)
    settings = {"rows": 8000, "share": "activations", "sensitive": "sex", "witness": "skip"}
    result = simulate(defense=["none", "ldp:epsilon=0.5"], rounds=5, **settings)
    assert [run.defense for run in result.runs] == ["none"]
    assert "The proof or the code is wrong" in result.failures[0].cause


def test_a_rate_refutes_its_bound_only_beyond_the_luck_of_few_people():
    bound = Gaussian(0.3).power
    check_membership(0.2, 64, 0.01, 160, bound)
    with pytest.raises(RefutedError, match=r"74\.0% .* at most 2\.1%"):
        check_membership(0.74, 64, 0.01, 160, bound)
    with pytest.raises(RefutedError):
        check_membership(0.2, 1000, 0.01, 2000, bound)


def test_rebuilt_records_refute_a_bound_and_right_cells_do_not():
    def score(metric, baseline=0):
        found = {"score": 0.6, "interval": (0.5, 0.7), "verdict": "leaks", "trials": 8}
        return Score(metric=metric, baseline=baseline, **found)

    check_rebuilt([score("cell_accuracy"), score("exact_rows", 0.5)], Gaussian(0.3).power)
    with pytest.raises(RefutedError):
        check_rebuilt([score("exact_rows")], Gaussian(0.3).power)


@pytest.mark.parametrize("settings", [{"split_by": "row"}, {"game": "record"}])
def test_no_person_is_bounded_where_the_attacker_has_more_of_them(settings):
    assert Bounds(job_of(visits(), "ldp:epsilon=0.01")).membership() < 0.02
    assert Bounds(job_of(visits(), "ldp:epsilon=0.01", **settings)).membership() is None


def test_a_chains_sentences_are_of_the_proof_that_gives_the_bound(simulate):
    chains = ["dp-sgd:epsilon=4+ldp:epsilon=2", "duchi:epsilon=8+distributed-dp:epsilon=1"]
    first, second = simulate(rows=3000, rounds=20, clients=2, sensitive="sex", defense=chains).runs
    assert "Messages add up, to ε=11.5 over the run." in proofs_in_words(first, "server")
    assert second.bound_covers == "a yes-or-no secret in one message"


@pytest.mark.slow
def test_a_replay_names_the_attacker_that_central_dp_binds(tmp_path):
    settings = {"data": visits(people=400, each=1).drop(columns="patient"), "rounds": 3} | QUICK
    study = Study(
        **settings, defense="central-dp", observer="participant", keep_trace=True, out=tmp_path
    )
    fedlpl.run(study)
    found = fedlpl.attack(tmp_path, data=settings["data"], attack=["fedmia", "labels"])
    assert "Can a curious site learn" in found._repr_html_()
    assert "for the server" not in found._repr_html_()
    assert [each.attack for each in found.skipped] == ["labels"]


def test_no_person_is_bounded_while_a_column_might_name_people():
    table = visits(people=15, each=20)
    assert Bounds(job_of(table, "dp-sgd:epsilon=1")).membership() is None
    assert Bounds(job_of(table, "dp-sgd:epsilon=1", group="none")).membership() < 0.05


def test_under_noise_on_whole_messages_a_record_is_harder_to_rebuild_than_to_find():
    whole = Bounds(job_of(visits(), "ldp:epsilon=8", rounds=1))
    assert (whole.membership(), whole.reconstruction()) == pytest.approx((0.2545, 0.0677), abs=1e-4)
    spread = job_of(visits(each=6, sites=3), "distributed-dp", partition="by:ward", rounds=1)
    expected = norm.cdf(norm.ppf(0.01) + 3 * 0.2681 / 2)
    assert Bounds(spread).reconstruction() == pytest.approx(expected, abs=1e-4)
    assert Bounds(job_of(visits(), "ldp", split_by="row")).reconstruction() is None


def test_a_curious_sites_own_turns_cost_the_others_no_noise():
    settings = {"clients": 200, "clients_per_round": 20, "rounds": 300, "observer": "participant"}
    job = job_of(visits(people=800, each=1), "central-dp", **settings)
    turns = np.bincount(np.concatenate([job.schedule.present(n) for n in range(1, 301)]))
    assert (turns[0], job.plan.turns) == (300, turns[1:].max())
    noise = job.observer.server_noise.multiplier
    theirs = pld.from_gaussian_mechanism(noise, sensitivity=2).self_compose(int(turns[1:].max()))
    assert theirs.get_epsilon_for_delta(1e-5) == pytest.approx(8, rel=1e-3)
    assert noise < 8.5
    assert OWN_CLIENT in Bounds(job).guarantees()[0].public


def test_a_curious_sites_own_steps_are_in_no_account(simulate):
    settings = {"clients": 12, "clients_per_round": 3, "rounds": 12, "observer": "participant"}
    (run,) = simulate(rows=3000, sensitive="none", defense="dp-sgd", **settings).runs
    assert [each.staged for each in run.guarantees] == [False]
