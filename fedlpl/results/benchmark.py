"""What `fedlpl bench` found. `result.json` is this, and every later release must still open it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr

from fedlpl.errors import InputError
from fedlpl.results.base import Interval, Part
from fedlpl.results.exported import Exported
from fedlpl.results.finding import Finding
from fedlpl.results.simulation import Data

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_PICTURES = 8  # in an example
# How the metrics begin that count records which were rebuilt whole.
WHOLE_RECORDS = ("exact_", "whole_rows", "rebuilt_rows")

BatchNormMode = Literal["none", "training", "eval", "mixed"]


class Condition(Part):
    """The condition under which an attack was run.

    Attributes:
        records, rounds: How many records lie behind one message, and the rounds of training before
            it.
        server: `honest` or `malicious`.
        batch_norm: The client's mode: `training`, `eval`, `mixed`, or `none` without such layers.
        labels_given, statistics_given: Whether the attack was told the batch's labels, and its
            BatchNorm statistics. These and the mode are null where they were not recorded.
    """

    attack: str
    defense: str
    data: str
    model: str
    share: str
    layer: str | None
    batch_size: int
    records: int
    rounds: int
    seed: int
    server: Literal["honest", "malicious"]
    batch_norm: BatchNormMode | None = None
    labels_given: bool | None = None
    statistics_given: bool | None = None


class WorstOff(Part):
    """The group that fares worst. It is scored on so many `people`, and was chosen on others."""

    group: str
    score: float
    interval: Interval
    people: int


class People(Part):
    """How many people were rebuilt or found. A count above chance makes the verdict `leaks`.

    Attributes:
        count, among: How many, and of how many who could have been. For a secret, only people whom
            an imputing model gets wrong are counted.
        by_chance, excess_interval: What the same guesses give on people who were not there, and the
            interval of the difference.
    """

    count: int
    among: int
    by_chance: float
    excess_interval: Interval | None = None
    worst_off: WorstOff | None = None


class Score(Finding):
    """A mean over its trials, beside the best blind guess. Intervals are 95%, and need two."""

    metric: str
    by_trial: list[float] = []
    attack: str | None = None
    people: People | None = None

    def excesses(self) -> list[Interval | None]:
        return [self.excess_interval, self.people.excess_interval if self.people else None]


class Entry(Score, Condition):
    """One metric of a row: an attack under a condition, about one thing.

    Attributes:
        headline: Whether it is the row's main metric.
        failed_trials, cause: The trials that are left out of the score, and why the first failed.
        seconds: CPU time for each trial, with the setting up and without the scoring.
        shown_by: The metrics that show the row's leak. All of a row's entries have its verdict.
    """

    attack: str
    headline: bool
    failed_trials: int = 0
    cause: str | None = None
    model_accuracy: float | None = None
    seconds: float | None = None
    shown_by: list[str] = []

    @property
    def shows_leak(self) -> bool:
        """Whether this very metric does. In an earlier release's result, the verdict says so."""
        return self.metric in self.shown_by if self.shown_by else self.verdict == "leaks"


class Skipped(Part):
    """An attack that could not be run on some data or under some defense, and why."""

    attack: str
    defense: str | None = None
    data: str
    reason: str


class RowPair(Part):
    """A table's true row beside the one that was rebuilt, cell by cell."""

    true: list[str]
    recovered: list[str]
    right: list[bool]
    confidence: list[float] | None = None


class ImagePair(Part):
    """PNG files, in base 64."""

    true: str
    recovered: str
    psnr: float


class TextPair(Part):
    """Unless `ordered`, each is the rarest tokens of a whole batch."""

    true: str
    recovered: str
    ordered: bool = True


class Pairs(Part):
    """Examples of true records beside those that an attack rebuilt."""

    columns: list[str] = Field(default_factory=list)
    rows: list[RowPair] = Field(default_factory=list)
    images: list[ImagePair] = Field(default_factory=list)
    texts: list[TextPair] = Field(default_factory=list)

    def followed_by(self, later: "Pairs") -> Self:
        """Return it with a later trial's pictures, as far as there is room."""
        return self.model_copy(update={"images": [*self.images, *later.images][:MAX_PICTURES]})


class Example(Pairs):
    """The first records that were attacked: private data, and never the best of them."""

    condition: Condition


@dataclass(frozen=True, eq=False)
class Recovered:
    """Every record that one attack was scored on, beside its guess. It is private data.

    Attributes:
        true: [record, ...]. Images are [record, color, height, width], from 0 to 1, and any other
            record is as the model takes it.
        recovered: The guess that was paired with each.
        rows: Each one's row in the data.
        trials: The trial that each was in.
    """

    condition: Condition
    true: "NDArray[Any]"
    recovered: "NDArray[Any]"
    rows: "NDArray[Any]"
    trials: "NDArray[Any]"


@dataclass(frozen=True)
class _Unstored:
    """What a result holds only in memory. It still equals its stored copy."""

    arrays: Sequence[Recovered] = field(default=(), compare=False, repr=False)


class Benchmark(Exported):
    """The result of `fedlpl bench`, and of `fedlpl attack --attack`."""

    MARK: ClassVar[str] = "results"
    OTHERS = {"runs": "is not a benchmark; open it with fedlpl.Result.load"}

    data: list[Data]
    threat_model: list[str]
    results: list[Entry]
    skipped: list[Skipped]
    notices: list[str]
    examples: list[Example]
    cells_computed: int
    cells_reused: int

    _unstored: _Unstored = PrivateAttr(_Unstored())

    def arrays(self) -> list[Recovered]:
        """Return each attack's records as NumPy arrays, where examples are allowed.

        Each has its `condition`, the `true` and the `recovered` records, and their `rows` and
        `trials`. Images are [record, color, height, width], from 0 to 1.
        """
        if not self._unstored.arrays:
            raise InputError(
                "this result holds no arrays: they are of single messages' records, are left out "
                "with the examples, and are never in result.json; run it with examples=True, "
                "and call arrays() on what that returns"
            )
        return list(self._unstored.arrays)

    def holding(self, arrays: Sequence[Recovered]) -> Self:
        """Return a copy that has these `arrays`."""
        copy = self.model_copy()
        copy._unstored = _Unstored(arrays)
        return copy
