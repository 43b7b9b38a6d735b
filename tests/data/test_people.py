"""Finding whose record each row of a user's table is."""

import json

import numpy as np
import pandas as pd
import pytest

import fedlpl
from fedlpl import Study
from fedlpl.data.partition import with_implied
from fedlpl.data.people import units_of
from fedlpl.preparation.reading import dataset_of

PEOPLE, VISITS = 60, 5
WHO = np.random.default_rng(1).permutation(np.arange(PEOPLE).repeat(VISITS))


def load(data, **settings):
    return dataset_of(Study(data=data, **settings))


def records(rows=PEOPLE * VISITS, **columns):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 3)).round(3), columns=list("abc"))
    return table.assign(y=rng.integers(2, size=rows), **columns)


def ids(form):
    return [form.format(number) for number in WHO * 37 + 1000]


def oversampled(table, times=8):
    return pd.concat([table, *[table[:20]] * times]).sample(frac=1, random_state=0)


def assert_units_are(dataset, truth):
    assert pd.factorize(units_of(dataset, None, []))[0].tolist() == pd.factorize(truth)[0].tolist()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("patient", ids("P{}")),
        ("patient_nbr", WHO * 9973),
        ("SubjectID", WHO),
        ("subject", WHO + 1),
        ("Customer No.", WHO.astype(float)),
        ("id_user", ids("{:x}")),
        ("userid", WHO),
        ("Subj", WHO),
        ("USUBJID", ids("01-701-{}")),
        ("record", ids("MRN-{}")),
        ("email", ids("p{}@example.org")),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"drop": True}, {"kinds": "skip"}, {"kinds": "category"}])
def test_a_column_that_plainly_names_people_is_the_group(name, cells, settings):
    settings = {key: name if key == "drop" else f"{name}={x}" for key, x in settings.items()}
    dataset = load(records(**{name: cells}), **settings)
    assert (dataset.person, dataset.possible_people) == (name, ())
    assert_units_are(dataset, WHO)
    assert f"{name} names {PEOPLE} people" in dataset.notices[-1]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("id", WHO),
        ("account_no", WHO * 7),
        ("household", WHO),
        ("HHID", WHO),
        ("code", WHO),
        ("study_code", WHO),
        ("client_id", WHO),
        ("doctor_email", ids("d{}@example.org")),
        ("x", ids("S{}")),
        ("x", ids("{:032x}")),
        ("x", WHO * 1009 + 4_000_000_000),
        ("subject", WHO % 9),
        ("patient_id", np.where(np.arange(len(WHO)) % 3, np.nan, WHO)),
    ],
)
def test_a_column_that_only_might_is_asked_about(name, cells):
    table = records(**{name: cells})
    dataset = load(table)
    assert (dataset.person, dataset.possible_people) == (None, (name,))
    assert f"--group {name} if so" in dataset.notices[-1]
    assert load(table, group=name).person == name
    assert (
        load(table, group=name).possible_people == load(table, group="none").possible_people == ()
    )


def test_an_unnamed_number_that_fixes_a_trait_is_asked_about():
    sex = np.random.default_rng(0).choice(["f", "m"], PEOPLE)[WHO]
    assert load(records(x=WHO, sex=sex)).possible_people == ("x",)
    assert load(records(lab_code=WHO, sex=sex)).possible_people == ("lab_code",)
    assert load(records(zipcode=WHO, sex=sex)).possible_people == ()
    assert load(records(x=WHO, sex=np.roll(sex, 1), older=WHO > 30)).possible_people == ()


def test_other_columns_name_nobody():
    rows = len(WHO)
    table = records(
        student=np.resize(["yes", "no"], rows),
        subject=np.resize(["math", "art", "music"], rows),
        passenger_count=WHO,
        months_as_customer=WHO,
        product_id=WHO,
        discharge_type_id=np.arange(rows) % 26,
        row_id=np.arange(rows),
    )
    dataset = load(table)
    assert (dataset.person, dataset.possible_people) == (None, ())
    assert list(dataset.table) == list(table)[:-1]
    assert dataset.table["discharge_type_id"].tolist() == [str(row % 26) for row in range(rows)]


