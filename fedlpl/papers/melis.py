"""Melis et al.: property inference on batches, beside the attacker that has only the labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedlpl.papers.evidence import (
    Estimate,
    Pooled,
    auc,
    between_seeds,
    by_arm,
    by_level,
    every,
    number,
    over_seeds,
)
from fedlpl.papers.experiment import (
    Experiment,
    PlannedRun,
    full_size,
    read_study,
    repeated,
    smaller,
)
from fedlpl.papers.report import spreads
from fedlpl.report.charts import color
from fedlpl.results.reproduction import PaperClaim, Reproduction, SecretScore, Size

_FULL, _QUICK = read_study("melis.toml"), read_study("melis_quick.toml")
_SHARE, _PARTIES, _ACTIVE = "share", "participants", "active"
_HARD_SHARE = 0.1  # with whole batches the passive attacker leaves no room to do better
_SHARES = (_HARD_SHARE, 0.3, 0.5, 0.7, 0.9, 1.0)
_ACTIVE_WEIGHT = 0.7
_PUBLISHED_AUC = 0.9


def _some_of(levels: Sequence[float], points: int) -> list[float]:
    """Spread the points over a sweep, and keep its ends, by which its claim is judged.

    >>> _some_of(_SHARES, 2), _some_of(_SHARES, 3), _some_of((2, 12), 6)
    ([0.1, 1.0], [0.1, 0.5, 1.0], [2, 12])
    """
    count = min(points, len(levels))
    return [levels[at * (len(levels) - 1) // (count - 1)] for at in range(count)]


def _trials(size: Size) -> list[PlannedRun]:
    study = _QUICK if size.quick else _FULL

    def runs(arm: str, level: float | None, secret: str, **changes: Any) -> list[PlannedRun]:
        return list(repeated(study, size, arm, level, sensitive=secret, **changes))

    first = size.sensitive[0]
    trials = [trial for secret in size.sensitive for trial in runs(secret, None, secret)]
    for share in _some_of((_HARD_SHARE, 0.5, 1.0) if size.quick else _SHARES, size.points):
        trials += runs(_SHARE, share, first, game=f"planted:{share}")
    for clients in _some_of((2, 12) if size.quick else (2, 4, 8, 12), size.points):
        trials += runs(_PARTIES, clients, first, clients=clients)
    for weight in (0, _ACTIVE_WEIGHT):
        trials += runs(_ACTIVE, weight, first, game=f"planted:{_HARD_SHARE}", active=weight or None)
    return trials


def _scores(pooled: Pooled) -> list[SecretScore]:
    return [score for run in pooled.runs for score in run.scores]


def _attack(pooled: Pooled) -> Estimate:
    return _as_auc(between_seeds(map(_attack_of, _scores(pooled))))


def _labels(pooled: Pooled) -> Estimate:
    return _as_auc(between_seeds(map(_labels_of, _scores(pooled))))


def _as_auc(area: Estimate) -> Estimate:
    return Estimate(area.value, max(area.low, 0.0), min(area.high, 1.0))


def _change(before: Pooled, after: Pooled) -> Estimate:
    """Return the AUC's change within a seed, which gives both runs their people and first model."""
    pairs = zip(_scores(before), _scores(after), strict=True)
    return between_seeds(_attack_of(second) - _attack_of(first) for first, second in pairs)


def _excess(pooled: Pooled) -> Estimate:
    return over_seeds(map(_excess_of, _scores(pooled)))


def _attack_of(score: SecretScore) -> Estimate:
    """Return the labels' AUC plus the excess, whose interval allows for batches that share records.

    Only the labels' part varies as in independent trials: that attacker knows the pools' labels.
    """
    return _labels_of(score) + _excess_of(score)


def _labels_of(score: SecretScore) -> Estimate:
    return auc(score.label_only_auc, score.trials)


def _excess_of(score: SecretScore) -> Estimate:
    return Estimate(score.auc - score.label_only_auc, *score.excess_auc_interval)


def _properties(record: Reproduction) -> dict[str, Pooled]:
    arms = by_arm(record.measurements)
    return {secret: arms[secret] for secret in record.size.sensitive if secret in arms}


