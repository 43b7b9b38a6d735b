"""Studies that an earlier release stored, in a trace or a checkpoint, go on as they began."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data import catalog, own_data
from fedlpl.data.dataset import Dataset
from fedlpl.data.readers import folders, images, objects, typed
from fedlpl.data.readers.base import Grid, Options, content_of, damaged, parse_options
from fedlpl.data.readers.columns import check_rows
from fedlpl.data.readers.folders import Opened
from fedlpl.data.readers.formats import of_first_kind, read_grid, stem

# With these, a table is read as it was when traces and checkpoints had format 1.
FORMAT_1_READING: tuple[str, ...] = (
    *("row-names=no", "types=guessed", "case=merge", "personal=keep", "outliers=keep"),
)
# With this, a table means what it meant to the release that stored a trace of format 1.
EARLIER_RULES = "rules=earlier"
OLD_READING = (
    "this run began under an earlier fedlpl, so its data is read as it was then: "
    f"--read {','.join(FORMAT_1_READING)}"
)
_OLD_TABLES = (r"\.(csv|tsv|parquet|xlsx)$", r"\.arff$", r"\.npz$|idx[34]-ubyte$", r"\.txt$")
_NO_TABLE = re.compile(r"\.|~\$|(readme|licen[cs]e|citation|changelog)\b.*\.txt$", re.I)
_FEWEST_NAMES = 8  # in a column that either list can take for names
# Censoring then had a small adversary that stepped with the encoder, and trained by plain SGD.
_OLD_CENSORING = {
    "width": 0,
    "label": False,
    "depth": 1,
    "units": 64,
    "rate": 0.01,
    "steps": 1,
    "memory": 0,
    "warmup": 0,
}
# A link ends at a plus that is not in a number.
_CENSORING_LINK = re.compile(
    r"(?:^|(?<=\+))\s*(?:grad|ml-arl|maxent|focal)\s*:(?:[^+]|(?:(?<=[\d.][eE])|(?<==))\+(?=[\d.]))*"
)


def is_early(stored: Mapping[str, Any]) -> bool:
    """Say whether it is from before the whole-run game, and so from the first release."""
    return "probes" not in stored


def as_it_began(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return its settings, with those that it predates as they then were in effect."""
    if "examples" in stored:  # a setting that no earlier release had
        return dict(stored)
    reading = old_readings(stored.get("read", ()))[is_early(stored)]
    began = {**stored, "read": reading, "examples": False}
    if not is_early(stored):
        return began | ({"code_stretch": 1.0} if _has_unstretched_code(stored) else {})
    began["probes"] = 0
    defenses = stored.get("defense")
    if isinstance(defenses, list) and any(_CENSORING_LINK.search(str(x)) for x in defenses):
        began |= {"defense": with_old_censoring(map(str, defenses)), "optimizer": "sgd"}
    if _kept_the_models_rate(stored):
        from fedlpl.models.catalog import learning_rate_of  # `data show` needs no torch

        began["learning_rate"] = learning_rate_of(str(stored["model"]))
    return began


def old_readings(read: Sequence[str]) -> list[list[str]]:
    """Return these settings of `--read` as the last release meant them, and as the first did."""
    return [[EARLIER_RULES, *read], [EARLIER_RULES, *FORMAT_1_READING, *read]]


def dataset_of(study: Study) -> Dataset:
    """Load a study's data, with the meaning that it had when the study began.

    Under the earlier rules every row stays, and nobody looks for people, sites or classes.
    """
    if study.data in catalog.DATASETS:
        # An old trace is opened with its format's reading, whatever its data.
        read = tuple(item for item in study.read if item not in (*FORMAT_1_READING, EARLIER_RULES))
        load = catalog.built_in if study.is_earlier else catalog.for_study
        return load(study.model_copy(update={"read": read}))
    if not study.is_earlier:
        return catalog.for_study(study)
    with catalog.reading(study.data):
        opened = _opened(study, parse_options((*study.read, "arrays=images"), study.examples))
        check_rows(opened.grid)
        _scale_pixels(opened.grid)
        opened = own_data.with_images(opened, study)
        requests = {
            name: replace(request, is_task=False, has_kinds=False)
            for name, request in own_data.requests_of(study, opened).items()
        }
        table = own_data.read_table(study, opened, requests)
    return table.dataset(table.group)


