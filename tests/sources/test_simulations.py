import errno
import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fedlpl import InputError, RunError
from fedlpl.commands import simulate
from fedlpl.commands.attack import open_trace
from fedlpl.commands.simulate import measure_system as attack
from fedlpl.config.attack import AttackSettings
from fedlpl.federation import schedule
from fedlpl.report import delivery
from fedlpl.sources import writer
from fedlpl.storage import container

SMALL = {"rows": 1500, "clients": 3, "rounds": 8, "sensitive": "sex", "keep_trace": True}
SMALL |= {"effort": 0.1}  # strength is not at issue


@pytest.fixture
def record(scenario_of, tmp_path):
    """Runs a small study with a trace."""

    def run(**settings):
        scenario = scenario_of(**SMALL | {"out": tmp_path / "run"} | settings)
        run.scenario = scenario
        return simulate.simulate(scenario)

    return run


@pytest.fixture
def opened(tmp_path):
    folder = tmp_path / "run"
    return lambda **flags: open_trace(AttackSettings(folder=folder, **flags))


@pytest.fixture
def replay(opened):
    return lambda **flags: attack(opened(**flags))


def fill_disk_at(monkeypatch, name):
    write = container.files.write_whole

    def failing(path, content, private):
        if path.as_posix().endswith(name):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, content, private)

    monkeypatch.setattr(container.files, "write_whole", failing)


@pytest.mark.parametrize(
    "settings",
    [
        {"defense": ["none", "dp-sgd"]},
        {"share": "updates", "local_steps": 2, "active": 0.5, "rounds": 12},
        {"share": "activations", "defense": "leace:hide=sex", "witness": "skip"},
        {"share": "activations", "setting": "split", "witness": "skip"},
        {"clients": 4, "clients_per_round": 3, "drop_out": 0.6, "rounds": 20},
        {
            "share": "updates",
            "local_epochs": 1,
            "partition": "dirichlet:5",
            "rounds": 6,
            "batch_size": 64,
            "probes": 10,
        }
        | {
            "weighting": "size",
            "strategy": "fedyogi",
            "keep_local": "fc2",
        },
    ],
    ids=["gradients", "updates", "inference", "split", "drop-outs", "recipe"],
)
def test_a_replay_scores_as_the_live_run_did(record, replay, tmp_path, settings):
    live = record(**settings)
    again = replay()
    assert all(run.leakage for run in live.runs)
    assert again.model_dump(exclude={"command"}) == live.model_dump(exclude={"command"})
    stored = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*.*"))
    assert writer.estimated_bytes(record.scenario) == pytest.approx(
        stored, rel=0.05 + 0.2 * ("drop_out" in settings)
    )


def test_the_stored_truth_is_what_is_scored(record, replay, monkeypatch):
    live = record()
    draws = schedule.numpy_rng
    monkeypatch.setattr(schedule, "numpy_rng", lambda seed, *rest: draws(seed + 1, *rest))
    assert replay().runs == live.runs


def test_the_servers_side_holds_no_secret(record, tmp_path):
    record(sensitive="none", rounds=1, seed=987654321)
    trace = tmp_path / "run/trace"
    view = load_file(trace / "server/1/round-0000001.safetensors")
    assert set(view) == {"weights", "messages", "next_weights"}
    step = 0.4 * view["messages"].mean(axis=0)
    np.testing.assert_allclose(view["next_weights"], view["weights"] - step, atol=1e-6)
    with_seed = [path for path in trace.rglob("*.*") if b"987654321" in path.read_bytes()]
    assert with_seed == [trace / "truth/study.json"]


def test_a_full_disk_leaves_the_finished_rounds(record, replay, tmp_path, monkeypatch):
    settings = {"defense": ["dp-sgd", "none"], "learning_rate": 0.2}
    short = record(**settings | {"defense": "dp-sgd", "keep_trace": False}).runs[0]
    fill_disk_at(monkeypatch, "server/1/round-0000009.safetensors")
    with pytest.raises(RunError, match=r"No space left.*fedlpl attack"):
        record(**settings, rounds=500)
    # What a kill in the middle of a write leaves.
    (tmp_path / "run/trace/server/1/.round-0000009.safetensors.77.draft").write_bytes(b"half")
    result = replay()
    (run,) = result.runs
    assert (run.leakage, run.model_sha256) == (short.leakage, short.model_sha256)
    assert (run.accuracy, run.guarantees[0]) == (short.accuracy, short.guarantees[0])
    assert "8 rounds" in delivery.page(result)
    assert "stopped after round 8 of 500" in result.data.notices[-2]
    assert "under none is left out" in result.data.notices[-1]


def test_records_that_were_never_sent_are_not_attacked(record, opened, monkeypatch):
    fill_disk_at(monkeypatch, "records-0000000.safetensors")
    with pytest.raises(RunError):
        record(share="activations", rounds=1)
    with pytest.raises(InputError, match="stopped before its records were all sent"):
        opened()


def test_too_large_a_trace_is_refused_before_anything_is_written(record, tmp_path, monkeypatch):
    monkeypatch.setattr("fedlpl.sources.writer.free_bytes", lambda folder: 2_000_000)
    with pytest.raises(InputError, match=r"would store about 4\.\d MB, .* has room for 2\.0 MB"):
        record()
    assert not (tmp_path / "run").exists()


