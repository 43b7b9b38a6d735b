"""What a benchmark says of images, on attacks whose answers are known."""

import numpy as np
import pytest
import torch

import fedlpl
from fedlpl.attacks.base import Guess, MessageAttack
from fedlpl.attacks.reconstruction import blind
from fedlpl.attacks.registry import parse_attack
from fedlpl.games import messages
from fedlpl.metrics.means import Trial, means
from fedlpl.modalities.base import paired
from fedlpl.modalities.registry import MODALITIES
from fedlpl.modalities.spaces import Images
from fedlpl.report import delivery


class Altered(MessageAttack):
    """Reads the images off a dense layer, and spoils all but the first `kept`."""

    kept: int = 0
    contrast: float = 0.0
    shade: float = 0.0

    def guess(self, seen, known):
        images = parse_attack("analytic").guess(seen, known).values.clone()
        images[self.kept :] = self.shade + self.contrast * images[self.kept :]
        return Guess(images)


class Idle(fedlpl.CustomAttack):
    def recover(self, view):
        return view.own_inputs[: view.records]


@pytest.fixture
def bench(samples, monkeypatch):
    monkeypatch.setattr("fedlpl.data.catalog.load", lambda *_, **__: samples["image"])
    usual = {"engine": "local", "device": "cpu", "model": "mlp", "batch_size": 1, "clients": 2}
    return lambda **settings: fedlpl.run_bench(fedlpl.Bench(**usual | settings))


def by_metric(result):
    return {entry.metric: entry for entry in result.results}


def test_one_exact_image_does_not_lift_the_failures_of_its_batch(bench):
    result = bench(attack=Altered(kept=1, shade=2), batch_size=3, trials=3)
    found = by_metric(result)
    assert found["exact_images"].score == pytest.approx(1 / 3)
    assert found["psnr"].score < 7  # white, against pixels about mid-gray
    assert {entry.verdict for entry in result.results} == {"leaks"}
    assert (found["psnr"].shows_leak, found["exact_images"].shows_leak) == (False, True)
    assert "33.3% of the records exactly" in delivery.page(result)


@pytest.mark.parametrize(
    ("by_trial", "expected"), [([100, 11, 12, 13, 12], 12), ([100, 90, 80, 12], 90)]
)
def test_nor_does_one_exact_trial_lift_the_others(by_trial, expected):
    trials = [Trial(scores={"psnr": x}, blind={"mean": {"psnr": 14}}) for x in by_trial]
    (score,) = means(trials, "reconstruction")
    assert (score.score, score.by_trial, score.trials) == (expected, by_trial, len(by_trial))


def test_a_faded_image_is_picked_out_and_that_is_a_leak(bench):
    result = bench(attack=Altered(contrast=0.1, shade=1), trials=3)
    found = by_metric(result)
    assert found["psnr"].score < found["psnr"].baseline
    assert (found["identified_images"].score, found["identified_images"].baseline) == (1, 0)
    assert (found["psnr"].verdict, found["psnr"].shows_leak) == ("leaks", False)
    page = delivery.page(result)
    assert "100% of the images that the server rebuilds pick the true one" in page
    assert "images behind a message exactly" not in page


def test_a_blank_guess_is_inconclusive_in_every_metric(bench):
    result = bench(attack=Altered(shade=2), trials=3)
    assert by_metric(result)["identified_images"].score == 0
    assert {(x.verdict, *x.shown_by) for x in result.results} == {("inconclusive",)}


