"""The parts of one measurement: a source of rounds, and the games that are played on it.

`measure.py` puts them together. The attacker's part is `attacks/base.py`, and what it may know is
`attacks/threat_model.py`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property.budget import ShadowPlan
from fedlpl.attacks.threat_model import Knowledge
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.data.bins import rules_for
from fedlpl.data.dataset import Dataset
from fedlpl.data.properties import Property, parse_property
from fedlpl.defenses.plan import Plan
from fedlpl.federation.base import Federation, Trained
from fedlpl.federation.bounds import Bounds
from fedlpl.federation.data import FederatedData
from fedlpl.federation.schedule import Releases, Schedule
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import TrialLog
from fedlpl.results.base import Part
from fedlpl.results.finding import Finding, Topic
from fedlpl.results.simulation import Unscored
from fedlpl.sharing.view import RecordView, View
from fedlpl.storage.checkpoints import TrainingState
from fedlpl.training.observers import Observer

_MIN_ATTACKER_RECORDS = 4

P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Truth:
    """Which records were behind each message. Games read it, and attacks cannot.

    Attributes:
        known: Whether the clients' records are; a recorded app's need not be.
        by_round: Whether a client holds other records in each round.
        knows_parts: Whether each client's part of a sum is known, though no attacker sees it.
    """

    data: FederatedData
    schedule: Schedule
    releases: Releases | None = None
    known: bool = True
    by_round: bool = False
    knows_parts: bool = True

    @property
    def names(self) -> dict[int, tuple[int, str]]:
        """The clients that a result tells of, each with its id and its name."""
        return {client: (own, str(own)) for client, own in enumerate(self.data.ids)}

    @property
    def probe_rows(self) -> Ints:
        """The rows that probe clients are made of. The attacker holds none of them."""
        return self.data.split.training

    def rows(self, view: View, client: int) -> Ints:
        """Return the records behind this client's part of a view."""
        if self.releases and isinstance(view, RecordView):
            return self.releases.of(client, view.number)
        return self.schedule.draw(client, view.number).rows

    def label_counts(self, view: View, client: int) -> Ints:
        """Return what a property attacker is told of those records: each label's count."""
        return np.bincount(self.data.labels.codes[self.rows(view, client)], None, self.data.classes)

    def size(self, client: int) -> int:
        """Return how many records a client holds."""
        return len(self.data.partitions[client])

    def victims_counts(self, holds: Bools) -> list[tuple[int, int]]:
        """Count each honest client's records with a property, and without."""
        attacker, partitions = self.schedule.attacker, self.data.partitions
        held = (holds[rows] for client, rows in enumerate(partitions) if client != attacker)
        return [(int(each.sum()), int((~each).sum())) for each in held]


class Source(ABC):
    """One run under one defense: its rounds, the attacker's knowledge, the truth and the proofs.

    Attributes:
        defense: The defense as the user wrote it.
        caveats: Reasons why an attack that finds nothing here would settle nothing.
        advice: What might make the attack stronger, where a control among its probes fails.
        trained: What the run left, once all its rounds were taken.
        control_aucs: What each attack reached on each control, shared by a study's sources.
    """

    more_trials: ClassVar[str] = "raise --rounds"  # the remedy for too few
    caveats: Sequence[str] = ()
    advice = ""
    trained: Trained

    def __init__(self, defense: str, federation: Federation, effort: float) -> None:
        data, clients, own = federation.data, federation.clients, federation.data.split.attacker
        self.defense, self.federation = defense, federation
        self.truth = Truth(data, clients.schedule, clients.releases)
        self.knowledge = Knowledge(
            protocol=clients.protocol,
            plan=federation.plan,
            batching=clients.schedule.batching,
            observer=federation.observer,
            records=data.records.subset(own),
            units=data.units[own],
            folds=data.attacker_folds,
            classes=data.classes,
            modality=data.dataset.modality,
            space=partial(data.modality.space, data.encoding),
            client_sizes=tuple(map(len, data.partitions)),
            seed=clients.schedule.seed,
            effort=effort,
            device=clients.device,
        )
        self.control_aucs: dict[tuple[bool, type[Attack]], float] = {}

    @abstractmethod
    def rounds(self, start: TrainingState | None = None) -> Generator[View]:
        """Yield all that the server gets, in order: from the first round, or after `start`."""

    @abstractmethod
    def shadow_plan(self, probes: int, ranks_clients: bool) -> ShadowPlan:
        """Return what an attacker that follows whole clients, and so many probes, can afford."""

    def knowing(self, **changes: Any) -> Self:
        """Return it as an attacker sees it whose `Knowledge` differs in these fields."""
        other = copy.copy(self)
        other.knowledge = replace(self.knowledge, **changes)
        return other

    @property
    def local_steps(self) -> int:
        """How many lie behind a typical message."""
        return self.knowledge.plan.steps

    def state(self) -> TrainingState | None:
        """Return where `rounds` could go on after the view that it last yielded, if anywhere."""
        return None

    def control(self, game: "Game") -> "tuple[Source, Game] | None":
        """Return a run and a game in which a sound attacker must find a leak, if there is one."""
        return None

    def obstacles(self, question: "Question") -> Iterator[str]:
        """Say why this question cannot be put to it, with the remedy."""
        knowledge = self.knowledge
        yield from question.game.problems(self.truth, knowledge.plan, knowledge.observer)
        yield from question.attack.unmet(knowledge.granted)

    @cached_property
    def bounds(self) -> Bounds:
        """What is proved of the run. Clients keep some of the accounts, so it must be over."""
        return Bounds(self.federation, self.trained.states)


