"""A file for each site, and a folder for each class of images."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedlpl import InputError, Study
from fedlpl.data import catalog
from fedlpl.preparation.prepare import prepare


@pytest.fixture
def load(tmp_path):
    def read(files, **settings):
        for shade, (name, text) in enumerate(files.items()):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                Image.new("L", (4, 4), shade).save(tmp_path / name)
            else:
                (tmp_path / name).write_text(text)
        return catalog.for_study(Study(data=tmp_path, examples=True, **settings))

    return read


@pytest.mark.parametrize("seed", range(3))
def test_sites_give_the_table_of_one_clean_file(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=240).round(2),
            "kind": rng.choice(["a", "b", None], 240),
            "y": rng.integers(2, size=240),
            "site": np.repeat(["1", "NA", "St. Mary"], 80),
        }
    )
    first, second, third = (part.drop(columns="site") for _, part in table.groupby("site"))
    first.to_csv(tmp_path / "1.csv.gz", index=False)
    second[rng.permutation(second.columns)].to_parquet(tmp_path / "NA.parquet")
    third = third[["y", "x", "kind"]].rename(columns=str.upper)
    third.to_csv(tmp_path / "St. Mary.csv", index=False, sep=";", decimal=",")
    (tmp_path / "README.txt").write_text("Three sites.")
    settings = {"task": "y", "sensitive": "none", "defense": "none", "clients": 3}
    joined = prepare(Study(data=tmp_path, partition="by:site", **settings))
    clean = catalog.for_study(Study(data=table, read="not-missing=na")).table
    pd.testing.assert_frame_equal(joined.data.dataset.table, clean, check_exact=True)
    assert [table["site"][rows].nunique() for rows in joined.data.partitions] == [1, 1, 1]


def test_each_site_keeps_its_own_way_of_writing_numbers_and_dates(load):
    table = load(
        {
            "berlin.csv": "x;on;site\n1.234;01/07/2020;p\n0,5;31/12/2020;p\n",
            "boston.csv": "x,on,site\n1.234,01/07/2020,p\n0.5,12/31/2020,p\n",
        }
    ).table
    assert table["x"].tolist() == [1234, 0.5, 1.234, 0.5]
    assert table["on"].tolist() == pytest.approx([2020.5, 2021, 2020.02, 2021], abs=0.005)
    assert table["file"].tolist() == ["berlin", "berlin", "boston", "boston"]


def test_sites_that_differ_are_named(load):
    dataset = load({"a.csv": "x,y,z\n1,2,3\n", "b.csv": "y,x,\n5,4,\n"})
    np.testing.assert_array_equal(dataset.table[["x", "y", "z"]], [[1, 2, 3], [4, 5, np.nan]])
    assert "b.csv lacks z" in dataset.notices[0]
    stray = "x,y,z\n" + "".join(f"{n * 7},1,1\n" for n in range(20)) + "refused,1,1\n"
    with pytest.raises(InputError, match=r"b\.csv, line 22: x is 'refused'"):
        load({"b.csv": stray}, task="y")
    with pytest.raises(InputError, match=r"a\.csv lacks p, q, r, which other files"):
        load({"c.csv": "p,q,r\n1,2,3\n"})


def test_a_folder_for_each_class(load):
    files = dict.fromkeys(["cat/1.png", "dog/1.png", "none/a/1.png", "cover.png", ".git/x.png"])
    dataset = load({**files, "LICENSE.txt": "Free to use.", "classes.json": '{"cat": 0}'})
    assert dataset.images[:, 0, 0, 0].tolist() == [0, 1, 2]
    assert dataset.table["label"].tolist() == ["cat", "dog", "none"]
    assert dataset.table["subfolder"].isna().tolist() == [True, True, False]
    assert "1 images are in no class's folder" in dataset.notices[0]


def test_a_folder_of_other_files_is_refused_by_what_they_are(load):
    with pytest.raises(InputError, match=r"holds 2 \.wav files"):
        load(dict.fromkeys(["yes/1.wav", "no/1.wav"], "RIFF\0\0\0\0WAVEfmt "))


def test_classes_below_splits_and_a_wrapping_folder(load):
    names = ["pets/test/7/a.png", "pets/train/07/a.png", "pets/train/7/a.png", "pets/val/a.png"]
    dataset = load(dict.fromkeys(names))
    assert dataset.table.to_numpy().tolist() == [["test", "7"], ["train", "07"], ["train", "7"]]


@pytest.mark.parametrize("names", [[], ["a.png"], ["only/a.png", "only/b.png"]])
def test_a_folder_without_labels_is_refused(load, names):
    with pytest.raises(InputError, match="no table, and no folder of images for each class"):
        load(dict.fromkeys(names))
