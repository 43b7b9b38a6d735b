"""What the catalog knows of a data set that has a name: how to load, check and download it."""

import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedlpl.data.dataset import Dataset
from fedlpl.errors import InputError, RunError

_PATIENCE_SECONDS = 60
_MAX_BYTES = 2**30


@dataclass(frozen=True)
class Archive:
    """A tar file with everything inside one `folder`."""

    url: str
    sha256: str
    folder: str


@dataclass(frozen=True)
class Verification:
    """The outcome of checking a data set's files.

    `checks` says what was looked at, so that no one reads more into a pass.
    """

    rows: int | None
    checks: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownDataset:
    """A data set that is known by name.

    Each function takes the data set's own folder, or None if no data folder is named.

    `lacks` says what to get and where to put it, without opening a file. `downloads` are those
    lacking parts that have a public address and a known checksum. A `packaged` data set falls
    back on its copy in this package.
    """

    folder: str
    load: Callable[[Path | None], Dataset]
    verify: Callable[[Path | None], Verification]
    lacks: Callable[[Path | None], list[str]]
    downloads: Callable[[Path], list[Archive]] | None = None
    packaged: bool = False


def place(folder: Path | None, name: str) -> str:
    """Say where a data set's files belong, for a message."""
    return str(folder) if folder else f"DIR/{name} (name DIR with --data-dir or FEDLPL_DATA_DIR)"


def fetch(archive: Archive, into: Path) -> Path:
    """Download, check and unpack an archive, and return the new folder."""
    target = into / archive.folder
    _refuse_to_overwrite(target)
    try:
        into.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".fetch-", dir=into)
    except OSError as error:
        raise InputError(
            f"cannot write in {into} ({error.strerror}); choose another --data-dir"
        ) from None
    with scratch:
        download = Path(scratch.name, "download")
        _download(archive, download)
        try:
            unpacked = _unpack(archive, download, Path(scratch.name, "unpacked"))
            _refuse_to_overwrite(target)
            unpacked.rename(target)
        except (OSError, EOFError, tarfile.TarError) as error:
            raise RunError(
                f"cannot unpack {archive.url} ({error}); check the free space in {into}"
            ) from None
    return target


def _refuse_to_overwrite(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target} exists, and fetch never overwrites; move it away first")


def _download(archive: Archive, path: Path) -> None:
    digest = hashlib.sha256()
    try:
        with (
            urllib.request.urlopen(archive.url, timeout=_PATIENCE_SECONDS) as response,
            path.open("wb") as file,
        ):
            while file.tell() < _MAX_BYTES and (block := response.read(2**20)):
                digest.update(block)
                file.write(block)
    except (OSError, http.client.HTTPException) as error:
        raise RunError(
            f"cannot download {archive.url} ({error}); try again, or download it yourself"
        ) from None
    if digest.hexdigest() != archive.sha256:
        raise RunError(
            f"{archive.url} came with SHA-256 {digest.hexdigest()}, not {archive.sha256}; "
            "nothing was kept, so try again"
        )


def _unpack(archive: Archive, path: Path, into: Path) -> Path:
    """Only plain files are written, so no link or permission in the archive takes effect."""
    root = into.resolve() / archive.folder
    with tarfile.open(path) as tar:
        for member in tar:
            if member.isdir():
                continue
            destination = (into / member.name).resolve()
            content = tar.extractfile(member) if member.isfile() else None
            if content is None or root not in destination.parents:
                raise RunError(
                    f"{archive.url} holds {member.name!r}, which is no plain file inside "
                    f"{archive.folder}; nothing was kept"
                )
            destination.parent.mkdir(parents=True, exist_ok=True)
            with content, destination.open("wb") as file:
                shutil.copyfileobj(content, file)
    return root
