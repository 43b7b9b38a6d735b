"""Measurements pooled over repeats, with intervals, and answers of yes, no or cannot tell."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from fedlpl.metrics.pooling import hull
from fedlpl.results.reproduction import Measurement, Scored, SecretScore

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
        return f"{number(self.value)} ({number(self.low)} to {number(self.high)})"

    def above(self, limit: float = 0.0) -> bool | None:
        return True if self.low > limit else False if self.high <= limit else None


def number(value: float, digits: int = 2) -> str:
    return f"{value:z.{digits}f}".replace("-", "−")


def mean(estimates: Iterable[Estimate]) -> Estimate:
    """Average values and intervals. They share their rows, so the mean's is no narrower."""
    each = [(estimate.value, estimate.low, estimate.high) for estimate in estimates]
    return Estimate(*map(fmean, zip(*each, strict=True)))


def over_seeds(estimates: Iterable[Estimate]) -> Estimate:
    """Average the repeats of one setting, and widen the interval to cover how training varies.

    >>> print(over_seeds(Estimate.around(x, 0.05) for x in (0.6, 0.7, 0.8)))
    0.70 (0.45 to 0.95)
    """
    seeds = list(estimates)
    values = [each.value for each in seeds]
    return Estimate(fmean(values), *hull(values, [(each.low, each.high) for each in seeds]))


def proportion(share: float, trials: int) -> Estimate:
    """The interval of Agresti and Coull."""
    middle = (share * trials + 2) / (trials + 4)
    margin = _Z_95 * math.sqrt(middle * (1 - middle) / (trials + 4))
    return Estimate(share, max(middle - margin, 0), min(middle + margin, 1))


def auc(area: float, trials: int) -> Estimate:
    """Add Hanley and McNeil's interval, for independent trials with a fair coin's outcomes."""
    each = trials / 2
    middle = (area * each + 1) / (each + 2)
    pairs = middle / (2 - middle) + 2 * middle**2 / (1 + middle) - 2 * middle**2
    margin = _Z_95 * math.sqrt(middle * (1 - middle) + (each - 1) * pairs) / each
    return Estimate(area, max(area - margin, 0), min(area + margin, 1))


def every(answers: Iterable[bool | None]) -> bool | None:
    """Like `all`, where None means "cannot tell", which is also the answer for nothing.

    >>> every([True, True]), every([True, None]), every([None, False]), every([])
    (True, None, False, None)
    """
    found = set(answers)
    return False if False in found else True if found == {True} else None


def some(answers: Iterable[bool | None]) -> bool | None:
    """
    >>> some([None, True]), some([False, None]), some([False]), some([])
    (True, None, False, None)
    """
    found = set(answers)
    return True if True in found else False if found == {False} else None


def gain_of(score: SecretScore) -> Estimate:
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
        return over_seeds(map(utility_of, self.runs))

    @property
    def learned(self) -> bool:
        """Whether these very models beat guessing on average, whatever other seeds might do."""
        return bool(mean(map(utility_of, self.runs)).above())

    @property
    def accuracy(self) -> Estimate:
        return over_seeds(proportion(run.accuracy, run.held_out_rows) for run in self.runs)

    @property
    def scores(self) -> dict[str, list[SecretScore]]:
        found: dict[str, list[SecretScore]] = {}
        for score in (score for run in self.runs for score in run.scores):
            found.setdefault(score.attribute, []).append(score)
        return found

    @property
    def gains(self) -> dict[str, Estimate]:
        return {name: over_seeds(map(gain_of, scores)) for name, scores in self.scores.items()}

    @property
    def deltas(self) -> dict[str, Estimate]:
        found: dict[str, list[Estimate]] = {}
        for run in self.runs:
            for score in run.scores:
                found.setdefault(score.attribute, []).append(gain_of(score) - utility_of(run))
        return {name: over_seeds(deltas) for name, deltas in found.items()}

    @property
    def worst(self) -> str:
        gains = self.gains
        return max(gains, key=lambda name: gains[name].value)

    @property
    def exceeded(self) -> bool | None:
        """Whether an attribute has Δ_Adv > 0. Of a model that learned nothing, that is no news."""
        return some(x.above() for x in self.deltas.values()) if self.learned else None


def pooled(measurements: Iterable[Measurement]) -> Pooled | None:
    """Pool the repeats, or return None if one failed, since the others would flatter them."""
    runs = [measurement.run for measurement in measurements]
    scored = [run for run in runs if run and run.scores]
    return Pooled(scored) if scored and len(scored) == len(runs) else None


def by_task(measurements: Sequence[Measurement], arm: str) -> dict[str, Pooled]:
    own = [each for each in measurements if (each.arm, each.level) == (arm, None)]
    tasks = dict.fromkeys(each.task for each in own)
    return {task: found for task in tasks if (found := pooled(x for x in own if x.task == task))}


def by_level(measurements: Sequence[Measurement], arm: str) -> dict[float, Pooled]:
    own = [each for each in measurements if each.arm == arm]
    levels = sorted({each.level for each in own if each.level is not None})
    return {at: found for at in levels if (found := pooled(x for x in own if x.level == at))}


def by_arm(measurements: Sequence[Measurement]) -> dict[str, Pooled]:
    arms = dict.fromkeys(each.arm for each in measurements)
    return {
        arm: found for arm in arms if (found := pooled(x for x in measurements if x.arm == arm))
    }
