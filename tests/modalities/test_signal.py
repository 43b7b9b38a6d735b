"""Signals and volumes: the model learns them, the scores are right, and the attacks find leaks."""

import base64
import dataclasses
import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from fedlpl import Study
from fedlpl.attacks.registry import parse_attack
from fedlpl.commands.simulate import simulate
from fedlpl.core import Question
from fedlpl.games.registry import game_played_by
from fedlpl.modalities.base import Paired
from fedlpl.modalities.registry import MODALITIES
from fedlpl.modalities.spaces import Signals
from fedlpl.models.grad_samplers import looped, per_sample_gradients
from fedlpl.models.network import Network, seeded
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Frozen

SIGNAL = MODALITIES["signal"]
CPU = torch.device("cpu")
SHAPES = [(40,), (3, 50), (50, 3), (20, 20), (2, 9, 30), (7, 8, 9), (6, 6, 6, 2), (2, 2, 3, 3, 3)]


def headline(scored, own, dataset, game, attack):
    source = Frozen(prepare(own, dataset=dataset), Question(game, attack))
    return next(iter(scored(source, game, attack).values()))


def study(**settings):
    usual = {"sensitive": "none", "defense": "none", "clients": 2, "probes": 0}
    return Study(engine="local", device="cpu", **usual | settings)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def with_signals(samples, signals, labels):
    table = pd.DataFrame({"income": pd.Categorical(labels)})
    return dataclasses.replace(samples["signal"], table=table, signals=signals.astype(np.float32))


