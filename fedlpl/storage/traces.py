"""The trace of a simulation: one folder of views for each defense, and one of truth.

`N` counts the defenses from 1. Each file repeats the trace's `id`, and those in numbered folders
their own `place`. `server/` holds each client's message even under `secagg`, and a replay gives the
attacker only what its observer could see.

- `server/N/run.json` has `defense`, its `settings`, `learning_rate`, and `parameters`: the names
  and shapes that the flat weights hold, in order. Under `distributed-dp` it has its own
  `empty_rounds`.
- `server/N/round-*.safetensors` has `weights`, `messages` and `next_weights`. Row i of `messages`
  is from `about.clients[i]`: a gradient, or old weights minus new. Where they apply, it has
  BatchNorm's `statistics`, each client's `moved_statistics`, the clients' `shares` of the average,
  and that `average` before the server's own step.
- `server/N/records-*.safetensors`, in the record game, has `messages` with a row for each record,
  `labels`, `weights`, and any `statistics` and `eraser`.
- `truth/study.json` has the `study` with its defaults filled in, and SHA-256 digests of the table
  and of the model's inputs.
- `truth/prepared.json` has under `parts` all else that a replay needs, the records included, and
  names arrays in `truth/prepared.safetensors`. These two are for fedlpl's own use, and a trace of
  format 1 lacks them.
- `truth/rows.safetensors` has row numbers: `attacker`, `held_out`, `training`, `clients/K`, and in
  the record game `released/K`, sent `released_at_once` at a time. `folds/K` are positions in
  `attacker`. `empty_rounds` are those that all clients dropped out of, which have no files.
- `truth/N/round-*.safetensors` has the `rows` that the clients drew, in batches of `sizes` [client,
  step], with -1 past a client's last. `secrets` [client, property] is 1, 0, or -1 if not in play.
- `truth/N/end.safetensors` marks a finished run. It has the final `weights` and `statistics`, each
  client's `states/K/*`, and `about.curve`.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.results.simulation import CurvePoint
from fedlpl.sharing.view import RecordView, RoundView, View
from fedlpl.storage import container
from fedlpl.storage.container import SERVER, SUFFIX, TRUTH, Arrays, Stored
from fedlpl.storage.tensors import as_arrays, as_tensors
from fedlpl.storage.values import packed, unpacked

STUDY = Path(TRUTH, "study.json")
_ROWS = Path(TRUTH, f"rows{SUFFIX}")
PARTS, _RECORDS = Path(TRUTH, "prepared.json"), Path(TRUTH, f"prepared{SUFFIX}")
_NOT_IN_PLAY = _NO_STEP = -1
_LISTS = ("clients", "folds", "released")

_Draw = tuple[list[Ints], dict[int, bool]]  # each step's rows, and the secrets in play


class Setup(Stored):
    """The study that a trace is of, and digests of its data.

    It lies with the truth, since the seed gives away every draw and all the noise.
    """

    format: int = 2
    id: str
    version: str
    study: dict[str, Any]
    table_sha256: str
    inputs_sha256: str


class Owned(Stored):
    """What every file of a simulation's trace says of itself.

    `place` is where the file belongs in the trace with this `id`.
    """

    id: str
    place: str


class PackedParts(Owned):
    """What the study was made of. It names arrays, which lie in a file of their own."""

    format: int = 2
    parts: dict[str, Any]


class RunSettings(Owned):
    """What the server knows of a run. `parameters` says how its flat weights are laid out."""

    defense: str
    settings: dict[str, Any]
    learning_rate: float
    parameters: dict[str, list[int]]
    empty_rounds: list[int] | None = None  # where the defense decides who takes part


class Numbered(Owned):
    """What the file of one round, or of one part of a release, says of itself."""

    number: int
    clients: tuple[int, ...] = ()
    time: float = 0.0


class End(Owned):
    """What a finished run's last file says of its training."""

    curve: list[CurvePoint]
    updates_per_second: float


@dataclass(frozen=True)
class StoredRows:
    """Who held which rows, and the rounds in which nobody sent anything."""

    attacker: Ints
    held_out: Ints
    training: Ints
    released_at_once: int
    empty_rounds: Ints
    clients: Sequence[Ints]
    folds: Sequence[Ints]
    released: Sequence[Ints]


O = TypeVar("O", bound=Owned)  # noqa: E741


