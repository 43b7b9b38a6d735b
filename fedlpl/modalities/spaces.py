"""What a valid record is, in the model's own features: a row of a table, or an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

TOLERANCE = 0.319  # standard deviations within which a number is right (Vero et al., 2023)
MAX_LOGIT = 14.0  # beyond it, rounding would leave a saturated sigmoid no slope to come back by


class Table:
    """Standardized numbers and one-hot categories. `low` and `high` bound each feature.

    `widths` has the number of categories of each column, and None for a number.
    """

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
        """A softmax over each column's categories, and a sigmoid between each number's bounds."""
        relaxed: Tensor = _Relaxed.apply(free, self)  # type: ignore[no-untyped-call]
        return relaxed

    def unrelaxed(self, records: Tensor, doubt: float) -> Tensor:
        """What `relaxed` maps near to these records."""
        share = ((records - self.low) / self.span.clamp(min=1e-6)).clamp(0, 1)
        return share.logit(eps=doubt / 10).where(self.numeric, (share + doubt).log())

    def cells(self, records: Tensor) -> Tensor:
        """[..., column]: a number's value, or the place of the likeliest category.

        Places differ by at least 1, so one tolerance serves both kinds.
        """
        blocks = zip(records.split(self.widths, dim=-1), self.kinds, strict=True)
        return torch.stack(
            [block[..., 0] if numeric else block.argmax(dim=-1) for block, numeric in blocks], -1
        ).to(records.dtype)

    def features(self, cells: Tensor) -> Tensor:
        places = torch.cat([torch.arange(width, device=cells.device) for width in self.widths])
        spread = cells[..., self.column_of]
        return spread.where(self.numeric, (spread == places).to(cells.dtype))

    def nearest(self, records: Tensor) -> Tensor:
        return self.features(self.cells(records))


class _Relaxed(torch.autograd.Function):
    """A sigmoid is a softmax against a logit of 0, so one formula serves all the columns."""

    @staticmethod
    def forward(context: Any, free: Tensor, table: Table) -> Tensor:
        odds = free.exp()
        totals = (odds @ table.members).add_(table.numeric_columns)
        shares = odds.mul_(totals.reciprocal_() @ table.members.T)
        context.shares, context.table = shares, table
        return (shares * table.span).add_(table.low)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None]:
        shares, table = context.shares, context.table
        weighted = (slopes * table.span).mul_(shares)
        return weighted.addcmul_(
            shares, (weighted @ table.members) @ table.members.T, value=-1
        ), None


@dataclass(frozen=True)
class Images:
    """[color, height, width], with black at `low` and white at `high`."""

    shape: tuple[int, ...]
    low: Tensor
    high: Tensor

    def nearest(self, records: Tensor) -> Tensor:
        return records.clamp(self.low, self.high)

    def pixels(self, records: Tensor) -> Tensor:
        """From 0 to 1."""
        return (self.nearest(records) - self.low) / (self.high - self.low)


Space = Table | Images


def total_variation(images: Tensor) -> Tensor:
    """One value for each restart of [restart, record, color, height, width]."""
    across, down = (images.diff(dim=axis).abs().flatten(1).mean(dim=1) for axis in (-1, -2))
    return across + down
