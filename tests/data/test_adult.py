import pandas as pd
import pytest

from fedlpl.data import adult, catalog
from fedlpl.errors import InputError

SAMPLE = "\n".join(adult.packaged("adult.data").decode().splitlines()[:30]) + "\n"
HEADER = (
    "Age,workclass,fnlwgt,education,education_num,marital.status,occupation,relationship,race,"
    "sex,capital gain,capital-loss,hours-per-week,native-country,class\n"
)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "adult").mkdir(exist_ok=True)
        for name in adult.FILES:
            (tmp_path / "adult" / name).write_bytes(text.encode(encoding))
        return catalog.load("adult", tmp_path)

    return load


def test_packaged_copy_has_the_published_counts(tmp_path):
    dataset = catalog.load("adult", tmp_path)
    assert dataset.table["income"].value_counts().to_dict() == {"<=50K": 37_155, ">50K": 11_687}
    missing = dataset.table.isna().sum()
    assert missing[missing > 0].to_dict() == {
        "workclass": 2799,
        "occupation": 2809,
        "native-country": 857,
    }
    assert list(dataset.table.iloc[0, :3]) == [39, "State-gov", 77_516]
    assert dataset.notices == ()


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE.replace(", ", ";").replace("\n", ";;\r\n"),
        SAMPLE.replace(", ", "\t"),
        "\ufeff|1x3 Cross validator\n" + SAMPLE.replace("K\n", "K.\n"),
        "Census\n\n" + HEADER + SAMPLE,
        SAMPLE.replace("77516", '"77,516"').replace("Private", '"Private"'),
        SAMPLE.replace("Male", "MALE ", 1).replace("?", "NA"),
    ],
    ids=["semicolons", "tabs", "test-style", "header", "quotes", "case"],
)
def test_other_ways_of_saving_give_the_same_table(load, text):
    pd.testing.assert_frame_equal(load(text).table, load(SAMPLE).table)


def test_a_shortened_copy_gets_a_notice(load):
    assert "hold 60 rows; UCI's hold 48,842" in load(SAMPLE, "utf-16").notices[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAMPLE[:-20], "line 30: 14 fields, not 15"),
        (SAMPLE[:-3], "line 30: income is '<=5'"),
        (SAMPLE.replace("83311", "inf"), "line 2: fnlwgt is 'inf'"),
        (SAMPLE.replace("Bachelors", "Bachelors\0", 1), "line 1: education is"),
        (HEADER.replace("race,sex", "sex,race") + SAMPLE, "line 1: age is 'Age'"),
        ("", "holds no record"),
    ],
    ids=["short-row", "cut-label", "infinity", "nul", "other-order", "empty"],
)
def test_a_bad_file_is_explained(load, text, message):
    with pytest.raises(InputError, match=f"adult.data.*{message}"):
        load(text)


def test_half_a_copy_is_not_completed_from_the_package(load, tmp_path):
    load(SAMPLE)
    (tmp_path / "adult" / "adult.test").unlink()
    with pytest.raises(InputError, match=r"adult\.test is missing"):
        catalog.load("adult", tmp_path)
