"""Tells a file's format by its contents, and reads it or says what it is."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from fedlpl.common.words import counted, listed
from fedlpl.data.dataset import folded
from fedlpl.data.readers import (
    arff,
    arrays,
    delimited,
    json_rows,
    libsvm,
    refusals,
    typed,
    workbook,
)
from fedlpl.data.readers.content import Content, content_of
from fedlpl.data.readers.file_names import tables_among
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.options import Options
from fedlpl.data.readers.refusals import Refusal
from fedlpl.errors import InputError

# The third argument holds folded names that the header may have.
Reader = Callable[[Content, Options, Collection[str]], Grid]

# Text has none of these bytes, so a header such as PAR1,PAR2 is not taken for a format's mark.
_BINARY = re.compile(rb"[\0-\x08\x0e-\x19]|^%PDF-|^\*\*COMPRESSED")
_MARKS: dict[bytes, Reader] = {
    rb"PAR1": typed.read_parquet,
    rb"ARROW1|FEA1|\xff\xff\xff\xff": typed.read_arrow,
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01": typed.read_stata,
    rb"\0{12}\xc2\xea\x81\x60": typed.read_sas,
    rb"HEADER RECORD\*{7}LIBRARY": typed.read_xport,
}
_NOT_UNICODE = (
    "the file is not UTF-8, so it is read as Windows-1252; if letters look wrong, pass "
    "--read encoding=NAME"
)


def open_grid(path: Path, options: Options, wanted: Collection[str] = ()) -> Grid:
    """Read a file's cells. `wanted` are names that its header may hold."""
    names = {folded(name) for name in wanted} - {"none"}  # as in --sensitive none
    return _read(content_of(path, options), options, names)


def refuse_folder(folder: Path) -> None:
    """Raise an error that says what a folder with no table holds, if that can be told."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    if not paths:
        return
    suffix, count = Counter(path.suffix for path in paths).most_common(1)[0]
    first = next(path for path in paths if path.suffix == suffix)
    reader = _reader_of(content_of(first, Options()))
    if isinstance(reader, Refusal) and reader not in (refusals.IMAGE, refusals.UNKNOWN):
        raise InputError(
            f"--data: the folder {folder} holds {counted(count, f'{suffix} file'.strip())}, of "
            f"which the first is {reader.name}; {reader.remedy}"
        )
    tables = tables_among(str(path) for path in paths if path.suffix != ".txt")
    if below := sorted({Path(table).parent for table in tables} - {folder}):
        raise InputError(
            f"--data: the tables of {folder} are in {counted(len(below), 'folder')} below it; "
            "pass one of those, or move the tables into one folder"
        )


def _read(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    reader = _reader_of(content)
    if isinstance(reader, Refusal):
        raise InputError(f"{content} is {reader.name}; {reader.remedy}")
    grid = reader(content, options, wanted)
    is_text = reader in (delimited.read, arff.read, json_rows.read, libsvm.read)
    if is_text and options.encoding is None and not content.decoded[1].startswith("utf"):
        grid.notices.insert(0, _NOT_UNICODE)
    return grid


def _reader_of(content: Content) -> Reader | Refusal:
    if members := content.members():
        if refusal := refusals.of_members(members):
            return refusal
        if arrays.is_npz(content):
            return arrays.read_npz
        return workbook.read if "[Content_Types].xml" in members else _read_zip
    if _BINARY.search(head := content.head()):
        for mark, reader in _MARKS.items():
            if re.match(mark, head):
                return reader
        if arrays.is_cifar(content):
            return arrays.read_cifar
        if arrays.is_idx(content):
            return arrays.read_idx
        if refusal := refusals.of_bytes(head):
            return refusal
    return _reader_of_text(content.text, content.options)


def _reader_of_text(text: str, options: Options) -> Reader | Refusal:
    if "\0" in text:
        return refusals.UNKNOWN
    if refusal := refusals.of_text(text):
        return refusal
    if arff.START.match(text):
        return arff.read
    if options.separator:
        return delimited.read
    if json_rows.START.match(text):
        return json_rows.read
    return libsvm.read if libsvm.is_libsvm(text) else delimited.read


def _read_zip(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    members = content.members()
    tables = members if len(members) == 1 else tables_among(members, options.rules == "earlier")
    if len(tables) != 1 or content.unpacked is not None:
        # Images and recordings are often named for people.
        held = listed(members, 4) if options.examples else counted(len(members), "file")
        raise InputError(
            f"{content} is an archive of {held}, not of one table; unpack it, and pass the folder "
            "or one file"
        )
    return _read(content.member(tables[0]), options, wanted)
