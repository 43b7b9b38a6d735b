"""Turns dataclasses that hold arrays and tables into JSON and arrays, and back, with no pickle."""

import json
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from pydantic import ConfigDict, TypeAdapter
from pydantic_core import to_json

from fedlpl.common.state import Arrays, load_state_dict, state_dict

T = TypeVar("T")


def packed(value: object) -> tuple[Any, Arrays]:
    """Return a value as a tree for JSON, and the arrays that the tree names.

    >>> tree, arrays = packed({"rows": np.arange(3), "rounds": range(1, 5)})
    >>> unpacked(tree, arrays)
    {'rows': array([0, 1, 2]), 'rounds': range(1, 5)}
    """
    arrays: Arrays = {}

    def plain(part: object) -> object:
        match part:
            case pd.DataFrame():
                return {"frame": [column for _, column in part.items()]}
            case pd.Series(dtype=pd.CategoricalDtype()):
                codes, categories = part.cat.codes.to_numpy(), part.cat.categories.tolist()
                return {"column": part.name, "cells": codes, "categories": categories}
            case pd.Series():
                return {"column": part.name, "cells": part.to_numpy()}
            case range() | slice():
                return {"span": type(part).__name__, "start": part.start, "stop": part.stop}
        return state_dict(part, arrays)

    return json.loads(to_json(value, fallback=plain, inf_nan_mode="strings")), arrays


def unpacked(tree: Any, arrays: Arrays) -> Any:
    """Put the arrays and tables back in a tree. Dataclasses stay dicts, for `typed`.

    A dict's keys may be the user's column names, so each pattern also asks for its values' types.
    """

    def whole(part: dict[str, Any]) -> object:
        match part:
            case {"array": str()} | {"tensor": str()}:
                return load_state_dict(part, None, arrays, torch.device("cpu"))
            case {"frame": [pd.Series(), *_] as columns}:
                return pd.DataFrame({column.name: column for column in columns})
            case {"column": name, "cells": np.ndarray() as codes, "categories": categories}:
                return pd.Series(pd.Categorical.from_codes(codes, categories), name=name)
            case {"column": name, "cells": np.ndarray() as cells}:
                return pd.Series(cells, name=name)
            case {"span": str(kind), "start": start, "stop": stop}:
                return range(start, stop) if kind == "range" else slice(start, stop)
        return part

    return json.loads(json.dumps(tree), object_hook=whole)


def typed(kind: type[T], fields: object) -> T:
    """Build a dataclass, and those within it, from unpacked fields. The caller names the class."""
    config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")
    # A dataclass takes a config only from what holds it.
    adapter = TypeAdapter(list[kind], config=config)  # type: ignore[valid-type]
    built: list[T] = adapter.validate_python([fields])
    return built[0]
