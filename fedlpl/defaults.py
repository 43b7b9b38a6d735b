"""What a study means where it is silent, and which of its settings cannot go together."""

from collections.abc import Iterator

from fedlpl.data.dataset import Dataset
from fedlpl.study import Study

_LOCAL_STEPS = 4


def game_of(study: Study) -> str:
    return study.game or ("record" if study.share == "activations" else "planted")


def rounds_of(study: Study, dataset: Dataset | None) -> int:
    """Fewer where the attacker must follow every round of a convolutional network."""
    costly = dataset is not None and dataset.images is not None and game_of(study) != "record"
    return study.rounds or (200 if costly else 300)


def with_defaults(study: Study, dataset: Dataset) -> Study:
    """All but `layer`, which needs the model."""
    task = study.task or (dataset.task,)
    sensitive = study.sensitive
    if sensitive is None:
        sensitive = tuple(name for name in dataset.sensitive if name not in task)
    record = game_of(study) == "record"
    # DP-SGD says nothing of a record that is sent alone, and is slow on images.
    private = (
        ("ldp:epsilon=2",) if record or dataset.images is not None else ("dp-sgd", "ldp:epsilon=2")
    )
    defaults = {
        "task": task,
        "rounds": rounds_of(study, dataset),
        "model": dataset.model,
        "game": game_of(study),
        "defense": ("none", *private),
        "local_steps": _LOCAL_STEPS if study.share == "updates" else None,
        "setting": "inference" if study.share == "activations" else None,
        "witness": "search" if record else None,
    }
    filled = {name: value for name, value in defaults.items() if getattr(study, name) is None}
    return study.model_copy(
        update=filled | {"sensitive": () if sensitive == ("none",) else sensitive}
    )


def conflicts(study: Study) -> Iterator[str]:
    game = game_of(study).partition(":")[0]
    activations, batches = study.share == "activations", game != "record"
    has_own_client = study.observer == "participant" or study.active is not None
    needs = (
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