def test_the_patient_is_the_person_and_not_the_doctor():
    others = {"doctor_id": WHO // 2, "author": ids("A{}")}
    assert load(records(**others, patient_id=np.roll(WHO, 1))).person == "patient_id"
    once = load(records(doctor_id=WHO, patient_id=np.arange(len(WHO))))
    assert (once.person, once.possible_people) == (None, ())


def test_other_identifiers_of_the_same_people_are_no_inputs():
    rng = np.random.default_rng(0)
    table = records(
        patient=WHO,
        insured=rng.integers(4 * 10**9, 5 * 10**9, PEOPLE)[WHO],
        address=ids("{} Elm Road"),
        height=rng.normal(170, 9, PEOPLE).round(2)[WHO],
        income=rng.integers(20_000, 90_000, PEOPLE)[WHO],
    )

    def withheld(**settings):
        study = Study(data=table, **settings)
        return with_implied(study, dataset_of(study)).drop

    assert withheld() == withheld(group="patient") == ("insured", "address")
    assert withheld(kinds="address=category") == ("insured",)


def test_nobody_is_grouped_who_should_not_be():
    table = oversampled(records(patient=WHO))
    for settings in ({"group": "none"}, {"read": "rules=earlier"}):
        dataset = load(table, **settings)
        assert (dataset.person, dataset.possible_people) == (None, ())
    assert "patient" not in load(table, group="none").table
    assert "patient" in load(table, read="rules=earlier").table
    adult = load("adult")
    assert (adult.person, adult.possible_people) == (None, ())


def test_an_attribute_that_names_people_is_no_secret():
    table = records()
    dataset = load((table[["a", "b"]], table["y"], {"patient": WHO, "sex": WHO % 2}))
    assert (dataset.person, dataset.implied["sensitive"]) == ("patient", ("sex",))


@pytest.mark.parametrize(
    "added",
    [
        {},
        {"row": np.arange(460)},
        {"n": np.random.default_rng(0).choice(10**5, 460, replace=False)},
        {"split": np.resize(["train", "train", "test"], 460)},
    ],
    ids=["nothing", "row numbers", "scattered numbers", "a split"],
)
def test_copies_of_a_row_are_one_person(added):
    table = oversampled(records())
    dataset = load(table.assign(**added))
    assert_units_are(dataset, table.index)
    assert dataset.possible_people == ()
    assert any("160 rows are copies" in notice for notice in dataset.notices)


def test_copies_of_images_and_of_texts_are_found():
    rows = oversampled(records()).index.to_numpy()
    images = np.random.default_rng(0).integers(256, size=(300, 8, 8), dtype=np.uint8)
    assert_units_are(load((images[rows], rows % 2)), rows)
    texts = pd.DataFrame({"note": [f"note {row}" for row in rows], "y": rows % 2})
    assert_units_are(load(texts, text="note"), rows)


def coarse_tables():
    rng = np.random.default_rng(0)
    levels = pd.DataFrame(rng.integers(5, size=(2000, 6)))
    kinds = rng.integers(30, size=2000)
    yield "a few levels", levels
    yield "one-hot", pd.get_dummies(levels.astype("category"), dtype=int)
    yield "restated", levels.join((levels * 2).add_suffix("b"))
    yield "correlated", pd.DataFrame(rng.random((2000, 20)) < rng.random((30, 20))[kinds])
    yield "one fine column", pd.DataFrame({"x": rng.normal(size=2000).round(2), "y": kinds % 2})
    yield "a label that follows", pd.DataFrame({"age": levels[0] * 30 + kinds, "y": levels[0] > 1})
    yield "zeros", records(2000).mul(kinds > 5, axis=0).assign(y=kinds % 2)
    yield "wide one-hot", pd.get_dummies(pd.DataFrame(rng.integers(20, size=(2000, 3)).astype(str)))
    answers = pd.DataFrame(rng.choice(4, (3000, 9), p=[0.5, 0.3, 0.15, 0.05]))
    yield "a total", answers.assign(total=answers.sum(axis=1), y=answers.sum(axis=1) > 9)
    yield "under 1%", pd.concat([records(2000), records(2000)[:15]])


@pytest.mark.parametrize(("name", "table"), list(coarse_tables()), ids=dict(coarse_tables()))
def test_rows_that_chance_makes_equal_are_no_copies(name, table):
    assert table.duplicated().sum() >= 15
    assert load(table).person is None


def test_oversampling_stands_out_among_rows_that_chance_makes_equal():
    adult = load("adult").table[:20_000].drop(columns="fnlwgt", errors="ignore")
    assert adult.duplicated().mean() > 0.05
    assert load(adult).person is None
    assert load(pd.concat([adult, *[adult[:100]] * 10])).person == "(copies)"
    assert load(pd.concat([adult, adult[:3000]])).person == "(copies)"
    assert load(adult.sample(frac=1, replace=True, random_state=0)).person == "(copies)"


@pytest.mark.parametrize("group", [None, "patient"])
def test_copies_under_different_ids_stay_together(group):
    table = records(patient=WHO)
    again = table[WHO < 10].assign(patient=lambda own: own["patient"] + PEOPLE)
    both = pd.concat([table, again])
    assert_units_are(load(both, group=group), both["patient"] % PEOPLE)


def test_people_who_are_alike_stay_apart():
    rng = np.random.default_rng(0)
    traits = pd.DataFrame(rng.integers(3, size=(200, 4))).assign(patient=range(200))
    table = traits.loc[traits.index.repeat(20)]
    assert_units_are(load(table), table["patient"])


def test_a_trace_finds_the_same_people_sites_and_rows_again(tmp_path):
    table = oversampled(records(1200, sex=np.resize(["f", "m"], 1200)))
    table["y"] = table["y"].where(table.index % 10 > 0)
    (folder := tmp_path / "sites").mkdir()
    for name, rows in {"north": table[:700], "south": table[700:]}.items():
        rows.assign(hospital=name).to_csv(folder / f"{name}.csv", index=False)
    quick = {"engine": "local", "defense": "none", "rounds": 12, "probes": 0, "clients": 2}
    stored = {"out": tmp_path / "out", "keep_trace": True}
    live = fedlpl.run(Study(data=folder, task="y", sensitive="sex", **quick, **stored))
    assert sorted(live.data.sites) == ["north", "south"]
    assert fedlpl.attack(tmp_path / "out").runs[0].leakage == live.runs[0].leakage


def test_show_names_the_people(fedlpl_command, tmp_path):
    records(patient=WHO, ward=WHO % 7).to_csv(tmp_path / "t.csv", index=False)
    assert "300 rows of 60 people" in fedlpl_command("data", "show", "t.csv").stdout
    shown = json.loads(fedlpl_command("data", "show", "t.csv", "--group", "ward", "--json").stdout)
    assert (shown["group"], shown["people"]) == ("ward", 7)
    assert [column["role"] for column in shown["columns"][-3:]] == ["kept", "dropped", "group"]
