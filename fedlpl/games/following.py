"""Which rounds an attacker that follows whole clients can afford, and who has a turn in them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedlpl.attacks.property.clients import GradedClients
from fedlpl.attacks.property.inference import Estimates
from fedlpl.attacks.property.shadows import Family
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.metrics.judge import F, judge
from fedlpl.modalities.base import Modality
from fedlpl.models.catalog import weights_used
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import Answers, is_stacked

MAX_RECORDS = 300  # in a made-up client

# Work is counted in weights times records, so that it is the same on every machine.
_WORK = 4.5e10  # for 100 victims: 600 rounds of one batch through a small MLP
_HEAVY = 5  # a convolution uses each weight many times
_UNSTACKED = 6_000_000  # what a step costs a client that takes it alone, whatever the model
_MIN_ROUNDS = 2
_DETAILED_TURNS = 12


@dataclass(frozen=True)
class Following:
    """Made-up clients answer the `rounds`, and the `detailed` ones among them are read closely.

    Real clients' messages are there anyway, so they are read in all of the `real_rounds`.
    Made-up client i takes the turns of real client `stand_ins[i]`, going round as often as needed.
    """

    rounds: dict[int, None]
    detailed: set[int]
    real_rounds: Sequence[int]
    stand_ins: Ints

    def clients(self, count: int) -> Ints:
        return np.resize(self.stand_ins, count)

    def attend(self, view: RoundView, count: int) -> Bools:
        present = set(view.clients) if view.number in self.rounds else ()
        return np.array([client in present for client in self.clients(count).tolist()])


def step_work(weights: int, batch_size: int, modality: Modality[Any], stacked: bool = False) -> int:
    """Return what one step of one client costs."""
    work = weights * max(batch_size, 32) * (_HEAVY if modality.heavy else 1)
    return work if stacked else work + _UNSTACKED


def following(job: Job, victims: int) -> Following:
    """Spread the affordable rounds evenly. About twelve of each client's are read in detail."""
    plan, scenario = job.plan, job.scenario
    weights = weights_used(job.protocol.model, scenario.records)
    stacked = is_stacked(Trainer(job.protocol, torch.device("cpu")), scenario.records)
    step = step_work(weights, job.schedule.batching.size, scenario.modality, stacked)
    a_round = step * plan.steps * max(victims * plan.senders / plan.clients, 25)
    count = min(plan.rounds, max(_MIN_ROUNDS, int(scenario.study.effort * _WORK / a_round)))
    rounds = np.unique(np.linspace(1, plan.rounds, count).round().astype(int)).tolist()
    turns = len(rounds) * plan.turns / plan.rounds
    detailed = set(rounds[:: max(1, int(turns / _DETAILED_TURNS))])
    attends = job.schedule.attendance.turns(plan.rounds) > 0
    honest = [c for c in np.flatnonzero(attends).tolist() if c != job.schedule.attacker] or [0]
    stand_ins = numpy_rng(scenario.study.seed, "stand-ins").permutation(honest)
    real = rounds if scenario.modality.heavy else range(1, plan.rounds + 1)
    return Following(dict.fromkeys(rounds), detailed, real, stand_ins)


def graded_family(scenario: Scenario, shadows: int) -> Family:
    """Return clients like the real ones in what the attacker is told: their sizes and labels."""
    labels, classes = scenario.labels.codes, len(scenario.labels.classes)
    mixes = [
        np.bincount(labels[rows], minlength=classes) / len(rows) for rows in scenario.partitions
    ]
    sizes = [min(len(rows), MAX_RECORDS) for rows in scenario.partitions]
    return Family(GradedClients(sizes, np.stack(mixes)), shadows)


def real_answers(job: Job, seen: RoundView, clients: Sequence[int]) -> Answers:
    """Return what the observer has of these real clients in a round, with their label counts."""
    counts = label_counts(job, seen, clients)
    sent_by = {
        client: 0 if job.observer.sees_sums else row for row, client in enumerate(seen.clients)
    }
    rows = [sent_by[client] for client in clients]
    moved = None if seen.moved_statistics is None else seen.moved_statistics[rows]
    others = other_counts(job, seen, clients) if job.observer.sees_sums else None
    return Answers(np.array(clients), seen.messages[rows], counts, moved, others)


def label_counts(job: Job, view: RoundView, clients: Iterable[int]) -> Ints:
    labels, classes = job.scenario.labels.codes, len(job.scenario.labels.classes)
    return np.stack(
        [np.bincount(labels[job.clients.rows(view, c)], minlength=classes) for c in clients]
    )


def other_counts(job: Job, view: RoundView, clients: Iterable[int]) -> Floats:
    """Count, for each of these clients, the labels in the rest of the sum, as they are weighed."""
    honest = [client for client in view.clients if client != job.observer.own_client]
    counts = label_counts(job, view, honest).astype(float)
    if job.plan.by_size:
        sizes = np.array([len(rows) for rows in job.scenario.partitions])
        counts *= sizes[honest, None] / sizes[list(view.clients)].mean()
    others: Floats = counts.sum(axis=0) - counts[np.searchsorted(honest, list(clients))]
    return others


def above_average(estimates: Estimates, sizes: Sequence[int] | Ints) -> tuple[Floats, Floats]:
    """Return real clients' shares less the population's: by the attacker, and by labels alone.

    The population is the clients together, so this also takes out any error common to them all.
    """
    ours, theirs = estimates.shares, estimates.label_only_shares
    return ours - np.average(ours, weights=sizes), theirs - np.average(theirs, weights=sizes)


def settled_shares(estimates: Estimates, sizes: Sequence[int], population: float) -> Floats:
    """Return real clients' shares, believing what the messages add as far as it is no noise."""
    ours, theirs = above_average(estimates, sizes)
    errors = (estimates.shadow_estimates - estimates.shadow_shares).var()
    # The regression has shrunk its estimates already, so this much of their spread is error.
    noise = errors * (1 - errors / max(estimates.shadow_shares.var(), errors, 1e-12))
    by_chance = noise * (1 + 2 * math.sqrt(2 / max(len(sizes) - 1, 1)))
    trust = max(0.0, 1 - by_chance / max((ours - theirs).var(), 1e-12))
    return np.clip(population + theirs + trust * (ours - theirs), 0, 1)


def with_rounds_read(leak: F, read: int, rounds: int) -> F:
    """An attack on some of the rounds gives a lower bound, so finding nothing settles nothing."""
    if read == rounds:
        return leak
    return judge(
        leak,
        f"the attacker could afford only {read:,} of the {rounds:,} rounds with this model; name "
        "fewer secrets, or lower --probes or --rounds, or raise --effort",
    )
