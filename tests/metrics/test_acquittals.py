"""A failed attack acquits nobody, and luck makes no model useful."""

import numpy as np
import pandas as pd
import pytest

import fedlpl
from fedlpl.metrics.gain import RecordTrials
from fedlpl.metrics.gate import gate
from fedlpl.metrics.leakage import References, Secret, Trials, leakage, yes_or_no
from fedlpl.metrics.means import Trial, means
from fedlpl.metrics.risks import beats_guessing
from fedlpl.results.simulation import Run

QUICK = {"task": "y", "sensitive": "none", "group": "none", "engine": "local", "device": "cpu"}


def scored(share, separation, rows=40_000):
    rng = np.random.default_rng(0)
    truth, prior = (rng.random(rows) < share).astype(int), np.log(share / (1 - share))
    odds = prior + separation * (rng.normal(size=rows) + separation * (truth - 0.5))
    scores = yes_or_no(odds), yes_or_no(np.full(rows, prior))
    trials = Trials(truth, *scores, [], RecordTrials(np.arange(rows)))
    return leakage(Secret("s", "s=1", True, "record", "server"), trials, References())


def passes(leak, limit):
    run = Run.model_construct(
        defense="d", leakage=[leak], unscored=[], accuracy=1, majority_accuracy=0
    )
    return gate([run], limit).passed


@pytest.mark.parametrize("share", [0.5, 0.14, 0.02])
def test_the_gain_at_even_odds_does_not_depend_on_how_rare_the_secret_is(share):
    low, high = scored(share, 2).even_odds.gain_interval
    assert low < 0.7508 < high < low + 0.06  # log2 of twice the normal's mass below 1


def test_a_rare_secret_that_leaks_fails_a_limit_and_one_that_does_not_passes():
    leak = scored(0.14, 2.5)
    assert leak.gain_interval[1] < 0.2
    assert not passes(leak, 0.2)
    assert passes(scored(0.14, 0.1), 0.2)


@pytest.mark.parametrize("limits", [(0.2, None), (None, 0.2)])
def test_a_limit_is_not_passed_where_nothing_was_measured(limits):
    run = Run.model_construct(defense="d", leakage=[], unscored=[], accuracy=1, majority_accuracy=0)
    assert not gate([run], *limits).passed


@pytest.mark.parametrize(
    ("ours", "blind", "noiseless", "shown"),
    [
        ([0.3, 0.5, 0.4], [0.4, 0.5, 0.4], True, "inconclusive"),
        ([0.4, 0.5, 0.4], [0.4, 0.5, 0.4], True, "inconclusive"),
        ([0.3, 0.5, 0.4], [0.4, 0.5, 0.4], False, "not shown"),
        ([0.5, 0.4, 0.5], [0.4, 0.5, 0.4], True, "inconclusive"),
        ([0.9, 0.9, 0.9], [0.96, 0.97, 0.98], False, "inconclusive"),
        ([0.1, 0.2, 0.1], [1.0, 0.2, 1.0], False, "inconclusive"),
        ([0.3, 0.5], [0.4, 0.5], False, "inconclusive"),
        ([1.0, 1.0, 1.0], [0.96, 0.96, 0.96], True, "leaks"),
    ],
)
def test_a_test_with_no_power_is_inconclusive(ours, blind, noiseless, shown):
    trials = [
        Trial(scores={"cell_accuracy": x}, blind={"usual": {"cell_accuracy": y}})
        for x, y in zip(ours, blind, strict=True)
    ]
    assert means(trials, "reconstruction", noiseless=noiseless)[0].verdict == shown


@pytest.mark.slow
def test_a_search_that_fails_is_inconclusive_only_where_no_noise_protects():
    class Idle(fedlpl.CustomAttack):
        def recover(self, view):
            return view.own_inputs[:1].expand(view.records, -1)

    bench = fedlpl.Bench(attack=[Idle()], defense=["topk", "ldp"], trials=4, engine="local")
    rows = [x for x in fedlpl.run_bench(bench).results if x.headline]
    assert [x.verdict for x in rows] == ["inconclusive", "not shown"]


def table(positive):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(4000, 4)), columns=list("abcd"))
    return data.assign(y=np.where(positive(data, rng), "yes", "no"))


@pytest.mark.slow
def test_a_model_of_a_rare_coin_does_not_beat_guessing():
    data = table(lambda data, rng: rng.random(len(data)) < 0.02)
    settings = {"metric": "auroc", "rounds": 1, "defense": "distributed-dp"} | QUICK
    runs = [fedlpl.run(fedlpl.Study(data=data, seed=x, **settings)).runs[0] for x in range(20)]
    assert sum(run.lead() > 2 * 0.5 / 640**0.5 for run in runs) >= 4  # a bound blind to rarity
    assert sum(beats_guessing(run, 640) for run in runs) <= 1


@pytest.mark.slow
def test_a_model_that_noise_points_the_right_way_is_not_useful():
    data = table(lambda data, rng: data["a"] > 0)
    settings = {"data": data, "metric": "auroc", "rounds": 2, "defense": "ldp:epsilon=0.01"} | QUICK
    runs = (fedlpl.run(fedlpl.Study(seed=seed, **settings)).runs[0] for seed in range(20))
    lucky = next(seed for seed, run in enumerate(runs) if beats_guessing(run, 640))
    found = fedlpl.assess(fedlpl.Study(seed=lucky, **settings))
    assert (found.useful, found.recommended, len(found.runs[0].other_leads)) == ([], None, 3)
    learning = settings | {"defense": "dp-sgd:epsilon=1", "rounds": 30}
    assert fedlpl.assess(fedlpl.Study(**learning)).useful == ["dp-sgd:epsilon=1"]
