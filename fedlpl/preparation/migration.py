"""The converter: all that knows of traces of format 1, and of earlier releases' checkpoints.

Those hold settings and no records. So their data is read again, and given the meaning that it had.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedlpl.common.arrays import Ints
from fedlpl.config.attack import AttackSettings
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data import catalog, own_data
from fedlpl.data.bins import parse_bins
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Encoding, Number
from fedlpl.data.partition import Partition, parse_partition, sites_in
from fedlpl.data.readers import folders, images, objects, typed
from fedlpl.data.readers.base import Grid, Options, content_of, damaged, parse_options
from fedlpl.data.readers.columns import check_rows
from fedlpl.data.readers.folders import Opened
from fedlpl.data.readers.formats import of_first_kind, read_grid, stem
from fedlpl.defenses.registry import joined
from fedlpl.errors import InputError
from fedlpl.federation.data import FederatedData
from fedlpl.models.catalog import AVERAGED, learning_rate_of
from fedlpl.preparation.fingerprints import inputs_sha256, table_sha256
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.replay_settings import study_of
from fedlpl.preparation.task import labels_of, records_of, scaled, with_target_bins
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.storage import container
from fedlpl.storage.traces import STUDY, Setup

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
_FITTED = "the scales, bins and frequencies of the clients' rows, which this run was begun with"
_CHANGED_DEFAULTS = {
    *("average", "code_restraint", "code_stretch", "game"),
    *("learning_rate", "optimizer", "probes", "read"),
}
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


class OldSetup(Setup):
    """What a trace of format 1 has in place of its records: where they were."""

    data_path: str | None
    images_path: Path | None = None


@dataclass(frozen=True)
class Began:
    """How a stopped run began, in today's terms.

    Attributes:
        retyped: Settings that the user typed as they did then, with what those words then meant.
        old_defaults: The settings whose default may have been another.
    """

    settings: dict[str, Any]
    retyped: dict[str, Any]
    old_defaults: set[str]
    notices: list[str]


def converted_trace(
    folder: Path, given: AttackSettings, prepare: Callable[[Study], PreparedStudy]
) -> tuple[PreparedStudy, list[str]]:
    """Return the study of a trace of format 1, prepared anew from its data, and its notices."""
    setup = container.read_json(folder / STUDY, OldSetup)
    study = _study_now(folder / STUDY, setup, given)
    first = prepare(study)
    others = (Problems().attempt(prepare, x) for x in other_readings(study, first.data.dataset))
    tried = filter(None, itertools.chain([first], others))
    prepared = next((x for x in tried if table_sha256(x.data) == setup.table_sha256), None)
    if prepared is None:
        changed = "has changed since"
    elif inputs_sha256(prepared.data) != setup.inputs_sha256:
        changed = f"gives the model other inputs than when fedlpl {setup.version} saw it, as"
    else:
        read_as_then = _is_early(setup.study) and prepared.data.dataset.readings
        return prepared, [OLD_READING] if read_as_then else []
    raise InputError(
        f"the data ({study.data}) {changed} {folder} was recorded, so the scores would be wrong; "
        "name the original with --data or --data-dir"
    )


def _study_now(file: Path, setup: OldSetup, given: AttackSettings) -> Study:
    """Return the trace's study, with the places where its data is now."""
    settings = as_it_began(setup.study)
    if _is_early(setup.study):
        named = with_old_censoring(joined(given.defense))
        given = given.model_copy(update={"defense": tuple(named)})
    data = given.data or setup.data_path or settings["data"]
    if str(data).startswith("<") and not given.data:
        remedy = "; or save it as Parquet, and add --data FILE" if data == "<DataFrame>" else ""
        raise InputError(
            f"the study was given a {data.strip('<>')}; pass it again as `data` to "
            f"fedlpl.attack{remedy}"
        )
    if settings["partition"].startswith("<"):
        settings["partition"] = "dirichlet:1"  # the trace has each client's rows: they just differ
    study = study_of(file, settings | {"data": data}, given)
    kept_dir = Path(settings["data_dir"]) if settings.get("data_dir") else None
    places = {
        "images": given.images or setup.images_path,
        "data_dir": given.data_dir or (kept_dir if kept_dir and kept_dir.is_dir() else None),
    }
    return study.model_copy(update=places)


def converted_checkpoint(stored: Mapping[str, Any], typed: Mapping[str, Any]) -> Began:
    """Return how the run with these `stored` settings began, for a user who `typed` those."""
    settings = as_it_began(stored)
    meanings = [("read", reading) for reading in _old_readings(typed.get("read", ()))]
    if typed.get("defense"):
        meanings.append(("defense", with_old_censoring(joined(typed["defense"]))))
    retyped = {name: value for name, value in meanings if settings[name] == value}
    old_defaults = set(_CHANGED_DEFAULTS)
    if EARLIER_RULES in settings.get("read", ()) and settings["partition"].startswith("by:"):
        old_defaults.add("clients")  # today there is one for each site
    read_as_then = _is_early(stored) and settings["data"] not in catalog.DATASETS
    return Began(settings, retyped, old_defaults, [OLD_READING] if read_as_then else [])


