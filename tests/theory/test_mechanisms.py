"""The closed forms against known values, numerical integration and sampling."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from fedlpl.theory import analyze, mechanisms, randomized_response
from fedlpl.theory.mechanisms import (
    duchi_leakage_bits,
    duchi_radius,
    laplace_leakage_bits,
    privunit_leakage_bits,
    privunit_parameters,
    randomized_response_leakage_bits,
)


@pytest.mark.parametrize(
    ("function", "size", "expected"),
    [
        (randomized_response_leakage_bits, 2, 0.548059),
        (randomized_response_leakage_bits, 10, 1.213934),
        (laplace_leakage_bits, 1, 0.584963),
        (laplace_leakage_bits, 2, 0.700440),
        (laplace_leakage_bits, 256, 0.721348),
        (duchi_radius, 1, 2.163953),
        (duchi_radius, 8, 7.435597),
    ],
)
def test_known_values(function, size, expected):
    assert function(1.0, size) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("epsilon", "probability", "mse", "bits"),
    [
        (1, 0.590, 1620.5, 0.770),
        (2, 0.671, 413.9, 1.633),
        (4, 0.792, 111.4, 3.603),
        (8, 0.902, 34.0, 8.188),
    ],
)
def test_known_privunit_values(epsilon, probability, mse, bits):
    found = privunit_parameters(epsilon, 256)
    assert found.probability == pytest.approx(probability, abs=5e-4)
    assert found.mse == pytest.approx(mse, abs=0.05)
    assert privunit_leakage_bits(epsilon, 256) == pytest.approx(bits, abs=5e-4)


@pytest.mark.parametrize(("symbols", "keep"), [(2, 0.731059), (10, 0.231969)])
def test_randomized_response_matches_its_channel(symbols, keep):
    channel = randomized_response(symbols, 1.0)
    found = analyze(np.full((symbols, 1), 1 / symbols), channel)
    assert channel[0, 0] == pytest.approx(keep, abs=1e-6)
    assert randomized_response_leakage_bits(1.0, symbols) == pytest.approx(
        found.maximal_leakage_bits
    )


def test_laplace_matches_a_grid_in_the_plane():
    axis, step = np.linspace(-16, 16, 1281, retstep=True)
    x, y = np.meshgrid(axis, axis, sparse=True)
    scale = 2 / 3
    laplace = np.exp(-np.maximum(abs(x) + abs(y) - 1, 0) / scale) / (2 * scale) ** 2
    assert 2 ** laplace_leakage_bits(3, 2) == pytest.approx(laplace.sum() * step**2, rel=1e-3)


@pytest.mark.parametrize("dimension", [1, 400, 500, 10**7])
@pytest.mark.parametrize("epsilon", [1e-3, 1e3])
def test_laplace_matches_the_poisson_distribution(epsilon, dimension):
    expected = epsilon / 2 + stats.poisson.logcdf(dimension, epsilon / 2)
    assert laplace_leakage_bits(epsilon, dimension) == pytest.approx(expected / math.log(2))


def test_duchi_is_unbiased_and_leaks_under_a_bit():
    directions = np.random.default_rng(0).normal(size=(200_000, 8))
    along = np.abs(directions[:, 0]) / np.linalg.norm(directions, axis=1)
    assert duchi_radius(1, 8) * along.mean() * (2 * special.expit(1) - 1) == pytest.approx(
        1, abs=0.005
    )
    assert duchi_radius(1, 256) ** 2 - 1 == pytest.approx(1878.35, abs=0.005)
    assert duchi_radius(1e3, 10**7) == pytest.approx(
        math.sqrt(math.pi / 2 * (1e7 - 0.5)), rel=1e-12
    )
    assert (duchi_leakage_bits(1), duchi_leakage_bits(1e3)) == pytest.approx(
        (0.548059, 1), abs=1e-6
    )


@pytest.mark.parametrize("dimension", [1, 2, 256, 10**7])
@pytest.mark.parametrize("epsilon", [1e-3, 1, 8, 50, 1e3])
def test_privunit_is_private_unbiased_and_has_the_least_error(epsilon, dimension):
    def mean_and_error(p, t):
        halves = [(p, t, t + 12), (1 - p, t, -12)]
        moments = np.zeros(2)
        for share, start, end in halves:
            along = np.linspace(start, end, 40_001)
            density = special.softmax(-(along**2) / 2)
            mass, *sums = (integrate.simpson(density * along**power) for power in range(3))
            moments += share * np.array(sums) / mass
        return moments[0], (moments[1] + dimension - 1) / moments[0] ** 2 - 1

    def private_probability(t):
        return special.expit(epsilon + stats.norm.logsf(t) - stats.norm.logcdf(t))

    found = privunit_parameters(epsilon, dimension)
    assert found.probability == pytest.approx(private_probability(found.threshold))
    assert (found.mean, found.mse) == pytest.approx(
        mean_and_error(found.probability, found.threshold)
    )
    for other in found.threshold + np.array([-0.3, -0.02, 0.02, 0.3]):
        assert mean_and_error(private_probability(other), other)[1] > found.mse


@pytest.mark.parametrize("epsilon", [0.5, 4, 12])
def test_privunit_leakage_matches_its_best_input_on_a_grid(epsilon):
    found = privunit_parameters(epsilon, 2)
    norms = np.linspace(0, 12, 1_200_001)
    # The input that points along z gives it the most density.
    favor = np.where(
        norms >= found.threshold,
        found.probability / stats.norm.sf(found.threshold),
        (1 - found.probability) / stats.norm.cdf(found.threshold),
    )
    total = integrate.trapezoid(favor * stats.rayleigh.pdf(norms), norms)
    assert 2 ** privunit_leakage_bits(epsilon, 2) == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize("dimension", [1, 2, 7, 30])
def test_chi_square_tail_past_underflow(dimension):
    square = 2000.0
    at_start = stats.chi2.logpdf(square, dimension)
    area = integrate.quad(
        lambda x: math.exp(stats.chi2.logpdf(x, dimension) - at_start), square, square + 200
    )[0]
    expected = at_start + math.log(area)
    assert mechanisms._log_chi_square_tail(square, dimension) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    "leakage", [randomized_response_leakage_bits, laplace_leakage_bits, privunit_leakage_bits]
)
@pytest.mark.parametrize("size", [2, 3, 256, 10**7])
def test_leakage_grows_with_epsilon_and_stays_below_it(leakage, size):
    epsilons = np.logspace(-3, 3, 25)
    bits = np.array([leakage(epsilon, size) for epsilon in epsilons])
    assert (bits > 0).all()
    assert (bits <= epsilons / math.log(2)).all()
    assert (np.diff(bits) >= 0).all()


@pytest.mark.parametrize(
    "function",
    [
        randomized_response_leakage_bits,
        laplace_leakage_bits,
        duchi_radius,
        privunit_leakage_bits,
    ],
)
@pytest.mark.parametrize("arguments", [(0, 2), (math.nan, 2), (math.inf, 2), (1, 0), (1, 2.5)])
def test_bad_arguments_are_refused(function, arguments):
    with pytest.raises(ValueError, match="; give a"):
        function(*arguments)
