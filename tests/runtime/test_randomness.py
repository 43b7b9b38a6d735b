"""The quick way to seed a client's batch gives the very generator that the plain way does."""

import pytest

from fedlpl.runtime.randomness import numpy_rng, numpy_rng_among_many


@pytest.mark.parametrize("seed", [0, 100, 2**32 - 1, 2**70, 2**130])
def test_generators_that_are_seeded_together_are_those_seeded_alone(seed):
    for ids in [(0, 0), (1, 2), (127, 15), (128, 16), (99_999, 1_000_000)]:
        quick, plain = (rng(seed, "batch", *ids) for rng in (numpy_rng_among_many, numpy_rng))
        assert quick.bit_generator.state == plain.bit_generator.state
