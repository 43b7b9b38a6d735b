"""Parses the JSON file that `fedlpl bound` takes."""

import json
import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from fedlpl.theory.tables import Table, as_attribute, as_problem

_REQUIRED = ("joint", "channel")
_OPTIONAL = ("attribute", "description")
_SHAPE = '{"joint": [[P(x, y), ...], ...], "channel": [[P(z | x), ...], ...]}'


@dataclass(frozen=True, eq=False)
class Problem:
    """The checked tables of a file for `fedlpl bound`."""

    joint: Table
    channel: Table
    attribute: Table | None


def parse_problem(text: str) -> Problem:
    """Parse and check a problem's JSON.

    Raises ValueError with what is wrong, in words that follow the file's name.
    """
    document = _parse(text)
    _check_keys(document)
    joint, channel = as_problem(document["joint"], document["channel"])
    attribute = document.get("attribute")
    return Problem(joint, channel, None if attribute is None else as_attribute(attribute, joint))


def _parse(text: str) -> Any:
    text = text.replace("\0", "")  # what UTF-16 without its byte-order mark leaves between letters
    if not text.strip():
        raise ValueError(f"is empty; write {_SHAPE}")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_integer)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not JSON ({error.msg}: line {error.lineno}, column {error.colno}); "
            f"write {_SHAPE}, without comments or trailing commas"
        ) from None
    except RecursionError:
        raise ValueError(f"is nested too deeply; write {_SHAPE}") from None


def _integer(digits: str) -> float:
    # Python refuses very long integers, with advice meant for programmers.
    return int(digits) if len(digits) < 300 else float(digits)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"has the key {reprlib.repr(key)} {count} times; keep one")
    return dict(pairs)


def _check_keys(document: Any) -> None:
    if not isinstance(document, dict):
        raise ValueError(f"does not hold a JSON object; write {_SHAPE}")
    for key in document:
        if key not in _REQUIRED + _OPTIONAL:
            raise ValueError(
                f"has the unknown key {reprlib.repr(key)}; the keys are "
                f"{' and '.join(_REQUIRED)}, and optionally {' and '.join(_OPTIONAL)}"
            )
    for key in _REQUIRED:
        if key not in document:
            raise ValueError(f"has no {key!r}; write {_SHAPE}")
