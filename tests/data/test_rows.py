"""Splits, partitions, encoding and properties."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedlpl import InputError, Study
from fedlpl.data.encoding import OTHER, Encoding, encode_labels
from fedlpl.data.partition import parse_partition
from fedlpl.data.properties import parse_property
from fedlpl.data.split import deal, equal_sizes
from fedlpl.preparation.migration import old_encoding


def assign(adult, spec, clients):
    rows = np.arange(5000)
    labels = encode_labels([adult.table["income"]]).codes
    rng = np.random.default_rng(0)
    return parse_partition(Study(partition=spec), adult).assign(
        rows, labels, rows, clients, rng
    ), labels


@pytest.mark.parametrize("clients", [1, 3, 50, 5000])
@pytest.mark.parametrize("spec", ["iid", "dirichlet:0.01", "by:sex", "by:age", "by:occupation"])
def test_every_row_has_one_client_and_every_client_a_row(adult, spec, clients):
    parts, _ = assign(adult, spec, clients)
    assert len(parts) == clients
    assert min(map(len, parts)) >= 1
    assert sorted(np.concatenate(parts)) == list(range(5000))


def test_partitions_skew_what_they_say(adult):
    def label_spread(spec):
        parts, labels = assign(adult, spec, 10)
        return np.std([labels[part].mean() for part in parts])

    assert label_spread("iid") < 0.04 < 0.2 < label_spread("dirichlet:0.2")
    assert all(adult.table["sex"].iloc[p].nunique() == 1 for p in assign(adult, "by:sex", 10)[0])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=4, max_size=30), st.integers(1, 4))
def test_dealing_never_cuts_a_unit(sizes, parts):
    units = np.repeat(np.arange(len(sizes)), sizes)
    dealt = deal(units, equal_sizes(len(units), parts), np.random.default_rng(0))
    assert min(map(len, dealt)) >= 1
    assert sum(len(set(units[part])) for part in dealt) == len(sizes)


def test_scales_are_the_public_rows_and_categories_are_all_rows():
    table = pd.DataFrame({"n": [0.0, 2.0, 101.0, np.nan], "c": pd.Categorical(list("aabc"))})
    features = Encoding.fit(table, np.array([0, 1])).encode(table)
    assert features.tolist() == [[-1, 1, 0, 0], [1, 1, 0, 0], [2, 0, 1, 0], [0, 0, 0, 1]]
    as_stored = old_encoding(table, np.array([0, 1])).encode(table)
    assert as_stored.tolist() == [[-1, 1], [1, 1], [100, 0], [0, 0]]


def test_decoding_gives_back_adults_cells(adult):
    encoding = Encoding.fit(adult.table, np.arange(len(adult)))
    some = adult.table[::50].reset_index(drop=True)
    records = encoding.encode(some)
    for column in encoding.columns:
        cells = some[column.name].astype(object).fillna("(missing)")
        written = [cell if isinstance(cell, str) else str(int(cell)) for cell in cells]
        assert [column.text(record) for record in records] == written
    assert some["workclass"].isna().any()


def test_other_tables_are_encoded_by_value():
    table = pd.DataFrame({"c": pd.Categorical(["b", "a", None])})
    encoding = Encoding.fit(table, np.arange(3))
    other = pd.DataFrame({"c": ["b", "new", None]})
    assert encoding.encode(other).tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


def test_rare_categories_share_a_feature():
    table = pd.DataFrame({"c": pd.Categorical(["z"] * 5 + [f"c{i:03}" for i in range(150)])})
    encoding = Encoding.fit(table, np.arange(155))
    decoded = [encoding.columns[0].text(record) for record in encoding.encode(table)]
    assert (encoding.width, decoded[0], decoded.count(OTHER)) == (100, "z", 52)


def test_numeric_and_joint_labels():
    number, kind = pd.Series([1.0, 2, 3, 4], name="n"), pd.Series(list("abab"), dtype="category")
    assert encode_labels([number]).classes == ("1", "2", "3", "4")
    assert encode_labels([pd.Series(range(20))]).classes == ("<=9.5", ">9.5")
    assert encode_labels([number, kind]).codes.tolist() == [0, 1, 2, 3]
    with pytest.raises(InputError, match="only one value"):
        encode_labels([kind[kind == "a"]])


@pytest.mark.parametrize(
    ("spec", "rule", "holders"),
    [
        ("sex", "sex=Female", 16_192),
        ("race", "race!=White", 48_842 - 41_762),
        ("income", "income=>50K", 11_687),
        ("race == Black/Other", "race=Black/Other", 4_685 + 406),
        ("workclass!=Private", "workclass!=Private", 48_842 - 33_906 - 2_799),
    ],
)
def test_properties_match_adults_published_counts(adult, spec, rule, holders):
    found = parse_property(spec, adult)
    assert (found.rule, found.holds.sum()) == (rule, holders)
    assert np.array_equal(parse_property(rule, adult).holds, found.holds)


def test_numeric_properties(adult):
    assert parse_property("age", adult).rule == "age>37"
    assert np.array_equal(parse_property("age>=45", adult).holds, adult.table["age"] >= 45)


@pytest.mark.parametrize(
    ("spec", "words"),
    [("age>old", "holds numbers"), ("sex>1", "holds categories"), ("sex=female", "'Female'")],
)
def test_bad_properties(adult, spec, words):
    with pytest.raises(InputError, match=words):
        parse_property(spec, adult)
