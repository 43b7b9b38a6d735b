"""What a defense that changes the training is told about the model and the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.arrays import Ints
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Labels, encode_labels
from fedlpl.data.properties import Property, parse_secret
from fedlpl.errors import InputError
from fedlpl.models.catalog import cut_width


@dataclass(frozen=True)
class Hidden:
    """An attribute to hide: its column of `Records.secrets`, and how common each value is."""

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
    """`secrets` are the attributes that the defense hides, by the names that it gave them."""

    model: nn.Sequential
    cut: int
    input_shape: tuple[int, ...]
    share: str
    dataset: Dataset
    training: Ints
    task: tuple[str, ...]
    labels: Labels
    secrets: dict[str, Property]

    def width(self, layers: int) -> int:
        """How many numbers leave the first layers for one record."""
        return cut_width(self.model, layers, self.input_shape)

    def secret_codes(self) -> Tensor | None:
        """[record, secret]"""
        columns = [secret.codes for secret in self.secrets.values()]
        return torch.from_numpy(np.column_stack(columns)) if columns else None

    def hidden(self, name: str) -> Hidden:
        secret = self.secrets[name]
        return Hidden(list(self.secrets).index(name), self._shares(secret.codes, secret.values))

    def targets(self) -> tuple[Tensor, list[Hidden]]:
        """[joint label, attribute]: the task's attributes one by one, and their frequencies."""
        table = np.zeros((len(self.labels.classes), len(self.task)), dtype=np.int64)
        found = []
        for column, name in enumerate(self.task):
            own = encode_labels([self.dataset.table[name]])
            table[self.labels.codes, column] = own.codes
            found.append(Hidden(column, self._shares(own.codes, len(own.classes))))
        return torch.from_numpy(table), found

    def _shares(self, codes: Ints, values: int) -> Tensor:
        counts = np.bincount(codes[self.training], minlength=values)
        return torch.from_numpy(counts / counts.sum()).float()


def secrets_to_hide(
    names: Sequence[str], dataset: Dataset, task: Sequence[str]
) -> dict[str, Property]:
    secrets, faults = {}, []
    for name in names:
        try:
            secrets[name] = parse_secret(name, dataset, asked_by="hide")
        except InputError as error:
            faults += error.problems
        else:
            if set(secrets[name].columns) <= set(task):
                faults.append(f"{name} is the task's label; hide another attribute")
    if faults:
        raise InputError(faults)
    return secrets
