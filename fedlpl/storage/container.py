"""A trace's files: JSON and safetensors, each whole or absent. docs/traces.md has the format."""

import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedlpl.common.files import read_text, write_whole
from fedlpl.errors import InputError

FORMAT = 1
TRACE = "trace"  # the folder's name under --out
HEADER = "trace.json"
SERVER = "server"
TRUTH = "truth"
SUFFIX = ".safetensors"
RESTORE = "restore it, or record the run again"
SPARE_BYTES = 2**26  # left free, so that a trace does not cost a run its result

Arrays = Mapping[str, NDArray[Any]]


class Stored(BaseModel):
    """What a JSON file holds, or what a file of arrays says of itself."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT


class Header(Stored):
    """Every file of a simulation repeats its `id`, so that one from another is noticed."""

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
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = content.model_dump(mode="json")
    write_whole(path, json.dumps(fields | {"crc32": _json_checksum(fields)}, indent=1))


def read_json(path: Path, kind: type[S]) -> S:
    text = read_text(path)
    with _refusing(path):
        content, fields = _parsed(path, text, kind), json.loads(text)
        if fields.pop("crc32") != _json_checksum(fields):
            raise damaged(path, "its checksum does not match")
        return content


def write_arrays(path: Path, about: Stored, arrays: Arrays) -> None:
    text = about.model_dump_json()
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, save(arrays, {"about": text, "crc32": _checksum(text, arrays)}))


def read_about(path: Path, kind: type[S]) -> S:
    """Quick, since it reads no array; it still notices a file that was cut short."""
    with _refusing(path), safe_open(path, "numpy") as file:
        return _parsed(path, file.metadata()["about"], kind)


def read_arrays(path: Path, kind: type[S]) -> tuple[S, dict[str, NDArray[Any]]]:
    with _refusing(path), safe_open(path, "numpy") as file:
        metadata = file.metadata()
        about = _parsed(path, metadata["about"], kind)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if metadata["crc32"] != _checksum(metadata["about"], arrays):
            raise damaged(path, "its checksum does not match")
        return about, arrays


def damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged ({how}); {RESTORE}")


def free_bytes(folder: Path) -> int:
    """What a trace may take, in a folder that need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return max(shutil.disk_usage(existing).free - SPARE_BYTES, 0)


def in_units(size: float) -> str:
    """
    >>> in_units(900), in_units(3.5e6), in_units(105e9), in_units(2e15)
    ('0.9 kB', '3.5 MB', '105 GB', '2,000 TB')
    """
    power = min(max((len(str(int(size))) - 1) // 3, 1), 4)
    amount = size / 1000**power
    return f"{amount:,.{int(amount < 10)}f} {'kMGT'[power - 1]}B"


def _parsed(path: Path, text: str, kind: type[S]) -> S:
    fields = json.loads(text)
    if fields["format"] > FORMAT:
        raise InputError(
            f"{path} has trace format {fields['format']}, and this fedlpl reads up to {FORMAT}; "
            "upgrade fedlpl"
        )
    return kind.model_validate(fields)


def _json_checksum(fields: Mapping[str, Any]) -> str:
    """Of the values, so that other line ends or indents do no harm."""
    return _checksum(json.dumps(fields, sort_keys=True), {})


def _checksum(text: str, arrays: Arrays) -> str:
    total = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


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
