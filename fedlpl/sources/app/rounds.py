"""The rounds of a user's app, read as updates of their model, in whatever form they were sent."""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedlpl.common.words import listed
from fedlpl.errors import InputError
from fedlpl.sources.app.matching import Arrays, MatchedArrays, Matcher
from fedlpl.sources.app.run import AppRun

_MAX_NAMED = 3
_ENOUGH_VALUES = 2**20  # of a tensor, to tell weights from differences
_RELATED = 0.1  # the cosine with a gradient, from which a record is taken to be made of gradients


@dataclass(frozen=True)
class Round:
    """Row i of `updates` is the weights that were sent, minus those that `clients[i]` reached.

    Row i of `beside` is how it moved the `statistics`, and then any other arrays that are read.
    """

    number: int
    weights: Tensor
    statistics: Tensor
    clients: tuple[int, ...]
    updates: Tensor
    beside: Tensor


@dataclass(frozen=True)
class Channel:
    """One record of a reply that has the model's shape. `factor` makes an update of it."""

    name: str
    holds_weights: bool
    factor: float = 1.0


@dataclass(frozen=True)
class _Exchange:
    """The arrays that were sent in a round, and the replies to just those."""

    number: int
    sent: Arrays
    replies: dict[int, MatchedArrays]


class Rounds:
    """Works out from the first and last rounds what the clients send, and then reads them all.

    `shared` and `statistics` name the parameters and buffers that the clients change and return.
    """

    def __init__(
        self, run: AppRun, model: nn.Module, local: Sequence[str] = (), sends: str | None = None
    ) -> None:
        self._run, self._matcher = run, Matcher(model, local)
        self._model_record: str | None = None
        ends = [next(self._exchanges(x)) for x in dict.fromkeys([run.numbers[0], run.numbers[-1]])]
        self.first_sent, self._first = ends[0].sent, ends[0]
        example = next(iter(ends[0].replies.values()))
        self.guessed, self.reads_others = example.guessed, False
        channels = [Channel(name, _holds_weights(name, ends)) for name in example.copies]
        if sends:
            channels[0] = Channel(channels[0].name, sends == "weights")
        moving = {channel: _moving(channel, ends) for channel in channels}
        parameters = [name for name, _ in model.named_parameters()]
        self.channels = [x for x in channels if not moving[x].isdisjoint(parameters)]
        if not self.channels:
            raise InputError(
                "the clients return the model's parameters just as they got them, so nothing was "
                "trained; check the app's training, and that --model is its model"
            )
        self.channels.sort(key=lambda channel: not channel.holds_weights)
        main = moving[self.channels[0]]
        self.shared = [name for name in parameters if name in main]
        buffers = model.named_buffers()
        self.statistics = [name for name, x in buffers if name in main and x.is_floating_point()]
        self.returned = set(example.copies[self.channels[0].name]) & set(self.first_sent)
        self.channels = [
            x for x in self.channels if example.copies[x.name].keys() >= {*self.shared}
        ]
        self._idle = {channel.name for channel in channels if not moving[channel]}

    @cached_property
    def first(self) -> Round:
        if (found := next(iter(self), None)) is None:
            raise InputError("no update in the trace is finite; lower the app's learning rate")
        return found

    @property
    def others(self) -> Arrays:
        """What the first reply holds besides the updates and statistics."""
        return self._others(next(iter(self._first.replies.values())))

    def __iter__(self) -> Iterator[Round]:
        """Clients that were sent other weights than the rest make a `Round` of their own."""
        return self._among(self._run.numbers)

    def spread(self, most: int) -> list[Round]:
        """Return the first and some later rounds, evenly apart, for their weights alone."""
        numbers = self._run.numbers[:: math.ceil(len(self._run.numbers) / most)]
        later = (next(self._among([number]), None) for number in numbers[1:])
        return [self.first, *(replace(x, updates=x.updates[:0].clone()) for x in later if x)]

    def _among(self, numbers: Sequence[int]) -> Iterator[Round]:
        for number in numbers:
            yield from filter(None, map(self._round, self._exchanges(number)))

    def weigh(self, gradient: Tensor) -> None:
        """Give each record its sign, and more weight the more it is like this `gradient`.

        A control variate is a second reading of the same gradients, which a defense may miss.
        """
        if len(self.channels) == 1 and self.channels[0].holds_weights:
            return
        rows = [self._rows(self._first, x).double().nan_to_num_(0, 0, 0) for x in self.channels]
        alike = [float(torch.cosine_similarity(x, gradient[None]).mean()) for x in rows]
        signs = [
            1.0 if channel.holds_weights or cosine + self._as_stepped(own) >= 0 else -1.0
            for channel, own, cosine in zip(self.channels, rows, alike, strict=True)
        ]
        kept = [at for at, cosine in enumerate(alike) if not at or abs(cosine) >= _RELATED]
        weights = np.array([alike[at] ** 4 + 1e-12 for at in kept])
        lengths = np.array([float(rows[at].norm()) + 1e-30 for at in kept])
        # In the units of the first record, whose noise does not bias this projection.
        best = rows[kept[weights.argmax()]]
        length = abs(float((rows[0] * best).sum() / (best.norm() + 1e-30))) or lengths[0]
        factors = weights / weights.sum() * length / lengths
        self.channels = [
            replace(self.channels[at], factor=signs[at] * factor)
            for at, factor in zip(kept, factors.tolist(), strict=True)
        ]
        self._forget()

    def read_others(self) -> None:
        self.reads_others = True
        self._forget()

    def _forget(self) -> None:
        vars(self).pop("first", None)

    def _as_stepped(self, rows: Tensor) -> float:
        """Return the cosine with the server's first step, which says which way they point."""
        if len(self._run.numbers) < 2:
            return 0.0
        after = next(self._exchanges(self._run.numbers[1])).sent
        step = _flat(self.first_sent, self.shared) - _flat(after, self.shared)
        return float(torch.cosine_similarity(rows.mean(dim=0), step.nan_to_num(0, 0, 0), dim=0))

    def _exchanges(self, number: int) -> Iterator[_Exchange]:
        groups: dict[tuple[int, ...], _Exchange] = {}
        for file in (file for file in self._run.files if file.about.round == number):
            content, replies = file.read()
            copies = _fitting(self._matcher.match(content), f"what was sent in {file.path}").copies
            if self._model_record not in copies:
                self._model_record = _the_model_among(copies)
            sent = copies[str(self._model_record)]
            sums = tuple(zlib.crc32(np.ascontiguousarray(x).data) for x in sent.values())
            group = groups.setdefault(sums, _Exchange(number, sent, {}))
            for node, reply in replies.items():
                if any(reply.values()):
                    matched = _fitting(self._matcher.match(reply), f"a reply in {file.path}")
                    group.replies[self._run.clients[node]] = matched
        for group in groups.values():
            yield replace(group, replies=dict(sorted(group.replies.items())))

    def _round(self, exchange: _Exchange) -> Round | None:
        main = self.channels[0]
        try:
            updates = self._rows(exchange, main).mul_(main.factor)
            for channel in self.channels[1:]:
                updates.add_(self._rows(exchange, channel), alpha=channel.factor)
            moved = -np.sign(main.factor) * self._rows(exchange, main, self.statistics)
            weights, statistics = (_flat(exchange.sent, x) for x in (self.shared, self.statistics))
            if self.reads_others:
                each = map(self._others, exchange.replies.values())
                moved = torch.cat([moved, torch.stack([_flat(x, [*self.others]) for x in each])], 1)
        except KeyError as error:
            raise InputError(
                f"a message of round {exchange.number} lacks {error}, which the first one has; "
                "fedlpl attacks apps whose clients all send the same layers in every round"
            ) from None
        finite = updates.norm(dim=1).isfinite()
        if not finite.all():
            self._run.note("updates that are not finite are left out")
        if not (trained := _any(updates) | _any(moved)).all():
            self._run.note("replies that return the model untrained are left out")
        kept = finite & trained
        if not (clients := tuple(itertools.compress(exchange.replies, kept))):
            return None
        sent = updates if kept.all() else updates[kept]
        beside = moved[kept].float().nan_to_num(0, 0, 0)
        return Round(exchange.number, weights.float(), statistics.float(), clients, sent, beside)

    def _rows(
        self, exchange: _Exchange, channel: Channel, names: Sequence[str] | None = None
    ) -> Tensor:
        names = self.shared if names is None else names
        replies = [x.copies[channel.name] for x in exchange.replies.values()]
        cuts = np.cumsum([0, *(replies[0][name].size for name in names)])
        rows = np.empty((len(replies), cuts[-1]), dtype=np.float32)
        for row, reply in zip(rows, replies, strict=True):
            for name, part in zip(names, np.split(row, cuts[1:]), strict=False):
                _write(part, reply[name], exchange.sent[name] if channel.holds_weights else None)
        return torch.from_numpy(rows)

    def _others(self, reply: MatchedArrays) -> Arrays:
        used = {channel.name for channel in self.channels} | self._idle
        return reply.others | {
            f"{record}/{name}": array
            for record, copy in reply.copies.items()
            for name, array in copy.items()
            if (record not in used or name not in self.first_sent) and array.dtype.kind == "f"
        }


