"""`--reuse-model`: studies that differ only in what is sent or asked afterwards train once."""

from collections.abc import Callable
from dataclasses import replace

import torch

from fedlpl.defenses.base import NoDefense
from fedlpl.federation.rounds import Checkpointing, Trained, TrainingState
from fedlpl.federation.wire import STATISTICS, WEIGHTS
from fedlpl.preparation import fingerprints
from fedlpl.results.base import Part
from fedlpl.results.simulation import CurvePoint
from fedlpl.sharing.view import View
from fedlpl.storage import cache
from fedlpl.storage.traces import as_arrays, as_tensors
from fedlpl.workflows.pipeline import Job, Source

# Under any defense but `none`, some of these would change the training too.
_AFTER_TRAINING = {"sensitive", "attacker", "witness", "max_gain", "layer", "share", "setting"}


class _Cached(Part):
    curve: list[CurvePoint]
    seconds: float


def reusing(source: Source) -> Source:
    """If the cache fails, the model is trained again."""

    def cached(job: Job, observe: Callable[[View], None]) -> Trained:
        undefended = type(job.clients.protocol.defense) is NoDefense
        if not (job.scenario.study.reuse_model and undefended):
            return source(job, observe)
        name = _key(job)
        if last := _recall(name, job.plan.rounds):
            return source(replace(job, checkpointing=Checkpointing(last)), observe)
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


def _recall(name: str, rounds: int) -> TrainingState | None:
    if not (kept := cache.recall("models", name, _Cached)):
        return None
    about, model = kept[0], as_tensors(kept[1], torch.device("cpu"))
    return TrainingState(rounds, model, about.curve, about.seconds, {})


def _keep(name: str, trained: Trained, seconds: float) -> None:
    model = {WEIGHTS: trained.weights, STATISTICS: trained.statistics}
    arrays = as_arrays({part: tensor for part, tensor in model.items() if len(tensor)})
    cache.keep("models", name, _Cached(curve=trained.curve, seconds=seconds), arrays)
