"""`--reuse-model`: studies that differ only in what is sent or asked afterwards train once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from fedlpl import fingerprints
from fedlpl.data import cache
from fedlpl.defenses.base import NoDefense
from fedlpl.errors import InputError
from fedlpl.federation.rounds import Journal, Standing, Trained
from fedlpl.federation.wire import STATISTICS, WEIGHTS
from fedlpl.result import Checkpoint
from fedlpl.runner import Job, Source
from fedlpl.trace import storage
from fedlpl.trace.simulated import as_arrays, as_tensors
from fedlpl.trace.view import View

# Under any defense but `none`, some of these would change the training too.
_AFTER_TRAINING = {"sensitive", "attacker", "witness", "max_gain", "layer", "share", "setting"}


class _Cached(storage.Stored):
    curve: list[Checkpoint]
    seconds: float


def reusing(source: Source) -> Source:
    """If the cache fails, the model is trained again."""

    def cached(job: Job, observe: Callable[[View], None]) -> Trained:
        undefended = type(job.clients.protocol.defense) is NoDefense
        if not (job.scenario.study.reuse_model and undefended):
            return source(job, observe)
        name = _key(job) + storage.SUFFIX
        if last := _recall(name, job.plan.rounds):
            return source(replace(job, journal=Journal(last)), observe)
        trained = source(job, observe)
        _keep(name, trained, job.plan.senders * job.plan.rounds / trained.updates_per_second)
        return trained

    return cached


def _key(job: Job) -> str:
    """The secrets can change who holds which rows, and the message the model, so both count."""
    scenario, network = job.scenario, job.clients.protocol.network(torch.device("cpu"))
    rows = (*scenario.partitions, scenario.split.held_out)
    return fingerprints.digest(
        [
            fingerprints.of_software(),
            fingerprints.of_scenario(scenario),
            fingerprints.of_study(scenario.study, but={*_AFTER_TRAINING, "defense"}),
            repr(scenario.model),
            *(tensor.numpy().tobytes() for tensor in (network.weights, scenario.records.labels)),
            *(each.tobytes() for each in rows),
        ]
    )


def _path(name: str) -> Path:
    return cache.folder("models") / name


def _recall(name: str, rounds: int) -> Standing | None:
    with suppress(OSError, RuntimeError, InputError):
        about, arrays = storage.read_arrays(_path(name), _Cached)
        model = as_tensors(arrays, torch.device("cpu"))
        return Standing(rounds, model, about.curve, about.seconds, {})
    return None


def _keep(name: str, trained: Trained, seconds: float) -> None:
    model = {WEIGHTS: trained.weights, STATISTICS: trained.statistics}
    arrays = as_arrays({part: tensor for part, tensor in model.items() if len(tensor)})
    with suppress(OSError, RuntimeError):
        storage.write_arrays(_path(name), _Cached(curve=trained.curve, seconds=seconds), arrays)
