"""What a study found. `result.json` is this, and every later release must still open it."""

import builtins
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, computed_field

from fedlpl.results.base import Interval, Part
from fedlpl.results.claims import Claim
from fedlpl.results.exported import Exported
from fedlpl.results.finding import Finding, RiskName
from fedlpl.results.guarantees import Guarantee


class Roc(Part):
    """A ROC curve, as its points."""

    false_positive_rate: list[float]
    true_positive_rate: list[float]


class GroupScore(Part):
    """How often a guess is near: within the values that `focal` treats as similar."""

    group: str
    attack_accuracy: float
    label_only_accuracy: float


class TrialScores(Part):
    """A value for each trial. Scores are log odds of yes or, among many values, of the true one."""

    truth: list[int]
    guess: list[int]
    label_only_guess: list[int]
    score: list[float]
    label_only_score: list[float]


class EvenOdds(Part):
    """The gain where every value of the secret is as likely as any other, as a proof assumes."""

    gain_bits: float
    gain_interval: Interval
    gain_ceiling_bits: float


class SecretFinding(Finding):
    """A finding about one secret.

    Attributes:
        attribute, property: The column, and the secret as a rule.
        gain_bound_bits: The proved bound on the gain, if there is one.
    """

    about: str = Field(validation_alias=AliasChoices("about", "property"))
    attribute: str
    gain_bound_bits: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @builtins.property
    def property(self) -> str:
        return self.about


class Leakage(SecretFinding):
    """What an attacker learned of one secret, beyond the labels.

    Attributes:
        auc, label_only_auc, excess_auc_interval: Other names for the score, the baseline and the
            interval of their difference. Of several values, the AUC is each against the rest,
            weighted by how often it occurs.
        model_input: Whether the model gets the attribute as a column. For images it never does.
        observer: `server`, `aggregate` (sums only) or `participant`.
        values: How many values the secret has.
        effective_trials: The number of trials, after allowing for reused records and people.
        fundamental_bits: What the label alone gives away.
        gain_bits, gain_interval: What the message adds.
        gain_ceiling_bits: The gain of a perfect attack.
        delta_adv_bits: The gain less the utility, with a negative utility taken as 0.
        learners: Those that the attacker chose.
    """

    metric: str = "auc"
    score: float = Field(validation_alias=AliasChoices("score", "auc"))
    baseline: float = Field(validation_alias=AliasChoices("baseline", "label_only_auc"))
    baseline_name: str = "labels only"
    excess_interval: Interval = Field(
        validation_alias=AliasChoices("excess_interval", "excess_auc_interval")
    )
    model_input: bool
    game: str
    observer: str
    values: int = 2
    messages_per_trial: int = 1
    effective_trials: float
    attack_accuracy: float
    label_only_accuracy: float
    fundamental_bits: float
    gain_bits: float
    gain_interval: Interval
    gain_ceiling_bits: float
    delta_adv_bits: float
    learners: list[str]
    roc: Roc
    label_only_roc: Roc
    groups: list[GroupScore] = []
    by_trial: TrialScores | None = None
    even_odds: EvenOdds | None = None

    @computed_field  # type: ignore[prop-decorator]
    @builtins.property
    def auc(self) -> float:
        return self.score

    @computed_field  # type: ignore[prop-decorator]
    @builtins.property
    def label_only_auc(self) -> float:
        return self.baseline

    @computed_field  # type: ignore[prop-decorator]
    @builtins.property
    def excess_auc_interval(self) -> Interval:
        return self.excess_interval

    def excesses(self) -> list[Interval | None]:
        return [self.excess_interval, self.gain_interval]

    def gains(self) -> list[tuple[float, Interval]]:
        """Return its gain at the secret's own odds and at even ones, each with its interval."""
        own, even = (self.gain_bits, self.gain_interval), self.even_odds
        return [own] if even is None else [own, (even.gain_bits, even.gain_interval)]

    def highest_gain(self) -> float:
        """Return what a limit is held to. A rare secret gains little only because it is rare."""
        return max(interval[1] for _, interval in self.gains())


class RoundScore(Part):
    """What the attacker had reached after this round."""

    round: int
    auc: float
    gain_bits: float