@dataclass(frozen=True)
class TraceFiles:
    """The files of the trace in `folder`, each of which must say that it belongs where it is."""

    folder: Path
    id: str

    def write(self, place: Path, kind: type[Owned], arrays: Arrays, **about: Any) -> None:
        """Store a file at this place: arrays or JSON, as its suffix says."""
        described = kind(id=self.id, place=place.as_posix(), **about)
        if place.suffix == SUFFIX:
            container.write_arrays(self.folder / place, described, arrays)
        else:
            container.write_json(self.folder / place, described)

    def about(self, place: Path, kind: type[O]) -> O:
        """Read only what a file says of itself."""
        read = container.read_about if place.suffix == SUFFIX else container.read_json
        return self._own(place, read(self.folder / place, kind))

    def read(self, place: Path, kind: type[O]) -> tuple[O, Arrays]:
        """Read what a file says of itself, and its arrays."""
        about, arrays = container.read_arrays(self.folder / place, kind)
        return self._own(place, about), arrays

    def write_parts(self, parts: Mapping[str, object]) -> None:
        """Store what the study is made of, its records included, with the truth."""
        tree, arrays = packed(parts)
        self.write(_RECORDS, Owned, arrays)
        self.write(PARTS, PackedParts, {}, parts=tree)

    def read_parts(self) -> Any:
        """Undo `write_parts`, but leave each dataclass a dict."""
        tree, (_, arrays) = self.about(PARTS, PackedParts).parts, self.read(_RECORDS, Owned)
        return unpacked(tree, dict(arrays))

    def write_rows(self, rows: StoredRows) -> None:
        """Store who held which rows, with the truth."""
        arrays = {name: value for name, value in vars(rows).items() if name not in _LISTS}
        arrays |= {f"{x}/{n}": own for x in _LISTS for n, own in enumerate(getattr(rows, x))}
        self.write(_ROWS, Owned, arrays)

    def read_rows(self) -> StoredRows:
        """Undo `write_rows`."""
        arrays: dict[str, Any] = {"empty_rounds": np.zeros(0, int), **self.read(_ROWS, Owned)[1]}
        for name in _LISTS:
            count = sum(key.startswith(f"{name}/") for key in arrays)
            arrays[name] = [arrays.pop(f"{name}/{position}") for position in range(count)]
        arrays["released_at_once"] = int(arrays["released_at_once"])
        return StoredRows(**arrays)

    def _own(self, place: Path, about: O) -> O:
        if (about.id, about.place) != (self.id, place.as_posix()):
            raise container.damaged(self.folder / place, "it belongs to another trace or round")
        return about


@dataclass(frozen=True)
class StoredRun:
    """One defense's part of a trace. Runs are numbered from 1, in the study's order."""

    files: TraceFiles
    position: int

    @property
    def settings(self) -> Path:
        """The place of its `RunSettings`."""
        return self._place(SERVER, "run.json")

    @property
    def end(self) -> Path:
        """The place of its last file, which so marks a run that finished."""
        return self._place(TRUTH, f"end{SUFFIX}")

    def has(self, place: Path) -> bool:
        """Say whether a file is at this place."""
        return (self.files.folder / place).exists()

    def round(self, number: int, side: str = SERVER) -> Path:
        """Return the place of a round's file, on the server's side or the truth's."""
        return self._place(side, f"round-{number:07d}{SUFFIX}")

    def records(self, number: int) -> Path:
        """Return the place of a view of single records."""
        return self._place(SERVER, f"records-{number:07d}{SUFFIX}")

    def last_round(self) -> int:
        """Return the highest round that has a file, or 0."""
        paths = (self.files.folder / self.settings.parent).glob(f"round-{'[0-9]' * 7}{SUFFIX}")
        return max((int(path.stem.removeprefix("round-")) for path in paths), default=0)

    def write_view(self, view: View) -> None:
        """Store what the server saw."""
        values = {field.name: getattr(view, field.name) for field in fields(view)}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        is_round = isinstance(view, RoundView)
        self.files.write(
            self.round(view.number) if is_round else self.records(view.number),
            Numbered,
            as_arrays(tensors),
            number=view.number,
            clients=view.clients if is_round else (),
            time=time.time(),
        )

    def read_round(self, number: int, device: torch.device) -> RoundView:
        """Return what the server saw of a round."""
        about, arrays = self.files.read(self.round(number), Numbered)
        return RoundView(number=number, clients=about.clients, **as_tensors(arrays, device))

    def read_records(self, number: int, device: torch.device) -> RecordView:
        """Return a stored view of single records."""
        tensors: dict[str, Any] = as_tensors(
            self.files.read(self.records(number), Numbered)[1], device
        )
        return RecordView(number=number, statistics=tensors.pop("statistics", None), **tensors)

    def write_draws(self, number: int, draws: Mapping[int, _Draw], properties: int) -> None:
        """Store a round's truth: each client's batches and secrets."""
        batches = [batch for own, _ in draws.values() for batch in own]
        most = max(len(own) for own, _ in draws.values())
        sizes = [[*map(len, own), *[_NO_STEP] * (most - len(own))] for own, _ in draws.values()]
        secrets = [
            [own.get(index, _NOT_IN_PLAY) for index in range(properties)]
            for _, own in draws.values()
        ]
        arrays = {
            "rows": np.concatenate([np.zeros(0, np.int64), *batches]),
            "sizes": np.array(sizes, np.int64),
            "secrets": np.array(secrets, np.int8),
        }
        place = self.round(number, TRUTH)
        self.files.write(place, Numbered, arrays, number=number, clients=tuple(draws))

    def read_draws(self, number: int) -> Iterator[tuple[int, _Draw]]:
        """Yield each client of a round, with what `write_draws` stored of it."""
        about, arrays = self.files.read(self.round(number, TRUTH), Numbered)
        sizes = arrays["sizes"]
        batches = iter(np.split(arrays["rows"], np.cumsum(sizes[sizes != _NO_STEP])[:-1]))
        for row, client in enumerate(about.clients):
            secrets = enumerate(arrays["secrets"][row].tolist())
            in_play = {index: bool(value) for index, value in secrets if value != _NOT_IN_PLAY}
            yield client, ([next(batches) for size in sizes[row] if size != _NO_STEP], in_play)

    def _place(self, side: str, name: str) -> Path:
        return Path(side, str(self.position), name)
