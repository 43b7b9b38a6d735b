"""Arrays with labels in NumPy archives, IDX files and CIFAR's batches."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedlpl import InputError, Study
from fedlpl.data import catalog
from fedlpl.data.readers.base import parse_options
from fedlpl.data.readers.formats import open_grid

COLOR = np.random.default_rng(0).integers(256, size=(30, 5, 6, 3), dtype=np.uint8)
GRAY = COLOR[..., 0]
LABELS = np.arange(30) % 15


def load(path, **settings):
    return catalog.for_study(Study(data=path, **settings))


@pytest.fixture
def npz(tmp_path):
    def read(arrays, **settings):
        np.savez_compressed(tmp_path / "a.npz", **arrays)
        return load(tmp_path / "a.npz", **settings)

    return read


def write_idx(path, array, code=8):
    raw = bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)
    return path


@pytest.mark.parametrize(
    "images",
    [
        COLOR,
        COLOR.transpose(0, 3, 1, 2),
        np.asfortranarray(COLOR),
        COLOR.astype(np.float32) / 255,
        COLOR.astype(">i4"),
        COLOR / 127.5 - 1,
        COLOR.astype(np.uint16) * 257,
        np.concatenate([COLOR, np.full((30, 5, 6, 1), 255, np.uint8)], axis=3),
    ],
    ids=range(8),
)
def test_every_layout_and_scale_gives_the_same_pixels(npz, images):
    dataset = npz({"images": images, "labels": LABELS[:, None]})
    np.testing.assert_array_equal(dataset.images, COLOR.transpose(0, 3, 1, 2))
    assert dataset.table["label"].tolist() == [str(label) for label in LABELS]


@pytest.mark.parametrize(("unit", "stray"), [(1, 1e5), (1 / 255, 3), (257, -9e4)])
def test_a_stray_pixel_changes_no_other_image(npz, unit, stray):
    images = COLOR * float(unit)
    images[0, 0, 0, 0] = stray
    dataset = npz({"images": images, "labels": LABELS}, read="arrays=images")
    np.testing.assert_array_equal(dataset.images[1:], COLOR.transpose(0, 3, 1, 2)[1:])
    assert dataset.images[0, 0, 0, 0] == (255 if stray > 0 else 0)
    assert "in 1 image, pixels beyond" in dataset.notices[0]


def test_splits_are_joined_and_other_arrays_become_columns(npz):
    whole = {"x": GRAY, "y": LABELS, "age": LABELS + 0.5, "sex": np.resize([b"f", b"m"], 30)}
    arrays = {f"{name}_test": each[20:] for name, each in whole.items()}
    arrays |= {f"{name}_train": each[:20] for name, each in whole.items()}
    dataset = npz({**arrays, "classes": list("abc")})
    np.testing.assert_array_equal(dataset.images[:, 0], GRAY)
    assert dataset.table.iloc[21].to_dict() == {"y": "6", "age": 6.5, "sex": "m", "split": "test"}
    assert dataset.notices[0].endswith("left out: classes (3 long)")


def test_an_archive_without_images_is_a_table(npz):
    dataset = npz({"X": [[0.5, 2], [1.5, 3]], "y": [0, 1]})
    assert dataset.table.to_dict("list") == {"X_1": [0.5, 1.5], "X_2": [2, 3], "y": [0, 1]}


def test_arrays_are_resized_as_files_are(npz, tmp_path):
    for row, one in enumerate(COLOR):
        (folder := tmp_path / "tree" / "ab"[row // 15]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(one).save(folder / f"{row:02}.png")
    for size in ("8", "1x5x6"):
        found = npz({"x": COLOR, "y": LABELS}, image_size=size).images
        np.testing.assert_array_equal(found, load(tmp_path / "tree", image_size=size).images)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(npz, tmp_path):
    objects = np.array([Touches(tmp_path / "unpickled")] * 30)
    assert "left out: notes" in npz({"x": GRAY, "y": LABELS, "notes": objects}).notices[0]
    with pytest.raises(InputError, match="never unpickled"):
        npz({"x": objects})
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": GRAY}, "holds no labels"),
        ({"x": GRAY, "y": LABELS[1:]}, "holds no labels.*left out: y"),
        ({"x": GRAY, "masks": GRAY, "y": LABELS}, "x, masks could each be"),
        ({"x": GRAY * np.nan, "y": LABELS}, "NaN"),
        (
            {"x_train": GRAY, "x_test": COLOR, "y_train": LABELS, "y_test": LABELS},
            "differ in shape",
        ),
    ],
)
def test_bad_archives_get_their_cause(npz, arrays, words):
    with pytest.raises(InputError, match=words):
        npz(arrays)


def test_idx_images_find_their_labels(tmp_path):
    images = write_idx(tmp_path / "train-images-idx3-ubyte.gz", GRAY)
    with pytest.raises(InputError, match=r"train-labels-idx1-ubyte, or pass --read labels="):
        load(images)
    write_idx(tmp_path / "other", LABELS.astype(">i4"), code=12)
    named = load(images, read="labels=other")
    labels = write_idx(tmp_path / "train-labels-idx1-ubyte", LABELS.astype(np.uint8))
    for dataset in (named, load(images), load(tmp_path)):
        np.testing.assert_array_equal(dataset.images[:, 0], GRAY)
        assert dataset.table["label"].astype(int).tolist() == LABELS.tolist()
    with pytest.raises(InputError, match="pass the images' file"):
        load(labels)
    write_idx(tmp_path / "t10k-images-idx3-ubyte", GRAY[:4])
    write_idx(tmp_path / "t10k-labels-idx1-ubyte.gz", LABELS[:4].astype(np.uint8))
    np.testing.assert_array_equal(load(tmp_path).images[:, 0], [*GRAY[:4], *GRAY])
    write_idx(labels, LABELS[:9].astype(np.uint8))
    with pytest.raises(InputError, match=r"30 images, but .* 9 labels"):
        load(images)


def test_unnamed_labels_and_a_row_of_them_are_classes(tmp_path):
    images, labels = np.zeros((40, 8, 8), np.uint8), np.arange(40) % 20
    for given in (labels, labels[None]):
        np.savez(tmp_path / "a.npz", images, given)
        table = catalog.for_study(Study(data=tmp_path / "a.npz")).table
        assert table["arr_1"].cat.codes.tolist() == labels.tolist()
    np.savez(tmp_path / "a.npz", images=images, labels=labels[1:])
    with pytest.raises(InputError, match=r"each of the 40 images.*labels \(39 long\)"):
        catalog.for_study(Study(data=tmp_path / "a.npz"))


@pytest.mark.parametrize("names", [["label"], ["coarse_label", "label"]])
def test_cifar_batches_give_their_images(tmp_path, names):
    images = np.random.default_rng(0).integers(256, size=(30, 3, 32, 32), dtype=np.uint8)
    labels = np.column_stack([LABELS % 10, LABELS * 7][: len(names)]).astype(np.uint8)
    records = np.hstack([labels, images.reshape(30, -1)])
    (tmp_path / "data_batch_1.bin").write_bytes(records[:20].tobytes())
    (tmp_path / "test_batch.bin.gz").write_bytes(gzip.compress(records[20:].tobytes()))
    (tmp_path / "batches.meta.txt").write_text("airplane\nautomobile\n")
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.images, images)
    np.testing.assert_array_equal(dataset.table[names].astype(int), labels)
    (tmp_path / "data_batch_1.bin").write_bytes(records.tobytes()[:-1])
    with pytest.raises(InputError, match="in no format that is read"):
        load(tmp_path)


def grid_of(tmp_path, *read, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return open_grid(tmp_path / "a.npz", parse_options(read))


@pytest.mark.parametrize("shape", [(4, 256), (5, 5, 5), (2, 3, 4, 5)])
def test_an_array_of_any_rank_is_left_as_it_is(tmp_path, shape):
    values = np.random.default_rng(0).normal(size=(30, *shape)).astype("f4")
    np.testing.assert_array_equal(grid_of(tmp_path, x=values, y=LABELS).pixels, values, strict=True)


def test_the_input_can_be_named(tmp_path):
    grid = grid_of(tmp_path, "input=masks", x=COLOR, masks=GRAY, y=LABELS)
    np.testing.assert_array_equal(grid.pixels, GRAY)
    assert grid.notices[0].endswith("left out: x")
    assert grid_of(tmp_path, "input=none", x=COLOR, y=LABELS).pixels is None
    beats = np.ones((30, 5001))
    with pytest.raises(InputError, match="--read input=x"):
        grid_of(tmp_path, x=beats, y=LABELS)
    assert grid_of(tmp_path, "input=x", x=beats, y=LABELS).pixels.shape == (30, 1, 5001)
    with pytest.raises(InputError, match="no array 'y'"):
        grid_of(tmp_path, "input=y", x=COLOR, y=LABELS)


def test_a_tables_labels_keep_their_classes_as_numbers_or_one_hot(npz):
    for labels in (LABELS, np.eye(15)[LABELS]):
        table = npz({"x": GRAY[:, 0], "labels": labels}, task="label").table
        assert table["label"].cat.codes.tolist() == LABELS.tolist()
