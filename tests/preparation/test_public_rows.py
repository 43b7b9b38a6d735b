"""Nothing that training uses is fitted on the clients' rows, and sites become clients."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedlpl import Study
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.summary import site_names


def table(rows=900):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=rows) for name in ("a", "b", "amount")}
    kinds = {"sex": rng.choice(["f", "m"], rows), "town": rng.integers(150, size=rows).astype(str)}
    return pd.DataFrame(columns | kinds).assign(town=lambda x: "t" + x["town"])


@pytest.mark.parametrize(
    "settings", [{}, {"bins": "4"}, {"objective": "regression"}, {"class_weights": "balanced"}]
)
def test_other_rows_at_the_clients_change_no_other_input_label_or_frequency(settings):
    def prepared(data, spec="maxent:hide=sex/b"):
        named = {"task": "amount", "sensitive": "sex", "group": "none", "kinds": "town=category"}
        scenario = prepare(Study(data=data, defense=spec, **named | settings))
        federation = scenario.federation(spec, 0.1)
        return federation.data, federation.protocol.objective.state_dict()

    before, heads = prepared(data := table())
    changed = before.split.training[:200]
    data.loc[changed, ["a", "b", "amount"]] += 3
    data.loc[changed, "sex"] = "f"
    data.loc[np.setdiff1d(changed, data.drop_duplicates("town").index), "town"] = data["town"][0]
    after, other_heads = prepared(data)
    others = np.setdiff1d(np.arange(len(data)), changed)
    for name, tensor in before.records.subset(others).tensors().items():
        assert torch.equal(tensor, after.records.subset(others).tensors()[name]), name
    assert not torch.equal(before.records.inputs, after.records.inputs)
    assert all(torch.equal(heads[name], other_heads[name]) for name in heads)


def test_a_value_that_one_row_has_keeps_its_feature_wherever_that_row_goes():
    data = table(200).drop(columns="town")
    data.loc[7, "sex"] = "x"
    studies = (Study(data=data, task="amount", sensitive="none", seed=seed) for seed in range(8))
    assert {prepare(study).data.encoding.width for study in studies} == {5}


def test_a_folder_of_sites_gives_a_client_each_and_no_input(tmp_path):
    for site in ("east", "north", "west"):
        table(300).drop(columns="town").to_csv(tmp_path / f"{site}.csv", index=False)
    settings = {"data": tmp_path, "task": "amount", "sensitive": "none", "group": "none"}
    scenario = prepare(Study(**settings))
    assert sorted(site_names(scenario)) == ["east", "north", "west"]
    assert scenario.data.inputs == ("a", "b", "sex")
    mixed = prepare(Study(**settings, partition="iid", clients=4))
    assert (mixed.plan.clients, mixed.data.inputs) == (4, scenario.data.inputs)
    assert "--partition iid" in mixed.command


@pytest.mark.parametrize(("values", "clients"), [([3, 70, 71], 3), (range(1, 17), 16)])
def test_numbered_sites_are_never_cut_into_ranges(values, clients):
    data = table().assign(unit=np.resize(values, 900))
    scenario = prepare(Study(data=data, task="amount", sensitive="none", partition="by:unit"))
    assert sorted(site_names(scenario)) == sorted(f"unit {value}" for value in values)
    assert scenario.plan.clients == clients


@pytest.mark.parametrize("people", [8, 40])
def test_files_of_single_people_give_clients_with_no_names(tmp_path, people):
    for person in range(people):
        rows = table(1200)[30 * person :].head(30).drop(columns="town")
        rows.assign(patient_id=f"zq{person}").to_csv(tmp_path / f"zq{person}.csv", index=False)
    scenario = prepare(Study(data=tmp_path, task="amount", sensitive="none"))
    assert "zq" not in " ".join([*site_names(scenario), *scenario.data.dataset.notices])
