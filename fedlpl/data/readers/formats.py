"""Tells what a file is: by its contents which format, and by its name which site or split.

- Delimited text and xlsx: the layout is guessed from the first 60 lines. Titles, units and totals
  are skipped. With no header the columns are `column1`, `column2` and so on, and a name that occurs
  twice becomes `NAME_1` and `NAME_2`.
- JSON and JSON Lines: objects, lists, or what `DataFrame.to_json` writes with `date_format="iso"`.
  Nested objects give columns such as `address.city`. Several lists of records are joined, with a
  column `split` or `key`. LEAF's `user_data` gives `x_1`, `x_2` and so on, `y` and `user`, and each
  user is a client.
- Parquet, Feather, Arrow, Stata, SAS (`.sas7bdat`, or `.xpt` of version 5) and ARFF: a declared
  type wins over the guess. Hugging Face's `ClassLabel` and Stata's value labels are categories, and
  durations are hours. Lists of one length give the columns `x_1`, `x_2` and so on. Images and lists
  of lists are the model's input.
- LIBSVM: the line `1 3:0.5` gives `label` = 1, `x_3` = 0.5 and 0 for every other feature. Labels
  such as `2,5` become the tags `label_2` and `label_5`. `qid` is dropped unless a flag names it.
- NumPy's `.npz`: the array with three axes or more is the model's input, and every other is a
  column or several. `labels` is called `label`. Arrays such as `train_images` and `x_test` are
  joined, with a column `split`.
- IDX, as of MNIST, and CIFAR's binary batches: images with the column `label`, and for CIFAR-100
  `coarse_label`.
- Any of these in gzip, bzip2, xz or zip. A zip archive must hold one table.
- A folder of tables: they are found by suffixes such as `.csv`, `.tsv`, `.parquet`, `.xlsx`,
  `.arff`, `.npz`, `.jsonl`, `.feather`, `.arrow`, `.dta` and `.libsvm`. A `.data`, `.txt`, `.dat`
  or `.json` file counts only where there is none of those, and is otherwise taken for a note.
- A folder of images: they may be JPEG, PNG, BMP, GIF, TIFF, WebP, PPM, JPEG 2000 or AVIF, as far as
  Pillow has them. Images of more than 8 bits share one scale. Without a table, a class's folder
  gives `label`, one above it `split`, and one below it `subfolder`.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path, PurePath

from fedlpl.common.words import counted, listed
from fedlpl.data.readers import arrays, delimited, json_rows, refusals, toolkits, typed
from fedlpl.data.readers.base import SPLITS, Content, Grid, Options, content_of
from fedlpl.data.readers.refusals import Refusal
from fedlpl.errors import InputError

Reader = Callable[[Content], Grid]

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

_PACKED = re.compile(r"\.(gz|bz2|xz|zip)$", re.I)
_ALWAYS_TABLES = r"\.(jsonl|ndjson|feather|arrow|dta|sas7bdat|xpt|libsvm|svm|svmlight)$"
# Of several kinds the earliest wins, since a .txt file beside a CSV is mostly a note.
_KINDS = (
    r"\.(csv|tsv|parquet|xlsx)$",
    r"\.arff$",
    r"\.npz$|idx[34]-ubyte$",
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


def open_grid(path: Path, options: Options, wanted: Collection[str] = ()) -> Grid:
    """Read a file's cells. `wanted` are names that its header may hold."""
    return read_grid(content_of(path, options, wanted))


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


def read_grid(content: Content) -> Grid:
    """Read the cells by the reader of their format, or raise an error that names the format."""
    reader = _reader_of(content)
    if isinstance(reader, Refusal):
        raise InputError(f"{content} is {reader.name}; {reader.remedy}")
    grid = reader(content)
    is_text = reader in (delimited.read, toolkits.read_arff, json_rows.read, toolkits.read_libsvm)
    if is_text and content.options.encoding is None and not content.decoded[1].startswith("utf"):
        grid.notices.insert(0, _NOT_UNICODE)
    return grid


def _reader_of(content: Content) -> Reader | Refusal:
    if members := content.members():
        if refusal := refusals.of_members(members):
            return refusal
        if all(name.endswith(".npy") for name in members):
            return arrays.read_npz
        return delimited.read_workbook if "[Content_Types].xml" in members else _read_zip
    if _BINARY.search(head := content.read(2**12)):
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
    if toolkits.ARFF_START.match(text):
        return toolkits.read_arff
    if options.separator:
        return delimited.read
    if json_rows.START.match(text):
        return json_rows.read
    return toolkits.read_libsvm if toolkits.is_libsvm(text) else delimited.read


def _read_zip(content: Content) -> Grid:
    members = content.members()
    tables = members if len(members) == 1 else tables_among(members)
    if len(tables) != 1 or content.unpacked is not None:
        # Images and recordings are often named for people.
        held = listed(members, 4) if content.options.examples else counted(len(members), "file")
        raise InputError(
            f"{content} is an archive of {held}, not of one table; unpack it, and pass the folder "
            "or one file"
        )
    return read_grid(content.member(tables[0]))


def tables_among(names: Iterable[str]) -> list[str]:
    """Return the tables, sorted. A compressed one is left out if it is there unpacked too.

    >>> tables_among(["b.csv.gz", "a.csv", "a.csv.gz", "a.dta", "c.dta", "x.txt", "~$a.xlsx"])
    ['a.csv', 'b.csv.gz', 'c.dta']
    """
    names = [name for name in names if not _NO_TABLE.match(PurePath(name).name)]
    tables = of_first_kind(names, _KINDS)
    stems = set(map(stem, tables))
    others = [name for name in of_first_kind(names, [_ALWAYS_TABLES]) if stem(name) not in stems]
    return sorted(tables + others)


def of_first_kind(names: Iterable[str], kinds: Iterable[str]) -> list[str]:
    """Return the files, packed or not, that match the first of these patterns that any does."""
    unpacked = {_PACKED.sub("", name): name for name in sorted(names, reverse=True)}
    for kind in kinds:
        if files := [name for plain, name in unpacked.items() if re.search(kind, plain, re.I)]:
            return sorted(files)
    return []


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
