"""The attack finds planted leaks, and finds none in noise."""

import pytest


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"game": "natural"},
        {"game": "planted:1.0", "batch_size": 1, "rounds": 100},
        pytest.param({"share": "updates", "local_steps": 2, "rounds": 40}, marks=pytest.mark.slow),
        {"partition": "dirichlet:0.5", "rounds": 60},
        pytest.param({"task": "marital-status", "rounds": 100}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_withheld_column_leaks_and_noise_does_not(simulate, settings):
    (run,) = simulate(sensitive="sex,noise,echo", drop=["sex"], **{"rounds": 50} | settings).runs
    sex, noise, echo = run.leakage
    assert not any(leak.model_input for leak in run.leakage)
    assert (sex.verdict, noise.verdict) == ("leaks", "not shown")
    # It echoes income, which is an input if the task is another. Else the labels nearly decide it.
    assert (echo.verdict == "leaks") == ("task" in settings)


def test_one_message_leaks_under_dp_sgd_and_noise_does_not(simulate):
    settings = {"game": "matched", "defense": "dp-sgd", "rounds": 100, "effort": 0.5}
    sex, noise = simulate(sensitive="sex,noise", **settings).runs[0].leakage
    assert (sex.verdict, noise.verdict) == ("leaks", "not shown")
    assert sex.auc > 0.7


def test_a_perfect_attack_is_proved_on_1000_rows(simulate):
    (run,) = simulate(rows=1000, clients=4, sensitive="education", rounds=60).runs
    assert run.leakage[0].verdict == "leaks"


@pytest.mark.slow
def test_no_false_alarms_on_1000_rows(simulate):
    """The gate's row `alarms` is the full version."""
    settings = {"rows": 1000, "clients": 4, "sensitive": "noise,echo", "rounds": 40}
    leaks = [leak for seed in range(5) for leak in simulate(seed=seed, **settings).runs[0].leakage]
    assert len(leaks) == 10
    assert sum(leak.verdict == "leaks" for leak in leaks) <= 1
    assert all(leak.effective_trials < leak.trials / 2 for leak in leaks)
