"""Every random draw derives from the seed, its purpose, and who draws it when."""

import zlib

import numpy as np
import torch


def numpy_rng(seed: int, purpose: str, *ids: int) -> np.random.Generator:
    """Return a NumPy generator for this seed, purpose and ids, apart from all others."""
    return np.random.default_rng(_sequence(seed, purpose, ids))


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
