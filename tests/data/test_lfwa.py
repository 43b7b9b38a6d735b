"""The faces here are flat colors, and the names are made up."""

import os
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from fedlpl.data import catalog, lfwa
from fedlpl.data.lfwa import read_attributes
from fedlpl.errors import InputError

IMAGES = ["Ann_Aa/Ann_Aa_0001.jpg", "Ann_Aa/Ann_Aa_0002.jpg", "Bo_Bb/Bo_Bb_0001.jpg"]
COLORS = [(200, 40, 40), (40, 200, 40), (40, 40, 200)]
# Square, so that only the values show whether a reader transposes it.
LABELS = np.array([[1, 1, 0], [0, 1, 0], [0, 1, 1]])
ATTRIBUTES = ["Smiling", "Pale Skin", "5 o' Clock Shadow"]
EXPECTED = {
    "Smiling": ["yes", "no", "no"],
    "Pale_Skin": ["yes", "yes", "yes"],
    "5_o_Clock_Shadow": ["no", "no", "yes"],
    "identity": ["Ann_Aa", "Ann_Aa", "Bo_Bb"],
}
REAL = Path(os.environ.get("FEDLPL_DATA_DIR", "unset")) / "lfw"
needs_real_data = pytest.mark.skipif(
    not all((REAL / name).is_file() for name in lfwa.FILES[:2]),
    reason="FEDLPL_DATA_DIR names no folder with LFWA+",
)