def bursts(shape, long_axis):
    """Noise with a burst at a random place along one axis. Its frequency is the label."""
    rng = np.random.default_rng(0)
    labels, length = rng.integers(2, size=900), shape[long_axis]
    offsets = np.arange(length) - rng.integers(length // 4, length - length // 4, (900, 1))
    waves = np.cos(offsets * (0.3 + 2 * labels[:, None])) * (abs(offsets) <= length // 4)
    along = [length if axis == long_axis else 1 for axis in range(len(shape))]
    return 0.3 * rng.normal(size=(900, *shape)) + waves.reshape(900, *along), labels


@pytest.mark.parametrize(
    ("shape", "long_axis", "scale", "offset"),
    [
        ((3, 64), 1, 1e-6, 0),
        ((64, 3), 0, np.array([1e-3, 1, 1e4]), np.array([5, -40, 0])),
        ((6, 6, 12), 2, 300, 1000),
    ],
)
def test_signalnet_learns_in_any_layout_and_at_any_scale(
    shape, long_axis, scale, offset, samples, federate
):
    signals, labels = bursts(shape, long_axis)
    dataset = with_signals(samples, signals * scale + offset, labels)
    scenario = prepare(study(rounds=40), dataset=dataset)
    network = Network(scenario.model, CPU)
    network.load(federate(scenario)[2][-1].next_weights)
    assert network.evaluate(scenario.data.records.subset(scenario.data.split.held_out))[0] > 0.9


@pytest.mark.parametrize("steps_first", [True, False])
def test_each_channel_gets_its_own_scale_though_there_are_more_than_steps(steps_first):
    plain = noise(400, 10, 40)
    records = plain * 10 ** (2 * noise(40)) + 3 * 10 ** (2 * noise(40))
    plain, records = (x if steps_first else x.mT for x in (plain, records))
    torch.testing.assert_close(Signals.of(records).standardized(records), plain, atol=0.2, rtol=0)


def test_the_scale_comes_from_the_attackers_rows_alone(samples):
    dataset = samples["signal"]
    scenario = prepare(study(), dataset=dataset)
    own = scenario.data.split.attacker
    spread, mean = torch.std_mean(scenario.data.records.inputs[own], (0, 2))
    torch.testing.assert_close(spread, torch.ones(3), atol=1e-3, rtol=0)
    torch.testing.assert_close(mean, torch.zeros(3), atol=1e-3, rtol=0)
    others = 7 * dataset.signals
    others[own] = dataset.signals[own]
    again = prepare(study(), dataset=dataclasses.replace(dataset, signals=others))
    assert torch.equal(again.data.records.inputs[own], scenario.data.records.inputs[own])


def test_a_users_model_gets_the_array_as_it_is(samples):
    model = nn.Sequential(nn.Conv1d(3, 2, 32), nn.Flatten())
    scenario = prepare(study(model=model), dataset=samples["signal"])
    given = scenario.data.records.take(np.arange(1200), CPU).inputs
    assert np.array_equal(given.numpy(), samples["signal"].signals)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_has_exact_gradients_a_control_and_a_picture(shape, samples):
    dataset = with_signals(samples, noise(200, *shape).numpy(), np.arange(200) % 2)
    scenario = prepare(study(batch_size=4), dataset=dataset)
    network, batch = Network(scenario.model, CPU), scenario.data.records.take(np.arange(6), CPU)
    found = per_sample_gradients(network, batch)
    assert found.complete
    alone = torch.cat(looped(network, batch, network.parameters), dim=1)
    torch.testing.assert_close(found.mix(torch.eye(6)), alone, rtol=1e-3, atol=1e-5)

    holds = torch.arange(200) % 2
    planted = SIGNAL.planted(scenario.data.records.inputs, holds)
    assert torch.equal(planted.flatten(1)[:, -1] > 0, holds == 1)
    assert torch.equal(planted.flatten(1)[:, 0], scenario.data.records.inputs.flatten(1)[:, 0])

    space, true = Signals.of(scenario.data.records.inputs), batch.inputs[:2]
    guessed = torch.stack([true[0], batch.inputs[2]])
    right, wrong = SIGNAL.example(space, None, Paired(true, guessed, None)).images
    assert (right.recovered, right.psnr) == (right.true, 100)
    assert wrong.recovered != wrong.true
    assert Image.open(io.BytesIO(base64.b64decode(right.true))).width == 320


def test_scores_are_the_known_ones_whatever_the_units():
    phases = torch.arange(64) * math.pi / 8
    sine, cosine = (torch.stack([x, 1000 * x + 50], dim=1) for x in (phases.sin(), phases.cos()))
    space = Signals.of(torch.stack([sine, cosine]))
    guesses = torch.stack([sine, cosine, (sine + space.mean) / 2, 2 * space.mean - sine])
    scores = SIGNAL.recovery(space, Paired(sine.expand(4, -1, -1), guesses, None), {})
    assert scores["correlation"].tolist() == pytest.approx([1, 0, 1, -1], abs=1e-5)
    # The range is 2, and the mean squared errors are 1, 1/8 and 2.
    expected = [100, *(10 * math.log10(4 / error) for error in (1, 1 / 8, 2))]
    assert scores["psnr"].tolist() == pytest.approx(expected, abs=1e-3)
    assert scores["exact_signals"].tolist() == [True, False, False, False]


def test_a_constant_channel_stays_finite():
    records = noise(20, 2, 16).index_fill(1, torch.tensor([0]), 0.1)
    space = Signals.of(records)
    assert space.standardized(records)[:, 0].abs().max() < 1e-6
    scores = SIGNAL.recovery(space, Paired(records[:5], records[5:10], None), {})
    assert all(values.isfinite().all() for values in scores.values())


def test_a_secret_in_the_signal_leaks_and_one_outside_it_does_not(samples):
    coins = pd.Categorical(np.random.default_rng(0).choice(["heads", "tails"], 1200))
    dataset = samples["signal"]
    dataset = dataclasses.replace(dataset, table=dataset.table.assign(coin=coins))
    settings = {"sensitive": "sex,coin", "clients": 4, "rounds": 30, "batch_size": 16}
    (run,) = simulate(prepare(study(**settings), dataset=dataset)).runs
    sex, coin = run.leakage
    assert (sex.verdict, coin.verdict) == ("leaks", "not shown")
    assert sex.auc > 0.9


class Scaling(nn.Module):
    """A model that takes the leads in their own units."""

    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(96, 100), nn.Linear(100, 2)
        self.register_buffer("mean", torch.tensor([[0.0], [-4], [2000]]))
        self.register_buffer("spread", torch.tensor([[1e-3], [1], [500]]))

    def forward(self, leads):
        return self.output(self.hidden(((leads - self.mean) / self.spread).flatten(1)).relu())


@pytest.mark.parametrize(
    ("spec", "model"),
    [
        ("inverting-gradients:steps=80", "signalnet"),
        ("inverting-gradients:steps=80", Scaling),
        ("idlg:steps=40,restarts=1", Scaling),
        ("decoder:steps=80", "signalnet"),
        ("decoder:steps=80", Scaling),
        ("analytic", "mlp"),
        ("trap-weights", "mlp"),
        ("imprint", "signalnet"),
    ],
)
def test_a_signal_is_rebuilt_from_its_message_and_not_from_noise(spec, model, samples, scored):
    attack = parse_attack(spec)
    game = game_played_by(attack.finds)(trials=range(3))
    model = model if isinstance(model, str) else seeded(model, 0)
    settings = {"model": model, "batch_size": 1, "game": "natural"}
    if "activations" in attack.needs:
        settings |= {"share": "activations", "game": "record", "batch_size": 4}
        settings |= {"layer": "conv1"} if model == "signalnet" else {}

    def correlation(defense):
        return headline(scored, study(defense=defense, **settings), samples["signal"], game, attack)

    plain, drowned = correlation("none"), correlation("noise:scale=1000")
    assert (plain.verdict, drowned.verdict) == ("leaks", "not shown")
    assert plain.score > 0.8


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.output = nn.Linear(3, 8), nn.Linear(8, 2)
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, steps):
        return self.output(self.lstm(self.embed(steps))[0].mean(dim=1))


@pytest.mark.parametrize(
    ("shape", "model", "layer"),
    [
        ((200, 3), "signalnet", "conv1"),
        ((200, 3), Recurrent, "embed"),
        ((8, 9, 10), "signalnet", "conv1"),
    ],
)
def test_maps_give_back_a_record_too_large_for_a_dense_decoder(
    shape, model, layer, samples, scored
):
    dataset = with_signals(samples, noise(400, *shape).numpy(), np.arange(400) % 2)
    model = model if isinstance(model, str) else seeded(model, 0)
    own = study(model=model, layer=layer, share="activations", game="record", batch_size=4)
    attack = parse_attack("decoder:steps=100")
    score = headline(scored, own, dataset, game_played_by("records")(trials=range(3)), attack)
    assert score.baseline < 0.1
    assert score.score > 0.8
