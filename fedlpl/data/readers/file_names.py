"""Tells by their names which files of a folder are tables, and which are sites or splits."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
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

_SPLIT = "|".join((*SPLITS, "t10k", "eval", "holdout", "extra", "unsupervised"))
_MARK = re.compile(
    rf"(?<![a-z])({_SPLIT})([ _-]?(set|data|batch))?(?![a-z])"
    r"|\d+-of-\d+(-[0-9a-f]{8,})?|^part-\d{5}.*|(?<![a-z])(data_)?(batch|chunk|fold)[ _-]?\d+",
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

    tables = next(filter(None, map(of, _EARLIER_KINDS if earlier else _KINDS)), [])
    if not earlier:
        stems = set(map(stem, tables))
        tables += [name for name in of(_ALWAYS_TABLES) if stem(name) not in stems]
    return sorted(tables)


def stem(name: str) -> str:
    """Return a file's name without the suffixes of its format.

    >>> stem("St. Mary.csv.gz")
    'St. Mary'
    """
    return PurePath(_PACKED.sub("", name)).stem


def sites_of(titles: Sequence[str]) -> list[str | None] | None:
    """Return each file's site, which a split of no one site lacks; or None if there are no sites.

    >>> sites_of(["label_train", "label_val"]), sites_of(["data_batch_1", "test_batch"])
    (None, None)
    >>> sites_of(["north_test", "north_train", "south", "Test Valley", "test"])
    ['north', 'north', 'south', 'Test Valley', None]
    """
    rests = [_without_its_split(title) for title in titles]
    counts = Counter(filter(None, rests))
    if len(counts) < 2:
        return None
    all_marked = all(rest != title for rest, title in zip(rests, titles, strict=True))
    return [
        (rest if all_marked or counts[rest] > 1 else title) if rest else None
        for rest, title in zip(rests, titles, strict=True)
    ]


def _without_its_split(title: str) -> str:
    rest, marks = _MARK.subn("", re.sub(r"(?<=[a-z])(?=T(rain|est)|Val)", "_", title))
    if not marks:
        return title
    rest = re.sub(r"([ ._-])[ ._-]+", r"\1", rest).strip(" ._-")
    return rest if re.search(r"[^\W\d_]", rest) else ""  # a number alone counts the split's parts


def names_a_split(text: str) -> bool:
    """Say whether a text names a split, a shard or a fold, as `train` does."""
    return bool(_MARK.fullmatch(text))
