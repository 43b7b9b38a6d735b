"""Measurements pooled over repeats, with intervals, and answers of yes, no or cannot tell."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from fedlpl.metrics.pooling import hull
from fedlpl.results.reproduction import ArmRun, Scored, SecretScore

Key = TypeVar("Key")

_Z_95 = 1.96  # standard deviations on each side of a 95% interval


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval.

    >>> print(Estimate(0.5, 0.2, 0.8) - Estimate.around(0.1, 0.4))
    0.40 (−0.10 to 0.90)
    """

    value: float
    low: float
    high: float

    @staticmethod
    def around(value: float, margin: float) -> "Estimate":
        """Return the value with this margin on each side."""
        return Estimate(value, value - margin, value + margin)

    def __add__(self, other: "Estimate") -> "Estimate":
        """Add as if independent."""
        return self - Estimate(-other.value, -other.high, -other.low)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Subtract as if independent. Scores on the same rows move together, so this is wide."""
        value = self.value - other.value
        down = math.hypot(self.value - self.low, other.high - other.value)
        up = math.hypot(self.high - self.value, other.value - other.low)
        return Estimate(value, value - down, value + up)

    def __str__(self) -> str:
        return self.written(2)

    def written(self, digits: int) -> str:
        """Return it with its interval, to so many decimals."""
        value, low, high = (number(x, digits) for x in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"

    def above(self, limit: float = 0.0) -> bool | None:
        """Say whether it is above the limit, or None if its interval has both sides."""
        if self.low > limit:
            return True
        return False if self.high <= limit else None


def number(value: float, digits: int = 2) -> str:
    """Format a number, with a true minus sign."""
    return f"{value:z.{digits}f}".replace("-", "−")


def mean(estimates: Iterable[Estimate]) -> Estimate:
    """Average values and intervals. They share their rows, so the mean's is no narrower."""
    triples = [(estimate.value, estimate.low, estimate.high) for estimate in estimates]
    return Estimate(*map(fmean, zip(*triples, strict=True)))


def over_seeds(estimates: Iterable[Estimate]) -> Estimate:
    """Average the repeats of one setting, and widen the interval to cover how training varies.

    >>> print(over_seeds(Estimate.around(x, 0.05) for x in (0.6, 0.7, 0.8)))
    0.70 (0.45 to 0.95)
    """
    seeds = list(estimates)
    values = [seed.value for seed in seeds]
    return Estimate(fmean(values), *hull(values, [(seed.low, seed.high) for seed in seeds]))


def between_seeds(estimates: Iterable[Estimate]) -> Estimate:
    """Average the repeats, with Student's interval alone. A single one keeps its own.

    It covers all that a seed draws. The seeds share the data set, so it holds for that set only.

    >>> print(between_seeds(Estimate.around(x, 0.5) for x in (0.6, 0.7, 0.8)))
    0.70 (0.45 to 0.95)
    """
    seeds = list(estimates)
    return over_seeds(seeds if len(seeds) == 1 else (Estimate.around(x.value, 0) for x in seeds))


def proportion(share: float, trials: int) -> Estimate:
    """Return a share with the interval of Agresti and Coull."""
    middle = (share * trials + 2) / (trials + 4)
    margin = _Z_95 * math.sqrt(middle * (1 - middle) / (trials + 4))
    return Estimate(share, max(middle - margin, 0), min(middle + margin, 1))


def auc(area: float, trials: int) -> Estimate:
    """Return an AUC with Hanley and McNeil's interval, for independent trials at even odds."""
    per_outcome = trials / 2
    middle = (area * per_outcome + 1) / (per_outcome + 2)
    pairs = middle / (2 - middle) + 2 * middle**2 / (1 + middle) - 2 * middle**2
    margin = _Z_95 * math.sqrt(middle * (1 - middle) + (per_outcome - 1) * pairs) / per_outcome
    return Estimate(area, max(area - margin, 0), min(area + margin, 1))


