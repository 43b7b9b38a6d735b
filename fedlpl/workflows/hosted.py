"""A study whose messages Flower's own runtime carries. The run config holds its settings."""

import shlex
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from fedlpl.config.study import Study
from fedlpl.errors import InputError
from fedlpl.federation.apps import RunConfig
from fedlpl.federation.client import CohortApp, client_app
from fedlpl.federation.renumbered import Renumbered
from fedlpl.federation.rounds import Trained, train_on
from fedlpl.preparation.prepare import prepare
from fedlpl.runtime.workers import PATIENCE
from fedlpl.sharing.view import View
from fedlpl.workflows.pipeline import Job, job_for

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_OF_OUR_ENGINES = ("engine", "workers", "ray_address", "resume")


def serve(grid: "Grid", config: RunConfig) -> None:
    from fedlpl import api
    from fedlpl.sources import writer
    from fedlpl.workflows import simulate

    study = Study(**_settings(config))
    scenario = prepare(study)

    def source(job: Job, observe: Callable[[View], None]) -> Trained:
        ours = Renumbered(grid, job.plan.clients, job.spec, study.timeout or PATIENCE)
        noise = job.clients.protocol.defense.server_noise(job.plan)
        return train_on(ours, job.clients, job.plan.rounds, job.held_out, observe, noise)

    recorded = writer.recorder(scenario, study.out)
    result = simulate.measure(scenario, recorded(source), lambda doing, done: None)
    api.show(result)
    if study.out is not None:
        print(f"Saved the result in {api.save(result, study.out, study.force).absolute()}")


def client_for(config: RunConfig, defense: str) -> CohortApp:
    return _client(tuple(config.items()), defense)


@lru_cache(maxsize=1)
def _client(config: tuple[tuple[str, Any], ...], defense: str) -> CohortApp:
    """Built once a process. The output folder is the server's affair."""
    scenario = prepare(Study(**_settings(dict(config)) | {"out": None}))
    return client_app(job_for(scenario, defense).clients)


def _settings(config: RunConfig) -> dict[str, Any]:
    """A run config has no lists and no None: "" takes the default, and spaces part defenses."""
    settings: dict[str, Any] = {
        key.replace("-", "_"): value for key, value in config.items() if value != ""
    }
    if ours := [name for name in _OF_OUR_ENGINES if name in settings]:
        raise InputError(f"{ours[0]} is for fedlpl's own engines; take it out of the run config")
    if "defense" in settings:
        settings["defense"] = shlex.split(str(settings["defense"]))
    return settings
