"""`fedlpl attack --attack NAME`, on a simulation's trace and on an app's."""

import copy
import json
from pathlib import Path

import pytest
import torch

from fedlpl import Benchmark
from fedlpl.models.network import seeded
from fedlpl_record import TraceWriter

TASK = Path(__file__).parents[1] / "sources/their_task.py"
CODE = "--model", f"{TASK}:wide", "--data", f"{TASK}:auxiliary"
TRUTH = "--truth", f"{TASK}:clients"


def attacks(*names):
    return [word for name in names for word in ("--attack", name)]


def headlines(outcome):
    return {
        (x["attack"], x["defense"]): x
        for x in json.loads(outcome.stdout)["results"]
        if x["headline"]
    }


@pytest.fixture
def app(task, tmp_path):
    """Clients take one step on four records each. With `shift`, on another's."""

    def record(shift=0, noise=0.0):
        inputs, labels, _ = task.clients()
        model, trace = task.wide(), TraceWriter(tmp_path / "app")
        trace.sent(1, model)
        for client in range(24):
            rows, own = slice(4 * client, 4 * client + 4), copy.deepcopy(model)
            torch.nn.functional.cross_entropy(own(inputs[rows]), labels[rows]).backward()
            reply = [x - 0.1 * x.grad + noise * torch.randn_like(x) for x in own.parameters()]
            trace.received((client + shift) % 24, reply)

    return lambda **how: seeded(lambda: record(**how), 0) or tmp_path / "app"


def test_on_an_app_it_finds_labels_members_and_records(app, fedlpl_command):
    names = "labels", "membership", "fedmia", "tableak:steps=100,restarts=2"
    flags = *CODE, *TRUTH, "--local-epochs", 1, "--optimizer", "sgd", *attacks(*names, "imprint")
    found = headlines(
        fedlpl_command("attack", app(), *flags, "--examples", "--out", "own", "--json")
    )
    assert {name: x["verdict"] for (name, _), x in found.items()} == dict.fromkeys(names, "leaks")
    result = Benchmark.load("own")
    assert result.skipped[0].attack == "imprint"
    assert result.examples[0].rows[0].recovered[0] in Path("own/report.html").read_text()
    assert "Non-members are records of --data" in " ".join(result.threat_model)

    found = headlines(fedlpl_command("attack", app(shift=1), *flags, "--no-examples", "--json"))
    # The records did train, at the next client, which fedmia's AUC still shows.
    assert found.pop(("fedmia", "as recorded"))["shown_by"] in ([], ["auc"])
    assert {x["verdict"] for x in found.values()} == {"not shown", "inconclusive"}


def test_a_poor_imitation_makes_not_shown_inconclusive(app, fedlpl_command):
    outcome = fedlpl_command("attack", app(noise=3.0), *CODE, *TRUTH, *attacks("labels"))
    assert "Inconclusive: the imitation is poor" in outcome.stdout


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (attacks("labels"), "add --truth"),
        (["--truth", "t.csv", "--task", "outcome", *attacks("sme")], "--truth has none"),
        ([*TRUTH, *attacks("decoder")], "it reads activations"),
        ([*TRUTH, *attacks("lables")], "did you mean 'labels'"),
    ],
)
def test_what_cannot_be_scored_is_refused(app, task, fedlpl_command, flags, reason):
    task.clients()[2].to_csv("t.csv", index=False)
    outcome = fedlpl_command("attack", app(), *CODE, "--train", f"{TASK}:train", *flags)
    assert (outcome.exit_code, reason in outcome.stderr) == (2, True)


def test_on_a_simulation_it_attacks_under_each_defense(fedlpl_command):
    study = "--rounds", 3, "--clients", 4, "--batch-size", 1, "--engine", "local", "--keep-trace"
    defenses = "--defense", "none", "--defense", "ldp:epsilon=1"
    fedlpl_command("simulate", *study, *defenses, "--sensitive", "none", "--out", "kept")
    outcome = fedlpl_command("attack", "kept", *attacks("analytic", "property"), "--json")
    plain, noised = headlines(outcome).values()
    assert (plain["score"], plain["trials"], plain["verdict"]) == (1, 12, "leaks")
    assert (noised["defense"], noised["verdict"]) == ("ldp:epsilon=1", "not shown")
    assert "staged no secret" in json.loads(outcome.stdout)["skipped"][0]["reason"]
