"""What a defense proves, and the bounds that follow for a question."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from fedlpl.defenses.plan import Holding, Plan
from fedlpl.results.guarantees import (
    MODEL_ONLY,
    SCHEMA,
    SIZES,
    Guarantee,
    PrivacyQuestion,
    Traffic,
    Unit,
)
from fedlpl.theory.curves import ClippedGaussian, Curve

FALSE_POSITIVES = 0.01


@dataclass(frozen=True)
class Footprint:
    """How far the worst-off record, person or site reaches into a run.

    Attributes:
        messages: How many it has a part in. Noised apart, these add up in squares.
        overlap: The sum, over the rounds, of the square of its messages in that round. Within one
            noisy sum they add up in full.
        holdings: How a person's records lie among the clients.
    """

    messages: int
    overlap: int
    holdings: tuple[Holding, ...] = (Holding(),)

    @classmethod
    def of_messages(cls, count: int) -> "Footprint":
        """Return the footprint of something in so many messages of one client."""
        return cls(count, count)


@dataclass(frozen=True)
class Proof:
    """One mechanism's guarantees, and its privacy `curve` for whatever has a given footprint.

    The guarantees all answer the same questions. `secrets` are those that one message's bound on
    the gain holds for, in words.
    """

    guarantees: Sequence[Guarantee]
    curve: Callable[[Footprint], Curve]
    secrets: str | None = None

    def answers(self, question: PrivacyQuestion) -> bool:
        """Say whether it covers this question's unit, observer and traffic."""
        return self.guarantees[0].answers(question)


@dataclass(frozen=True)
class Privacy:
    """All that a run proves, and what it sends besides. A bound is None if no proof answers."""

    proofs: Sequence[Proof] = ()
    unprotected: Sequence[str] = ()

    @property
    def guarantees(self) -> list[Guarantee]:
        """Those of all its proofs."""
        return [guarantee for proof in self.proofs for guarantee in proof.guarantees]

    def gain_bits(
        self, question: PrivacyQuestion, footprint: Footprint, values: int = 2
    ) -> float | None:
        """Return the least bound on the gain about a secret with so many values."""
        curves = self._curves(question, footprint)
        return min((curve.gain_bits(values) for curve in curves), default=None)

    def power(
        self,
        question: PrivacyQuestion,
        footprint: Footprint,
        false_positives: float = FALSE_POSITIVES,
    ) -> float | None:
        """Return the least bound on any test's true positives, at these false positives."""
        curves = self._curves(question, footprint)
        return min((curve.power(false_positives) for curve in curves), default=None)

    def success(
        self, question: PrivacyQuestion, footprint: Footprint, blind: float
    ) -> float | None:
        """Return the least bound on a guess at the unit's data, which succeeds so often blind."""
        curves = self._curves(question, footprint)
        return min((curve.success(blind) for curve in curves), default=None)

    def _curves(self, question: PrivacyQuestion, footprint: Footprint) -> list[Curve]:
        return [proof.curve(footprint) for proof in self.proofs if proof.answers(question)]


def guarantee(
    unit: Unit,
    epsilon: float,
    delta: float,
    scope: Literal["message", "run"] = "run",
    neighbors: Literal["replace", "zero-out"] = "replace",
    covers: tuple[Traffic, ...] = ("training",),
    binds_server: bool = True,
) -> Guarantee:
    """Return a guarantee, with what all of ours take as public."""
    return Guarantee(
        unit=unit,
        scope=scope,
        neighbors=neighbors,
        against="server" if binds_server else MODEL_ONLY,
        covers=covers,
        public=(SIZES, SCHEMA),
        epsilon=epsilon,
        delta=delta,
    )


def local_proof(
    plan: Plan, epsilon: float, delta: float, curve: Callable[[int], Curve], secrets: str
) -> Proof:
    """Return the proof of a randomizer of each message, from its `curve` for so many."""
    covers: tuple[Traffic, ...] = ("releases",) if plan.sharing.activations else plan.traffic
    in_all = curve(plan.releases).epsilon(delta)
    guarantees = [
        guarantee(plan.unit, epsilon, delta, "message", covers=covers),
        guarantee(plan.unit, in_all, delta, covers=covers),
    ]
    return Proof(guarantees, lambda footprint: curve(footprint.messages), secrets)


def proof_of_sums(stated: Guarantee, each_round: float) -> Proof:
    """Return the proof of a Gaussian sum of clipped messages, `each_round` deviations apart."""
    return Proof(
        [stated],
        lambda footprint: ClippedGaussian(each_round * math.sqrt(footprint.overlap)),
        "a yes-or-no secret in one message",
    )
