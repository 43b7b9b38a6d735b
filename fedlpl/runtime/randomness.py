"""Every random draw derives from the seed, its purpose, and who draws it when."""

import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

# The constants of NumPy's SeedSequence, whose output NumPy keeps the same in every release.
_INTO_THE_POOL, _OUT_OF_IT = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)
_MIX_LEFT, _MIX_RIGHT, _WORD = 0xCA01F9DD, 0x4973F715, 2**32
_HASHES_BEFORE_THE_IDS = 20
_CLIENTS_AT_ONCE, _ROUNDS_AT_ONCE = 128, 16


def numpy_rng(seed: int, purpose: str, *ids: int) -> np.random.Generator:
    """Return a NumPy generator for this seed, purpose and ids, apart from all others."""
    return np.random.Generator(np.random.PCG64(_sequence(seed, purpose, ids)))


def numpy_rng_among_many(seed: int, purpose: str, client: int, number: int) -> np.random.Generator:
    """Return `numpy_rng`, far sooner if the next clients and rounds are asked for too."""
    if seed >= _WORD**4:
        return numpy_rng(seed, purpose, client, number)
    states = _states(seed, purpose, client // _CLIENTS_AT_ONCE, number // _ROUNDS_AT_ONCE)
    hashed: Any = _Hashed(states[client % _CLIENTS_AT_ONCE, number % _ROUNDS_AT_ONCE])
    return np.random.Generator(np.random.PCG64(hashed))


def integer_seed(seed: int, purpose: str, *ids: int) -> int:
    """Return a 32-bit seed for this seed, purpose and ids, for libraries that want one."""
    return int(_sequence(seed, purpose, ids).generate_state(1)[0])


def torch_rng(
    seed: int, purpose: str, *ids: int, device: torch.device | str = "cpu"
) -> torch.Generator:
    """Return a torch generator for this seed, purpose and ids."""
    return torch.Generator(device).manual_seed(integer_seed(seed, purpose, *ids))


def _sequence(seed: int, purpose: str, ids: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *ids))


class _Hashed(ISeedSequence):
    """A generator's seed that is already worked out."""

    def __init__(self, state: NDArray[np.uint64]) -> None:
        self._state = state

    def generate_state(self, n_words: int, dtype: Any = None) -> NDArray[np.uint64]:
        return self._state


@lru_cache(maxsize=32)
def _states(seed: int, purpose: str, clients: int, rounds: int) -> NDArray[np.uint64]:
    """Return [client, round, word]: what `_sequence` gives PCG64, for a block of each."""
    pool = np.asarray(_sequence(seed, purpose, ()).pool)
    blocks = (clients, _CLIENTS_AT_ONCE, (-1, 1, 1)), (rounds, _ROUNDS_AT_ONCE, (-1, 1))
    for place, (block, size, shape) in enumerate(blocks):
        ids = np.arange(block * size, (block + 1) * size, dtype=np.uint32).reshape(shape)
        hashed = _hashed(ids, *_INTO_THE_POOL, _HASHES_BEFORE_THE_IDS + 4 * place, 4)
        pool = _MIX_LEFT * pool - _MIX_RIGHT * hashed
        pool ^= pool >> 16
    return _hashed(np.tile(pool, 2), *_OUT_OF_IT, 0, 8).astype("<u4").view("<u8").astype(np.uint64)


def _hashed(words: NDArray[Any], first: int, factor: int, done: int, count: int) -> NDArray[Any]:
    """Return the next `count` hashes of a series, along the last axis."""
    powers = (pow(factor, done + at, _WORD) for at in range(count + 1))
    constants = np.array([first * power % _WORD for power in powers], dtype=np.uint32)
    hashes: NDArray[np.uint32] = (words ^ constants[:-1]) * constants[1:]
    hashes ^= hashes >> 16
    return hashes
