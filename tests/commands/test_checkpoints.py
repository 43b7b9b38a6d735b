"""A run that is stopped and goes on gives the bits of one that never stopped."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from fedlpl import InputError, Result, Study
from fedlpl.commands import checkpoints, simulate
from fedlpl.preparation.prepare import prepare
from fedlpl.storage import checkpoints as stored_checkpoints
from fedlpl.storage import container

DROPS_OUT = f"{Path(__file__).parents[2]}/strategies/own_model.py:build"
FEEDBACK = f"{Path(__file__).parents[2]}/strategies/error_feedback.py:ErrorFeedback"


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _after_every_round(monkeypatch):
    monkeypatch.setattr(stored_checkpoints, "_MIN_SECONDS_APART", 0.0)
    monkeypatch.setattr(stored_checkpoints, "_MAX_SHARE_OF_TIME", float("inf"))


@pytest.fixture
def scenario_of(scenario_of):
    return partial(scenario_of, effort=0.1)


def comparable(result):
    return [run.model_dump(exclude={"updates_per_second"}) for run in result.runs]


def stopped(scenario, after):
    """Dies `after` so many rounds of the study, with a checkpoint of the run that it was in."""
    position = after // scenario.plan.rounds + 1

    def written():
        paths = sorted(scenario.study.out.glob("checkpoints/*.safetensors"))
        kept = [container.read_about(path, checkpoints.StoredCheckpoint) for path in paths]
        return len(kept) == position and all(each.run for each in kept[:-1])

    def progress(doing, done):
        if done >= after:
            while not written():
                time.sleep(0.01)
            raise Killed

    with pytest.raises(Killed):
        simulate.simulate(scenario, progress)


def continued(scenario):
    rounds = []
    result = simulate.simulate(scenario, lambda doing, done: rounds.append(done))
    return result, sorted(set(rounds))


@pytest.mark.parametrize(
    "settings",
    [
        {"defense": "dp-sgd", "clients_per_round": 3, "drop_out": 0.2},
        {"defense": "dropout+maxent:hide=sex", "active": 0.5},
        {"model": DROPS_OUT, "defense": "none", "rounds": 4},
        {"defense": "central-dp", "observer": "participant"},
        {"share": "activations", "setting": "split", "witness": "skip", "rounds": 30},
        {"model": "tabnet", "sensitive": "none", "share": "updates", "rounds": 5},
        {"defense": f"{FEEDBACK}+secagg", "probes": 10, "clients_per_round": 2, "rounds": 6},
        {
            "defense": "secagg",
            "game": "holders",
            "clients": 12,
            "clients_per_round": 4,
            "rounds": 6,
        },
        {"span": 4, "probes": 40, "rounds": 8, "optimizer": "adam", "strategy": "fedavgm"},
        {
            "share": "updates",
            "local_epochs": 1,
            "keep_local": "fc2",
            "strategy": "fedadam",
            "rounds": 4,
        },
        {
            "defense": "distributed-dp",
            "clients": 9,
            "clients_per_round": 4,
            "drop_out": 0.1,
            "rounds": 6,
        },
    ],
    ids=str,
)
def test_the_same_bits_as_without_a_stop(scenario_of, tmp_path, settings):
    settings = {"rows": 2500, "clients": 4, "rounds": 14, "sensitive": "sex"} | settings
    whole = simulate.simulate(scenario_of(**settings))
    stopped(scenario_of(out=tmp_path, **settings), after=settings["rounds"] - 1)
    result, rounds = continued(scenario_of(out=tmp_path, resume=True, **settings))
    assert comparable(result) == comparable(whole)
    assert 1 not in rounds
    assert list(tmp_path.iterdir()) == []


SMALL = {"rows": 2000, "clients": 2, "rounds": 12, "sensitive": "none"}


def test_a_finished_defense_is_not_run_again(scenario_of, tmp_path):
    settings = SMALL | {"defense": ["none", "sign"]}
    stopped(scenario_of(out=tmp_path, **settings), after=20)
    result, rounds = continued(scenario_of(out=tmp_path, resume=True, **settings))
    assert comparable(result) == comparable(simulate.simulate(scenario_of(**settings)))
    assert not set(rounds) & set(range(1, 12))


def test_a_trace_goes_on_too(scenario_of, tmp_path):
    def messages(out):
        paths = sorted(out.glob("trace/server/1/round-*.safetensors"))
        return [load_file(path)["messages"].tobytes() for path in paths]

    settings = SMALL | {"keep_trace": True}
    continued(scenario_of(out=tmp_path / "whole", **settings))
    stopped(scenario_of(out=tmp_path / "cut", **settings), after=8)
    elsewhere = settings | {"data_dir": tmp_path}  # which changes no round
    assert 1 not in continued(scenario_of(out=tmp_path / "cut", resume=True, **elsewhere))[1]
    assert messages(tmp_path / "cut") == messages(tmp_path / "whole")
    assert len(messages(tmp_path / "cut")) == 12


def test_going_on_without_the_earlier_trace_is_noted(scenario_of, tmp_path, caplog):
    scenario = scenario_of(out=tmp_path, keep_trace=True, **SMALL | {"rounds": 3})
    stopped(scenario, after=2)
    shutil.rmtree(tmp_path / "trace")
    continued(scenario)
    assert "rounds before the checkpoint is gone" in caplog.text


def test_only_the_same_study_goes_on(scenario_of, tmp_path):
    stopped(scenario_of(out=tmp_path, **SMALL), after=8)
    (path,) = tmp_path.glob("checkpoints/*")
    with pytest.raises(InputError, match="differs in --batch-size; repeat"):
        continued(scenario_of(out=tmp_path, resume=True, batch_size=8, **SMALL))
    with pytest.raises(InputError, match="differs in its data"):
        continued(scenario_of(out=tmp_path, resume=True, **SMALL | {"rows": 2001}))
    assert 1 in continued(scenario_of(out=tmp_path, batch_size=8, **SMALL))[1]
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        continued(scenario_of(out=tmp_path, resume=True, **SMALL))
    path.write_bytes(whole)
    assert 1 in continued(scenario_of(out=tmp_path, force=True, **SMALL))[1]


@pytest.mark.parametrize("resume", [False, True])
def test_a_damaged_checkpoint_names_the_way_out(scenario_of, tmp_path, resume):
    stopped(scenario_of(out=tmp_path, **SMALL), after=8)
    (path,) = tmp_path.glob("checkpoints/*")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match=r"damaged .*; to start afresh, add --force and leave out"):
        continued(scenario_of(out=tmp_path, resume=resume, **SMALL))
    assert 1 in continued(scenario_of(out=tmp_path, force=True, **SMALL))[1]


def test_a_full_disk_costs_only_the_checkpoint(scenario_of, tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("fedlpl_record.files.write_whole", full)
    assert continued(scenario_of(out=tmp_path, **SMALL))[0].runs[0].accuracy > 0.7
    assert "no checkpoint can be kept" in caplog.text


@pytest.mark.slow
def test_a_command_killed_outright_goes_on(fedlpl_command, tmp_path):
    words = "simulate --engine local --sensitive none --defense sign --rounds 200 --clients 2"
    impatient = "from fedlpl import cli; from fedlpl.storage import checkpoints"
    impatient += "; checkpoints._MIN_SECONDS_APART = 0.05"
    job = subprocess.Popen([sys.executable, "-c", f"{impatient}; cli.main()", *words.split()])
    while job.poll() is None and not list(tmp_path.glob("runs/*/checkpoints/*.safetensors")):
        time.sleep(0.01)
    job.kill()
    assert job.wait() == -9
    (folder,) = tmp_path.glob("runs/*")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_checkpoints, "_MIN_SECONDS_APART", 100.0)
        assert fedlpl_command(*words.split(), "--resume").exit_code == 0
        whole = json.loads(fedlpl_command(*words.split(), "--json", "--out", "whole").stdout)
    assert Result.load(folder).runs[0].model_sha256 == whole["runs"][0]["model_sha256"]
    assert sorted(path.name for path in folder.iterdir()) == ["report.html", "result.json"]


def test_checkpoints_of_format_1_still_go_on(root, tmp_path, fedlpl_command):
    """The first run had finished, and the second had stopped after round 3."""
    shutil.copytree(root / "tests/fixtures/checkpoints-format-1", tmp_path / "run/checkpoints")
    first, second = (
        container.read_about(path, checkpoints.StoredCheckpoint)
        for path in sorted(tmp_path.glob("run/*/*"))
    )
    words = "--sensitive none --defense none --defense dp-sgd --rounds 6 --clients 2 --drop"
    words += " native-country,occupation,education --device cpu --engine local --json"
    ended = fedlpl_command("simulate", *words.split(), "--out", "run", "--resume")
    plain, private = json.loads(ended.stdout)["runs"]
    assert plain["updates_per_second"] == first.run.updates_per_second
    assert second.round == 3
    assert private["learning_curve"][0] == second.curve[0].model_dump()
    assert len(private["guarantees"]) == 1  # the clients' accountants saw all six steps


@pytest.mark.parametrize("rank", [None, 4])
def test_a_run_on_texts_goes_on_with_the_same_bits(rank, notes, tiny, tmp_path):
    def scenario(out):
        usual = {"text": "note", "task": "tone>=7", "sensitive": "side", "max_tokens": 8}
        usual |= {"model": tiny("gpt2"), "lora": rank} if rank else {}
        sizes = {"clients": 4, "batch_size": 8, "rounds": 3, "probes": 20}
        where = {"engine": "local", "device": "cpu", "out": tmp_path / out}
        return prepare(Study(data=notes[:400], defense="none", **usual, **sizes, **where))

    stopped(scenario("stopped"), 2)
    result, rounds = continued(scenario("stopped"))
    assert 1 not in rounds
    assert comparable(result) == comparable(simulate.simulate(scenario("whole")))
