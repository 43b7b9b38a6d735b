import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import fedlpl
from fedlpl import Bench, Benchmark, InputError, Result
from fedlpl.attacks.registry import ATTACKS, parse_attack
from fedlpl.commands.bench_plan import parts_of, plan
from fedlpl.report import benchmark, delivery

IN_BENCH = {name for name, attack in ATTACKS.items() if attack.in_bench}
MARKUP = "<b>[red]x"
MINE = """
import torch, fedlpl

class Mine(fedlpl.CustomAttack):
    mode: str = "first"

    def recover(self, view):
        assert view.labels().shape == (view.records,)
        assert view.defended(view.message[None]).shape == (1, len(view.message))
        if self.mode == "raises":
            raise fedlpl.RunError("it diverged")
        rows = view.own_inputs[: view.records + (self.mode == "greedy")]
        return rows * torch.nan if self.mode == "nan" else rows

class Vague(Mine):
    needs = ("gradients", "tables")

class Idle(fedlpl.CustomAttack):
    pass
"""
NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.first, self.norm = nn.Linear(features, 32), nn.LayerNorm(32)
        self.last = nn.Linear(32, 1)

    def forward(self, x):
        x = self.norm(self.first(x).relu_())
        return self.last(nn.functional.dropout(x, 0.02, self.training))
"""


@pytest.fixture
def bench(fedlpl_command, monkeypatch, tmp_path):
    """On a small table of the user's own."""
    rng = np.random.default_rng(0)
    rows = (
        f"{rng.integers(18, 90)},{rng.choice(['a', 'b', MARKUP + 'y'])},{rng.choice(list('pqrs'))},"
        f"{rng.choice(['no', 'yes'])}"
        for _ in range(400)
    )
    Path("t.csv").write_text("\n".join([f"age,{MARKUP},town,ill", *rows]))
    Path("mine.py").write_text(MINE)
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path / "cache"))
    common = "--data t.csv --task ill --engine local --device cpu --trials 3 --batch-size 2"
    return lambda words: fedlpl_command("bench", *shlex.split(f"{common} {words}"))


def test_the_result_the_page_and_the_cache(bench):
    words = "--attack analytic --attack imprint --attack decoder --share gradients --sensitive age"
    words += " --examples"
    outcome = bench(f"{words} --rounds 0,2 --out first --json")
    assert outcome.exit_code == 0
    first = Benchmark.load("first")
    assert json.loads(outcome.stdout) == json.loads(first.to_json())
    top = first.results[0]
    assert (top.attack, top.defense, top.metric, top.score) == (
        "analytic",
        "none",
        "cell_accuracy",
        1,
    )
    assert 0.2 < top.baseline < 0.7
    assert {(x.attack, x.server, x.rounds, x.model_accuracy is None) for x in first.results} == {
        (attack, server, rounds, not rounds)
        for attack, server in (("analytic", "honest"), ("imprint", "malicious"))
        for rounds in (0, 2)
    }
    assert [x.score for x in first.results if x.about == "age"] == [1] * 4
    assert [(x.attack, "--share activations" in x.reason) for x in first.skipped] == [
        ("decoder", True)
    ]
    assert [pair.true == pair.recovered for pair in first.examples[0].rows] == [True] * 2
    page = Path("first/report.html").read_text()
    assert "holds private data" in page
    assert MARKUP not in page
    assert "&lt;b&gt;[red]x" in page

    shown = bench(f"{words} --rounds 0,2 --out again --no-examples")
    again = Benchmark.load("again")
    assert (again.cells_computed, again.results, again.examples) == (0, first.results, [])
    assert "private data" not in shown.stdout + Path("again/report.html").read_text()
    assert (
        shown.stdout.index("analytic")
        < shown.stdout.index("malicious")
        < shown.stdout.index("imprint")
    )
    with pytest.raises(InputError, match=r"Benchmark\.load"):
        Result.load("first")


