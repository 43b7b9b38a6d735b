"""Without --examples, an attack on an app gives away no value of the user's records."""

import traceback
from pathlib import Path

import pytest

import fedlpl
from fedlpl.commands.attack import open_trace
from fedlpl.config.attack import AttackSettings
from fedlpl.report import delivery

PLANTED = "Quimby"
FAILING = """
import builtins, torch

def anything(*_):
    return float(builtins.cell)

def Checking():
    model = torch.nn.Linear(8, 2)
    model.register_forward_pre_hook(lambda _, inputs: {}[f"saw {float(inputs[0][0, 0])}"])
    return model
"""


@pytest.fixture
def settings(recorded_app):
    return recorded_app(clients=4, rounds=1, opened=False, probes=10)


def refusal(**settings):
    with pytest.raises(fedlpl.InputError) as caught:
        open_trace(AttackSettings(**settings))
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("flag", ["data", "truth", "train"])
def test_the_message_of_the_users_code_is_not_quoted(settings, tmp_path, monkeypatch, flag):
    monkeypatch.setattr("builtins.cell", PLANTED, raising=False)
    (file := tmp_path / "failing.py").write_text(FAILING)
    settings[flag] = f"{file}:anything"
    assert "raised ValueError" in refusal(**settings)
    assert PLANTED not in refusal(**settings)
    assert PLANTED in refusal(**settings, examples=True)


def test_nor_is_an_input_that_the_model_complains_of(settings, tmp_path):
    (file := tmp_path / "failing.py").write_text(FAILING)
    said = refusal(**settings | {"model": f"{file}:Checking"})
    assert "raised KeyError at line" in said
    assert "encode --data as the app does" in said
    assert "saw " not in said


@pytest.mark.parametrize("column", ["client", "outcome"])
def test_nor_is_a_cell_of_the_truth(settings, task, column):
    settings["truth"] = task.truth(4).assign(**{column: PLANTED})
    assert PLANTED not in refusal(**settings)


def test_a_result_names_no_stranger_and_none_of_the_users_folders(
    settings, task, root, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings["truth"] = task.truth(5).replace({"client": {4: PLANTED}})
    result = fedlpl.attack(**settings)
    assert "never met" in " ".join(result.data.notices)
    assert PLANTED not in result.to_json() + delivery.page(result)
    assert str(root) not in result.to_json()
    fedlpl.attack(**settings, attack="labels", trials=3, out="labels")
    page = Path("labels/report.html").read_text()
    assert "their_task.py" in page
    assert str(root) not in page


def test_the_share_at_a_client_of_one_record_is_that_records_secret(recorded_app, task):
    settings = recorded_app(clients=24, rounds=1, opened=False, probes=10)
    settings["truth"] = task.clients(24, each=1)
    hidden, shown = (fedlpl.attack(**settings, examples=examples) for examples in (False, True))
    assert {guess.share for guess in shown.attack.properties[0].guesses} == {0, 1}
    (run,) = hidden.runs
    assert run.leakage[0].auc == shown.runs[0].leakage[0].auc
    assert run.leakage[0].by_trial is None
    assert run.rankings == run.whole_run[0].shares == hidden.attack.properties[0].guesses == []
    assert run.whole_run[0].share_intervals is None
    assert "figures of single clients are left out" in delivery.page(hidden)
