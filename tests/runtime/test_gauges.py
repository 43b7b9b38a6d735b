"""How far work has got: in nested loops, across processes, and as a log shows it."""

import threading

import pytest

from fedlpl.report import terminal
from fedlpl.runtime import gauges
from fedlpl.runtime.gauges import heard_by, stepwise


def test_a_loop_within_a_step_moves_through_that_step(monkeypatch):
    monkeypatch.setattr(gauges, "_SECONDS_APART", 0)
    heard = []
    with heard_by(heard.append):
        for _ in stepwise("ab", 2, 0.8):
            list(stepwise("xy", 2, 0.5))
    assert heard == sorted(heard)
    assert sorted({round(x, 6) for x in heard}) == [0, 0.1, 0.2, 0.4, 0.5, 0.6, 0.8]


def test_slow_steps_keep_their_share_wherever_they_fall(monkeypatch):
    monkeypatch.setattr(gauges, "_SECONDS_APART", 0)
    heard = []
    with heard_by(heard.append):
        step_over = gauges.set_aside(0.6, 2)
        for first in stepwise([True, False], 2, 1):
            for _ in range(2 * first):
                step_over()
    assert heard == pytest.approx([0, 0.3, 0.6, 0.8, 1])


def test_a_loop_that_nobody_hears_is_the_plain_loop():
    assert list(stepwise("abc", 3)) == ["a", "b", "c"]


def test_tasks_under_way_count_as_fractions():
    heard, moved = [], threading.Event()

    def report(done):
        heard.append(done)
        if done:
            moved.set()

    with gauges.gauges([3, 5], report) as (own, finish):
        own[3].set(0.5)
        assert moved.wait(30)  # with no task at its end
        own[5].set(0.25)
        finish(3)
    assert max(heard) == pytest.approx(1.25, abs=0.01)


def test_a_log_gets_a_few_lines_with_the_time_that_is_left(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    with terminal.progress_bar(60) as show:
        for now[0] in range(31):
            show("training", 30 + now[0])  # half came from a cache
    assert capsys.readouterr().err.splitlines() == [
        " 58% training, about 25 s left",
        " 75% training, about 15 s left",
        " 92% training, about 5 s left",
    ]
