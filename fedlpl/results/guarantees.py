"""A guarantee, and the one rule for which questions it answers."""

from dataclasses import dataclass
from typing import Literal

from fedlpl.results.base import Part

Unit = Literal["record", "person", "message", "client", "site"]
Attacker = Literal["server", "participant"]
# What is sent while the model trains, and the records that are sent one by one.
Traffic = Literal["training", "releases"]

MODEL_ONLY = "those who see only the model"
SIZES = "how many records each site and each person has, and who takes part in each round"
OWN_CLIENT = "the records of the attacker's own client, and so the people who have one there"
SCHEMA = (
    "how the data is read (its columns, categories and classes, any clipped outliers, and the "
    "size and range of images)"
)

_WITHIN_A_BATCH: tuple[Unit, ...] = ("record", "person")


@dataclass(frozen=True)
class PrivacyQuestion:
    """What the `attacker` can learn `about` one unit, from all the traffic that it has `seen`."""

    about: Unit
    attacker: Attacker = "server"
    seen: tuple[Traffic, ...] = ("training",)


class Guarantee(Part):
    """A proved (epsilon, delta), with all that it rests on. Epsilon is in nats.

    Attributes:
        unit: What it hides.
        neighbors: What the unit is told apart from: any other (`replace`), or one whose gradient
            is zero (`zero-out`). Only results of earlier releases say `add-remove`.
        against: Whom it binds. What binds the server binds everyone.
        covers: The traffic that it is about.
        public: What it does not hide.
        staged: Whether it counts a game's planting of batches.
    """

    unit: Unit
    scope: Literal["message", "run"]
    neighbors: Literal["replace", "zero-out", "add-remove"]
    against: str = "server"
    covers: tuple[Traffic, ...] = ("training",)
    public: tuple[str, ...] = ()
    epsilon: float
    delta: float
    staged: bool = False

    def answers(self, question: PrivacyQuestion) -> bool:
        """Say whether a bound on this question follows from it.

        A person is a few records, so a bound on one record gives a weaker one on a person. A
        message, a client or a site can differ in any number of records, which leaves nothing.
        """
        binds = self.against == "server" or question.attacker != "server"
        contains = self.unit not in _WITHIN_A_BATCH or question.about in _WITHIN_A_BATCH
        return binds and contains and set(question.seen) <= set(self.covers)
