"""Opens a file, or a folder: of sites' files, of splits, or of a folder for each class."""

import os
import re
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedlpl.common.words import listed
from fedlpl.data.dataset import folded
from fedlpl.data.readers import identifiers, images
from fedlpl.data.readers.base import SPLITS, Grid, Options, check_bytes, check_size
from fedlpl.data.readers.formats import open_grid, refuse_folder, sites_of, stem, tables_among
from fedlpl.errors import InputError

SITE_COLUMNS = ("site", "file", "site_file")
_SPLIT_COLUMNS = ("split", "file", "split_file")


@dataclass(frozen=True)
class Opened:
    """The user's data as cells, with the roles that its layout gives to them.

    Attributes:
        folder: Where the images are that the cells name.
        files: Those images, once they are found.
        site: The column that was added to say which of the joined files holds a row.
        split: That column, if the files are no sites.
        are_people: Whether each of the files is one person's.
        inputs, task, attributes: The columns of each part of a tuple that was passed in Python.
        owners: Each row's client, if a data set was passed for each.
    """

    grid: Grid
    folder: Path | None = None
    files: images.ImageFiles | None = None
    site: str | None = None
    split: str | None = None
    are_people: bool = False
    inputs: tuple[str, ...] = ()
    task: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    owners: pd.Series | None = None


def open_path(
    path: Path, options: Options, wanted: Collection[str], group: str | None = None
) -> Opened:
    """Read the cells of a file, or of a whole folder.

    `wanted` are names that a header may hold, and `group` the one that names people.
    """
    if not path.is_dir():
        return Opened(_open_file(path, options, wanted))
    names = tables_among(file.name for file in path.iterdir() if not file.is_dir())
    # JSON beside images mostly describes them, and is no table of their labels.
    if not names or (all(name.endswith(".json") for name in names) and any(images.files_in(path))):
        return read_classes(path, options)
    if len(names) == 1:
        opened = Opened(_open_file(path / names[0], options, wanted))
        has_images = any(images.files_in(path))
    else:
        opened = _read_files([path / name for name in names], options, wanted, group)
        has_images = images.are_labeled_by(opened.grid, path)
    return replace(opened, folder=path) if has_images and opened.grid.pixels is None else opened


def _open_file(path: Path, options: Options, wanted: Collection[str]) -> Grid:
    return without_folder(open_grid(path, options, wanted), path)


def without_folder(grid: Grid, path: Path) -> Grid:
    """Call a grid by its file's name, since this machine's folders do not belong in a result."""
    return replace(grid, source=grid.source.replace(str(path), path.name))


def name_of(folder: Path) -> str:
    """Return a folder's own name, even if it was given as `.`."""
    return Path(os.path.normpath(folder.absolute())).name


def read_classes(folder: Path, options: Options) -> Opened:
    """Label each image by the folder that holds it, below any such as train and test."""
    every = list(images.files_in(folder))
    paths = [path for path in every if path.parent != folder]
    levels = [path.relative_to(folder).parts[:-1] for path in paths]
    while len({parts[:1] for parts in levels}) == 1 and min(map(len, levels)) > 1:
        levels = [parts[1:] for parts in levels]  # what an archive wraps around the classes
    names = ["label", "subfolder"]
    if any(len(parts) > 1 for parts in levels) and all(p[0].lower() in SPLITS for p in levels):
        names.insert(0, "split")
        labeled = [row for row, parts in enumerate(levels) if len(parts) > 1]
        paths, levels = [paths[row] for row in labeled], [levels[row] for row in labeled]
    files = images.ImageFiles("file", folder, paths)
    cells: dict[str, Sequence[str | None]] = {"file": files.names}
    for depth, name in enumerate(names[:-1]):
        cells[name] = [parts[depth] for parts in levels]
    if any(below := ["/".join(parts[len(names) - 1 :]) or None for parts in levels]):
        cells["subfolder"] = below
    if len(set(cells["label"])) < 2:
        refuse_folder(folder)
        raise InputError(
            f"--data: the folder {folder} holds no table, and no folder of images for each class; "
            "add either, or pass --data TABLE --images FOLDER"
        )
    check_size(folder, len(paths), len(cells))
    columns = {name: pa.chunked_array([texts], pa.string()) for name, texts in cells.items()}
    grid = Grid(name_of(folder), options, columns, range(1, len(paths) + 1), "image")
    grid.declared = dict.fromkeys(columns, "name")
    if loose := len(every) - len(paths):
        grid.notices.append(f"{loose:,} images are in no class's folder, and are left out")
    return Opened(grid, files=files)


