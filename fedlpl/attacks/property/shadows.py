"""Shadows: the attacker plays the victims on its own records, through the same code and defense."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedlpl.attacks.property.clients import ClientPrior, Stock, odds_tilt
from fedlpl.attacks.property.features import ShadowTrials, Trial
from fedlpl.attacks.property.knowledge import (
    FOLDS,
    AttackRound,
    Pool,
    PropertyKnowledge,
    ShadowBatch,
)
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.turn import State, Step
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.sharing.view import RoundView
from fedlpl.training.virtual import Answers, VirtualClients, answer

_FOR_A_MEAN = 32  # shadows
_FEWEST, _FEWEST_THOROUGH = 16, 64  # shadow clients, however low the effort
_FEWEST_BATCHES = 2  # a round, for each property and fold
_LEAST_WORTH = 10.0  # trials; or on a small table even a flawless learner could not be believed


@dataclass(frozen=True)
class Family:
    """Victims of one kind, which the attacker imitates by shadows and is then asked about.

    Attributes:
        prior: How clients of this kind differ. Without one the victims are single batches, drawn
            by the prior in the attacker's knowledge.
        shadows: At the usual effort, how many clients it makes; or how many batches a round, for
            each property and fold.
        thorough: Whether there are hundreds of clients, enough to teach a learner on every weight.
    """

    prior: ClientPrior | None
    shadows: int
    thorough: bool = False

    def properties(self, count: int) -> list[int]:
        """Return those of so many properties in which the victims differ."""
        return list((self.prior and self.prior.properties) or range(count))

    def tilt(self, rates: Floats) -> Floats:
        """Return how a change of share spreads over the labels, from P(property | label)."""
        return self.prior.tilt(rates) if self.prior else odds_tilt(rates)


class Shadows(Stateful, ABC):
    """A family's shadows. Shadow i draws its records from fold `folds[i]` of the attacker's.

    Attributes:
        labels_differ: Whether their labels say anything of their shares.
    """

    folds: Ints
    labels_differ = True

    @property
    @abstractmethod
    def state(self) -> State:
        """What a client keeps between rounds, such as a censoring defense's heads."""

    @abstractmethod
    def answers(
        self, round: AttackRound, projection: Projection | None
    ) -> Iterator[tuple[Answers, Bools]]:
        """Yield their answers to a round, and for each whether it is part of a trial."""

    @abstractmethod
    def trials(self, index: int, lasting: Sequence[Sequence[int]] = ()) -> ShadowTrials:
        """Return their trials about this property."""

    def center(self, features: Floats) -> Floats | float:
        """Return what to take off all [message, feature] of a round, given the shadows'."""
        return 0.0

    def keep_up(self, view: RoundView) -> None:
        """Bring `state` to the end of this round, whether or not any shadow answered it."""


class ClientShadows(Shadows):
    """Shadow clients, which hold the same records throughout a run and take real ones' turns."""

    STATE = ("_clients",)

    def __init__(
        self, knowledge: PropertyKnowledge, family: Family, place: int, at_least: int
    ) -> None:
        assert family.prior is not None
        auxiliary, records = knowledge.auxiliary, knowledge.auxiliary.records
        stock = Stock(records.labels.numpy(), auxiliary.holds, auxiliary.units, knowledge.classes)
        rng, every = numpy_rng(knowledge.seed, "shadow clients", place), range(len(stock.holds))
        usual = max(family.shadows, at_least)
        fewest = min(usual, _FEWEST_THOROUGH if family.thorough else _FEWEST)
        count = max(round(usual * knowledge.budget.effort), fewest) // FOLDS
        held, rows = list[Ints](), list[Ints]()
        for fold in auxiliary.folds:
            dealt = family.prior.shadows(stock.of(fold, every), records.inputs[fold], count, rng)
            own = kept = [fold[positions] for positions in dealt]
            if selection := knowledge.protocol.selection:
                own, kept = selection.of_made_up(own, records, fold, rng)
            held, rows = held + own, rows + kept
        self.folds = np.arange(len(rows)) * FOLDS // len(rows)
        self.labels_differ, self._thorough = family.prior.labels_differ, family.thorough
        self._shares = np.stack([stock.holds[:, each].mean(axis=1) for each in held])
        like = np.resize(rng.permutation(knowledge.sizes), len(rows)) if knowledge.sizes else None
        self._clients = VirtualClients(
            knowledge.trainer, records, knowledge.classes, knowledge.batching, rows, like
        )

    @property
    def state(self) -> State:
        return self._clients.states[0]

    def answers(
        self, round: AttackRound, projection: Projection | None
    ) -> Iterator[tuple[Answers, Bools]]:
        """Where the round is read in detail, more answer than have their turn, for `center`."""
        count = len(self.folds)
        present = answering = round.attend(count)
        if projection is None and round.detailed and not self._thorough:
            answering = np.ones(count, dtype=bool)
        elif projection is None and (round.detailed or present.any()):
            answering = present | (np.arange(count) % math.ceil(count / _FOR_A_MEAN) == 0)
        who, draws = np.flatnonzero(answering), round.draws
        # Real clients' shares are measured against these, which must then have as many batches.
        if self.labels_differ and not round.knowledge.drowned:
            who, draws = who.repeat(round.stands_for), 1
        for answers in self._clients.answers(round.view, who, round.rng, projection, draws):
            yield answers, present[answers.who]

    def trials(self, index: int, lasting: Sequence[Sequence[int]] = ()) -> ShadowTrials:
        clients = range(len(self.folds))
        trials: list[Trial] = [(client, periods) for periods in lasting for client in clients]
        owners = np.array([owner for owner, _ in trials])
        return ShadowTrials(trials, self.folds[owners], self._shares[owners, index], len(trials))

    def center(self, features: Floats) -> Floats:
        """Their mean takes out the drift of the weights from round to round."""
        mean: Floats = features.mean(axis=0)
        return mean


