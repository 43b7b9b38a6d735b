"""The user's own images: a folder, and a table of labels."""

import numpy as np
import pytest
from PIL import Image

from fedlpl import InputError, Study
from fedlpl.data.people import units_of
from fedlpl.preparation.reading import dataset_of

# Red above blue on the left, and white on the right: any turn or swap of colors shows.
PICTURE = np.full((24, 32, 3), 255, np.uint8)
PICTURE[:12, :16], PICTURE[12:, :16] = (200, 0, 0), (0, 0, 200)
RGB = Image.fromarray(PICTURE)


@pytest.fixture
def load(tmp_path):
    def read(*names, **settings):
        rows = "".join(f"{row + 1},{name},cat\n" for row, name in enumerate(names))
        (tmp_path / "labels.csv").write_text(f"age,file,kind\n{rows}")
        return dataset_of(Study(data=tmp_path, task="kind", examples=True, **settings))

    return read


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return RGB.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def see_through():
    pixels = np.dstack([PICTURE, np.full((24, 32), 255, np.uint8)])
    pixels[:, 16:] = 0
    return Image.fromarray(pixels), {}


FORMS = {
    **{f"plain.{suffix}": (RGB, {}) for suffix in ("png", "JPG", "bmp", "gif", "tif", "webp")},
    **{f"turned.{suffix}": turned() for suffix in ("jpg", "png", "tif")},
    "alpha.png": see_through(),
    "palette.png": (RGB.quantize(3), {}),
    "cmyk.jpg": (RGB.convert("CMYK"), {}),
    "large.jpg": (RGB.resize((1280, 960), Image.Resampling.NEAREST), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_size_and_mode_gives_the_same_picture(load, tmp_path, name):
    image, options = FORMS[name]
    image.save(tmp_path / name, **options)
    pixels = load(name, image_size="24x32" if name == "large.jpg" else None).images
    assert pixels.shape == (1, 3, 24, 32)
    assert np.abs(pixels[0].transpose(1, 2, 0) - PICTURE.astype(int)).mean() < 8


def test_gray_images_have_one_color_whatever_their_depth(load, tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray(ramp).convert("RGB").save(tmp_path / "a.png")
    Image.fromarray(ramp.astype(np.uint16) * 257).save(tmp_path / "b.png")
    Image.fromarray(ramp.astype(np.float32) / 255).save(tmp_path / "c.tif")
    dataset = load("a", "b", "c")
    assert (dataset.images == ramp).all()
    assert (dataset.images.shape, dataset.model) == ((3, 1, 16, 16), "mlp")
    assert load("a", image_size="3x30x20").images.shape == (1, 3, 30, 20)


def test_a_dark_image_of_sixteen_bits_stays_dark(load, tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 65535\n\x00\x00\x00\xff")
    (tmp_path / "b.pgm").write_bytes(b"P5 2 1 65535\n\x00\x00\xff\xff")
    assert load("a", "b").images.ravel().tolist() == [0, 1, 0, 255]


@pytest.mark.parametrize(
    ("suffix", "kind", "black", "white"),
    [
        ("png", np.uint16, 0, 1023),
        ("png", np.uint16, 0, 4095),
        ("tif", np.int32, 0, 4095),
        ("tif", np.float32, 0, 4095),
        ("tif", np.int32, -1024, 3071),
    ],
)
def test_scans_get_one_scale_for_the_whole_set(load, tmp_path, suffix, kind, black, white):
    for name, share in {"dark": 0.04, "gray": 0.4, "white": 1}.items():
        scan = np.array([[black, black + share * (white - black)]]).round().astype(kind)
        Image.fromarray(scan).save(tmp_path / f"{name}.{suffix}")
    assert load("dark", "gray", "white").images.ravel().tolist() == [0, 10, 0, 102, 0, 255]


def test_a_stray_pixel_darkens_no_other_scan(load, tmp_path):
    for name in range(20):
        scan = np.array([[1638, 4000 if name else 60_000]], np.uint16)
        Image.fromarray(scan).save(tmp_path / f"s{name}.png")
    images = load(*(f"s{name}" for name in range(20))).images
    assert images.ravel().tolist() == [102, 255, *[102, 249] * 19]


def test_a_stored_trace_keeps_each_scans_own_scale(load, tmp_path):
    Image.fromarray(np.array([[0, 4095]], np.uint16)).save(tmp_path / "a.png")
    Image.fromarray(np.array([[0, 200]], np.int32)).save(tmp_path / "b.tif")
    assert load("a", "b", read="rules=earlier").images.ravel().tolist() == [0, 16, 0, 200]


def test_rows_can_be_grouped_by_their_image(load, tmp_path):
    for name in ("a.png", "b.png"):
        RGB.save(tmp_path / name)
    assert units_of(load("a.png", "b.png", "A", group="file"), None, []).tolist() == [0, 1, 0]


def test_rows_find_their_files(load, tmp_path):
    for shade, name in enumerate(["cats/1.png", "dogs/1.png", "dogs/Rex.png", "2.png", "3.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), shade).save(tmp_path / name)
    dataset = load("dogs\\1.png", "rex", "/home/someone/cats/1.png")
    assert dataset.images[:, 0, 0, 0].tolist() == [1, 2, 0]
    assert list(dataset.table) == ["age", "kind"]
    assert "2 images" in dataset.notices[0]
    with pytest.raises(InputError, match=r"line 2: '1\.png' could be .*cats.* or .*dogs"):
        load("1.png")


def test_missing_and_damaged_files_are_named_together(load, tmp_path):
    RGB.save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:-40])
    for name in ("empty.jpg", "text.png"):
        (tmp_path / name).write_text(name[5:])
    with pytest.raises(InputError, match=r"(?s)line 3: .* no image for 'b\.png'.*line 4: .* ''"):
        load("a.png", "b.png", "")
    with pytest.raises(InputError, match=r"(?s)empty\.jpg .*damaged.*text\.png"):
        load("a.png", "empty.jpg", "text.png")
    with pytest.raises(InputError, match=r"cut\.png .*truncated"):
        load("a.png", "cut.png")
    with pytest.raises(InputError, match="at most 512"):
        load("a.png", image_size=5000)
