import json
import math
import os
import re
import tomllib

import pytest

import fedlpl
from fedlpl.config.commands import EXPERIMENTS
from fedlpl.papers.experiment import experiment_called
from fedlpl.papers.run import judged
from fedlpl.results.reproduction import Reproduction

SMALL = ("tabnet", "--tasks=income", "--sensitive=sex", "--rounds=2", "--engine=local", "--json")


@pytest.mark.slow
def test_a_run_is_saved_drawn_and_never_repeated(fedlpl_command, tmp_path, monkeypatch):
    first = fedlpl_command("reproduce", *SMALL, "--repeats=1", "--out=first")
    assert first.exit_code == 0, first.output
    assert "Runs to do: 1 of 1." in first.stderr
    record = json.loads(first.stdout)
    assert [finding["agrees"] for finding in record["findings"]] == [None, None]
    assert "too small to judge" in record["notes"][0]
    assert record["measurements"][0]["run"]["scores"][0]["auc"] > 0.7
    assert (tmp_path / "first/figure.png").read_bytes().startswith(b"\x89PNG")
    assert "Texas" in (tmp_path / "first/report.html").read_text()

    again = fedlpl_command("reproduce", *SMALL, "--repeats=1")
    assert "Every run is in the cache." in again.stderr

    def broken(scenario):
        raise fedlpl.RunError(f"seed {scenario.study.seed} broke")

    monkeypatch.setattr("fedlpl.papers.runner.simulate", broken)
    more = fedlpl_command("reproduce", *SMALL, "--repeats=2")
    assert more.exit_code == 1
    assert "Runs to do: 1 of 2." in more.stderr
    kept, failed = json.loads(more.stdout)["measurements"]
    assert (kept, failed["failure"]) == (record["measurements"][0], "seed 1 broke")


def test_the_feasible_region(fedlpl_command):
    done = fedlpl_command("reproduce", "feasible-region", "--repeats=5", "--json")
    record = json.loads(done.stdout)
    assert [finding["agrees"] for finding in record["findings"]] == [True] * 3
    assert record["tables"]["best of order ∞"][-1][1] == pytest.approx(math.log2(0.81 / 0.59))


@pytest.mark.skipif(not os.environ.get("FEDLPL_DATA_DIR"), reason="needs LFWA+")
def test_attractive_and_male_correlate_as_published(root, monkeypatch):
    from fedlpl.data import lfwa

    monkeypatch.setattr(lfwa, "read_images", lambda root, names: None)
    experiment = experiment_called("fundamental-leakage")
    tables, place = experiment.compute(experiment.full, None), experiment.full.tasks.index
    correlation = tables["correlation"][place("Attractive")][place("Male")]
    assert correlation == pytest.approx(-0.30935, abs=1e-5)
    # A label gives itself away in full, and 41% of the photos smile.
    assert 2 ** -tables["fundamental"][place("Smiling")][place("Smiling")] == pytest.approx(
        0.59, abs=0.01
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("whackamole", "did you mean 'whack-a-mole'?"),
        ("layers --tasks Smilng", "did you mean 'Smiling'?"),
        ("layers --tasks Male --sensitive Male", "no secret"),
        ("layers --rounds 0", "--rounds is '0'"),
        ("whack-a-mole --lengths 5,x", "--lengths is 'x'"),
        ("whack-a-mole --quick --censored Male", "none of the tasks"),
        ("layers --lengths 5", "no use for --lengths"),
        ("fundamental-leakage --tasks Male", "no use for --tasks"),
        ("melis --quick --sensitive Black", "choose from race, sex"),
        ("layers --quick", "fedlpl data fetch lfwa"),
        ("fundamental-leakage", "fedlpl data fetch lfwa"),
        ("layers --redraw nowhere", "cannot read nowhere"),
        ("layers --redraw {fixtures}/result-format-1.json", "not from fedlpl reproduce"),
        ("layers --redraw {fixtures}/reproduction-format-1.json", "a result of maxent-adult"),
        ("layers --redraw x --quick", "leave out --quick"),
    ],
)
def test_bad_input(fedlpl_command, monkeypatch, root, words, message):
    monkeypatch.delenv("FEDLPL_DATA_DIR", raising=False)
    words = [word.format(fixtures=root / "tests/fixtures") for word in words.split()]
    done = fedlpl_command("reproduce", *words)
    assert done.exit_code == 2
    assert message in done.stderr


def test_a_stored_result_is_redrawn(fedlpl_command, root):
    stored = root / "tests/fixtures/reproduction-format-1.json"
    done = fedlpl_command("reproduce", "maxent-adult", "--redraw", stored)
    assert done.exit_code == 0
    assert "Under MaxEnt, some attribute" in done.stdout
    opened = Reproduction.load(stored).model_dump(mode="json", exclude_unset=True)
    # Format 1 had no such field at first, and loading fills it in.
    assert [each.pop("diverged") for each in opened["measurements"]] == [False, False]
    assert opened == json.loads(stored.read_text()) | {"format": 2}


def test_a_wheel_carries_every_study_file(root):
    build = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    files = [path.name for path in (root / "experiments/papers").iterdir() if path.is_file()]
    carried = {f"experiments/papers/{x}": f"fedlpl/papers/studies/{x}" for x in files}
    assert carried.items() <= build["targets"]["wheel"]["force-include"].items()


def test_committed_findings_follow_from_their_measurements(root):
    records = list(map(Reproduction.load, (root / "experiments/papers/results").iterdir()))
    assert {record.experiment for record in records} == set(EXPERIMENTS)
    for record in records:
        assert judged(record).to_json() == record.to_json()


def test_the_manual_gives_the_flags_of_each_committed_result(root):
    table = (root / "docs/papers.md").read_text().partition("| name | flags |")[2]
    rows = re.findall(r"^\| `([\w-]+)` \| (?:`(.*?)` )?\|", table.partition("\n\n")[0], re.M)
    documented = {f"fedlpl reproduce {name} {flags}".strip() for name, flags in rows}
    folders = (root / "experiments/papers/results").iterdir()
    assert documented == {Reproduction.load(folder).command for folder in folders}
    assert {name for name, _ in rows} == set(EXPERIMENTS)
