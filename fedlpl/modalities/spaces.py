"""What a valid record is, in the model's own features: a row, an image, a signal or a text."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedlpl.data.channels import axis_of_quantities
from fedlpl.models.architectures import channel_axis, channels_first

TOLERANCE = 0.319  # standard deviations within which a number is right (Vero et al., 2023)
MAX_LOGIT = 14.0  # beyond it, rounding would leave a saturated sigmoid no gradient to come back by
_SAME = 0.01  # standard deviations, which is under one shade of a pixel


class Space(ABC):
    """The valid records of one modality. `low` and `high` bound each feature."""

    shape: tuple[int, ...]
    low: Tensor
    high: Tensor

    center_name: ClassVar[str]
    smooth: ClassVar[bool] = False  # neighboring features are alike, so `roughness` is a prior
    search_rate: ClassVar[float]
    # How many records an attack can afford: for a blind guess, to standardize on, and in a batch.
    blind_records: ClassVar[int]
    reference_records: ClassVar[int]
    decoder_batch: ClassVar[int]

    @abstractmethod
    def nearest(self, records: Tensor) -> Tensor:
        """Return the valid records that are nearest to these."""

    @abstractmethod
    def costs(self, some: Tensor, others: Tensor) -> Tensor:
        """Return, for each pair, what an optimal assignment lowers."""

    @abstractmethod
    def centers(self, groups: Tensor) -> Tensor:
        """Return, for each of [group, record, ...], the record that is right about most of it."""

    def same(self, some: Tensor, others: Tensor) -> Tensor:
        """Mark each pair that is one record, as nearly as a whole record must be rebuilt."""
        ours, theirs = (self.standardized(x).flatten(1).float() for x in (some, others))
        return torch.cdist(ours, theirs, p=float("inf")) < _SAME

    def standardized(self, records: Tensor) -> Tensor:
        """Return them in units in which values are about 1, which searches and decoders need."""
        return records

    def unstandardized(self, points: Tensor) -> Tensor:
        """Undo `standardized`."""
        return points

    def loss(self, outputs: Tensor, records: Tensor) -> Tensor:
        """Return what a decoder of these records is trained on."""
        return (outputs - records).square().mean()

    def rounded(self, records: Tensor) -> Tensor:
        """Return the nearest records that the data could hold exactly."""
        return self.nearest(records)

    def roughness(self, records: Tensor) -> Tensor | float:
        """Return one value for each restart of [restart, record, ...]."""
        return 0.0

    def ties(self, true: Tensor, guessed: Tensor) -> Tensor | float:
        """Return a cost, small beside `costs`, that decides between equally good pairings."""
        return 0.0

    def recombined(self, auxiliary: Tensor, draw: Callable[[], Tensor]) -> dict[str, Tensor]:
        """Return blind guesses, by name, made of parts of the records whose places `draw` gives."""
        return {}

    def commonness(self, guessed: Tensor, auxiliary: Tensor) -> Tensor | None:
        """Return a blind guess's confidence in each part, if its records have parts."""
        return None


