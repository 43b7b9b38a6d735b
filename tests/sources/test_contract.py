"""One contract, for every registered source and for one from outside; any attack runs on any."""

import json
from dataclasses import replace

import pytest
import torch

from fedlpl.attacks.registry import ATTACKS
from fedlpl.config.attack import AttackSettings
from fedlpl.flower import client_app
from fedlpl.games.registry import GAMES
from fedlpl.metrics.means import means
from fedlpl.sources.frozen import Frozen
from fedlpl.sources.live import Hosted, Live
from fedlpl.sources.registry import SOURCES
from fedlpl.storage import container
from fedlpl.workflows.attack import open_trace
from fedlpl.workflows.simulate import simulate

UNSTAGED = {"sensitive": "none", "game": "natural", "clients": 3, "rounds": 6, "batch_size": 4}


@pytest.fixture
def stored(small, tmp_path, monkeypatch):
    """A scenario, and its trace as a source."""

    def record(**settings):
        scenario = small(**UNSTAGED | settings, keep_trace=True, out=tmp_path)
        monkeypatch.setattr("fedlpl.data.catalog.load", lambda *_, **__: scenario.dataset)
        simulate(scenario)
        return scenario, open_trace(AttackSettings(folder=tmp_path))

    return record


@pytest.fixture
def examples(small, stored, recorded_app, plain_grid, monkeypatch):
    """How to make each source. A new one needs a line here."""

    def hosted():
        scenario = small(**UNSTAGED)
        monkeypatch.setattr("fedlpl.workflows.hosted.prepare", lambda study: scenario)
        return Hosted(scenario, plain_grid(client_app, 3, UNSTAGED))

    return {
        "live": lambda: Live(small(**UNSTAGED)),
        "hosted": hosted,
        "frozen": lambda: Frozen(small(**UNSTAGED), None, ATTACKS["labels"]()),
        "simulation": lambda: stored()[1],
        "flower": recorded_app,
    }


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_keeps_it(name, examples, found):
    source, game = examples[name](), GAMES["labels"](trials=range(6))
    assert type(source) is SOURCES[name]
    (spec,) = source.scenario.defenses
    job, views, again = source.job(spec, game), [], []
    trained = source.rounds(job, views.append)
    source.rounds(source.job(spec, game), again.append)
    assert len(views) == job.plan.rounds
    assert [view.number for view in views] == sorted({view.number for view in views})
    for view, same in zip(views, again, strict=True):
        assert view.messages.shape == (len(view.clients), len(trained.weights))
        assert torch.equal(view.messages, same.messages)

    # Only if the truth is that of the messages can the labels come out right.
    (labels,) = means(found(source, game, ATTACKS["labels"]()).trials, "labels")
    assert labels.trials == 6
    assert labels.score > max(0.9, labels.baseline)


@pytest.mark.parametrize(
    ("game", "attack", "settings"),
    [
        ("reconstruction", "analytic", {"batch_size": 1}),
        ("labels", "labels", {"share": "updates", "local_steps": 2, "rounds": 30}),
        ("membership", "membership", {"defense": "dp-sgd:noise=0.01"}),
    ],
)
def test_a_trace_gives_the_findings_of_its_live_run(stored, found, game, attack, settings):
    scenario, trace = stored(**settings)
    game, attack = GAMES[game](trials=range(scenario.plan.rounds)), ATTACKS[attack]()
    live, replayed = (found(source, game, attack) for source in (Live(scenario), trace))
    assert replayed == live
    headline = means(live.trials, game.risk)[0]
    assert (headline.trials, headline.verdict) == (scenario.plan.rounds, "leaks")


def test_one_from_outside_opens_its_own_trace(small, fedlpl_command, tmp_path, monkeypatch):
    class Blanked(Live):
        """Its trace kept the models, and none of the messages."""

        @classmethod
        def open(cls, folder, header, settings):
            return cls(small(seed=int(header.id)))

        def rounds(self, job, observe):
            return super().rounds(job, lambda x: observe(replace(x, messages=0 * x.messages)))

    monkeypatch.setitem(SOURCES, "blanked", Blanked)
    container.write_json(tmp_path / "own/trace.json", container.Header(origin="blanked", id="7"))
    (run,) = json.loads(fedlpl_command("attack", "own", "--json").stdout)["runs"]
    (live,) = simulate(small(seed=7)).runs
    assert run["model_sha256"] == live.model_sha256
    assert (run["leakage"][0]["verdict"], live.leakage[0].verdict) == ("not shown", "leaks")
