"""An attack's mean over its trials, against the blind guess that did best on the same trials."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field
from scipy.stats import t

from fedlpl.common.arrays import Floats
from fedlpl.metrics.gain import CONFIDENCE
from fedlpl.metrics.verdict import verdict
from fedlpl.results.base import Interval, Part
from fedlpl.results.benchmark import Score
from fedlpl.results.simulation import Leakage

_RANGES = {"psnr": (0.0, 100.0), "ssim": (-1.0, 1.0)}  # all the others are shares


class Trial(Part):
    """Values by metric, where `METRIC:NAME` is about one column. `blind` has each guess's."""

    scores: dict[str, float] = Field(default_factory=dict)
    blind: dict[str, dict[str, float]] = Field(default_factory=dict)
    failure: str | None = None


def means(trials: Sequence[Trial], bounds: Mapping[str, float] | None = None) -> list[Score]:
    """Of the trials that finished."""
    finished = [trial for trial in trials if trial.failure is None]
    metrics = finished[0].scores if finished else {}
    scores = (_score(key, finished) for key in metrics if all(key in x.scores for x in finished))
    return [x.model_copy(update={"bound": (bounds or {}).get(x.metric)}) for x in scores]


def leakage_scores(leaks: Sequence[Leakage]) -> list[Score]:
    """Return the same for secrets that were guessed: every AUC, and then every gain."""

    def score(leak: Leakage, excess: Interval, **values: Any) -> Score:
        return Score(
            about=leak.property,
            baseline_name="labels only",
            excess_interval=excess,
            verdict=verdict(excess),
            trials=leak.trials,
            **values,
        )

    aucs = [
        score(x, x.excess_auc_interval, metric="auc", score=x.auc, baseline=x.label_only_auc)
        for x in leaks
    ]
    return aucs + [
        score(x, gain, metric="gain_bits", score=x.gain_bits, interval=gain, baseline=0.0)
        for x in leaks
        for gain in [x.gain_interval]
    ]


def _score(key: str, trials: Sequence[Trial]) -> Score:
    metric, _, about = key.partition(":")
    ours = np.array([trial.scores[key] for trial in trials])
    blind = {name: np.array([x.blind[name][key] for x in trials]) for name in trials[0].blind}
    best = max(blind, key=lambda name: blind[name].mean())
    low, high = _RANGES.get(metric, (0.0, 1.0))
    excess = _interval(ours - blind[best], low - high, high - low)
    return Score(
        metric=metric,
        about=about or None,
        score=ours.mean(),
        interval=_interval(ours, low, high),
        baseline=blind[best].mean(),
        baseline_name=best,
        excess_interval=excess,
        verdict=verdict(excess, rounding=1e-9),
        trials=len(trials),
        by_trial=ours.round(6).tolist(),
    )


def _interval(values: Floats, low: float, high: float) -> Interval | None:
    """Two coarse scores often tie by luck, and a tie would claim that they never vary."""
    if len(values) < 3 and np.allclose(values, values[0]):
        return None
    quantile = t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    margin = quantile * values.std(ddof=1) / math.sqrt(len(values))
    return max(low, float(values.mean() - margin)), min(high, float(values.mean() + margin))
