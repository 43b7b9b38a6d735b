"""A study whose messages Flower's own runtime carries. The run config holds its settings."""

import shlex
from functools import lru_cache
from typing import Any

from fedlpl.config.fields import Trait
from fedlpl.config.study import Study
from fedlpl.errors import InputError, RunError
from fedlpl.federation.apps import FlowerGrid, RunConfig
from fedlpl.federation.client import CohortApp, client_app
from fedlpl.games.registry import parse_game
from fedlpl.preparation.memory import check_memory
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.base import job_for
from fedlpl.sources.live import Hosted
from fedlpl.sources.writer import start_trace


def serve(grid: FlowerGrid, config: RunConfig) -> None:
    from fedlpl.report import delivery
    from fedlpl.workflows.pipeline import Pipeline

    scenario = prepare(study := Study(**_settings(config)))
    check_memory(scenario)
    result = Pipeline.of(Hosted(scenario, grid), start_trace(scenario, study.out)).measure()
    delivery.show(result)
    if study.out is not None:
        print(f"Saved the result in {delivery.save(result, study.out, study.force).absolute()}")
    if result.failures:
        raise RunError(f"the run under {result.failures[0].defense} failed")


def client_for(config: RunConfig, defense: str) -> CohortApp:
    return _client(tuple(config.items()), defense)


@lru_cache(maxsize=1)
def _client(config: tuple[tuple[str, Any], ...], defense: str) -> CohortApp:
    """Built once a process. The output folder is the server's affair."""
    scenario = prepare(Study(**_settings(dict(config)) | {"out": None}))
    return client_app(parse_game(scenario.study).staged(job_for(scenario, defense)).clients)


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
