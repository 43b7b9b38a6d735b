"""What every game that --game names keeps to, and one from outside."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

from fedlpl.core import Answer, Challenger, Game
from fedlpl.federation.schedule import Schedule
from fedlpl.games.registry import GAMES
from fedlpl.results.simulation import Unscored


@pytest.mark.parametrize("name", [name for name, kind in GAMES.items() if kind.usage])
def test_a_game_stages_only_batches_and_only_if_it_says_so(name, small):
    scenario = small(game=name)
    game, plain = scenario.game, scenario.federation("none")
    staged = game.staged(plain)
    assert (type(game), game.name) == (GAMES[name], name)
    assert "secret" in " ".join(game.threat_model(scenario.data, scenario.plan))
    assert staged.protocol is plain.protocol
    first, again, unstaged = (
        np.concatenate([each.schedule.draw(client, 1).rows for client in each.schedule.present(1)])
        for each in (staged, staged, plain)
    )
    assert np.array_equal(first, again)
    assert np.array_equal(first, unstaged) != game.stages


@dataclass(frozen=True, kw_only=True)
class CopyingSchedule(Schedule):
    originals: int

    def draw(self, client, round_number):
        return super().draw(client % self.originals, round_number)


class Counter(Challenger):
    def __init__(self):
        self.distinct = []

    def observe(self, view):
        self.distinct.append(len(view.messages.round(decimals=3).unique(dim=0)))

    def answer(self, against):
        return Answer([Unscored(attribute="", property="", reason=str(self.distinct))])


@dataclass(frozen=True, eq=False)
class Copying(Game):
    """All clients copy the batches of the first few."""

    name, asks, usage, stages = "copying", "property", ("copying:N",), True

    originals: int = 1

    @classmethod
    def parse(cls, argument, batch_size):
        return cls(int(argument))

    def staged(self, federation):
        schedule = CopyingSchedule(**vars(federation.schedule), originals=self.originals)
        return federation.with_clients(schedule=schedule)

    def start(self, source, attack):
        return Counter()

    def threat_model(self, data, plan):
        yield "The secret is who copies."


def test_one_from_outside_runs(fedlpl_command, monkeypatch):
    monkeypatch.setitem(GAMES, "copying", Copying)
    words = "simulate --game copying:3 --rounds 2 --defense none --engine local --json"
    result = json.loads(fedlpl_command(*words.split()).stdout)
    assert result["runs"][0]["unscored"][0]["reason"] == "[3, 3]"
    assert "The secret is who copies." in result["threat_model"]
