"""What a client's step hands to a defense. Like the step, it needs torch alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedlpl.models.network import Records

# What one client remembers from round to round.
State = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    """What a client has at hand for one gradient, besides the batch.

    A made-up client adds the noise of the real one that it imitates, which holds `site_records`
    and `stands_for` a batch of that size.
    """

    expected_size: int
    sampling_rate: float
    draws: torch.Generator | Callable[[], torch.Generator]
    state: State
    site_records: int | None = None
    stands_for: int | None = None

    @cached_property
    def generator(self) -> torch.Generator:
        """Seeded on first use: that costs a tenth of a stacked turn, which may draw nothing."""
        return self.draws() if callable(self.draws) else self.draws


GradientFunction = Callable[[Records, Step], Tensor]