def test_a_broken_attack_is_failed_and_never_a_low_score(bench):
    modes = {"nan": "diverged", "raises": "it diverged", "greedy": "return [2, 8]"}
    attacks = " ".join(f"--attack mine.py:Mine:mode={mode}" for mode in [*modes, "first"])
    outcome = bench(f"{attacks} --examples --out o")
    assert outcome.exit_code == 1
    *broken, sound = (entry for entry in Benchmark.load("o").results if entry.headline)
    for entry, words in zip(broken, modes.values(), strict=True):
        assert (entry.score, entry.verdict, entry.failed_trials) == (None, "inconclusive", 3)
        assert words in entry.cause
    assert (sound.cause, sound.trials) == (None, 3)
    assert "on these 3 trials" in sound.inconclusive_reason
    assert "Failed: mine.py:Mine:mode=nan" in outcome.stdout
    assert 'class="wrong"' in Path("o/report.html").read_text()

    Path("mine.py").write_text(MINE.replace("torch.nan", "1"))
    assert bench("--attack mine.py:Mine:mode=nan").exit_code == 0


def test_a_model_of_the_users_own(bench):
    Path("net.py").write_text(NET)
    attacks = "--attack idlg:steps=30,restarts=2 --attack imprint"
    outcome = bench(f"--model net.py:Net --batch-size 1 --trials 1 {attacks} --json")
    headlines = [x["score"] for x in json.loads(outcome.stdout)["results"] if x["headline"]]
    assert outcome.exit_code == 0
    assert min(headlines) > 0.75, headlines


