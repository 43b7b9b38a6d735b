"""Each bound beside an independent value, and beside the best attack on an exact case."""

import itertools
import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from dp_accounting.pld.common import DifferentialPrivacyParameters
from scipy.integrate import quad
from scipy.optimize import linprog
from scipy.stats import norm

from fedlpl.theory import gaussian
from fedlpl.theory.curves import ClippedGaussian, Gaussian, Pure, sampled_gaussian


def pure(epsilon, releases):
    return Pure(epsilon, math.inf, releases)


def transcripts(channels):
    """Return [secret, transcript]. Each channel is [the outputs so far, secret, output]."""
    joint = np.ones((channels[0].shape[1], 1))
    for channel in channels:
        joint = np.einsum("sh,hso->sho", joint, channel).reshape(len(joint), -1)
    return joint


def best_test(ours, theirs, false_positives):
    return -linprog(-ours, [theirs], [false_positives], bounds=(0, 1)).fun


def randomized_response(epsilon, values):
    odds = np.exp(epsilon * np.eye(values))
    return odds / odds.sum(axis=1, keepdims=True)


def best_of_the_simplex(radius, values):
    """Return how often the best guess is right, where the inputs are a simplex's corners."""
    lead = radius * math.sqrt(values / (values - 1))
    return quad(lambda z: norm.pdf(z) * norm.cdf(z + lead) ** (values - 1), -10, 10)[0]


@pytest.mark.parametrize(("epsilon", "releases"), [(0.05, 30), (0.01, 301), (0.5, 4)])
def test_pure_releases_compose_as_in_dp_accounting(epsilon, releases):
    one = pld.from_privacy_parameters(DifferentialPrivacyParameters(epsilon, 0), epsilon / 1000)
    theirs, ours = one.self_compose(releases), pure(epsilon, releases)
    assert 2 ** ours.gain_bits(2) - 1 == pytest.approx(theirs.get_delta_for_epsilon(0), rel=0.01)
    grid = np.linspace(0, 3, 601)
    power = min(0.01 * np.exp(grid) + theirs.get_delta_for_epsilon(grid))
    assert ours.power(0.01) == pytest.approx(power, rel=0.01)


def test_randomized_responses_reach_the_pure_bounds():
    ours, theirs = transcripts(
        [np.tile(randomized_response(0.3, 2), (2**before, 1, 1)) for before in range(7)]
    )
    curve = pure(0.3, 7)
    assert 2 ** curve.gain_bits(2) == pytest.approx(np.maximum(ours, theirs).sum())
    for false_positives in (0.001, 0.01, 0.4):
        best = best_test(ours, theirs, false_positives)
        assert curve.power(false_positives) == pytest.approx(best)
    assert pure(0.05, 30).gain_bits(2) == pytest.approx(0.148, abs=1e-3)


@pytest.mark.parametrize("values", [2, 3, 4])
def test_no_adaptive_mechanism_beats_the_pure_bounds(values):
    rng, curve = np.random.default_rng(0), pure(0.7, 3)
    response = randomized_response(0.7, values)

    def channel(histories):
        """After each history, the secret is mapped to any symbol, which is then randomized."""
        maps = [rng.permutation(values), rng.integers(values, size=values)]
        return np.stack([response[maps[rng.random() < 0.3]] for _ in range(histories)])

    for _ in range(20):
        joint = transcripts([channel(values**before) for before in range(3)])
        assert joint.max(axis=0).sum() <= 2 ** curve.gain_bits(values) + 1e-9
        assert best_test(joint[0], joint[1], 0.05) <= curve.power(0.05) + 1e-9


def test_the_pure_bounds_hold_at_the_extremes():
    assert (pure(1e3, 300).gain_bits(8), pure(1e3, 300).power(0.01)) == (3, 1)
    assert pure(2, 100_000).gain_bits(2) == 1
    assert pure(0, 5).gain_bits(3) == pytest.approx(0, abs=1e-12)
    assert Pure(1.0, 0.01, 5).gain_bits(2) == 0.05


@pytest.mark.parametrize(("values", "bits"), [(2, 0.2), (3, 0.28), (5, 0.36), (10, 0.45)])
def test_a_secret_of_several_values_is_bounded_just_above_the_best_attack(values, bits):
    separation = gaussian.separation_for_gain(0.2)
    bound = ClippedGaussian(separation).gain_bits(values)
    best = math.log2(values * best_of_the_simplex(separation / 2, values))
    assert bound == pytest.approx(bits, abs=0.005)
    assert best - 1e-9 <= bound < 1.1 * best


@pytest.mark.parametrize(
    ("separation", "values"), [*itertools.product([0.01, 1.0, 6.0], [2, 3, 50])]
)
def test_inputs_that_are_only_near_each_other_get_a_wider_bound(separation, values):
    """A simplex with edges of that length does not fit in the ball of half of it."""
    radius = separation * math.sqrt((values - 1) / (2 * values))
    best = math.log2(values * best_of_the_simplex(radius, values))
    clipped, near = (kind(separation).gain_bits(values) for kind in (ClippedGaussian, Gaussian))
    assert max(best, clipped) <= near + 1e-9
    assert values > 2 or near == pytest.approx(clipped)


def test_dp_sgds_bound_on_several_values_is_above_the_best_attack():
    """One step, in which a record with one of three gradients on a circle is drawn or not."""
    rate, noise = 0.3, 0.8
    best = rate * best_of_the_simplex(1 / noise, 3) + (1 - rate) / 3
    assert 3 * best <= 2 ** sampled_gaussian(noise, rate, 1).gain_bits(3) < 1.2 * 3 * best


def test_a_guess_at_a_clipped_input_is_bounded_just_above_the_best_attack():
    separation = gaussian.separation_for(8, 1e-5)
    curve, best = ClippedGaussian(separation), best_of_the_simplex(separation / 2, 100)
    assert (curve.power(0.01), curve.success(0.01)) == pytest.approx((0.2545, 0.0677), abs=1e-4)
    assert best <= curve.success(0.01) < 1.1 * best
    assert Gaussian(separation).success(0.01) == curve.power(0.01)
