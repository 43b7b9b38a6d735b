"""Paths as they are passed around: one outside the working folder keeps only its last name."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")

# In a setting, a path stands alone, after `hf:`, or as a link of a chain; code follows a colon.
_PATH = re.compile(r"(?:^|(?<=hf:)|(?<=\+))(?:[A-Za-z]:[\\/]|[/~]|[^:+]*?\.\.[\\/])(?:(?!\.py:).)*")


def outside_folders(settings: Iterable[object]) -> dict[str, str]:
    """Return the folders of the paths in these settings, each with what to show in its place.

    >>> outside_folders(["/home/ann/t.csv", ["ldp+/opt/a.py:A", "t.csv"], 3])
    {'/home/ann/': '…/', '/opt/': '…2/'}
    """
    shown: dict[str, str] = {}
    here, hidden = Path.cwd(), 0
    for text in _texts(settings):
        for typed in _PATH.findall(text):
            folder = typed.rstrip("/\\").removesuffix(Path(typed).name)
            if folder in shown or len(Path(folder).parts) < 1 + Path(folder).is_absolute():
                continue
            whole = Path(os.path.abspath(os.path.expanduser(folder)))  # noqa: PTH100, PTH111
            if whole.is_relative_to(here):
                shown[folder] = "".join(f"{part}/" for part in whole.relative_to(here).parts)
            else:
                hidden += 1
                shown[folder] = f"…{hidden if hidden > 1 else ''}/"
    return shown


def replaced(value: T, folders: dict[str, str]) -> T:
    """Return it with these folders replaced in every text that it holds."""
    if not folders:
        return value
    longest_first = sorted(folders, key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w./…])(?:{'|'.join(map(re.escape, longest_first))})")

    def within(part: Any) -> Any:
        if isinstance(part, str | Path):
            return pattern.sub(lambda match: folders[match[0]], str(part))
        if isinstance(part, BaseModel):
            return part.model_copy(update={name: within(inner) for name, inner in part})
        if isinstance(part, dict):
            return {within(key): within(inner) for key, inner in part.items()}
        return type(part)(map(within, part)) if isinstance(part, list | tuple) else part

    shown: T = within(value)
    return shown


def _texts(values: Iterable[object]) -> Iterable[str]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _texts(value)
        elif isinstance(value, str | Path):
            yield str(value)
