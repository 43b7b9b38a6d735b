"""Traces that an earlier release wrote. Never write these fixtures anew."""

from pathlib import Path

import pytest

from fedlpl import InputError
from fedlpl.commands.attack import open_trace
from fedlpl.commands.simulate import measure_system as attack
from fedlpl.config.attack import AttackSettings
from fedlpl.sources.app.run import choose_run
from fedlpl.storage import container, exchanges

FORMAT_1 = Path(__file__).parents[1] / "fixtures/trace-format-1"


def test_a_simulation_of_format_1():
    folder, data = FORMAT_1 / "simulation", str(FORMAT_1 / "rows.csv")
    with pytest.raises(InputError, match=r"never runs the code.*--model model\.py:net"):
        open_trace(AttackSettings(folder=folder, data=data))
    request = AttackSettings(folder=folder, model=f"{FORMAT_1}/model.py:net", data=data)
    (run,) = attack(open_trace(request)).runs
    assert (run.accuracy, run.model_sha256[:12]) == (0.25, "99d285edaeac")
    assert run.leakage[0].trials == 24
    assert run.leakage[0].label_only_auc == pytest.approx(0.6014, abs=1e-4)
    assert run.leakage[0].auc > 0.95


def test_an_app_of_format_2():
    (run,) = exchanges.runs_in(FORMAT_1.with_name("trace-format-2")).values()
    summed, plain = (file for file in run if file.about.replies)
    assert (summed.about.secure, summed.about.settings) == ("mean", {"lr": 0.5})
    assert [x["arrays"]["w"].tolist() for x in summed.read()[1].values()] == [[0.5, 2.5]] * 2
    (reply,), (sent, replies) = plain.about.replies, plain.read()
    assert (reply.name, reply.examples, reply.opaque) == ("Leeds", 20, 8)
    assert (sent["arrays"]["w"].tolist(), replies[3]["arrays"]["w"].tolist()) == ([1, 2], [0, 2])


def test_a_flower_app_of_format_1():
    folder, header = container.find(FORMAT_1 / "flower")
    (file,) = exchanges.runs_in(folder)[2**63 + 1]
    sent, replies = file.read()
    assert (header.origin, file.about.failed, file.about.replies[0].examples) == ("flower", [9], 20)
    assert {key: a.tolist() for key, a in sent["arrays"].items()} == {"w": [[1, 2]], "steps": 3}
    assert replies[2**64 - 1]["arrays"]["w"].tolist() == [[0.5, 2.25]]


def test_an_app_of_format_3():
    run = choose_run(FORMAT_1.with_name("trace-format-3"), None)
    (file,) = run.files
    assert (file.about.format, run.replies[1, 0].unread) == (3, {"means": 4})
    assert file.read()[1][3]["arrays"]["w"].tolist() == [0, 2]
    assert run.gaps == [
        "the trace has no reply of rounds 2 to 3",
        "a client replied more than once, and only its first reply is attacked: client Leeds in "
        "round 1",
        "more clients were asked than the trace knows of in round 1",
    ]