class WholeRun(Leakage):
    """One secret over the whole run, measured on probe clients.

    Attributes:
        rounds_answered: How many rounds the probes answered.
        probe_records: The records in each probe.
        shares, share_intervals: An estimate of each real client's share of the property, and its
            95% interval.
        share_error, label_only_share_error: The mean distance of those estimates from the truth,
            and the same from the labels alone.
        share_coverage: The part of the intervals that hold the truth.
        computed_auc: Where Gaussian noise dominates, what the best linear attacker would reach on
            the probes. A measured AUC far under it means that our attacker is weak here.
        computed_gain_bits: What that attacker would gain in the worst case: at the site with the
            most turns, with the property in all its records or in none, and at the upper 95% end of
            the estimate.
        probe_shares: Under a quota, the shares of the property in the two kinds of probe.
    """

    rounds_answered: int
    probe_records: int
    by_round: list[RoundScore]
    shares: list[float]
    share_error: float | None
    label_only_share_error: float | None
    share_intervals: list[Interval] | None = None
    share_coverage: float | None = None
    computed_auc: float | None = None
    computed_gain_bits: float | None = None
    probe_shares: tuple[float, float] | None = None

    def errors(self) -> tuple[float, float]:
        """Return the attacker's and the labels'. Only an app without its truth has none."""
        assert self.share_error is not None
        assert self.label_only_share_error is not None
        return self.share_error, self.label_only_share_error


class Unscored(SecretFinding):
    """A secret that had too few records or trials to be scored."""

    inconclusive_reason: str = Field(validation_alias=AliasChoices("inconclusive_reason", "reason"))

    @computed_field  # type: ignore[prop-decorator]
    @builtins.property
    def reason(self) -> str:
        return self.inconclusive_reason


class OwnAttack(Part):
    """What the user's own attacker found, on the same trials as ours."""

    attacker: str
    leakage: list[Leakage]
    whole_run: list[WholeRun]


class Witness(Part):
    """The best rule that the search found; `confirmed` if its Δ_Adv is above 0 on fresh rows."""

    confirmed: bool
    leakage: Leakage | None
    delta_adv_interval: Interval | None


class Detection(Part):
    """When one attacker raised the alarm.

    Attributes:
        scores: Trailing means, the first of them at the timeline's round `smoothing`.
        threshold: The 99th percentile of the attacker's own batches without the property.
    """

    scores: list[float]
    threshold: float
    alarms: list[tuple[int, int]]
    delay: int | None
    false_alarm_rounds: int


class Timeline(Part):
    """When each attacker's alarm went off, for a property that one client had in a `window`."""

    property: str
    client: int
    window: tuple[int, int]
    smoothing: int
    attack: Detection
    label_only: Detection


class RankedClient(Part):
    """A real client's true share of a property, beside each attacker's score for it."""

    client: int
    share: float
    score: float
    label_only_score: float


class Ranking(Part):
    """The attacker's order. A score above 0 says that the client holds more than the population."""

    property: str
    population_share: float
    clients: list[RankedClient]


class Naive(Part):
    """The score of an attacker that does not know the defense."""

    property: str
    auc: float
    gain_bits: float


class Embedding(Part):
    """Some records' representations in two dimensions, with their labels and one secret."""

    points: list[tuple[float, float]]
    labels: list[int]
    property: str
    secrets: list[int]


class Gate(Part):
    """The answer to the limits given. `reasons` say what failed, and what a pass leaves open."""

    max_gain_bits: float | None
    max_run_gain_bits: float | None = None
    passed: bool
    reasons: list[str]


class CurvePoint(Part):
    """The model's accuracy and loss on held-out rows after a round."""

    round: int
    accuracy: float
    loss: float


