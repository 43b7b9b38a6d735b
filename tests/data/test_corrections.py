"""What a guess would misread, and the settings that restore the reading of format 1."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import fedlpl
from fedlpl import InputError, Study
from fedlpl.data.people import units_of
from fedlpl.preparation.fingerprints import table_sha256
from fedlpl.preparation.migration import EARLIER_RULES, FORMAT_1_READING
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.reading import dataset_of

ROWS = 60
GIVEN = ["Anna", "Peter", "Maria", "James", "Sophie", "David", "Laura", "Pierre", "Julia", "Marco"]
TOWNS = ["Paris", "Austin", "Oslo", "Lima", "Cairo", "Sofia", "Quito", "Delhi", "Perth", "Riga"]


def load(data, **settings):
    return dataset_of(Study(data=data, examples=True, **settings))


def frame(**columns):
    repeated = {name: np.resize(cells, ROWS) for name, cells in columns.items()}
    return pd.DataFrame({**repeated, "y": np.resize(["no", "yes"], ROWS)})


@pytest.fixture
def text(tmp_path):
    def read(content, **settings):
        (tmp_path / "t.txt").write_text(content)
        return load(tmp_path / "t.txt", **settings)

    return read


def test_row_names_are_dropped_unless_asked_for(text):
    content = '"a" "b"\n"17" 1 x\n"3" 2 y\n"40" 3 x\n'
    assert text(content).table.to_dict("list") == {"a": [1, 2, 3], "b": ["x", "y", "x"]}
    assert text(content, kinds="column1=number").table["column1"].tolist() == [17, 3, 40]
    assert text("a,b\nr,1,2\ns,3,\na,b\nt,5,\n").table["a"].tolist() == [1, 3, 5]
    assert text("a,b,\nr,1,2,\ns,3,4,\n").table.to_dict("list") == {"a": [1, 3], "b": [2, 4]}


@pytest.mark.parametrize("separator", [" ", ",", "\t", "\xa0"])
def test_no_break_spaces_part_the_names_of_a_header(text, separator):
    rows = "".join(f"{n % 7} {'ab'[n % 2]} {n % 5}\n" for n in range(9)).replace(" ", separator)
    table = text(f"x\xa0g\xa0y\n{rows}", task="y").table
    assert table.iloc[1].to_dict() == {"x": 1, "g": "b", "y": 1}


def test_no_break_spaces_within_cells_part_nothing(text):
    rows = "".join(f"{n + 1}\xa0500 {'ab'[n % 2]}\n" for n in range(9))
    table = text(f"net\xa0pay y\n{rows}").table
    assert table.iloc[1].to_dict() == {"net pay": 2500, "y": "b"}


def test_commas_within_cells_do_not_hide_the_spaces_between_them(text):
    rows = "".join(f'"{n}" "Lyon, France" {n},5 x\n' for n in range(9))
    assert text(f'"a" "b" "c"\n{rows}').table.iloc[1].tolist() == ["Lyon, France", 1.5, "x"]
    padded = "Our own title\na , b\n" + "1 , x\n" * 20
    assert text(padded).table.iloc[0].tolist() == [1, "x"]


def test_other_long_rows_are_not_taken_for_named_ones(text):
    assert text("a,b\n1,2,\n3,4,\n").table["a"].tolist() == [1, 3]
    for content in ("a,b\n1,2,\n3,4,5,\n6,7,\n", "a,b\nr,1,2\nr,3,4\n"):
        with pytest.raises(InputError, match=r"3 cells, .* row-names=yes"):
            text(content)
    unnamed = "a,b,\nr,1,2\ns,3,4\n"
    assert list(text(unnamed).table) == ["a", "b", "column3"]
    assert "pass --read row-names=yes" in text(unnamed).notices[0]
    assert text(unnamed, read="row-names=yes").table["b"].tolist() == [2, 4]


def typed():
    return pd.DataFrame(
        {
            "code": pd.Categorical([30, 4, None, 30]),
            "pain": pd.Categorical(["None", "mild", "?", "mild"]),
            "flag": pd.array([True, None, False, True], "boolean"),
            "count": pd.array([1, None, 3, 4], "Int64"),
            "ratio": pd.array([1.234, None, np.inf, 0.5], "Float64"),
            "wait": pd.to_timedelta(["90min", None, "2D", "-1h"]).as_unit("s"),
            "month": pd.PeriodIndex(["2020-01", None, "2021-01", "2022-01"], freq="M"),
        }
    )


@pytest.mark.parametrize("stored", [False, True])
def test_a_declared_type_wins(tmp_path, stored):
    typed().to_parquet(tmp_path / "t.parquet")
    dataset = load(tmp_path / "t.parquet" if stored else typed())
    assert dataset.table.astype(object).fillna("").to_dict("list") == {
        "code": ["30", "4", "", "30"],
        "pain": ["None", "mild", "", "mild"],
        "flag": ["true", "", "false", "true"],
        "count": [1, "", 3, 4],
        "ratio": [1.234, "", "", 0.5],
        "wait": [1.5, "", 48, -1],
        "month": [2020, "", 2021, 2022],
    }
    assert load(typed(), kinds="code=number").table["code"].sum() == 64


def test_values_that_differ_in_case_are_named_or_kept_apart():
    data = frame(unit=["MW", *["mW"] * 6, *["kW"] * 3])
    merged, kept = load(data), load(data, read="case=keep")
    assert list(merged.table["unit"].cat.categories) == ["kW", "mW"]
    assert "in unit, MW/mW differ only in case" in merged.notices[0]
    assert kept.table["unit"].tolist() == data["unit"].tolist()


def test_ids_that_differ_in_case_are_different_people():
    data = frame(who=["aB3", "Ab3", "cd4"])
    dataset = load(data, group="who")
    assert len(set(units_of(dataset, None, []))) == 3
    assert "2 values differ only in case, and are kept apart" in dataset.notices[0]
    assert "b3" not in repr((dataset.readings, dataset.notices)).lower()
    assert load(data, group="who", read="case=merge").table["who"].nunique() == 2


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("firstName", ["Zorvan", "Quilla", "ZORVAN", "Brint"]),
        ("Patient's name", ["Zorvan Q", "Quilla B", "Brint Z"]),
        ("last", [f"zorvan{n}" for n in range(25)]),
        ("approved_by", [f"Zorvan Q{letter}" for letter in "abcdefghijklmnopqrstuvwxy"]),
        ("a", GIVEN),
        ("b", [f"Zorvan, {name}" for name in GIVEN]),
        ("c", ["Dr. Zorvan", "Mrs Quilla", "Mr. Brint"]),
        ("d", ["zorvan@example.org", "quilla@example.org"]),
        ("e", ["(202) 555-0143", "202-555-0178"]),
        ("f", ["+442079460018", "+442079460958"]),
        ("g", ["020 7946 0018", "01.99.00.12.34"]),
        ("Mobile no", [7700900123, 7700900456]),
    ],
)
def test_personal_data_is_dropped_and_never_shown(name, cells):
    data = frame(**{name: cells})
    assert list(load(data).table) == ["y"]
    for settings in ({}, {"task": name}, {"group": name}, {"read": "personal=keep"}):
        dataset = load(data, **settings)
        assert (name in dataset.table) == bool(settings)
        shown = repr((dataset.readings, dataset.notices)).lower()
        assert not any(str(cell).lower().lstrip("+")[:6] in shown for cell in cells)


def test_what_only_looks_personal_is_kept():
    data = frame(
        town=TOWNS,
        product_name=TOWNS,
        county=["Lee", "Henry", "Douglas", "Warren", "Scott", "Howard", "Wayne", "Marion", "Lake"],
        x=[f"{name} Street" for name in GIVEN],
        name=["red", "green", "blue"],
        telephone=["yes", "no"],
        mobile=[120, 3000],
        first=[1, 2, 3],
        customer=["New Account", "Old Account", "Lost Account"],
        change=["+1 234 567", "+20"],
        day=["01-02-2020", "13-02-2020"],
    )
    assert list(load(data).table) == list(data)


@pytest.mark.parametrize("huge", [1e9, -1e30])
def test_a_huge_cell_is_named_and_clipped(huge):
    data = frame(z=np.linspace(-1, 1, ROWS))
    data.loc[[7, 9], "z"] = huge
    dataset = load(data)
    assert dataset.table["z"].tolist() == data["z"].clip(-1, 1).tolist()
    assert "row 7: z is" in dataset.notices[0]
    assert "likewise row 9" in dataset.notices[0]
    assert load(data, task="z").table["z"][7] == huge


def test_heavy_tails_and_rare_amounts_are_left_alone():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.lognormal(0, 3, (400, 30))).assign(gain=[0] * 399 + [99_999])
    np.testing.assert_array_equal(load(data).table, data)


def test_a_table_with_a_huge_cell_trains():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=400), "z": rng.normal(size=400)})
    data = data.assign(y=data["x"] > 0, sex=rng.choice(["f", "m"], 400))
    settings = {"task": "y", "sensitive": "sex", "defense": "none", "engine": "local", "rounds": 30}
    # Among the attacker's rows it would only set the scale.
    data.loc[prepare(Study(data=data, **settings)).data.split.held_out[0], "z"] = 1e30
    kept = prepare(Study(data=data, read="outliers=keep", **settings))
    assert kept.data.dataset.table["z"].max() == 1e30
    assert kept.data.records.inputs.max() == 20  # the root of the number of rows
    assert "z is so far from all" in fedlpl.run(Study(data=data, **settings)).data.notices[0]


def write_corrected(folder):
    """Write files that each correction reads in a new way, and return their studies' settings."""
    rows = "".join(f"r{n} {n % 2} {n % 3}\n" for n in range(ROWS))
    (folder / "short.txt").write_text(f"{ROWS}\na b \n{rows}")
    typed().to_parquet(folder / "typed.parquet")
    mixed = frame(who=["aB", "Ab", "c"], first_name=GIVEN, z=[*range(ROWS - 1), 1e9])
    mixed.to_csv(folder / "mixed.csv", index=False)
    return [
        {"data": folder / "short.txt"},
        {"data": folder / "typed.parquet"},
        {"data": typed()},
        {"data": folder / "mixed.csv", "group": "who"},
    ]


def digest(**settings):
    return table_sha256(SimpleNamespace(dataset=load(**settings)))[:16]


def test_the_reading_of_format_1_gives_the_digests_of_its_release(tmp_path):
    released = ["991e4e16d09ea49f", "12f88b8d979776ed", "12f88b8d979776ed", "55bab8c912d7a7bc"]
    studies = write_corrected(tmp_path)
    assert [digest(**each, read=FORMAT_1_READING) for each in studies] == released
    assert not {digest(**each) for each in studies} & set(released)
    assert digest(**studies[3], read=(*FORMAT_1_READING, "case=merge")) == released[3]
    assert load("adult", read=(EARLIER_RULES, *FORMAT_1_READING)).name == "adult"
