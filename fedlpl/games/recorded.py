"""Sets the property attacker on the updates of a user's app, with a control among them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from fedlpl.attacks.property.control import planted_pair
from fedlpl.attacks.property.inference import Effort, PropertyInference
from fedlpl.attacks.property.knowledge import Auxiliary, Population, PropertyKnowledge
from fedlpl.attacks.property.priors import Batching
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.defenses.base import NoDefense
from fedlpl.models.network import Records
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import Question, RoundView
from fedlpl.sources.app.model import CPU, Fit
from fedlpl.sources.app.rounds import Round
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol
from fedlpl.training.surrogate import BATCH_SIZE, Imitator, Skewed

# The most records in a shadow client, and all that the shadows of one property and fold train on.
_FOR_TABLES = 1000, 120_000
_FOR_OTHER_INPUTS = 100, 12_000
_MIN_SHADOWS, _MAX_SHADOWS = 60, 400
_MAX_REHEARSALS = 30
_CONTROL_PAIRS = 20


@dataclass(frozen=True)
class Budget:
    """A client of more records than `most` is imitated by fewer, each used `stretch` times."""

    sizes: tuple[int, ...]
    stretch: float
    effort: Effort

    @property
    def typical(self) -> int:
        return int(np.median(self.sizes))

    def shrunk(self, label_counts: Floats | Ints) -> Ints:
        """Whole counts with the right sum. Rounded one by one, those of many labels all vanish."""
        running = np.round(np.cumsum(label_counts) / self.stretch).astype(np.int64)
        return np.diff(running, prepend=0)


@dataclass(frozen=True)
class Answers:
    """`log_odds` has one for each real update, in the order that they were shown."""

    log_odds: Floats
    learners: list[str]
    control_auc: float
    control_updates: int


def budget(sizes: list[int], records: Records, rounds: int) -> Budget:
    most, in_all = _FOR_TABLES if records.inputs.dim() == 2 else _FOR_OTHER_INPUTS
    typical = float(np.median(sizes))
    stretch = max(1.0, typical / most)
    shrunk = tuple(min(math.ceil(size / stretch), 2 * most) for size in sizes)
    stride = math.ceil(rounds / _MAX_REHEARSALS)
    shadows = min(max(in_all / typical, _MIN_SHADOWS), _MAX_SHADOWS)
    pool = min(max(5 * max(shrunk), 160), 3 * most)
    return Budget(shrunk, stretch, Effort(pool, stride, math.ceil(shadows * stride / rounds)))


def population_of(labels: Ints, holds: Bools, classes: int) -> Population:
    """One stratum for all: how the clients differ is the secret."""
    counts = [np.bincount(own * classes + labels, minlength=2 * classes) for own in holds]
    return Population(
        frequencies=np.reshape(counts, (1, -1, 2, classes)) / len(labels),
        stratum_of_client=np.zeros(1, dtype=np.int64),
        prevalence=holds.mean(axis=1),
        players=[np.zeros(1, dtype=np.int64) for _ in holds],
    )


def with_label_mixes(population: Population, mixes: Floats) -> Population:
    """A stratum for each mix of labels, in which a label's records are as in the population.

    Real clients differ in their labels for reasons of their own. Shadows that did not would teach
    the attacker to take such a difference for the property.
    """
    joint = population.frequencies[0]
    by_label = joint.sum(axis=1, keepdims=True)
    given = np.divide(joint, by_label, out=np.full(joint.shape, 0.5), where=by_label > 0)
    strata = np.arange(len(mixes))
    frequencies = given * mixes[:, None, None]
    return Population(frequencies, strata, population.prevalence, [strata for _ in joint])


class AppAttacker:
    """The control's clients are made of `spare` rows, which the attacker never learns from."""

    def __init__(
        self,
        model: nn.Sequential,
        fit: Fit,
        spend: Budget,
        auxiliary: Auxiliary,
        spare: Ints,
        population: Population,
        mixes: Floats,
        told_labels: bool,
        rounds: int,
        most_senders: int,
        seed: int,
    ) -> None:
        self._fit, self._spend, self._auxiliary, self._spare = fit, spend, auxiliary, spare
        self._rounds, self._seed, self._number = rounds, seed, 0
        self._classes, self._properties = population.frequencies.shape[-1], len(auxiliary.holds)
        self._mixes = mixes
        most_rows = most_senders + 2 * _CONTROL_PAIRS * self._properties
        strata = np.tile(np.arange(len(mixes)), most_rows)  # as `_client` numbers them
        knowledge = PropertyKnowledge(
            protocol=Protocol(model, NoDefense(), "gradients", 1.0),
            game=Skewed(spend.sizes),
            batching=Batching(BATCH_SIZE),
            rounds=rounds,
            message_noise=fit.imitation.noise / fit.scale,
            observer=Observer(),
            other_clients=0,
            population=replace(with_label_mixes(population, mixes), stratum_of_client=strata),
            auxiliary=auxiliary,
            seed=seed,
            device=CPU,
            told_labels=told_labels,
        )
        imitator = Imitator(knowledge, fit.imitation, fit.scale)
        self._attack = PropertyInference(knowledge, imitator, spend.effort)
        # For each property and question: a control's secret, or None for a real update.
        self._asked: list[list[bool | None]] = [[] for _ in range(self._properties)]

    def observe(self, sent: Round, label_counts: dict[int, Floats | Ints]) -> None:
        """Attacks the updates of the nodes in `label_counts`, in its order."""
        self._number += 1
        messages = [sent.updates[sent.nodes.index(node)] for node in label_counts]
        questions, clients = [], []
        for row, counts in enumerate(label_counts.values()):
            shrunk = self._spend.shrunk(counts)
            clients.append(self._client(row, shrunk))
            for index, asked in enumerate(self._asked):
                questions.append(Question(clients[-1], index, shrunk))
                asked.append(None)
        rng = numpy_rng(self._seed, "control", self._number)
        for index in [*range(self._properties)] * self._control_pairs():
            for secret, records in enumerate(self._pair(index, rng)):
                counts = np.bincount(records.labels.numpy(), minlength=self._classes)
                clients.append(self._client(len(clients), counts))
                questions.append(Question(clients[-1], index, counts))
                self._asked[index].append(bool(secret))
                seed = int(rng.integers(2**31))
                messages.append(self._fit.imitation.update(sent.weights, records, seed))
        stacked = torch.stack(messages) / self._fit.scale if messages else sent.updates[:0]
        view = RoundView(self._number, sent.weights, tuple(clients), stacked, sent.weights)
        self._attack.observe(view, questions)

    def answers(self, index: int) -> Answers:
        guesses, asked = self._attack.guess(index), self._asked[index]
        real = np.array([secret is None for secret in asked])
        secrets = [secret for secret in asked if secret is not None]
        auc = float(roc_auc_score(secrets, guesses.log_odds[~real]))
        return Answers(guesses.log_odds[real], guesses.learners, auc, len(secrets))

    def _client(self, row: int, counts: Ints) -> int:
        """A number of its own for this row, which also names the nearest mix of labels."""
        apart = np.abs(self._mixes - counts / max(counts.sum(), 1)).sum(axis=1)
        return row * len(self._mixes) + int(apart.argmin())

    def _control_pairs(self) -> int:
        """This round's part of them, so that they spread evenly over the run."""
        before, after = (min(n, self._rounds) for n in (self._number - 1, self._number))
        return math.ceil(_CONTROL_PAIRS * after / self._rounds) - math.ceil(
            _CONTROL_PAIRS * before / self._rounds
        )

    def _pair(self, index: int, rng: np.random.Generator) -> list[Records]:
        records, holds = self._auxiliary.records, self._auxiliary.holds[index]
        pair = planted_pair(records.labels.numpy(), holds, self._spare, self._spend.typical, rng)
        return [records.subset(rows) for rows in pair]
