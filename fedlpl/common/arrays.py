"""Short names for NumPy's array types."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]


def concatenated(parts: Iterable[Mapping[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    """Join the arrays of each name. A part has every name, or none.

    >>> concatenated([{"a": np.ones(1)}, {}, {"a": np.zeros(1)}])
    {'a': array([1., 0.])}
    """
    full = [part for part in parts if part]
    names = full[0] if full else ()
    return {name: np.ascontiguousarray(np.concatenate([x[name] for x in full])) for name in names}
