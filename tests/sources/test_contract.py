"""Every game on every source, and a source from outside."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedlpl.attacks.registry import ATTACKS, parse_attack
from fedlpl.commands.attack import OPENERS, open_trace
from fedlpl.commands.bench import attacked
from fedlpl.commands.simulate import simulate
from fedlpl.config.attack import AttackSettings
from fedlpl.core import Question
from fedlpl.flower import client_app
from fedlpl.games.registry import GAMES
from fedlpl.measure import measure
from fedlpl.models.network import with_weights
from fedlpl.sources.live import Frozen, Live, Simulation
from fedlpl.storage import container
from fedlpl_record import TraceWriter

UNSTAGED = {"sensitive": "none", "game": "natural", "clients": 3, "rounds": 6, "batch_size": 4}
EPOCHS = {"share": "updates", "local_epochs": 1, "optimizer": "sgd"}
# Real clients that differ in what their labels do not tell.
APART = {"clients": 24, "partition": "by:fnlwgt", "sensitive": "fnlwgt", "rows": 4000}
OF_THE_RUN = UNSTAGED | EPOCHS | {"rows": 600, "clients": 16, "batch_size": 8, "rounds": 12}
OF_PEOPLE = UNSTAGED | EPOCHS | {"rows": 3000, "clients": 40, "batch_size": 64, "rounds": 2}
# For each game: an attack, and a study in which it finds a leak.
PLAYS = {
    "planted": ("property", {"game": "planted", "rounds": 12}),
    "matched": ("property", {"game": "matched", "rounds": 12}),
    "natural": ("property", {"game": "natural", "rounds": 12}),
    "holders": ("property", APART | EPOCHS | {"game": "holders", "rounds": 2}),
    "whole run": (
        "property",
        EPOCHS | {"game": "natural", "probes": 20, "rounds": 2, "clients": 60},
    ),
    "record": ("attribute", {"game": "record", "witness": "skip", "rounds": 2, "rows": 2000}),
    "reconstruction": ("analytic", UNSTAGED | {"batch_size": 1}),
    "labels": ("labels", UNSTAGED),
    "membership": ("membership", UNSTAGED | {"rounds": 40, "batch_size": 8}),
    "membership of the run": ("fedmia", OF_THE_RUN),
    "reconstruction of the run": ("sratta", OF_THE_RUN),
    "attribute of a person": ("person-attribute", OF_PEOPLE | {"sensitive": "race"}),
    "label of a person": ("person-label", OF_PEOPLE),
    "label rates": ("label-rate", OF_PEOPLE | {"clients": 12, "partition": "dirichlet:0.5"}),
    "absent values": ("absence", OF_PEOPLE | {"clients": 2, "partition": "by:sex"}),
}
# An app's clients cannot be made to stage a secret, or to send their records one by one.
PAST = [(game, "app") for game in ("planted", "matched", "natural", "record")]


def question_to(system, name):
    """The system's own game of that name, or else a new one about the same secrets."""
    new = GAMES[name](secrets=system.games[0].secrets)
    game = {game.name: game for game in (new, *system.games)}[name]
    chosen = {"probes": 20} if name == "whole run" else {}
    return Question(replace(game, trials=range(12), **chosen), ATTACKS[PLAYS[name][0]]())


@pytest.fixture
def sources(small, plain_grid, tmp_path, monkeypatch):
    """Each makes a source of the study that suits a game, and the question. A new one goes here."""

    def asked(system, name):
        return system.source(system.defenses[0]), question_to(system, name)

    def live(name):
        return asked(Simulation(small(**PLAYS[name][1])), name)

    def hosted(name):
        scenario = small(**PLAYS[name][1])
        monkeypatch.setattr("fedlpl.commands.hosted.prepare", lambda study: scenario)
        grid = plain_grid(client_app, scenario.plan.clients, {"game": name})
        return asked(Simulation(scenario, grid=grid), name)

    def frozen(name):
        scenario = small(**PLAYS[name][1])
        question = question_to(Simulation(scenario), name)
        return Frozen(scenario, question), question

    def stored(name):
        scenario = small(**PLAYS[name][1], keep_trace=True, out=tmp_path)
        monkeypatch.setattr("fedlpl.data.catalog.load", lambda *_, **__: scenario.data.dataset)
        simulate(scenario)
        return asked(open_trace(AttackSettings(folder=tmp_path)), name)

    def app(name):
        scenario = small(**PLAYS[name][1] | {"game": "natural", "witness": None})
        return asked(open_trace(as_an_app(scenario, tmp_path)), name)

    return {"live": live, "hosted": hosted, "frozen": frozen, "stored": stored, "app": app}