def test_only_force_replaces_another_studys_trace(record, opened, tmp_path):
    record(sensitive="none", rounds=3)
    record(sensitive="none", rounds=3)  # its own it may write again
    with pytest.raises(InputError, match="holds another trace"):
        record(sensitive="none", rounds=2)
    delivery.save(record(sensitive="none", rounds=2, force=True), tmp_path / "run", force=True)
    assert len(list((tmp_path / "run/trace/server/1").glob("round-*"))) == 2
    container.write_json(tmp_path / "run/trace/trace.json", container.Header(origin="flower"))
    with pytest.raises(InputError, match="in the way"):
        record(sensitive="none", rounds=1, force=True)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def from_the_future(path):
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": 3}))
        return
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"about": '{"format": 2}'}
    save_file(load_file(path), path, metadata)


ROUND = "server/1/round-0000002.safetensors"
HARM = [
    (ROUND, flip_a_bit, "checksum"),
    (ROUND, lambda path: os.truncate(path, 5000), "cut short"),
    (ROUND, lambda path: path.write_bytes(b""), "cut short"),
    (ROUND, lambda path: torch.save({}, path), "not a file of a trace"),
    (ROUND, os.remove, "missing"),
    (ROUND, lambda path: shutil.copy(str(path).replace("02.", "01."), path), "another trace or"),
    (ROUND, from_the_future, "format 2.*upgrade"),
    ("truth/1/round-0000003.safetensors", os.remove, "missing"),
    ("truth/1/end.safetensors", flip_a_bit, "checksum"),
    ("truth/rows.safetensors", flip_a_bit, "checksum"),
    ("truth/prepared.safetensors", flip_a_bit, "checksum"),
    ("truth/prepared.json", lambda path: os.truncate(path, 20), "damaged"),
    ("truth/study.json", lambda path: path.write_text("[]"), "damaged"),
    ("server/1/run.json", lambda path: os.truncate(path, 20), "damaged"),
    ("trace.json", from_the_future, "format 3.*upgrade"),
    ("truth/study.json", from_the_future, "format 3.*upgrade"),
    ("truth", shutil.rmtree, "nothing can be scored"),
]


def test_a_harmed_file_is_refused_by_name(record, replay, tmp_path):
    record(sensitive="none", rounds=3)
    trace = tmp_path / "run/trace"
    whole = shutil.copytree(trace, tmp_path / "whole")
    for name, harm, complaint in HARM:
        shutil.copytree(whole, trace, dirs_exist_ok=True)
        harm(trace / name)
        with pytest.raises(InputError, match=f"{name} .*{complaint}"):
            replay()


def test_an_edited_study_is_noticed(record, opened, tmp_path):
    record(sensitive="none", rounds=1)
    file = tmp_path / "run/trace/truth/study.json"
    file.write_text(file.read_text().replace('"batch_size": 32', '"batch_size": 33'))
    with pytest.raises(InputError, match=r"study\.json is damaged"):
        opened()


def test_a_plug_in_runs_only_if_it_is_named_again(record, replay, tmp_path):
    source = (
        "import fedlpl, pathlib\n"
        "pathlib.Path(__file__).with_suffix('.ran').touch()\n"
        "class Halve(fedlpl.CustomDefense):\n"
        "    factor: float = 0.5\n"
        "    def protect(self, messages, generator): return messages * self.factor\n"
    )
    first, moved = tmp_path / "first.py", tmp_path / "moved.py"
    first.write_text(source)
    moved.write_text(source)
    live = record(defense=f"topk+{first}:Halve", sensitive="none", rounds=1)
    first.with_suffix(".ran").unlink()
    first.write_text(source + "# changed, so that it would be run anew\n")
    with pytest.raises(InputError, match=r"never runs the code.*--defense topk\+.*first.py:Halve"):
        replay()
    with pytest.raises(InputError, match="give the same defense"):
        replay(defense=(f"topk+{moved}:Halve:factor=0.1",))
    assert replay(defense=(f"topk+{moved}:Halve",)).runs[0].accuracy == live.runs[0].accuracy
    assert not first.with_suffix(".ran").exists()


def test_a_defense_whose_defaults_changed_is_noticed(record, replay, tmp_path):
    source = (
        "import fedlpl\n"
        "class Scale(fedlpl.CustomDefense):\n"
        "    factor: float = 0.5\n"
        "    def protect(self, messages, generator): return messages * self.factor\n"
    )
    (file := tmp_path / "scale.py").write_text(source)
    record(defense=f"{file}:Scale", sensitive="none", rounds=1)
    file.write_text(source.replace("0.5", "0.1"))
    (notice,) = (x for x in replay(defense=(f"{file}:Scale",)).data.notices if "Scale" in x)
    assert "recorded with the settings {'factor': 0.5}, and now has {'factor': 0.1}" in notice


def test_a_replay_asks_nothing_of_ray(record, opened):
    record(sensitive="none", rounds=1)
    assert opened().settings.engine == "local"


def test_a_stopped_run_is_scored_under_the_live_noise(record, replay, tmp_path):
    settings = {"share": "activations", "setting": "split", "defense": "ldp:epsilon=8"}
    live = record(**settings, sensitive="none", rounds=2)
    (tmp_path / "run/trace/truth/1/end.safetensors").unlink()
    assert replay().runs[0].learning_curve[-1] == live.runs[0].learning_curve[-1]


def test_a_run_that_diverged_is_not_scored(record, replay):
    with pytest.raises(RunError, match="diverged"):
        record(sensitive="none", rounds=2, learning_rate=1e3)
    with pytest.raises(InputError, match="diverged"):
        replay()
