"""What a study means where it is silent."""

from collections.abc import Iterator

from fedlpl.common.arrays import Ints
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset, rejoined
from fedlpl.data.partition import Partition
from fedlpl.errors import InputError
from fedlpl.modalities.base import Modality
from fedlpl.modalities.registry import MODALITIES
from fedlpl.preparation.secrets import game_spec, kind_of

_BATCHES_A_CLIENT = (
    4  # that its rows should fill, so that a property of one in eight can be planted
)
_SMALLEST_BATCH = 4
_MAX_LISTED = 30


def rounds_of(study: Study, dataset: Dataset | None) -> int:
    """Return the study's rounds: by default the modality's, if the attacker follows every one."""
    follows = dataset is not None and not kind_of(study).per_record
    return (
        study.rounds or (MODALITIES[dataset.modality] if follows and dataset else Modality).rounds
    )


def with_defaults(study: Study, dataset: Dataset) -> Study:
    """All but `layer`, which needs the model."""

    def spelled(typed: tuple[str, ...]) -> tuple[str, ...]:
        names = [reading.name for reading in dataset.readings]
        return tuple(map(dataset.spelled, rejoined(typed, names)))

    if dataset.readings and not (study.task and study.sensitive is not None):
        raise InputError(_unsaid(study, dataset))
    task = spelled(study.task or (dataset.task,))
    if study.sensitive is None:
        sensitive = tuple(name for name in dataset.sensitive if name not in task)
    else:
        sensitive = () if study.sensitive == ("none",) else spelled(study.sensitive)
    game, sharing = kind_of(study), study.sharing
    # DP-SGD says nothing of a record that is sent alone, and is slow on heavy records.
    dp_sgd = () if game.per_record or MODALITIES[dataset.modality].heavy else ("dp-sgd",)
    defaults = {
        "rounds": rounds_of(study, dataset),
        "model": dataset.model,
        "game": game_spec(study),
        "defense": ("none", *dp_sgd, "ldp:epsilon=2"),
        "local_steps": None if study.local_epochs else sharing.local_steps,
        "setting": sharing.setting,
        "witness": "search" if "witness" in game.takes else None,
    }
    filled = {name: value for name, value in defaults.items() if getattr(study, name) is None}
    names = {"task": task, "sensitive": sensitive, "drop": spelled(study.drop)}
    return study.model_copy(update=filled | names)


def _unsaid(study: Study, dataset: Dataset) -> Iterator[str]:
    read = {reading.name for reading in dataset.readings} - set(study.task or ())
    names = [name for name in dataset.table.columns if name in read]
    listed = ", ".join(names[:_MAX_LISTED]) + ", …" * (len(names) > _MAX_LISTED)
    if not study.task:
        yield f"--task is missing; name the column that the model predicts, among {listed}"
    if study.sensitive is None:
        yield f"--sensitive is missing; name the columns to keep secret, or none, among {listed}"


def for_sites(study: Study, partition: Partition | None, rows: Ints | slice) -> dict[str, int]:
    """One client for each site that has some of these rows, unless the user chose their number."""
    if partition is None or partition.sites is None:
        return {}
    if "clients" in study.model_fields_set:
        return {}
    return {"clients": partition.sites.iloc[rows].nunique(dropna=False)}


def for_few_rows(study: Study, rows: int, units: int) -> dict[str, int]:
    """Fewer clients and smaller batches for so many training rows, unless the user chose them.

    >>> for_few_rows(Study(), 640, 640), for_few_rows(Study(clients=10), 640, 640)
    ({'clients': 5}, {'batch_size': 16})
    """
    clients, size = study.clients, study.batch_size
    if "clients" not in study.model_fields_set and study.clients_per_round is None:
        clients = min(clients, units, max(2, rows // (_BATCHES_A_CLIENT * size)))
    if "batch_size" not in study.model_fields_set:
        while size > _SMALLEST_BATCH and _BATCHES_A_CLIENT * size * clients > rows:
            size //= 2
    fitted = {"clients": clients, "batch_size": size}
    return {name: value for name, value in fitted.items() if value != getattr(study, name)}