def _the_model_among(copies: dict[str, Arrays]) -> str:
    """A control variate that goes out with it starts at zero or comes second, and may grow."""
    if len(copies) == 1:
        return next(iter(copies))
    most = max(map(len, copies.values()))
    lengths = {
        name: float(_flat(x, list(x)).norm()) for name, x in copies.items() if len(x) == most
    }
    return next(name for name, own in lengths.items() if not own < max(lengths.values()) / 2)


def _fitting(matched: MatchedArrays, what: str) -> MatchedArrays:
    if matched.copies:
        return matched
    raise InputError(
        f"--model does not match {what}: {listed(matched.faults, _MAX_NAMED, '; ')}. Give the "
        "PyTorch model that the app trains, at the same size for every client"
    )


def _flat(arrays: Arrays, names: Sequence[str]) -> Tensor:
    """In double precision, since a step is a small difference of large numbers."""
    parts = [np.zeros(0), *(arrays[name].reshape(-1) for name in names)]
    return torch.from_numpy(np.concatenate(parts, dtype=np.float64))


@np.errstate(all="ignore")  # what is not finite is left out later
def _write(part: NDArray[Any], reply: NDArray[Any], sent: NDArray[Any] | None) -> None:
    """Write a reply, or what it took off the weights, which is rounded only once it is small."""
    if sent is None:
        part[:] = reply.reshape(-1)
    else:
        kind = np.result_type(sent, reply, np.float32)
        np.subtract(sent.reshape(-1), reply.reshape(-1), out=part, dtype=kind)


