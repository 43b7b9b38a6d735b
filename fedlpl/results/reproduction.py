"""What a reproduction measured and found. Every later release must still open it."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, model_validator

from fedlpl.results.base import Part, StoredResult
from fedlpl.results.simulation import Embedding, Leakage, Result

Rounded = Annotated[float, AfterValidator(lambda value: round(value, 5))]


class Size(Part):
    """How much of an experiment is run. What it has no use for is empty or 0."""

    data: str = ""
    tasks: tuple[str, ...] = ()
    sensitive: tuple[str, ...] = ()
    repeats: int = 0
    rounds: int = 0
    lengths: tuple[int, ...] = ()
    censored: tuple[str, ...] = ()
    points: int = 0  # of a sweep, at most
    min_records: int = 0
    quick: bool = False  # also shortens its sweeps

    def __str__(self) -> str:
        """
        >>> str(Size(tasks=("Male",), sensitive=("Male", "White"), repeats=2, rounds=1315))
        'task Male; secret White; 2 repeats; 1,315 rounds'
        """
        secrets = tuple(name for name in self.sensitive if (name,) != self.tasks)
        censored = set(self.censored) & set(self.tasks)
        parts = (
            {"adult": "Adult", "lfwa": "LFWA+"}.get(self.data),
            _listed("task", self.tasks),
            _listed("secret", secrets),
            f"{self.repeats:,} repeat{'s' * (self.repeats > 1)}" * bool(self.repeats),
            f"{self.rounds:,} rounds" * bool(self.rounds),
            f"GRAD on {len(censored)} of the tasks" * (0 < len(censored) < len(self.tasks)),
            f"only people with {self.min_records} photos or more" * (self.min_records > 1),
        )
        return "; ".join(filter(None, parts))


def _listed(kind: str, names: tuple[str, ...]) -> str:
    if len(names) > 4:
        return f"{len(names)} {kind}s"
    return f"{kind}{'s' * (len(names) > 1)} {', '.join(names)}" * bool(names)


class SecretScore(Part):
    """The fields of a result's `leakage` that the findings use."""

    attribute: str
    property: str
    trials: int
    auc: Rounded
    label_only_auc: Rounded
    excess_auc_interval: tuple[Rounded, Rounded]
    attack_accuracy: Rounded
    label_only_accuracy: Rounded
    gain_bits: Rounded
    gain_interval: tuple[Rounded, Rounded]
    gain_bound_bits: Rounded | None

    @staticmethod
    def of(leakage: Leakage) -> "SecretScore":
        return SecretScore(**leakage.model_dump(include=set(SecretScore.model_fields)))


class Scored(Part):
    """One training and its attack. `witness` is the search's best rule, tested on fresh rows."""

    accuracy: Rounded
    majority_accuracy: Rounded
    utility_bits: Rounded
    utility_bound_bits: Rounded | None
    held_out_rows: int
    scores: list[SecretScore]
    witness: SecretScore | None
    embedding: Embedding | None

    @staticmethod
    def of(result: Result) -> "Scored":
        (run,) = result.runs
        rule = run.witness.leakage if run.witness else None
        return Scored(
            accuracy=run.accuracy,
            majority_accuracy=run.majority_accuracy,
            utility_bits=run.utility_bits,
            utility_bound_bits=run.utility_bound_bits,
            held_out_rows=result.data.held_out_rows,
            scores=[SecretScore.of(leakage) for leakage in run.leakage],
            witness=SecretScore.of(rule) if rule else None,
            embedding=run.embedding,
        )


class ArmRun(Part):
    """One run of a paper's experiment: of an `arm` that is compared, at a swept `level`."""

    arm: str
    level: float | None
    task: str
    defense: str
    command: str
    run: Scored | None
    failure: str | None
    diverged: bool

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Results that were stored without `diverged` say it in their words alone."""
        return {"diverged": "diverged" in (fields.get("failure") or "")} | fields


class PaperClaim(Part):
    """`agrees` is None where the run cannot tell. A claim that is `ours` is not the paper's."""

    claim: str
    measured: str
    agrees: bool | None
    ours: bool = False


class Reproduction(StoredResult):
    """The result of `fedlpl reproduce`.

    Attributes:
        tables: What is computed exactly, without training.
    """

    MARK: ClassVar[str] = "findings"
    OTHERS = dict.fromkeys(
        ("runs", "results"), "is not from fedlpl reproduce; name a result that is"
    )

    experiment: str
    command: str
    size: Size
    findings: Sequence[PaperClaim] = ()
    notes: Sequence[str] = ()
    measurements: Sequence[ArmRun]
    tables: dict[str, list[list[float]]]