class BatchShadows(Shadows):
    """Shadow batches, drawn from a round's sample by the game's own rule. Each is one trial.

    All start from the `state` of one shadow client, which takes a turn in every round.
    """

    STATE = ("folds", "_state", "_rounds", "_about", "_strata", "_secrets", "_shares")

    def __init__(self, knowledge: PropertyKnowledge, family: Family) -> None:
        self._knowledge = knowledge
        self._count = max(math.ceil(family.shadows * knowledge.budget.effort), _FEWEST_BATCHES)
        self._state: State = {}
        self.folds = np.zeros(0, dtype=np.int64)
        self._rounds, self._about, self._strata = list[int](), list[int](), list[int]()
        self._secrets, self._shares = list[bool](), list[float]()

    @property
    def state(self) -> State:
        return self._state

    def answers(
        self, round: AttackRound, projection: Projection | None
    ) -> Iterator[tuple[Answers, Bools]]:
        knowledge, rng = self._knowledge, round.rng
        generator = torch.Generator(knowledge.device).manual_seed(int(rng.integers(2**62)))
        for fold, sample in enumerate(round.samples):
            first = len(self.folds)
            batches = [
                sample.pool.draw(index, stratum, knowledge.prior)
                for index, players in enumerate(knowledge.population.players)
                for stratum in rng.choice(players, self._count)
            ]
            self._remember(round.view.number, fold, batches)
            for answers in answer(
                knowledge.trainer,
                round.view,
                sample.pool.records,
                knowledge.classes,
                [batch.steps for batch in batches],
                [Step(knowledge.batching.size, 1.0, generator, dict(self._state)) for _ in batches],
                projection,
                sample.gradients,
            ):
                yield answers._replace(who=first + answers.who), np.ones(len(answers.who), bool)

    def trials(self, index: int, lasting: Sequence[Sequence[int]] = ()) -> ShadowTrials:
        """A batch's period is its round."""
        owners, knowledge = self._of(index), self._knowledge
        holds, units = knowledge.auxiliary.holds[index], knowledge.auxiliary.units
        holders, others = (len(np.unique(units[side])) for side in (holds, ~holds))
        records = knowledge.batching.size * knowledge.batching.steps
        worth = 1 / (1 / len(owners) + 1 / knowledge.prior.worth(holders, others, records))
        return ShadowTrials(
            [(owner, [self._rounds[owner]]) for owner in owners.tolist()],
            self.folds[owners],
            np.array(self._shares)[owners],
            max(worth, _LEAST_WORTH),
        )

    def secrets_and_strata(self, index: int) -> tuple[Bools, Ints]:
        """Return the secret and the stratum of each trial about this property."""
        owners = self._of(index)
        return np.array(self._secrets)[owners], np.array(self._strata)[owners]

    def keep_up(self, view: RoundView) -> None:
        """Take a turn on a batch like the clients', which is staged unless they take turns."""
        knowledge, players = self._knowledge, self._knowledge.population.players
        if not knowledge.protocol.state_shapes_messages:
            return
        rng = numpy_rng(knowledge.seed, "shadow heads", view.number)
        rows = np.concatenate(knowledge.auxiliary.folds)
        pool = Pool(knowledge, rows, knowledge.budget.pool_size, rng)
        index = int(rng.integers(len(players)))
        if rng.integers(knowledge.other_clients + 1):
            batch = pool.ordinary()
        else:
            batch = pool.draw(index, rng.choice(players[index]), knowledge.prior)
        generator = torch_rng(knowledge.seed, "shadow heads", view.number, device=knowledge.device)
        step = Step(knowledge.batching.size, 1.0, generator, self._state)
        knowledge.trainer.replies(
            view.weights, view.statistics, pool.records, [batch.steps], [step]
        )

    def _of(self, index: int) -> Ints:
        return np.flatnonzero(np.array(self._about) == index)

    def _remember(self, number: int, fold: int, batches: list[ShadowBatch]) -> None:
        self.folds = np.append(self.folds, [fold] * len(batches))
        for batch in batches:
            self._rounds.append(number)
            self._about.append(batch.index)
            self._strata.append(batch.stratum)
            self._secrets.append(batch.secret)
            self._shares.append(batch.share)
