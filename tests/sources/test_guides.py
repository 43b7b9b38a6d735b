import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedlpl import Result, Study
from fedlpl.commands import hosted, simulate
from fedlpl.preparation.prepare import prepare
from fedlpl.report import delivery
from fedlpl.sources.app.run import choose_run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_guide_to_traces(root, fedlpl_command, capsys):
    page = root / "docs/traces.md"
    lines = blocks(page, "sh")[0].splitlines()
    simulated, attacked = (fedlpl_command(*shlex.split(line)[1:], "--json") for line in lines)
    assert "will take about 33 MB, with a copy of the records" in simulated.stderr
    live, again = json.loads(simulated.stdout), json.loads(attacked.stdout)
    assert again == live | {"command": "fedlpl attack runs/kept"}
    assert again["runs"][0]["leakage"][0]["trials"] == 40
    assert Path("runs/replayed/report.html").exists()
    benchmark = json.loads(fedlpl_command(*shlex.split(blocks(page, "sh")[1])[1:], "--json").stdout)
    assert [x["verdict"] for x in benchmark["results"] if x["headline"]] == ["leaks"] * 2
    exec(blocks(page, "python")[0])
    assert re.fullmatch(r"\(4, 2\d{4}\)\n", capsys.readouterr().out)


def test_a_folder_without_a_trace_gets_the_remedy(fedlpl_command):
    for folder, remedy in ((".", "--keep-trace"), ("nowhere", "is not a folder")):
        outcome = fedlpl_command("attack", folder)
        assert outcome.exit_code == 2
        assert remedy in outcome.stderr


def study_app(root, command):
    """The app that the guide's command names, with the run config that it gives."""
    _, _, app, *options = shlex.split(command.replace("$PWD/", ""))
    assert options[:-1] == ["--stream", "--federation-config", "num-supernodes=4", "--run-config"]
    table = tomllib.loads((root / app / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    given = tomllib.loads(options[-1])
    assert set(given) <= set(table["config"])
    return table | {"config": table["config"] | given | {"rounds": 8, "sensitive": "sex"}}


@pytest.fixture
def guide(root, isolated, tmp_path):
    """Runs the guide's example, at fewer nodes, and its study under a real SuperLink."""
    folder = tmp_path / "guide"
    app = shutil.copytree(root / "strategies", folder / "strategies") / "flower_app"
    shutil.copy(Path(__file__).with_name("comparing_app.py"), app / "income/both.py")
    project = app / "pyproject.toml"
    project.write_text(re.sub(r"income\.(\w+)_app:app", r"income.both:\1", project.read_text()))
    record, *_, study = blocks(root / "docs/own-flower-app.md", "sh")
    (folder / "study.json").write_text(json.dumps(study_app(root, study)))
    script = record.replace("num-supernodes=40", "num-supernodes=4")
    environment = os.environ | {
        "HOME": str(folder),
        "FLWR_HOME": str(folder / "flwr"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    helper = Path(__file__).with_name("under_superlink.py")
    with (folder / "log").open("w") as log:
        command = [*isolated, sys.executable, helper, script]
        done = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log)
    print((folder / "log").read_text())
    assert done.returncode == 0
    assert "Traceback" not in (folder / "log").read_text()  # which flwr run would not tell
    return folder


@pytest.mark.slow
def test_the_guide_to_apps_and_their_results_are_unchanged(
    guide, root, fedlpl_command, monkeypatch
):
    monkeypatch.chdir(guide)
    for name in ("FedAvg", "FedProx", "FedAdam"):
        plain, recorded = torch.load(f"runs/{name}/finals.pt", weights_only=True)
        # Two replies add up to the same bits in either order.
        torch.testing.assert_close(recorded, plain, rtol=0, atol=0)
        assert len(choose_run(Path("runs", name), None).replies) == 4

    setting, truth, attack = blocks(root / "docs/own-flower-app.md", "sh")[1].splitlines()
    task = setting.removeprefix("task=")
    monkeypatch.setattr(sys, "argv", shlex.split(truth.replace("$task", task))[1:])
    runpy.run_path(task, run_name="__main__")
    monkeypatch.setattr(delivery, "save", lambda result, folder, force: folder)  # drawing is slow
    outcome = fedlpl_command(
        *shlex.split(attack.replace("$task", task))[1:], "--effort", 0.1, "--json"
    )
    found = json.loads(outcome.stdout)["attack"]
    assert {guess["client"] for guess in found["properties"][0]["guesses"]} == {"0", "1", "2", "3"}
    assert found["properties"][0]["control_passed"]
    assert found["imitation"].startswith("one epoch of SGD")
    assert found["agreement"] > 0.9

    settings = hosted._settings(json.loads(Path("study.json").read_text())["config"])
    local = simulate.simulate(prepare(Study(**settings | {"out": "runs/local"}, engine="local")))
    for ours, theirs in zip(local.runs, Result.load("runs/study").runs, strict=True):
        assert theirs.guarantees == ours.guarantees
        assert theirs.accuracy == pytest.approx(ours.accuracy, abs=1e-3)
        (stock,), (own,) = theirs.leakage, ours.leakage
        assert (stock.trials, stock.label_only_auc) == (4 * 8, own.label_only_auc)
        # Clients that are not stacked round otherwise, which may swap one pair of trials.
        assert (stock.auc, stock.verdict) == (pytest.approx(own.auc, abs=0.005), own.verdict)
    assert local.runs[0].leakage[0].auc > 0.9
    rounds = sorted(Path("runs/local").glob("trace/server/*/round-*"))
    assert len(rounds) == 2 * 8
    for file in rounds:
        stock = load_file(Path("runs/study") / file.relative_to("runs/local"))
        torch.testing.assert_close(stock, load_file(file), rtol=1e-4, atol=1e-5)
