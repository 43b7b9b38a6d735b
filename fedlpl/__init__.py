"""Measure what a federated-learning server learns beyond the task label."""

import importlib
from typing import TYPE_CHECKING, Any

from fedlpl.errors import InputError, RunError

if TYPE_CHECKING:
    from fedlpl.api import compare, run
    from fedlpl.contract import check_defense
    from fedlpl.defenses.custom import CustomDefense
    from fedlpl.result import Result
    from fedlpl.study import Study, Sweep

__all__ = [
    "CustomDefense",
    "InputError",
    "Result",
    "RunError",
    "Study",
    "Sweep",
    "check_defense",
    "compare",
    "run",
]

# Imported on first use, so that `import fedlpl.theory` or `--help` does not wait for torch.
_HOMES = {
    "CustomDefense": "fedlpl.defenses.custom",
    "Result": "fedlpl.result",
    "Study": "fedlpl.study",
    "Sweep": "fedlpl.study",
    "compare": "fedlpl.api",
    "check_defense": "fedlpl.contract",
    "run": "fedlpl.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedlpl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
