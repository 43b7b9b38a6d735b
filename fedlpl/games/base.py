"""The Game contract: what is secret, how it is staged, and the challenger that scores a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.data.bins import rules_for
from fedlpl.data.dataset import Dataset
from fedlpl.data.properties import Property, parse_property
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.metrics.judge import judge
from fedlpl.metrics.leakage import References, Secret, Trials
from fedlpl.metrics.means import Trial, means
from fedlpl.results.base import Part
from fedlpl.results.benchmark import Pairs, Score
from fedlpl.results.finding import Topic
from fedlpl.results.simulation import (
    Leakage,
    OwnAttack,
    Ranking,
    Sought,
    Timeline,
    Unscored,
    WholeRun,
    Witness,
)
from fedlpl.sharing.view import View

_MIN_ATTACKER_RECORDS = 4


class Findings(Part):
    """What a challenger found. Each game fills in the parts that it has."""

    leakage: list[Leakage] = []
    unscored: list[Unscored] = []
    whole_run: list[WholeRun] = []
    whole_run_unscored: list[Unscored] = []
    timelines: list[Timeline] = []
    rankings: list[Ranking] = []
    witness: Witness | None = None
    own_attack: OwnAttack | None = None
    sought: list[Sought] = []
    trials: list[Trial] = []
    bounds: dict[str, float] = {}  # that are proved, by the trials' metrics
    pairs: Pairs | None = None
    rounds: list[int] = []  # that the trials were taken from
    notices: list[str] = []
    doubt: str | None = None  # why it proves nothing if the trials show no leak
    noiseless: bool = False  # the trials rebuild records from messages that no noise protects

    def scores(self, risk: Topic) -> list[Score]:
        """Return the means of its trials."""
        found = means(self.trials, risk, self.bounds, self.noiseless)
        return [judge(score, self.doubt) for score in found]


class Challenger(Stateful):
    """Shows one run's views to an attacker, in order, and scores it. This one attacks nothing."""

    def __init__(self, findings: Findings | None = None) -> None:
        self._findings = findings or Findings()

    def wants(self, view: View) -> bool:
        return False

    def observe(self, view: View) -> None:
        """Take a view that it wants."""

    def skip(self, rounds: int) -> None:
        """Pass over so many rounds, whose state was restored."""

    def predictions(self) -> tuple[Floats, Ints] | None:
        """Return each label's chance for some rows, if the server cannot use the model as it is."""
        return None

    def representation(self) -> tuple[Floats, Ints] | None:
        """Return some of the activations that the server got, and whose rows they are."""
        return None

    def score(self, against: References) -> Findings:
        return self._findings


class Together(Challenger):
    """Plays further games on the same run. The `first` says what the server got."""

    STATE = ("_each",)

    def __init__(self, first: Challenger, *others: Challenger) -> None:
        self._each = [first, *others]

    def predictions(self) -> tuple[Floats, Ints] | None:
        return self._each[0].predictions()

    def representation(self) -> tuple[Floats, Ints] | None:
        return self._each[0].representation()

    def wants(self, view: View) -> bool:
        return any(each.wants(view) for each in self._each)

    def observe(self, view: View) -> None:
        for each in self._each:
            if each.wants(view):
                each.observe(view)

    def skip(self, rounds: int) -> None:
        for each in self._each:
            each.skip(rounds)

    def score(self, against: References) -> Findings:
        parts = (each.score(against) for each in self._each)
        return Findings(**{name: value for part in parts for name, value in part if value})


class Beside(Together):
    """Plays the same games again for the user's own attacker, and keeps its findings apart."""

    def __init__(self, attacker: str, challenger: Challenger) -> None:
        super().__init__(challenger)
        self._attacker = attacker

    def score(self, against: References) -> Findings:
        found = super().score(against)
        own = OwnAttack(attacker=self._attacker, leakage=found.leakage, whole_run=found.whole_run)
        return Findings(own_attack=own)


@dataclass(frozen=True)
class Game:
    """`trials` are those to play where the weights are held still, as in a benchmark."""

    name: ClassVar[str]
    asks: ClassVar[str]  # it is played by the attacks that find this
    risk: ClassVar[Topic] = "secret"  # that its findings are about
    usage: ClassVar[tuple[str, ...]] = ()  # how --game spells it, if it can
    takes: ClassVar[tuple[str, ...]] = ()  # of the settings that not every game does
    stages: ClassVar[bool] = False  # it changes what the clients train on
    per_record: ClassVar[bool] = False  # clients send records one by one
    whole_run: ClassVar[bool] = False  # a trial is all that one client ever sends
    follows_training: ClassVar[bool] = False  # even a benchmark cannot hold the weights still
    apart_from_labels: ClassVar[str] = Trials.apart_from_labels

    trials: range = field(default=range(20), kw_only=True)

    @classmethod
    def parse(cls, argument: str | None, batch_size: int | None) -> Self | None:
        """Return the game that `NAME:argument` names, if any. An unplayed one has no size."""
        return cls() if argument is None else None

    def secrets(self, spec: str, dataset: Dataset) -> list[Property]:
        """Read one item of --sensitive. A secret is yes or no, so each bin is asked about."""
        rules = rules_for(spec, dataset.bins[spec]) if spec in dataset.bins else [spec]
        return [parse_property(rule, dataset) for rule in rules]

    def shortage(self, scenario: Scenario, holds: Bools) -> str | None:
        """Say why there are too few records to play for this property, if there are."""
        if not all(map(sum, zip(*victims_counts(scenario, holds), strict=True))):
            return "the clients' records are all alike in it; choose a property that varies"
        folds = (holds[scenario.split.attacker[fold]] for fold in scenario.attacker_folds)
        if (fewest := min(min(own.sum(), (~own).sum()) for own in folds)) < _MIN_ATTACKER_RECORDS:
            return (
                f"half of the attacker's records hold only {fewest} of the rarer kind, and it "
                f"needs {_MIN_ATTACKER_RECORDS} to learn from; choose a commoner property"
            )
        return None

    def problems(self, scenario: Scenario) -> Iterator[str]:
        """Say why it cannot be played in this scenario, with the remedy."""
        yield from ()

    def notices(self, scenario: Scenario) -> Iterator[str]:
        """Say where it cannot be played quite as it is meant to be."""
        yield from ()

    def staged(self, job: Job) -> Job:
        """Return the job with whatever the game has the clients do."""
        return job

    def turns(self, job: Job) -> Iterator[tuple[int, Sequence[int]]]:
        """Yield the rounds and senders that its `trials` need, where the weights are held still."""
        raise NotImplementedError

    def challenger(self, job: Job, attack: Any) -> Challenger:
        raise NotImplementedError

    def headline(self, scenario: Scenario) -> str:
        """Return the metric that a benchmark ranks by."""
        return "auc"

    def threat_model(self, scenario: Scenario) -> Iterator[str]:
        """Say what the secret is and what the attacker is told."""
        yield from ()


def victims_counts(scenario: Scenario, holds: Bools) -> list[tuple[int, int]]:
    """Count each honest client's records with the property, and without."""
    own = (holds[r] for c, r in enumerate(scenario.partitions) if c != scenario.study.own_client)
    return [(int(each.sum()), int((~each).sum())) for each in own]


def secret_of(job: Job, about: Property, game: str, messages: int = 1) -> Secret:
    is_input = any(column in job.scenario.inputs for column in about.columns)
    return Secret(about.attribute, about.rule, is_input, game, job.observer.name, messages)
