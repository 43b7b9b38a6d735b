"""Whole batches of images: telling a message's records apart, and finding their pixels."""

import dataclasses

import pytest
import torch

from fedlpl import Study
from fedlpl.attacks.reconstruction.cone import unmixed
from fedlpl.attacks.reconstruction.image_prior import ImagePrior
from fedlpl.attacks.registry import parse_attack
from fedlpl.commands.bench import attacked
from fedlpl.commands.bench_plan import question_for
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Frozen, Simulation


def mixture(records, noise=0.0):
    """Return ReLU features with much in common, and a dense layer's gradient on them."""
    random = torch.Generator().manual_seed(records)
    common, own = (torch.randn(rows, 1500, generator=random) for rows in (1, records))
    inputs, errors = (common + own + 0.5).relu(), torch.randn(records, 96, generator=random)
    gradient = errors.T @ torch.nn.functional.pad(inputs, (0, 1), value=1.0)
    return inputs, gradient + noise * gradient.std() * torch.randn(gradient.shape, generator=random)


def worst_error(inputs, found):
    return (torch.cdist(inputs.double(), found.double()).amin(dim=1) / inputs.norm(dim=1)).max()


@pytest.mark.parametrize("records", [1, 2, 8, 24])
def test_features_come_back_exactly_with_a_certificate(records):
    inputs, gradient = mixture(records)
    found = unmixed(gradient, 24)
    assert len(found.inputs) == records
    assert worst_error(inputs, found.inputs) < 1e-4
    assert found.is_exact
    assert torch.allclose(found.errors.T @ found.inputs, gradient[:, :-1], atol=1e-3)


def test_light_noise_blurs_them_and_much_hides_them():
    inputs, gradient = mixture(8, noise=0.01)
    found = unmixed(gradient, 8)
    assert worst_error(inputs, found.inputs) < 0.02
    assert not found.is_exact
    assert not len(unmixed(mixture(8, noise=100)[1], 8).inputs)


def test_pruned_entries_are_filled_in():
    inputs, gradient = mixture(4)
    pruned = gradient * (gradient.abs() > gradient.abs().quantile(0.6))
    filled, plain = (worst_error(inputs, unmixed(pruned, 4, x).inputs) for x in (True, False))
    assert filled < 0.1 < plain


def test_the_priors_errors_are_as_large_as_those_on_new_images():
    random = torch.Generator().manual_seed(0)
    features, linear = (torch.randn(*size, generator=random) for size in ((400, 20), (20, 192)))
    images = (features @ linear + 0.5 * torch.randn(400, 192, generator=random)).view(-1, 3, 8, 8)
    prior = ImagePrior(features[:300], images[:300])
    missed = (prior.likeliest(features[300:]) - images[300:]).std().item()
    assert missed == pytest.approx(0.5, rel=0.1)
    drawn = prior.errors(torch.randn(100, 3, 8, 8, generator=random)).std()
    assert drawn == pytest.approx(missed, rel=0.05)


@pytest.fixture(scope="module")
def found(samples):
    """The pictures are of blocks, whose edges are as sparse as a photograph's."""
    random = torch.Generator().manual_seed(0)
    blocks = torch.rand(900, 3, 6, 6, generator=random) ** 3
    images = (255 * torch.nn.functional.interpolate(blocks, (30, 30))).byte().numpy()
    table = samples["table"].table.head(900)
    dataset = dataclasses.replace(samples["image"], table=table, images=images)

    def play(spec, **settings):
        usual = {"sensitive": "none", "game": "natural", "defense": "none", "clients": 2}
        prepared = prepare(Study(**usual | settings, device="cpu"), dataset=dataset)
        question = question_for(Simulation(prepared), parse_attack(spec), range(1))
        result = attacked(Frozen(prepared, question), question, 0)
        return {score.metric: score for score in result.scores}, result.notices

    return play


def test_an_mlps_batch_is_rebuilt_exactly_and_best_needs_no_rehearsal(found, monkeypatch):
    monkeypatch.setattr("fedlpl.attacks.best._merit", None)
    scores, notices = found("best", model="mlp", batch_size=16)
    assert scores["exact_images"].score == 1
    assert notices[0].endswith("best chose unmix")


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 4},
        {"batch_size": 2, "defense": "secagg"},
        {"batch_size": 2, "share": "updates", "local_steps": 2, "learning_rate": 0.0005},
    ],
)
def test_a_convolutional_networks_batch_is_rebuilt(found, settings):
    psnr = found("unmix:steps=60", model="cnn256", **settings)[0]["psnr"]
    assert psnr.score > psnr.baseline + 3


@pytest.mark.parametrize("model", ["mlp", "cnn256"])
def test_nothing_is_rebuilt_under_local_dp(found, model):
    psnr = found("unmix", model=model, batch_size=4, defense="ldp:epsilon=1")[0]["psnr"]
    assert psnr.score <= psnr.baseline + 0.01
