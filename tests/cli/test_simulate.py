import json
import shlex
import subprocess
import sys

import pytest

import fedlpl

QUICK = ["simulate", "--engine", "local", "--rounds", "6", "--sensitive", "sex"]
PLAIN = [*QUICK, "--defense", "none"]


def without_speed(result):
    return [{**run, "updates_per_second": None} for run in result["runs"]]


def test_the_default_output_fits_one_screen_and_has_no_empty_column(fedlpl_command):
    lines = fedlpl_command(*QUICK, "--defense", "none", "--defense", "dp-sgd").stdout.splitlines()
    assert len(lines) <= 35
    assert max(map(len, lines)) <= 100
    assert any(line.startswith("none") and "leaks: sex=Female" in line for line in lines)
    assert any(line.startswith("dp-sgd") and "finds at most" in line for line in lines)
    undefended = fedlpl_command(*QUICK, "--defense", "none", "--probes", 0).stdout
    assert "proved  " not in undefended
    assert "whole run" not in undefended


def test_the_table_fits_and_the_files_are_saved(fedlpl_command, tmp_path):
    done = fedlpl_command(*QUICK, "--verbose")
    assert done.exit_code == 0
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert "covers a yes-or-no secret in one message" in " ".join(done.stdout.split())
    (folder,) = (tmp_path / "runs").iterdir()
    assert sorted(file.name for file in folder.iterdir()) == ["report.html", "result.json"]


def test_flags_file_python_and_the_printed_command_agree(fedlpl_command, tmp_path):
    by_flags = json.loads(fedlpl_command(*PLAIN, "--json").stdout)
    (tmp_path / "s.toml").write_text('engine="local"\nrounds=9\nsensitive="sex"\ndefense=["none"]')
    by_file = json.loads(
        fedlpl_command("simulate", "--study", "s.toml", "--rounds", 6, "--json").stdout
    )
    again = json.loads(fedlpl_command(*shlex.split(by_flags["command"])[1:], "--json").stdout)
    stored = fedlpl.run(fedlpl.Study(**by_flags["study"] | {"out": tmp_path / "python"}))
    assert fedlpl.Result.load(tmp_path / "python") == stored
    for other in (by_file, again, json.loads(stored.to_json())):
        assert without_speed(other) == without_speed(by_flags)
    assert len(list((tmp_path / "runs").iterdir())) == 3


def test_type_errors_and_data_errors_come_together(fedlpl_command, tmp_path):
    done = fedlpl_command("simulate", "--rounds", "x", "--drop", "zip", "--defense", "ldp:eps=1")
    assert (done.exit_code, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 3
    assert list(tmp_path.iterdir()) == []


def test_an_earlier_result_is_kept_unless_forced(fedlpl_command, tmp_path):
    (tmp_path / "result.json").write_text("precious")
    refused = fedlpl_command(*PLAIN, "--out", ".")
    assert (refused.exit_code, "--force" in refused.stderr) == (2, True)
    assert (tmp_path / "result.json").read_text() == "precious"
    assert fedlpl_command(*PLAIN, "--out", ".", "--force").exit_code == 0
    assert fedlpl.Result.load(tmp_path).runs[0].defense == "none"


def test_out_below_a_file_is_refused(fedlpl_command, tmp_path):
    (tmp_path / "file").touch()
    assert "is not a folder" in fedlpl_command(*PLAIN, "--out", "file/run").stderr


def test_a_result_that_appears_meanwhile_is_kept(tmp_path):
    from fedlpl.storage.output import save

    first = save(tmp_path / "run", False, {"result.json": "1"})
    second = save(tmp_path / "run", False, {"result.json": "2"})
    assert [(folder / "result.json").read_text() for folder in (first, second)] == ["1", "2"]


@pytest.mark.parametrize("rate", ["1e3", "1e30"])
def test_divergence_fails_the_run_and_saves_nothing(fedlpl_command, tmp_path, rate):
    done = fedlpl_command(*PLAIN, "--learning-rate", rate, "--rounds", 100)
    assert (done.exit_code, done.stdout) == (1, "")
    assert all(word in done.stderr for word in ("client", "round", "diverged", "--learning-rate"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("defense", "status"), [("none", 3), ("ldp", 0)])
def test_max_gain_is_a_gate(fedlpl_command, tmp_path, defense, status):
    done = fedlpl_command(
        *QUICK, "--rounds", 30, "--defense", defense, "--max-gain", 0.2, "--out", "a"
    )
    assert done.exit_code == status
    assert ("is NOT met" in done.stdout, fedlpl.Result.load(tmp_path / "a").gate.passed) == (
        status == 3,
        status == 0,
    )


@pytest.mark.parametrize(
    "words", ["simulate --help", "simulate --clients 0", "compare --defense ldpp:epsilon=1"]
)
def test_help_and_bad_flags_do_not_wait_for_torch(words):
    blocked = "import sys; sys.modules |= dict.fromkeys(['torch', 'ray', 'flwr', 'pandas'])"
    code = f"{blocked}; from fedlpl.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True)
    assert ended.returncode == (0 if "--help" in words else 2), ended.stderr
