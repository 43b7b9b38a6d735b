"""Tests whether messages hold the Gaussian noise that is claimed for them.

A residual is a message less a guess that does not depend on its noise, over the claimed deviation.
However poor the guess, the residual is then at least as long as standard noise, in any direction
that was chosen beforehand. So one that is too short refutes the claim. One that is long enough
supports it only as far as the signal that the guess missed is known to be small.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.words import listed

_FALSE_ALARMS = 2.5e-5  # for each of the four kinds of test
_TAIL = 0.025
_SIGNAL_MARGIN = 1.5  # the real signal's variance may be so many times the rehearsed one's
# Of the declared deviation: what all the messages must be shown to have, and any part of them.
_SHOWN, _SHOWN_IN_A_PART = 0.8, 0.3
_NEARLY = 0.95
_MOST, _MOST_IN_A_PART = 1.25, 1.5  # two sites that add the same noise give 1.41
_QUIET_SHARE = 4  # one in so many directions
_MAX_PAIRED, _PAIRED_VALUES = 4096, 2048  # messages, and weights of each
_MAX_NAMED = 3


class Estimate(NamedTuple):
    """The noise's deviation over the declared one, and the same of the signal beside it."""

    noise: float
    low: float
    high: float
    signal: float


@dataclass(frozen=True)
class Residuals:
    """The residuals of an app's messages, as [message, weight], in the order of their rounds.

    Attributes:
        bare: Those of rehearsed messages with no noise.
        shapes: Each tensor's weights, as a matrix.
        senders: Each message's, in words.
        floor: The least variance that the claim allows over a whole tensor.
        least: The same in any one direction.
    """

    real: Floats
    bare: Floats
    shapes: Mapping[str, tuple[int, int]]
    senders: Sequence[str]
    rounds: Sequence[int]
    floor: float = 1.0
    least: float = 1.0

    def contradiction(self) -> str | None:
        """Say what is plainest of all that noise as claimed would not give."""
        if not self.least:
            return None
        real, fresh = self.real, self._fresh(self.real)
        # A lasting signal cancels between a sender's messages, and half the noise is sure to stay.
        return (
            self._reused()
            or self._too_little(real, self.floor)
            or self._too_little_in_a_direction()
            or self._too_little(fresh, self.floor / 2)
        )

    @cached_property
    def estimate(self) -> Estimate:
        """Of all the messages together."""
        return _estimate(*self._series)

    def doubts(self) -> Iterator[str]:
        """Say why a claim that is not contradicted is not borne out either."""
        whole = self.estimate
        if whole.low > _MOST:
            yield (
                f"the messages vary {whole.noise:.2g} times as much as the claim explains, and the "
                "rest may be signal, or noise that sites have in common; check the claim's noise "
                "and clip, and the flags that say how the clients train"
            )
        elif whole.high < _NEARLY:
            yield (
                f"the messages seem to hold only {whole.noise:.0%} of the declared noise, though "
                "that is not certain; check the claim and the flags that say how the clients train"
            )
        elif whole.low < _SHOWN:
            yield f"the test has too little power: {_weakness(whole)}"
        else:
            parts = dict(self._parts())
            if weak := [name for name, each in parts.items() if each.low < _SHOWN_IN_A_PART]:
                why = _weakness(parts[weak[0]])
                yield f"the test has too little power for {listed(weak, _MAX_NAMED)}: {why}"
            if wild := [name for name, each in parts.items() if each.low > _MOST_IN_A_PART]:
                yield (
                    f"more varies in {listed(wild, _MAX_NAMED)} than the claim explains, and that "
                    "may be signal; check the flags that say how the clients train"
                )

    @cached_property
    def _places(self) -> dict[str, slice]:
        ends = np.cumsum([0, *map(math.prod, self.shapes.values())]).tolist()
        return {name: slice(*ends[at : at + 2]) for at, name in enumerate(self.shapes)}

    @cached_property
    def _of_senders(self) -> dict[str, Ints]:
        rows: dict[str, list[int]] = {}
        for row, sender in enumerate(self.senders):
            rows.setdefault(sender, []).append(row)
        return {sender: np.array(own) for sender, own in rows.items()}

    def _fresh(self, residuals: Floats) -> Floats:
        """Return what changed since the sender's last message, at the same variance of noise."""
        fresh = residuals.copy()
        for rows in self._of_senders.values():
            fresh[rows[1:]] = np.diff(residuals[rows], axis=0) / math.sqrt(2)
        return fresh

    @cached_property
    def _series(self) -> tuple[Floats, Floats]:
        """What is fresh in the real and the bare. A sender's first is set against its last."""
        series = self._fresh(self.real), self._fresh(self.bare)
        for fresh, residuals in zip(series, (self.real, self.bare), strict=True):
            for first, *_, last in (rows for rows in self._of_senders.values() if len(rows) > 1):
                fresh[first] = (residuals[first] - residuals[last]) / math.sqrt(2)
        return series

    def _message(self, row: int) -> str:
        return f"{self.senders[row]} in round {self.rounds[row]}"

    def _too_little(self, residuals: Floats, floor: float) -> str | None:
        """Test all messages, each sender's and each one, as a whole and in each tensor."""
        sums = np.stack([np.square(residuals[:, x]).sum(axis=1) for x in self._places.values()], 1)
        sums = np.column_stack([sums.sum(axis=1), sums]).astype(np.float64)
        sizes = np.array([residuals.shape[1], *map(math.prod, self.shapes.values())])
        groups: dict[str, Ints] = {"the messages": np.arange(len(sums))}
        if len(self._of_senders) > 1:
            groups |= {f"{sender}, in all rounds": x for sender, x in self._of_senders.items()}
        groups |= {self._message(row): np.array([row]) for row in range(len(sums))}
        counts = np.outer([*map(len, groups.values())], sizes)
        variances = np.stack([sums[rows].sum(axis=0) for rows in groups.values()]) / counts
        chances = _log_chance(variances / floor, counts)
        if chances.min() > math.log(_FALSE_ALARMS / chances.size):
            return None
        group, tensor = np.unravel_index(chances.argmin(), chances.shape)
        where = f"the tensor {[*self.shapes][tensor - 1]} of " * bool(tensor) + [*groups][group]
        return _lacking(where, variances[group, tensor] / floor)

    @cached_property
    def _quiet(self) -> list[tuple[str, Floats, Floats]]:
        """Each tensor's quietest directions in the earlier messages, as seen in the later ones.

        That is the real residuals, and then [real or bare, ...] of what is fresh in them.
        """
        half, found = len(self.real) // 2, list[tuple[str, Floats, Floats]]()
        for name, place in self._places.items() if half else ():
            every = np.stack([x[:, place] for x in (self.real, *self._series)])
            matrices = every.reshape(*every.shape[:2], *self.shapes[name])
            for side in (matrices, matrices.swapaxes(2, 3)):
                if (width := side.shape[-1]) > 1:
                    earlier = side[0, :half].reshape(-1, width).astype(np.float64)
                    directions = np.linalg.eigh(earlier.T @ earlier)[1].astype(np.float32)
                    for count in sorted({1, math.ceil(width / _QUIET_SHARE)}):
                        later = side[:, half:] @ directions[:, :count]
                        found.append((name, later[0], later[1:]))
        return found

    def _too_little_in_a_direction(self) -> str | None:
        for name, later, _ in self._quiet:
            variance = float(np.square(later).mean())
            chance = _log_chance(np.array(variance / self.least), np.array(later.size))
            if chance < math.log(_FALSE_ALARMS / len(self._quiet)):
                return _lacking(f"some directions of the tensor {name}", variance / self.least)
        return None

    def _reused(self) -> str | None:
        """Two messages differ by at least the noise of the later, unless they have it in common."""
        rows = self.real[:_MAX_PAIRED, :: math.ceil(self.real.shape[1] / _PAIRED_VALUES)]
        if len(rows) < 2:
            return None
        products = rows @ rows.T / rows.shape[1]
        apart = products.diagonal() + products.diagonal()[:, None] - 2 * products
        quiet = products.diagonal() < self.floor / 2  # which is too little, and not the same
        apart[quiet], apart[:, quiet] = np.inf, np.inf
        apart[np.tril_indices(len(rows))] = np.inf
        first, second = map(int, np.unravel_index(apart.argmin(), apart.shape))
        chance = _log_chance(apart[first, second] / self.floor, np.array(rows.shape[1]))
        if chance > math.log(2 * _FALSE_ALARMS / len(rows) ** 2):
            return None
        return (
            f"{self._message(first)} and {self._message(second)} have the same noise, or none at "
            "all; add noise that is drawn afresh each time, and from no fixed seed"
        )

    def _parts(self) -> Iterator[tuple[str, Estimate]]:
        """Yield the estimate of each sender, and of each tensor where its signal hides least."""
        real, bare = self._series
        for name, place in self._places.items():
            views = [fresh for tensor, _, fresh in self._quiet if tensor == name]
            estimates = [_estimate(real[:, place], bare[:, place]), *(_estimate(*x) for x in views)]
            yield f"the tensor {name}", max(estimates, key=lambda each: each.low)
        for sender, rows in self._of_senders.items():
            yield sender, _estimate(real[rows], bare[rows])


