"""An attack's mean over its trials, against the blind guess that did best on the same trials."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field
from scipy.stats import t

from fedlpl.common.arrays import Bools, Floats
from fedlpl.metrics.counts import Control
from fedlpl.metrics.gain import CONFIDENCE
from fedlpl.metrics.judge import judge, lack_of_power
from fedlpl.results.base import Interval, Part
from fedlpl.results.benchmark import Score
from fedlpl.results.finding import Finding, Topic
from fedlpl.results.simulation import Leakage

_MORE_TRIALS = "use more trials, rounds or data"
_FAILED = (
    "no noise protects these messages, yet the attack was not shown to beat a blind guess, which "
    "may be only its own failure"
)
# All the others are shares.
_RANGES = {"psnr": (0.0, 100.0), "ssim": (-1.0, 1.0), "correlation": (-1.0, 1.0)}
_EXACT_DB = 54.0  # the error is then under half a shade of 256


class Tally(Part):
    """The `rows` that an attack could have rebuilt or found, and its `hits` among them."""

    rows: list[int]
    hits: list[int]
    control: Control | None = None


class Trial(Part):
    """Values by metric, where `METRIC:NAME` is about one column. `blind` has each guess's."""

    scores: dict[str, float] = Field(default_factory=dict)
    blind: dict[str, dict[str, float]] = Field(default_factory=dict)
    people: dict[str, Tally] = Field(default_factory=dict)
    failure: str | None = None


class TrialLog(Part):
    """The trials of a game that is scored by their means. Logs of the same game can be joined.

    Attributes:
        rounds: Those that the trials were taken from.
        bounds: What is proved, by the trials' metrics.
        doubt: Why it proves nothing if the trials show no leak.
        void: Why they prove nothing whatever they show.
        noiseless: Whether they rebuild records from messages that no noise protects.
    """

    risk: Topic
    trials: list[Trial]
    rounds: list[int] = []
    bounds: dict[str, float] = {}
    doubt: str | None = None
    void: str | None = None
    noiseless: bool = False

    def scores(self) -> list[Score]:
        """Return a mean for each metric."""
        scores = means(self.trials, self.risk, self.bounds, self.noiseless)
        if self.void:
            untested = {"excess_interval": None, "verdict": "inconclusive"}
            scores = [score.model_copy(update=untested) for score in scores]
        return [judge(score, self.void, self.doubt) for score in scores]


def means(
    trials: Sequence[Trial],
    risk: Topic,
    bounds: Mapping[str, float] | None = None,
    noiseless: bool = False,
) -> list[Score]:
    """Return the scores of the trials that finished.

    A `noiseless` message holds its records, so to show no leak is the attack's failure.
    """
    finished = [trial for trial in trials if trial.failure is None]
    metrics = finished[0].scores if finished else {}
    keys = (key for key in metrics if all(key in trial.scores for trial in finished))
    scores = (_score(key, finished, risk, noiseless) for key in keys)
    return [x.model_copy(update={"bound": (bounds or {}).get(x.metric)}) for x in scores]


def averaged(metric: str, values: Floats) -> Bools:
    """Mark the values that a metric's mean is taken over.

    An exact record's PSNR is only rounding error, and would pass several failures off as a success.
    So PSNR is of the exact ones if they are at least half, and else of the others.

    >>> averaged("psnr", np.array([100, 12, 14])).tolist()
    [False, True, True]
    """
    if metric != "psnr":
        return np.ones(values.shape, dtype=bool)
    exact = values >= _EXACT_DB
    return exact if exact.mean() >= 0.5 else ~exact


def leakage_scores(leaks: Sequence[Leakage]) -> list[Score]:
    """Return the same for secrets that were guessed: every AUC, and then every gain.

    A secret has one verdict, whichever of its two rows it stands in.
    """

    def row(leak: Leakage, **figures: Any) -> Score:
        shared = {name: getattr(leak, name) for name in Finding.model_fields}
        return Score(**shared | figures)

    gains = [
        row(
            x,
            metric="gain_bits",
            score=x.gain_bits,
            baseline=0.0,
            interval=x.gain_interval,
            excess_interval=x.gain_interval,
        )
        for x in leaks
    ]
    return [*map(row, leaks), *gains]


def _score(key: str, trials: Sequence[Trial], risk: Topic, noiseless: bool) -> Score:
    metric, _, about = key.partition(":")
    every = np.array([trial.scores[key] for trial in trials])
    ours = every[kept := averaged(metric, every)]
    blind = {name: np.array([x.blind[name][key] for x in trials])[kept] for name in trials[0].blind}
    best = max(blind, key=lambda name: blind[name].mean())
    low, high = _RANGES.get(metric, (0.0, 1.0))
    excess = _interval(ours - blind[best], low - high, high - low)
    score = Score(
        risk=risk,
        metric=metric,
        about=about or None,
        score=ours.mean(),
        interval=_interval(ours, low, high),
        baseline=blind[best].mean(),
        baseline_name=best,
        excess_interval=excess,
        trials=len(trials),
        by_trial=every.round(6).tolist(),
    )
    perfect = _interval(high - blind[best], low - high, high - low)
    return judge(
        score, lack_of_power(score, high, [perfect], _MORE_TRIALS), _FAILED if noiseless else None
    )


def _interval(values: Floats, low: float, high: float) -> Interval | None:
    """Two coarse scores often tie by luck, and a tie would claim that they never vary."""
    if len(values) < 3 and np.allclose(values, values[0]):
        return None
    quantile = t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    margin = quantile * values.std(ddof=1) / math.sqrt(len(values))
    return max(low, float(values.mean() - margin)), min(high, float(values.mean() + margin))
