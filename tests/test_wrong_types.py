"""A wrong type passed to a public function gets an InputError."""

import pandas as pd
import pytest

import fedlpl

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
