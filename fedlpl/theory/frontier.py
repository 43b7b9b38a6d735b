"""The most utility at each γ, beside what randomized response gets at the same γ."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedlpl.theory.optimal import best_channel, label_supports, utility
from fedlpl.theory.tables import Table

_SOLVED_POINTS = 33
_EVEN_POINTS = 41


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
