"""Lets a model that takes or returns a dict be called with one tensor, and give one back."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.errors import InputError
from fedlpl.models.stages import PREDICTION_KEYS

_LARGEST_EXACT = 2**24  # whole number in a float of 32 bits


@dataclass(frozen=True)
class Calling:
    """`fields` are a dict's entries, which lie side by side in a row: key, shape and type.

    `output` is the key or the place of the predictions among what the model returns. With a
    `padding`, each record's are put in one row, and so many zeros follow them, as where they are
    a code that is narrower than the labels.
    """

    fields: tuple[tuple[str, tuple[int, ...], torch.dtype], ...] = ()
    as_keywords: bool = False
    output: str | int | None = None
    padding: int | None = None

    def unpacked(self, inputs: Tensor) -> Tensor | dict[str, Tensor]:
        """Return the inputs as the app has them."""
        if not self.fields:
            return inputs
        parts = inputs.split([math.prod(shape) for _, shape, _ in self.fields], dim=1)
        return {
            key: part.reshape(-1, *shape).to(kind).contiguous()
            for (key, shape, kind), part in zip(self.fields, parts, strict=True)
        }

    def __call__(self, model: nn.Module, inputs: Tensor) -> Any:
        given = self.unpacked(inputs)
        returned = model(**given) if isinstance(given, dict) and self.as_keywords else model(given)
        chosen = returned if self.output is None else returned[self.output]
        if self.padding is None:
            return chosen
        return nn.functional.pad(chosen.reshape(len(inputs), -1), (0, self.padding))

    def fitted(self, model: nn.Module, inputs: Tensor, fewest: int) -> "Calling":
        """Find out by a trial how the model is called, and which output has `fewest` or more."""
        try:
            calling, returned = self, self(model, inputs.clone())
        except Exception:
            if not self.fields:
                raise
            calling = replace(self, as_keywords=True)
            returned = calling(model, inputs.clone())
        if torch.is_tensor(returned):
            return calling
        # Features come beside the predictions in some models, and are wider.
        widths = {
            k: x.numel() // len(inputs)
            for k, x in _tensors_in(returned)
            if not len(x) % len(inputs)
        }
        if not widths:
            raise InputError(
                f"it returns a {type(returned).__name__} with no tensor of predictions; return "
                "a tensor, or a dict or tuple that holds one"
            )
        key = min(widths, key=lambda x: (x not in PREDICTION_KEYS, widths[x] < fewest, widths[x]))
        return replace(calling, output=key)


class Called(nn.Module):
    """An app's model that takes one tensor, however the app itself calls it."""

    def __init__(self, model: nn.Module, calling: Calling) -> None:
        super().__init__()
        self.model, self._calling = model, calling

    def forward(self, inputs: Tensor) -> Any:
        return self._calling(self.model, inputs)


def packed(inputs: Any) -> tuple[Tensor, Calling]:
    """Return one tensor with a row for each record, and the way back.

    >>> rows, calling = packed({"ids": [[3, 4]], "age": [0.5]})
    >>> rows.tolist(), calling.unpacked(rows)["ids"].dtype
    ([[3.0, 4.0, 0.5]], torch.int64)
    """
    if not isinstance(inputs, Mapping):
        tensor = _tensor(inputs)
        return tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.float(), Calling()
    parts = {str(key): _tensor(value) for key, value in inputs.items()}
    if any(not x.is_floating_point() and int(x.max()) > _LARGEST_EXACT for x in parts.values()):
        raise ValueError(f"ids in a dict must stay below {_LARGEST_EXACT:,}")
    fields = tuple(
        (key, tuple(x.shape[1:]), torch.float32 if x.is_floating_point() else x.dtype)
        for key, x in parts.items()
    )
    kind = torch.float32 if any(x.is_floating_point() for x in parts.values()) else torch.int64
    return torch.cat([x.reshape(len(x), -1).to(kind) for x in parts.values()], 1), Calling(fields)


def _tensor(values: Any) -> Tensor:
    tensor = torch.as_tensor(values if torch.is_tensor(values) else np.array(values))
    return tensor.detach().cpu().contiguous()  # as a DataLoader leaves it, which `view` needs


def _tensors_in(returned: object) -> Iterator[tuple[Any, Tensor]]:
    each = returned.items() if isinstance(returned, Mapping) else ()
    for key, value in enumerate(returned) if isinstance(returned, tuple | list) else each:
        if isinstance(value, Tensor) and value.dim() and value.is_floating_point():
            yield key, value