def as_an_app(scenario, folder):
    """Record a simulation as a user would their own app, and return what they would bring to it."""
    source, data, trace = Simulation(scenario).source("none"), scenario.data, TraceWriter(folder)
    protocol, drawn = source.knowledge.protocol, []
    for view in source.rounds():
        trace.sent(view.number, with_weights(scenario.model, view.weights, None))
        for client, message in zip(view.clients, view.messages, strict=True):
            reached = view.weights - message * protocol.step_size / protocol.scale
            trace.received(client, with_weights(scenario.model, reached, None))
            drawn += [(row, client, view.number) for row in source.truth.rows(view, client)]
    whose = pd.DataFrame(drawn, columns=["row", "client", "round"])
    if scenario.plan.epochs:  # each client trains on the same records in every round
        whose = whose.drop(columns="round").drop_duplicates()

    def records(rows, **columns):
        secret = (
            scenario.game.holds[:1, rows].any(axis=0) if scenario.game.secrets else rows % 2 == 0
        )
        table = pd.DataFrame({"secret": np.where(secret, "yes", "no"), **columns})
        return data.records.inputs[rows], data.labels.codes[rows], table

    rows = whose.pop("row").to_numpy()
    recipe = {"local_epochs": 1} if scenario.plan.epochs else {"local_steps": 1}
    return AttackSettings(
        folder=folder,
        model=scenario.model,
        data=records(np.concatenate([data.split.attacker, data.split.held_out])),
        truth=records(rows, **{name: column.to_numpy() for name, column in whose.items()}),
        sensitive="secret=yes",
        optimizer="sgd",
        learning_rate=protocol.learning_rate,
        batch_size=scenario.plan.batch_size,
        effort=0.15,
        probes=0,
        **recipe,
    )


SOURCES = ["live", "hosted", "frozen", "stored", "app"]


@pytest.mark.parametrize(
    ("game", "kind"),
    [(game, kind) for game in GAMES for kind in SOURCES if (game, kind) not in PAST],
)
def test_every_game_finds_its_leak_on_every_source(game, kind, sources):
    source, question = sources[kind](game)
    assert list(source.obstacles(question)) == []
    headline = question.game.headline(source.truth.data)
    scores = {score.metric: score for score in attacked(source, question, 0).scores}
    assert (scores[headline].verdict, scores[headline].risk) == ("leaks", question.game.risk)


@pytest.mark.parametrize(("game", "kind"), PAST)
def test_the_rest_are_refused_with_the_reason(game, kind, sources):
    source, question = sources[kind](game)
    assert "staged no secret" in next(source.obstacles(question))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_gives_the_same_rounds_in_order_each_time(kind, sources):
    source, _ = sources[kind]("labels")
    views, again = list(source.rounds()), list(source.rounds())
    assert len(views) == source.knowledge.plan.rounds
    assert [view.number for view in views] == sorted({view.number for view in views})
    for view, same in zip(views, again, strict=True):
        assert view.messages.shape == (len(view.clients), len(source.trained.weights))
        assert torch.equal(view.messages, same.messages)


@pytest.mark.parametrize("game", ["matched", "whole run", "reconstruction", "labels", "membership"])
def test_a_trace_gives_the_answers_of_its_live_run(game, sources):
    live, stored = (sources[kind](game) for kind in ("live", "stored"))
    assert measure(stored[0], [stored[1]]).answers == measure(live[0], [live[1]]).answers


def test_no_message_is_a_trial_twice(small):
    source = Simulation(small(**UNSTAGED)).source("none")
    question = Question(GAMES["labels"](trials=range(30)), parse_attack("labels"))
    (answer,) = measure(source, [question]).answers
    assert answer.trials.rounds == [number for number in range(1, 7) for _ in range(3)]


def test_one_from_outside_opens_its_own_trace(small, fedlpl_command, tmp_path, monkeypatch):
    class Blanked(Live):
        """Its trace kept the models, and none of the messages."""

        def rounds(self, start=None):
            for view in super().rounds(start):
                yield replace(view, messages=0 * view.messages)

    class Blanking(Simulation):
        def source(self, defense):
            return Blanked(self, defense, super().source(defense).federation)

    monkeypatch.setitem(
        OPENERS, "blanked", lambda _, header, __: Blanking(small(seed=int(header.id)))
    )
    container.write_json(tmp_path / "own/trace.json", container.Header(origin="blanked", id="7"))
    (run,) = json.loads(fedlpl_command("attack", "own", "--json").stdout)["runs"]
    (live,) = simulate(small(seed=7)).runs
    assert run["model_sha256"] == live.model_sha256
    assert (run["leakage"][0]["verdict"], live.leakage[0].verdict) == ("not shown", "leaks")
