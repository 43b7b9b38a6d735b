"""A secret's line in the result, on trials made by hand."""

import math

import numpy as np
import pytest

from fedlpl.metrics.gain import RecordTrials, majority_and_utility
from fedlpl.metrics.leakage import References, Secret, Trials, leakage, yes_or_no

TRUTH = np.arange(400) % 2
SIDES = 2.0 * TRUTH - 1


def right_on(count):
    return np.where(np.arange(400) < count, SIDES, -SIDES)


def line(ours, theirs, **against):
    trials = Trials(TRUTH, yes_or_no(ours), yes_or_no(theirs), [], RecordTrials(np.arange(400)))
    return leakage(Secret("a", "a=1", True, "record", "server"), trials, References(**against))


def test_every_figure_has_its_known_value():
    found = line(
        right_on(360), right_on(240), utility_bits=0.25, of_messages=lambda n, messages: n / 8
    )
    known = {"attack_accuracy": 0.9, "label_only_accuracy": 0.6, "auc": 0.9, "label_only_auc": 0.6}
    known |= {"gain_bits": 0.584963, "delta_adv_bits": 0.334963, "gain_bound_bits": 0.25}
    assert found.model_dump(include=set(known)) == pytest.approx(known, abs=1e-6)


@pytest.mark.parametrize(("family", "quantile"), [(2, 1.966), (20, 2.823)])
def test_both_lower_ends_hold_for_the_whole_family(family, quantile):
    found = line(right_on(360), right_on(240), family=family)
    ends = np.array([-quantile, 1.966])
    # The delta method for a ratio of paired shares, one within the other.
    error = 1.5 * math.sqrt(0.3 / (0.9 * 0.6) / 400)
    assert found.gain_interval == pytest.approx(np.log2(1.5 + ends * error), abs=2e-3)
    error = math.sqrt(0.3 * 0.7 / 400)
    assert found.excess_auc_interval == pytest.approx(0.3 + ends * error, abs=1e-3)


def test_either_test_alone_shows_a_leak():
    only_ranks, only_guesses = line(SIDES + 5, 0 * SIDES), line(SIDES, SIDES + 5)
    assert (only_ranks.gain_bits, only_ranks.verdict) == (0, "leaks")
    assert (only_guesses.auc - only_guesses.label_only_auc, only_guesses.verdict) == (0, "leaks")
    assert line(right_on(242), right_on(240)).verdict == "not shown"


def test_utility_is_the_gain_over_the_commonest_label():
    labels = np.repeat([0, 1, 2], [2, 5, 9])
    assert majority_and_utility(0.75, labels) == pytest.approx((9 / 16, math.log2(4 / 3)))
