import math

import numpy as np
import pytest
from scipy.stats import norm

from fedlpl.theory import gaussian


@pytest.mark.parametrize(
    ("epsilon", "noise", "bound"),
    [
        (1, 7.461263, 0.146157),
        (2, 3.987625, 0.260643),
        (4, 2.162324, 0.439626),
        (8, 1.200458, 0.673705),
    ],
)
def test_known_noise_and_bounds(epsilon, noise, bound):
    separation = gaussian.separation_for(epsilon, 1e-5)
    assert 2 / separation == pytest.approx(noise, abs=1e-6)
    assert gaussian.gain_bound_bits(separation) == pytest.approx(bound, abs=1e-6)


@pytest.mark.parametrize("epsilon", [1e-3, 0.5, 30, 1e3])
@pytest.mark.parametrize("delta", [1e-12, 1e-5, 0.1])
def test_the_curve_inverts(epsilon, delta):
    separation = gaussian.separation_for(epsilon, delta)
    assert gaussian.epsilon_at(delta, separation) == pytest.approx(epsilon, rel=1e-5)


def test_one_unit_of_separation():
    assert gaussian.epsilon_at(1e-5, 1.0) == pytest.approx(4.377, abs=1e-3)


@pytest.mark.parametrize("values", [3, 10, 500])
def test_the_many_valued_bound_is_the_least_on_the_curve_from_zero(values):
    on_curve = [math.exp(e) + values * gaussian.delta_at(e, 0.25) for e in np.linspace(0, 4, 4001)]
    assert gaussian.gain_bound_bits(0.5, values) == pytest.approx(
        math.log2(min(on_curve)), abs=1e-5
    )
    assert min(on_curve) <= 1 + (values - 1) * (2 * norm.cdf(0.25) - 1) + 1e-12
