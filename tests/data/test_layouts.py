"""Layouts of text and JSON, and cells that hold lists, records or images."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from fedlpl import InputError, Study
from fedlpl.data import catalog
from fedlpl.data.readers.base import parse_options
from fedlpl.data.readers.formats import open_grid, tables_among
from fedlpl.preparation.reading import dataset_of

PIXELS = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)


@pytest.fixture
def grid(tmp_path):
    def read(content, *settings, wanted=()):
        path = tmp_path / "file"
        if isinstance(content, pa.Table):
            parquet.write_table(content, path, row_group_size=2)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        return open_grid(path, parse_options(settings), wanted)

    return read


def cells(grid):
    return {name: column.to_pylist() for name, column in grid.columns.items()}


@pytest.mark.parametrize("header", ["n|story|y", ""])
@pytest.mark.parametrize("end", ["", "|"])
def test_rows_with_a_cell_too_many_are_counted_or_skipped(grid, header, end):
    rows = [f"{n}|it{'|' if n % 40 == 9 else ' '}rained|{n % 2}" for n in range(200)]
    text = "".join(f"{line}{end}\n" for line in filter(None, [header, *rows]))
    line = 11 if header else 10
    with pytest.raises(InputError, match=rf"line {line}: 4 cells.*\(5 such rows.*ragged=skip"):
        grid(text)
    skipped = grid(text + "7|cut", "ragged=skip")
    _, stories, _ = cells(skipped).values()
    assert stories == ["it rained"] * 195
    assert f"6 rows with more or fewer than 3 cells, first at line {line}" in skipped.notices[-1]


def test_semicolons_that_end_lines_are_no_part_of_a_cell(grid):
    assert cells(grid("1,a,0.5;\n2,b,1.5;\n"))["column3"] == ["0.5", "1.5"]
    assert cells(grid("y,code\n" + "1,go();\n" * 9))["code"][0] == "go();"
    assert cells(grid("a,b,c\n" + "1,a,0.5;\n" * 9, "rules=earlier"))["c"][0] == "0.5;"


def test_a_separator_may_have_several_characters(grid):
    films = "1::Up, Up (1995)::War|Drama\n2::Down: II (1996)::Sport\n"
    assert cells(grid(films))["column2"] == ["Up, Up (1995)", "Down: II (1996)"]
    assert cells(grid("a|~|b\n1|~|x|y\n", "separator=|~|")) == {"a": ["1"], "b": ["x|y"]}
    assert cells(grid("1,fe80::1\n2,fe80::2\n"))["column2"] == ["fe80::1", "fe80::2"]


@pytest.mark.parametrize(
    "header", ["<DATE>,<OPEN>", "[id],[name]", "PAR1,PAR2", "ID3,ORC", "[1],[2]x", "{a},{b}"]
)
def test_a_header_is_not_taken_for_another_format(grid, header):
    assert list(grid(f"{header}\n1,2\n3,4\n").columns) == header.split(",")


def test_cells_of_json_do_not_make_the_file_json(grid):
    assert cells(grid('tags,y\n[],1\n{},2\n"{""a"": 1}",3\n'))["y"] == ["1", "2", "3"]


def test_one_line_of_json_lines_is_a_record_unless_it_is_a_list(tmp_path):
    for text in ('{"a": 1}', '[{"a": 1}]'):
        (tmp_path / "a.jsonl").write_text(text)
        assert cells(open_grid(tmp_path / "a.jsonl", parse_options([]))) == {"a": [1]}


def test_a_header_above_words_is_found_by_a_rule_or_a_slip(grid):
    for wanted in (["colour!=red"], ["color"], []):
        assert grid("colour,size\nred,S\nblue,L\n", wanted=wanted).has_header


def test_the_tables_of_a_folder_are_told_by_their_names():
    sites = ["processed.north.data", "processed.south.data"]
    assert tables_among([*sites, "heart.names", "Index", "costs.txt"]) == sites
    assert tables_among(["data-0.arrow", "state.json", "dataset_info.json"]) == ["data-0.arrow"]
    assert tables_among(["a.json", "notes.txt", "dataset_info.json"]) == ["a.json"]


def test_nested_records_become_columns(grid):
    records = [
        {"who": {"age": 30, "home": {"zip": "01234"}}, "v": [1, 2.5], "tags": ["a"], "n": 2**70},
        {"who": None, "v": None, "tags": ["a", "b"], "n": "half \ud83d"},
    ]
    assert cells(grid(records)) == {
        **{"who.age": [30, None], "who.home.zip": ["01234", None]},
        **{"v_1": [1, None], "v_2": [2.5, None], "tags": [["a"], ["a", "b"]]},
        "n": [str(2**70), "half ?"],
    }


def test_a_word_in_a_list_of_numbers_does_not_lose_the_others(grid):
    assert cells(grid([{"v": [1, "n/a"]}, {"v": [3, 4]}])) == {
        "v_1": ["1", "3"],
        "v_2": ["n/a", "4"],
    }


def test_lists_of_records_are_joined_if_alike_and_else_chosen(grid):
    splits = {"train": [{"a": 1}, {"a": 2}], "test": [{"a": 3}]}
    assert cells(grid(splits)) == {"a": [1, 2, 3], "split": ["train", "train", "test"]}
    mixed = {"images": [{"a": 1}], "licenses": [{"b": 2}]}
    with pytest.raises(InputError, match="--read sheet="):
        grid(mixed)
    assert cells(grid(mixed, "sheet=licenses")) == {"b": [2]}


def test_leaf_gives_each_rows_user(grid):
    users = {"f1": {"x": [[1, 2], [3, 4]], "y": [0, 61]}, "F1": {"x": [[5, 6]], "y": [7]}}
    found = grid({"users": list(users), "num_samples": [2, 1], "user_data": users})
    assert cells(found) == {
        **{"x_1": [1, 3, 5], "x_2": [2, 4, 6]},
        **{"y": [0, 61, 7], "user": ["f1", "f1", "F1"]},
    }
    assert (found.clients, found.declared["y"]) == ("user", "category")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": 1}\n\n{"a": 2}\n{"a": \n', "line 5: the JSON is broken"),
        ('{"a": 1}\n[2]\n', "line 2: it is no JSON object"),
        ([[1, 2], [3]], "row 2: 1 values, but the table has 2"),
        ([1, 2, 3], "row 1: it is no JSON object"),
        ({"name": "settings", "size": 3}, "holds no table"),
        ([], "no records"),
        ('// by hand\n[{"a": 1, "b": 2}]', "line 1: the JSON is broken"),
        ('```json\n[\n{"a": 1, "b": 2}]\n```', "line 1: the JSON is broken"),
        ("[" * 100_000, "no JSON table"),
        ({"user_data": {"u": {"x": [1, 2], "y": [1]}}}, "no JSON table"),
    ],
    ids=range(10),
)
def test_json_that_is_no_table_gets_its_cause(grid, content, words):
    with pytest.raises(InputError, match=words):
        grid(content)


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def hub_table(**columns):
    """Return a table as Hugging Face stores one, with a ClassLabel."""
    names = {"label": {"_type": "ClassLabel", "names": ["dog", "cat"]}}
    table = pa.table({**columns, "label": [1, 1, 1, 0, 0, -1]})
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": names}})})


def files(contents):
    return [{"bytes": each, "path": None} for each in contents]


def test_images_in_parquet_give_their_pixels_and_named_classes(tmp_path):
    parquet.write_table(hub_table(image=files(map(png, PIXELS))), tmp_path / "t")
    dataset = catalog.for_study(Study(data=tmp_path / "t"))
    np.testing.assert_array_equal(dataset.images, PIXELS.transpose(0, 3, 1, 2))
    assert dataset.table["label"].dropna().tolist() == ["cat", "cat", "cat", "dog", "dog"]


def test_other_files_in_cells_are_named(grid):
    sounds = hub_table(audio=files([b"RIFF\0\0\0\0WAVE"] * 6))
    with pytest.raises(InputError, match=r"each cell of audio is audio.*input=none"):
        grid(sounds)
    assert list(grid(sounds, "input=none").columns) == ["label"]
    two = hub_table(image=list(map(png, PIXELS)), mask=files(map(png, PIXELS // 2)))
    with pytest.raises(InputError, match="image, mask could each be"):
        grid(two)
    assert grid(two, "input=mask").pixels[0] == png(PIXELS[0] // 2)
    with pytest.raises(InputError, match="row 6: image is missing"):
        grid(hub_table(image=files([*map(png, PIXELS[:5]), None])))
    paths = hub_table(image=[{"bytes": None, "path": "a.png"}] * 6)
    assert cells(grid(paths))["image"][0] == "a.png"


def test_lists_of_numbers_are_columns_or_signals(grid):
    values = np.random.default_rng(0).normal(size=(6, 2, 3))
    assert cells(grid(hub_table(v=values[:, 0].tolist())))["v_3"] == values[:, 0, 2].tolist()
    for column in (values.tolist(), pa.FixedShapeTensorArray.from_numpy_ndarray(values)):
        np.testing.assert_array_equal(grid(hub_table(v=column)).pixels, values)
    signal = grid(hub_table(v=values[:, 0].tolist()), "input=v").pixels
    np.testing.assert_array_equal(signal, values[:, :1])


def test_stored_studies_keep_their_numbers_and_drop_their_lists(tmp_path):
    parquet.write_table(hub_table(v=[[1, 2]] * 6), tmp_path / "a.parquet")
    dataset = dataset_of(Study(data=tmp_path / "a.parquet", read="rules=earlier"))
    assert dataset.table.to_dict("list") == {"label": [1, 1, 1, 0, 0, -1]}
    assert dataset.was_dropped("v").kind == "not cells"


def test_stored_studies_keep_the_tables_that_they_found(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "a.csv").write_text("n,y\n1,a\n2,b\n")
    (folder / "b.jsonl").write_text('{"n": 3, "y": "a"}\n{"n": 4, "y": "b"}\n')
    for data in (folder, shutil.make_archive(tmp_path / "packed", "zip", folder)):
        assert dataset_of(Study(data=data, read="rules=earlier")).table["n"].tolist() == [1, 2]
    assert dataset_of(Study(data=folder)).table["n"].tolist() == [1, 2, 3, 4]
