"""One image, from the gradients of the models that the field attacks."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from fedlpl import CustomAttack, InputError, Study
from fedlpl.attacks.base import Intercept
from fedlpl.attacks.batch_statistics import BatchStatistics
from fedlpl.attacks.best import _shadow
from fedlpl.attacks.registry import parse_attack
from fedlpl.attacks.spectrum import Spectrum
from fedlpl.core import Question
from fedlpl.games.messages import Reconstruction
from fedlpl.modalities.arrays import psnr
from fedlpl.models.grad_samplers import looped, per_sample_gradients
from fedlpl.models.network import Network, seeded
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Frozen

CPU = torch.device("cpu")
DROWNED = "noise:scale=1000"


@pytest.fixture(scope="module")
def prepared(samples):
    pictures = samples["image"]
    small = dataclasses.replace(pictures, images=pictures.images[:, :, 1::2, 1::2].copy())
    usual = {"sensitive": "none", "game": "natural", "defense": "none", "device": "cpu"}
    usual |= {"clients": 2, "batch_size": 1, "effort": 0.1}
    return lambda **settings: prepare(Study(**usual | settings), dataset=small)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Saves a small untrained image classifier of some kind, and returns its value of --model."""
    from transformers import AutoConfig, AutoModelForImageClassification

    def saved(kind):
        folder = tmp_path_factory.mktemp(kind)
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
        if kind == "vit":
            sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
            sizes |= {"intermediate_size": 48, "image_size": 16, "patch_size": 4}
        config = AutoConfig.for_model(kind, **sizes, initializer_range=0.1)
        build = partial(AutoModelForImageClassification.from_config, config)
        seeded(build, 0).save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(
            '{"size": 16, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}'
        )
        return f"hf:{folder}"

    return saved


@pytest.fixture
def decibels(prepared, intercepted):
    def score(spec, **settings):
        scenario, attack = prepared(**settings), parse_attack(spec)
        (sent,), known = intercepted(scenario)
        assert not [*attack.unmet(known.granted)]
        guess = attack.guess(Intercept(sent.message, torch.Generator().manual_seed(0)), known)
        true = scenario.data.records.take(sent.rows, CPU).inputs
        return float(psnr(known.space.pixels(true), known.space.pixels(guess.values.detach())))

    return score


@pytest.mark.parametrize(
    ("spec", "model", "least"),
    [("dlg:steps=200", "lenet", 40), ("r-gap", "lenet", 60), ("april", "vit", 60)],
)
def test_an_image_comes_back_but_not_from_noise(decibels, spec, model, least):
    assert decibels(spec, model=model) > least
    assert decibels(spec, model=model, defense=DROWNED) < 17


@pytest.mark.parametrize("model", ["lenet", "vit"])
def test_best_takes_a_closed_form_that_fits_with_no_rehearsal(decibels, monkeypatch, model):
    monkeypatch.setattr("fedlpl.attacks.best._merit", None)
    assert decibels("best", model=model) > 60


@pytest.mark.parametrize(("spec", "model"), [("r-gap", "lenet"), ("april", "vit")])
def test_a_closed_form_is_not_certain_of_a_noisy_message(prepared, intercepted, spec, model):
    (sent,), known = intercepted(prepared(model=model, defense="noise:scale=0.01"))
    assert not parse_attack(spec).is_certain(Intercept(sent.message, torch.Generator()), known)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.LeakyReLU, nn.ReLU])
def test_r_gap_undoes_other_activations_in_a_users_model(decibels, activation):
    def model():
        first, second = nn.Conv2d(3, 12, 3), nn.Conv2d(12, 32, 3, padding=1, bias=False)
        layers = first, activation(), second, activation(), nn.Flatten(), nn.Linear(32 * 81, 2)
        return nn.Sequential(*layers)

    assert decibels("r-gap", model=seeded(model, 0)) > 50


def test_april_reads_a_pretrained_transformer_through_its_resizing(decibels, pretrained):
    assert decibels("april", model=pretrained("vit")) > 50


@pytest.mark.parametrize(
    ("spec", "settings", "remedy"),
    [
        ("april", {"model": "lenet"}, "--model vit"),
        ("april", {"model": "vit", "batch_size": 2}, "--batch-size 1"),
        ("r-gap", {"model": "resnet20"}, "--model lenet"),
    ],
)
def test_a_closed_form_says_what_it_lacks(prepared, intercepted, spec, settings, remedy):
    (complaint,) = parse_attack(spec).unmet(intercepted(prepared(**settings))[1].granted)
    assert remedy in complaint


def test_the_spectrum_turns_white_noise_into_images_like_its_own(samples):
    images = torch.from_numpy(samples["image"].images).float()
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    drawn = Spectrum.of(images).images(noise)
    assert float(drawn.std(dim=0).mean() / images.std(dim=0).mean()) == pytest.approx(1, abs=0.1)
    assert drawn.diff().std() < drawn.std() / 2


def replied(scenario, intercepted):
    """Return what the server has of a client's first reply, what it knows, and the true image."""
    question = Question(Reconstruction(trials=range(1)), parse_attack("inverting-gradients"))
    (view,), ((sent,), known) = Frozen(scenario, question).rounds(), intercepted(scenario)
    moved = None if view.moved_statistics is None else view.moved_statistics[0]
    seen = Intercept(sent.message, torch.Generator().manual_seed(0), None, moved)
    return seen, known, scenario.data.records.take(sent.rows, CPU).inputs


