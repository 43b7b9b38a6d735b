"""One line for a configuration, from its runs on several seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.stats import t as student

from fedlpl.metrics.gain import CONFIDENCE
from fedlpl.metrics.verdict import verdict
from fedlpl.results.base import Interval
from fedlpl.results.simulation import Compared, Leakage, Run, Tuning, Unscored

_AVERAGED = (
    *("auc", "label_only_auc", "attack_accuracy", "label_only_accuracy", "effective_trials"),
    *("fundamental_bits", "gain_bits", "gain_ceiling_bits"),
)


def pooled(
    attacked: Sequence[Run], unstaged: Sequence[Run], tuning: list[Tuning], held_out_rows: int
) -> Compared:
    """Leakage comes from the `attacked` runs, and all else from those that a user would deploy."""
    first, accuracies = attacked[0], [run.accuracy for run in unstaged]
    utility = fmean(run.utility_bits for run in unstaged)
    by_seed = [{leak.property: leak for leak in run.leakage} for run in attacked]
    unscored: dict[str, Unscored] = {x.property: x for run in attacked for x in run.unscored}
    leakage = [
        _pooled_leakage([leaks[leak.property] for leaks in by_seed], utility)
        for leak in first.leakage
        if leak.property not in unscored
    ]
    accuracy = fmean(accuracies)
    sampling = _quantile(math.inf) * math.sqrt(accuracy * (1 - accuracy) / held_out_rows)
    low, high = _hull(accuracies, [(accuracy - sampling, accuracy + sampling)])
    changed = {
        "accuracy": accuracy,
        "majority_accuracy": fmean(run.majority_accuracy for run in unstaged),
        "utility_bits": utility,
        "model_sha256": unstaged[0].model_sha256,
        "updates_per_second": unstaged[0].updates_per_second,
        "learning_curve": unstaged[0].learning_curve,
        "leakage": leakage,
        "unscored": list(unscored.values()),
    }
    limits = zip(*(leak.gain_interval for leak in leakage), strict=True)
    return Compared(
        **dict(first) | changed,
        accuracy_interval=(max(low, 0.0), min(high, 1.0)),
        worst_gain_bits=max((leak.gain_bits for leak in leakage), default=None),
        worst_gain_interval=tuple(map(max, limits)) or None,
        proved=bool(leakage) and all(leak.gain_bound_bits is not None for leak in leakage),
        tuning=tuning,
    )


def frontier(runs: Sequence[Compared]) -> list[str]:
    """Those that no other beats on both accuracy and worst gain, from least gain to most."""
    # A gain below zero is chance, and no reason to prefer a worse model.
    points = [
        (max(run.worst_gain_bits, 0.0), -run.accuracy, run.defense)
        for run in runs
        if run.worst_gain_bits is not None
    ]
    return [
        spec
        for gain, loss, spec in sorted(points)
        if not any(g <= gain and x <= loss and (g, x) != (gain, loss) for g, x, _ in points)
    ]


def _pooled_leakage(leaks: Sequence[Leakage], utility_bits: float) -> Leakage:
    means = {name: fmean(getattr(leak, name) for leak in leaks) for name in _AVERAGED}
    gain = _hull([leak.gain_bits for leak in leaks], [leak.gain_interval for leak in leaks])
    excess = _hull(
        [leak.auc - leak.label_only_auc for leak in leaks],
        [leak.excess_auc_interval for leak in leaks],
    )
    return leaks[0].model_copy(
        update=means
        | {
            "trials": sum(leak.trials for leak in leaks),
            "gain_interval": gain,
            "excess_auc_interval": excess,
            "delta_adv_bits": means["gain_bits"] - utility_bits,
            "verdict": verdict(gain, excess),
            "learners": list(dict.fromkeys(name for leak in leaks for name in leak.learners)),
        }
    )


def _hull(values: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Seeds reshuffle the same records, so more of them cannot narrow a run's own interval.

    They do show how much training varies, and the interval is widened to cover that too.
    """
    low, high = map(fmean, zip(*intervals, strict=True))
    if len(values) < 2:
        return low, high
    margin = _quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return min(low, fmean(values) - margin), max(high, fmean(values) + margin)


def _quantile(degrees_of_freedom: float) -> float:
    return float(student.isf((1 - CONFIDENCE) / 2, degrees_of_freedom))