def draw(path, color, size=250):
    """`color` inside the crop, and gray a little outside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (size, size), (128, 128, 128))
    image.paste(color, (72, 64, 176, 200))
    image.save(path, quality=95, subsampling=0)


def write_mat_5(path, images=IMAGES, attributes=ATTRIBUTES, labels=LABELS):
    names = np.array([image.replace("/", "\\") for image in images], dtype=object)
    savemat(path, {"name": names, "AttrName": np.array(attributes, dtype=object), "label": labels})


def write_mat_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["label"] = LABELS.T.astype(float)
        names = [image.replace("/", "\\") for image in IMAGES]
        for variable, texts in {"name": names, "AttrName": ATTRIBUTES}.items():
            cells = file.create_dataset(variable, (len(texts), 1), dtype=h5py.ref_dtype)
            for row, text in enumerate(texts):
                codes = np.array([[ord(char)] for char in text], dtype=np.uint16)
                cells[row, 0] = file.create_dataset(f"#refs#/{variable}{row}", data=codes).ref


def write_text(path, change=str, encoding="utf-8"):
    lines = [
        "# Scores, made up",
        "\t".join(["#", "person", "imagenum", *ATTRIBUTES]),
        "Bo Bb\t1\t-0.5\t2.25\t1e-3",
        "Ann Aa\t1\t0.5\t0.75\t-1.5",
        "Ann Aa\t2\t0\t1.5\t-0.25",
    ]
    path.write_bytes(change("\n".join(lines) + "\n").encode(encoding))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FEDLPL_DATA_DIR", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data" / "lfw"
    for name, color in zip(IMAGES, COLORS, strict=True):
        draw(folder / "lfw-deepfunneled" / name, color)
    write_mat_5(folder / "lfw_att_40.mat")
    return folder


def load(folder):
    return catalog.load("lfwa", folder.parent)


def test_only_version_7_3_needs_h5py_and_the_message_says_what_to_install(folder, monkeypatch):
    write_mat_73(folder / "lfw_att_73.mat")
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert len(read_attributes([folder / "lfw_att_40.mat"])) == len(IMAGES)
    with pytest.raises(InputError, match=r"version 7\.3.*pip install 'fedlpl\[hdf5\]'"):
        load(folder)


def colors(dataset):
    return dataset.images.mean(axis=(2, 3))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("lfw_att_40.mat", write_mat_5),
        ("lfw_att_73.mat", write_mat_73),
        ("lfw_attributes.txt", write_text),
        ("lfw_attributes.txt", lambda path: write_text(path, encoding="utf-16")),
        ("lfw_attributes.txt", lambda path: write_text(path, lambda t: t.replace("#\t", ""))),
        ("lfw_attributes.txt", lambda path: write_text(path, lambda t: t.replace("\n", "\t\r\n"))),
        (
            "lfw_attributes.txt",
            lambda path: write_text(path, lambda t: t.replace("\t", ";").replace(".", ",")),
        ),
    ],
)
def test_any_one_attribute_file_gives_the_same_data(folder, name, write):
    (folder / "lfw_att_40.mat").unlink()
    write(folder / name)
    dataset = load(folder)
    assert dataset.table.to_dict("list") == EXPECTED
    assert list(dataset.table["Pale_Skin"].cat.categories) == ["no", "yes"]
    assert (dataset.images.shape, dataset.images.dtype) == ((3, 3, 62, 47), np.uint8)
    assert np.abs(dataset.images - np.array(COLORS)[..., None, None]).max() <= 3
    assert (dataset.task, dataset.sensitive) == ("Smiling", ("Pale_Skin",))
    assert (dataset.person, dataset.model) == ("identity", "cnn256")


def test_files_merge_by_image_and_the_earlier_one_wins(folder):
    labels = np.array([[1, 1], [0, 0]])
    write_mat_5(folder / "lfw_att_73.mat", [IMAGES[2], IMAGES[0]], ["Smiling", "White"], labels)
    dataset = load(folder)
    assert list(dataset.table["Smiling"]) == EXPECTED["Smiling"]
    assert list(dataset.table["White"].cat.codes) == [0, -1, 1]
    assert f"missing values (1): {IMAGES[1]}" in dataset.notices[0]


@pytest.mark.parametrize("layout", ["lfw_funneled", "lfw_home/lfw_funneled"])
def test_scikit_learns_layout_is_read(folder, layout):
    shutil.move(folder / "lfw-deepfunneled", folder / layout)
    dataset = load(folder)
    assert np.allclose(colors(dataset), COLORS, atol=3)
    assert dataset.credit.endswith("lfw_funneled")


def test_crop_is_the_usual_one(folder):
    noise = np.random.default_rng(0).integers(256, size=(250, 250, 3), dtype=np.uint8)
    path = folder / "lfw-deepfunneled" / IMAGES[0]
    Image.fromarray(noise).save(path)
    with Image.open(path) as image:
        expected = Image.fromarray(np.asarray(image)[70:195, 78:172]).resize((47, 62))
    assert np.array_equal(load(folder).images[0].transpose(1, 2, 0), expected)


def test_second_load_decodes_nothing_and_the_data_folder_stays_clean(folder, monkeypatch):
    before = set(folder.parent.rglob("*"))
    first = load(folder)
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("decoded again"))
    assert np.array_equal(load(folder).images, first.images)
    assert set(folder.parent.rglob("*")) == before


def test_a_change_that_keeps_size_and_time_is_not_served_stale(folder, cache):
    path = folder / "lfw-deepfunneled" / IMAGES[0]
    for color in [(200, 40, 40), (10, 10, 10)]:
        draw(path, color)
        path.write_bytes(path.read_bytes().ljust(20_000, b"\0"))
        os.utime(path, (0, 0))
        assert np.allclose(colors(load(folder))[0], color, atol=3)
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda old: old[:100], lambda old: old[:-9] + bytes(9)])
def test_a_damaged_cache_is_made_again(folder, cache, damage):
    first = load(folder)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert np.array_equal(load(folder).images, first.images)
    assert sorted(entry.read_bytes()) == sorted(whole)  # its header lists keys in any order


def test_an_unwritable_cache_is_no_failure(folder, cache):
    cache.write_text("a file where the folder should be")
    assert np.allclose(colors(load(folder)), COLORS, atol=3)


def test_a_missing_folder_says_what_to_get_and_where_to_put_it(tmp_path):
    with pytest.raises(InputError) as caught:
        catalog.load("lfwa", tmp_path)
    images, attributes = caught.value.problems
    assert "fedlpl data fetch lfwa" in images
    assert "lfw_att_40.mat" in attributes
    assert all(str(tmp_path / "lfw") in problem for problem in (images, attributes))
    with pytest.raises(InputError, match="--data-dir or FEDLPL_DATA_DIR"):
        catalog.load("lfwa", None)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: path.write_bytes(b""), "no JPEG"),
        (lambda path: draw(path, COLORS[0], size=200), "200 × 200"),
        (Path.unlink, "has a label row, but no image"),
    ],
)
def test_a_bad_image_is_named_even_after_caching(folder, damage, reason):
    load(folder)
    damage(folder / "lfw-deepfunneled" / IMAGES[1])
    with pytest.raises(InputError, match=f"{IMAGES[1]}.*{reason}"):
        load(folder)


def test_images_with_no_label_row_are_a_notice(folder):
    for number in range(1, 8):
        draw(folder / "lfw-deepfunneled" / f"Cy_Cc/Cy_Cc_{number:04d}.jpg", COLORS[0])
    (folder / "lfw-deepfunneled/Cy_Cc/._Cy_Cc_0001.jpg").touch()
    dataset = load(folder)
    assert len(dataset) == 3
    assert "no label row are left out (7): Cy_Cc/Cy_Cc_0001.jpg" in dataset.notices[0]
    assert dataset.notices[0].endswith("Cy_Cc_0005.jpg and 2 more")


def test_verify_names_every_fault_and_load_the_first_few(folder):
    absent = [f"Cy_Cc/Cy_Cc_{number:04d}.jpg" for number in range(1, 8)]
    write_mat_5(folder / "lfw_att_40.mat", IMAGES + absent, ["Male"], np.ones((10, 1)))
    (folder / "lfw-deepfunneled" / IMAGES[0]).write_bytes(b"")
    faults = catalog.verify("lfwa", folder.parent).faults
    assert all(name in fault for name, fault in zip([*absent, IMAGES[0]], faults, strict=True))
    with pytest.raises(InputError, match="and 2 more like these"):
        load(folder)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("<html>Sign in</html>"), "no readable MAT file"),
        (lambda path: path.write_bytes(path.read_bytes()[:300]), "no readable MAT file"),
        (lambda path: savemat(path, {"other": 1}), "lacks one of the variables"),
        (lambda path: write_mat_5(path, labels=LABELS[:2]), r"shape \(2, 3\)"),
        (lambda path: write_mat_5(path, labels=LABELS * np.nan), "other than 0 and 1"),
        (lambda path: write_mat_5(path, [IMAGES[0]] * 3), "0001.jpg' twice"),
    ],
)
def test_a_bad_mat_file_is_explained(folder, write, message):
    write(folder / "lfw_att_40.mat")
    with pytest.raises(InputError, match=f"lfw_att_40.mat.*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\t-0.25", "", "line 5: 4 fields"),
        ("2.25", "nan", "line 3: Pale Skin is missing"),
        ("Aa\t2", "Aa\t2.5", "line 5: imagenum is '2.5'"),
        ("imagenum", "number", "no header"),
    ],
)
def test_a_bad_text_file_is_explained(folder, old, new, message):
    write_text(folder / "lfw_attributes.txt", lambda text: text.replace(old, new))
    with pytest.raises(InputError, match=message):
        load(folder)


@needs_real_data
def test_real_labels_match_the_published_figures_and_the_images():
    labels = lfwa.read_attributes(lfwa.find_files(REAL))
    assert labels.shape == (13_143, 75)
    assert labels["Attractive"].corr(labels["Male"]) == pytest.approx(-0.3094, abs=1e-4)
    shares = labels[["Male", "Smiling", "White", "Pale_Skin", "Black"]].mean()
    assert list(shares) == pytest.approx([0.77, 0.41, 0.75, 0.51, 0.04], abs=0.006)
    root = lfwa.find_folder(REAL)
    found = set(lfwa.image_names(root))
    assert found > set(labels.index)
    assert len(found) - len(labels) == 90

    # Color tells whether images and labels line up; shuffled, the correlation is 0 ± 0.05.
    sample = labels.iloc[::30]
    brightness = lfwa.read_images(root, list(sample.index)).mean(axis=(1, 2, 3))
    assert np.corrcoef(brightness, sample["Pale_Skin"])[0, 1] > 0.3
