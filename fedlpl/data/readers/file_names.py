"""Tells by their names which files of a folder or an archive are tables."""

import re
from collections.abc import Iterable
from pathlib import PurePath

SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
_PACKED = re.compile(r"\.(gz|bz2|xz|zip)$", re.I)
# Of several kinds the earliest wins, since a .txt file beside a CSV is mostly a note.
_KINDS = (r"\.(csv|tsv|parquet|xlsx)$", r"\.arff$", r"\.npz$|idx[34]-ubyte$", r"\.txt$")
_NO_TABLE = re.compile(r"\.|~\$|(readme|licen[cs]e|citation|changelog)\b.*\.txt$", re.I)


def tables_among(names: Iterable[str]) -> list[str]:
    """Return the tables, sorted. A compressed one is left out if it is there unpacked too.

    >>> tables_among(["b.csv.gz", "a.csv", "a.csv.gz", "notes.txt", "~$a.xlsx"])
    ['a.csv', 'b.csv.gz']
    """
    unpacked = {
        _PACKED.sub("", name): name
        for name in sorted(names, reverse=True)
        if not _NO_TABLE.match(PurePath(name).name)
    }
    for kind in _KINDS:
        if found := [name for plain, name in unpacked.items() if re.search(kind, plain, re.I)]:
            return sorted(found)
    return []


def stem(name: str) -> str:
    """Return a file's name without the suffixes of its format.

    >>> stem("St. Mary.csv.gz")
    'St. Mary'
    """
    return PurePath(_PACKED.sub("", name)).stem
