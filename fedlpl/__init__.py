"""Measure what a federated-learning server learns beyond the task label."""

import importlib
from typing import TYPE_CHECKING, Any

from fedlpl.errors import InputError, RunError, SaveError

if TYPE_CHECKING:
    from fedlpl.api import assess, attack, compare, run, run_bench
    from fedlpl.attacks.custom import CustomAttack
    from fedlpl.attacks.property.custom import CustomPropertyAttack
    from fedlpl.commands.check_defense import check_defense
    from fedlpl.config.bench import Bench
    from fedlpl.config.study import Assess, Study, Sweep
    from fedlpl.defenses.custom import CustomAggregation, CustomBatch, CustomDefense, CustomLoss
    from fedlpl.results.benchmark import Benchmark
    from fedlpl.results.simulation import Result

__all__ = [
    "Assess",
    "Bench",
    "Benchmark",
    "CustomAggregation",
    "CustomAttack",
    "CustomBatch",
    "CustomDefense",
    "CustomLoss",
    "CustomPropertyAttack",
    "InputError",
    "Result",
    "RunError",
    "SaveError",
    "Study",
    "Sweep",
    "assess",
    "attack",
    "check_defense",
    "compare",
    "run",
    "run_bench",
]

# Imported on first use, so that `import fedlpl.theory` or `--help` does not wait for torch.
_HOMES = {
    "Assess": "fedlpl.config.study",
    "assess": "fedlpl.api",
    "Bench": "fedlpl.config.bench",
    "Benchmark": "fedlpl.results.benchmark",
    "CustomAggregation": "fedlpl.defenses.custom",
    "CustomBatch": "fedlpl.defenses.custom",
    "CustomLoss": "fedlpl.defenses.custom",
    "CustomAttack": "fedlpl.attacks.custom",
    "CustomDefense": "fedlpl.defenses.custom",
    "CustomPropertyAttack": "fedlpl.attacks.property.custom",
    "attack": "fedlpl.api",
    "Result": "fedlpl.results.assessment",  # so that it can load every kind
    "Study": "fedlpl.config.study",
    "Sweep": "fedlpl.config.study",
    "compare": "fedlpl.api",
    "check_defense": "fedlpl.commands.check_defense",
    "run": "fedlpl.api",
    "run_bench": "fedlpl.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedlpl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
