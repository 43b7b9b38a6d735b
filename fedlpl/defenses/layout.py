"""What a defense that changes the training is told about the model and the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.common.arrays import Ints
from fedlpl.models.catalog import cut_width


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
    """An attribute to hide: its place in `Records.secrets`, and how common each value is."""

    column: int
    frequencies: Tensor


@dataclass(frozen=True)
class Grouping:
    """Which values of a secret count as similar: fixed `groups`, or else the `size` likeliest."""

    rule: str
    name: str
    size: int = 0
    groups: Ints | None = None


@dataclass(frozen=True)
class Layout:
    """`label` is the `task`'s attributes joined. `secrets` go by the defense's names for them."""

    model: nn.Sequential
    cut: int
    input_shape: tuple[int, ...]
    sends_activations: bool
    training: Ints
    label: Attribute
    task: Sequence[Attribute]
    secrets: dict[str, Attribute]
    columns: Columns

    def width(self, layers: int) -> int:
        """How many numbers leave the first layers for one record."""
        return cut_width(self.model, layers, self.input_shape)

    def secret_codes(self) -> Tensor | None:
        """[record, secret]"""
        codes = [secret.codes for secret in self.secrets.values()]
        return torch.from_numpy(np.column_stack(codes)) if codes else None

    def hidden(self, name: str) -> Hidden:
        return Hidden(list(self.secrets).index(name), self._frequencies(self.secrets[name]))

    def targets(self) -> tuple[Tensor, list[Hidden]]:
        """[joint label, attribute]: the task's attributes one by one, and their frequencies."""
        table = np.zeros((self.label.values, len(self.task)), dtype=np.int64)
        table[self.label.codes] = np.column_stack([each.codes for each in self.task])
        attributes = [Hidden(at, self._frequencies(each)) for at, each in enumerate(self.task)]
        return torch.from_numpy(table), attributes

    def _frequencies(self, column: Attribute) -> Tensor:
        counts = np.bincount(column.codes[self.training], minlength=column.values)
        return torch.from_numpy(counts / counts.sum()).float()
