"""What a defense that changes the training is told about the model and the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.common.arrays import Ints
from fedlpl.models.catalog import cut_shape, cut_width

_RARE = 1e-3  # records, for a value that never goes with a label


@dataclass(frozen=True)
class Attribute:
    """An attribute of every record, as `codes` below `values`."""

    rule: str
    codes: Ints
    values: int


# Finds a column by its name. The second argument is the setting to blame if there is none.
Columns = Callable[[str, str], Attribute]


@dataclass(frozen=True)
class Hidden:
    """An attribute to hide: its place in `Records.secrets`, and how common each value is.

    `by_label` is [label, value]: how common it is among the records of each label.
    """

    column: int
    frequencies: Tensor
    by_label: Tensor


@dataclass(frozen=True)
class SimilarValues:
    """Which values of a secret count as similar: fixed `groups`, or else the `size` likeliest."""

    rule: str
    name: str
    size: int = 0
    groups: Ints | None = None


@dataclass(frozen=True)
class Layout:
    """What a defense that changes the training is told of the model and the data.

    Attributes:
        cut: How many layers lie up to `--layer`.
        public: The rows on which frequencies are counted, so that those tell of no client.
        label: The attributes of the `task`, joined.
        secrets: The attributes to hide, by the defense's names for them.
        steps: Those of an average client over the whole run.
        stretch: Multiplies the bound of a narrow code.
        restraint: Multiplies the penalty that keeps an adversary from saturating that code.
    """

    model: nn.Sequential
    cut: int
    input_shape: tuple[int, ...]
    sends_activations: bool
    public: Ints
    label: Attribute
    task: Sequence[Attribute]
    secrets: dict[str, Attribute]
    columns: Columns
    steps: float
    input_type: torch.dtype = torch.float32
    stretch: float = 1.0
    restraint: float = 1.0

    def shape(self, layers: int) -> tuple[int, ...]:
        """Return the shape of what leaves the first layers for one record."""
        return cut_shape(self.model, layers, self._blank)

    def width(self, layers: int) -> int:
        """Return how many numbers leave the first layers for one record."""
        return cut_width(self.model, layers, self._blank)

    @property
    def _blank(self) -> Tensor:
        return torch.zeros(1, *self.input_shape, dtype=self.input_type)

    def secret_codes(self) -> Tensor | None:
        """Return the secrets' codes as [record, secret], or None if there are none."""
        codes = [secret.codes for secret in self.secrets.values()]
        return torch.from_numpy(np.column_stack(codes)) if codes else None

    def hidden(self, name: str) -> Hidden:
        """Return the secret of this name, with its frequencies."""
        return self._counted(list(self.secrets).index(name), self.secrets[name])

    def targets(self) -> tuple[Tensor, list[Hidden]]:
        """Return the task's attributes as [joint label, attribute], and their frequencies."""
        table = np.zeros((self.label.values, len(self.task)), dtype=np.int64)
        table[self.label.codes] = np.column_stack([column.codes for column in self.task])
        attributes = [self._counted(at, column) for at, column in enumerate(self.task)]
        return torch.from_numpy(table), attributes

    def _counted(self, place: int, column: Attribute) -> Hidden:
        counts = np.zeros((self.label.values, column.values))
        np.add.at(counts, (self.label.codes[self.public], column.codes[self.public]), 1)
        overall = np.maximum(counts.sum(axis=0), _RARE) / counts.sum()
        by_label = (counts + _RARE) / (counts + _RARE).sum(axis=1, keepdims=True)
        return Hidden(place, torch.from_numpy(overall).float(), torch.from_numpy(by_label).float())
