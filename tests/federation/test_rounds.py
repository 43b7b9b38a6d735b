from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import Array
from flwr.serverapp.strategy import FedAvg
from torch.testing import assert_close

from fedlpl import RunError, Study
from fedlpl.defenses.base import MessageDefense
from fedlpl.defenses.chain import Chain
from fedlpl.federation import rounds
from fedlpl.federation.server import GradientSteps
from fedlpl.federation.wire import to_array, to_tensor
from fedlpl.models.network import Network, flatten
from fedlpl.preparation.prepare import prepare


@pytest.fixture
def train(scenario_of, federate):
    """Three rounds with nothing staged."""

    def run(defense=None, **settings):
        usual = {"rows": 3000, "clients": 3, "rounds": 3, "learning_rate": 0.1}
        scenario = scenario_of(**usual | settings).unstaged()
        if defense:
            scenario = replace(scenario, defenses={"own": Chain((defense,))})
        return scenario, *federate(scenario)[1:]

    return run


@pytest.mark.parametrize("share", ["gradients", "updates"])
def test_the_federation_equals_a_plain_pytorch_loop(train, share):
    scenario, trained, views = train(share=share)
    model, schedule = scenario.model, scenario.truth.schedule
    weights = flatten(model.parameters()).detach()
    for view in views:
        local = []
        for client in range(3):
            torch.nn.utils.vector_to_parameters(weights.clone(), model.parameters())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for rows in schedule.draw(client, view.number).batches:
                optimizer.zero_grad()
                logits = model(scenario.data.records.inputs[rows])
                torch.nn.functional.cross_entropy(
                    logits, scenario.data.records.labels[rows]
                ).backward()
                optimizer.step()
            local.append(flatten(model.parameters()).detach())
        change = weights - torch.stack(local)
        assert_close(view.messages, change / 0.1 if share == "gradients" else change)
        weights = torch.stack(local).mean(dim=0)
    assert len(views) == 3
    assert_close(trained.weights, weights)


def test_a_failing_client_is_named_with_its_round_and_cause(train):
    calls = iter(range(100))

    class Breaks(MessageDefense):
        def protect(self, messages, generator):
            if next(calls) == 1:
                raise OSError("disk on fire")
            return messages

    with pytest.raises(RunError, match="client 0 failed in round 2: OSError: disk on fire"):
        train(Breaks(), clients=1)


@pytest.mark.parametrize(
    "tensor", [torch.rand(5), torch.arange(6).reshape(2, 3).T, torch.tensor(1.5)]
)
def test_our_arrays_are_flowers(tensor):
    assert to_array(tensor).object_id == Array(tensor.contiguous().numpy()).object_id
    assert torch.equal(to_tensor(Array(tensor.numpy()), torch.device("cpu")), tensor)


@pytest.mark.parametrize("layer", ["fc1", "fc2"])
def test_split_learning_trains_as_the_whole_model_does(train, layer):
    _, whole, _ = train(sensitive="none")
    scenario, split, views = train(share="activations", setting="split", layer=layer)
    assert_close(split.weights, whole.weights)
    rows = np.concatenate([scenario.truth.schedule.draw(c, 1).rows for c in range(3)])
    expected = scenario.model[: scenario.cut](scenario.data.records.inputs[rows])
    assert_close(views[0].messages, expected)


def test_batchnorm_statistics_are_averaged_like_weights(train):
    scenario, _, views = train(model="tabnet", share="activations")
    untrained = Network(scenario.model, scenario.device).statistics
    assert views[-1].statistics.shape == untrained.shape
    assert not torch.allclose(views[-1].statistics, untrained)


@pytest.mark.parametrize("share", ["gradients", "updates"])
def test_the_quick_average_is_flowers(train, monkeypatch, share):
    def stock(step, present, shares):
        average = FedAvg(fraction_evaluate=0.0)
        return GradientSteps(average, step) if step else average

    _, quick, _ = train(share=share, model="tabnet", rounds=1)  # later ones amplify the rounding
    monkeypatch.setattr(rounds, "QuickAverage", stock)
    _, flowers, _ = train(share=share, model="tabnet", rounds=1)
    assert_close(quick.weights, flowers.weights)
    assert_close(quick.statistics, flowers.statistics)


@pytest.mark.parametrize(
    ("given", "share"),
    [
        ({}, 0.1),
        ({"average": 0}, 0),
        ({"average": 0.5, "learning_rate": 0.01}, 0.5),
        ({"learning_rate": 0.05}, 0),
        ({"optimizer": "sgd"}, 0),
        ({"strategy": "fedadam"}, 0),
        ({"defense": "narrow"}, 0),
        ({"model": "mlp"}, 0),
    ],
)
def test_only_cnn256s_own_recipe_averages_its_last_weights(pictured, given, share):
    prepared = pictured(**given)
    assert prepared.federation(*prepared.defenses).average == share


def test_the_mean_of_the_last_weights_changes_no_message(pictured, federate):
    usual, plain = (federate(pictured(rounds=20, average=x))[2] for x in (None, 0))
    assert all(
        torch.allclose(x.messages, y.messages, atol=1e-5) for x, y in zip(usual, plain, strict=True)
    )
    mean = (plain[-2].next_weights + plain[-1].next_weights) / 2
    assert torch.allclose(usual[-1].next_weights, mean, atol=1e-6)
    assert not torch.allclose(plain[-1].next_weights, mean, atol=1e-4)
    assert [view.average is None for view in usual] == [True] * 18 + [False] * 2


@pytest.fixture
def pictured(samples):
    def make(**given):
        usual = {"model": "cnn256", "defense": "none", "sensitive": "none", "probes": 0}
        usual |= {"clients": 2, "batch_size": 4, "engine": "local", "device": "cpu"}
        return prepare(Study(**usual | given), dataset=samples["image"])

    return make
