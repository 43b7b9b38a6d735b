"""One line for a configuration, from its runs on several seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import TypeVar

from scipy.stats import t as student

from fedlpl.metrics.gain import CONFIDENCE, delta_adv
from fedlpl.metrics.judge import judge
from fedlpl.metrics.risks import weakest
from fedlpl.results.base import Interval
from fedlpl.results.finding import Finding
from fedlpl.results.guarantees import Guarantee
from fedlpl.results.simulation import (
    Compared,
    EvenOdds,
    Leakage,
    OwnAttack,
    Run,
    Seeded,
    Tuning,
    Unscored,
    WholeRun,
)

L = TypeVar("L", bound=Leakage)

_AVERAGED = (
    *("score", "baseline", "attack_accuracy", "label_only_accuracy", "effective_trials"),
    *("fundamental_bits", "gain_bits", "gain_ceiling_bits"),
    *("share_error", "label_only_share_error", "share_coverage"),
)
_BY_SEED = ("leakage", "whole_run", "own_attack")


def pooled(
    attacked: Sequence[Run],
    unstaged: Sequence[Run],
    tuning: list[Tuning],
    held_out_rows: int,
    first_seed: int = 0,
) -> Compared:
    """Return one configuration's runs on several seeds as one.

    Leakage comes from the `attacked` runs, and all else from those that a user would deploy.
    """
    first, accuracies = attacked[0], [run.accuracy for run in unstaged]
    utility = fmean(run.utility_bits for run in unstaged)
    leakage, unscored = _pooled_scores([(run.leakage, run.unscored) for run in attacked], utility)
    whole, unprobed = _pooled_scores(
        [(run.whole_run, run.whole_run_unscored) for run in attacked], utility
    )
    accuracy = fmean(accuracies)
    sampling = _quantile(math.inf) * math.sqrt(accuracy * (1 - accuracy) / held_out_rows)
    low, high = hull(accuracies, [(accuracy - sampling, accuracy + sampling)])
    changed = {
        "accuracy": accuracy,
        "majority_accuracy": fmean(run.majority_accuracy for run in unstaged),
        "utility_bits": utility,
        "metrics": _mean_metrics([run.metrics for run in unstaged]),
        "chance_deviation": unstaged[0].chance_deviation,
        "guessing_metrics": _mean_metrics([run.guessing_metrics for run in unstaged]),
        "other_leads": [run.lead() for run in unstaged[1:]],
        "client_metrics": unstaged[0].client_metrics,
        "membership_bound": first.membership_bound
        and max(run.membership_bound or 1 for run in attacked),
        "reconstruction_bound": first.reconstruction_bound
        and max(run.reconstruction_bound or 1 for run in attacked),
        "stayed_out": max((run.stayed_out for run in attacked), key=len),
        "model_sha256": unstaged[0].model_sha256,
        "updates_per_second": unstaged[0].updates_per_second,
        "learning_curve": unstaged[0].learning_curve,
        "leakage": leakage,
        "unscored": unscored,
        "whole_run": whole,
        "whole_run_unscored": unprobed,
        "own_attack": _pooled_own([run.own_attack for run in attacked if run.own_attack], utility),
        "guarantees": _worst([guarantee for run in attacked for guarantee in run.guarantees]),
    }
    merits = [run.merit() for run in unstaged]
    limits = zip(*(leak.gain_interval for leak in leakage), strict=True)
    return Compared(
        **dict(first) | changed,
        accuracy_interval=(max(low, 0.0), min(high, 1.0)),
        metric_interval=None
        if first.metric == "accuracy"
        else hull(merits, [(merit, merit) for merit in merits]),
        worst_gain_bits=max((leak.gain_bits for leak in leakage), default=None),
        worst_gain_interval=tuple(map(max, limits)) or None,
        proved=bool(leakage) and all(leak.gain_bound_bits is not None for leak in leakage),
        tuning=tuning,
        seeds=[
            Seeded(seed=seed, **{x: getattr(run, x) for x in _BY_SEED}, metrics=plain.metrics)
            for seed, (run, plain) in enumerate(zip(attacked, unstaged, strict=True), first_seed)
        ],
    )


def frontier(runs: Sequence[Compared]) -> list[str]:
    """Return the defenses that no other beats on both metric and worst gain, least gain first."""
    # A gain below zero is chance, and no reason to prefer a worse model.
    points = [
        (max(run.worst_gain_bits, 0.0), -run.merit(), run.defense)
        for run in runs
        if run.worst_gain_bits is not None
    ]

    def is_beaten(gain: float, loss: float) -> bool:
        others = (point[:2] for point in points if point[:2] != (gain, loss))
        return any(its_gain <= gain and its_loss <= loss for its_gain, its_loss in others)

    return [spec for gain, loss, spec in sorted(points) if not is_beaten(gain, loss)]


def _mean_metrics(seeds: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(seed[name] for seed in seeds if name in seed) for name in seeds[0]}


def _worst(guarantees: Sequence[Guarantee]) -> list[Guarantee]:
    """Return, of each kind, the largest epsilon of any seed."""
    kinds: dict[str, list[Guarantee]] = {}
    for guarantee in guarantees:
        kinds.setdefault(guarantee.model_dump_json(exclude={"epsilon"}), []).append(guarantee)
    return [max(alike, key=lambda guarantee: guarantee.epsilon) for alike in kinds.values()]


def _pooled_own(seeds: Sequence[OwnAttack], utility_bits: float) -> OwnAttack | None:
    if not seeds:
        return None
    return OwnAttack(
        attacker=seeds[0].attacker,
        leakage=_pooled_scores([(seed.leakage, []) for seed in seeds], utility_bits)[0],
        whole_run=_pooled_scores([(seed.whole_run, []) for seed in seeds], utility_bits)[0],
    )


def _pooled_scores(
    seeds: Sequence[tuple[list[L], list[Unscored]]], utility_bits: float
) -> tuple[list[L], list[Unscored]]:
    """A secret that any seed could not score has no score."""
    unscored = {entry.property: entry for _, entries in seeds for entry in entries}
    by_seed = [{leak.property: leak for leak in leaks} for leaks, _ in seeds]
    rules = [rule for rule in by_seed[0] if all(rule in seed for seed in by_seed)]
    return [_pooled_leakage([seed[rule] for seed in by_seed], utility_bits) for rule in rules], [
        *unscored.values()
    ]


def _pooled_leakage(leaks: Sequence[L], utility_bits: float) -> L:
    """Curves and shares are the first seed's. It is inconclusive if any seed is."""
    names = [name for name in _AVERAGED if name in type(leaks[0]).model_fields]
    means = {name: fmean(getattr(leak, name) for leak in leaks) for name in names}
    low, high = hull([leak.gain_bits for leak in leaks], [leak.gain_interval for leak in leaks])
    gain = low, min(high, means["gain_ceiling_bits"])
    excesses = [leak.auc - leak.label_only_auc for leak in leaks]
    low, high = hull(excesses, [leak.excess_auc_interval for leak in leaks])
    excess = low, min(high, 1 - means["baseline"])
    changed: dict[str, object] = {
        "trials": sum(leak.trials for leak in leaks),
        "gain_interval": gain,
        "gain_bound_bits": weakest([leak.gain_bound_bits for leak in leaks]),
        "excess_interval": excess,
        "delta_adv_bits": delta_adv(means["gain_bits"], utility_bits),
        "verdict": Finding().verdict,  # the first seed's must not stand for all
        "even_odds": _pooled_odds([leak.even_odds for leak in leaks if leak.even_odds]),
        "by_trial": None,  # each seed keeps its own
        "inconclusive_reason": None,
        "learners": list(dict.fromkeys(name for leak in leaks for name in leak.learners)),
    }
    if isinstance(leaks[0], WholeRun):  # the worst seed's, since a limit is held to these
        for name in ("computed_auc", "computed_gain_bits"):
            changed[name] = weakest([getattr(leak, name) for leak in leaks])
    # The seeds' spread must not hide a leak that each of them shows.
    unanimous = leaks if all(leak.verdict == "leaks" for leak in leaks) else ()
    doubts = (leak.inconclusive_reason for leak in leaks)
    return judge(leaks[0].model_copy(update=means | changed), *doubts, parts=unanimous)


def _pooled_odds(seeds: Sequence[EvenOdds]) -> EvenOdds | None:
    if not seeds:
        return None
    gains, ceiling = [x.gain_bits for x in seeds], fmean(x.gain_ceiling_bits for x in seeds)
    low, high = hull(gains, [x.gain_interval for x in seeds])
    return EvenOdds(
        gain_bits=fmean(gains), gain_interval=(low, min(high, ceiling)), gain_ceiling_bits=ceiling
    )


def hull(values: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Return the interval of a mean over seeds, from each seed's value and interval.

    Seeds reshuffle the same records, so more of them cannot narrow a run's own interval. They do
    show how much training varies, and the interval is widened to cover that too.
    """
    low, high = map(fmean, zip(*intervals, strict=True))
    if len(values) < 2:
        return low, high
    margin = _quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return min(low, fmean(values) - margin), max(high, fmean(values) + margin)


def _quantile(degrees_of_freedom: float) -> float:
    return float(student.isf((1 - CONFIDENCE) / 2, degrees_of_freedom))
