"""What the library accepts as a table, and how it refuses the rest."""

import math
from dataclasses import asdict
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedlpl.theory import (
    analyze,
    attribute_leakage,
    best_channel,
    randomized_response,
    worst_attribute,
)

JOINT = [[0.4, 0.1], [0.1, 0.4]]
CHANNEL = [[1, 0], [0.25, 0.75]]


@pytest.mark.parametrize(
    ("channel", "message"),
    [
        ([[1, 0], [0.333, 0.666]], r"channel\[1\] sums to 0.999, not 1"),
        ([[80, 20], [40, 60]], r"channel\[0\] sums to 100, not 1 \(2 rows"),
        ([[1, 0], [math.nan, 1]], r"channel\[1\]\[0\] is nan"),
        ([[1, 0], [1e308, 1e308]], r"channel\[1\]\[0\] is 1e\+308"),
        ([[1, 0], [10**400, 0]], "huge integer"),
        ([[1, 0], [1.5, -0.5]], r"channel\[1\]\[1\] is -0.5"),
        ([[1, 0], [1]], r"channel\[1\] has length 1 but the first row has length 2"),
        ([[1, 0], 1], r"channel\[1\] is 1; write a list"),
        ([[1, 0], ["0.5", 0.5]], r"channel\[1\]\[0\] is '0.5'"),
        ([[1, 0], [0, True]], r"channel\[1\]\[1\] is True"),
        ([[1, 0], [1, None]], r"channel\[1\]\[1\] is null"),
        ([[1, 0], [1, [0]]], r"channel\[1\]\[1\] is \[0\]"),
        (np.eye(2, dtype=complex), "plain number"),
        ([[1, 0]], "channel has 1 rows but joint has 2"),
        (np.ones((2, 3, 1)), "joint has 2 labels"),
        ([0.5, 0.5], "right depth"),
        (np.ones((2, 2, 1, 1)), "right depth"),
        ([[], []], "empty"),
    ],
)
def test_a_bad_channel_is_refused_at_its_fault(channel, message):
    with pytest.raises(ValueError, match=message):
        analyze(JOINT, channel)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analyze(CHANNEL, CHANNEL), "joint sums to 2"),
        (lambda: analyze(np.full((1, 10_001), 1 / 10_001), [[1]]), "limit is 10,000"),
        (lambda: analyze(np.full((1, 10**4), 1e-4), np.full((1, 10**4), 1e-4)), "too many"),
        (lambda: attribute_leakage(JOINT, CHANNEL, [0.1, 0.9]), r"attribute\[0\] is 0.1"),
        (lambda: attribute_leakage(JOINT, CHANNEL, ["a", None]), r"attribute\[1\] is null"),
        (lambda: attribute_leakage(JOINT, CHANNEL, ["a"]), "one value for each input"),
        (lambda: attribute_leakage(JOINT, CHANNEL, [[1, 1], [1, 0]]), r"attribute\[0\] sums"),
        (lambda: attribute_leakage([[1]], *[np.full((1, 10**5), 1e-5)] * 2), "too large"),
        (lambda: best_channel(JOINT, -1), "gamma is -1"),
        (lambda: best_channel(JOINT, math.nan), "gamma is nan"),
        (lambda: best_channel(JOINT, 1, order=2), "order is 2"),
        (lambda: worst_attribute(JOINT, CHANNEL, tolerance=0), "tolerance is 0"),
        (lambda: randomized_response(0, 1), "symbols is 0"),
        (lambda: randomized_response(2, math.nan), "epsilon is nan"),
    ],
)
def test_other_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "channel",
    [
        ((1, 0), (Fraction(1, 4), Fraction(3, 4))),
        [np.array([1, 0]), [np.float32(0.25), np.float64(0.75)]],
        np.array(CHANNEL, dtype=np.float32),
        np.array(CHANNEL) * (1 + 5e-7),
    ],
)
def test_other_spellings_give_the_same_result(channel):
    expected = asdict(analyze(JOINT, CHANNEL))
    assert asdict(analyze(JOINT, channel)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("values", [["b", "a"], [7, 3.0], [True, False], np.array(["b", "a"])])
def test_named_values_are_a_deterministic_attribute(values):
    assert attribute_leakage(JOINT, CHANNEL, values) == attribute_leakage(JOINT, CHANNEL, np.eye(2))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.recursive(
        st.sampled_from([0, 1, 0.5, None, True, "1", {}]) | st.floats(),
        lambda inner: st.lists(inner, max_size=2),
        max_leaves=8,
    )
)
def test_any_json_value_is_scored_or_refused_by_name(value):
    try:
        outcome = attribute_leakage(JOINT, CHANNEL, value).gain_bits
    except ValueError as error:
        outcome = str(error)
    assert outcome.startswith("attribute") if isinstance(outcome, str) else 0 <= outcome <= 1