def test_a_line_up_is_won_by_chance_as_often_as_its_size_says():
    space = Images((1, 6, 6), torch.tensor(0.0), torch.tensor(1.0))
    generator, won = torch.Generator().manual_seed(0), []
    for _ in range(1000):
        true, guess, others = torch.rand(11, 1, 6, 6, generator=generator).split([1, 1, 9])
        scores = MODALITIES["image"].picked_out(space, others)(paired(space, true, guess))
        won += scores["identified_images"].tolist()
    assert np.mean(won) == pytest.approx(0.1, abs=0.025)
    with_a_copy = MODALITIES["image"].picked_out(space, torch.cat([others, true]))
    assert with_a_copy(paired(space, true, true))["identified_images"].all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 2},
        {"defense": "secagg"},
        {"share": "updates", "local_steps": 2},
        {"share": "activations", "attack": "decoder:steps=1"},
    ],
)
def test_chosen_images_come_back_as_arrays(bench, samples, settings):
    rows = [7, 250, 3, 100]
    (found,) = bench(**{"attack": "analytic", "rows": rows} | settings).arrays()
    assert found.rows.tolist() == rows
    assert found.trials.tolist() == [at // found.condition.records for at in range(4)]
    np.testing.assert_allclose(255 * found.true, samples["image"].images[rows], atol=1e-3)
    if "share" not in settings:
        np.testing.assert_allclose(found.recovered, found.true, atol=0.5 / 255)


def test_the_attacker_never_holds_a_chosen_image(bench, samples):
    held = []

    class Looking(fedlpl.CustomAttack):
        def recover(self, view):
            held.append(view.own_inputs)
            return view.own_inputs[: view.records]

    bench(attack=Looking(), batch_size=40, rows=range(40))
    bench(attack=Looking(), batch_size=40, trials=1)
    chosen = torch.from_numpy(samples["image"].images[:40]).flatten(1) / 64 - 2
    with_rows, without = ((x.flatten(1)[:, None] == chosen).all(dim=2).sum() for x in held)
    assert with_rows == 0 < without


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rows": "300"}, "rows 0 to 299"),
        ({"rows": "1,1"}, "each row once"),
        ({"rows": "1", "batch_size": 2}, "a multiple of that"),
        ({"rows": "1", "trials": 2}, "omit --trials"),
        ({"rows": "1", "attack": "labels"}, "attacks that rebuild"),
        ({"rows": range(300)}, "too few records of its own"),
    ],
)
def test_bad_rows_are_refused(bench, settings, words):
    with pytest.raises(fedlpl.InputError, match=words):
        bench(**{"attack": "analytic"} | settings)


def test_arrays_come_from_the_cache_and_the_figure_from_the_file(bench, tmp_path):
    settings = {"attack": ["analytic", "imprint"], "trials": 3, "seed": 4}
    first, again = bench(**settings, out=tmp_path / "o"), bench(**settings)
    assert again.cells_computed == 0
    np.testing.assert_array_equal(again.arrays()[1].recovered, first.arrays()[1].recovered)
    stored = fedlpl.Benchmark.load(tmp_path / "o")
    assert stored == first
    drawn = np.array([axes.images[0].get_array() for axes in stored.figures()["images"].axes])
    true = (255 * first.arrays()[0].true).round().transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(drawn, np.concatenate([true] * 3))
    for result in (stored, bench(**settings, no_examples=True)):
        with pytest.raises(fedlpl.InputError, match="examples=True"):
            result.arrays()


def test_a_users_images_are_neither_returned_nor_cached_unasked(samples, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path / "cache"))
    np.savez(tmp_path / "own.npz", x=samples["image"].images, y=np.arange(300) % 2)
    usual = {"data": tmp_path / "own.npz", "task": "y", "model": "mlp", "engine": "local"}

    def run(**settings):
        result = fedlpl.run_bench(fedlpl.Bench(attack="analytic", trials=3, **usual | settings))
        return result, sum(file.stat().st_size for file in tmp_path.glob("cache/cells/*"))

    (result, cached), one_image = run(), 4 * samples["image"].images[0].size
    assert "images" not in result.figures()
    with pytest.raises(fedlpl.InputError, match="examples=True"):
        result.arrays()
    result, with_examples = run(examples=True)
    assert cached < one_image < with_examples
    assert len(result.arrays()[0].true) == 3


NET = """
from torch import nn

def net():
    layers = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2){}, nn.Flatten(), nn.Linear(800, 2)
    return nn.Sequential(*layers)
"""


@pytest.mark.parametrize(("call", "mode"), [("", "training"), (".eval()", "eval")])
def test_each_row_states_its_threat_model(bench, tmp_path, call, mode):
    (tmp_path / "net.py").write_text(NET.format(call))
    result = bench(model=f"{tmp_path}/net.py:net", attack="labels", trials=1)
    threat = result.to_frame()[["batch_norm", "labels_given", "statistics_given"]]
    assert threat.to_numpy().tolist() == [[mode, False, False]]
    assert f"in {mode} mode; its statistics not given; labels not given" in delivery.page(result)
    assert mode in result.to_latex()


def test_blind_guesses_are_fitted_once_and_are_the_same_for_that(bench, monkeypatch, tmp_path):
    def baselines(**settings):
        result = bench(attack=Idle(), **{"batch_size": 4, "trials": 3, "seed": 11} | settings)
        return [entry.baseline for entry in result.results]

    fits, fitted = [], blind._fitted
    monkeypatch.setattr(blind, "_fitted", lambda known: fits.append(1) or fitted(known))
    changes = [{}, {"seed": 12}, {"seed": 12, "batch_size": 2}]
    remembered = [baselines(**each) for each in changes]
    assert len(fits) == 3
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(messages._FITTED, "like", lambda known: known)
    assert [baselines(**each) for each in changes] == remembered
    assert len(fits) == 12
