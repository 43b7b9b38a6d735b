"""What a run's figures are set against."""

import pytest


def test_every_defense_in_a_study_widens_the_intervals(simulate):
    def margin(*defenses):
        settings = {"share": "activations", "attacker": "forest", "witness": "skip"}
        runs = simulate(rows=2000, rounds=2, sensitive="sex", defense=defenses, **settings).runs
        (leak,) = runs[0].leakage
        return leak.gain_bits - leak.gain_interval[0]

    # The normal quantiles of 2.5%, shared among two tests and among four.
    assert margin("none", "sign") / margin("none") == pytest.approx(2.4977 / 2.2414, abs=0.005)


def test_gradients_of_single_records_count_as_messages_too(simulate):
    settings = {"rows": 200, "clients": 2, "rounds": 3, "game": "record", "sensitive": "none"}
    result = simulate(defense="laplace:epsilon=2", **settings)
    messages = 3 + result.data.held_out_rows / 2
    assert [each.epsilon for each in result.runs[0].guarantees] == [2, 2 * messages]
