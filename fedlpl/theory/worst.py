"""Builds the attribute that a channel reveals most.

Every input is cut into equally likely pieces, and the attribute is the piece's name (the
"shattering" of Issa, Wagner and Kamath). No guess beats another until the output is seen.
"""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from fedlpl.theory.attributes import attribute_leakage
from fedlpl.theory.quantities import ROUNDING, analyze, excess_by_label
from fedlpl.theory.tables import Table, as_problem

MAX_CELLS = 5_000_000
DEFAULT_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class WorstAttribute:
    """The attribute that a channel reveals most, beside the bound on all attributes.

    `leakage_bits` is measured on `attribute` like any other's, not copied from the bound.
    """

    attribute: Table
    leakage_bits: float
    bound_bits: float
    attains_bound: bool


def worst_attribute(
    joint: ArrayLike,
    channel: ArrayLike,
    *,
    conditional: bool = True,
    tolerance: float = DEFAULT_TOLERANCE,
) -> WorstAttribute:
    """P(s | x, y) with the largest gain, or P(s | x) that leaks most without the label.

    Where some labels leak more than others, no finite attribute reaches the conditional bound,
    and the one returned is within `tolerance` bits of it.

    >>> worst = worst_attribute([[0.4, 0.1], [0.1, 0.4]], [[1, 0], [0, 1]])
    >>> round(worst.leakage_bits, 9), worst.bound_bits, worst.attribute.shape
    (1.0, 1.0, (2, 2, 5))
    """
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < math.inf):
        raise ValueError(f"tolerance is {tolerance}; give a number of bits above 0")
    joint, channel = as_problem(joint, channel)
    analysis = analyze(joint, channel)
    if conditional:
        pieces, attains = _pieces_by_label(joint, channel, tolerance)
        attribute = _cut(joint, pieces, can_loosen=not attains)
        measured = attribute_leakage(joint, channel, attribute).gain_bits
        bound = analysis.conditional_maximal_leakage_bits
        return WorstAttribute(attribute, measured, bound, attains)
    mass = joint.sum(axis=1, keepdims=True)
    attribute = _cut(mass, _lightest(mass), can_loosen=False)[:, 0]
    measured = attribute_leakage(joint, channel, attribute).unconditional_bits
    return WorstAttribute(attribute, measured, analysis.maximal_leakage_bits, attains_bound=True)


def _pieces_by_label(joint: Table, channel: Table, tolerance: float) -> tuple[Table, bool]:
    """The mass of one piece under each label, and whether they attain the bound.

    2^gain is the mean of the labels' 2^leakage, weighted by these masses. So the labels that leak
    less are cut finer, until they hardly count.
    """
    pieces = _lightest(joint)
    occurs = joint.any(axis=0)
    excess = excess_by_label(joint, channel)
    shortfall = (excess.max() - excess) / (1 + excess.max())
    lesser = occurs & (shortfall > ROUNDING)
    if not lesser.any():
        return pieces, True
    allowed = -math.expm1(-tolerance * math.log(2)) * pieces[occurs & ~lesser].sum()
    pieces[lesser] = np.minimum(pieces[lesser], allowed / shortfall[lesser].sum())
    return pieces, False


def _lightest(mass: Table) -> Table:
    """Each column's least positive entry, or 1 if it has none."""
    lightest: Table = np.where(mass > 0, mass, 1.0).min(axis=0)
    return lightest


def _cut(mass: Table, pieces: Table, can_loosen: bool) -> Table:
    """P(s | x, y) when `mass[x][y]` is cut into `pieces[y]`, the last taking the remainder."""
    with np.errstate(over="ignore", divide="ignore"):
        ratios = np.divide(mass, pieces, out=np.zeros_like(mass), where=mass > 0)
        # 0.3 / 0.1 is not 3 in floating point; a ratio just above 3 must not add a fourth piece.
        counts = np.ceil(ratios - 1e-9)
        values = float(counts.sum(axis=0).max())
    if values * mass.size > MAX_CELLS:
        remedy = "merge or drop the rarest inputs"
        raise ValueError(
            f"the worst attribute is too large to build: it needs {values:.3g} values, so "
            f"{values * mass.size:.3g} table cells, and the limit is {MAX_CELLS:,}; "
            + (f"raise the tolerance, or {remedy}" if can_loosen else remedy)
        )
    attribute = np.zeros((*mass.shape, int(values)))
    attribute[mass == 0, 0] = 1  # never drawn, but every row must be a distribution
    starts = counts.cumsum(axis=0) - counts  # the label is known, so labels can share names
    for cell in map(tuple, np.argwhere(mass > 0)):
        row = attribute[cell][int(starts[cell]) : int(starts[cell] + counts[cell])]
        row[:] = 1 / ratios[cell]
        row[-1] = (ratios[cell] - (len(row) - 1)) / ratios[cell]
    return attribute