def _any(rows: Tensor) -> Tensor:
    return torch.from_numpy(rows.numpy().any(axis=1))  # torch's would copy them


def _pairs(record: str, ends: Sequence[_Exchange]) -> Iterator[tuple[str, Arrays, Arrays]]:
    for exchange in ends:
        for reply in exchange.replies.values():
            copy = reply.copies.get(record, {})
            yield from ((name, exchange.sent, copy) for name in copy if name in exchange.sent)


def _holds_weights(record: str, ends: Sequence[_Exchange]) -> bool:
    """Weights are those sent plus a change, whatever noise is on it; a difference lacks them."""
    shares = []
    for name, sent, reply in _pairs(record, ends):
        base, own = (x[name].reshape(-1)[:_ENOUGH_VALUES].astype(float) for x in (sent, reply))
        if sent[name].dtype.kind == "f" and base.any() and np.isfinite(own).all():
            votes = 1 + 9 * (sent[name].ndim > 1)  # a bias may move further than it is long
            shares += [float(own @ base / (base @ base))] * votes
    return not shares or float(np.median(shares)) > 0.5


def _moving(channel: Channel, ends: Sequence[_Exchange]) -> set[str]:
    moving = set()
    for name, sent, reply in _pairs(channel.name, ends):
        own = reply[name]
        still = sent[name].astype(own.dtype, copy=False) if channel.holds_weights else 0
        if name not in moving and (own != still).any():
            moving.add(name)
    return moving
