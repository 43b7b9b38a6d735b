"""The System contract: what a command studies, with one source of rounds for each defense."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from fedlpl.attacks.registry import attack_for, own_attacker
from fedlpl.config.attack import AttackSettings
from fedlpl.config.study import Study
from fedlpl.core import Game, Question, Source
from fedlpl.federation.data import FederatedData
from fedlpl.results.redaction import without_records
from fedlpl.results.simulation import Data, Measured

_FEWEST_IN_A_CROWD = 10  # people


class System(ABC):
    """A federated system: a simulation, a stored one, or a user's recorded app.

    Attributes:
        settings: Those that it is measured under.
        defenses: Each names one of its sources.
        games: Those that its settings name. The first is the one that staged its batches, if any.
        rounds: Of one source.
    """

    command: ClassVar[str] = "attack"  # whose checkpoints it keeps

    settings: Study | AttackSettings
    data: FederatedData
    defenses: Sequence[str]
    games: Sequence[Game]
    rounds: int

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where its attacks compute."""

    @abstractmethod
    def source(self, defense: str) -> Source:
        """Return its run under one of its defenses."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return all that its answers depend on: its settings, and a digest of data and code."""

    @abstractmethod
    def description(self, measured: Sequence[Measured] = ()) -> dict[str, Any]:
        """Return the fields of a result that say what was studied."""

    @abstractmethod
    def data_summary(self, games: Sequence[Game] = ()) -> Data:
        """Return what a result says of its data, with any notices that these games call for."""

    @abstractmethod
    def doing(self, defense: str) -> str:
        """Say what goes on while a source's rounds go by."""

    @property
    def trials(self) -> int:
        """How many of its messages a benchmark takes, unless it is told."""
        return self.data.modality.bench_trials

    def threat_model(self, game: Game) -> Iterator[str]:
        """Say what an attacker has, where that is not what it has in a benchmark."""
        yield from ()

    def questions(self) -> list[Question]:
        """Return each of its games with our attacker, and then with the user's own, if any."""
        named = self.settings.attacker or "stack"
        ours = [Question(game, attack_for(game.asks, named)) for game in self.games]
        own = own_attacker(named)
        return ours + [Question(game, own) for game in self.games if own]

    def redacted(self, measured: Measured) -> Measured:
        """Return a source's scores as they may be passed around."""
        if self.data.shows_records:
            return measured
        people = self.data.units if self.data.people is None else self.data.people
        held = (len(np.unique(people[rows])) for rows in self.data.partitions)
        clients_are_people = any(0 < count < _FEWEST_IN_A_CROWD for count in held)
        return measured.model_copy(
            update={"run": without_records(measured.run, clients_are_people)}
        )


def past_obstacles(question: Question, staged: Game) -> Iterator[str]:
    """Say why a question cannot be put to rounds that are over, which that game staged."""
    game = question.game
    if question.attack.malicious:
        yield "it changes the model that is sent, and a trace is past; use fedlpl bench"
    if game.usage and not (game.secrets and (game.whole_run or game.name == staged.name)):
        yield "the run staged no secret for it; simulate again with --sensitive"
