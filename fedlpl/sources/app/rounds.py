"""The rounds of a user's Flower app, read as the updates of their model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.common.words import listed
from fedlpl.errors import InputError
from fedlpl.models.network import flatten
from fedlpl.storage import exchanges
from fedlpl.storage.container import Arrays
from fedlpl.storage.exchanges import Content, Listed, Reply

_MAX_NAMED = 3


@dataclass(frozen=True)
class Round:
    """Row i of `updates` is the weights that were sent, minus those that `nodes[i]` returned."""

    number: int
    state: dict[str, Tensor]
    weights: Tensor
    nodes: tuple[int, ...]
    updates: Tensor


@dataclass(frozen=True)
class AppRun:
    """The files of one `flwr run` that hold a reply. Wrapper and mod may both have stored one."""

    id: int
    files: list[Listed]
    notices: list[str]

    @cached_property
    def replies(self) -> dict[tuple[int, int], Reply]:
        """By round and node."""
        return {(f.about.round, r.node): r for f in self.files for r in f.about.replies}

    @cached_property
    def names(self) -> dict[int, int]:
        """What the user calls each node: its partition-id if all have their own, else its id."""
        every = [reply for file in self.files for reply in file.about.replies]
        nodes = {reply.node: reply.node for reply in every}
        partitions = {reply.node: reply.partition for reply in every if reply.partition is not None}
        return partitions if len(set(partitions.values())) == len(nodes) else nodes

    @cached_property
    def numbers(self) -> list[int]:
        return sorted({number for number, _ in self.replies})

    @property
    def updates_per_second(self) -> float:
        """From the end of the first round, since nothing says when it began."""
        first = self.numbers[0]
        start = max(file.about.time for file in self.files if file.about.round == first)
        seconds = max(file.about.time for file in self.files) - start
        return sum(number > first for number, _ in self.replies) / seconds if seconds else 0.0

    def rounds(self, model: nn.Module) -> Iterator[Round]:
        """Nodes that were sent other weights than the rest make a `Round` of their own."""
        for number, files in itertools.groupby(self.files, lambda file: file.about.round):
            yield from self._read(number, list(files), model)

    def _read(self, number: int, files: list[Listed], model: nn.Module) -> Iterator[Round]:
        groups: dict[bytes, tuple[dict[str, Tensor], dict[int, Tensor]]] = {}
        for file in files:
            sent, replies = file.read()
            state = _state(sent, model, f"what was sent in {file.path}")
            weights = _flat(state, model)
            updates = groups.setdefault(weights.numpy().tobytes(), (state, {}))[1]
            for node, reply in replies.items():
                returned = _flat(_state(reply, model, f"a reply in {file.path}"), model)
                if returned.norm() < (weights - returned).norm() / 2:
                    raise InputError(
                        f"the replies in {file.path} look like gradients or differences; fedlpl "
                        "attacks apps whose clients return their weights"
                    )
                if (update := (weights - returned).float()).norm().isfinite():
                    updates[node] = update
                else:
                    self._note("updates that are not finite are left out")
        for state, updates in groups.values():
            if nodes := tuple(sorted(updates, key=self.names.__getitem__)):
                stacked = torch.stack([updates[node] for node in nodes])
                yield Round(number, state, _flat(state, model).float(), nodes, stacked)

    def _note(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)


def choose_run(trace: Path, wanted: int | None) -> AppRun:
    runs = {
        run: files
        for run, files in exchanges.runs_in(trace).items()
        if any(file.about.replies for file in files)
    }
    if not runs:
        raise InputError(
            f"{trace} holds no client's reply; see the app's log for why, and rerun it"
        )
    listed = ", ".join(map(str, runs))
    if wanted is not None and wanted not in runs:
        raise InputError(f"--run: {trace} holds no run {wanted}; choose from {listed}")
    chosen, notices = list(runs)[-1] if wanted is None else wanted, []
    if wanted is None and len(runs) > 1:
        notices.append(f"this is the latest of the runs {listed}; --run picks another")
    if failed := sum(len(file.about.failed) for file in runs[chosen]):
        notices.append(f"{failed:,} of the messages got an error or no reply")
    return AppRun(chosen, [file for file in runs[chosen] if file.about.replies], notices)


def _flat(state: dict[str, Tensor], model: nn.Module) -> Tensor:
    """In double precision, since an update is a small difference of large numbers."""
    return flatten(state[name].double() for name, _ in model.named_parameters())


def _state(content: Content, model: nn.Module, what: str) -> dict[str, Tensor]:
    """The first ArrayRecord that fits the model, by the model's own names."""
    faults = []
    for arrays in content.values():
        state = _renamed(arrays, model)
        if not (misfits := list(_misfits(state, model))):
            return {name: torch.from_numpy(np.array(array)) for name, array in state.items()}
        faults.append(misfits)
    worst = min(faults, key=len, default=["it holds no arrays"])
    raise InputError(
        f"--model does not match {what}: {listed(worst, _MAX_NAMED, '; ')}. Give the model "
        "that the app trains; its clients must get and return all of its parameters"
    )


def _renamed(arrays: Arrays, model: nn.Module) -> Arrays:
    """Keys that are not the model's, such as 0, 1, 2 or prefixed ones, are matched in order."""
    whole = list(model.state_dict())
    if set(arrays) & set(whole):
        return arrays
    orders: Sequence[list[str]] = whole, [name for name, _ in model.named_parameters()]
    names = next((names for names in orders if len(names) == len(arrays)), list(arrays))
    return dict(zip(names, arrays.values(), strict=True))


def _misfits(arrays: Arrays, model: nn.Module) -> Iterator[str]:
    own = model.state_dict()
    for name, array in arrays.items():
        if name not in own:
            yield f"the model has no {name}"
        elif array.shape != own[name].shape and not array.size == own[name].numel() == 1:
            yield f"{name} is {list(array.shape)} there and {list(own[name].shape)} in the model"
    yield from (f"it lacks {name}" for name, _ in model.named_parameters() if name not in arrays)
