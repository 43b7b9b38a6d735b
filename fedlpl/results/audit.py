"""What an audit found. `fedlpl audit --json` prints this."""

from typing import ClassVar, Literal

from fedlpl.results.base import Part, StoredResult

CAVEAT = "An audit can show a violation, never compliance."


class Evidence(Part):
    """One test, fixed in advance, and how it did on `trials` fresh trials of each input."""

    bounds: Literal["epsilon", "separation"]
    canary: str
    size: int
    score: str
    trials: int
    hits: int
    false_hits: int
    lower: float


class Audit(StoredResult):
    """The result of `fedlpl audit`. Every epsilon is in nats, for one release.

    Attributes:
        unit, against: What the claim hides, and from whom.
        epsilon_lower, assumes_gaussian: The lower bound, and whether it was converted from μ.
        epsilon_lower_without_assumption: The bound that holds for any mechanism.
        epsilon_reach: What a flawless test would show in these trials. A larger ε is untested.
        separation_claimed, separation_lower: μ, or null where no Gaussian curve is claimed.
        server_epsilon_lower: For `central-dp`, the bound against the server.
        violated: Whether either lower bound exceeds its claim.
    """

    MARK: ClassVar[str] = "evidence"

    defense: str
    unit: Literal["record", "person", "message", "client"]
    against: str
    seed: int
    confidence: float
    epsilon_claimed: float
    delta: float
    epsilon_lower: float
    assumes_gaussian: bool
    epsilon_lower_without_assumption: float
    epsilon_reach: float
    separation_claimed: float | None
    separation_lower: float | None
    server_epsilon_lower: float | None
    violated: bool
    evidence: list[Evidence]
    caveat: str = CAVEAT
