"""A model from the cache gives the bits of one that was trained, and no other study gets it."""

import pytest

from fedlpl import InputError
from fedlpl.commands import simulate

SMALL = {"rows": 600, "clients": 2, "rounds": 4, "sensitive": "sex", "share": "activations"}
SMALL |= {"attacker": "forest", "witness": "skip"}


@pytest.fixture
def run(scenario_of, tmp_path, monkeypatch):
    """The run, and whether any round of it was trained."""
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path))

    def once(**changes):
        scenario, done = scenario_of(**SMALL | {"reuse_model": True} | changes), []
        (found,) = simulate.simulate(scenario, lambda doing, rounds: done.append(rounds)).runs
        return found.model_dump(exclude={"updates_per_second"}), 1 in done

    return once


@pytest.mark.parametrize(
    "changes",
    [
        {"layer": "fc1", "sensitive": "race"},
        {"share": "gradients", "game": "record", "rows": 200},
        {"model": "tabnet"},  # it has BatchNorm's statistics
    ],
)
def test_a_reused_model_gives_the_same_run(run, changes):
    assert run(**{name: changes[name] for name in changes.keys() & {"model", "rows"}})[1]
    assert run(**changes) == (run(**changes, reuse_model=False)[0], False)


def test_another_training_is_not_mistaken_for_it(run):
    run()
    others = {"seed": 1, "rounds": 5, "learning_rate": 0.3, "task": "race", "rows": 601}
    for name, value in (*others.items(), ("defense", "maxent:hide=sex")):
        assert run(**{name: value})[1], name


def test_a_damaged_model_is_trained_again(run, tmp_path):
    first = run()
    (kept,) = tmp_path.glob("models/*")
    kept.write_bytes(kept.read_bytes()[:-1] + b"?")
    assert run() == first


def test_it_is_refused_where_the_rounds_are_needed(scenario_of):
    for needs_rounds in ({"setting": "split"}, {"share": "gradients"}, {"keep_trace": True}):
        with pytest.raises(InputError, match="--reuse-model needs"):
            scenario_of(**SMALL | needs_rounds, reuse_model=True)