def _read_files(
    paths: Sequence[Path], options: Options, wanted: Collection[str], group: str | None
) -> Opened:
    """Join the files' rows, and add a column with each row's site, or else its file's name."""
    folder = paths[0].parent
    titles = [path.name if path.suffix[1:] in SPLITS else stem(path.name) for path in paths]
    if twice := [title for title, count in Counter(titles).items() if count > 1]:
        raise InputError(f"--data: {folder} holds {twice[0]} in two formats; keep one, or name it")
    sites = sites_of(titles)
    named = dict(zip(paths, sites or titles, strict=True))
    check_bytes(folder, sum(path.stat().st_size for path in paths))
    used, parts = [path for path in paths if named[path]], list[Grid]()
    for path in used:
        parts.append(part := _open_file(path, options, wanted))
        check_size(folder, sum(len(read.lines) for read in parts), len(part.columns))
    _spell_alike(parts)
    are_people = _are_people([str(named[path]) for path in used], parts, group)
    if are_people and not options.examples:
        for number, part in enumerate(parts, start=1):
            part.source = f"file {number}"
    grid = joined_rows(parts, name_of(folder))
    are_sites = bool(sites) and grid.clients is None
    choices = SITE_COLUMNS if are_sites else _SPLIT_COLUMNS
    name = add_names(grid, parts, [str(named[path]) for path in used], choices)
    joined = f"{len(used):,} files are joined"
    if not are_sites:
        grid.notices.append(f"{joined} as parts of one data set, and the study makes its own split")
        return Opened(grid, split=name)
    grid.notices.append(f"{joined}, and the column {name} says which site keeps each row")
    if unused := [path.name for path in paths if not named[path]]:
        grid.notices.append(
            f"{listed(unused, 3)} is no one site's, and is left out; the study holds out rows of "
            "the sites"
        )
    return Opened(grid, site=name, are_people=are_people)


def add_names(
    grid: Grid, parts: Sequence[Grid], titles: Sequence[str], choices: Sequence[str]
) -> str:
    """Add a column with the title of each row's part. Return its name, the first free choice."""
    taken = set(map(folded, grid.columns))
    if (name := next((choice for choice in choices if choice not in taken), None)) is None:
        raise InputError(f"the files in {grid.source} use all of {', '.join(choices)}; rename one")
    cells = map(pa.repeat, titles, (len(part.lines) for part in parts))
    grid.columns[name], grid.declared[name] = pa.chunked_array(cells, pa.string()), "name"
    return name


def _are_people(sites: Sequence[str], parts: Sequence[Grid], group: str | None) -> bool:
    """Whether the sites are called as people are, or each has one id of its own in a column."""
    if all(map(identifiers.is_a_persons_id, sites)):
        return True
    for name in parts[0].columns:
        if identifiers.heads_people(name) or folded(name) == folded(group or ""):
            held = {
                (site, cell)
                for site, part in zip(sites, parts, strict=True)
                if name in part.columns and not pa.types.is_nested(part.columns[name].type)
                for cell in part.columns[name].unique()[:2].to_pylist()
            }
            if len(held) == len(dict(held)) == len({cell for _, cell in held}) == len(set(sites)):
                return True
    return False


def _spell_alike(parts: Sequence[Grid]) -> None:
    """Call a column as the first file does, where another writes Patient ID for patient_id."""
    usual: dict[str, str] = {}
    for part in parts:
        keys = {
            name: re.sub(r"[\s_]|(?<=[a-z])[.-](?=[a-z])", "", folded(name))
            for name in part.columns
        }
        uses = Counter(keys.values())
        names = {name: usual.setdefault(key, name) for name, key in keys.items() if uses[key] == 1}
        part.columns = {names.get(name, name): cells for name, cells in part.columns.items()}
        part.declared = {names.get(name, name): kind for name, kind in part.declared.items()}