def assignment(cost: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of the cheapest pairing."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(cost.cpu().numpy())
    return torch.tensor(rows, device=cost.device), torch.tensor(columns, device=cost.device)


class Table(Space):
    """The valid rows: standardized numbers and one-hot categories, between `low` and `high`.

    `widths` has the number of categories of each column, and None for a number.
    """

    center_name, search_rate = "commonest row", 0.1
    blind_records, reference_records, decoder_batch = 10_000, 2048, 128

    def __init__(self, widths: Sequence[int | None], low: Tensor, high: Tensor) -> None:
        self.widths = [width or 1 for width in widths]
        self.kinds = [width is None for width in widths]
        self.shape = (sum(self.widths),)
        device = low.device
        owners = [column for column, width in enumerate(self.widths) for _ in range(width)]
        self.column_of = torch.tensor(owners, device=device)
        self.members = one_hot(self.column_of, len(widths)).to(low.dtype)  # [feature, column]
        self.numeric_columns = torch.tensor(self.kinds, device=device)
        self.numeric = self.numeric_columns[self.column_of]
        self.low, self.high = low.where(self.numeric, 0.0), high.where(self.numeric, 1.0)
        self.span = self.high - self.low

    def relaxed(self, free: Tensor) -> Tensor:
        """Return soft rows: a softmax over categories, and a sigmoid between a number's bounds."""
        relaxed: Tensor = _Relaxed.apply(free, self)  # type: ignore[no-untyped-call]
        return relaxed

    def unrelaxed(self, records: Tensor, doubt: float) -> Tensor:
        """Return what `relaxed` maps near to these records."""
        share = ((records - self.low) / self.span.clamp(min=1e-6)).clamp(0, 1)
        return share.logit(eps=doubt / 10).where(self.numeric, (share + doubt).log())

    def cells(self, records: Tensor) -> Tensor:
        """Return [..., column]: a number's value, or the place of the likeliest category.

        Places differ by at least 1, so one tolerance serves both kinds.
        """
        blocks = zip(records.split(self.widths, dim=-1), self.kinds, strict=True)
        return torch.stack(
            [block[..., 0] if numeric else block.argmax(dim=-1) for block, numeric in blocks], -1
        ).to(records.dtype)

    def features(self, cells: Tensor) -> Tensor:
        """Undo `cells`: return the encoded records that have these cells."""
        places = torch.cat([torch.arange(width, device=cells.device) for width in self.widths])
        spread = cells[..., self.column_of]
        return spread.where(self.numeric, (spread == places).to(cells.dtype))

    def nearest(self, records: Tensor) -> Tensor:
        return self.features(self.cells(records))

    def costs(self, some: Tensor, others: Tensor) -> Tensor:
        wrong = some.new_zeros(len(some), len(others))
        for a, b in zip(self.cells(some).T, self.cells(others).T.contiguous(), strict=True):
            wrong += (a[:, None] - b).abs_().gt_(TOLERANCE)
        return wrong

    def same(self, some: Tensor, others: Tensor) -> Tensor:
        return self.costs(some, others) == 0

    def ties(self, true: Tensor, guessed: Tensor) -> Tensor:
        return torch.cdist(true.double(), guessed.double()).tanh() / (2 * len(true))

    def centers(self, groups: Tensor) -> Tensor:
        values = self.cells(groups).mT.sort(dim=2).values.contiguous()
        reach = torch.searchsorted(values, values + 2 * TOLERANCE * 0.999, right=True)
        places = torch.arange(values.shape[2], device=values.device)
        first = (reach - places).argmax(2, keepdim=True)
        middles = (values.gather(2, first) + values.gather(2, reach.gather(2, first) - 1)) / 2
        return self.features(middles[..., 0])

    def loss(self, outputs: Tensor, records: Tensor) -> Tensor:
        blocks = zip(outputs.split(self.widths, 1), records.split(self.widths, 1), strict=True)
        losses = [
            (ours - true).abs().mean() if numeric else cross_entropy(ours, true)
            for (ours, true), numeric in zip(blocks, self.kinds, strict=True)
        ]
        return torch.stack(losses).sum()

    def recombined(self, auxiliary: Tensor, draw: Callable[[], Tensor]) -> dict[str, Tensor]:
        cells = [column[draw()] for column in self.cells(auxiliary).T]
        return {"column frequencies": self.features(torch.stack(cells, dim=1))}

    def commonness(self, guessed: Tensor, auxiliary: Tensor) -> Tensor:
        apart = self.cells(guessed)[:, None] - self.cells(auxiliary[:1000])
        return (apart.abs() <= TOLERANCE).float().mean(dim=1)


class _Relaxed(torch.autograd.Function):
    """The function behind `Table.relaxed`, with its gradient written out.

    A sigmoid is a softmax against a logit of 0, so one formula serves all the columns.
    """

    @staticmethod
    def forward(context: Any, free: Tensor, table: Table) -> Tensor:
        odds = free.exp()
        totals = (odds @ table.members).add_(table.numeric_columns)
        shares = odds.mul_(totals.reciprocal_() @ table.members.T)
        context.shares, context.table = shares, table
        return (shares * table.span).add_(table.low)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None]:
        shares, table = context.shares, context.table
        weighted = (gradients * table.span).mul_(shares)
        by_column = (weighted @ table.members) @ table.members.T
        return weighted.addcmul_(shares, by_column, value=-1), None


@dataclass(frozen=True)
class Arrays(Space):
    """Records that are arrays of one `shape`, in which neighboring values are alike."""

    shape: tuple[int, ...]
    low: Tensor
    high: Tensor

    smooth, search_rate = True, 0.3
    blind_records, reference_records, decoder_batch = 3000, 384, 32

    def costs(self, some: Tensor, others: Tensor) -> Tensor:
        ours, theirs = (self.standardized(records).flatten(1) for records in (some, others))
        return torch.cdist(ours, theirs).square()

    def centers(self, groups: Tensor) -> Tensor:
        return groups.mean(dim=1)


