"""A new result replaces all of an earlier run, only once it is there, and nothing else."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import fedlpl
from fedlpl.commands import simulate
from fedlpl.preparation.prepare import prepare
from fedlpl.report import delivery
from fedlpl.storage import checkpoints as stored_checkpoints
from fedlpl.storage import container, earlier, output
from fedlpl_record import TraceWriter

FILES = {"result.json": "new", "report.html": "new page"}


@pytest.fixture
def study(tmp_path, monkeypatch):
    rows = (f"{n % 17 + n / 1000},{'ny'[n % 17 > 8]}\n" for n in range(400))
    (path := tmp_path / "t.csv").write_text("x,y\n" + "".join(rows))
    monkeypatch.setattr(delivery, "page", lambda result: result.command)  # drawing is slow
    usual = {"engine": "local", "defense": "none", "clients": 2, "rounds": 3, "sensitive": "none"}
    usual |= {"data": path, "task": "y", "out": tmp_path / "out", "keep_trace": True}
    return lambda **settings: fedlpl.Study(**usual | settings)


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def rounds_in(out):
    return len(list(out.glob("trace/server/1/round-*")))


def interrupted(study, after=2):
    def progress(doing, done):
        if done >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate.simulate(prepare(study), progress)


@pytest.fixture
def checkpointing(monkeypatch):
    monkeypatch.setattr(stored_checkpoints, "_MIN_SECONDS_APART", 0.0)
    monkeypatch.setattr(stored_checkpoints, "_MAX_SHARE_OF_TIME", float("inf"))


def test_force_removes_an_old_trace_and_checkpoint_and_no_file_of_the_users(study, checkpointing):
    interrupted(study())
    out = study().out
    assert names(out) == ["checkpoints", "trace"]
    theirs = dict.fromkeys(["figure.png", "trace/notes.txt", "checkpoints/best.safetensors"], b"1")
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    with pytest.raises(fedlpl.InputError, match=r"an earlier run's trace.*--force"):
        fedlpl.run(study(keep_trace=False, seed=1))
    fedlpl.run(study(keep_trace=False, seed=1, force=True))
    assert contents(out).keys() == {*theirs, *FILES}
    assert theirs.items() <= contents(out).items()


@pytest.mark.parametrize("traced", [True, False])
def test_a_forced_run_that_stops_loses_nothing_and_can_go_on(study, checkpointing, traced):
    fedlpl.run(study(keep_trace=traced))
    before, out = contents(study().out), study().out
    interrupted(study(rounds=5, force=True))
    assert before.items() <= contents(out).items()
    assert rounds_in(out) == 3 * traced
    result = fedlpl.run(study(rounds=5, force=True, resume=True))
    assert (names(out), rounds_in(out)) == (["report.html", "result.json", "trace"], 5)
    assert fedlpl.attack(out).runs[0].model_sha256 == result.runs[0].model_sha256


def test_the_trace_of_a_stopped_forced_run_is_not_taken_for_the_next_ones(study):
    fedlpl.run(study())
    interrupted(study(rounds=5, force=True))
    fedlpl.run(study(rounds=2, force=True))
    assert (names(study().out), rounds_in(study().out)) == ([*sorted(FILES), "trace"], 2)


@pytest.mark.parametrize("named", [".", "trace", "../link"])
def test_attack_keeps_the_trace_that_it_reads_and_removes_another(study, tmp_path, named):
    fedlpl.run(study())
    out = study().out
    (tmp_path / "link").symlink_to(out)
    other, trace = shutil.copytree(out, tmp_path / "other"), contents(out / "trace")
    fedlpl.attack(out / named, out=out, force=True)
    fedlpl.attack(out / named, out=other, force=True)
    assert (contents(out / "trace"), names(other)) == (trace, sorted(FILES))


def test_an_apps_trace_and_the_target_of_a_link_stay(study, tmp_path):
    TraceWriter(tmp_path / "app/trace").sent(1, [np.ones(2)])
    recorded = contents(tmp_path / "app")
    output.save(tmp_path / "app", True, FILES)
    assert recorded.items() < contents(tmp_path / "app").items()
    container.write_json(tmp_path / "far/trace.json", container.Header(origin="simulation"))
    (tmp_path / "near").mkdir()
    (tmp_path / "near/trace").symlink_to(tmp_path / "far")
    output.save(tmp_path / "near", True, FILES)
    assert (names(tmp_path / "near"), names(tmp_path / "far")) == (sorted(FILES), ["trace.json"])


def test_the_figures_of_an_earlier_reproduction_go(root, tmp_path):
    stored = root / "experiments/papers/results"
    assert {path.name for path in stored.glob("*/*.png")} == set(earlier.FIGURES)
    out = shutil.copytree(stored / "focal-entropy", tmp_path / "out")
    (out / "mine.png").touch()
    output.save(out, True, FILES)
    assert names(out) == ["mine.png", *sorted(FILES)]


@pytest.mark.parametrize(
    ("failing", "left"),
    [("result.json", {"result.json": b"old", "report.html": b"old"}),
     ("report.html", {"result.json": b"new"})],
)  # fmt: skip
def test_a_full_disk_never_pairs_the_new_result_with_the_old_page(
    tmp_path, monkeypatch, failing, left
):
    output.save(tmp_path, False, dict.fromkeys(FILES, "old"))
    replace = Path.replace

    def full(draft, path):
        if path.name == failing:
            raise OSError(28, "No space left on device")
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(fedlpl.RunError, match="No space"):
        output.save(tmp_path, True, FILES)
    assert contents(tmp_path) == left
    with suppress(fedlpl.RunError):
        output.save(tmp_path / "new", False, FILES)
    assert output.holds_result(tmp_path / "new") == (failing != "result.json")


def test_runs_begun_in_one_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr(output.time, "strftime", lambda _: "20200101-120000")
    assert len({output.new_folder_name() for _ in range(20)}) == 20


def test_runs_that_end_together_in_one_folder_are_all_saved(tmp_path):
    def save(run):
        return output.save(tmp_path / "out", False, dict.fromkeys(FILES, str(run)))

    with ThreadPoolExecutor(8) as pool:
        for run, folder in enumerate(list(pool.map(save, range(24)))):
            assert contents(folder) == dict.fromkeys(FILES, str(run).encode())
