"""Without --examples, nothing printed, saved or cached holds a value of the user's table."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from fedlpl.common.paths import outside_folders, replaced

ROWS = 600
PLANTED = re.compile(r"zq[a-z]|86753|77341|5\.?12893|73125|1871|/ann-lee", re.IGNORECASE)
STUDY = "--task y --sensitive sex --rounds 4 --clients 3 --batch-size 8 --probes 10 --engine local"
PLUG_IN = """
from fedlpl import CustomDefense

class Half(CustomDefense):
    def protect(self, messages, generator):
        return messages / 2
"""
COMMANDS = {
    "simulate": "simulate {data} {study} --game natural --defense none --defense dp-sgd",
    "activations": "simulate {data} {study} --share activations --defense {plug_in}",
    "by an amount": "simulate {data} {study} --partition by:dose --defense none --probes 0",
    "by person": "simulate {data} {study} --partition by:patient --defense none --game holders",
    "by another id": "simulate {data} {study} --partition by:insured --kinds insured=category "
    "--defense none",
    "about a person": "simulate {data} {study} --sensitive patient --game natural --defense none",
    "compare": "compare {data} {study} --share activations --defense none --seeds 1 --probes 0",
    "assess": "assess {data} {study} --defense none",
    "bench": "bench {data} --task y --batch-size 1 --attack analytic --trials 3 --engine local",
}


def table():
    """Every value outside the task, the secret and the site is one that PLANTED finds."""
    rng = np.random.default_rng(0)
    sex, person = rng.integers(2, size=ROWS), np.maximum(np.arange(ROWS) // 2, 40)
    columns = {
        "patient": [f"zqp{x:04}" for x in person],
        "insured": 8675300000 + 7 * person,
        "diagnosis": np.where(rng.random(ROWS) < 0.1 + 0.8 * sex, "zqflu", "zqgout"),
        "ward": rng.choice(["zqEast", "zqeast", "zqwest"], ROWS, p=[0.01, 0.5, 0.49]),
        "dose": 77341000 + rng.integers(40, size=ROWS) + 50 * sex,
        "level": (5.12893 + 1e-8 * rng.integers(90, size=ROWS)).round(8),
        "born": [f"1871-03-{day:02}" for day in rng.integers(13, 29, ROWS)],
        "note": [f"zqn {x} said that it hurt when it rained" for x in range(ROWS)],
        "sex": np.where(sex, "f", "m"),
        "site": rng.choice(["north", "south"], ROWS),
        "y": rng.choice(["no", "yes"], ROWS),
    }
    data = pd.DataFrame(columns)
    data.loc[17, "diagnosis"], data.loc[40, "dose"] = "zqporphyria", 731250000000000
    return data


@pytest.fixture
def run(fedlpl_command, tmp_path, tmp_path_factory, monkeypatch):
    """Runs a command on the table, and returns its exit status and all that it let out."""
    (folder := tmp_path_factory.mktemp("home") / "ann-lee").mkdir()
    (folder / "half.py").write_text(PLUG_IN)
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(cache := tmp_path / "cache"))

    def run(command, data=None):
        (table() if data is None else data).to_csv(folder / "t.csv", index=False)
        parts = {"data": f"--data {folder}/t.csv", "plug_in": f"{folder}/half.py:Half"}
        done = fedlpl_command(*command.format(study=STUDY, **parts).split())
        files = [*tmp_path.rglob("result.json"), *tmp_path.rglob("report.html"), *cache.rglob("*")]
        texts = {x.name: x.read_bytes().decode("latin-1") for x in files if x.is_file()}
        texts = {"printed": done.output} | texts
        for name in texts.keys() - {"report.html"}:  # programs find a plug-in's run by its name
            texts[name] = texts[name].replace(parts["plug_in"], "")
        if "{plug_in}" in command:  # the terminal folds that name
            texts["printed"] = texts["printed"].replace("/ann-lee", "")
        return done.exit_code, texts

    return run


def found_in(texts):
    """Pictures, digests and the digits of a measurement match by chance, so they are left out."""
    chance = re.compile(r"base64,[^\"]*|\b[0-9a-f]{32,}\b|(?<![\d.])-?[0-4]\.\d+|\.\d{11,}")
    return {x: own for x, text in texts.items() if (own := PLANTED.findall(chance.sub("", text)))}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_gives_away_a_value_or_a_path(run, name):
    status, texts = run(COMMANDS[name])
    assert status == 0, texts["printed"]
    assert {"result.json", "report.html"} <= texts.keys()
    assert found_in(texts) == {}
    for each in json.loads(texts["result.json"]).get("runs", ()):
        assert each["embedding"] is None
        assert not any(x["by_trial"] for x in each["leakage"] if x["game"] in ("record", "natural"))


@pytest.mark.slow
@pytest.mark.parametrize("began", ["", "--examples"])
@pytest.mark.parametrize("more", ["", "--attack analytic --trials 3"])
def test_nor_does_an_attack_on_a_trace(run, tmp_path, began, more):
    assert (
        run(f"simulate {{data}} {{study}} --defense none {began} --keep-trace --out kept")[0] == 0
    )
    for name in ("result.json", "report.html"):
        (tmp_path / "kept" / name).unlink()
    status, texts = run(f"attack kept {more} --out replayed")
    assert (status, found_in(texts)) == (0, {})


def test_only_the_truth_of_a_trace_holds_records(run, tmp_path):
    assert run("simulate {data} {study} --defense none --probes 0 --keep-trace --out kept")[0] == 0
    trace = tmp_path / "kept/trace"
    holding = {x.parent for x in trace.rglob("*.*") if b"zqporphyria" in x.read_bytes()}
    assert holding == {trace / "truth"}


@pytest.mark.parametrize(
    ("words", "cell"),
    [
        ("--task diagnosis=none", None),
        ("--sensitive patient=nobody", None),
        ("--defense maxent:hide=diagnosis=none", None),
        ("--kinds diagnosis=number", None),
        ("", ("dose", "zqx")),
        ("", ("born", "zqx")),
    ],
)
def test_nor_does_an_error(run, words, cell):
    data = table().astype(object)
    if cell:
        data.loc[5, cell[0]] = cell[1]
    status, texts = run(f"simulate {{data}} {{study}} {words}", data)
    assert (status, found_in(texts)) == (2, {})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["activations", "assess", "bench"])
def test_with_examples_the_values_are_found(run, name):
    status, texts = run(COMMANDS[name] + " --examples")
    assert status == 0
    assert "result.json" in found_in(texts)


def test_only_paths_outside_the_working_folder_are_cut(tmp_path, monkeypatch):
    (here := tmp_path / "my work").mkdir()
    monkeypatch.chdir(here)
    typed = [f"{here}/a/t.csv", f"hf:{tmp_path}/bert", "../x/m.py:Net", "a/b.csv", "age=30/45"]
    shown = replaced(typed, outside_folders(typed))
    assert replaced("./a/../../b/t.csv", outside_folders(["./a/../../b/t.csv"])) == "…/t.csv"
    assert shown == ["a/t.csv", "hf:…/bert", "…2/m.py:Net", "a/b.csv", "age=30/45"]
