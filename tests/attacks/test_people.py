"""The attacks on people who stand out, on one person's secret, and on what a site lacks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedlpl import Study
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.registry import parse_attack
from fedlpl.attacks.witnesses import RowSpan
from fedlpl.attacks.zeros import RareValues
from fedlpl.commands.bench_plan import question_for
from fedlpl.games.people import with_people, worst_off
from fedlpl.measure import measure
from fedlpl.metrics.counts import Control, beyond_chance
from fedlpl.metrics.means import Tally
from fedlpl.metrics.membership import two_samples_differ
from fedlpl.preparation.prepare import prepare
from fedlpl.results.benchmark import Score
from fedlpl.sharing.view import RoundView
from fedlpl.sources.live import Simulation

PRIVATE = "dp-sgd:epsilon=1"
ROWS = 6000


@pytest.fixture(scope="module")
def patients():
    """Nothing tells of `coin`, one town in ten is rare, and nobody at site 0 is on drug d."""
    rng = np.random.default_rng(0)
    site = rng.integers(4, size=ROWS)
    columns = {f"c{at}": rng.choice(list("abcdefgh"), ROWS) for at in range(5)}
    towns = np.where(rng.random(ROWS) < 0.1, rng.integers(1, 30, ROWS), 0)
    drug = np.where((rng.random(ROWS) < 0.1) & (site > 0), "d", "none")
    columns |= {"town": [f"t{town}" for town in towns], "drug": drug}
    columns |= {"coin": rng.choice(["heads", "tails"], ROWS), "age": rng.integers(20, 30, ROWS)}
    ill = rng.random(ROWS) < 0.15 + 0.2 * site
    return pd.DataFrame(columns | {"site": site.astype(str), "ill": np.where(ill, "yes", "no")})


@pytest.fixture(scope="module")
def played(patients):
    def play(spec, **settings):
        usual = {"data": patients, "task": "ill", "drop": "site", "group": "none", "clients": 4}
        usual |= {"sensitive": "none", "game": "natural", "defense": "none", "rounds": 30}
        prepared = prepare(Study(**usual | settings, probes=0, device="cpu"))
        question = question_for(Simulation(prepared), parse_attack(spec), range(1))
        system = Simulation(prepared.unstaged())
        (answer,) = measure(system.source(*system.defenses), [question]).answers
        return {score.metric: score for score in answer.of(Score)}

    return play


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 128, "rounds": 4},
        {"defense": "sign", "rounds": 10},
        {"share": "updates", "optimizer": "adam", "batch_size": 8, "defense": "secagg"},
    ],
)
def test_the_only_holder_of_a_rare_value_is_rebuilt_with_their_label(played, settings):
    found = played("rare-holder", **settings, effort=0.2)
    rebuilt = found["rebuilt_rows"]
    assert rebuilt.verdict == "leaks"
    assert rebuilt.people.count >= 25 > 1 > rebuilt.people.by_chance
    assert rebuilt.people.worst_off.group == "a rare town"
    assert found["right_guesses"].score > 0.5
    assert found["rebuilt_labels"].score > 0.95 > 0.7 > found["rebuilt_labels"].baseline


@pytest.mark.parametrize("defense", [PRIVATE, "topk"])
def test_nobody_is_named_where_the_zeros_are_not_the_records(played, defense):
    rebuilt = played("rare-holder", defense=defense, rounds=5)["rebuilt_rows"]
    assert rebuilt.people.count == 0
    assert rebuilt.verdict != "leaks"


def test_a_table_with_no_rare_value_has_no_holder_and_no_gap(played):
    numbers = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 3)), columns=[*"abc"])
    settings = {"data": numbers, "task": "a>0", "drop": (), "rounds": 2}
    assert played("rare-holder", **settings)["rebuilt_rows"].people.count == 0
    assert played("absence", **settings)["absent_values"].verdict == "inconclusive"


def test_all_who_were_in_a_batch_are_found_and_nobody_under_noise(played):
    exact, by_cosines = (played(x, rounds=10)["tpr_at_1%_fpr"] for x in ("person-member", "fedmia"))
    in_a_batch = 1 - (1 - 32 / (0.64 * ROWS / 4)) ** 10
    assert exact.score == pytest.approx(in_a_batch, abs=0.05)
    assert exact.score > by_cosines.score > 0.05
    assert played("person-member", defense=PRIVATE, rounds=10)["tpr_at_1%_fpr"].score < 0.03


@pytest.mark.parametrize(
    ("spec", "settings"), [("person-attribute", {"sensitive": "coin"}), ("person-label", {})]
)
def test_one_persons_secret_is_read_and_is_bounded_under_noise(played, spec, settings):
    plain = played(spec, **settings)["balanced_accuracy"]
    assert plain.verdict == "leaks"
    assert plain.score > 0.75 > 0.65 > plain.baseline
    assert plain.people.count > 4 * plain.people.by_chance
    noisy = played(spec, **settings, defense="dp-sgd:epsilon=0.5", rounds=10)["balanced_accuracy"]
    assert noisy.verdict == "not shown"
    assert 0.5 < noisy.bound < 0.6


def test_a_secret_that_is_no_input_is_not_called_safe(played):
    found = played("person-attribute", sensitive="coin", drop=("site", "coin"), rounds=2)
    assert found["balanced_accuracy"].verdict == "inconclusive"
    assert "no input" in found["balanced_accuracy"].inconclusive_reason


def test_a_span_holds_one_part_of_each_record_and_none_with_the_other_label(patients):
    study = Study(data=patients, task="ill", group="none", sensitive="none", game="natural")
    system = Simulation(prepare(study.model_copy(update={"defense": ("none",)})))
    known: MessageKnowledge = system.source("none").knowledge.before_training
    (message, members), span, weights = known.shadow(7), RowSpan(known), known.network.weights
    assert span.follow(RoundView(1, weights, (0,), message[None], weights))
    rows = torch.zeros_like(members.labels)
    odds, settled = span.odds(members, rows)
    assert (odds > 5).all()
    assert settled.all()
    members.labels.copy_(1 - members.labels)
    assert (span.odds(members, rows)[0] < -5).all()


def test_weights_that_never_move_show_what_a_site_lacks(played):
    by_site = {"partition": "by:site", "rounds": 10}
    found = played("absence", **by_site, examples=True)["absent_values"]
    assert found.verdict == "leaks"
    assert found.about.startswith("drug=d at site")
    assert played("absence", **by_site, defense=PRIVATE)["absent_values"].verdict != "leaks"


@pytest.mark.parametrize(
    ("settings", "error"),
    [({}, 0.03), ({"share": "updates"}, 0.06), ({"defense": PRIVATE, "rounds": 60}, 0.06)],
)
def test_label_rates_add_up_over_the_rounds(played, settings, error):
    found = played("label-rate", partition="by:site", **settings)["label_rate"]
    assert 1 - found.score < error
    assert 1 - found.baseline == pytest.approx(0.2, abs=0.03)


def test_label_rates_are_lost_in_noise_and_are_no_leak_where_all_are_alike(played):
    drowned = played("label-rate", partition="by:site", defense="ldp:epsilon=0.01")["label_rate"]
    assert drowned.score < drowned.baseline + 0.03
    assert played("label-rate")["label_rate"].verdict == "inconclusive"


@pytest.fixture(scope="module")
def data(patients):
    return prepare(Study(data=patients, task="ill", group="none", sensitive="none")).data


def test_the_worst_off_are_scored_on_other_people_than_chose_them(data, patients):
    rows, rng = np.arange(ROWS), np.random.default_rng(0)
    on_it = (patients["drug"] == "d").to_numpy()
    worst = worst_off(data, rows, rng.random(ROWS) < np.where(on_it, 0.5, 0.05))
    assert "drug" in worst.group
    assert worst.interval[0] < 0.5 < worst.interval[1]
    assert worst_off(data, rows, on_it & (rows % 2 == 0)).score == 0


def test_one_person_rebuilt_beyond_chance_is_a_leak(data):
    def verdict(elsewhere):
        tally = Tally(rows=[*range(32)], hits=[3], control=Control(32, 10_000, elsewhere))
        return with_people(Score(metric="rebuilt_rows"), [tally], data).verdict

    assert (verdict(0), verdict(100)) == ("leaks", "not shown")


@pytest.mark.parametrize("chance", [1e-4, 1e-2, 0.3])
def test_hits_by_chance_are_seldom_called_a_leak(chance):
    rng = np.random.default_rng(0)
    hits, elsewhere = (rng.binomial(size, chance, 400) for size in (200, 5000))
    lows = [
        beyond_chance(x, [Control(200, 5000, y)])[1][0]
        for x, y in zip(hits, elsewhere, strict=True)
    ]
    assert np.mean(np.array(lows) > 0) <= 0.025


def test_members_unlike_the_outsiders_are_noticed_even_if_only_client_by_client():
    rng, people = np.random.default_rng(0), np.arange(1000)
    features, members, clients = rng.normal(size=(1000, 5)), people % 2 == 0, people // 500
    assert not two_samples_differ(features, members, people, clients)
    features[:, 0] += members * np.where(clients, 1, -1)
    assert two_samples_differ(features, members, people, clients)


@pytest.mark.parametrize(("noise", "tells"), [(0.0, True), (0.01, False)])
def test_zeros_that_noise_makes_by_accident_are_not_read(patients, noise, tells):
    usual = {"task": "ill", "drop": "site", "group": "none", "sensitive": "none", "rounds": 3}
    source = Simulation(prepare(Study(data=patients, **usual, device="cpu"))).source("none")
    values, generator = RareValues(source.knowledge.following), torch.Generator().manual_seed(0)
    for view in source.rounds():
        noisy = view.messages + noise * torch.randn(view.messages.shape, generator=generator)
        noisy[0, int(values.features[0])] = 0.0
        assert (values.columns(replace(view, messages=noisy)) is not None) is tells
