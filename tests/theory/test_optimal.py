"""The linear programs against brute force, a closed form, and each other."""

import itertools
import math

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import xlogy

from fedlpl.theory import analyze, best_channel, channels, randomized_response
from fedlpl.theory.channels import frontier

ORDERS = [1, math.inf]


def utility_of(found, order):
    return found.shannon_utility_bits if order == 1 else found.utility_bits


def brute_force(joint, gamma, order, steps):
    """The most utility over all channels with three outputs and entries in 1/steps."""
    grid = itertools.product(range(steps + 1), repeat=3)
    rows = np.array([row for row in grid if sum(row) == steps]) / steps
    candidates = rows[np.array(list(itertools.product(range(len(rows)), repeat=len(joint))))]
    sums = [candidates[:, column > 0].max(axis=1).sum(axis=1) for column in joint.T if column.any()]
    mass = np.einsum("xy,cxz->cyz", joint, candidates[np.max(sums, axis=0) <= 2**gamma + 1e-12])
    if order == math.inf:
        return math.log2(mass.max(axis=1).sum(axis=1).max() / joint.sum(axis=0).max())
    parts = mass.reshape(len(mass), -1), mass.sum(axis=1), mass.sum(axis=2)
    both, outputs, labels = (xlogy(part, part).sum(axis=1) for part in parts)
    return (both - outputs - labels).max() / math.log(2)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("zeros", [0, 0.3])
def test_matches_brute_force(draw, order, zeros):
    matched = 0
    for gamma in np.log2([1, 7 / 6, 8 / 6, 9 / 6, 11 / 6, 14 / 6] * 2):
        joint = draw.joint(3, 3, zeros=zeros)
        best = best_channel(joint, gamma, order=order)
        searched = brute_force(joint, gamma, order, steps=6)
        assert searched <= best.utility_bits + 1e-9
        sixths = best.channel * 6
        if best.channel.shape[1] <= 3 and np.allclose(sixths, sixths.round()):
            assert searched == pytest.approx(best.utility_bits, abs=1e-9)
            matched += 1
    assert matched >= 5


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("conditional", [False, True])
def test_keeps_its_budget_and_beats_any_channel_within_it(draw, order, conditional):
    field = "conditional_maximal_leakage_bits" if conditional else "maximal_leakage_bits"
    for _ in range(30):
        joint, channel = draw.problem(zeros=0.3)
        rival = analyze(joint, channel)
        gamma = getattr(rival, field)
        best = best_channel(joint, gamma, order=order, conditional=conditional)
        found = analyze(joint, best.channel)
        assert best.leakage_bits == pytest.approx(getattr(found, field), abs=1e-12)
        assert best.leakage_bits <= gamma + 1e-12
        assert best.utility_bits == pytest.approx(utility_of(found, order), abs=1e-12)
        assert best.utility_bits >= utility_of(rival, order) - 1e-9


@pytest.mark.parametrize("gamma", [0, 1e-6, 0.3, 1, 1e300, math.inf])
def test_a_noisy_bit_has_a_closed_form(gamma):
    # Send the bit with probability 2^γ − 1, and otherwise say nothing.
    joint, share = [[0.4, 0.1], [0.1, 0.4]], 2 ** min(gamma, 1) - 1
    information = 1 + 0.8 * math.log2(0.8) + 0.2 * math.log2(0.2)
    assert best_channel(joint, gamma).utility_bits == pytest.approx(math.log2(1 + 0.6 * share))
    assert best_channel(joint, gamma, order=1).utility_bits == pytest.approx(share * information)


def test_gamma_zero_is_free_only_given_the_label():
    joint = [[0.25, 0], [0.25, 0], [0, 0.5]]
    assert best_channel(joint, 0).utility_bits == pytest.approx(1)
    assert best_channel(joint, 0, conditional=False).utility_bits == 0


def test_a_sloppy_solver_cannot_break_the_budget(example, monkeypatch):
    solve = channels._best_guesses
    monkeypatch.setattr(channels, "_best_guesses", lambda *args: solve(*args[:2], args[2] + 1e-6))
    found = analyze(example[0], best_channel(example[0], 0.5).channel)
    assert found.conditional_maximal_leakage_bits == pytest.approx(0.5, abs=1e-12)


@pytest.mark.parametrize(("shape", "order"), [((13, 2), 1), ((2, 65), 1), ((2501, 2), math.inf)])
def test_a_large_problem_is_refused(draw, shape, order):
    with pytest.raises(ValueError, match=r"limit.*merge inputs"):
        best_channel(draw.joint(*shape), 0.5, order=order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("zeros", [0, 0.4])
def test_frontier_is_concave_and_above_randomized_response(draw, order, zeros):
    for _ in range(3):
        joint = draw.joint(5, 3, zeros=zeros)
        curves = frontier(joint, order)
        linear = curves.best_bits if order == 1 else 2**curves.best_bits
        slopes = np.diff(linear) / np.diff(2**curves.gamma_bits)
        assert slopes.min() >= -1e-8
        assert np.diff(slopes).max() <= 1e-7
        assert (curves.best_bits >= curves.input_response_bits - 1e-9).all()
        assert (curves.best_bits >= curves.guess_response_bits - 1e-9).all()
        full = utility_of(analyze(joint, np.eye(5)), order)
        assert curves.best_bits[-1] == pytest.approx(full)
        assert zeros or (curves.best_bits <= curves.gamma_bits + 1e-9).all()


@pytest.mark.parametrize("order", ORDERS)
def test_the_response_curves_are_randomized_response(example, order):
    joint, _ = example
    curves = frontier(joint, order)
    point = np.searchsorted(curves.gamma_bits, 0.8)
    for symbols, curve in (
        ([0, 1, 2], curves.input_response_bits),
        ([0, 1, 1], curves.guess_response_bits),
    ):

        def at(epsilon, symbols=symbols):
            return analyze(joint, randomized_response(max(symbols) + 1, epsilon)[symbols])

        gamma = curves.gamma_bits[point]
        epsilon = brentq(lambda e, g=gamma: at(e).conditional_maximal_leakage_bits - g, 0, 30)
        assert 0 < curve[point] == pytest.approx(utility_of(at(epsilon), order))
