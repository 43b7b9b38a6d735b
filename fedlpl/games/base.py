"""What every scan offers the pipeline."""

from dataclasses import dataclass, field

from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.data.properties import Property
from fedlpl.federation.scenario import Scenario
from fedlpl.metrics.leakage import References, Secret
from fedlpl.results.simulation import Leakage, Ranking, Timeline, Unscored, Witness
from fedlpl.sharing.view import View


@dataclass
class Findings:
    leakage: list[Leakage] = field(default_factory=list)
    unscored: list[Unscored] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)
    witness: Witness | None = None


class Challenger(Stateful):
    """Sees every view in order, and is then scored. This one attacks nothing."""

    def wants(self, view: View) -> bool:
        return False

    def observe(self, view: View) -> None:
        """Called for the views that it wants."""

    def skip(self, rounds: int) -> None:
        """Its memory of so many rounds was restored, and it will not be shown them."""

    def accuracy(self, of_the_model: float) -> float:
        """The accuracy that the server gets."""
        return of_the_model

    def representation(self) -> tuple[Floats, Ints] | None:
        """Some of the activations that the server got, and whose rows they are."""
        return None

    def score(self, against: References) -> Findings:
        return Findings()


def secret_of(scenario: Scenario, about: Property, observer: str, messages: int = 1) -> Secret:
    is_input = any(column in scenario.inputs for column in about.columns)
    return Secret(about.attribute, about.rule, is_input, scenario.game.name, observer, messages)
