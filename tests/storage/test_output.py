"""A place for the result is checked before the work, and a failure to save does not lose it."""

import pickle

import pytest

import fedlpl
from fedlpl.storage import container

SMALL = {"engine": "local", "defense": "none", "clients": 2, "task": "y", "sensitive": "s"}


@pytest.mark.parametrize("out", ["x" * 300, "é" * 150, f"new/{'x' * 300}/run", "folder/" * 700])
@pytest.mark.parametrize(
    "command", ["simulate --resume", "compare", "bench", "attack trace", "reproduce melis"]
)
def test_a_long_name_is_refused_in_one_sentence(fedlpl_command, tmp_path, command, out):
    container.write_json(tmp_path / "trace/trace.json", container.Header(origin="simulation"))
    done = fedlpl_command(*command.split(), "--out", out)
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert "too long" in done.stderr


def test_a_long_name_is_refused_in_python_too():
    with pytest.raises(fedlpl.InputError, match="too long"):
        fedlpl.run(fedlpl.Study(out="x" * 300, resume=True))


@pytest.fixture
def table(tmp_path):
    rows = (f"{n % 17},{'ab'[n % 3 > 0]},{'ny'[n % 17 > 8]}\n" for n in range(400))
    (path := tmp_path / "t.csv").write_text("x,s,y\n" + "".join(rows))
    return path


@pytest.mark.parametrize(
    ("work", "kind", "own"),
    [
        ("run", "Study", {"rounds": 2, "probes": 0, "sensitive": "none"}),
        ("compare", "Sweep", {"rounds": 12, "probes": 0, "seeds": 1, "learning_rate": 0.1}),
        ("run_bench", "Bench", {"attack": "analytic", "trials": 2, "batch_size": 1}),
    ],
)
def test_a_full_disk_does_not_cost_the_result(table, tmp_path, monkeypatch, work, kind, own):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("fedlpl_record.files.write_whole", full)
    settings = getattr(fedlpl, kind)(data=table, out=tmp_path / "out", **SMALL | own)
    with pytest.raises(fedlpl.SaveError, match="No space left") as caught:
        getattr(fedlpl, work)(settings)
    assert isinstance(caught.value, fedlpl.RunError)
    assert pickle.loads(pickle.dumps(caught.value)).result.command == caught.value.result.command
    assert caught.value.result.command.startswith(f"fedlpl {settings.COMMAND}")


def test_bench_says_what_it_resumed(table, caplog):
    bench = fedlpl.Bench(data=table, attack="analytic", trials=3, resume=True, **SMALL)
    fedlpl.run_bench(bench)
    assert "--resume found nothing" in caplog.text
    fedlpl.run_bench(bench)
    assert "--resume took 1 of 1 tasks" in caplog.text


def test_python_saves_the_other_defenses_before_it_raises_for_one_that_diverged(table, tmp_path):
    class Loud(fedlpl.CustomDefense):
        def protect(self, messages, generator):
            return 1e30 * messages

    settings = SMALL | {"defense": [Loud(), "none"], "sensitive": "none", "rounds": 5}
    with pytest.raises(fedlpl.RunError, match=r"under --defense Loud, .*diverged") as caught:
        fedlpl.run(fedlpl.Study(data=table, out=tmp_path / "out", **settings))
    assert [run.defense for run in caught.value.result.runs] == ["none"]
    assert fedlpl.Result.load(tmp_path / "out").failures == caught.value.result.failures
