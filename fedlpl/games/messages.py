"""What the games share in which a trial is one message: reconstruction, labels and membership."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.client_model import ClientModel
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.common.arrays import Ints
from fedlpl.defenses.turn import State
from fedlpl.errors import DivergenceError, RunError
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings, Game
from fedlpl.games.threat_model import any_hides_messages
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Trial
from fedlpl.models.catalog import cut_shape
from fedlpl.models.network import Records, token_table, with_weights
from fedlpl.models.pretrained import parts_of
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.sharing.view import RecordView, View

_STEPS_FOR_LOCAL_LAYERS = 200
_NEVER_REACHED = 10**7  # a round


@dataclass(frozen=True)
class Sent:
    """One trial. `rows` are the truth, which no attack is given."""

    trial: int
    message: Tensor
    senders: Sequence[int]
    rows: Ints


class MessageGame(Game):
    def problems(self, scenario: Scenario) -> Iterator[str]:
        if not _attacked_clients(scenario):
            yield "no client holds more records than one message is about; lower --batch-size"

    def turns(self, job: Job) -> Iterator[tuple[int, Sequence[int]]]:
        """Clients take turns. Every trial has a round, and so a batch and noise, of its own."""
        able = _attacked_clients(job.scenario)
        for trial in self.trials:
            senders = able if job.observer.sees_sums else [able[trial % len(able)]]
            number = trial if job.clients.releases else job.plan.rounds + 1 + trial
            while not any(len(job.schedule.draw(each, number).rows) for each in senders):
                number += _NEVER_REACHED  # a Poisson batch can be empty
            yield number, senders


class MessageChallenger(Challenger, ABC):
    """Takes a trial from each message of a view, and scores it at once."""

    def __init__(self, job: Job, attack: MessageAttack, trials: range) -> None:
        self._job, self._attack, self._left = job, attack, list(trials)
        self._scenario, self._trials = job.scenario, trials
        self._weights: Tensor | None = None
        self._scored: list[Trial] = []
        self._rounds: list[int] = []
        self._doubt: str | None = None  # why it would prove nothing to find no leak
        if job.schedule.people is not None and job.plan.records_a_person != 1:
            self._doubt = "our attack expects batches of records, and these are of whole people"

    def wants(self, view: View) -> bool:
        sharing = self._job.plan.sharing  # split learning sends both kinds
        rows = "activations" in self._attack.needs if sharing.split else sharing.activations
        return bool(view.clients) and isinstance(view, RecordView) == rows

    def observe(self, view: View) -> None:
        messages = 1 if self._job.observer.sees_sums else len(view.clients)
        for _ in range(min(messages, len(self._left))):
            sent = self._sent(view, self._left.pop(0))
            if len(sent.rows):  # a Poisson batch can be empty
                self._rounds.append(view.number)
                self._play(view, sent)

    def _play(self, view: View, sent: Sent) -> None:
        if self._weights is None or not torch.equal(view.weights, self._weights):
            self._weights, self._known = view.weights, self._knowledge(view)
            self._by_size: dict[tuple[int, int], MessageKnowledge] = {}
        if self._job.protocol.surrogate:
            if (size := (len(sent.rows), len(sent.senders))) not in self._by_size:
                self._by_size[size] = sized(self._known, *size)
            self._known = self._by_size[size]
            scale = self._job.protocol.scale / self._known.protocol.scale
            sent = replace(sent, message=sent.message * scale)
        generator = torch_rng(self._known.seed, "attack", sent.trial, device=self._known.device)
        seen = Intercept(sent.message, generator, self._suspects(sent))
        try:
            if not sent.message.isfinite().all():
                raise DivergenceError("the client diverged: its message is not finite")
            guess = _checked(self._attack.guess(seen, self._known), self._shape(), sent.message)
        except RunError as error:
            self._scored.append(Trial(failure=str(error)))
        else:
            self._judge(sent, guess)

    def score(self, against: References) -> Findings:
        return Findings(trials=self._scored, rounds=self._rounds, doubt=self._doubt)

    @abstractmethod
    def _judge(self, sent: Sent, guess: Guess) -> None: ...

    def _shape(self) -> tuple[int, ...] | None:
        """Return the shape that a guess must have."""
        return None

    def _suspects(self, sent: Sent) -> Records | None:
        return None

    def _knowledge(self, view: View) -> MessageKnowledge:
        statistics, eraser = (
            (view.statistics, view.eraser) if isinstance(view, RecordView) else (None, None)
        )
        return replace(knowledge_at(self._job, view.weights, statistics), eraser=eraser)

    def _sent(self, view: View, trial: int) -> Sent:
        job, size = self._job, self._job.plan.batch_size
        rows = [job.clients.rows(view, client) for client in view.clients]
        at = trial % len(rows)
        if isinstance(view, RecordView):
            own = view.messages.split([len(each) for each in rows])[at]
            return Sent(trial, own[:size], view.clients[at : at + 1], rows[at][:size])
        seen = slice(None) if job.observer.sees_sums else slice(at, at + 1)
        sent = view.messages[seen]
        sent = view.weighted(sent, list(range(len(sent)))) if job.observer.sees_sums else sent
        mean = sent.mean(dim=0) / (job.plan.steps * job.protocol.scale)
        return Sent(trial, mean, view.clients[seen], np.concatenate(rows[seen]))


def is_noised(job: Job, activations: bool) -> bool:
    """Say whether noise protects the activations that the attacker gets, or else the gradients."""
    protocol, plan = job.protocol, job.plan
    if protocol.surrogate:
        return protocol.surrogate.noise > 0
    if plan.sharing.activations and not activations:
        return protocol.defense.gradient_noise(plan) > 0
    links = protocol.defense.on_message
    if any(link.message_noise(plan) > 0 or link.relative_variance(plan) > 0 for link in links):
        return True
    return not activations and bool(protocol.defense.on_gradient or job.observer.server_noise)


def message_knowledge(job: Job) -> MessageKnowledge:
    scenario, seed = job.scenario, job.scenario.study.seed
    own = scenario.records.subset(numpy_rng(seed, "own rows").permutation(scenario.split.attacker))
    return MessageKnowledge(
        protocol=job.protocol,
        space=scenario.modality.space(scenario.encoding, own, scenario.device),
        own=own,
        classes=len(scenario.labels.classes),
        batch_size=job.plan.batch_size,
        seed=seed,
        device=scenario.device,
        steps=job.plan.steps,
        senders=_senders(scenario),
        client_records=int(np.median([len(rows) for rows in scenario.partitions])),
        effort=scenario.study.effort,
    )


def knowledge_at(job: Job, weights: Tensor, statistics: Tensor | None = None) -> MessageKnowledge:
    """Return it at these weights. Once training has begun, it fits local layers of its own."""
    model, local = job.protocol.model, job.protocol.recipe.local
    if local and not torch.equal(weights, job.protocol.network(weights.device).weights):
        known, state = message_knowledge(job), State()
        for turn in range(math.ceil(_STEPS_FOR_LOCAL_LAYERS / known.steps)):
            known.shadow(turn, weights=weights, state=state)
        weights = local.own(weights, state)
    return message_knowledge(job.with_model(with_weights(model, weights, statistics)))


def sized(known: MessageKnowledge, records: int, senders: int) -> MessageKnowledge:
    """Return it for an app's message, which is about all of its senders' records.

    A shadow of that size says how many times their mean gradient an update is.
    """
    size, surrogate = max(round(records / senders), 1), known.protocol.surrogate
    assert surrogate is not None
    protocol = replace(known.protocol, surrogate=replace(surrogate, stretch=1.0, noise=0.0))
    known = replace(known, protocol=protocol, batch_size=size, senders=senders, client_records=size)
    (message, own), network = known.shadow(0), known.network
    gradient = sum(network.gradient(network.loss(x)) for x in own.batches(known.device)) / size
    assert isinstance(gradient, Tensor)
    rate = protocol.learning_rate * float(message.norm() / (gradient.norm() + 1e-30)) or 1.0
    return replace(
        known,
        protocol=replace(protocol, learning_rate=rate, surrogate=replace(surrogate, stretch=1.0)),
    )


def granted(scenario: Scenario) -> frozenset[str]:
    """Return what the threat model lets an attack count on."""
    example = scenario.records.take(np.arange(1), torch.device("cpu")).inputs[0]
    facts = {
        "activations": scenario.plan.sharing.activations,
        "gradients": scenario.plan.sharing.split or not scenario.plan.sharing.activations,
        scenario.dataset.modality: True,
        "numbers": (numbers := example.is_floating_point()),
        "dense input": numbers and ClientModel(scenario.model, example).starts_dense,
        "single messages": _senders(scenario) == 1,
    } | ({} if numbers else _of_a_text_model(scenario))
    return frozenset(need for need, holds in facts.items() if holds)


def _of_a_text_model(scenario: Scenario) -> dict[str, bool]:
    model, blank = scenario.model, scenario.records.blank
    kept = scenario.local.weights if scenario.local else ()
    starts = itertools.accumulate((x.numel() for x in model.parameters()), initial=0)
    sent = {
        id(x) for x, start in zip(model.parameters(), starts, strict=False) if start not in kept
    }
    (frame, blocks), table = parts_of(model), token_table(model)
    two_sent = len(blocks) > 1 and all(id(x) in sent for b in blocks[:2] for x in b.parameters())
    shape = cut_shape(model, scenario.cut, blank) if scenario.plan.sharing.activations else ()
    return {
        "trained embedding": id(table) in sent,
        "causal model": bool(frame and frame.causal and two_sent),
        "token states": table is not None and shape[:-1] == blank.shape[1:],
    }


def records_in_a_message(scenario: Scenario) -> int:
    return scenario.plan.batch_size * scenario.plan.steps * _senders(scenario)


def _senders(scenario: Scenario) -> int:
    return scenario.plan.clients if any_hides_messages(scenario) else 1


def _attacked_clients(scenario: Scenario) -> list[int]:
    """All that are in a sum. Otherwise those that can fill a batch, as the attacker expects."""
    full = [c for c, rows in enumerate(scenario.partitions) if len(rows) > scenario.plan.batch_size]
    return list(range(scenario.plan.clients)) if any_hides_messages(scenario) and full else full


def _checked(guess: Guess, shape: tuple[int, ...] | None, message: Tensor) -> Guess:
    """More guesses than records would win by assignment alone."""
    values: object = guess.values
    if not isinstance(values, Tensor):
        raise RunError(f"the attack returned {type(values).__name__}; return a tensor")
    if shape and values.shape != shape:
        raise RunError(f"the attack returned the shape {list(values.shape)}; return {list(shape)}")
    if not values.isfinite().all():
        raise DivergenceError("the attack diverged: its guess is not finite")
    return replace(guess, values=values.detach().to(message))
