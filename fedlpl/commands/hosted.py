"""A study whose messages Flower's own runtime carries. The run config holds its settings."""

import shlex
from functools import lru_cache
from typing import Any

from fedlpl.config.fields import Trait
from fedlpl.config.study import Study
from fedlpl.errors import InputError, RunError
from fedlpl.federation.apps import FlowerGrid, RunConfig
from fedlpl.federation.client import CohortApp, client_app
from fedlpl.preparation.memory import check_memory
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Simulation
from fedlpl.sources.writer import start_trace


def serve(grid: FlowerGrid, config: RunConfig) -> None:
    """Run the study as a ServerApp, and print and save its result."""
    from fedlpl.commands.simulate import measure_system
    from fedlpl.report import delivery

    prepared = prepare(study := Study(**_settings(config)))
    check_memory(prepared)
    result = measure_system(Simulation(prepared, trace=start_trace(prepared, study.out), grid=grid))
    delivery.show(result)
    if study.out is not None:
        print(f"Saved the result in {delivery.save(result, study.out, study.force).absolute()}")
    if result.failures:
        raise RunError(f"the run under {result.failures[0].defense} failed")


def client_for(config: RunConfig, defense: str) -> CohortApp:
    """Return the ClientApp of the study under one of its defenses."""
    return _client(tuple(config.items()), defense)


@lru_cache(maxsize=1)
def _client(config: tuple[tuple[str, Any], ...], defense: str) -> CohortApp:
    """Built once a process. The output folder is the server's affair."""
    prepared = prepare(Study(**_settings(dict(config)) | {"out": None}))
    return client_app(prepared.game.staged(prepared.federation(defense)).clients)


def _settings(config: RunConfig) -> dict[str, Any]:
    """A run config has no lists and no None: "" takes the default, and spaces part defenses."""
    settings: dict[str, Any] = {
        key.replace("-", "_"): value for key, value in config.items() if value != ""
    }
    if ours := [name for name in Study.having(Trait.OUR_ENGINES) if name in settings]:
        raise InputError(f"{ours[0]} is for fedlpl's own engines; take it out of the run config")
    if "defense" in settings:
        settings["defense"] = shlex.split(str(settings["defense"]))
    return settings
