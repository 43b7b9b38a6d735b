"""How long an experiment's runs will take, to within a factor of about two."""

from collections.abc import Sequence
from typing import NamedTuple

from fedlpl.config.study import Study


class _Cost(NamedTuple):
    """Seconds on one slow thread: about 1.4 times those of the runs in docs/papers.md."""

    start: float
    client_round: float
    secret: float


_COSTS = {
    "mlp": _Cost(3, 0.006, 1.5),
    "tabnet": _Cost(4, 0.035, 1.5),
    "cnn256": _Cost(14, 0.11, 1.5),
    "conv1": _Cost(20, 0.11, 12),
    "conv2": _Cost(15, 0.11, 6),
    "record": _Cost(80, 0.11, 12),
    "resnet18": _Cost(60, 0.8, 2),
    "planted": _Cost(100, 0.12, 0),
}
_SHARE_OF_FREQUENT_FACES = 0.3


def forecast(waiting: Sequence[Study], done: Sequence[Study], workers: int | None) -> str:
    """`workers` is None on a cluster, whose size is not known yet."""
    total = len(waiting) + len(done)
    if not waiting:
        return "Every run is in the cache."
    costs = _seconds(waiting, done)
    if workers is None:
        time = f"{_in_words(sum(costs))} of one slow core, shared among the workers"
    else:
        cores = min(workers, len(waiting))
        time = _in_words(max(sum(costs) / cores, *costs))
        time += f" on {cores} slow core{'s' * (cores > 1)}"
    runs = f"The {len(waiting):,} left of its {total:,}" if done else f"Its {total:,}"
    return (
        f"{runs} run{'s' * (total > 1)} will take about {time}. Each is kept as it ends, so the "
        "same command goes on after an interruption."
    )


def _seconds(waiting: Sequence[Study], done: Sequence[Study]) -> list[float]:
    trained, costs = {_model(study) for study in done}, []
    for study in waiting:
        cost, model = _cost(study), _model(study)
        rows = _SHARE_OF_FREQUENT_FACES if study.min_records > 1 else 1
        rounds = 0 if model and model in trained else study.rounds or 0
        attack = cost.start + cost.secret * len(study.sensitive or ())
        costs.append(rows * attack + cost.client_round * rounds * study.clients)
        trained.add(model)
    return costs


def _model(study: Study) -> tuple[object, ...] | None:
    """The same for studies of one experiment that share a trained model."""
    shares = study.reuse_model and study.defense == ("none",)
    return (study.task, study.seed, study.rounds) if shares else None


def _cost(study: Study) -> _Cost:
    on_faces = ((study.game or "").partition(":")[0], "cnn256") if study.data == "lfwa" else ()
    kinds = (study.layer, study.model, *on_faces, "mlp")
    return next(_COSTS[kind] for kind in kinds if kind in _COSTS)


def _in_words(seconds: float) -> str:
    """
    >>> _in_words(20), _in_words(600), _in_words(10_000)
    ('a minute', '10 minutes', '3 hours')
    """
    if seconds >= 7200:
        return f"{seconds / 3600:,.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 90 else "a minute"
