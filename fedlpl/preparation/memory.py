"""Estimates a study's memory before it trains, and fits its workers to what the machine has."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

from fedlpl.errors import InputError
from fedlpl.models.catalog import weights_used
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.runtime import memory
from fedlpl.runtime.cluster import default_workers
from fedlpl_record.files import in_units

_CRAWLING_WEIGHTS = 10_000_000
_CRAWLING_USES = 100_000_000  # of weights, by one record
_BYTES_A_WEIGHT = 4
# In copies of the model, from measured peaks. A reply is held as it was made, as it travelled and
# in the round's table. Updates, noise at the server and the whole-run game each copy it again.
_FOR_TRAINING, _FOR_A_REPLY, _FOR_ANOTHER_USE = 12, 3.3, 1.1
_FOR_A_SECRET = 10
_SCRATCH, _PROBES_SCRATCH = 2**26, 2**28  # bytes: attackers cut their work into such pieces
_IDLE_WORKER = 500_000_000  # Python, PyTorch and Ray


@dataclass(frozen=True)
class _Need:
    """Bytes that a run takes: whoever takes part, and for each client of a round."""

    fixed: float
    a_client: float
    clients: int

    @property
    def total(self) -> float:
        return self.fixed + self.clients * self.a_client


def check_memory(prepared: PreparedStudy) -> None:
    """Raise InputError if one run of it cannot fit, even with no worker beside it."""
    need, left = _need(prepared), min(memory.room())
    if need.total <= left:
        return
    remedy = "use a smaller --model, or a machine with more memory"
    if (fitting := int(0.9 * (left - need.fixed) / need.a_client)) >= 2:
        flag = "--clients-per-round" if prepared.study.clients_per_round else "--clients"
        sample = f" (or pass --clients-per-round {fitting:,})" * (flag == "--clients")
        remedy = f"lower {flag} to {fitting:,}{sample}, or use a smaller --model"
    elif _secrets(prepared) > 1:
        remedy = f"name fewer secrets in --sensitive, or {remedy}"
    raise InputError(
        f"{need.clients:,} clients a round with a model of {_weights(prepared):,} weights need "
        f"about {in_units(need.total)} of memory, and {in_units(left)} is free here; {remedy}"
    )


def client_workers(prepared: PreparedStudy) -> int | None:
    """Return how many workers fit beside the server, to compute its clients' messages."""
    check_memory(prepared)
    need = _need(prepared)
    each = _IDLE_WORKER + _FOR_TRAINING * _BYTES_A_WEIGHT * _weights(prepared)
    return _fitted(prepared, (memory.room().together - need.total) / each)


def run_workers(*prepared_studies: PreparedStudy) -> int | None:
    """Return how many workers fit if each may do a whole run of any of these."""
    largest = max(prepared_studies, key=lambda prepared: _need(prepared).total)
    check_memory(largest)
    return _fitted(largest, memory.room().together / (_IDLE_WORKER + _need(largest).total))


def runs_beside(prepared: PreparedStudy) -> int:
    """Return how many whole runs fit on workers while this process does one."""
    need = _need(prepared).total
    return math.floor((memory.room().together - need) / (_IDLE_WORKER + need))


def in_transit(prepared: PreparedStudy) -> int:
    """Return the bytes on their way at once: the records, and a round's messages and states."""
    records = sum(each.nbytes for each in prepared.data.records.tensors().values())
    return records + _BYTES_A_WEIGHT * _weights(prepared) * (2 + 3 * prepared.study.sampled)


def crawl_notices(prepared: PreparedStudy) -> Iterator[str]:
    """Warn of a model so large that attacking it will be slow."""
    if _secrets(prepared) and (weights := _weights(prepared)) >= _CRAWLING_WEIGHTS:
        yield (
            f"the model has {weights:,} weights, and the attacker's work grows with them, so this "
            "will be slow; lower --rounds, name fewer secrets, or try a smaller --model first"
        )
    elif (
        _secrets(prepared) and weights_used(prepared.model, prepared.data.records) >= _CRAWLING_USES
    ):
        yield (
            "every token of every probe passes through the whole model, so this will be slow on a "
            "CPU; lower --rounds, --probes or --max-tokens first"
        )


def _fitted(prepared: PreparedStudy, fitting: float) -> int | None:
    """Return `--workers`, lowered if need be. Their number changes no result."""
    study, most = prepared.study, max(math.floor(fitting), 1)
    if study.engine != "ray" or study.ray_address or most >= (study.workers or default_workers()):
        return study.workers
    logging.getLogger("fedlpl").warning(
        "note: memory is short, so this runs with --workers %d", most
    )
    return most


def _need(prepared: PreparedStudy) -> _Need:
    plan, model = prepared.plan, _BYTES_A_WEIGHT * _weights(prepared)
    fixed = _FOR_TRAINING * model
    if prepared.game.secrets and not plan.per_record:
        fixed += _SCRATCH + _FOR_A_SECRET * len(prepared.game.secrets) * model
    if prepared.probes.secrets:
        fixed += _PROBES_SCRATCH + _FOR_A_SECRET * len(prepared.probes.secrets) * model
    # What clients keep lasts, so all of them hold it, and so do the probes and the shadows.
    kept = model * any(each.is_stateful for each in prepared.defenses.values())
    kept += _BYTES_A_WEIGHT * len(prepared.local.weights) if prepared.local else 0
    fixed += kept * (2 * plan.clients + 2 * prepared.study.probes * bool(prepared.probes.secrets))
    noised = any(x.at_server.server_noise(plan) for x in prepared.defenses.values())
    uses = sum(map(bool, (plan.sharing.local_steps, noised, prepared.probes.secrets)))
    return _Need(fixed, (_FOR_A_REPLY + _FOR_ANOTHER_USE * uses) * model, prepared.study.sampled)


def _weights(prepared: PreparedStudy) -> int:
    return sum(parameter.numel() for parameter in prepared.model.parameters())


def _secrets(prepared: PreparedStudy) -> int:
    return max(len(prepared.game.secrets), len(prepared.probes.secrets))
