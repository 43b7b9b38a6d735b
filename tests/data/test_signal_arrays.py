"""Arrays that are signals or volumes, and those that stay images."""

import numpy as np
import pytest

from fedlpl import InputError, Study
from fedlpl.data.people import with_enough_records
from fedlpl.preparation.reading import dataset_of

ROWS = 24
LABELS = np.arange(ROWS) % 2


def noise(*shape):
    return np.random.default_rng(0).normal(size=(ROWS, *shape))


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=(ROWS, *shape), dtype=np.uint8)


def load(array, **settings):
    return dataset_of(Study(data=(array, LABELS), **settings))


SIGNALS = {
    "leads": noise(4, 256),
    "windows": noise(32, 6),
    "one lead": noise(1, 300),
    "leads from 0 to 1": pixels(12, 500) / 255,
    "counts of a converter": (noise(2, 360) * 200 + 1024).astype(np.int16),
    "EEG with a channel axis": noise(1, 22, 128),
    "square windows": noise(16, 16),
    "one-hot bases": np.eye(4, dtype=np.uint8)[pixels(100) % 4],
    "hourly measurements": abs(noise(24, 30) + 3) * np.resize([1, 80, 0.1, 7], 30),
    "events by day": (noise(100, 40) > 1).astype(np.float32),
    "spectrograms": abs(noise(80, 100)),
    "four kinds of scan": abs(noise(32, 32, 4)),
    "joints in space": noise(20, 25, 3),
    "volumes": pixels(12, 12, 12),
    "volumes with a channel axis": pixels(1, 8, 8, 8),
}
IMAGES = {
    "bytes": pixels(28, 28),
    "from 0 to 1": pixels(28, 28, 1) / 255,
    "standardized": (pixels(28, 28) - 33.3) / 78.6,
    "standardized colors": (pixels(3, 32, 32) - np.array([120, 110, 100])[:, None, None]) / 60,
    "resized floats": abs(noise(62, 47)),
    "dark margins": pixels(8, 8) * np.array([0.01, 0.5, 1, 1, 1, 1, 0.5, 0.01]) // 16,
    "twelve bits": (noise(32, 32) * 400).astype(np.int16),
    "lines of writing": pixels(16, 128),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_a_signal_keeps_its_shape_and_its_values(tmp_path, name):
    np.savez(tmp_path / "a.npz", x=SIGNALS[name], y=LABELS)
    for dataset in (load(SIGNALS[name]), dataset_of(Study(data=tmp_path / "a.npz"))):
        assert (dataset.modality, dataset.model, dataset.images) == ("signal", "signalnet", None)
        np.testing.assert_array_equal(dataset.signals, SIGNALS[name].astype("f4"), strict=True)
        assert bytes(dataset.payload) == SIGNALS[name].astype("f4").tobytes()


@pytest.mark.parametrize("name", IMAGES)
def test_images_stay_images(name):
    assert load(IMAGES[name]).modality == "image"


def test_the_user_may_say_which_it_is():
    assert "pass --read arrays=images" in load(SIGNALS["square windows"]).notices[0]
    assert "pass --read arrays=signals" in load(IMAGES["lines of writing"]).notices[0]
    assert load(SIGNALS["square windows"], read="arrays=images").images.shape == (ROWS, 1, 16, 16)
    assert (load(IMAGES["bytes"], read="arrays=signals").signals == IMAGES["bytes"]).all()
    with pytest.raises(InputError, match="not flat images; omit --read arrays=images"):
        load(SIGNALS["volumes"], read="arrays=images")


def test_a_signal_is_resized_only_on_request():
    leads = SIGNALS["leads"]
    means = leads.reshape(ROWS, 4, 64, 4).mean(axis=3)
    np.testing.assert_allclose(load(leads, image_size=64).signals, means, atol=1e-6)
    assert load(SIGNALS["volumes"], image_size="6x4x12").signals.shape == (ROWS, 6, 4, 12)
    with pytest.raises(InputError, match="a length for each, as in 12x12x12"):
        load(SIGNALS["volumes"], image_size="6x4")


def test_a_gap_in_a_signal_is_named():
    leads = SIGNALS["leads"].copy()
    leads[[5, 9], 0, 0] = np.nan
    with pytest.raises(InputError, match=r"row 5: .*NaN or infinite \(2 in all"):
        load(leads)


def test_signals_follow_their_rows():
    who = np.array([0] * 4 + list(range(1, 21)))
    data = (SIGNALS["leads"], LABELS, {"who": who})
    kept = with_enough_records(dataset_of(Study(data=data, group="who")), 2)
    np.testing.assert_array_equal(kept.signals, SIGNALS["leads"][:4].astype("f4"))


def test_a_stored_trace_keeps_its_images():
    assert load(SIGNALS["leads"], read="rules=earlier").images.shape == (ROWS, 1, 1, 64)
    assert dataset_of(Study(data="adult", read="rules=earlier")).name == "adult"


@pytest.mark.parametrize(("white", "shade"), [(1.0, 64), (200.0, 50), (1000.0, 64)])
def test_a_stored_trace_keeps_its_images_scale(white, shade):
    images = np.broadcast_to(np.array([[0, 0.25], [1, 1]]) * white, (ROWS, 2, 2))
    assert load(images, read="rules=earlier").images[0, 0, 0].tolist() == [0, shade]