def _estimate(real: Floats, bare: Floats) -> Estimate:
    variance, signal = (float(np.square(x, dtype=np.float64).mean()) for x in (real, bare))
    count = real.size / 1.5  # successive differences overlap
    high, low = variance * count / chi2.ppf([_TAIL, 1 - _TAIL], count)
    left = variance - signal, low - signal * _SIGNAL_MARGIN, high - signal / _SIGNAL_MARGIN, signal
    return Estimate(*(math.sqrt(max(each, 0.0)) for each in left))


def _log_chance(variance: Floats, count: Ints) -> Floats:
    """Return Chernoff's bound on the chance that standard noise has so small a mean square."""
    variance = np.clip(variance, 1e-12, 1.0, dtype=np.float64)
    chance: Floats = count / 2 * (1 - variance + np.log(variance))
    return chance


def _lacking(where: str, variance: float) -> str:
    share = f"at most about {variance**0.5:.0%}" if variance**0.5 > 0.005 else "none"
    return f"there is {share} of the declared noise in {where}"


def _weakness(estimate: Estimate) -> str:
    if estimate.signal > 0.5:
        return (
            f"the signal varies {estimate.signal:.2g} times as much as the declared noise, and "
            "could hide its absence"
        )
    return f"the noise might be only {estimate.low:.0%} of what is declared; record more rounds"