@dataclass(frozen=True)
class Answer:
    """What one question brought.

    Attributes:
        exhibits: What illustrates the findings, such as a ranking or a rebuilt record.
        trials: The trials behind the findings, where those are means that more trials can join.
        arrays: The fields of a `Recovered`, where the data's records may be shown.
        scoring_seconds: The CPU time that scoring its trials took, which is not the attack's.
    """

    findings: Sequence[Finding] = ()
    exhibits: Sequence[Part] = ()
    notices: Sequence[str] = ()
    trials: TrialLog | None = None
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict, compare=False)
    scoring_seconds: float = field(default=0.0, compare=False)

    def of(self, kind: type[P]) -> list[P]:
        """Return its findings or exhibits of just this kind."""
        return [part for part in (*self.findings, *self.exhibits) if type(part) is kind]


class Challenger(Stateful):
    """One play of a game: it shows each view to an attacker, and scores it against the truth.

    This one attacks nothing. `tests` counts the secrets that it scores, for the intervals.
    """

    tests = 0

    def observe(self, view: View) -> None:
        """Take the next view."""

    def answer(self, against: References) -> Answer:
        """Score the attacker, once the views are over."""
        return Answer()

    def predictions(self) -> tuple[Floats, Ints] | None:
        """Return each label's chance for some rows, if the server cannot use the model as it is."""
        return None

    def representation(self) -> tuple[Floats, Ints] | None:
        """Return some of the activations that the server got, and whose rows they are."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class Game:
    """A secret for an attack to guess, and the rule that scores the guesses.

    Attributes:
        secrets: The attributes in `--sensitive` that it plays for.
        unscored: Those that the data is too scarce to play for.
        trials: The messages to attack, where each is a trial, or the weights are held still.
        span: How many of a client's messages share one secret.
    """

    name: ClassVar[str]
    asks: ClassVar[str]  # it is played by the attacks that find this
    risk: ClassVar[Topic] = "secret"  # that its findings are about
    usage: ClassVar[tuple[str, ...]] = ()  # how --game spells it, if it can
    takes: ClassVar[tuple[str, ...]] = ()  # of the settings that not every game does
    stages: ClassVar[bool] = False  # it changes what the clients train on
    per_record: ClassVar[bool] = False  # clients send records one by one
    whole_run: ClassVar[bool] = False  # a trial is all that one client ever sends
    follows_training: ClassVar[bool] = False  # even a benchmark cannot hold the weights still

    secrets: Sequence[Property] = ()
    unscored: Sequence[Unscored] = ()
    trials: range = field(default=range(20))
    span: int = 1

    @classmethod
    def parse(cls, argument: str | None, batch_size: int | None) -> Self | None:
        """Return the game that `NAME:argument` names, if any. An unplayed one has no size."""
        return cls() if argument is None else None

    @classmethod
    def read_secrets(cls, spec: str, dataset: Dataset) -> list[Property]:
        """Read one item of --sensitive. A secret is yes or no, so each bin is asked about."""
        rules = rules_for(spec, dataset.bins[spec]) if spec in dataset.bins else [spec]
        return [parse_property(rule, dataset) for rule in rules]

    @property
    def lasts(self) -> bool:
        """Whether a trial is more than one message."""
        return self.whole_run or self.span > 1

    @cached_property
    def holds(self) -> Bools:
        """[secret, row]: where each of its secrets is true."""
        return np.array([about.holds for about in self.secrets], dtype=bool)

    def shortage(self, truth: Truth, holds: Bools) -> str | None:
        """Say why there are too few records to play for this property, if there are."""
        if not all(map(sum, zip(*truth.victims_counts(holds), strict=True))):
            return "the clients' records are all alike in it; choose a property that varies"
        folds = (holds[truth.data.split.attacker[fold]] for fold in truth.data.attacker_folds)
        if (fewest := min(min(own.sum(), (~own).sum()) for own in folds)) < _MIN_ATTACKER_RECORDS:
            return (
                f"half of the attacker's records hold only {fewest} of the rarer kind, and it "
                f"needs {_MIN_ATTACKER_RECORDS} to learn from; choose a commoner property"
            )
        return None

    def problems(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        """Say why it cannot be played on such a run, with the remedy."""
        yield from ()

    def notices(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        """Say where it cannot be played quite as it is meant to be."""
        yield from ()

    def threat_model(self, data: FederatedData, plan: Plan) -> Iterator[str]:
        """Say what the secret is and what the attacker is told."""
        yield from ()

    def headline(self, data: FederatedData) -> str:
        """Return the metric that a benchmark ranks by."""
        return "auc"

    def staged(self, federation: Federation) -> Federation:
        """Return the federation with whatever the game has its clients do."""
        return federation

    def turns(self, federation: Federation) -> Iterator[tuple[int, Sequence[int]]]:
        """Yield the rounds and senders that its `trials` need, where the weights are held still."""
        plan, releases = federation.plan, federation.clients.releases
        numbers = range(releases.parts) if releases else range(1, plan.rounds + 1)
        return ((number, range(plan.clients)) for number in numbers)

    def start(self, source: Source, attack: Any) -> Challenger:
        """Return a challenger, with a fresh attacker, that has seen nothing of the source."""
        raise NotImplementedError


class Question(NamedTuple):
    """A game, and the attack that plays it."""

    game: Game
    attack: Attack
