import numpy as np
import pytest
from scipy import stats

from fedlpl.audit import distinguisher
from fedlpl.theory import gaussian


@pytest.mark.parametrize(("errors", "epsilon"), [(0, 5.6006), (100, 1.9897), (269, 0.8586)])
def test_epsilon_from_errors_in_a_thousand_trials(errors, epsilon):
    found = distinguisher.epsilon_lower(1000 - errors, errors, 1000, 0.05, delta=0)
    assert found == pytest.approx(epsilon, abs=1e-4)


def test_the_limits_at_both_ends():
    assert distinguisher.upper_limit([0, 1000], 1000, 0.025) == pytest.approx(
        [0.003682, 1], abs=1e-6
    )


def test_the_same_counts_read_both_ways():
    separation = float(distinguisher.separation_lower(691, 309, 1000, 0.05))
    assert separation == pytest.approx(0.8322, abs=1e-4)
    assert gaussian.epsilon_at(1e-5, separation) == pytest.approx(3.543, abs=1e-3)
    assert distinguisher.epsilon_lower(691, 309, 1000, 0.05, 1e-5) == pytest.approx(0.669, abs=1e-3)


def test_hits_that_delta_explains_prove_nothing():
    assert distinguisher.epsilon_lower(100, 0, 1000, 0.05, delta=0.1) == -np.inf


@pytest.mark.parametrize(("rate", "false_rate"), [(0.73, 0.27), (0.05, 0.001), (0.999, 0.5)])
def test_the_exact_chance_of_overstating_is_within_the_error(rate, false_rate):
    hits, false_hits = np.arange(301)[:, None], np.arange(301)
    chances = stats.binom.pmf(hits, 300, rate) * stats.binom.pmf(false_hits, 300, false_rate)
    epsilons = distinguisher.epsilon_lower(hits, false_hits, 300, 0.05, delta=0)
    separations = distinguisher.separation_lower(hits, false_hits, 300, 0.05)
    assert chances[epsilons > np.log(rate / false_rate)].sum() <= 0.05
    assert chances[separations > stats.norm.ppf(rate) - stats.norm.ppf(false_rate)].sum() <= 0.05