class Images(Arrays):
    """The valid images: [color, height, width], with black at `low` and white at `high`."""

    center_name = "mean image"

    def nearest(self, records: Tensor) -> Tensor:
        return records.clamp(self.low, self.high)

    def pixels(self, records: Tensor) -> Tensor:
        """Return the nearest valid images, with values from 0 to 1."""
        return (self.nearest(records) - self.low) / (self.high - self.low)

    def rounded(self, records: Tensor) -> Tensor:
        return self.low + (self.pixels(records) * 255).round() * (self.high - self.low) / 255

    def roughness(self, records: Tensor) -> Tensor:
        """Return the total variation."""
        across, down = (records.diff(dim=axis).abs().flatten(1).mean(dim=1) for axis in (-1, -2))
        return across + down


@dataclass(frozen=True)
class Signals(Arrays):
    """Arrays of any floats. The tensors hold a value for each channel, and broadcast to `shape`."""

    mean: Tensor
    spread: Tensor

    center_name = "mean signal"

    @classmethod
    def of(cls, records: Tensor, device: torch.device | None = None) -> "Signals":
        """Return the space that these records show."""
        shape = tuple(records.shape[1:])
        # The shape misleads where a series has more channels than steps.
        shown = axis_of_quantities(records.detach().cpu().numpy())
        channels = channel_axis(shape) if shown is None else shown
        axes = [0, *(axis + 1 for axis in range(len(shape)) if axis != channels)]
        low, high = records.amin(axes, keepdim=True), records.amax(axes, keepdim=True)
        spread, mean = torch.std_mean(records, axes, correction=0, keepdim=True)
        spread = spread.where(high > low, 1.0)
        return cls(shape, *(values[0].to(device) for values in (low, high, mean, spread)))

    def nearest(self, records: Tensor) -> Tensor:
        return records

    def standardized(self, records: Tensor) -> Tensor:
        return (records - self.mean).div_(self.spread)

    def unstandardized(self, points: Tensor) -> Tensor:
        return self.mean + points * self.spread

    def rounded(self, records: Tensor) -> Tensor:
        """Clamp the records, which may pass the attacker's range, but not by as much again."""
        span = self.high - self.low
        return records.clamp(self.low - span, self.high + span)

    def roughness(self, records: Tensor) -> Tensor | float:
        """Return the total variation along every axis but the channels'."""
        points = channels_first(self.standardized(records).flatten(0, 1))
        steps = (points.diff(dim=axis) for axis in range(2, points.dim()) if points.shape[axis] > 1)
        return sum(step.abs().reshape(len(records), -1).mean(dim=1) for step in steps)


