from pathlib import Path

import pytest

import fedlpl
from fedlpl.config.study import read_settings
from fedlpl.preparation.prepare import prepare
from fedlpl.report import delivery
from fedlpl.report.simulation import sentences
from fedlpl.report.sweep import sweep_figure, sweeps

STUDY = Path(__file__).parents[2] / "strategies" / "epsilon_sweep.toml"


@pytest.fixture(scope="module")
def result():
    specs = ["duchi:epsilon=4", "duchi:epsilon=1"]
    return fedlpl.run(fedlpl.Study(defense=specs, sensitive="race", rounds=4, engine="local"))


def renamed(result, *specs):
    runs = [
        result.runs[index % 2].model_copy(update={"defense": spec})
        for index, spec in enumerate(specs)
    ]
    return result.model_copy(update={"runs": runs})


def test_the_figure_draws_the_results_own_numbers_in_order(result):
    (axes,) = sweep_figure(result).axes
    lines = {line.get_label().split(",")[0]: line for line in axes.lines}
    runs = result.runs[::-1]
    assert list(lines["proved bound"].get_xdata()) == [1, 4]
    assert lines["proved bound"].get_ydata() == pytest.approx([0.548059, 0.973815], abs=1e-6)
    assert list(lines["measured gain"].get_ydata()) == [run.leakage[0].gain_bits for run in runs]
    assert list(lines["utility"].get_ydata()) == [run.utility_bits for run in runs]
    bars = [tuple(segment[:, 1]) for segment in axes.collections[0].get_segments()]
    assert bars == [run.leakage[0].gain_interval for run in runs]


def test_the_shared_scale_holds_every_panel(result):
    both = renamed(result, "a:epsilon=4", "a:epsilon=1", "b:epsilon=4", "b:epsilon=1")
    leak = both.runs[3].leakage[0].model_copy(update={"gain_bound_bits": 80.0})
    both.runs[3] = both.runs[3].model_copy(update={"leakage": [leak], "utility_bits": -2.0})
    low, high = sweep_figure(both).axes[1].get_ylim()
    assert low < -2 < 80 < high


def test_runs_that_differ_in_more_than_epsilon_are_no_sweep(result):
    mixed = renamed(result, "duchi:epsilon=4", "duchi:epsilon=1,clip=5")
    assert not sweeps(mixed)
    assert "What each ε proves" not in delivery.page(mixed)
    assert "What each ε proves" in delivery.page(result)


def test_every_mechanism_gets_a_panel(result):
    specs = [f"m{index}:epsilon={epsilon}" for index in range(6) for epsilon in (4, 1)]
    figure = sweep_figure(renamed(result, *specs))
    assert [axes.get_title() for axes in figure.axes] == [f"m{index}" for index in range(6)]


def test_findings_speak_once_of_each_mechanism(result):
    text = " ".join(sentences(result))
    assert text.count("Under duchi") == text.count("every attribute") == 1
    assert "at ε=1 and 4" in text
    assert "0.55 and 0.97 bits" in text
    assert "between 4 and 16" in text


def test_the_shipped_study_is_sound_and_sweeps_every_local_mechanism():
    defenses = prepare(fedlpl.Study(**read_settings(STUDY))).defenses
    names = [spec.partition(":")[0] for spec in defenses]
    assert all(names.count(name) > 1 for name in ("ldp", "rr", "laplace", "duchi", "privunit"))
