"""A wrong type passed to a public function gets an InputError."""

import pandas as pd
import pytest

import fedlpl
from fedlpl import theory

WRONG = [None, 3, b"runs", ["sex"], {"rounds": 3}, pd.DataFrame({"a": [1]}), fedlpl.Study]


@pytest.mark.parametrize("value", WRONG, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("name", ["run", "compare", "assess", "attack", "run_bench"])
def test_each_function_says_what_it_takes(name, value):
    with pytest.raises(fedlpl.InputError, match=f"^{name} takes .*, and got "):
        getattr(fedlpl, name)(value)


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("run", ["Sweep", "Assess", "Bench"]),
        ("compare", ["Study", "Assess", "Bench"]),
        ("assess", ["Sweep", "Bench"]),
        ("attack", ["Study"]),
        ("run_bench", ["Study", "Sweep", "Assess"]),
    ],
)
def test_another_commands_settings_are_refused(name, others):
    for other in others:
        with pytest.raises(fedlpl.InputError, match=f"^{name} takes "):
            getattr(fedlpl, name)(getattr(fedlpl, other)())


@pytest.mark.parametrize("value", [1.5, b"runs", [3], object()], ids=lambda x: type(x).__name__)
def test_so_do_settings_and_results(root, value):
    result = fedlpl.Result.load(root / "tests/fixtures/assessment-format-1.json")
    for function in (
        *(fedlpl.Study, fedlpl.Sweep, fedlpl.Assess, fedlpl.Bench, fedlpl.check_defense),
        *(fedlpl.Result.load, fedlpl.Benchmark.load),
        *(result.to_frame, result.to_csv, result.to_latex),
        lambda by: result.to_latex(by=by),
        lambda names: fedlpl.attack("trace", sensitive=names),
        lambda _: fedlpl.check_defense(None),
    ):
        with pytest.raises(fedlpl.InputError):
            function(value)


@pytest.mark.parametrize("value", [None, "1", [1]])
def test_the_theory_raises_its_own_value_error(value):
    joint = [[0.4, 0.1], [0.1, 0.4]]
    with pytest.raises(ValueError, match="give a number"):
        theory.randomized_response(2, value)
    with pytest.raises(ValueError, match="give a number"):
        theory.best_channel(joint, value)
    with pytest.raises(ValueError, match="give a number"):
        theory.worst_attribute(joint, [[1, 0], [0, 1]], tolerance=value)
