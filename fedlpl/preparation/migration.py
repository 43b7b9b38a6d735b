"""Studies that an earlier release stored, in a trace or a checkpoint, go on as they began."""

from collections.abc import Mapping
from typing import Any

from fedlpl.data.readers.options import FORMAT_1_READING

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
    return {**stored, "probes": 0, "read": [*FORMAT_1_READING, *stored.get("read", ())]}
