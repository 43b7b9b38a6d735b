"""What holds records, or gives them away, is its owner's alone. The user's folders stay as is."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import fedlpl
from fedlpl.commands import checkpoints as resuming
from fedlpl.report import delivery
from fedlpl.storage import cache, checkpoints
from fedlpl_record import TraceWriter, files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")

SMALL = {"engine": "local", "defense": "none", "clients": 2, "data": "t.csv", "task": "y"}
RUN = SMALL | {"rounds": 2, "sensitive": "none"}


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    """A folder of the user's that is open to all, under a umask that hides nothing."""
    rows = (f"{n % 17 + n / 1000},{'ny'[n % 17 > 8]}\n" for n in range(400))
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(rows))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delivery, "page", lambda result: "")  # drawing is slow
    usual = os.umask(0)
    (folder := tmp_path / "out").mkdir()
    yield folder
    os.umask(usual)
    assert folder.stat().st_mode & 0o777 == 0o777


def open_to_others(folder):
    assert any(folder.iterdir())
    return {str(x.relative_to(folder)) for x in folder.rglob("*") if x.stat().st_mode & 0o077}


def test_a_file_is_private_before_it_holds_anything(out, monkeypatch):
    modes, create = [], os.open

    def noting(*arguments, **named):
        descriptor = create(*arguments, **named)
        modes.append(os.fstat(descriptor).st_mode & 0o777)
        return descriptor

    (out / "old").write_text("open to all")
    monkeypatch.setattr(os, "open", noting)
    files.write_whole(out / "old", "a record", private=True)
    assert (modes, open_to_others(out)) == ([0o600], set())


@pytest.mark.parametrize("existing", [[], ["trace", "checkpoints"]])
def test_a_trace_and_checkpoints(out, monkeypatch, existing):
    monkeypatch.setattr(resuming, "discard", lambda managers: None)
    for name in existing:
        (out / name).mkdir()
    fedlpl.run(fedlpl.Study(**RUN, out=out, keep_trace=True))
    assert len(list(checkpoints.checkpoints_in(out, strict=True))) == 1
    # A folder of that name may hold the user's own models.
    assert open_to_others(out) == {"result.json", "report.html", *existing[1:]}
    fedlpl.run(fedlpl.Study(**RUN, out=out, keep_trace=True, force=True))
    assert open_to_others(out) <= {"result.json", "report.html"}


@pytest.mark.parametrize("place", [".", "new"])
def test_a_recording(out, place):
    (trace := TraceWriter(out / place)).sent(1, [np.ones(2)])
    trace.received("Leeds", [np.zeros(2)])
    assert len(list(out.rglob("*.safetensors"))) == 2
    assert open_to_others(out) == set()


def test_the_cache_with_what_an_earlier_release_left_open(out, monkeypatch):
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(out))
    (out / "shelf").mkdir()
    for shelf in ("", "shelf", "other"):
        cache.keep(shelf, "key", 7, {})
        assert cache.recall(shelf, "key", int)[0] == 7
    assert open_to_others(out) == set()


def test_a_result_with_examples_even_over_an_open_one(out, fedlpl_command):
    flags = [word for name, value in RUN.items() for word in (f"--{name}", value)]
    assert fedlpl_command("simulate", *flags, "--out", out, "--keep-trace").exit_code == 0
    assert open_to_others(out) == {"result.json", "report.html"}
    assert fedlpl_command("attack", out, "--out", out, "--force", "--examples").exit_code == 0
    assert open_to_others(out) == set()
    assert fedlpl_command("simulate", *flags, "--examples").exit_code == 0
    assert open_to_others(*Path("runs").iterdir()) == set()


def test_a_result_that_holds_records_unasked(out):
    settings = {"attack": "analytic", "trials": 2, "batch_size": 1, "defense": "none"}
    assert fedlpl.run_bench(fedlpl.Bench(**settings, engine="local", out=out)).examples
    assert open_to_others(out) == set()


def test_the_tables_of_a_result_with_examples(out):
    (out / "private.csv").touch()
    for name, examples in (("private", True), ("open", False)):
        result = fedlpl.run(fedlpl.Study(**RUN, examples=examples))
        assert result.to_csv(out / f"{name}.csv") == (out / f"{name}.csv").read_text()
        result.to_latex(out / f"{name}.tex")
    assert open_to_others(out) == {"open.csv", "open.tex"}
