"""How many whole clients an attacker can afford to imitate, and in which rounds.

Work is counted in weights times records, so that it is the same on every machine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from fedlpl.attacks.property.budget import ProbeBudget, ShadowPlan
from fedlpl.attacks.property.clients import GradedClients
from fedlpl.attacks.property.shadows import Family
from fedlpl.common.arrays import Floats, Ints
from fedlpl.core import Source
from fedlpl.modalities.base import Modality
from fedlpl.models.catalog import weights_used
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sources.stretches import can_stretch, last_rounds
from fedlpl.training.step import Trainer
from fedlpl.training.surrogate import BATCH_SIZE
from fedlpl.training.virtual import is_stacked

_HEAVY = 5  # a convolution uses each weight many times
_UNSTACKED = 6_000_000  # what a step costs a client that takes it alone, whatever the model

# For our own clients, whose code the attacker runs.
_WORK = 4.5e10  # for 100 probes: 600 rounds of one batch through a small MLP
_MAX_RECORDS = 300  # in a made-up client
_SHADOWS, _SHADOWS_TO_RANK = 32, 80
_MIN_ROUNDS = 2
_DETAILED_TURNS = 12
_POINTS = 8  # on the curve of the leak against the rounds

# For an app's, which it imitates.
_IMITATION_WORK, _SEARCH_WORK = 1e11, 6e10
_MIN_SHADOWS, _MAX_SHADOWS = 64, 600
_MIN_SEARCH = 100  # passes, which try the optimizers
_MIN_TURNS, _USUAL_TURNS, _MAX_TURNS = 2, 4, 12
_IN_SUMS = 100  # shadows and controls
_MAX_EPISODES = 1200
_MAX_ROUNDS, _MAX_HEAVY_ROUNDS = 300, 30


def step_work(weights: int, batch_size: int, modality: Modality[Any], stacked: bool = False) -> int:
    """Return what one step of one client costs."""
    work = weights * max(batch_size, 32) * (_HEAVY if modality.heavy else 1)
    return work if stacked else work + _UNSTACKED


def simulation_plan(source: Source, probes: int, ranks_clients: bool) -> ShadowPlan:
    """Spread the affordable rounds evenly. About twelve of each client's are read in detail.

    The budget is for one secret's probes, so that naming another costs none of their rounds.
    """
    known, plan, data = source.knowledge, source.knowledge.plan, source.truth.data
    weights = weights_used(known.protocol.model, data.records)
    stacked = is_stacked(Trainer(known.protocol, torch.device("cpu")), data.records)
    step = step_work(weights, known.batching.size, data.modality, stacked)
    a_round = step * plan.steps * max(probes * plan.senders / plan.clients, 25)
    every = range(1, plan.rounds + 1)
    rounds = affordable = _spread(every, max(_MIN_ROUNDS, int(known.effort * _WORK / a_round)))
    turns = len(rounds) * plan.turns / plan.rounds
    detailed = rounds[:: max(1, int(turns / _DETAILED_TURNS))]
    stretched, noisy = False, known.is_noised(activations=False)
    if not ranks_clients and can_stretch(known, stacked):
        last = last_rounds(plan.rounds, plan.turns, known.effort)
        whole = (
            [] if known.is_drowned else _spread(last, _DETAILED_TURNS * plan.rounds / plan.turns)
        )
        # One that is read in detail is a stretch by itself, with its own noise.
        last = sorted({*last, *(number - 1 for number in whole if number > 1)})
        if stretched := len(last) < len(affordable):
            rounds, detailed = last, whole
    read = every if ranks_clients and not data.modality.heavy else sorted({*affordable, *rounds})
    ends = [
        rounds[at - 1]
        for at in np.unique(np.geomspace(1, len(rounds), _POINTS).round().astype(int))
    ]
    attends = np.flatnonzero(source.truth.schedule.attendance.turns(plan.rounds)).tolist()
    honest = [client for client in attends if client != known.observer.own_client] or [0]
    # Shadows are like the real clients in what the attacker is told: their sizes and labels.
    labels = (np.bincount(data.labels.codes[rows], None, data.classes) for rows in data.partitions)
    mixes = np.stack([counts / counts.sum() for counts in labels])
    room = selection.ROOM if (selection := known.protocol.selection) else 1
    graded = GradedClients([room * min(size, _MAX_RECORDS) for size in known.client_sizes], mixes)
    most = room * min(_MAX_RECORDS, int(np.median(known.client_sizes)))
    return ShadowPlan(
        family=Family(graded, _SHADOWS_TO_RANK if ranks_clients else _SHADOWS),
        rounds=rounds,
        real_rounds=read,
        detailed=set(detailed),
        ends=ends,
        stand_ins=numpy_rng(known.seed, "stand-ins").permutation(honest),
        probes=ProbeBudget(room * plan.batch_size, most, None, None, range(len(ends))),
        stretched=stretched,
        noisy=stretched and noisy,
    )


@dataclass(frozen=True)
class ImitationBudget:
    """What imitating an app's clients costs.

    A client of very many records is imitated by fewer, each used `stretch` times. `sizes` are
    those smaller numbers, for each real update.
    """

    sizes: tuple[int, ...]
    stretch: float
    step_work: float
    heavy: bool
    most_shadows: int

    @classmethod
    def of(
        cls, sizes: list[int], modality: Modality[Any], weights: int, faint: bool = False
    ) -> Self:
        """Where a property is known to leave only a `faint` mark, there may be more shadows."""
        most = modality.surrogate_records
        stretch = max(1.0, float(np.median(sizes)) / most)
        shrunk = tuple(min(math.ceil(size / stretch), 2 * most) for size in sizes)
        work, shadows = step_work(weights, BATCH_SIZE, modality), _MAX_SHADOWS * (3 if faint else 1)
        return cls(shrunk, stretch, work, modality.heavy, shadows)

    @property
    def typical(self) -> int:
        """How many records imitate a typical client."""
        return int(np.median(self.sizes))

    @property
    def records(self) -> int:
        """How many a typical client really has."""
        return round(self.typical * self.stretch)

    @property
    def updates_to_search(self) -> float:
        """How many passes over a client's records the search for its recipe may take."""
        return max(
            _SEARCH_WORK / self.step_work / math.ceil(self.records / BATCH_SIZE), _MIN_SEARCH
        )

    def shrunk(self, label_counts: Floats | Ints) -> Ints:
        """Return whole counts with the right sum. Rounded one by one, small ones would vanish."""
        running = np.round(np.cumsum(label_counts) / self.stretch).astype(np.int64)
        return np.diff(running, prepend=0)

    def affordable(
        self, source: Source, numbers: Sequence[int], steps: int, attendance: float
    ) -> tuple[int, list[int], list[int]]:
        """Return how many shadows answer which of these rounds, and in which real ones are read.

        A client takes so many local `steps`, and `attendance` is the share of them in a round.
        """
        by_round, more = source.truth.by_round, max(source.knowledge.effort, 1)
        updates = _IMITATION_WORK / self.step_work / steps
        most = more * (_MAX_HEAVY_ROUNDS if self.heavy or by_round else _MAX_ROUNDS)
        if by_round:
            updates = min(updates, _MAX_EPISODES)
            rounds = _spread(numbers, min(more * max(updates / _MIN_SHADOWS * 2, _MIN_TURNS), most))
            shadows = np.clip(more * updates / len(rounds), _MIN_SHADOWS / 2, _MAX_SHADOWS)
            return int(shadows), rounds, rounds
        if source.knowledge.observer.sees_sums:  # only many rounds undo them; shadows teach little
            shadows, count = _MIN_SHADOWS // 2, max(updates / _IN_SUMS / attendance, _MIN_TURNS)
        else:
            turns = min(len(numbers) * attendance, _USUAL_TURNS)
            shadows = np.clip(updates / turns, _MIN_SHADOWS, self.most_shadows)
            count = np.clip(updates / shadows, _MIN_TURNS, _MAX_TURNS) / attendance
        rounds = _spread(numbers, min(more * count, most))
        return int(shadows), rounds, sorted({*rounds, *_spread(numbers, most)})


def _spread(numbers: Sequence[int], count: float) -> list[int]:
    """Return about so many of the rounds, evenly apart, with the first and the last."""
    places = np.linspace(1, len(numbers), round(min(count, len(numbers)))).round().astype(int)
    return [numbers[place - 1] for place in np.unique(places)]
