"""Pooling, the frontier, the gate and the tuning rule, on figures made by hand."""

from types import SimpleNamespace

import pytest

from fedlpl import Result
from fedlpl.commands.compare import _best_tuning, default_specs, expanded
from fedlpl.defenses.registry import DEFENSES, parse_defense
from fedlpl.metrics.gate import gate
from fedlpl.metrics.pooling import frontier, pooled
from fedlpl.report.comparison import whack_a_mole
from fedlpl.results.simulation import Tuning, Unscored


@pytest.fixture
def run(root):
    template = Result.load(root / "tests/fixtures/result-format-1.json").runs[0]

    def make(gain, margin=0.05, ceiling=0.6, verdict="leaks", **fields):
        changed = {"gain_bits": gain, "gain_interval": (gain - margin, gain + margin)}
        changed |= {"gain_ceiling_bits": ceiling, "verdict": verdict}
        leakage = [template.leakage[0].model_copy(update=changed)]
        return template.model_copy(update={"leakage": leakage, **fields})

    return make


def alone(run):
    return pooled([run], [run], [], 1000)


def test_seeds_that_agree_do_not_narrow_an_interval_and_seeds_that_differ_widen_it(run):
    same, apart = [run(0.2)] * 3, [run(0.1), run(0.2), run(0.3)]
    assert pooled(same, same, [], 1000).worst_gain_interval == pytest.approx((0.15, 0.25))
    margin = 4.302653 * 0.1 / 3**0.5
    assert pooled(apart, apart, [], 1000).worst_gain_interval == pytest.approx(
        (0.2 - margin, 0.2 + margin)
    )


def test_the_frontier(run):
    points = {"best": (0.5, 0.9), "beaten": (0.5, 0.8), "middle": (0.2, 0.85), "quiet": (0.0, 0.8)}
    points["lucky"] = (-0.03, 0.7)
    runs = [alone(run(gain, accuracy=a, defense=name)) for name, (gain, a) in points.items()]
    assert frontier(runs) == ["quiet", "middle", "best"]


@pytest.mark.parametrize(
    ("figures", "passed", "words"),
    [
        ({"gain": 0.04}, True, ""),
        ({"gain": 0.06}, False, "up to 0.110"),
        ({"gain": 0.01, "ceiling": 0.06}, False, "even a perfect attack would pass"),
        ({"gain": 0.0, "margin": 0.2, "ceiling": 0.06, "verdict": "not shown"}, True, "perfect"),
        (
            {"gain": 0.0, "unscored": [Unscored(attribute="a", property="a", reason="")]},
            False,
            "no score",
        ),
    ],
)
def test_the_gate(run, figures, passed, words):
    verdict = gate([run(0.0), run(**figures)], 0.1)
    assert (verdict.passed, words in "".join(verdict.reasons)) == (passed, True)


@pytest.mark.parametrize(
    ("accuracies", "factor"),
    [((0.80, 0.805, None), 1), ((0.80, 0.7, 0.83), 3), ((None, 0.6, None), 0.3)],
)
def test_tuning_leaves_the_automatic_rate_only_for_a_clear_gain(accuracies, factor):
    tried = [
        Tuning(factor=f, validation_accuracy=a)
        for f, a in zip((1, 0.3, 3), accuracies, strict=True)
    ]
    assert _best_tuning(tried, rows=1600).factor == factor


def test_every_usual_strength_and_default_is_a_valid_defense():
    named = [
        name + ":hide=sex" * ("hide" in defense.model_fields and name != "ceb")
        for name, defense in DEFENSES.items()
        if defense.usual_strengths
    ]
    specs = expanded(
        [*named, *default_specs(False, False, "sex"), *default_specs(True, True, "sex")]
    )
    assert len({repr(parse_defense(spec)) for spec in specs}) >= 3 * len(named) >= 3 * 16


def test_whack_a_mole_marks_what_was_hidden_and_what_rose(run):
    runs = [
        run(0.3, defense="none"),
        run(0.1, defense="maxent:hide=sex", settings={"hide": ["sex"]}),
        run(0.5, defense="grad:hide=race", settings={"hide": ["race"]}),
    ]
    rows = whack_a_mole(SimpleNamespace(runs=list(map(alone, runs)))).rows
    assert rows == [["maxent:hide=sex", "hidden -0.20"], ["grad:hide=race", "rose +0.20"]]
