"""Studies that an earlier release stored, in a trace or a checkpoint, go on as they began."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedlpl.data.readers.options import FORMAT_1_READING
from fedlpl.models.catalog import learning_rate_of

OLD_READING = (
    "this run began under an earlier fedlpl, so its data is read as it was then: "
    f"--read {','.join(FORMAT_1_READING)}"
)


def is_early(stored: Mapping[str, Any]) -> bool:
    """Say whether it is from before the whole-run game and the corrections to reading files."""
    return "probes" not in stored


def as_it_began(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return its settings, with those that it predates as they then were in effect."""
    if not is_early(stored):
        return dict(stored)
    began = {**stored, "probes": 0, "read": with_old_reading(stored.get("read", ()))}
    if _kept_the_models_rate(stored):
        began["learning_rate"] = learning_rate_of(str(stored["model"]))
    return began


def with_old_reading(read: Iterable[str]) -> list[str]:
    return [*FORMAT_1_READING, *read]


def _kept_the_models_rate(stored: Mapping[str, Any]) -> bool:
    """In split learning, only noise at the server lowered it then."""
    automatic = stored.get("setting") == "split" and stored.get("learning_rate") is None
    return automatic and "central-dp" not in str(stored.get("defense"))
