"""`fedlpl compare`, end to end, on a slice of Adult."""

import json
import shlex

import pytest

import fedlpl
from fedlpl.commands import compare as stages
from fedlpl.data import adult

PLUG_IN = """
import os
from fedlpl import CustomDefense
from helper_of_{name} import FACTOR

class Own(CustomDefense):
    breaks: bool = False
    dies: bool = False

    def protect(self, messages, generator):
        if messages.abs().max() > 0.1 and messages.norm().round(decimals=4) != 1:  # not a probe
            if self.dies:
                os._exit(1)
            if self.breaks:
                raise OSError("disk on fire")
        return messages * FACTOR
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "data/adult").mkdir(parents=True)
    for name in adult.FILES:
        lines = adult.packaged(name).decode().splitlines()[:2500]
        (tmp_path / "data/adult" / name).write_text("\n".join(lines))
    quick = {"engine": "local", "share": "activations", "clients": 2, "rounds": 25, "seeds": 2}
    quick["probes"] = 0
    return quick | {"data_dir": tmp_path / "data", "sensitive": "sex", "defense": "none"}


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (tmp_path / f"helper_of_{tmp_path.name}.py").write_text("FACTOR = 1.0")
    (tmp_path / "own.py").write_text(PLUG_IN.format(name=tmp_path.name))
    return tmp_path / "own.py"


def compare(settings, **changes):
    return fedlpl.compare(fedlpl.Sweep(**settings | changes))


@pytest.mark.slow
def test_it_recommends_the_most_accurate_within_the_limit(settings, fedlpl_command, tmp_path):
    # Two seeds would leave the interval one degree of freedom, and so hardly a lower end.
    settings |= {"defense": ["none", "privunit:epsilon=0.1/500"], "seeds": 3}
    sweep = fedlpl.Sweep(**settings)
    words = [*shlex.split(sweep.command())[1:], "--max-gain", "0.1"]
    done = fedlpl_command(*words, "--json", "--out", "first")
    result = json.loads(done.stdout)
    plain, strong, weak = result["runs"]
    assert (done.exit_code, result["recommended"]) == (0, "privunit:epsilon=0.1")
    assert result["confirmations"][0]["seeds"] == [3, 4, 5]
    assert result["frontier"][0] == strong["defense"]
    assert [run["proved"] for run in result["runs"]] == [False, True, True]
    assert plain["worst_gain_interval"][0] > 0.3
    assert weak["leakage"][0]["verdict"] == "leaks"
    assert all(len(run["tuning"]) == 3 and run["naive"] for run in result["runs"])
    assert fedlpl.Result.load(tmp_path / "first").frontier == result["frontier"]
    assert (tmp_path / "first/report.html").read_text().count("<img") == 3

    again = fedlpl_command(*words[:-1], "0")
    assert "No configuration is shown" in again.stdout
    assert "0 runs were computed" in again.stdout
    assert max(map(len, again.stdout.splitlines())) <= 100


def test_accuracy_comes_from_unstaged_training(settings):
    settings |= {"share": "gradients", "learning_rate": 0.3, "rounds": 12}
    (run,) = compare(settings, seeds=1).runs
    del settings["seeds"]
    unstaged, staged = (
        fedlpl.run(fedlpl.Study(**settings | {"sensitive": name})).runs[0]
        for name in ("none", "sex")
    )
    assert run.model_sha256 == unstaged.model_sha256 != staged.model_sha256
    assert (run.accuracy, run.worst_gain_bits) == (unstaged.accuracy, staged.leakage[0].gain_bits)


def test_the_naive_attacker_is_fooled_where_the_informed_one_is_not(settings, plug_in):
    plug_in.with_name(f"helper_of_{plug_in.parent.name}.py").write_text("FACTOR = -1.0")
    (run,) = compare(settings, defense=f"{plug_in}:Own", seeds=1, learning_rate=0.3).runs
    assert run.naive[0].gain_bits < 0.05 < 0.3 < run.worst_gain_bits


@pytest.mark.slow
def test_a_repeat_computes_nothing_and_a_change_reuses_nothing(settings, plug_in, tmp_path):
    settings |= {"defense": f"{plug_in}:Own", "seeds": 1, "learning_rate": 0.3, "rounds": 2}
    first, again = compare(settings), compare(settings, workers=1, out=tmp_path / "elsewhere")
    assert (first.cells_computed, again.cells_computed, again.runs) == (1, 0, first.runs)
    assert compare(settings, batch_size=16).cells_reused == 0
    for file in (plug_in, plug_in.with_name(f"helper_of_{tmp_path.name}.py")):
        file.write_text(file.read_text() + "\n# edited")
        assert compare(settings).cells_reused == 0
    data = tmp_path / "data/adult/adult.data"
    data.write_text(data.read_text().replace("39, State-gov", "40, State-gov", 1))
    assert compare(settings).cells_reused == 0
    for cell in (tmp_path / "cache/cells").iterdir():
        cell.write_text("{")
    assert compare(settings).cells_reused == 0


def test_an_interrupted_comparison_resumes(settings):
    def interrupt(doing, done):
        if doing == "measuring":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stages.compare(stages.plan(fedlpl.Sweep(**settings)), interrupt)
    resumed = compare(settings)
    assert (resumed.cells_reused, resumed.cells_computed) == (3, 2)


@pytest.mark.slow
def test_failures_on_ray_are_reported_and_lose_nothing_else(settings, plug_in, fedlpl_command):
    defenses = [f"{plug_in}:Own:breaks=true", f"{plug_in}:Own:dies=true", "none"]
    settings |= {"seeds": 1, "learning_rate": 0.3, "rounds": 2}
    sweep = fedlpl.Sweep(**settings | {"engine": "ray", "defense": defenses})
    done = fedlpl_command(*shlex.split(sweep.command())[1:], "--json")
    assert done.stdout.startswith("{"), done.output
    result = json.loads(done.stdout)
    assert (done.exit_code, [run["defense"] for run in result["runs"]]) == (1, ["none"])
    causes = [failure["cause"] for failure in result["failures"]]
    assert ("disk on fire" in causes[0], "worker died" in causes[1]) == (True, True)
    assert compare(settings).cells_computed == 0  # what Ray made, this process may reuse


def test_bad_settings_come_before_any_work(settings):
    with pytest.raises(fedlpl.InputError) as caught:
        compare(settings, defense=["ldp:epsilon=1/0", "magic"], sensitive="none")
    assert len(caught.value.problems) == 3
