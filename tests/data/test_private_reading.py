"""Without --examples, what is said of the user's files holds none of their values."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedlpl import InputError, Study
from fedlpl.data import catalog
from fedlpl.data.own_data import read_plain

ROWS = 60


def frame(**columns):
    cells = {name: np.resize(np.array(own, object), ROWS) for name, own in columns.items()}
    return pd.DataFrame({"x": np.linspace(0, 1, ROWS), **cells, "y": np.resize([0, 1], ROWS)})


def said(path, **settings):
    try:
        dataset = catalog.for_study(Study(data=path, task="y", **settings))
    except InputError as error:
        return str(error)
    text = repr((dataset.name, dataset.credit, dataset.readings, dataset.notices))
    assert str(path.parent) not in text
    return text


def assert_shown_only_on_request(path, value):
    assert value in said(path, examples=True)
    assert value not in said(path, examples=False)


@pytest.mark.parametrize(
    ("cells", "value"),
    [
        (["zorvan", "quilla"], "zorvan"),
        ([*range(58), 7319, 3], "7319"),
        (["2011-01-01", "1987-01-01"], "1987"),
        ([1, 2, "#DIV/0!"], "#DIV"),
        ([*range(59), 731_250_000], "731250000"),
        (["Zorvan", *["zorvan", "quilla"] * 20], "Zorvan"),
        ([*range(59), "zorvan"], "zorvan"),
        (["01/07/2020"], "01/07"),
    ],
    ids=["category", "extreme", "date", "missing", "outlier", "case", "stray", "doubt"],
)
def test_cells(tmp_path, cells, value):
    frame(v=cells).to_csv(tmp_path / "t.csv", index=False)
    assert_shown_only_on_request(tmp_path / "t.csv", value)


@pytest.mark.parametrize("other", [["z", "q"], ["brint", "vask"]], ids=["error", "notice"])
def test_sites(tmp_path, other):
    frame(v=["zorvan", "quilla"], w=1).to_csv(tmp_path / "a.csv", index=False)
    frame(v=other).to_csv(tmp_path / "b.csv", index=False)
    assert_shown_only_on_request(tmp_path, "zorvan")


@pytest.mark.parametrize("files", [[], ["zorvan.png"], ["a/zorvan.png", "b/zorvan.png"]])
def test_names_of_images(tmp_path, files):
    Image.new("L", (4, 4)).save(tmp_path / "fine.png")
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("damaged")
    (tmp_path / "t.csv").write_text("file,y\nfine.png,0\nzorvan.png,1\n")
    assert_shown_only_on_request(tmp_path, "zorvan")


def test_the_range_of_pixels(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(7320).reshape(-1, 2, 2), y=np.arange(1830) % 2)
    assert_shown_only_on_request(tmp_path / "a.npz", "0 to 8191")
    assert "7319" not in said(tmp_path / "a.npz")


def test_what_a_data_set_raises():
    items = [{"x": 1, "zorvan": 0}, *[{"x": 1}] * 4]
    assert "zorvan" in said(items, examples=True)
    assert "zorvan" not in said(items, examples=False)


def test_plain_reading():
    table = frame(v=[*range(59), "zorvan"])
    with pytest.raises(InputError, match=r"row 59: v has an odd cell.*fedlpl data show") as error:
        read_plain(table)
    assert "zorvan" not in str(error.value)
    with pytest.raises(InputError, match="v is 'zorvan'"):
        read_plain(table, examples=True)
