"""A trace's files: JSON and safetensors, each whole or absent. Nothing is pickled.

`trace.json` has the `format` and the `origin`, which is `simulation`, or `flower` for any app. Each
file has a `format` of its own, and every earlier one opens. It is 2 for `truth/study.json` and
`truth/prepared.json`, 3 for an app's files, and 1 for all others.

A safetensors file's metadata has two entries. `about` is a JSON object with `format` and the file's
own fields. `crc32` is the CRC-32 of `about` and then, for each array in order of name, of the text
`NAME DTYPE [SHAPE]` and its bytes. A JSON file's `crc32` covers its other fields, as
`json.dumps(fields, sort_keys=True)` writes them. The checksums guard against accidents, and not
against forgery.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError, safe_open

from fedlpl.common.files import read_text
from fedlpl.errors import InputError
from fedlpl_record import files

FORMAT = 1
TRACE = "trace"  # the folder's name under --out
NEW_TRACE = "trace.new"  # where it waits while an earlier run's files are there
CHECKPOINTS = "checkpoints"
TRUTH = "truth"
HEADER, SERVER, SUFFIX = files.HEADER, files.SERVER, files.SUFFIX
RESTORE = "restore it, or record the run again"

Arrays = files.Arrays


class Stored(BaseModel):
    """What a JSON file holds, or what a file of arrays says of itself."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT


class Header(Stored):
    """What a trace says of itself: who wrote it, and its `id`.

    Every file of a simulation repeats its `id`, so that one from another is noticed.
    """

    origin: str
    id: str = ""


S = TypeVar("S", bound=Stored)


def find(folder: Path) -> tuple[Path, Header]:
    """The trace that is `folder`, or that lies in it."""
    for place in (folder, folder / TRACE):
        if os.path.lexists(place / HEADER):
            return place, read_json(place / HEADER, Header)
    if not os.path.isdir(folder):  # noqa: PTH112 (it never raises)
        raise InputError(f"{folder} is not a folder; name the one that holds the trace")
    raise InputError(
        f"{folder} holds no {HEADER}, so it is no trace; make one with `fedlpl simulate "
        "--keep-trace`, or with fedlpl.flower in your own Flower app"
    )


def write_json(path: Path, content: Stored) -> None:
    """Store it as JSON, with a checksum."""
    files.write_json(path, content.model_dump(mode="json"))


def read_json(path: Path, kind: type[S]) -> S:
    """Read a JSON file as this kind, and check its checksum."""
    text = read_text(path)
    with _refusing(path):
        content, fields = _parsed(path, text, kind), json.loads(text)
        if fields.pop("crc32") != files.json_checksum(fields):
            raise damaged(path, "its checksum does not match")
        return content


def write_arrays(path: Path, about: Stored, arrays: Arrays) -> None:
    """Store arrays with what is said `about` them, and a checksum of both."""
    files.write_arrays(path, about.model_dump_json(), arrays)


def read_about(path: Path, kind: type[S]) -> S:
    """Read what a file of arrays says of itself.

    Quick, since it reads no array; it still notices a file that was cut short.
    """
    with _refusing(path), safe_open(path, "numpy") as file:
        return _parsed(path, file.metadata()["about"], kind)


def read_arrays(path: Path, kind: type[S]) -> tuple[S, dict[str, NDArray[Any]]]:
    """Read what a file says of itself, and its arrays, and check the checksum."""
    with _refusing(path), safe_open(path, "numpy") as file:
        metadata = file.metadata()
        about = _parsed(path, metadata["about"], kind)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if metadata["crc32"] != files.checksum(metadata["about"], arrays):
            raise damaged(path, "its checksum does not match")
        return about, arrays


def damaged(path: Path, how: str) -> InputError:
    """Return the error for a file that is damaged in this way."""
    return InputError(f"{path} is damaged ({how}); {RESTORE}")


def _parsed(path: Path, text: str, kind: type[S]) -> S:
    fields, newest = json.loads(text), kind.model_fields["format"].default
    if fields["format"] > newest:
        raise InputError(
            f"{path} has trace format {fields['format']}, and this fedlpl reads up to {newest}; "
            "upgrade fedlpl"
        )
    return kind.model_validate(fields)


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} is missing; {RESTORE}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        raise damaged(path, "it is cut short, or is not a file of a trace") from None