class Run(Part):
    """One defense's training and attack.

    Attributes:
        defense, settings: The defense as it was typed, and all its settings after calibration.
        learning_rate, optimizer: Those that were used.
        accuracy, majority_accuracy: On held-out rows, of the model and of guessing.
        utility_bits, utility_bound_bits: What the task gains, and any proved bound on that.
        model_sha256: A digest of the final weights.
        updates_per_second: Client messages over the wall time of the rounds.
        unprotected, bound_covers: What else is sent, and what the proved bound holds for.
        leakage, unscored: The secrets in one message, with a score and without.
        whole_run, whole_run_unscored: The same over the whole run.
        metric, metrics: The name of the metric that it is judged by, and all metrics by name.
        guessing_metrics, client_metrics: The same for the best single answer, and for each client.
        membership_bound: The proved true-positive rate at 1% false positives, for one person.
        reconstruction_bound: How often a guess at a person's records can succeed, if it does 1% of
            the time blind.
        abandoned_rounds: Those in which too few clients shared the noise.
        chance_deviation: How far luck on the held-out rows moves the metric.
        other_leads: Its leads over guessing in further trainings, on other seeds.
        claim: The test of a recorded app's claim, on which all that app's bounds rest.
        stayed_out: The clients that could not fill a quota.
        assumptions: What a defense with no proof rests on.
    """

    defense: str
    settings: dict[str, Any]
    learning_rate: float
    accuracy: float
    majority_accuracy: float
    utility_bits: float
    model_sha256: str
    updates_per_second: float
    guarantees: list[Guarantee]
    unprotected: list[str]
    bound_covers: str | None
    leakage: list[Leakage]
    unscored: list[Unscored]
    learning_curve: list[CurvePoint]
    whole_run: list[WholeRun] = []
    whole_run_unscored: list[Unscored] = []
    utility_bound_bits: float | None = None
    witness: Witness | None = None
    timelines: list[Timeline] = []
    rankings: list[Ranking] = []
    naive: list[Naive] = []
    embedding: Embedding | None = None
    metric: str = "accuracy"
    metrics: dict[str, float] = {}
    guessing_metrics: dict[str, float] = {}
    client_metrics: list[dict[str, float]] = []
    membership_bound: float | None = None
    reconstruction_bound: float | None = None
    abandoned_rounds: int = 0
    optimizer: str = "sgd"
    own_attack: OwnAttack | None = None
    chance_deviation: float | None = None
    other_leads: list[float] = []
    claim: Claim | None = None
    stayed_out: list[int] = []
    assumptions: list[str] = []

    def bound_on(self, risk: RiskName) -> float | None:
        """Return that on membership or reconstruction. An earlier release had one for both."""
        rebuilding = self.reconstruction_bound if risk == "reconstruction" else None
        return rebuilding or self.membership_bound

    def merit(self) -> float:
        """Return its score by its metric."""
        return self.metrics.get(self.metric, self.accuracy)

    def merit_of_guessing(self) -> float:
        return self.guessing_metrics.get(self.metric, self.majority_accuracy)

    def lead(self) -> float:
        return self.merit() - self.merit_of_guessing()

    def only_guesses(self) -> bool:
        return self.merit() <= self.merit_of_guessing()


class ColumnReading(Part):
    """How a column of the user's own file was read, and what it was used for."""

    name: str
    kind: str
    role: str
    detail: str


class Data(Part):
    """The data of a study, and how it was split.

    Attributes:
        bins: The classes that were made of each numeric task or secret.
        sites: The clients' names.
    """

    name: str
    credit: str
    rows: int
    attacker_rows: int
    held_out_rows: int
    client_rows: list[int]
    classes: list[str]
    notices: list[str] = []
    columns: list[ColumnReading] = []
    bins: dict[str, list[str]] = {}
    sites: list[str] = []

    def site(self, client: int) -> str:
        return self.sites[client] if self.sites else f"client {client}"


class Participation(Part):
    """Over all rounds: how often a client was asked, and how often it then sent nothing.

    Attributes:
        most_rounds: The most that any one client took part in, the attacker's own aside.
    """

    asked: int
    dropped_out: int
    most_rounds: int


class ClientGuess(Part):
    """What the attacker makes of one client of an app.

    Attributes:
        score: Above 0, it takes the client to hold more of the property than the rest.
        share: The true share, if it is known.
        estimated_share, interval: The attacker's estimate, at 95%.
    """

    client: str
    updates: int
    score: float
    share: float | None
    estimated_share: float | None = None
    interval: Interval | None = None


class Sought(Part):
    """One property in an app's trace: how the positive control fared, and the guesses."""

    property: str
    population_share: float
    control_auc: float
    control_updates: int
    control_passed: bool
    guesses: list[ClientGuess]


