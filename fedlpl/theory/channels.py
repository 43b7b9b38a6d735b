"""Channels to compare with: randomized response, and the best one that leaks at most γ.

The best channel comes from a linear program, which is exact: it ranges over all channels computed
from the input alone, with any number of outputs.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedlpl.theory.leakage import (
    excess_of,
    label_and_output,
    leakage_bits,
    min_entropy_utility,
    shannon_utility,
)
from fedlpl.theory.tables import MAX_TABLE_CELLS, Table, as_joint

MAX_SYMBOLS = math.isqrt(MAX_TABLE_CELLS)

MAX_CONSTRAINTS = 5_000
MAX_SHANNON_INPUTS = 12
MAX_SHANNON_LABELS = 64

# One row for each set of inputs that the attacker may know X to lie in.
Supports = NDArray[np.bool_]

_SOLVED_POINTS = 33
_EVEN_POINTS = 41


def randomized_response(symbols: int, epsilon: float) -> Table:
    """Return the channel that sends the true symbol e^epsilon times as often as each other one.

    >>> randomized_response(2, math.log(3)).round(6).tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    """
    if not isinstance(symbols, Integral) or not 1 <= symbols <= MAX_SYMBOLS:
        raise ValueError(f"symbols is {symbols!r}; give a whole number from 1 to {MAX_SYMBOLS:,}")
    if not (isinstance(epsilon, Real) and float(epsilon) >= 0):
        raise ValueError(f"epsilon is {epsilon}; give a number of nats, 0 or more")
    channel = np.full((symbols, symbols), math.exp(-epsilon))
    np.fill_diagonal(channel, 1)
    return channel / (1 + (symbols - 1) * math.exp(-epsilon))


@dataclass(frozen=True, eq=False)
class BestChannel:
    """The most useful channel within a limit on leakage.

    `utility_bits` and `leakage_bits` are measured on `channel`, which is P(z | x).
    """

    channel: Table
    utility_bits: float
    leakage_bits: float


def best_channel(
    joint: ArrayLike, gamma: float, *, order: float = math.inf, conditional: bool = True
) -> BestChannel:
    """Maximize utility of `order` ∞ or 1, keeping (conditional) maximal leakage within `gamma`.

    >>> round(best_channel([[0.4, 0.1], [0.1, 0.4]], gamma=0.5).utility_bits, 4)
    0.3202
    """
    joint = as_joint(joint)
    if not (isinstance(gamma, Real) and float(gamma) >= 0):
        raise ValueError(f"gamma is {gamma}; give a number of bits, 0 or more")
    if order not in (1, math.inf):
        raise ValueError(f"order is {order!r}; give 1 or math.inf")
    occurs = joint.any(axis=1)
    present = joint[np.ix_(occurs, joint.any(axis=0))]
    supports = label_supports(present) if conditional else np.ones((1, len(present)), dtype=bool)
    allowed = math.expm1(min(gamma, math.log2(len(present))) * math.log(2))
    solve = _best_subsets if order == 1 else _best_guesses
    rows = _within_budget(solve(present, supports, 1 + allowed), supports, allowed)
    # Copying a row for an input that never occurs keeps the leakage even if it does.
    channel = np.tile(rows[0], (len(joint), 1))
    channel[occurs] = rows
    return BestChannel(
        channel,
        utility(label_and_output(joint, channel), order),
        leakage_bits(_largest_excess(rows, supports)),
    )


def utility(outcomes: Table, order: float) -> float:
    """Return the utility of that order, in bits, of the table P(y, z)."""
    return shannon_utility(outcomes) if order == 1 else min_entropy_utility(outcomes)


def label_supports(joint: Table) -> Supports:
    """Return each distinct set of inputs that some label leaves possible."""
    distinct = {possible.tobytes(): possible for possible in joint.T > 0 if possible.any()}
    return np.array(list(distinct.values()))


def _largest_excess(channel: Table, supports: Supports) -> float:
    return max(excess_of(channel[support]) for support in supports)


def _best_guesses(joint: Table, supports: Supports, budget: float) -> Table:
    """Solve for order ∞.

    Replacing Z by the best guess of Y from it keeps utility and adds no leakage.
    So the outputs are the labels, and accuracy is linear in the channel. The variables are the
    channel and, for each support, a ceiling on each column.
    """
    from scipy import sparse

    inputs, labels = joint.shape
    support_of, input_of = np.nonzero(supports)
    if len(input_of) * labels > MAX_CONSTRAINTS:
        raise ValueError(
            f"the best channel for {inputs:,} inputs and {labels:,} labels needs "
            f"{len(input_of) * labels:,} constraints, and the limit is {MAX_CONSTRAINTS:,}; "
            "merge inputs or labels"
        )
    each_input = sparse.eye_array(inputs, format="csr")
    each_support = sparse.eye_array(len(supports), format="csr")
    each_label, all_labels = sparse.eye_array(labels), np.ones((1, labels))
    entries = sparse.kron(each_input[input_of], each_label)
    ceilings = sparse.kron(each_support[support_of], each_label)
    unused = sparse.csr_array((inputs, ceilings.shape[1]))
    solution = _maximize(
        np.concatenate([joint.ravel(), np.zeros(ceilings.shape[1])]),
        A_ub=sparse.block_array(
            [[entries, -ceilings], [None, sparse.kron(each_support, all_labels)]]
        ),
        b_ub=np.concatenate([np.zeros(entries.shape[0]), np.full(len(supports), budget)]),
        A_eq=sparse.hstack([sparse.kron(each_input, all_labels), unused]),
        b_eq=np.ones(inputs),
    )
    return solution[: joint.size].reshape(joint.shape)


def _best_subsets(joint: Table, supports: Supports, budget: float) -> Table:
    """Solve for order 1.

    Slicing a column into level sets keeps its maxima and loses no information.
    So each output is a subset of the inputs, sent with one probability by all its members, and
    information and leakage are both linear in those probabilities.
    """
    inputs, labels = joint.shape
    if inputs > MAX_SHANNON_INPUTS or labels > MAX_SHANNON_LABELS:
        raise ValueError(
            f"the best channel of order 1 is limited to {MAX_SHANNON_INPUTS} inputs and "
            f"{MAX_SHANNON_LABELS} labels, and this has {inputs:,} and {labels:,}; "
            "merge inputs or labels, or use order inf"
        )
    members = ((np.arange(1, 2**inputs) >> np.arange(inputs)[:, None]) & 1).astype(np.float64)
    subset_mass = joint.sum(axis=1) @ members
    information = np.zeros(members.shape[1])
    for column in joint.T:
        mass = column @ members
        seen = mass > 0
        lift = np.log2(mass[seen] / subset_mass[seen]) - np.log2(column.sum())
        information[seen] += mass[seen] * lift
    weights = _maximize(
        information,
        A_ub=(supports @ members > 0).astype(np.float64),
        b_ub=np.full(len(supports), budget),
        A_eq=members,
        b_eq=np.ones(inputs),
    )
    return members * weights


def _maximize(objective: Table, **constraints: Any) -> Table:
    from scipy.optimize import linprog

    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = linprog(-objective, method="highs-ds", options=tight, **constraints)
    if not result.success:
        raise ValueError(
            f"the solver found no best channel ({result.message}); merge the rarest inputs"
        )
    solution: Table = np.where(result.x > 1e-13, result.x, 0.0)
    return solution


def _within_budget(solution: Table, supports: Supports, allowed: float) -> Table:
    """Drop unused outputs, and blur away what the solver's tolerance let past the budget."""
    channel: Table = solution[:, solution.any(axis=0)] / solution.sum(axis=1, keepdims=True)
    excess = _largest_excess(channel, supports)
    if excess > allowed + 1e-14:
        kept = allowed / excess
        channel = kept * channel + (1 - kept) * channel.mean(axis=0)
    return channel


