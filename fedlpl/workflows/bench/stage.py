"""The federation at one stage of training: what its clients send, and what lies behind that."""

import copy
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from fedlpl.attacks.base import Attack
from fedlpl.attacks.inversion.client_model import ClientModel
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.common.arrays import Ints
from fedlpl.data.encoding import Category
from fedlpl.defenses.base import Defense
from fedlpl.defenses.turn import State
from fedlpl.federation.client import Clients
from fedlpl.federation.probe import Probe, probing
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Releases
from fedlpl.modalities.spaces import Images, Space, Table
from fedlpl.models.network import Network, Records
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.runtime.workers import LocalWorkers
from fedlpl.training.step import Protocol
from fedlpl.workflows.pipeline import Job, job_for, live

_CPU = torch.device("cpu")
_NEVER_REACHED = 10**7  # a round


class Checkpoint(BaseModel):
    """A trained model and its clients' states, as a NumPy archive that holds no objects."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    archive: bytes
    accuracy: float

    @classmethod
    def after_training(cls, scenario: Scenario) -> Self:
        done = live(LocalWorkers(scenario.study.timeout))(
            _job(scenario.unstaged()), lambda view: None
        )
        tensors = {"weights": done.weights, "statistics": done.statistics}
        for client, state in enumerate(done.states):
            tensors |= {f"{client} {name}": tensor for name, tensor in state.items()}
        file = io.BytesIO()
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        np.savez(file, **arrays)  # type: ignore[arg-type]
        return cls(archive=file.getvalue(), accuracy=done.curve[-1].accuracy)

    def restored(self, model: nn.Sequential, clients: int) -> tuple[nn.Sequential, list[State]]:
        with np.load(io.BytesIO(self.archive), allow_pickle=False) as arrays:
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        network = Network(model, _CPU)
        network.load(tensors.pop("weights"), tensors.pop("statistics"))
        states: list[State] = [{} for _ in range(clients)]
        for key, tensor in tensors.items():
            client, _, name = key.partition(" ")
            states[int(client)][name] = tensor
        return network.module, states


@dataclass(frozen=True)
class Sent:
    """`rows` are the truth, which no attack is given."""

    message: Tensor
    senders: list[int]
    rows: Ints


@dataclass(frozen=True)
class Stage:
    scenario: Scenario
    clients: Clients
    probe: Probe
    known: MessageKnowledge

    def sent(self, trial: int) -> Sent:
        """Clients take turns. Every trial has a round, and so a batch and noise, of its own."""
        able, protocol = attacked_clients(self.scenario), self.clients.protocol
        senders = able if self.known.senders > 1 else [able[trial % len(able)]]
        if releases := self.clients.releases:
            rows = releases.of(senders[0], trial)
            return Sent(self.probe.activations(senders[0], trial), senders, rows)
        number = self.scenario.plan.rounds + 1 + trial
        while not len(rows := self._rows(senders, number)):  # a Poisson batch can be empty
            number += _NEVER_REACHED
        if protocol.share == "activations":
            return Sent(self.probe.activations(senders[0], number), senders, rows)
        scale = self.known.steps * (protocol.learning_rate if protocol.share == "updates" else 1)
        mean = torch.stack(self.probe.training(senders, number)).mean(dim=0)
        return Sent(mean / scale, senders, rows)

    def _rows(self, senders: list[int], number: int) -> Ints:
        return np.concatenate([self.clients.schedule.draw(each, number).rows for each in senders])


@contextmanager
def staged(
    scenario: Scenario, attack: Attack, checkpoint: Checkpoint | None, trials: int
) -> Iterator[Stage]:
    """Ready for trials below `trials`."""
    job = _job(scenario)
    scenario, protocol = job.scenario, job.clients.protocol
    states: list[State] = []
    if checkpoint:
        model, states = checkpoint.restored(protocol.model, scenario.plan.clients)
        protocol = replace(protocol, model=model)
    known = _briefing(scenario, protocol)
    if attack.malicious:
        protocol = replace(protocol, model=attack.tampered(copy.deepcopy(protocol.model), known))
    releases = _releases(scenario, trials) if scenario.releases else None
    clients = replace(job.clients, protocol=protocol, releases=releases)
    with probing(clients, states, scenario.study.timeout) as probe:
        yield Stage(
            scenario, clients, probe, replace(known, protocol=protocol, eraser=probe.eraser)
        )


def attacked_clients(scenario: Scenario) -> list[int]:
    """All that are in a sum. Otherwise those that can fill a batch, as the attacker expects."""
    full = [c for c, rows in enumerate(scenario.partitions) if len(rows) > scenario.plan.batch_size]
    sums = _defense(scenario).hides_single_messages
    return list(range(scenario.plan.clients)) if sums and full else full


def records_in_a_message(scenario: Scenario) -> int:
    return scenario.plan.batch_size * scenario.plan.steps * _senders(scenario)


def granted(scenario: Scenario) -> frozenset[str]:
    """What the threat model lets an attack count on."""
    example = scenario.records.take(np.arange(1), _CPU).inputs[0]
    facts = {
        "gradients": scenario.plan.share != "activations",
        "activations": scenario.plan.share == "activations",
        "table": scenario.dataset.images is None,
        "dense input": ClientModel(scenario.model, example).starts_dense,
        "single messages": _senders(scenario) == 1,
    }
    return frozenset(need for need, holds in facts.items() if holds)


def _defense(scenario: Scenario) -> Defense:
    (defense,) = scenario.defenses.values()
    return defense


def _senders(scenario: Scenario) -> int:
    return scenario.plan.clients if _defense(scenario).hides_single_messages else 1


def _job(scenario: Scenario) -> Job:
    (spec,) = scenario.defenses
    return job_for(scenario, spec)


def _briefing(scenario: Scenario, protocol: Protocol) -> MessageKnowledge:
    seed = scenario.study.seed
    own = scenario.records.subset(numpy_rng(seed, "own rows").permutation(scenario.split.attacker))
    return MessageKnowledge(
        protocol=protocol,
        space=_space(scenario, own),
        own=own,
        classes=len(scenario.labels.classes),
        batch_size=scenario.plan.batch_size,
        seed=seed,
        device=scenario.device,
        steps=scenario.plan.steps,
        senders=_senders(scenario),
    )


def _space(scenario: Scenario, own: Records) -> Space:
    """A number's bounds come from the attacker's own rows."""
    device = scenario.device
    if scenario.encoding is None:
        shades = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1)
        black, white = Records(shades, torch.zeros(2)).take(np.arange(2), device).inputs.flatten()
        return Images(tuple(own.inputs.shape[1:]), black, white)
    columns = scenario.encoding.columns
    widths = [len(x.categories) if isinstance(x, Category) else None for x in columns]
    return Table(widths, own.inputs.amin(dim=0).to(device), own.inputs.amax(dim=0).to(device))


def _releases(scenario: Scenario, trials: int) -> Releases:
    """A part for each trial, of records that the model has never seen."""
    unseen, size = scenario.split.held_out, scenario.plan.batch_size
    draws = (numpy_rng(scenario.study.seed, "released", trial) for trial in range(trials))
    rows = np.concatenate([rng.choice(unseen, size, replace=len(unseen) < size) for rng in draws])
    return Releases([rows] * scenario.plan.clients, size)
