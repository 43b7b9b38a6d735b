"""Divides rows between the attacker, the held-out test and the clients."""

from dataclasses import dataclass

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.errors import InputError

MIN_UNITS = 20
_ATTACKER_SHARE = 0.2
_HELD_OUT_SHARE = 0.2  # of what the attacker leaves


@dataclass(frozen=True)
class Split:
    """The rows of the attacker, of the held-out test, and of the clients."""

    attacker: Ints
    held_out: Ints
    training: Ints


def split_rows(units: Ints, rng: np.random.Generator) -> Split:
    """Split the rows at random. Those of one unit (one person, say) stay together.

    >>> split = split_rows(np.arange(13_143), np.random.default_rng(0))
    >>> len(split.attacker), len(split.training), len(split.held_out)
    (2629, 8411, 2103)
    """
    if len(np.unique(units)) < MIN_UNITS:
        raise InputError(
            f"the data has {len(np.unique(units))} independent records (rows, or people); "
            f"a study needs at least {MIN_UNITS}, and some thousands to find a leak; add rows"
            + (", or pass --split-by row" if len(units) >= MIN_UNITS else "")
        )
    attacker = round(_ATTACKER_SHARE * len(units))
    held_out = round(_HELD_OUT_SHARE * (len(units) - attacker))
    return Split(*deal(units, [attacker, held_out, len(units) - attacker - held_out], rng))


def deal(units: Ints, sizes: list[int], rng: np.random.Generator) -> list[Ints]:
    """Deal the positions of `units` to random parts of about these sizes, cutting no unit."""
    _, unit_of_row, unit_sizes = np.unique(units, return_inverse=True, return_counts=True)
    order = rng.permutation(len(unit_sizes))
    cuts = np.searchsorted(np.cumsum(unit_sizes[order]), np.cumsum(sizes)[:-1], side="right")
    # However large one unit is, every part gets at least one.
    ranks = np.arange(1, len(sizes))
    cuts = np.clip(np.maximum.accumulate(cuts - ranks), 0, len(order) - len(sizes)) + ranks
    part_of_unit = np.empty(len(order), dtype=np.int64)
    part_of_unit[order] = np.searchsorted(cuts, np.arange(len(order)), side="right")
    return positions_by_part(part_of_unit[unit_of_row], len(sizes))


def positions_by_part(parts: Ints, count: int) -> list[Ints]:
    """Return, for each of `count` parts, the positions that `parts` gives to it."""
    ends = np.cumsum(np.bincount(parts, minlength=count))
    return np.split(np.argsort(parts, kind="stable"), ends[:-1])


def equal_sizes(total: int, parts: int) -> list[int]:
    """Return sizes that add up to `total` and differ by at most 1."""
    size, left_over = divmod(total, parts)
    return [size + 1 if part < left_over else size for part in range(parts)]
