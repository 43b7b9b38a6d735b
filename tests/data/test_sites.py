"""Which files of a folder are sites, and whether they write their columns alike."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedlpl import InputError, Study
from fedlpl.data.partition import with_implied
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.reading import dataset_of
from fedlpl.preparation.summary import data_summary

ROWS = 60


def site(seed, **columns):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=ROWS).round(3), "y": rng.integers(2, size=ROWS)})
    return table.assign(**{name: np.resize(cells, ROWS) for name, cells in columns.items()})


@pytest.fixture
def load(tmp_path):
    def read(tables, **settings):
        if not isinstance(tables, dict):
            tables = {name: site(seed) for seed, name in enumerate(tables)}
        for name, table in tables.items():
            table.to_csv(tmp_path / f"{name}.csv", index=False)
        study = Study(data=tmp_path, **{"task": "y"} | settings)
        dataset = dataset_of(study)
        return dataset, with_implied(study, dataset)

    return read


def test_each_file_is_a_site_unless_the_user_says_otherwise(load):
    dataset, study = load(["north", "south"])
    assert (dataset.site, study.partition) == ("site", "by:site")
    assert load([], partition="iid")[1].partition == "iid"
    assert load([], task="site")[0].site is None
    dataset, study = load([], read="rules=earlier")
    assert (dataset.site, study.partition, list(dataset.table)) == (None, "iid", ["x", "y", "site"])


@pytest.mark.parametrize(
    "names",
    [
        ["train", "test", "val"],
        ["label_train", "label_val"],
        ["Training set", "TestSet"],
        ["mnist", "mnist_test"],
        ["train-00000-of-00002", "train-00001-of-00002-0a1b2c3d4e5f6a7b", "test-00000-of-00001"],
        ["data_batch_1", "data_batch_2", "test_batch"],
        ["part-00000-ab12-c000", "part-00001-ab12-c000"],
        ["train_1", "train_2"],
    ],
)
def test_splits_are_no_sites_and_no_input(load, names):
    dataset, study = load(names)
    assert (dataset.site, study.partition, study.drop) == (None, "iid", ("split",))
    assert len(dataset) == ROWS * len(names)


def test_a_sites_splits_are_one_site(load):
    dataset, _ = load(["client_1_train", "client_1_test", "client_2_train", "test"])
    assert dataset.table["site"].value_counts().to_dict() == {"client_1": 120, "client_2": 60}
    assert "test.csv is no one site's, and is left out" in dataset.notices[1]


def test_a_column_that_restates_the_site_is_no_input(load):
    dataset, study = load(
        {x: site(n, site=x, beds=100 * n, ward=[1, 2]) for n, x in enumerate("ab")}
    )
    assert (dataset.site, study.drop) == ("file", ("site", "beds"))
    assert load([], kinds="beds=number")[1].drop == ("site",)


def test_columns_match_however_their_words_are_joined(load):
    names = {"a": "blood_type", "b": "Blood Type", "c": "bloodType", "d": "blood.type"}
    dataset, _ = load({x: site(ord(x), **{name: ["A", "B"]}) for x, name in names.items()})
    assert dataset.table.count().to_dict() == dict.fromkeys(["x", "y", "blood_type", "site"], 240)


def test_a_site_without_labels_is_no_client(load):
    dataset, _ = load({"a": site(0), "b": site(1), "c": site(2, y=np.nan)})
    assert list(dataset.table["site"].cat.categories) == ["a", "b"]


def test_row_numbers_that_restart_in_each_file_are_dropped_and_name_nobody(load):
    dataset, _ = load({name: site(seed, id=range(ROWS)) for seed, name in enumerate("ab")})
    assert (list(dataset.table), dataset.possible_people) == (["x", "y", "site"], ())


def test_people_at_several_sites(load):
    tables = {name: site(seed, patient=range(ROWS)) for seed, name in enumerate("ab")}
    assert load(tables)[0].possible_people == ("patient",)
    tables = {name: site(seed, patient=range(30)) for seed, name in enumerate("ab")}
    assert "30 values of patient are at several sites" in load(tables)[0].notices[-1]


@pytest.mark.parametrize("count", [4, 24])
@pytest.mark.parametrize("by_name", [True, False])
def test_a_file_for_each_person_is_not_compared_or_named(load, count, by_name):
    tables = {
        f"subject{n:02}" if by_name else f"zqp{n}": site(n, sex=["fm"[n % 2]], patient_id=[n])
        for n in range(count)
    }
    tables = {x: own.drop(columns="patient_id") if by_name else own for x, own in tables.items()}
    del next(iter(tables.values()))["x"]
    next(iter(tables.values()))["z"] = 1
    dataset, _ = load(tables, sensitive="sex")
    said = " ".join(dataset.notices)
    assert "file 1 lacks x" in said
    assert not any(word in said for word in (*tables, "other values"))
    name = "site" if by_name else "patient_id"
    assert (dataset.person, dataset.possible_people) == (
        (name, ()) if count > 20 else (None, (name,))
    )


def test_sites_that_are_called_like_people_must_still_code_alike(load):
    tables = {"participant1": site(0, s=["f", "m"]), "participant2": site(1, s=[0, 1])}
    with pytest.raises(InputError, match="s has other values in file 1 than in file 2"):
        load(tables)


def test_the_images_that_the_splits_label_are_the_input(load, tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "chart.png")
    assert load(["train", "val"])[0].images is None
    for shade in range(4):
        Image.new("L", (4, 4), shade).save(tmp_path / f"{shade}.png")
    tables = {"train": site(0, file=["0.png", "1.png"]), "val": site(1, file=["2.png", "3.png"])}
    assert load(tables)[0].images[[0, 1, ROWS, ROWS + 1], 0, 0, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("first", "second", "is_sure"),
    [
        (["f", "m"], ["Female", "Male"], True),
        (["f", "m", "unknown"], ["female", "male", "unknown"], True),
        ([0, 1], ["no", "yes"], True),
        (["true", "false"], ["no", "yes"], True),
        (["01", "02"], [1, 2], True),
        ([0, 1], [1, 2], True),
        ([0, 1, 9], [1, 2], True),
        ([0, 1], [-1, 1], True),
        ([0, 1, 2], [1, 2, 3], True),
        (["F", "M"], ["W", "M"], False),
        ([1, 2], [3, 4], False),
    ],
)
def test_two_codings_are_never_joined_in_silence(load, first, second, is_sure):
    tables = {"A": site(0, s=first), "B": site(1, s=second)}
    with pytest.raises(InputError, match=r"s has other values in A\.csv than in B\.csv") as error:
        load(tables, sensitive="s")
    remedy = str(error.value).partition("--kinds ")[2].split()[0]
    assert load(tables, sensitive="s", kinds=remedy)[0].table["s"].nunique() > 2
    assert len(load(tables, drop="s")[0].notices) == 1
    if is_sure:
        with pytest.raises(InputError, match="code it differently"):
            load(tables)
    else:
        assert "s has other values in A.csv than in B.csv" in load(tables)[0].notices[-1]


def test_sites_may_differ_in_what_they_hold(load):
    tables = {
        "A": site(0, sex=["f", "m"], grade=[1, 2, 3], answer=["yes", "no"]),
        "B": site(1, sex=["f"], grade=[1, 2], answer=["YES", "NO"]),
    }
    dataset, _ = load(tables, sensitive="sex,grade,answer")
    assert dataset.table["answer"].nunique() == 2
    assert not any("other values" in notice for notice in dataset.notices)


def test_some_values_under_other_names_get_a_notice(load):
    tables = {"A": site(0, s=["White", "Black", "Asian"]), "B": site(1, s=["Caucasian", "Asian"])}
    assert "s has other values in A.csv than in B.csv" in load(tables)[0].notices[-1]


def test_a_site_that_has_all_the_values_shows_that_they_are_one_coding(load):
    tables = {"A": site(0, s=[0, 1]), "B": site(1, s=[1, 2]), "C": site(2, s=[0, 1, 2])}
    assert load(tables, sensitive="s")[0].table["s"].nunique() == 3


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("date", pd.date_range("2020-01-01", periods=ROWS).astype(str), np.arange(ROWS) + 43831),
        ("time", [f"{hour}:30" for hour in range(24)], np.arange(ROWS) / 24 % 1),
        ("number", np.arange(ROWS) / 2 + 50, [f"{kilos} kg" for kilos in range(50, 110)]),
    ],
)
def test_a_column_of_two_kinds_is_refused_and_not_dropped(load, kind, first, second):
    tables = {"A": site(0, s=first), "B": site(1, s=second)}
    with pytest.raises(InputError, match=r"s holds \w+s in [AB]\.csv, and other cells in") as error:
        load(tables)
    assert f"s holds {kind}s in A.csv" in str(error.value)
    assert "s" not in load(tables, kinds="s=skip")[0].table
    assert "s" not in load(tables, drop="s")[0].table


def test_each_site_may_write_its_own_ids(load):
    tables = {"A": site(0, visit=range(ROWS)), "B": site(1, visit=[f"B-{n}" for n in range(ROWS)])}
    assert list(load(tables)[0].table) == ["x", "y", "site"]


def test_clients_may_each_hold_some_of_the_classes(load):
    skewed = {f"client{n}": site(n, y=[2 * n, 2 * n + 1]) for n in range(5)}
    assert load(skewed)[0].table["y"].nunique() == 10


def test_other_units_are_named(load):
    kilos = np.random.default_rng(0).normal(75, 12, ROWS).round(1)
    tables = {"A": site(0, weight=kilos), "B": site(1, weight=kilos * 2.2)}
    assert "weight is far larger in B.csv than in A.csv" in load(tables)[0].notices[-1]
    assert len(load(tables | {"B": site(1, weight=kilos + 15)})[0].notices) == 1


def test_labels_that_are_passed_for_each_client():
    x = site(0)[["x"]].to_numpy()
    zero_or_one = np.arange(ROWS) % 2
    skewed = dataset_of(Study(data=[(x, zero_or_one), (-x, zero_or_one + 1)], task="label"))
    assert "label has other values in" in skewed.notices[0]
    with pytest.raises(InputError, match="label has other values in"):
        dataset_of(Study(data=[(x, zero_or_one), (-x, np.resize(["no", "yes"], ROWS))]))


@pytest.mark.parametrize("group", [None, "none"])
def test_each_of_leafs_users_is_a_client_whose_id_is_not_shown(tmp_path, group):
    users = {
        f"zorvan{n}": {"x": site(n)[["x"]].to_numpy().tolist(), "y": site(n)["y"].tolist()}
        for n in range(25)
    }
    (tmp_path / "a.json").write_text(json.dumps({"users": list(users), "user_data": users}))
    clients = 25 if group else 16  # the other people are the attacker's, or are held out
    scenario = prepare(
        Study(data=tmp_path, task="y", sensitive="none", group=group, clients=clients)
    )
    assert scenario.data.dataset.person == (None if group else "user")
    assert [len(set(rows // ROWS)) for rows in scenario.data.partitions] == [1] * clients
    assert scenario.data.dataset.site == ("user" if group else None)
    assert "zorvan" not in data_summary(scenario).model_dump_json()


def test_a_feature_that_a_sparse_file_never_has_is_zero_there(tmp_path):
    (tmp_path / "a.libsvm").write_text("1 1:0.5 2:1\n0 1:2 2:1\n")
    (tmp_path / "b.libsvm").write_text("1 1:3 5:7\n0 4:1\n")
    table = dataset_of(Study(data=tmp_path)).table.drop(columns=["label", "site"])
    assert table.sum(skipna=False).tolist() == [5.5, 2, 0, 1, 7]


def test_the_data_frames_of_clients_are_checked_too():
    clients = {"A": site(0, sex=["f", "m"]), "B": site(1, sex=[0, 1])}
    with pytest.raises(InputError, match="sex has other values in the data of A than"):
        dataset_of(Study(data=clients, task="y"))
