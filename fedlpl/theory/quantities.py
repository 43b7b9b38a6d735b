"""What a channel gives the task, and the most that it can give an attacker."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedlpl.theory.tables import Table, as_problem, given_label

# Two probabilities, or sums of them, closer than this differ by rounding alone.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Analysis:
    """The exact quantities of one channel. docs/theory.md defines each."""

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
    """Utility, maximal leakage and local-DP ε of `channel` on the distribution `joint`.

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
    """For each label, 2^leakage − 1 among its possible inputs; 0 for a label that never occurs."""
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
    """How much more often a best guess is right with more to go on, which is never less."""
    return _without_rounding(math.log2(informed / uninformed))


def _without_rounding(bits: float) -> float:
    """Round a tiny value to 0, for a difference of nearly equal sums that cannot be negative."""
    return bits if bits > 1e-14 else 0.0


def excess_of(rows: Table) -> float:
    """2^leakage − 1 of the channel with these rows."""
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
