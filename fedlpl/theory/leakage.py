"""What a channel gives the task, what it reveals of one attribute, and the most that it can."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from fedlpl.theory.tables import (
    MAX_PRODUCTS,
    MAX_TABLE_CELLS,
    Table,
    as_attribute,
    as_problem,
    given_label,
)

# Two probabilities, or sums of them, closer than this differ by rounding alone.
ROUNDING = 1e-12

_CELLS_AT_ONCE = 2_000_000

MAX_CELLS = 5_000_000
DEFAULT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Analysis:
    """The exact quantities of one channel.

    Inputs and labels of probability 0 are left out of everything but ε.

    Attributes:
        utility_bits: log acc(Y | Z) / acc(Y), the utility of order ∞.
        shannon_utility_bits: I(Y;Z), the utility of order 1.
        maximal_leakage_bits: The most that Z alone reveals about an attribute of X.
        conditional_maximal_leakage_bits: γ, which no attribute's gain exceeds. It is log max_y Σ_z
            max_x P(z | x, y), over the x that are possible with y.
        pair_maximal_leakage_bits: The maximal leakage of the pair (X, Y). It differs from that of X
            only if the channel uses the label.
        conditional_information_bits: I(X;Z | Y).
        ldp_epsilon_nats, ldp_epsilon_bits: The least ε of pure local DP. In JSON, infinity is null.
        assumption_a: Whether every label is possible for every input.
        depends_on_label: Whether P(z | x, y) varies with y, by more than 10⁻¹².
        perfect_lpp: Whether γ is 0, so that Z is independent of X given Y.
    """

    utility_bits: float
    shannon_utility_bits: float
    maximal_leakage_bits: float
    conditional_maximal_leakage_bits: float
    pair_maximal_leakage_bits: float
    conditional_information_bits: float
    ldp_epsilon_nats: float
    ldp_epsilon_bits: float
    assumption_a: bool
    depends_on_label: bool
    perfect_lpp: bool


def analyze(joint: ArrayLike, channel: ArrayLike) -> Analysis:
    """Return the utility, maximal leakage and local-DP ε of `channel` on `joint`.

    >>> found = analyze([[0.4, 0.1], [0.1, 0.4]], [[1, 0], [0, 1]])
    >>> round(found.utility_bits, 3), found.conditional_maximal_leakage_bits
    (0.678, 1.0)
    """
    joint, channel = as_problem(joint, channel)
    possible = joint > 0
    inputs, labels = possible.any(axis=1), possible.any(axis=0)
    by_input = _given_input(joint, channel)
    by_pair = by_input if channel.ndim == 2 else channel[possible]
    outcomes = label_and_output(joint, channel)
    excess = float(excess_by_label(joint, channel).max())
    epsilon = _ldp_epsilon(channel)
    return Analysis(
        utility_bits=min_entropy_utility(outcomes),
        shannon_utility_bits=shannon_utility(outcomes),
        maximal_leakage_bits=leakage_bits(excess_of(by_input)),
        conditional_maximal_leakage_bits=leakage_bits(excess),
        pair_maximal_leakage_bits=leakage_bits(excess_of(by_pair)),
        conditional_information_bits=_conditional_information(joint, channel, outcomes),
        ldp_epsilon_nats=epsilon,
        ldp_epsilon_bits=epsilon / math.log(2),
        assumption_a=bool(possible[np.ix_(inputs, labels)].all()),
        depends_on_label=_depends_on_label(joint, channel),
        perfect_lpp=excess <= ROUNDING,
    )


def label_and_output(joint: Table, channel: Table) -> Table:
    """Return the table P(y, z)."""
    outcomes: Table = (
        joint.T @ channel if channel.ndim == 2 else np.einsum("xy,xyz->yz", joint, channel)
    )
    return outcomes


def min_entropy_utility(outcomes: Table) -> float:
    """Return the bits by which the output raises the best guess of the label, from P(y, z)."""
    return ratio_bits(outcomes.max(axis=0).sum(), outcomes.sum(axis=1).max())


def shannon_utility(outcomes: Table) -> float:
    """Return the mutual information of the label and the output, in bits, from P(y, z)."""
    separate = _entropy(outcomes.sum(axis=0)) + _entropy(outcomes.sum(axis=1))
    return _without_rounding(float(separate - _entropy(outcomes).sum()))


def excess_by_label(joint: Table, channel: Table) -> Table:
    """Return 2^leakage − 1 among each label's possible inputs; 0 if the label never occurs."""
    excess = np.zeros(joint.shape[1])
    known: dict[bytes, float] = {}
    for label, possible in enumerate(joint.T > 0):
        if possible.any():
            support = possible.tobytes()
            if channel.ndim == 3 or support not in known:
                known[support] = excess_of(given_label(channel, label)[possible])
            excess[label] = known[support]
    return excess


def leakage_bits(excess: float) -> float:
    """Return the leakage for which 2^leakage − 1 is `excess`."""
    return math.log1p(excess) / math.log(2)


def ratio_bits(informed: float, uninformed: float) -> float:
    """Return, in bits, how much more often a best guess is right with more to go on."""
    return _without_rounding(math.log2(informed / uninformed))


def _without_rounding(bits: float) -> float:
    """Round a tiny value to 0, for a difference of nearly equal sums that cannot be negative."""
    return bits if bits > 1e-14 else 0.0


def excess_of(rows: Table) -> float:
    """Return 2^leakage − 1 of the channel with these rows."""
    # Taking off a row, which sums to 1, gives exactly 0 for equal rows and keeps small leaks.
    return float((rows.max(axis=0) - rows[0]).sum())


