"""What a run's figures are set against."""

import pytest


def test_another_secret_lowers_an_intervals_lower_end_and_another_defense_does_not(simulate):
    def margin(sensitive, *defenses):
        settings = {"share": "activations", "attacker": "forest", "witness": "skip"}
        runs = simulate(rows=2000, rounds=2, sensitive=sensitive, defense=defenses, **settings).runs
        leak = runs[0].leakage[0]
        return leak.auc - leak.label_only_auc - leak.excess_interval[0]

    alone = margin("sex", "none")
    assert margin("sex", "none", "sign") == alone
    # The normal quantiles of 5%, shared among two tests and among four.
    assert margin("sex,race", "none") / alone == pytest.approx(2.2414 / 1.96, abs=0.005)


def test_gradients_of_single_records_count_as_messages_too(simulate):
    settings = {"rows": 200, "clients": 2, "rounds": 3, "game": "record", "sensitive": "none"}
    result = simulate(defense="laplace:epsilon=2", **settings)
    messages = 3 + result.data.held_out_rows / 2
    assert [each.epsilon for each in result.runs[0].guarantees] == [2, 2 * messages]