class Tokens(Space):
    """The valid texts, as rows of token ids.

    Ids below `size`, where that is known. The `special` ones, such as `padding`, are no text.
    """

    center_name, search_rate = "commonest text", 0.0
    blind_records, reference_records, decoder_batch = 1000, 512, 32

    def __init__(
        self,
        length: int,
        size: int | None,
        padding: int,
        special: Sequence[int],
        device: torch.device,
    ) -> None:
        self.shape, self.padding = (length,), padding
        self.special = torch.tensor(special, device=device)
        self.low, self.high = torch.tensor([0, (size or 2**24) - 1], device=device)

    def nearest(self, records: Tensor) -> Tensor:
        return records.round().long().clamp(self.low, self.high)

    def is_text(self, tokens: Tensor) -> Tensor:
        """Mark the tokens that are not special."""
        return ~torch.isin(tokens, self.special)

    def lists(self, records: Tensor) -> list[list[int]]:
        """Return each record's tokens, without the special ones."""
        return [
            row[kept].tolist() for row, kept in zip(records, self.is_text(records), strict=True)
        ]

    def distinct(self, records: Tensor) -> Tensor:
        """Return the tokens that occur in any of them."""
        tokens: Tensor = records.unique()
        return tokens[self.is_text(tokens)]

    def rows(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Return lists of tokens as padded rows."""
        rows = self.special.new_full((len(texts), *self.shape), self.padding)
        for row, text in zip(rows, texts, strict=True):
            row[: len(text)] = row.new_tensor(text)
        return rows

    def packed(self, tokens: Tensor, records: int) -> Tensor:
        """Deal tokens out to so many records, as far as those have room."""
        tokens = tokens[: records * self.shape[0]]
        return self.rows([tokens[start::records].tolist() for start in range(records)])

    def firsts(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """Return each record's tokens sorted, and where a token of its text first stands there."""
        ordered = records.sort(dim=1).values
        new = ordered.diff(dim=1, prepend=ordered[:, :1] - 1) != 0
        return ordered, new & self.is_text(ordered)

    def chances(self, auxiliary: Tensor, records: int) -> Tensor:
        """Return, by id up to the highest there, each token's chance to be in such a batch."""
        ordered, first = self.firsts(auxiliary)
        shares = torch.bincount(ordered[first], minlength=1) / (len(auxiliary) + 1)
        return 1 - (1 - shares) ** records

    def costs(self, some: Tensor, others: Tensor) -> Tensor:
        """Return one less the F1 of their sets of tokens."""
        known, marks, sizes = some.unique(), [], []
        for records in (some, others):
            ordered, first = self.firsts(records)
            places = torch.searchsorted(known, ordered).clamp(max=len(known) - 1)
            has = (first & (known[places] == ordered)).float()
            marks.append(has.new_zeros(len(records), len(known)).scatter_add_(1, places, has))
            sizes.append(first.sum(dim=1))
        f1: Tensor = (2 * marks[0] @ marks[1].T + 1e-6) / (sizes[0][:, None] + sizes[1] + 1e-6)
        return 1 - f1

    def ties(self, true: Tensor, guessed: Tensor) -> Tensor:
        apart = torch.cdist(true.double(), guessed.double(), p=0)
        return apart / (4 * len(true) * self.shape[0] ** 3)

    def centers(self, groups: Tensor) -> Tensor:
        return self.rows([_commonest(self.lists(group)) for group in groups])

    def recombined(self, auxiliary: Tensor, draw: Callable[[], Tensor]) -> dict[str, Tensor]:
        """Return the set of tokens with the best expected F1."""
        records = len(draw())
        return {
            "commonest tokens": self.packed(best_for_f1(self.chances(auxiliary, records)), records)
        }


def best_for_f1(chances: Tensor) -> Tensor:
    """Return the likeliest tokens, as many as have the best expected F1."""
    ordered, order = chances.sort(descending=True, stable=True)
    sizes = torch.arange(1, len(order) + 1, device=order.device)
    best = int((ordered.cumsum(dim=0) / (sizes + ordered.sum())).argmax())
    return order[: best + 1]


def _commonest(texts: Sequence[Sequence[int]]) -> list[int]:
    """Return a text of the usual length, with the tokens that most have, in their usual order."""
    places = defaultdict(list)
    for text in texts:
        seen: Counter[int] = Counter()
        for place, token in enumerate(text):
            seen[token] += 1
            places[token, seen[token]].append(place / len(text))
    length = int(np.median([len(text) for text in texts]))
    kept = sorted(places, key=lambda use: -len(places[use]))[:length]
    kept.sort(key=lambda use: sum(places[use]) / len(places[use]))
    return [token for token, _ in kept]


def rouge_n(true: Sequence[int], guessed: Sequence[int], n: int) -> float:
    """Return the F1 of the runs of n tokens (Lin, 2004).

    >>> rouge_n([1, 2, 2, 3], [2, 3, 4, 5], 1), rouge_n([1, 2, 3], [2, 3, 1], 2)
    (0.5, 0.5)
    """
    ours, theirs = (
        Counter(zip(*(text[start:] for start in range(n)), strict=False))
        for text in (guessed, true)
    )
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else float(true == guessed)


def rouge_l(true: Sequence[int], guessed: Sequence[int]) -> float:
    """Return the F1 of the longest common subsequence, found a row of bits at a time.

    >>> rouge_l([1, 2, 3, 4], [1, 3, 2, 4])
    0.75
    """
    places: dict[int, int] = defaultdict(int)
    for place, token in enumerate(true):
        places[token] |= 1 << place
    row = every = (1 << len(true)) - 1
    for token in guessed:
        matches = row & places[token]
        row = ((row + matches) | (row - matches)) & every
    total = len(true) + len(guessed)
    return 2 * (len(true) - row.bit_count()) / total if total else 1.0
