"""Made-up clients that answer an app's recorded weights, from records kept from the attacker."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.property.clients import Design, Stock, planted_pair
from fedlpl.attacks.property.knowledge import FOLDS
from fedlpl.common.arrays import Bools, Ints
from fedlpl.federation.job import Job
from fedlpl.games.probes import SHARE
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import Answers, VirtualClients

_CONTROL_PAIRS = 20
_APART = 24  # probes whose records the spare ones should suffice for, so that a verdict has power
_MIN_RECORDS = 16


@dataclass(frozen=True)
class Staged:
    """Clients with the same labels, which have one property in half their records or in none."""

    owners: range
    rows: list[Ints]
    secrets: Bools


def in_a_sum(who: Ints, total: Tensor, counts: Ints) -> Answers:
    """Return the answers of clients in one sum, of which `total` has a copy for each."""
    return Answers(who, total, counts, None, (counts.sum(axis=0) - counts).astype(float))


class MadeUpClients:
    """For each property, `controls` as large as real clients, and `probes` that share few records.

    They are numbered from `first`, and each takes the turns of one real client.
    """

    def __init__(self, job: Job, size: int, probes: int, first: int) -> None:
        scenario, self._first, self._job = job.scenario, first, job
        self._rows: list[Ints] = []
        self._rng = rng = numpy_rng(scenario.study.seed, "made-up clients")
        labels, spare = scenario.labels.codes, scenario.attacker_folds[FOLDS]
        classes = len(scenario.labels.classes)
        self.controls, self.probes = list[Staged](), list[Staged | None]()
        for holds in scenario.holds:
            pairs = [planted_pair(labels, holds, spare, size, rng) for _ in range(_CONTROL_PAIRS)]
            rows = [each for pair in pairs for each in pair]
            self.controls.append(self._add(rows, np.arange(len(rows)) % 2 == 1))
            stock = Stock(labels[spare], holds[None, spare], spare, classes)
            self.probes.append(self._probes(stock, probes, size) if probes else None)
        # A small probe goes through its records again, to take as many steps as a real client.
        full = [np.resize(rows, size) for rows in self._rows]
        trainer = Trainer(job.protocol, scenario.device)
        self._clients = VirtualClients(
            trainer, scenario.records, classes, job.schedule.batching, full
        )
        self._places = np.resize(rng.permutation(job.plan.clients), len(full))

    def answers(self, view: RoundView, everyone: bool) -> Iterator[Answers]:
        """Yield the answers of those whose real client has its turn, or of `everyone`."""
        present = np.flatnonzero(np.isin(self._places, view.clients) | everyone)
        for each in self._clients.answers(view, present, self._rng):
            yield each._replace(who=each.who + self._first)

    def sums(self, view: RoundView) -> Iterator[Answers]:
        """Yield the sums of made-up federations, in which the same places take part as in the real.

        No real client's part of a sum is known, so none can be replaced by a made-up one.
        """
        clients = self._job.plan.clients
        for staged in filter(None, (*self.controls, *self.probes)):
            order = numpy_rng(0, "federations").permutation(staged.owners) - self._first
            for start in range(0, len(order), clients):
                who = np.resize(np.roll(order, -start), clients)[list(view.clients)]
                each = list(self._clients.answers(view, who, self._rng))
                total = torch.cat([x.messages for x in each]).sum(dim=0).expand(len(who), -1)
                yield in_a_sum(
                    who + self._first, total, np.vstack([x.label_counts for x in each]).astype(int)
                )

    def _probes(self, stock: Stock, count: int, size: int) -> Staged | None:
        design = Design(stock, count, SHARE, self._rng)
        if not design.coverage or not design.reached[0]:
            return None
        apart = Design(stock, _APART, SHARE, self._rng).capacity(size)
        rows = [stock.units[x] for x in design.clients(min(max(apart, _MIN_RECORDS), size))]
        return self._add(rows, design.secrets[:, 0])

    def _add(self, rows: list[Ints], secrets: Bools) -> Staged:
        start = self._first + len(self._rows)
        self._rows += rows
        return Staged(range(start, start + len(rows)), rows, secrets)
