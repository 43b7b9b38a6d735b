"""Reads a folder as one table: a file for each site, or a folder for each class of images."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedlpl.common.words import listed
from fedlpl.data.dataset import folded
from fedlpl.data.readers import images
from fedlpl.data.readers.content import check_bytes
from fedlpl.data.readers.file_names import SPLITS, stem, tables_among
from fedlpl.data.readers.formats import open_grid
from fedlpl.data.readers.grid import Grid, check_size
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

_SITE_COLUMNS = ("site", "file", "site_file")


def tables_in(folder: Path) -> list[Path]:
    names = (path.name for path in folder.iterdir() if not path.is_dir())
    return [folder / name for name in tables_among(names)]


def read_classes(folder: Path) -> tuple[Grid, images.ImageFiles]:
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
        raise InputError(
            f"--data: the folder {folder} holds no table, and no folder of images for each class; "
            "add either, or pass --data TABLE --images FOLDER"
        )
    check_size(folder, len(paths), len(cells))
    columns = {name: pa.chunked_array([each], pa.string()) for name, each in cells.items()}
    grid = Grid(str(folder), columns, range(1, len(paths) + 1), "image")
    grid.declared = dict.fromkeys(columns, "name")
    if loose := len(every) - len(paths):
        grid.notices.append(f"{loose:,} images are in no class's folder, and are left out")
    return grid, files


def read_sites(
    paths: Sequence[Path], options: Options, wanted: Collection[str], partition: str = "iid"
) -> Grid:
    """Join the files' rows, matching columns by name, and add a column with each file's name."""
    folder, sites = paths[0].parent, [stem(path.name) for path in paths]
    if twice := [site for site, count in Counter(sites).items() if count > 1]:
        raise InputError(f"--data: {folder} holds {twice[0]} in two formats; keep one, or name it")
    check_bytes(folder, sum(path.stat().st_size for path in paths))
    parts: list[Grid] = []
    for path in paths:
        parts.append(part := open_grid(path, options, wanted))
        check_size(folder, sum(len(each.lines) for each in parts), len(part.columns))
    grid = joined_rows(parts, str(folder), [path.name for path in paths])
    counts = [len(part.lines) for part in parts]
    taken = {folded(name) for name in grid.columns}
    if (name := next((each for each in _SITE_COLUMNS if each not in taken), None)) is None:
        raise InputError(f"the files in {folder} use all of {', '.join(_SITE_COLUMNS)}; rename one")
    grid.columns[name] = pa.chunked_array(map(pa.repeat, sites, counts), pa.string())
    grid.declared[name] = "name"
    grid.notices.append(
        f"{len(paths):,} files are joined, and the column {name} names each row's"
        + f"; to make them the clients, pass --partition by:{name}" * (partition != f"by:{name}")
    )
    return grid


def joined_rows(parts: Sequence[Grid], source: str, names: Sequence[str] = ()) -> Grid:
    """Join the parts' rows, matching columns by name. Notices call them by their `names`."""
    lines = array("q", (line for part in parts for line in part.lines))
    grid = Grid(source, {}, lines, has_header=any(part.has_header for part in parts))
    starts = np.cumsum([0, *(len(part.lines) for part in parts)]).tolist()
    grid.parts = [(at, part.source, part.unit) for at, part in zip(starts, parts, strict=False)]
    grid.hints_at_commas = any(part.hints_at_commas for part in parts)
    grid.pixels = _joined_pixels(parts)
    for name, part in zip(names or [x.source for x in parts], parts, strict=True):
        grid.notices += [f"{name}: {notice}" for notice in part.notices]
        grid.notices += [f"{name} has no rows"] * (not part.lines)
    _join_columns(grid, parts)
    return grid


def _join_columns(grid: Grid, parts: Sequence[Grid]) -> None:
    own = [{folded(name): name for name in _named_columns(part)} for part in parts]
    names: dict[str, str] = {}
    for each in own:
        names |= {key: name for key, name in each.items() if key not in names}
    check_size(grid.source, len(grid.lines), len(names))
    for part, each in zip(parts, own, strict=True):
        if lacking := listed([name for key, name in names.items() if key not in each], 5):
            if 2 * len(each) <= len(names):
                raise InputError(
                    f"{part.source} lacks {lacking}, which other files there have; keep only one "
                    "file for each site in the folder, or pass --data TABLE"
                )
            grid.notices.append(
                f"{part.source} lacks {lacking}, which count as missing in its rows"
            )
    for key, name in names.items():
        found = list(zip(parts, (each.get(key, "") for each in own), strict=True))
        kinds = {part.declared.get(spelled) for part, spelled in found if spelled}
        if kind := "category" if "category" in kinds else kinds.pop() if len(kinds) == 1 else None:
            grid.declared[name] = kind
        grid.columns[name] = _joined([(p.columns.get(n), len(p.lines)) for p, n in found], name)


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
        raise InputError(f"{sources} hold images of different shapes or types; pass one of them")
    arrays = [part.pixels for part in parts if part.pixels is not None]
    return np.concatenate(arrays) if arrays else None
