"""`--reuse-model`: studies that differ only in what is sent or asked afterwards train once."""

from collections.abc import Callable
from dataclasses import replace

import torch

from fedlpl.config.fields import Trait
from fedlpl.config.study import Study
from fedlpl.defenses.chain import Chain
from fedlpl.federation.job import Checkpointing, Job, Trained, TrainingState
from fedlpl.preparation import fingerprints
from fedlpl.results.simulation import CurvePoint
from fedlpl.storage import cache
from fedlpl.storage.tensors import as_tensors

_SHELF = "models"


def reusing(job: Job, train: Callable[[Job], Trained]) -> Trained:
    """Take an undefended model from the cache, or train and keep it."""
    if not (job.scenario.study.reuse_model and job.protocol.defense == Chain()):
        return train(job)
    if kept := cache.recall(_SHELF, key := _key(job), tuple[list[CurvePoint], float]):
        (curve, seconds), arrays = kept
        last = TrainingState(job.plan.rounds, as_tensors(arrays), curve, seconds, {})
        return train(replace(job, checkpointing=Checkpointing(last)))
    trained = train(job)
    seconds = job.plan.senders * job.plan.rounds / trained.updates_per_second
    arrays = {name: array for name, array in trained.arrays().items() if len(array)}
    cache.keep(_SHELF, key, (trained.curve, seconds), arrays)
    return trained


def _key(job: Job) -> str:
    """Digest all that the model depends on.

    The secrets can change who holds which rows, and the message the model, so both count.
    """
    scenario, network = job.scenario, job.protocol.network(torch.device("cpu"))
    rows = (*scenario.partitions, scenario.split.held_out)
    return fingerprints.digest(
        [
            fingerprints.of_software(),
            fingerprints.of_scenario(scenario),
            fingerprints.of_study(
                scenario.study, but={*Study.having(Trait.AFTER_TRAINING), "defense"}
            ),
            repr(scenario.model),
            *(tensor.numpy().tobytes() for tensor in (network.weights, scenario.records.labels)),
            *(each.tobytes() for each in rows),
        ]
    )