def test_the_statistics_sent_are_those_of_the_true_batch_alone(prepared, intercepted):
    seen, known, true = replied(prepared(model="resnet20", batch_size=2), intercepted)
    statistics = BatchStatistics(known, seen.moved_statistics)
    own, other = statistics.misfit(torch.stack([true, known.other_records()]))
    assert statistics.layers == 21
    assert own < 1e-3 < 0.1 < other


def test_a_rehearsal_has_the_statistics_of_its_own_batch(prepared, intercepted):
    known = intercepted(prepared(model="resnet20", batch_size=2))[1]
    known.shadow(1)  # an earlier shadow must leave no trace in them
    seen, true = _shadow(known, 0, range(10))
    statistics = BatchStatistics(known, seen.moved_statistics)
    assert statistics.layers == 21
    assert statistics.misfit(true[None]) < 1e-3


@pytest.mark.parametrize(("training", "layers"), [(True, 1), (False, 0)])
def test_a_plug_in_gets_the_batchs_statistics(prepared, intercepted, training, layers):
    class Reader(CustomAttack):
        def recover(self, view):
            found.extend(view.statistics().values())
            return view.own_inputs[:1]

    def model():
        return nn.Sequential(nn.BatchNorm2d(3).train(training), nn.Flatten(), nn.Linear(363, 2))

    found, scenario = [], prepared(model=seeded(model, 0))
    seen, known, true = replied(scenario, intercepted)
    Reader().guess(seen, known)
    assert len(found) == layers
    for mean, variance in found:
        expected = torch.var_mean(true, dim=(0, 2, 3))
        torch.testing.assert_close((variance, mean), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("training", [True, False])
def test_unmix_is_not_certain_under_a_batchs_own_statistics(prepared, intercepted, training):
    def model():
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4).train(training), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(324, 2))

    seen, known, _ = replied(prepared(model=seeded(model, 0)), intercepted)
    assert parse_attack("unmix").is_certain(seen, known) != training


def test_the_statistics_alone_give_away_the_colors_that_noise_hides(prepared, intercepted):
    seen, known, true = replied(prepared(model="resnet20", defense=DROWNED), intercepted)
    attack = parse_attack("inverting-gradients:steps=40")
    blind = dataclasses.replace(seen, moved_statistics=None)
    with_them, without = (attack.guess(each, known).values for each in (seen, blind))
    error = partial(nn.functional.mse_loss, true.mean(dim=(2, 3)))
    assert error(with_them.mean(dim=(2, 3))) < error(without.mean(dim=(2, 3))) / 2


def test_whitening_finds_an_image_that_the_plain_cosine_misses(decibels):
    def model():
        layers = []
        for inputs in (3, 32, 32):
            convolution = nn.Conv2d(inputs, 32, 3, padding=1)
            layers += [convolution, nn.BatchNorm2d(32).eval(), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))

    search = partial(decibels, model=seeded(model, 0))
    whitened, plain = (search(f"inverting-gradients:steps=120,whitened={x}") for x in (True, False))
    assert whitened > 25 > plain + 3


def test_statistics_that_stay_on_the_client_are_not_read(prepared, intercepted):
    seen, known, _ = replied(prepared(model="resnet20", keep_local="batchnorm"), intercepted)
    assert BatchStatistics(known, seen.moved_statistics).layers == 0


def first_two(scenario):
    return Network(scenario.model, CPU), scenario.data.records.take(np.arange(2), CPU)


@pytest.mark.parametrize(("mode", "apart"), [("train", False), ("eval", True)])
def test_batch_norm_in_eval_mode_ties_no_records_and_sends_nothing(prepared, mode, apart):
    network, two = first_two(prepared(model="resnet20", batch_norm=mode))
    together, alone = network.module.train()(two.inputs)[:1], network.module(two.inputs[:1])
    assert torch.allclose(together, alone, atol=1e-4) == apart == (not len(network.statistics))


@pytest.mark.parametrize("model", ["lenet", "resnet20", "vit", "hf:resnet", "hf:vit"])
def test_dp_sgd_clips_each_images_own_gradient(prepared, pretrained, model):
    model = pretrained(model[3:]) if ":" in model else model
    network, two = first_two(prepared(model=model, defense="dp-sgd", batch_size=8))
    plain = torch.cat(looped(network, two, network.parameters), dim=1)
    torch.testing.assert_close(
        per_sample_gradients(network, two).norms(), plain.norm(dim=1), rtol=1e-3, atol=0
    )
    assert not len(network.statistics)


def test_a_pretrained_model_sees_images_as_it_was_trained_to(prepared, pretrained):
    from transformers import AutoModel

    scenario = prepared(model=(spec := pretrained("resnet")))
    network, two = first_two(scenario)
    pixels = nn.functional.interpolate(scenario.data.records.inputs[:2] / 255, 16, mode="bilinear")
    mean, spread = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.3, 0.4]]).view(2, 3, 1, 1)
    expected = AutoModel.from_pretrained(spec[3:])((pixels - mean) / spread).pooler_output
    found = network.module[:-1].eval()(two.inputs)
    torch.testing.assert_close(found, expected.flatten(1), rtol=1e-3, atol=1e-4)


def test_what_does_not_fit_images_is_refused(prepared, pretrained, tiny):
    for settings, words in [
        ({"model": "lenet", "batch_norm": "eval"}, "lenet has none; leave the flag out"),
        ({"model": "resnet20", "batch_norm": "eval", "defense": "ldp"}, "none under --defense"),
        ({"model": pretrained("vit"), "lora": 2}, "--lora is for texts"),
        ({"model": tiny("gpt2")}, "none of transformers' own image classifiers"),
    ]:
        with pytest.raises(InputError, match=words):
            prepared(**settings)
