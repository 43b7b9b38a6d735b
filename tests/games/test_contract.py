"""One contract, for every registered game, and for one from outside."""

import json
from dataclasses import MISSING, dataclass, fields

import numpy as np
import pytest

from fedlpl.attacks.registry import ATTACKS
from fedlpl.federation.schedule import Schedule
from fedlpl.games.base import Challenger, Findings, Game
from fedlpl.games.registry import GAMES
from fedlpl.results.simulation import Unscored
from fedlpl.sources.live import Live


def on_a_source(kind, small, recorded_app):
    """A game is named by --game, or needs no settings, or else comes with an app's trace."""
    if any(each.default is each.default_factory is MISSING for each in fields(kind)):
        return (source := recorded_app()), source.game
    if kind.whole_run and not kind.usage:  # it rides along with another game
        return Live(small(game="natural", probes=20)), kind()
    if kind.follows_training:
        settings = {"rows": 600, "share": "updates", "local_epochs": 1, "batch_size": 8}
        settings["clients"] = 16
        return Live(small(game="natural", sensitive="none", optimizer="sgd", **settings)), kind()
    if not kind.usage:
        return Live(small(game="natural", batch_size=2)), kind(trials=range(25))
    # Where a trial is a client it takes many, which differ in what their labels do not tell.
    apart = {"clients": 20, "partition": "by:fnlwgt", "sensitive": "fnlwgt", "rounds": 10}
    settings = apart if kind.whole_run else {}
    settings |= {"witness": "skip"} if "witness" in kind.takes else {}
    return (source := Live(small(game=kind.name, **settings))), source.game


@pytest.mark.parametrize("name", GAMES)
def test_every_game_keeps_it(name, small, recorded_app, scored):
    source, game = on_a_source(GAMES[name], small, recorded_app)
    assert (type(game), game.name) == (GAMES[name], name)
    assert list(game.problems(source.scenario)) == []
    assert not game.usage or "secret" in " ".join(game.threat_model(source.scenario))

    (spec,) = source.scenario.defenses
    plain, staged = (source.job(spec, each) for each in (Game(), game))
    assert staged.protocol.defense == plain.protocol.defense
    assert staged.protocol.learning_rate == plain.protocol.learning_rate
    first, again, unstaged = (
        np.concatenate([job.schedule.draw(client, 1).rows for client in job.schedule.present(1)])
        for job in (staged, staged, plain)
    )
    assert np.array_equal(first, again)
    assert np.array_equal(first, unstaged) != game.stages

    attack = next(kind for kind in ATTACKS.values() if kind.finds == game.asks)()
    assert scored(source, game, attack)[game.headline(source.scenario)].verdict == "leaks"


@dataclass(frozen=True, kw_only=True)
class CopyingSchedule(Schedule):
    originals: int

    def draw(self, client, round_number):
        return super().draw(client % self.originals, round_number)


class Counter(Challenger):
    def __init__(self):
        self.distinct = []

    def wants(self, view):
        return True

    def observe(self, view):
        self.distinct.append(len(view.messages.round(decimals=3).unique(dim=0)))

    def score(self, against):
        return Findings(unscored=[Unscored(attribute="", property="", reason=str(self.distinct))])


@dataclass(frozen=True)
class Copying(Game):
    """All clients copy the batches of the first few."""

    name, asks, usage, stages = "copying", "property", ("copying:N",), True

    originals: int = 1

    @classmethod
    def parse(cls, argument, batch_size):
        return cls(int(argument))

    def staged(self, job):
        schedule = CopyingSchedule(**vars(job.schedule), originals=self.originals)
        return job.with_clients(schedule=schedule)

    def challenger(self, job, attack):
        return Counter()

    def threat_model(self, scenario):
        yield "The secret is who copies."


def test_one_from_outside_runs(fedlpl_command, monkeypatch):
    monkeypatch.setitem(GAMES, "copying", Copying)
    words = "simulate --game copying:3 --rounds 2 --defense none --engine local --json"
    result = json.loads(fedlpl_command(*words.split()).stdout)
    assert result["runs"][0]["unscored"][0]["reason"] == "[3, 3]"
    assert "The secret is who copies." in result["threat_model"]