def _opened(study: Study, options: Options) -> Opened:
    """Return the cells. A folder's files were joined as they are, each under its own name."""
    if isinstance(study.data, Given):
        return objects.read(study.data.value, options, study.objective == "classification")
    path, wanted = Path(study.data).expanduser(), own_data.names_in(study)
    if not path.is_dir():
        return Opened(_grid(path, options, wanted))
    if not (names := _tables_among(file.name for file in path.iterdir() if not file.is_dir())):
        return folders.read_classes(path, options)
    parts = [_grid(path / name, options, wanted) for name in names]
    if len(parts) == 1:
        has_images = parts[0].pixels is None and any(images.files_in(path))
        return Opened(parts[0], folder=path if has_images else None)
    grid = folders.joined_rows(parts, folders.name_of(path))
    column = folders.add_names(grid, parts, list(map(stem, names)), folders.SITE_COLUMNS)
    grid.notices.append(
        f"{len(parts):,} files are joined, and the column {column} names each row's"
    )
    return Opened(grid)


def _tables_among(names: Iterable[str]) -> list[str]:
    """Return the files of a folder or an archive that were then taken for tables."""
    names = [name for name in names if not _NO_TABLE.match(PurePath(name).name)]
    return of_first_kind(names, _OLD_TABLES)


def _grid(path: Path, options: Options, wanted: Sequence[str]) -> Grid:
    """Return one file's cells. Parquet's lists were not spread out, nor its classes named."""
    content = content_of(path, options, wanted)
    members = content.members()
    if "[Content_Types].xml" not in members:  # a workbook is a zip archive too
        tables = members if len(members) == 1 else _tables_among(members)
        if len(tables) == 1 and not tables[0].endswith(".npy"):
            content = content.member(tables[0])
    if not (content.read(4) == b"PAR1" and content.read().endswith(b"PAR1")):
        return folders.without_folder(read_grid(content), path)
    with damaged(content, "Parquet file"):
        return folders.without_folder(
            typed.declared_grid(typed.parquet_table(content), content), path
        )


def _scale_pixels(grid: Grid) -> None:
    """Make bytes of an array of images, by its very ends unless they suggest 0 to 1 or to 255."""
    array = grid.pixels
    if array is None or array.dtype == np.uint8 or images.colors_last(array) is None:
        return
    black, white = float(array.min()), float(array.max())
    if black >= 0 and (white <= 1 or 16 < white <= 255):
        black, white = 0, 1 if white <= 1 else 255
    else:
        grid.notices.append("the pixels' range is scaled to 0 to 255")
    if np.isfinite(white - black):
        grid.pixels = images.scaled(array, black, white)


def other_readings(study: Study, dataset: Dataset) -> Iterator[Study]:
    """Yield the study with one column read the other way, for each that might hold names.

    Earlier releases told people's names by another list of given names.
    """
    for reading in dataset.readings if study.is_earlier else ():
        if reading.dropped and reading.detail.startswith("people's names"):
            kind = "category"
        elif reading.kind == "category" and dataset.table[reading.name].nunique() >= _FEWEST_NAMES:
            kind = "skip"
        else:
            continue
        yield study.model_copy(update={"kinds": (*study.kinds, f"{reading.name}={kind}")})


def with_old_censoring(specs: Iterable[str]) -> list[str]:
    """Write the old recipe's settings out in each censoring link that lacks them.

    >>> with_old_censoring(["none", "grad:hide=sex+topk"])[1]
    'grad:hide=sex,width=0,label=false,depth=1,units=64,rate=0.01,steps=1,memory=0,warmup=0+topk'
    """
    recipe = ",".join(f"{key}={value}".lower() for key, value in _OLD_CENSORING.items())

    def written_out(link: re.Match[str]) -> str:
        return link[0] if recipe in link[0] else f"{link[0].rstrip(' ,')},{recipe}"

    return [_CENSORING_LINK.sub(written_out, spec) for spec in specs]


def with_old_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Do the same to the settings that a trace stores of a defense."""
    if "links" in settings:
        return {"links": [with_old_settings(link) for link in settings["links"]]}
    if settings.keys() == {"epsilon", "noise", "delta", "clip"}:
        return {**settings, "unit": "record", "records": None}
    censors = settings.keys() - {"similar", "group"} == {"hide", "weight"}
    return {**settings, **(_OLD_CENSORING if censors else {})}


def _has_unstretched_code(stored: Mapping[str, Any]) -> bool:
    specs = map(str, stored.get("defense") or ())
    coded = any("narrow" in spec or _CENSORING_LINK.search(spec) for spec in specs)
    return coded and "code_stretch" not in stored and stored.get("model") != "mlp"


def _kept_the_models_rate(stored: Mapping[str, Any]) -> bool:
    """In split learning, only noise at the server lowered it then."""
    automatic = stored.get("setting") == "split" and stored.get("learning_rate") is None
    return automatic and "central-dp" not in str(stored.get("defense"))
