"""What a study means where it is silent, and which of its settings cannot go together."""

from collections.abc import Iterator

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset, rejoined
from fedlpl.errors import InputError

_LOCAL_STEPS = 4
_BATCHES_A_CLIENT = (
    4  # that its rows should fill, so that a property of one in eight can be planted
)
_SMALLEST_BATCH = 4
_MAX_LISTED = 30


def game_of(study: Study) -> str:
    return study.game or ("record" if study.share == "activations" else "planted")


def rounds_of(study: Study, dataset: Dataset | None) -> int:
    """Fewer where the attacker must follow every round of a convolutional network."""
    costly = dataset is not None and dataset.images is not None and game_of(study) != "record"
    return study.rounds or (200 if costly else 300)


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
    record = game_of(study) == "record"
    # DP-SGD says nothing of a record that is sent alone, and is slow on images.
    private = (
        ("ldp:epsilon=2",) if record or dataset.images is not None else ("dp-sgd", "ldp:epsilon=2")
    )
    defaults = {
        "rounds": rounds_of(study, dataset),
        "model": dataset.model,
        "game": game_of(study),
        "defense": ("none", *private),
        "local_steps": _LOCAL_STEPS if study.share == "updates" else None,
        "setting": "inference" if study.share == "activations" else None,
        "witness": "search" if record else None,
    }
    filled = {name: value for name, value in defaults.items() if getattr(study, name) is None}
    names = {"task": task, "sensitive": sensitive, "drop": spelled(study.drop)}
    return study.model_copy(update=filled | names)


def _unsaid(study: Study, dataset: Dataset) -> Iterator[str]:
    names = [name for name in dataset.table.columns if name not in (study.task or ())]
    listed = ", ".join(names[:_MAX_LISTED]) + ", …" * (len(names) > _MAX_LISTED)
    if not study.task:
        yield f"--task is missing; name the column that the model predicts, among {listed}"
    if study.sensitive is None:
        yield f"--sensitive is missing; name the columns to keep secret, or none, among {listed}"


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


def conflicts(study: Study) -> Iterator[str]:
    game = game_of(study).partition(":")[0]
    activations, batches = study.share == "activations", game != "record"
    has_own_client = study.observer == "participant" or study.active is not None
    partial_rounds = (study.clients_per_round or study.clients) < study.clients or study.drop_out
    every_round = "no --clients-per-round and no --drop-out"
    needs = (
        ("--span", study.span > 1, every_round, not partial_rounds),
        ("--window", study.window, every_round, not partial_rounds),
        ("--game holders", game == "holders", every_round, not partial_rounds),
        (
            f"--clients-per-round {study.clients_per_round}",
            study.clients_per_round,
            "at least as many --clients",
            (study.clients_per_round or 0) <= study.clients,
        ),
        (
            "an attacker among the clients",
            has_own_client,
            "--clients-per-round 2 or more",
            study.clients_per_round != 1 or study.clients == 1,
        ),
        ("--ray-address", study.ray_address, "--engine ray", study.engine == "ray"),
        ("--local-steps", study.local_steps, "--share updates", study.share == "updates"),
        ("--setting", study.setting, "--share activations", activations),
        ("--share activations", activations, "--game record", not batches),
        (
            "--game record",
            not batches,
            "--share gradients or activations",
            study.share != "updates",
        ),
        ("--attacker forest", study.attacker == "forest", "--game record", not batches),
        ("--witness search", study.witness == "search", "--game record", not batches),
        ("--reuse-model", study.reuse_model, "--game record", not batches),
        ("--reuse-model", study.reuse_model, "no --setting split", study.setting != "split"),
        ("--reuse-model", study.reuse_model, "no --keep-trace", not study.keep_trace),
        ("--span", study.span > 1, "--game planted", game == "planted"),
        ("--span", study.span > 1, "no --window", study.window is None),
        ("--window", study.window, "--game planted", game == "planted"),
        (
            "--max-gain",
            study.max_gain is not None,
            "a secret in --sensitive",
            study.sensitive != ("none",),
        ),
        ("--active", study.active, "a game on batches", batches),
        ("--active", study.active, "a secret in --sensitive", study.sensitive != ("none",)),
        (
            "--observer participant",
            study.observer == "participant",
            "--game planted or natural",
            game in ("planted", "natural"),
        ),
        ("an attacker among the clients", has_own_client, "--clients 2 or more", study.clients > 1),
    )
    for asked, given, needed, met in needs:
        if given and not met:
            yield f"{asked} needs {needed}; change one of the two"
