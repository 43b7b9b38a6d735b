"""A task keeps its classes, and values that differ stay different."""

import numpy as np
import pandas as pd
import pytest

from fedlpl import InputError, Study
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.reading import dataset_of

ROWS = 600
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 3)).round(3)
CLASSES = RNG.integers(30, size=ROWS)


def table(**columns):
    cells = {name: np.resize(own, ROWS) for name, own in columns.items()}
    return pd.DataFrame(X, columns=list("abc")).assign(**cells)


def load(data, **settings):
    return dataset_of(Study(data=data, **settings))


def labels(data, **settings):
    return prepare(Study(data=data, sensitive="none", defense="none", **settings)).data.labels


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("label", CLASSES),
        ("y", CLASSES + 1),
        ("Target", CLASSES.astype(float)),
        ("class", CLASSES * 7 + 100),
        ("species_id", CLASSES),
    ],
)
def test_whole_numbers_that_number_classes_stay_classes(name, cells):
    assert labels(table(**{name: cells}), task=name).codes.tolist() == CLASSES.tolist()


@pytest.mark.parametrize(
    ("name", "cells"),
    [("score", CLASSES), ("y", CLASSES * 7 + 100), ("y", RNG.geometric(0.3, ROWS) - 1)],
)
def test_what_may_be_an_amount_is_asked_about_and_each_remedy_works(name, cells):
    data, count = table(**{name: cells}), len(set(cells))
    asked = rf"{count} different whole.*--kinds {name}=category.*--objective regression.*--bins 2"
    with pytest.raises(InputError, match=asked):
        load(data, task=name)
    assert len(labels(data, task=name, kinds=f"{name}=category").classes) == count
    assert len(labels(data, task=name, bins=2).classes) == 2
    assert len(labels(data, task=name, read="rules=earlier").classes) == 2
    assert load(data, task=name, objective="regression").table[name].tolist() == cells.tolist()


def test_plain_amounts_and_rules_are_not_asked_about():
    data = table(age=CLASSES + 18, y=RNG.integers(10**6, size=ROWS), score=CLASSES)
    assert [len(labels(data, task=task).classes) for task in ("age", "y", "score>9")] == [2, 2, 2]


def test_declared_classes_are_amounts_only_if_the_study_says_so():
    data = table().assign(score=pd.Categorical(CLASSES))
    assert len(labels(data, task="score").classes) == 30
    assert labels(data, task="score", bins="score=9").classes == ("<=9", ">9")
    assert load(data, task="score", objective="regression").table["score"].sum() == CLASSES.sum()


def test_one_hot_labels_are_classes(tmp_path):
    one_hot = np.eye(30)[CLASSES]
    np.savez(tmp_path / "a.npz", features=X, labels=one_hot)
    clients = [(X[:200], one_hot[:200] > 0), (X[200:], one_hot[200:] > 0)]
    for data, task in [((X, one_hot), None), (clients, "label"), (tmp_path / "a.npz", "label")]:
        found = labels(data, task=task)
        assert (found.codes.tolist(), found.classes[29]) == (CLASSES.tolist(), "29")
    assert len(load((X, one_hot), objective="multilabel").implied["task"]) == 30
    assert load((X, X > 0)).implied["task"] == ("label_1", "label_2", "label_3")


@pytest.mark.parametrize(
    ("task", "kept"),
    [
        ("y", [0, 1, 3]),
        ("n", [0, 2, 3]),
        ("y,n", [0, 3]),
        ("n>1", [0, 2, 3]),
        ("y=no | n>1", [0, 1, 2, 3]),
    ],
)
def test_rows_with_no_label_are_left_out(task, kept):
    data = table(y=["yes", "no", None, "yes", None], n=[1, np.nan, 2, 2, np.nan])
    dataset = load(data, task=task)
    assert dataset.table["a"].tolist() == X[np.isin(np.arange(ROWS) % 5, kept), 0].tolist()
    assert f"{ROWS - len(dataset)} of 600 rows have no label" in dataset.notices[-1]
    assert len(load(data, task=task, read="rules=earlier")) == ROWS


def test_images_and_clients_lose_the_same_rows():
    images = np.arange(40, dtype=np.uint8).repeat(16).reshape(40, 4, 4)
    y = np.where(np.arange(40) % 4, np.arange(40) % 2, np.nan)
    dataset = load([(images[:20], y[:20]), (images[20:], y[20:])])
    assert dataset.images[:, 0, 0, 0].tolist() == [row for row in range(40) if row % 4]
    assert dataset.owners.value_counts().tolist() == [15, 15]


def test_built_in_rows_with_no_label_are_left_out():
    whole = load("adult").table["workclass"]
    assert len(load("adult", task="workclass")) == whole.count() < len(whole)


def test_a_blank_or_none_can_be_an_answer():
    assert len(labels(table(y=["x", None]), task="y").codes) == ROWS
    found = labels(table(y=["None", "apnea", "insomnia", "NA"]), task="y")
    assert (found.classes, len(found.codes)) == (("apnea", "insomnia", "None"), 450)
    assert labels(table(y=["None", "yes", "no"]), task="y").classes == ("no", "yes")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["AA"] * 598 + ["Aa", "aa"], ["AA", "Aa", "aa"]),
        (["AA"] * 400 + ["Aa"] * 150 + ["aa", "other"] * 2, ["AA", "Aa", "aa", "other"]),
        (["MW", "mW"] * 200 + ["kW"] * 199 + ["kw"], ["kW", "MW", "mW"]),
        (["yes", "no"] * 290 + ["YES"] * 20, ["no", "yes"]),
    ],
)
def test_case_is_kept_where_it_means_something(cells, values):
    data = table(v=cells)
    assert list(load(data).table["v"].cat.categories) == values
    merged = len({text.lower() for text in cells})
    for read in ("case=merge", "rules=earlier"):
        assert load(data, read=read).table["v"].nunique() == merged


@pytest.mark.parametrize(
    "codes",
    [
        [*map(str, range(100, 500)), "250.0", "250.00", "V45", "V58.1", "E849"],
        [f"{'EIJ'[n % 3]}{10 + n % 80}.{n // 80}" for n in range(400)],
    ],
)
def test_codes_of_diagnoses_are_categories(codes):
    data = table(diag=codes)
    assert load(data).table["diag"].tolist() == data["diag"].tolist()


def test_each_remedy_for_a_stray_word_works():
    data = table(income=["N", *map(str, range(7, 700, 7))])
    remedies = "--read missing=N, .* --kinds income=number, .* --kinds income=category"
    with pytest.raises(InputError, match=remedies):
        load(data, examples=True)
    for settings in ({"read": "missing=N"}, {"kinds": "income=number"}):
        assert load(data, **settings).table["income"].isna().sum() == 6
    assert load(data, kinds="income=category").table["income"][0] == "N"
