import pytest
import torch

from fedlpl import InputError


def test_every_fault_is_listed_at_once(scenario_of, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError) as caught:
        scenario_of(
            sensitive="sexx,income",
            defense=["ldp:epsilon=nan", "dp-sgd:epsilon=-1", "magic"],
            clients=10**6,
            device="cuda",
            partition="dirichlet:0",
            game="planted:2",
            local_steps=3,
        )
    expected = ["no GPU", "share must be", "finite", "epsilon=-1", "'magic'", "--local-steps"]
    expected += ["did you mean 'sex'", "task's label", "ALPHA", "1,000,000"]
    assert len(caught.value.problems) == len(expected)
    assert all(words in str(caught.value) for words in expected)


def test_a_study_with_nothing_to_score_is_refused(scenario_of):
    with pytest.raises(InputError, match="no client has the 16 records"):
        scenario_of(sensitive="age>=89")


def test_nobody_shares_a_row(scenario_of):
    scenario = scenario_of()
    parts = [scenario.data.split.attacker, scenario.data.split.held_out, *scenario.data.partitions]
    assert sorted(row for part in parts for row in part) == list(range(48_842))
    assert [len(part) for part in parts[:2]] == [9768, 7815]


def test_dropped_columns_and_the_label_never_reach_the_model(scenario_of):
    full, dropped = scenario_of(), scenario_of(drop=["sex"])
    assert not {"sex", "income"} & set(dropped.data.inputs)
    assert full.data.records.inputs.shape[1] - dropped.data.records.inputs.shape[1] == 2


def test_the_task_leaves_the_default_secrets(scenario_of):
    assert scenario_of(task="sex").study.sensitive == ("race", "age", "education")
