"""Stages a federation at fixed weights, so that its messages are of rows that the user chose."""

from dataclasses import dataclass, replace

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.errors import InputError
from fedlpl.federation.base import Federation
from fedlpl.federation.data import FederatedData
from fedlpl.federation.schedule import Draw, Releases, Schedule


@dataclass(frozen=True, kw_only=True)
class _Chosen(Schedule):
    """Its `rows` are [trial, sender, step, record]. The first trial is in round `first`."""

    rows: Ints
    first: int

    def draw(self, client: int, round_number: int) -> Draw:
        by_sender = self.rows[round_number - self.first]
        return Draw(list(by_sender[client % len(by_sender)]), {})


def with_chosen(federation: Federation, rows: Ints) -> Federation:
    """Return it with each trial's message made of the next rows, which the attacker then lacks."""
    plan, data = federation.plan, federation.data
    if rows.max() >= len(data.records):
        raise InputError(
            f"--rows names row {rows.max()}, and the data has rows 0 to {len(data.records) - 1}; "
            "choose among those"
        )
    senders = plan.clients if federation.observer.sees_sums else 1
    if len(rows) % (records := senders * plan.steps * plan.batch_size):
        raise InputError(
            f"--rows names {len(rows)}, and a message holds {records}; name a multiple of that, "
            "or change --batch-size"
        )
    federation = replace(federation, data=_withheld(data, rows))
    if federation.clients.releases:
        return federation.with_clients(releases=Releases([rows] * plan.clients, plan.batch_size))
    shaped = rows.reshape(-1, senders, plan.steps, plan.batch_size)
    schedule = _Chosen(**vars(federation.schedule), rows=shaped, first=plan.rounds + 1)
    return federation.with_clients(schedule=schedule)


def _withheld(data: FederatedData, rows: Ints) -> FederatedData:
    """Take these rows from the attacker, with any others of the same people."""
    own = data.split.attacker
    kept = ~np.isin(data.units[own], data.units[rows])
    folds = [(kept.cumsum() - 1)[fold[kept[fold]]] for fold in data.attacker_folds]
    if not all(map(len, folds)):
        raise InputError("--rows leaves the attacker too few records of its own; name fewer")
    return replace(data, split=replace(data.split, attacker=own[kept]), attacker_folds=folds)
