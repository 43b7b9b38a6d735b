"""Every row here is synthetic: drawn at random from the extract's columns and codes."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedlpl.data import catalog, texas
from fedlpl.errors import InputError

CODES = {
    "DISCHARGE": ["2012Q4", "2013Q1"],
    "TYPE_OF_ADMISSION": ["1", "9", "INVALID"],
    "PAT_STATE": ["TX", "ZZ", "INVALID"],
    "PAT_STATUS": ["1", "20", "63"],
    "SEX_CODE": ["F", "M", "U"],
    "RACE": ["1", "4", "INVALID"],
    "ETHNICITY": ["1", "2", "INVALID"],
    "ADMIT_WEEKDAY": ["1", "7"],
    "PAT_AGE": ["00", "01", "10", "26"],
    "RISK_MORTALITY": ["0", "4"],
    "ILLNESS_SEVERITY": ["1", "3"],
}
SCHEMA = Path(os.environ.get("FEDLPL_DATA_DIR", "unset")) / "texas" / "schema.json"


def synthetic(rows=40, codes=CODES):
    rng = np.random.default_rng(0)
    columns = {name: rng.choice(values, rows) for name, values in codes.items()}
    columns |= {name: (rng.lognormal(7, 2, rows) - 500).round(2) for name in texas.NUMERIC}
    return pd.DataFrame(columns)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "texas").mkdir(exist_ok=True)
        (tmp_path / "texas" / "texas.csv").write_bytes(text.encode(encoding))
        return catalog.load("texas", tmp_path)

    return load


def csv(table, **options):
    return table.to_csv(index=False, **options)


def assert_same(table, written):
    assert tuple(table.columns) == tuple(written.columns)
    for name in CODES:
        assert list(table[name].cat.categories) == sorted(set(written[name]) - {"INVALID"})
        assert list(table[name].astype(object).fillna("INVALID")) == list(written[name])
    for name in texas.NUMERIC:
        assert np.array_equal(table[name], written[name].astype(np.float32))


def test_rows_come_back_in_39_bytes_each(load, monkeypatch):
    monkeypatch.setattr(texas, "_CHUNK_ROWS", 500)
    written = synthetic(1234)
    written.loc[1200, "PAT_STATE"] = "AR"  # first seen in a late chunk
    dataset = load(csv(written))
    assert_same(dataset.table, written)
    assert sum(column.array.nbytes for _, column in dataset.table.items()) < 40 * len(written)
    assert (dataset.task, dataset.model) == ("RISK_MORTALITY", "tabnet")
    assert dataset.sensitive == ("SEX_CODE", "RACE", "ETHNICITY", "PAT_AGE")


@pytest.mark.skipif(not SCHEMA.is_file(), reason="FEDLPL_DATA_DIR has no texas/schema.json")
def test_every_code_of_the_published_schema_is_read(load):
    columns = json.loads(SCHEMA.read_text())["columns"]
    assert tuple(column["name"] for column in columns) == texas.COLUMNS
    written = synthetic(600, {each["name"]: each["i2s"] for each in columns if "i2s" in each})
    assert_same(load(csv(written)).table, written)


@pytest.mark.parametrize(
    "save",
    [
        lambda table: csv(table.astype({"PAT_AGE": int})),
        lambda table: csv(table.astype({"PAT_AGE": float, "PAT_STATUS": float})),
        lambda table: csv(table.assign(PAT_STATUS=table["PAT_STATUS"].str.zfill(2))),
        lambda table: csv(table, sep=";", decimal=","),
        lambda table: csv(table, sep="\t", lineterminator="\t\r\n"),
        lambda table: csv(table, float_format="${:,.2f}".format),
        lambda table: csv(table[table.columns[::-1]]).lower(),
        lambda table: csv(table).replace("INVALID", ""),
        lambda table: csv(table, sep="\t").replace("INVALID", "`"),
        lambda table: "\ufeffDischarges\n\n" + csv(table) + ",,,\n",
        lambda table: table.to_csv(),
    ],
)
def test_other_ways_of_saving_give_the_same_table(load, save):
    assert_same(load(save(synthetic())).table, synthetic())


@pytest.mark.parametrize("mark", ["INVALID", "`"])
def test_invalid_is_missing_among_numbers_too(load, mark):
    written = synthetic(3).assign(LENGTH_OF_STAY=["2", mark, "9999"])
    stays = load(csv(written), "utf-16").table["LENGTH_OF_STAY"]
    assert np.array_equal(stays, [2, np.nan, 9999], equal_nan=True)


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("PAT_AGE", "45", "not an age band"),
        ("SEX_CODE", "1", "not F, M or U"),
        ("TOTAL_CHARGES", "inf", "no number"),
        ("TOTAL_CHARGES", "1e60", "too large"),
        ("TOTAL_CHARGES", "1,234", "decimals or thousands"),
        ("TOTAL_CHARGES", "1.234", "decimals or thousands"),
    ],
)
def test_a_bad_cell_is_named(load, column, value, reason):
    written = synthetic(700).astype(str)
    written.loc[600, column] = value
    with pytest.raises(InputError, match=f"line 602: {column} is '{value}', .*{reason}"):
        load(csv(written))


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda table: csv(table)[:-30], r"line 41: 1\d fields, not 18"),
        (lambda table: csv(table).rstrip() + ",7", "line 41: 19 fields"),
        (lambda table: csv(table.drop(columns="RACE")), "the header lacks RACE"),
        (lambda table: csv(table.assign(race="1")), "RACE is there twice"),
        (lambda table: csv(table, header=False), "no header"),
        (lambda table: csv(table[:0]), "no rows"),
        (lambda table: "", "no header"),
    ],
)
def test_a_bad_file_is_explained(load, save, message):
    with pytest.raises(InputError, match=message):
        load(save(synthetic()))


def test_a_missing_file_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match=r"State Health Services.*texas\.csv") as caught:
        catalog.load("texas", tmp_path)
    assert str(tmp_path / "texas") in str(caught.value)
