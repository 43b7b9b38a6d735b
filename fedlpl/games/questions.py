"""Keeps the secret of each message that the attacker is asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.games.staging import NaturalSchedule
from fedlpl.metrics.gain import Drawn


@dataclass
class Episode:
    """Messages of one client that share one secret: their rounds, and the rows behind them."""

    client: int
    secret: bool
    rounds: list[int] = field(default_factory=list)
    rows: list[Ints] = field(default_factory=list)


class QuestionLog:
    """The episodes so far, for each property."""

    def __init__(self, schedule: NaturalSchedule, units: Ints) -> None:
        self._schedule = schedule
        self._units = units
        self._episodes: list[dict[tuple[int, int], Episode]] = [{} for _ in schedule.holds]

    def ask(self, number: int, clients: Sequence[int]) -> list[int]:
        """Note the secrets of a round, and return those of its clients that have any."""
        asked = []
        for client in clients:
            draw = self._schedule.draw(client, number)
            rows, key = draw.rows, (client, self._schedule.episode(number))
            for index, secret in draw.secrets.items():
                episode = self._episodes[index].setdefault(key, Episode(client, secret))
                episode.rounds.append(number)
                episode.rows.append(rows)
            if draw.secrets:
                asked.append(client)
        return asked

    def episodes(self, index: int) -> list[Episode]:
        return list(self._episodes[index].values())

    def drawn(self, index: int, episode: Episode) -> Drawn:
        rows = np.concatenate(episode.rows)
        return Drawn(self._units[rows], self._schedule.holds[index, rows])