def _rises(sweep: Mapping[float, Pooled], sign: int, claim: str) -> PaperClaim:
    """Judge whether the AUC rises between the two ends of a sweep; with `sign` -1, falls."""
    if len(sweep) < 2:
        return PaperClaim(claim=claim, measured="Too few runs finished.", agrees=None)
    change = _change(*(sweep[min(sweep)], sweep[max(sweep)])[::sign])
    steps = (
        f"{number(_attack(pooled).value)} ({number(_labels(pooled).value)}) at {level:g}"
        for level, pooled in sweep.items()
    )
    return PaperClaim(
        claim=claim,
        measured=f"The AUC (and that of the labels alone) is {', '.join(steps)}. From end to end "
        f"it {'rises' if sign > 0 else 'falls'} by {change.written(3)} within a seed.",
        agrees=change.above(),
    )


def _findings(record: Reproduction) -> list[PaperClaim]:
    properties, secrets = _properties(record), record.size.sensitive
    share, parties, active = (
        by_level(record.measurements, arm) for arm in (_SHARE, _PARTIES, _ACTIVE)
    )
    missing = [None] * (len(secrets) - len(properties))
    aucs = {name: _attack(pooled) for name, pooled in properties.items()}
    excesses = {name: _excess(pooled) for name, pooled in properties.items()}
    return [
        PaperClaim(
            claim="A party infers a property of the other's batch with a high AUC (we ask for "
            f"{_PUBLISHED_AUC}).",
            measured="; ".join(f"{name} {area.written(3)}" for name, area in aucs.items()) + ".",
            agrees=every([*(area.above(_PUBLISHED_AUC) for area in aucs.values()), *missing]),
        ),
        PaperClaim(
            claim="That AUC is above what the batch's labels give away.",
            measured="; ".join(
                f"{name}: labels alone {number(_labels(pooled).value)}, excess {excesses[name]}"
                for name, pooled in properties.items()
            )
            + ".",
            agrees=every([*(excess.above() for excess in excesses.values()), *missing]),
            ours=True,
        ),
        _rises(share, 1, "The AUC rises with the property's share of the batch."),
        _rises(parties, -1, "The AUC falls as participants are added."),
        _rises(active, 1, "The AUC rises with the weight of an active attacker's own loss."),
    ]


def _panel(axes: Axes, bars: Mapping[str, Pooled], title: str) -> None:
    for index, (label, score) in enumerate((("attacker", _attack), ("labels alone", _labels))):
        aucs = [score(pooled) for pooled in bars.values()]
        places = [place + 0.4 * index - 0.2 for place in range(len(aucs))]
        heights = [estimate.value for estimate in aucs]
        axes.bar(places, heights, 0.4, yerr=spreads(aucs), color=color(index), label=label)
    axes.axhline(0.5, color="0.3", linestyle=":", label="guessing")
    axes.set_xticks(range(len(bars)), list(bars))
    axes.set(xlabel=title, ylim=(0.3, 1.02))


def _figures(record: Reproduction) -> dict[str, Figure]:
    figure, first = Figure(figsize=(9, 6.4)), record.size.sensitive[0]
    grid = figure.subplots(2, 2, sharey=True)
    _panel(grid[0, 0], _properties(record), "property, in the whole batch")
    titles = {
        _SHARE: f"share of the batch ({first})",
        _PARTIES: f"participants ({first}, whole batch)",
        _ACTIVE: f"active attacker's weight ({first}, share {_HARD_SHARE})",
    }
    for (arm, title), axes in zip(titles.items(), grid.flat[1:], strict=True):
        _panel(axes, {f"{at:g}": x for at, x in by_level(record.measurements, arm).items()}, title)
    for axes in grid[:, 0]:
        axes.set_ylabel("AUC")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return {"figure": figure}


MELIS = Experiment(
    source="Melis et al., property inference",
    full=full_size(_FULL).model_copy(update={"points": len(_SHARES)}),
    quick=smaller(full_size(_QUICK), points=len(_SHARES)),
    trials=_trials,
    findings=_findings,
    figures=_figures,
    min_rounds=200,
    notes=(
        "The full size runs on faces, as the paper does. The quick one runs on Adult, and so tests "
        "whether the claims carry over to it.",
        "The attacker is ours, which includes the paper's forest. A coin decides which batches "
        "have the property, where the paper takes every fifth, and on faces no person is on both "
        "sides.",
        "With several repeats, the paper's claims and the figure have Student's interval over the "
        "seeds, of the AUC or of its change within a seed. That speaks of this data set, and not "
        "of other people. Our check against the labels keeps each run's wider interval.",
        "The label-only attacker is our addition. Our attacker is granted the labels too.",
    ),
)