@dataclass(frozen=True, eq=False)
class Frontier:
    """Utility in bits at each conditional maximal leakage of `gamma_bits`."""

    gamma_bits: Table
    best_bits: Table
    input_response_bits: Table
    guess_response_bits: Table
    input_utility_bits: float


def frontier(joint: Table, order: float = math.inf, reach: float = 0.0) -> Frontier:
    """Trace the curves at least to `reach` bits, and to where the input itself may be sent."""
    joint = joint[np.ix_(joint.any(axis=1), joint.any(axis=0))]
    inputs = np.arange(len(joint))
    guesses = np.unique(joint.argmax(axis=1), return_inverse=True)[1]
    input_excess = _excess_of_sending(joint, inputs)
    # From here on, a channel with all the input's utility is allowed: nothing is left to solve.
    enough = math.log2(1 + (input_excess if order == 1 else _excess_of_sending(joint, guesses)))
    solved = np.unique(np.linspace(0, enough, _SOLVED_POINTS))
    best = [best_channel(joint, gamma, order=order).utility_bits for gamma in solved]
    end = max(math.log2(1 + input_excess), reach, 1.0)
    beyond = np.linspace(0, end, _EVEN_POINTS)
    beyond = beyond[beyond > enough]
    gammas = np.concatenate([solved, beyond])
    input_utility = utility(joint.T, order)
    return Frontier(
        gamma_bits=gammas,
        best_bits=np.concatenate([best, np.full(len(beyond), input_utility)]),
        input_response_bits=_response_utilities(joint, inputs, gammas, order),
        guess_response_bits=_response_utilities(joint, guesses, gammas, order),
        input_utility_bits=input_utility,
    )


def _excess_of_sending(joint: Table, symbols: NDArray[np.intp]) -> int:
    """2^leakage − 1 when input x sends `symbols[x]` unchanged."""
    return max(len(np.unique(symbols[support])) for support in label_supports(joint)) - 1


def _response_utilities(
    joint: Table, symbols: NDArray[np.intp], gammas: Table, order: float
) -> Table:
    """Randomized response on `symbols[x]`, with the largest ε that leaks at most each γ.

    It sends the symbol with some probability and a uniform one otherwise, and 2^leakage − 1 is
    proportional to that probability.
    """
    count = int(symbols.max()) + 1
    truthful = np.stack([np.bincount(symbols, column, count) for column in joint.T])
    uniform = truthful.mean(axis=1, keepdims=True)
    excess = _excess_of_sending(joint, symbols)
    shares = [
        1.0 if gamma >= math.log2(1 + excess) else (2**gamma - 1) / excess for gamma in gammas
    ]
    return np.array([utility(share * truthful + (1 - share) * uniform, order) for share in shares])