def test_training_that_diverges_fails_its_attacks(bench):
    outcome = bench("--attack analytic --rounds 20 --learning-rate 1e6 --json")
    (entry,) = json.loads(outcome.stdout)["results"]
    assert (outcome.exit_code, entry["score"]) == (1, None)
    assert re.match("in training, .*diverged", entry["cause"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--attack tablek", "did you mean 'tableak'"),
        ("--attack dlg:steps=0", "steps is '0'"),
        ("--attack decoder --share gradients", "use --share activations"),
        ("--attack analytic --model tabnet", "starts with a dense layer"),
        ("--attack dlg --defense nothing", "no defense is called"),
        ("--attack decoder --defense none --defense nothing", "no defense is called"),
        ("--attack dlg --batch-size 8,x", "--batch-size is 'x'"),
        ("--attack dlg --batch-size 2000", "over the limit of 1,024"),
        ("--attack dlg --batch-size 500", "no client holds more records"),
        ("--attack dlg --game natural", "--game is for --attack property"),
        ("--attack property --sensitive none", "needs a secret"),
        ("--attack mine.py:Vague", "did you mean 'table'"),
        ("--attack mine.py:Idle", "no `recover` method"),
        ("--max-gain 0.1", "--max-gain cannot be used here"),
        ("--keep-trace", "--keep-trace cannot be used here"),
        ("--drop-out 0.5", "--drop-out cannot be used here"),
        ("--suite nowhere.toml", "cannot read nowhere.toml"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(bench, words, message):
    outcome = bench(words)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    assert not Path("runs").exists()


def test_flags_win_over_parts_and_parts_over_the_top_of_a_suite(tmp_path):
    file = tmp_path / "suite.toml"
    file.write_text(
        'attack = "dlg"\nseed = 1\ntrials = 2\n[[part]]\n[[part]]\nseed = 2\ntrials = 3'
    )
    parts = parts_of(Bench(suite=file, trials=7))
    assert [(x.attack, x.seed, x.trials) for x in parts] == [(("dlg",), 1, 7), (("dlg",), 2, 7)]
    for text, words in (
        ("part = 3", r"\[\[part\]\]"),
        ("[[part]]\nseed = 1", "part 1: it names no attack"),
        ('attack = "dlg"\n[[part]]\n[[part]]\ntrails = 1', "part 2: .*did you mean 'trials'"),
        ('attack = "dlg"\nout = "x"', "--out is for the whole run"),
    ):
        file.write_text(text)
        with pytest.raises(InputError, match=words):
            parts_of(Bench(suite=file))


def test_the_quick_suite_has_every_attack_and_says_that_faces_are_missing(adult, monkeypatch):
    monkeypatch.delenv("FEDLPL_DATA_DIR", raising=False)
    few = adult.__class__(**vars(adult) | {"table": adult.table.head(2000)})
    monkeypatch.setattr("fedlpl.data.catalog.load", lambda name, folder: few)
    planned = plan(Bench(device="cpu"))
    of_texts = {name for name in IN_BENCH if "text" in ATTACKS[name]().needs}
    of_images = {"april", "r-gap", "unmix"}
    run = {x.condition.attack.partition(":")[0] for x in planned.cases}
    assert run == IN_BENCH - of_texts - of_images
    assert of_images < {x.attack.partition(":")[0] for x in planned.skipped}
    assert of_texts < {name for part in parts_of(Bench(text="note")) for name in part.attack}
    assert {(x.data, "not here" in x.reason) for x in planned.skipped} == {("lfwa", True)}


def test_python_runs_the_same(bench):
    settings = {"data": "t.csv", "task": "ill", "engine": "local", "batch_size": 1, "trials": 2}
    result = fedlpl.run_bench(Bench(attack="labels", out="p", **settings))
    assert Benchmark.load("p") == result
    assert (result.results[0].metric, result.results[0].score) == ("label_accuracy", 1)


def test_shipped_suites_and_the_guides_commands_are_sound(root, fedlpl_command, monkeypatch):
    def check(bench):
        specs = [spec for part in parts_of(bench) for spec in part.attack]
        checked.append([parse_attack(spec) for spec in specs])
        raise InputError("checked")

    checked = []
    monkeypatch.chdir(root)
    monkeypatch.setattr("fedlpl.commands.bench_plan.plan", check)
    guide = (root / "docs/bench.md").read_text()
    guide += (root / "docs/measurements.md").read_text().partition("<!--")[0]
    commands = re.findall(r"^fedlpl (bench.*?)(?:  #.*)?$", guide, re.MULTILINE)
    for command in commands:
        assert fedlpl_command(*shlex.split(command)).stderr == "error: checked\n", command
    assert len(checked) == len(commands) > 3
    assert all(f"attacks/{file.name}" in guide for file in root.glob("attacks/bench_*.toml"))
    assert all(
        f"`{name}`" in guide and name in Bench.model_fields["attack"].description
        for name in IN_BENCH
    )


def test_format_1_is_drawn(root, tmp_path):
    file = root / "tests/fixtures/benchmark-format-1.json"
    result = Benchmark.load(file)
    page = delivery.page(result)
    assert all(
        words in page
        for words in (
            "data:image/png",
            'class="wrong"',
            "Failed: ",
            "Not run: ",
            "100.0% of the records",
        )
    )
    for text, words in (
        ('{"format": 99}', "upgrade"),
        ("[", "damaged"),
        ('{"format": 1, "runs": []}', "Result"),
    ):
        (tmp_path / "result.json").write_text(text)
        with pytest.raises(InputError, match=words):
            Benchmark.load(tmp_path)


def plan_of(**settings):
    return plan(Bench(data="t.csv", task="ill", device="cpu", **settings))


def test_sizes_that_a_small_table_lowered_are_not_taken_for_the_defaults(bench):
    for fixed, default in (
        ({"batch_size": 16}, {"clients": 10}),
        ({"clients": 3}, {"batch_size": 32}),
    ):
        lowered, given = (plan_of(attack="labels", **fixed, **x).cases[0] for x in ({}, default))
        assert lowered.fingerprint != given.fingerprint


@pytest.mark.parametrize(("size", "clients"), [(2, 10), (32, 2)])
def test_the_result_describes_the_clients_that_were_attacked(bench, size, clients):
    (scenario,) = plan_of(attack="labels", batch_size=size).prepared_studies
    assert len(scenario.data.partitions) == clients
    assert any("--clients 2" in x for x in scenario.data.dataset.notices) == (clients == 2)


def test_the_quick_suite_asks_for_adults_secrets_of_no_other_data():
    def secrets(**settings):
        return {part.sensitive for part in parts_of(Bench(**settings))}

    assert secrets() == secrets(data="adult") == {None, ("sex", "race")}
    assert secrets(data="t.csv") == {None}
    assert secrets(data="t.csv", sensitive="age") == {("age",)}


def test_a_leak_that_the_headline_misses_is_remarked_on(root):
    stored = Benchmark.load(root / "tests/fixtures/benchmark-format-1.json")

    def remarks(*changes):
        usual = {"headline": True, "verdict": "not shown", "trials": 5}
        entries = [stored.results[0].model_copy(update=usual | each) for each in changes]
        return " ".join(benchmark.remarks(stored.model_copy(update={"results": entries})))

    exact = {"metric": "exact_rows", "headline": False, "score": 0.3, "baseline": 0.01}
    assert "30.0% of the records" in remarks({}, exact | {"verdict": "leaks"})
    assert "of the records" not in remarks({}, exact)
    assert "too few trials" in remarks(
        {"verdict": "inconclusive", "inconclusive_reason": "too few trials"}
    )