def every(answers: Iterable[bool | None]) -> bool | None:
    """Like `all`, where None means "cannot tell", which is also the answer for nothing.

    >>> every([True, True]), every([True, None]), every([None, False]), every([])
    (True, None, False, None)
    """
    given = set(answers)
    if False in given:
        return False
    return True if given == {True} else None


def some(answers: Iterable[bool | None]) -> bool | None:
    """Like `any`, with None as in `every`.

    >>> some([None, True]), some([False, None]), some([False]), some([])
    (True, None, False, None)
    """
    given = set(answers)
    if True in given:
        return True
    return False if given == {False} else None


def gain_of(score: SecretScore) -> Estimate:
    """Return the gain with its interval."""
    return Estimate(score.gain_bits, *score.gain_interval)


def utility_of(run: Scored) -> Estimate:
    """Return the utility with its interval, by the delta method on a ratio of two shares."""
    rows = run.held_out_rows
    variance = sum((1 - x) / max(x * rows, 1) for x in (run.accuracy, run.majority_accuracy))
    return Estimate.around(run.utility_bits, _Z_95 * math.sqrt(variance) / math.log(2))


@dataclass(frozen=True)
class Pooled:
    """The repeats of one setting; at least one."""

    runs: Sequence[Scored]

    @property
    def utility(self) -> Estimate:
        """The utility in bits, over the seeds."""
        return over_seeds(map(utility_of, self.runs))

    @property
    def learned(self) -> bool:
        """Whether these very models beat guessing on average, whatever other seeds might do."""
        return bool(mean(map(utility_of, self.runs)).above())

    @property
    def accuracy(self) -> Estimate:
        """The model's accuracy, over the seeds."""
        return over_seeds(proportion(run.accuracy, run.held_out_rows) for run in self.runs)

    @property
    def gains(self) -> dict[str, Estimate]:
        """The gain on each attribute, over the seeds."""
        return self._by_attribute(lambda run, score: gain_of(score))

    @property
    def deltas(self) -> dict[str, Estimate]:
        """Each attribute's Δ_Adv, the gain less the utility, over the seeds."""
        return self._by_attribute(lambda run, score: gain_of(score) - utility_of(run))

    @property
    def worst(self) -> str:
        """The attribute with the largest gain."""
        gains = self.gains
        return max(gains, key=lambda name: gains[name].value)

    @property
    def worst_gain(self) -> Estimate:
        """The gain on that attribute."""
        return self.gains[self.worst]

    @property
    def exceeded(self) -> bool | None:
        """Whether an attribute has Δ_Adv > 0. Of a model that learned nothing, that is no news."""
        return some(delta.above() for delta in self.deltas.values()) if self.learned else None

    def _by_attribute(
        self, figure: Callable[[Scored, SecretScore], Estimate]
    ) -> dict[str, Estimate]:
        by_seed = defaultdict(list)
        for run in self.runs:
            for score in run.scores:
                by_seed[score.attribute].append(figure(run, score))
        return {name: over_seeds(estimates) for name, estimates in by_seed.items()}


def by_task(measurements: Sequence[ArmRun], arm: str) -> dict[str, Pooled]:
    """Pool an arm's repeats for each task, where it sweeps no setting."""
    return _pooled((m.task, m.run) for m in measurements if m.arm == arm and m.level is None)


def by_level(measurements: Sequence[ArmRun], arm: str) -> dict[float, Pooled]:
    """Pool an arm's repeats for each level of the setting that it sweeps, the lowest first."""
    levels = _pooled((m.level, m.run) for m in measurements if m.arm == arm and m.level is not None)
    return dict(sorted(levels.items()))


def by_arm(measurements: Sequence[ArmRun]) -> dict[str, Pooled]:
    """Pool all the runs of each arm."""
    return _pooled((m.arm, m.run) for m in measurements)


def _pooled(keyed: Iterable[tuple[Key, Scored | None]]) -> dict[Key, Pooled]:
    """A key is left out if one of its repeats failed, since the others would flatter it."""
    finished, failed = defaultdict(list), set()
    for key, run in keyed:
        if run and run.scores:
            finished[key].append(run)
        else:
            failed.add(key)
    return {key: Pooled(runs) for key, runs in finished.items() if key not in failed}
