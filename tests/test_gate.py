"""The statistical gate fails when it should. Its real rows are for `make gate`."""

import importlib
import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def gate(root, monkeypatch, tmp_path):
    """Imports one of the gate's modules, with its finished runs kept in an empty folder."""
    monkeypatch.syspath_prepend(root / "experiments/gate")
    monkeypatch.setattr(importlib.import_module("measure"), "CACHE", tmp_path)
    yield importlib.import_module
    for file in root.glob("experiments/gate/*.py"):
        sys.modules.pop(file.stem, None)


def judged(gate, limit, scores, verdicts=("leaks",) * 3):
    """Return the one check of a benchmark whose seeds ended so, and its table."""
    row = gate("rows").Row("row", "Title", "About.", "bench", {"none": {"`a`: `auc`": limit}})
    for run, score, verdict in zip(row.runs(), scores, verdicts, strict=False):
        entry = {"defense": "none", "attack": "a", "metric": "auc", "baseline": 0.5}
        run.file.write_text(json.dumps({"results": [entry | {"score": score, "verdict": verdict}]}))
    (check,) = row.checks()
    return check.passed, gate("page").section(row, [check])


@pytest.mark.parametrize(
    ("limit", "scores", "passes"),
    [
        ({"at_least": 0.75}, [0.7, 0.8, 0.9], True),
        ({"at_least": 0.85}, [0.7, 0.8, 0.9], False),
        ({"at_most": 0.75}, [0.7, 0.8, 0.9], False),
        ({"known": 0.8}, [0.8, 0.81, 0.79], True),
        ({"known": 0.8}, [0.7, 0.8, 0.9], False),
        ({"at_least": 0.5}, [0.9, 0.9], False),  # the third seed's command failed
        ({"at_least": 0.5}, [0.9, 0.9, None], False),
        ({"at_least": 0.5}, [0.9, 0.9, float("nan")], False),
    ],
)
def test_a_figure_is_held_to_its_limit(gate, limit, scores, passes):
    passed, table = judged(gate, limit, scores)
    assert (passed, "MISSED" not in table) == (passes, passes)


def test_most_seeds_must_show_a_leak(gate):
    limit, scores = {"at_least": 0.5, "leaks": True}, [0.7, 0.8, 0.9]
    assert not judged(gate, limit, scores, ["leaks", "not shown", "inconclusive"])[0]
    passed, table = judged(gate, limit, scores, ["leaks", "not shown", "leaks"])
    assert passed
    assert "| 0.800 (0.700 to 0.900) | 0.500 | 2 of 3 | ≥ 0.5, `leaks` |" in table


def test_a_row_without_its_data_fails_the_gate(root, tmp_path):
    done = subprocess.run(
        [sys.executable, root / "experiments/gate/run.py", "faces"],
        env=os.environ | {"FEDLPL_DATA_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "NOT RUN: faces needs $FEDLPL_DATA_DIR/lfw\nThe gate failed." in done.stderr


def test_the_manual_gets_the_rows_that_are_marked_for_it(gate, monkeypatch, tmp_path):
    def outline(text):
        return [x for x in text.splitlines() if not x.startswith("|")]

    page, rows = gate("page"), gate("rows").all_rows().values()
    committed = page.FILE.read_text()
    monkeypatch.setattr(page, "FILE", tmp_path / "page.md")
    page.FILE.write_text(committed)
    page.rewrite([(row, []) for row in rows])
    assert outline(page.FILE.read_text()) == outline(committed)