class AppAttack(Part):
    """How a recorded app was attacked.

    Its result has one run, `as recorded`, whose accuracy is that of the last model sent out, on a
    quarter of `--data`. That run's learning rate is about the one at which a pass of plain SGD in
    batches of 32 would give updates of the same length.

    Attributes:
        imitation, agreement: The imitated training in words, and the cosine between its first
            updates and the real clients'.
        view: `server`, `sums` or `before masking`.
        whole_model: False where the accuracy has no meaning, as when clients keep layers.
        label: What a leak must go beyond, where a record's targets are more than a label.
        assumptions, doubts: What the attacker takes for granted, and why it may be weak.
    """

    run: str
    with_truth: bool
    by_round: bool
    updates: int
    imitation: str
    agreement: float
    properties: list[Sought]
    view: str = "server"
    whole_model: bool = True
    label: str | None = None
    assumptions: list[str] = []
    doubts: list[str] = []


class Measured(Part):
    """What one defense's measurement gives a result: its run and, for an app, the guesses."""

    run: Run
    sought: list[Sought] = []


class Failure(Part):
    """A run that did not finish, and why."""

    defense: str
    seed: int
    cause: str


class Result(Exported):
    """The result of `fedlpl simulate` or `fedlpl attack`: a run for each defense."""

    MARK: ClassVar[str] = "runs"
    OTHERS = {
        "results": "is from fedlpl bench; open it with fedlpl.Benchmark.load",
        "findings": "is from fedlpl reproduce; read it as plain JSON",
    }

    data: Data
    threat_model: list[str]
    runs: Sequence[Run]
    participation: Participation | None = None
    gate: Gate | None = None
    attack: AppAttack | None = None
    failures: list[Failure] = []


class Tuning(Part):
    """One try at `factor` times the automatic learning rate. No accuracy means that it diverged."""

    factor: float
    validation_accuracy: float | None
    validation_metric: float | None = None


class Seeded(Part):
    """One seed of a configuration."""

    seed: int
    metrics: dict[str, float]
    leakage: list[Leakage]
    whole_run: list[WholeRun]
    own_attack: OwnAttack | None


class Compared(Run):
    """One configuration of a comparison, pooled over its seeds.

    Its ε is the worst seed's. Its curves, shares, digest and witness are the first seed's.

    Attributes:
        proved: Whether every gain has a bound.
    """

    accuracy_interval: Interval
    metric_interval: Interval | None = None  # over the seeds, unless the metric is accuracy
    worst_gain_bits: float | None
    worst_gain_interval: Interval | None
    proved: bool
    tuning: list[Tuning]
    seeds: list[Seeded] = []


class ForecastLeak(Part):
    """What a run is expected to leak. It is no measurement, and has no verdict.

    Attributes:
        gain_bits: What one message would add to the labels, for each secret.
        run_gain_bits: The computed leak of the whole run, for the worst secret. It is null unless
            Gaussian noise dominates.
    """

    gain_bits: dict[str, float]
    run_gain_bits: float | None


class Forecast(ForecastLeak):
    """A configuration as it was forecast, before any was measured.

    Attributes:
        merit: Its model's score by the metric, on the attacker's rows and the first seed.
        gain_bound_bits: What is proved of a yes-or-no secret in one message.
        run_gain_bound_bits: And over the whole run.
        beaten_by: Unless it was measured after all, one that is forecast to do as well.
    """

    defense: str
    merit: float
    gain_bound_bits: float | None
    run_gain_bound_bits: float | None
    beaten_by: str | None = None


class Confirmation(Part):
    """A candidate's test against the limits, on seeds that did not choose it."""

    defense: str
    seeds: list[int]
    worst_gain_interval: Interval | None
    gate: Gate


class Comparison(Result):
    """The result of `fedlpl compare`.

    Attributes:
        runs: The configurations that were measured.
        forecasts: Of every configuration, if any were made.
        frontier: The defenses that no other beats on both the metric and the worst gain of one
            message, from least gain to most.
        cells_computed, cells_reused: How many training runs were made, and how many came from the
            cache.
    """

    MARK: ClassVar[str] = "frontier"

    runs: Sequence[Compared]
    frontier: list[str]
    recommended: str | None
    confirmations: list[Confirmation]
    cells_computed: int
    cells_reused: int
    forecasts: list[Forecast] = []

    def unmeasured(self) -> list[Forecast]:
        """Return the configurations that were only forecast."""
        return [forecast for forecast in self.forecasts if forecast.beaten_by]
