"""A trace holds all that its replay needs, whatever has become of the data and of the defaults."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fedlpl
from fedlpl.defenses import dp_sgd
from fedlpl.defenses.heuristics import TopK
from fedlpl.preparation import prepare
from fedlpl.report import delivery

ROWS = 400
SMALL = {"task": "y", "sensitive": "sex", "defense": "none", "clients": 2, "batch_size": 8}
SMALL |= {"rounds": 4, "probes": 0, "effort": 0.1, "engine": "local", "device": "cpu"}
SMALL |= {"keep_trace": True, "out": "run"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delivery, "page", lambda result: "")  # drawing is slow


def frame():
    """Some columns are named like the marks by which arrays and tables are stored."""
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=ROWS) for name in ("array", "span", "column", "stay")}
    columns |= {name: rng.choice(["no", "yes"], ROWS) for name in ("y", "z")}
    table = pd.DataFrame(columns | {"sex": rng.choice(["f", "m"], ROWS)})
    table["frame"] = rng.choice(["a", "ü", None], ROWS)
    table["patient"] = [f"p{row // 2}" for row in range(ROWS)]
    table["site"] = np.where(np.arange(ROWS) < 200, "north", "south")
    table.loc[3, "span"] = np.nan
    return table


def arrays(inputs):
    table = frame()
    return {"data": (inputs, 1 * (table["y"] == "yes").to_numpy(), table[["sex"]]), "task": None}


def texts():
    notes = [
        f"the {x} ward saw patient number {row % 9} today" for row, x in enumerate(frame()["z"])
    ]
    return {"data": frame()[["y", "sex"]].assign(note=notes), "text": "note", "max_tokens": 8}


NOISE = np.random.default_rng(1).random((ROWS, 3, 8, 8), dtype=np.float32)
CASES = {
    "people at sites": lambda: {"partition": "by:site", "group": "patient", "defense": "dp-sgd"},
    "bins": lambda: {"task": "array", "bins": "array=-1/1", "class_weights": "balanced"},
    "regression": lambda: {"task": "stay", "objective": "regression", "game": "matched"},
    "multilabel": lambda: {"task": "y,z", "objective": "multilabel", "game": "natural"},
    "a window": lambda: {"window": "2-3", "game": "planted:0.75", "defense": "sign"},
    "similar values": lambda: {"share": "activations", "defense": "focal:hide=sex"},
    "examples": lambda: {"examples": True},
    "images": lambda: arrays((255 * NOISE).astype(np.uint8)) | {"model": "mlp"},
    "signals": lambda: arrays(NOISE.reshape(ROWS, 3, 64)),
    "texts": texts,
}


def without_preparing(monkeypatch):
    monkeypatch.setattr(prepare, "_prepare", lambda *_: pytest.fail("the study was prepared anew"))


@pytest.mark.parametrize("name", CASES)
def test_a_replay_needs_no_data(name, monkeypatch):
    live = fedlpl.run(fedlpl.Study(**{"data": frame()} | SMALL | CASES[name]()))
    without_preparing(monkeypatch)
    again = fedlpl.attack("run", examples=name == "examples")
    assert live.runs[0].leakage or live.runs[0].unscored
    assert again.model_dump(exclude={"command"}) == live.model_dump(exclude={"command"})


def test_a_text_is_spelled_by_the_stored_vocabulary():
    fedlpl.run(fedlpl.Study(**SMALL | texts() | {"batch_size": 1, "sensitive": "none"}))
    shown = fedlpl.attack("run", attack="tokens", trials=2, examples=True).examples
    assert "patient" in shown[0].model_dump_json()


def test_data_that_is_named_again_is_not_read(tmp_path):
    frame().to_csv("t.csv", index=False)
    live = fedlpl.run(fedlpl.Study(**SMALL, data="t.csv"))
    frame()[:100].to_csv("t.csv", index=False)
    assert fedlpl.attack("run", data="t.csv", data_dir="gone", images="gone").runs == live.runs


def test_a_replay_plays_probes_that_the_run_lacked():
    chosen = {"probes": 10, "metric": "auroc", "effort": 0.2}
    fedlpl.run(fedlpl.Study(**SMALL, data=frame()))
    asked = fedlpl.run(fedlpl.Study(**SMALL | chosen | {"out": "other"}, data=frame()))
    again = fedlpl.attack("run", **chosen)
    assert again.runs[0].whole_run
    assert again.runs[0].whole_run == asked.runs[0].whole_run
    assert (again.study["metric"], again.data) == ("auroc", asked.data)
    with pytest.raises(fedlpl.InputError, match="--metric r2 needs --objective regression"):
        fedlpl.attack("run", metric="r2")


def test_a_defense_keeps_its_settings_when_the_defaults_change(monkeypatch):
    live = fedlpl.run(
        fedlpl.Study(**SMALL | {"defense": ["topk", "dp-sgd:epsilon=3"]}, data=frame())
    )
    (name,) = list(TopK.model_fields)[:1]
    validate = TopK.model_validate
    monkeypatch.setattr(TopK, "model_validate", lambda given: validate({name: 0.77} | given))
    monkeypatch.setattr(dp_sgd, "noise_for", lambda *_: 50.0)
    again = fedlpl.attack("run")
    assert (again.runs, again.data) == (live.runs, live.data)


def test_a_trace_of_format_2(root, tmp_path):
    """Never write this fixture anew. Its table is gone."""
    shutil.copytree(root / "tests/fixtures/simulation-format-2", tmp_path, dirs_exist_ok=True)
    assert json.loads((tmp_path / "trace/truth/study.json").read_text())["format"] == 2
    then, now = fedlpl.Result.load("."), fedlpl.attack("trace", model="model.py:net")
    (stored,), (run,) = then.runs, now.runs
    assert (now.data.classes, now.data.sites) == (then.data.classes, then.data.sites)
    assert (run.accuracy, run.model_sha256) == (stored.accuracy, stored.model_sha256)
    assert run.guarantees[0].epsilon == pytest.approx(stored.guarantees[0].epsilon)
    assert [*run.leakage, *run.unscored][0].attribute == "sex"
