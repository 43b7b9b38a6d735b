"""What a benchmark says of images, on attacks whose answers are known."""

import numpy as np
import pytest
import torch

import fedlpl
from fedlpl.attacks.base import Guess, MessageAttack
from fedlpl.attacks.registry import parse_attack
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