def as_encoded_then(data: FederatedData, study: Study) -> FederatedData:
    """Return the data as an earlier release labeled, encoded and shared it, if one began the study.

    It took cuts and scales from the clients' rows, and looked for no people. Proofs must say so.
    """
    if not study.is_earlier:
        return data
    task, split = list(data.task), data.split
    bins = parse_bins(study.bins, data.dataset, (*task, *(study.sensitive or ())))
    dataset = with_target_bins(replace(data.dataset, bins=bins), study, task)
    labels = labels_of(dataset, task, study.examples)
    inputs, encoding = data.records.inputs, data.encoding
    if isinstance(encoding, Encoding):
        encoding = old_encoding(dataset.table[list(data.inputs)], split.training)
        inputs = torch.from_numpy(encoding.encode(dataset.table))
    records = records_of(inputs, labels, dataset, study, split.attacker)
    if study.objective == "regression":
        targets, loss = scaled(dataset.table[task[0]], labels, split.attacker, math.inf)
        records = replace(records, targets=targets, loss=loss)
    partition, sites = _old_partition(study, dataset), data.sites
    if partition.sites is None:
        sites = sites_in(dataset, study.model_copy(update={"partition": "iid"}))
    rng = numpy_rng(study.seed, "partition")
    return replace(
        data,
        dataset=dataset,
        records=records,
        labels=labels,
        encoding=encoding,
        partitions=partition.assign(split.training, labels.codes, data.units, study.clients, rng),
        shared_by=partition.column,
        strata=partition.strata,
        sites=sites,
        fitted_to=split.training,
        exposed=(_FITTED,),
        people_sought=not dataset.readings,
    )


def old_encoding(table: pd.DataFrame, training: Ints) -> Encoding:
    """Return the encoding that knows only the clients' rows, and holds no number within a limit."""
    columns = Encoding.fit(table, training, listed=training).columns
    return Encoding(
        tuple(replace(x, limit=math.inf) if isinstance(x, Number) else x for x in columns)
    )


def _old_partition(study: Study, dataset: Dataset) -> Partition:
    """Return what `--partition` then asked for: numbers were amounts, and never named sites."""
    kind, _, name = study.partition.partition(":")
    if kind == "by":
        return Partition(column=dataset.column(name, "--partition"))
    return parse_partition(study, dataset)


def _is_early(stored: Mapping[str, Any]) -> bool:
    """Say whether it is from before the whole-run game, and so from the first release."""
    return "probes" not in stored


def as_it_began(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return its settings, with those that it predates as they then were in effect."""
    stored = with_old_training(stored)
    if "examples" in stored:  # a setting that no earlier release had
        return dict(stored)
    reading = _old_readings(stored.get("read", ()))[_is_early(stored)]
    began = {**stored, "read": reading, "examples": False}
    if not _is_early(stored):
        return began | ({"code_stretch": 1.0} if _has_unstretched_code(stored) else {})
    began["probes"] = 0
    defenses = stored.get("defense")
    if isinstance(defenses, list) and any(_CENSORING_LINK.search(str(x)) for x in defenses):
        began |= {"defense": with_old_censoring(map(str, defenses)), "optimizer": "sgd"}
    if _kept_the_models_rate(stored):
        began["learning_rate"] = learning_rate_of(str(stored["model"]))
    return began


def with_old_training(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return its settings, without the parts of the default training that it predates."""
    censors = any(_CENSORING_LINK.search(str(spec)) for spec in stored.get("defense") or ())
    model = stored.get("model")
    added = {"code_restraint": censors and model != "mlp", "average": str(model) in AVERAGED}
    return {**{name: 0.0 for name, acts in added.items() if acts}, **stored}


def _old_readings(read: Sequence[str]) -> list[list[str]]:
    """Return these settings of `--read` as the last release meant them, and as the first did."""
    return [[EARLIER_RULES, *read], [EARLIER_RULES, *FORMAT_1_READING, *read]]


def dataset_as_read_then(study: Study) -> Dataset:
    """Load a study's data under the earlier rules.

    Every row stays, and nobody looks for people, sites or classes.
    """
    if study.data in catalog.DATASETS:
        # An old trace is opened with its format's reading, whatever its data.
        read = tuple(item for item in study.read if item not in (*FORMAT_1_READING, EARLIER_RULES))
        return catalog.built_in(study.model_copy(update={"read": read}))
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


def same_settings(now: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Say whether a defense has the `stored` settings, of which an old trace may lack some."""
    return now in (stored, _with_old_settings(stored))


def _with_old_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    if "links" in settings:
        return {"links": [_with_old_settings(link) for link in settings["links"]]}
    if settings.keys() == {"epsilon", "noise", "delta", "clip"}:
        return {**settings, "unit": "record", "records": None, "gain": None, "larger_sites": []}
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
