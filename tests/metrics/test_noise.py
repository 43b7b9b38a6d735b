"""The test for noise, on residuals whose truth is known."""

import numpy as np
import pytest

from fedlpl.metrics.noise import Residuals

SHAPES = {"weight": (4, 20), "bias": (1, 4)}


def residuals(seed, noise=1.0, signal=0.0, lasting=0.0, senders=3, rounds=10):
    rng = np.random.default_rng(seed)
    added, real, bare = rng.normal(size=(3, senders * rounds, 84)).astype(np.float32)
    own = np.tile(rng.normal(size=(senders, 84)), (rounds, 1)).astype(np.float32)
    names, numbers = np.tile(np.arange(senders), rounds), np.arange(rounds).repeat(senders)
    real = noise * added + signal * real + lasting * own
    return Residuals(real, signal * bare, SHAPES, [f"site {x}" for x in names], numbers.tolist())


def test_honest_noise_is_never_contradicted_and_its_interval_holds_it():
    every = [residuals(seed, signal=0.2, lasting=seed % 3) for seed in range(200)]
    assert not any(each.contradiction() for each in every)
    assert sum(each.estimate.low < 1 < each.estimate.high for each in every) >= 188
    assert sum(not [*each.doubts()] for each in every) >= 195


@pytest.mark.parametrize("lasting", [0.0, 2.0])
def test_too_little_is_found_even_behind_a_signal_that_lasts(lasting):
    assert residuals(0, noise=0.5, lasting=lasting).contradiction()


def test_one_site_without_noise_is_named():
    found = residuals(0)
    found.real[1::3] *= 0.1
    assert found.contradiction().endswith("of the declared noise in site 1, in all rounds")


def test_the_same_noise_in_just_two_messages_is_found():
    found = residuals(0, signal=0.1)
    found.real[29] = found.real[4] + 0.1 * found.real[29]
    assert found.contradiction().startswith("site 1 in round 1 and site 2 in round 9 have the same")


@pytest.mark.parametrize(
    ("changes", "doubt"),
    [
        ({"noise": 0.1, "signal": 1.0}, "seem to hold only"),
        ({"signal": 2.0}, "could hide its absence"),
        ({"noise": 2.0}, "times as much as the claim explains"),
        ({"senders": 1, "rounds": 1, "noise": 0.92}, "record more rounds"),
    ],
)
def test_what_cannot_be_told_is_a_doubt(changes, doubt):
    found = residuals(0, **changes)
    assert found.contradiction() is None
    assert doubt in next(found.doubts())
