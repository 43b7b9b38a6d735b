"""Finds the columns behind an app's encoded rows, so that rebuilt rows can be scored and shown."""

from collections.abc import Sequence

from torch import Tensor

from fedlpl.data.encoding import Category, Encoding, Number

_USUAL_SPREAD = (0.5, 2.0)


def encoding_of(inputs: Tensor, names: Sequence[str] | None) -> Encoding:
    """A run of features of which each row has exactly one is a category, and the rest numbers.

    >>> import torch
    >>> [x.name for x in encoding_of(torch.tensor([[0.5, 1, 0], [2, 0, 1]]), None).columns]
    ['x0', 'x1 to x2']
    """
    names = names or [f"x{at}" for at in range(inputs.shape[1])]
    flags, columns, at = ((inputs == 0) | (inputs == 1)).all(dim=0), list[Number | Category](), 0
    while at < len(names):
        end, taken = at, inputs[:, at] * 0
        while end < len(names) and flags[end] and (taken + inputs[:, end]).max() <= 1:
            end, taken = end + 1, taken + inputs[:, end]
        if end > at + 1 and bool(taken.all()):
            name = f"{names[at]} to {names[end - 1]}"
            columns.append(Category(name, slice(at, end), tuple(names[at:end])))
        else:
            own, end = inputs[:, at], at + 1
            low, high, whole = float(own.min()), float(own.max()), bool((own % 1 == 0).all())
            columns.append(Number(names[at], slice(at, end), 0.0, 1.0, low, high, whole))
        at = end
    return Encoding(tuple(columns))


def is_standardized(inputs: Tensor, encoding: Encoding) -> bool:
    """Say whether a tolerance in standard deviations suits most of its numbers as they are."""
    numbers = [x.features.start for x in encoding.columns if isinstance(x, Number)]
    low, high = _USUAL_SPREAD
    return not numbers or low < float(inputs[:, numbers].std(dim=0).median()) < high