def joined_rows(parts: Sequence[Grid], source: str) -> Grid:
    """Join the parts' rows, matching columns by name."""
    lines = array("q", (line for part in parts for line in part.lines))
    grid = Grid(
        source, parts[0].options, {}, lines, has_header=any(part.has_header for part in parts)
    )
    starts = np.cumsum([0, *(len(part.lines) for part in parts)]).tolist()
    grid.parts = [(at, part.source, part.unit) for at, part in zip(starts, parts, strict=False)]
    grid.hints_at_commas = any(part.hints_at_commas for part in parts)
    grid.pixels = _joined_pixels(parts)
    if len({part.clients for part in parts}) == 1:
        grid.clients = parts[0].clients
    for part in parts:
        grid.notices += [f"{part.source}: {notice}" for notice in part.notices]
        if not part.lines:
            grid.notices.append(f"{part.source} has no rows")
    _join_columns(grid, parts)
    return grid


def _join_columns(grid: Grid, parts: Sequence[Grid]) -> None:
    names_by_part = [{folded(name): name for name in _named_columns(part)} for part in parts]
    names: dict[str, str] = {}
    for its_names in names_by_part:
        names |= {key: name for key, name in its_names.items() if key not in names}
    check_size(grid.source, len(grid.lines), len(names))
    for part, its_names in zip(parts, names_by_part, strict=True):
        if part.sparse:
            for key in names.keys() - its_names.keys():
                its_names[key] = names[key]
                part.columns[names[key]] = pa.chunked_array([np.zeros(len(part.lines))])
                part.declared[names[key]] = "number"
        if lacking := listed([name for key, name in names.items() if key not in its_names], 5):
            if 2 * len(its_names) <= len(names):
                raise InputError(
                    f"{part.source} lacks {lacking}, which other files there have; keep only one "
                    "file for each site in the folder, or pass --data TABLE"
                )
            grid.notices.append(
                f"{part.source} lacks {lacking}, which count as missing in its rows"
            )
    for key, name in names.items():
        sources = list(
            zip(parts, (its_names.get(key, "") for its_names in names_by_part), strict=True)
        )
        kinds = {part.declared.get(spelled) for part, spelled in sources if spelled}
        if kind := "category" if "category" in kinds else kinds.pop() if len(kinds) == 1 else None:
            grid.declared[name] = kind
        grid.columns[name] = _joined([(p.columns.get(n), len(p.lines)) for p, n in sources], name)


def _named_columns(part: Grid) -> list[str]:
    """Leave out the blank columns that a spreadsheet pads its rows with."""
    return [
        name
        for place, (name, cells) in enumerate(part.columns.items(), start=1)
        if name != f"column{place}" or cells.type != pa.string() or any(cells.unique().to_pylist())
    ]


def _joined(columns: Sequence[tuple[Any, int]], name: str) -> Any:
    """Join columns, given with their lengths, as text if their types differ. None is missing."""
    types = {cells.type for cells, _ in columns if cells is not None}
    kind = types.pop() if len(types) == 1 else pa.string()
    chunks: list[Any] = []
    for cells, rows in columns:
        try:
            chunks += [pa.nulls(rows, kind)] if cells is None else cells.cast(kind).chunks
        except pa.ArrowException:
            raise InputError(
                f"{name} holds {cells.type} in only some files; save them alike"
            ) from None
    return pa.chunked_array(chunks, kind)


def _joined_pixels(parts: Sequence[Grid]) -> Any:
    forms = {None if p.pixels is None else (p.pixels.shape[1:], p.pixels.dtype) for p in parts}
    if len(forms) > 1:
        sources = listed([part.source for part in parts], 3)
        raise InputError(f"{sources} hold arrays of different shapes or types; save them alike")
    arrays = [part.pixels for part in parts if part.pixels is not None]
    return np.concatenate(arrays) if arrays else None
