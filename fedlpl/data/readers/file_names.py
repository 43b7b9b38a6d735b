"""Tells by their names which files of a folder or an archive are tables."""

import re
from collections.abc import Iterable
from pathlib import PurePath

SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
_PACKED = re.compile(r"\.(gz|bz2|xz|zip)$", re.I)
# Of several kinds the earliest wins, since a .txt file beside a CSV is mostly a note.
_EARLIER_KINDS = (r"\.(csv|tsv|parquet|xlsx)$", r"\.arff$", r"\.npz$|idx[34]-ubyte$", r"\.txt$")
_ALWAYS_TABLES = r"\.(jsonl|ndjson|feather|arrow|dta|sas7bdat|xpt|libsvm|svm|svmlight)$"
_KINDS = (
    *_EARLIER_KINDS[:-1],
    _ALWAYS_TABLES,
    r"(^|/)(data_batch_\d+|test_batch|train|test)\.bin$",
    r"\.(data|tab|psv)$",
    r"\.txt$",
    r"\.dat$",
    r"\.json$",
)
_NO_TABLE = re.compile(
    r"\.|~\$|(readme|licen[cs]e|citation|changelog|notes|description)\b.*\.txt$"
    r"|(dataset_\w+|state|meta(data)?|info|config|schema|(data)?package)\.json$",
    re.I,
)


def tables_among(names: Iterable[str], earlier: bool = False) -> list[str]:
    """Return the tables, sorted. A compressed one is left out if it is there unpacked too.

    With `earlier`, they are those that stored studies took for tables.

    >>> tables_among(["b.csv.gz", "a.csv", "a.csv.gz", "a.dta", "c.dta", "x.txt", "~$a.xlsx"])
    ['a.csv', 'b.csv.gz', 'c.dta']
    """
    unpacked = {
        _PACKED.sub("", name): name
        for name in sorted(names, reverse=True)
        if not _NO_TABLE.match(PurePath(name).name)
    }

    def of(kind: str) -> list[str]:
        return [name for plain, name in unpacked.items() if re.search(kind, plain, re.I)]

    found = next(filter(None, map(of, _EARLIER_KINDS if earlier else _KINDS)), [])
    if not earlier:
        stems = set(map(stem, found))
        found += [name for name in of(_ALWAYS_TABLES) if stem(name) not in stems]
    return sorted(found)


def stem(name: str) -> str:
    """Return a file's name without the suffixes of its format.

    >>> stem("St. Mary.csv.gz")
    'St. Mary'
    """
    return PurePath(_PACKED.sub("", name)).stem
