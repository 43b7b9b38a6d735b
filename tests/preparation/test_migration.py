"""Runs that an earlier release began on a user's table. Never write these fixtures anew.

The table has people's names, `MW` beside `mW`, and a huge cell, so today's reading differs.
"""

import json
import shutil

import pytest

from fedlpl import InputError, Result, Study, attack
from fedlpl import run as run_study
from fedlpl.commands.checkpoints import resumed
from fedlpl.preparation.migration import OLD_READING, as_it_began, with_old_censoring
from fedlpl.storage import container
from fedlpl.storage.checkpoints import StoredCheckpoint

BEGAN = "--data own.csv --task y --sensitive none --defense none --rounds 6 --clients 2"


@pytest.fixture(autouse=True)
def _copied(root, tmp_path, monkeypatch):
    shutil.copytree(root / "tests/fixtures/own-table-format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_a_trace_of_updates_keeps_its_reading_and_its_game(fedlpl_command):
    done = fedlpl_command(
        "attack", "updates", "--model", "model.py:net", "--data", "own.csv", "--json"
    )
    result = json.loads(done.stdout)
    assert OLD_READING in done.stderr
    assert (result["runs"][0]["accuracy"], result["runs"][0]["whole_run"]) == (0.65625, [])
    assert result["study"]["game"] == "planted"


@pytest.mark.parametrize("words", ["--out runs/stopped", f"{BEGAN} --batch-size 8 --device cpu"])
def test_a_checkpoint_goes_on_with_its_reading(fedlpl_command, tmp_path, caplog, words):
    shutil.copytree("stopped", "runs/stopped")
    done = fedlpl_command("simulate", *words.split(), "--resume", "--engine", "local", "--json")
    assert OLD_READING in caplog.text
    assert "going on from the checkpoint" in caplog.text
    (run,) = json.loads(done.stdout)["runs"]
    assert run["learning_curve"][-1]["loss"] == pytest.approx(0.57258, abs=1e-5)  # as it ended then


def test_a_run_that_stops_a_second_time_still_goes_on(tmp_path):
    (path,) = tmp_path.glob("stopped/checkpoints/*")
    kept, arrays = container.read_arrays(path, StoredCheckpoint)
    again = as_it_began(kept.study | {"read": ["missing=zz"]})
    container.write_arrays(path, kept.model_copy(update={"study": again}), arrays)
    assert list(resumed(Study(out="stopped", resume=True, read="missing=zz")).read) == again["read"]


@pytest.fixture
def censored(root, tmp_path):
    shutil.rmtree("stopped")
    shutil.copytree(root / "tests/fixtures/censoring-format-1", tmp_path, dirs_exist_ok=True)


def test_a_censored_trace_keeps_its_wide_layer_and_says_its_recipe(fedlpl_command, censored):
    words = "attack traced --model model.py:net --data rows.csv --json"
    done = fedlpl_command(*words.split())
    (run,) = json.loads(done.stdout)["runs"]
    assert "recorded with the settings" not in done.stderr
    assert run["defense"].startswith("grad:hide=sex,weight=2,width=0,label=false,depth=1,")
    assert (run["optimizer"], run["model_sha256"][:12]) == ("sgd", "43d06a1efba7")
    assert run["accuracy"] == pytest.approx(0.57895, abs=1e-5)  # as it was scored then


@pytest.mark.parametrize(
    "words",
    [
        "--out runs/stopped",
        "--data rows.csv --task y --sensitive none --rounds 8 --clients 2 --batch-size 8 "
        "--device cpu --defense maxent:hide=sex --defense +focal:hide=town",
    ],
)
def test_a_censored_checkpoint_goes_on_by_its_recipe(fedlpl_command, censored, caplog, words):
    shutil.copytree("stopped", "runs/stopped")
    more = "--model model.py:net --resume --engine local --json"
    (run,) = json.loads(fedlpl_command("simulate", *words.split(), *more.split()).stdout)["runs"]
    assert "going on from the checkpoint" in caplog.text
    assert run["learning_curve"][-1]["loss"] == pytest.approx(0.6800045, abs=1e-6)  # as then


@pytest.mark.parametrize("words", ["--out runs/stopped", "--defense narrow --rounds 8"])
def test_a_code_from_before_its_stretch_keeps_its_bound(fedlpl_command, censored, caplog, words):
    shutil.copytree("unstretched", "runs/stopped")
    more = "--data rows.csv --task y --sensitive none --clients 2 --batch-size 8 --device cpu "
    more += "--model model.py:net --resume --engine local --json"
    (run,) = json.loads(fedlpl_command("simulate", *words.split(), *more.split()).stdout)["runs"]
    assert "going on from the checkpoint" in caplog.text
    assert run["learning_curve"][-1]["loss"] == pytest.approx(0.7417086, abs=1e-6)  # as then


def test_only_a_code_that_would_now_differ_is_given_its_old_bound():
    stored = {"probes": 0, "model": "cnn256", "defense": ["none", "maxent:hide=a+ldp"]}
    assert as_it_began(stored)["code_stretch"] == 1
    for change in ({"model": "mlp"}, {"defense": ["ldp"]}, {"code_stretch": None}):
        assert as_it_began(stored | change).get("code_stretch") is None


def test_censoring_from_before_the_restraint_goes_on_without_it():
    stored = {"examples": False, "defense": ["none", "dropout+grad:hide=a"]}
    assert as_it_began(stored)["code_restraint"] == 0
    assert as_it_began(stored | {"code_restraint": 1})["code_restraint"] == 1
    assert "code_restraint" not in as_it_began(stored | {"defense": ["narrow"]})


def test_a_run_from_before_the_mean_of_weights_ends_on_its_last_step():
    stored = {"examples": False, "model": "cnn256"}
    assert as_it_began(stored)["average"] == 0
    assert as_it_began(stored | {"average": None})["average"] is None
    assert "average" not in as_it_began(stored | {"model": "mlp"})


def test_only_censoring_links_get_the_old_recipe_and_only_once():
    specs = ["ldp:clip=1e+2+my/grad:x.py", "dropout+grad:hide=a,weight=1e+2+ml-arl:hide=b+topk"]
    plain, chain = once = with_old_censoring(specs)
    assert plain == specs[0]
    assert [link.count("width=0") for link in chain.split("+")] == [0, 0, 1, 1, 0]
    assert with_old_censoring(once) == once
    assert "optimizer" not in as_it_began({"defense": specs[:1]})


def test_split_learning_keeps_the_rate_that_it_began_with():
    stored = {"setting": "split", "model": "mlp", "defense": ["rr"], "learning_rate": None}
    assert as_it_began(stored)["learning_rate"] == 0.4
    assert as_it_began(stored | {"probes": 0})["learning_rate"] is None


@pytest.fixture
def sites(root, tmp_path):
    """Today its files would give people, sites, classes, fewer rows and one more column."""
    shutil.rmtree("stopped")
    shutil.copytree(root / "tests/fixtures/sites-format-1", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("name", "model"), [("private", "plain"), ("frozen", "net")])
def test_a_trace_on_sites_keeps_its_rows_inputs_and_model(fedlpl_command, sites, name, model):
    done = fedlpl_command(
        "attack", name, "--model", f"model.py:{model}", "--data", "sites", "--json"
    )
    (then,), result = Result.load(name).runs, json.loads(done.stdout)
    (run,) = result["runs"]
    assert (run["accuracy"], run["model_sha256"]) == (then.accuracy, then.model_sha256)
    assert result["data"]["rows"] == 120
    assert "recorded with the settings" not in done.stderr
    assert all("clients' rows" in each["public"][-1] for each in run["guarantees"])


def test_a_checkpoint_on_sites_goes_on_and_its_old_bound_does_not(fedlpl_command, sites, caplog):
    words = "simulate --out stopped --model model.py:plain --resume --engine local --json"
    runs = json.loads(fedlpl_command(*words.split()).stdout)["runs"]
    assert "going on from the checkpoint" in caplog.text
    losses = [run["learning_curve"][-1]["loss"] for run in runs]
    assert losses == pytest.approx([1.0915196, 1.0784737], abs=1e-6)  # as they ended then
    assert runs[0]["guarantees"][0]["neighbors"] == "zero-out"


@pytest.fixture
def regression(root, tmp_path):
    """Written by b6a3ec4. Today its target would have other bins, and its clinics be sites."""
    shutil.rmtree("stopped")
    shutil.copytree(root / "tests/fixtures/regression-format-1", tmp_path, dirs_exist_ok=True)


def test_a_trace_of_a_regression_keeps_its_bins_and_clients(regression):
    then = Result.load("traced")
    now = attack("traced", model="model.py:net", data="rows.csv", examples=True)
    (stored,), (run,) = then.runs, now.runs
    assert (now.data.classes, now.data.sites) == (then.data.classes, then.data.sites)
    assert (run.accuracy, run.model_sha256) == (stored.accuracy, stored.model_sha256)
    assert run.guarantees
    assert all("clients' rows" in each.public[-1] for each in run.guarantees)


def test_a_trace_of_format_1_refuses_data_that_changed(regression, tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text(file.read_text().replace(",f,", ",m,", 1))
    with pytest.raises(InputError, match="has changed since"):
        attack("traced", model="model.py:net", data="rows.csv")


@pytest.mark.parametrize(
    "words",
    [
        "--out runs/stopped",
        "--data rows.csv --task stay --objective regression --partition by:clinic --rounds 6 "
        "--sensitive none --defense none --batch-size 8 --device cpu",
    ],
)
def test_a_checkpoint_of_a_regression_goes_on(fedlpl_command, regression, caplog, words):
    shutil.copytree("stopped", "runs/stopped")
    more = "--model model.py:net --resume --engine local --json"
    (run,) = json.loads(fedlpl_command("simulate", *words.split(), *more.split()).stdout)["runs"]
    assert "going on from the checkpoint" in caplog.text
    assert run["learning_curve"][-1]["loss"] == pytest.approx(0.3668709, abs=1e-6)  # as then


def test_an_old_run_that_is_traced_anew_claims_no_more(regression):
    old = {"data": "rows.csv", "task": "stay", "read": "rules=earlier", "defense": "dp-sgd"}
    small = {"sensitive": "none", "rounds": 2, "engine": "local", "keep_trace": True}
    live = run_study(Study(**old, **small, out="again"))
    (guarantee,) = attack("again").runs[0].guarantees
    assert [guarantee] == live.runs[0].guarantees
    assert "clients' rows" in guarantee.public[-1]