def _given_input(joint: Table, channel: Table) -> Table:
    """P(z | x) for the inputs that occur."""
    mass = joint.sum(axis=1)
    occurs = mass > 0
    if channel.ndim == 2:
        return np.compress(occurs, channel, axis=0)
    rows: Table = np.einsum("xy,xyz->xz", joint[occurs] / mass[occurs, None], channel[occurs])
    return rows


def _depends_on_label(joint: Table, channel: Table) -> bool:
    if channel.ndim == 2:
        return False
    at_likeliest_label = channel[np.arange(len(joint)), joint.argmax(axis=1)]
    return bool(np.abs(channel - at_likeliest_label[:, None])[joint > 0].max() > ROUNDING)


def _conditional_information(joint: Table, channel: Table, outcomes: Table) -> float:
    given_label_only = _entropy(outcomes).sum() - _entropy(outcomes.sum(axis=1))
    mass = joint.sum(axis=1) if channel.ndim == 2 else joint
    return _without_rounding(float(given_label_only - (mass * _entropy(channel)).sum()))


def _ldp_epsilon(channel: Table) -> float:
    """Return ε over every row: local DP is a promise about the mechanism, whatever inputs occur."""
    rows = channel.reshape(-1, channel.shape[-1])
    highest, lowest = rows.max(axis=0), rows.min(axis=0)
    sent = highest > 0
    if not lowest[sent].all():
        return math.inf
    return float((np.log(highest[sent]) - np.log(lowest[sent])).max())


def _entropy(mass: Table) -> Table:
    """−Σ p log₂ p along the last axis."""
    logs = np.log2(mass, out=np.zeros_like(mass), where=mass > 0)
    entropy: Table = -(mass * logs).sum(axis=-1)
    return entropy


@dataclass(frozen=True)
class AttributeLeakage:
    """The accuracy of four best guesses of an attribute, and their ratios in bits.

    Attributes:
        blind_accuracy, label_accuracy, output_accuracy, label_and_output_accuracy: acc(S), acc(S |
            Y), acc(S | Z) and acc(S | Y, Z).
        fundamental_bits: log acc(S | Y) / acc(S), which the label gives away.
        unconditional_bits: log acc(S | Z) / acc(S).
        gain_bits: log acc(S | Y, Z) / acc(S | Y), which Z adds to the label.
        delta_adv_bits: The gain less the utility.
    """

    blind_accuracy: float
    label_accuracy: float
    output_accuracy: float
    label_and_output_accuracy: float
    fundamental_bits: float
    unconditional_bits: float
    gain_bits: float
    delta_adv_bits: float


def attribute_leakage(
    joint: ArrayLike, channel: ArrayLike, attribute: ArrayLike
) -> AttributeLeakage:
    """Return what the label and the channel's output reveal about `attribute`.

    `attribute` is each input's value, or P(s | x), or P(s | x, y). Given the input and the
    label, it is independent of the output.

    >>> attribute_leakage([[0.25, 0.25], [0.25, 0.25]], [[1, 0], [0, 1]], ["f", "m"]).gain_bits
    1.0
    """
    joint, channel = as_problem(joint, channel)
    attribute = as_attribute(attribute, joint)
    _check_size(joint, channel, attribute)
    by_label = label_and_output(joint, attribute)
    blind, from_label = float(by_label.sum(axis=0).max()), float(by_label.max(axis=1).sum())
    from_output, from_both = _accuracies_with_output(joint, channel, attribute)
    gain = ratio_bits(from_both, from_label)
    return AttributeLeakage(
        blind_accuracy=blind,
        label_accuracy=from_label,
        output_accuracy=from_output,
        label_and_output_accuracy=from_both,
        fundamental_bits=ratio_bits(from_label, blind),
        unconditional_bits=ratio_bits(from_output, blind),
        gain_bits=gain,
        delta_adv_bits=gain - min_entropy_utility(label_and_output(joint, channel)),
    )


def _check_size(joint: Table, channel: Table, attribute: Table) -> None:
    (inputs, labels), outputs, values = joint.shape, channel.shape[-1], attribute.shape[-1]
    entries = int(np.count_nonzero(attribute)) * (labels if attribute.ndim == 2 else 1)
    products = (entries + labels * (inputs + values)) * outputs
    if products > MAX_PRODUCTS or labels * values > MAX_TABLE_CELLS:
        raise ValueError(
            f"an attribute with {values:,} values is too large to score over {labels:,} labels "
            f"and {outputs:,} outputs: the limits are {MAX_TABLE_CELLS:,} for labels × values "
            f"and {MAX_PRODUCTS:,} multiplications; merge values, labels or outputs"
        )


def _accuracies_with_output(joint: Table, channel: Table, attribute: Table) -> tuple[float, float]:
    """acc(S | Z) and acc(S | Y, Z), without ever holding all of P(s, y, z)."""
    from scipy.sparse import csr_array

    labels, values = joint.shape[1], attribute.shape[-1]
    if attribute.ndim == 2:
        to_values = [csr_array(attribute.T)] * labels
    else:
        to_values = [csr_array(attribute[:, label].T) for label in range(labels)]
    from_output = from_both = 0.0
    width = max(1, _CELLS_AT_ONCE // values)
    for start in range(0, channel.shape[-1], width):
        columns = channel[..., start : start + width]
        over_labels = np.zeros((values, columns.shape[-1]))
        for label in range(labels):
            mass = to_values[label] @ (joint[:, label, None] * given_label(columns, label))
            from_both += float(mass.max(axis=0).sum())
            over_labels += mass
        from_output += float(over_labels.max(axis=0).sum())
    return from_output, from_both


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
    """Build the P(s | x, y) with the largest gain, or the P(s | x) that leaks most by itself.

    Every input is cut into equally likely pieces, and the attribute is the piece's name (the
    "shattering" of Issa, Wagner and Kamath). No guess beats another until the output is seen.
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
