from itertools import product

import numpy as np
import pytest
import torch

from fedlpl.attacks.reconstruction.blind import blind_guesses
from fedlpl.metrics.means import Trial, means
from fedlpl.metrics.membership import membership
from fedlpl.modalities.arrays import psnr, ssim
from fedlpl.modalities.base import paired
from fedlpl.modalities.registry import MODALITIES
from fedlpl.modalities.spaces import Images, Table


def recovery(modality, space, true, *guess, columns=None):
    found = MODALITIES[modality].recovery(space, paired(space, true, *guess), columns or {})
    return {metric: float(values.double().mean()) for metric, values in found.items()}


def test_psnr_and_ssim_have_their_known_values():
    gray = torch.full((1, 3, 62, 47), 0.5)
    uniform = torch.rand(gray.shape, generator=torch.Generator().manual_seed(0))
    assert psnr(gray, gray + 0.1).item() == pytest.approx(20, abs=1e-4)
    assert psnr(gray, gray).item() == 100
    assert psnr(uniform, gray).item() == pytest.approx(10.79, abs=0.1)
    assert ssim(gray, gray + 0.1).item() == pytest.approx(0.983609, abs=1e-6)
    assert ssim(uniform, uniform).item() == pytest.approx(1)
    assert ssim(uniform, 1 - uniform).item() < -0.9


def test_images_are_scored_in_any_order():
    space = Images((3, 6, 6), torch.tensor(-2.0), torch.tensor(2.0))
    true = torch.rand(5, *space.shape, generator=torch.Generator().manual_seed(0))
    guess = (true + 0.4).flip(0)
    guess[0] = true[-1]
    found = recovery("image", space, true, guess)
    assert found["psnr"] == pytest.approx((4 * 20 + 100) / 5, abs=1e-3)
    assert found["exact_images"] == 0.2


def test_cells_are_counted_after_the_best_pairing():
    table = Table([None, 2], torch.zeros(3), torch.ones(3))
    true = torch.tensor([[0.0, 1, 0], [3.0, 0, 1], [6.0, 0, 1], [9.0, 0, 0]])
    guess = torch.tensor([[6.33, 0, 1], [9.0, 1, 0], [3.31, 0.4, 0.6], [0.0, 1, 0]])
    sure = torch.tensor([[0.9, 0.9], [0, 0], [0, 0], [0, 0]])
    assert recovery("table", table, true, guess, sure, columns={"kind": 1}) == {
        "cell_accuracy": 6 / 8,
        "exact_rows": 1 / 4,
        "whole_rows": 2 / 4,
        "confident_cell_accuracy": 1 / 2,
        "column_accuracy:kind": 3 / 4,
    }


def test_blind_guesses_on_adult_score_as_is_known(scenario_of, intercepted):
    scenario = scenario_of(sensitive="none", batch_size=32)
    messages, attacker = intercepted(scenario, range(20))
    generator, found = torch.Generator().manual_seed(0), {}
    for sent in messages:
        true = scenario.data.records.inputs[sent.rows]
        for name, guess in blind_guesses(attacker, generator).items():
            score = recovery("table", attacker.space, true, guess.values)["cell_accuracy"]
            found[name] = found.get(name, 0) + score / 20
    known = {"column frequencies": 0.62, "other records": 0.66}
    assert {name: found[name] for name in known} == pytest.approx(known, abs=0.025)
    assert 0.55 < found["commonest row"] < 0.6  # medians score 0.55; its numbers are better placed
    assert found["fitted batch"] > found["other records"] + 0.03


def test_membership_rates_of_two_gaussians():
    rng, inside = np.random.default_rng(0), np.arange(400_000) < 100_000
    (found,) = membership([rng.normal(size=len(inside)) + inside], [inside])
    known = {"tpr_at_1%_fpr": 0.09236, "tpr_at_0.1%_fpr": 0.01830, "auc": 0.76025}
    assert found == pytest.approx(known, rel=0.1)
    assert found["auc"] == pytest.approx(known["auc"], abs=0.003)


def test_ties_accuse_no_one_and_rare_rates_need_enough_non_members():
    inside = np.arange(2000) < 100
    assert membership([np.zeros(2000)], [inside]) == [{"tpr_at_1%_fpr": 0.0, "auc": 0.5}]


def test_a_mean_meets_the_best_blind_guess_and_leaves_failures_out():
    trials = [
        Trial(scores={"psnr": ours}, blind={"weak": {"psnr": 1}, "strong": {"psnr": theirs}})
        for ours, theirs in ((20, 12), (22, 15), (24, 15))
    ]
    (score,) = means([*trials, Trial(failure="diverged")], "labels")
    assert (score.score, score.baseline, score.baseline_name, score.trials) == (22, 14, "strong", 3)
    assert score.interval == pytest.approx((22 - 4.968, 22 + 4.968), abs=1e-3)
    assert score.excess_interval == pytest.approx((8 - 2.484, 8 + 2.484), abs=1e-3)
    assert score.verdict == "leaks"
    assert means(trials[:1], "labels")[0].verdict == "inconclusive"


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_a_coin_seldom_beats_a_coin_however_few_the_trials(count):
    tosses = [
        Trial(scores={"label_accuracy": ours}, blind={"coin": {"label_accuracy": theirs}})
        for ours, theirs in product((0, 1), repeat=2)
    ]
    verdicts = [means(trials, "labels")[0].verdict for trials in product(tosses, repeat=count)]
    assert verdicts.count("leaks") / len(verdicts) <= 0.025
