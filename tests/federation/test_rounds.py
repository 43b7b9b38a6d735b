import numpy as np
import pytest
import torch
from flwr.app import Array
from flwr.serverapp.strategy import FedAvg
from torch.testing import assert_close

from fedlpl import RunError
from fedlpl.defenses.base import Defense, NoDefense
from fedlpl.federation import rounds
from fedlpl.federation.job import Clients
from fedlpl.federation.rounds import train
from fedlpl.federation.strategy import GradientSteps
from fedlpl.federation.wire import to_array, to_tensor
from fedlpl.models.network import Network, flatten
from fedlpl.runtime.workers import LocalWorkers
from fedlpl.training.step import Protocol


def federate(scenario, defense, rounds=3):
    views, plan = [], scenario.plan
    protocol = Protocol(scenario.model, defense, plan.share, 0.1, scenario.cut, plan.split)
    clients = Clients(
        protocol, scenario.records, scenario.schedule(False), scenario.device, scenario.releases
    )
    held_out = scenario.records.take(scenario.split.held_out, scenario.device)
    return train(clients, rounds, held_out, LocalWorkers(), views.append), views


@pytest.mark.parametrize("share", ["gradients", "updates"])
def test_the_federation_equals_a_plain_pytorch_loop(scenario_of, share):
    scenario = scenario_of(rows=3000, clients=3, share=share)
    trained, views = federate(scenario, NoDefense())
    model, schedule = scenario.model, scenario.schedule(False)
    weights = flatten(model.parameters()).detach()
    for view in views:
        local = []
        for client in range(3):
            torch.nn.utils.vector_to_parameters(weights.clone(), model.parameters())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for rows in schedule.draw(client, view.number).batches:
                optimizer.zero_grad()
                logits = model(scenario.records.inputs[rows])
                torch.nn.functional.cross_entropy(logits, scenario.records.labels[rows]).backward()
                optimizer.step()
            local.append(flatten(model.parameters()).detach())
        change = weights - torch.stack(local)
        assert_close(view.messages, change / 0.1 if share == "gradients" else change)
        weights = torch.stack(local).mean(dim=0)
    assert len(views) == 3
    assert_close(trained.weights, weights)


def test_a_failing_client_is_named_with_its_round_and_cause(scenario_of):
    calls = iter(range(100))

    class Breaks(Defense):
        def protect(self, messages, generator):
            if next(calls) == 1:
                raise OSError("disk on fire")
            return messages

    with pytest.raises(RunError, match="client 0 failed in round 2: OSError: disk on fire"):
        federate(scenario_of(rows=3000, clients=1), Breaks())


@pytest.mark.parametrize(
    "tensor", [torch.rand(5), torch.arange(6).reshape(2, 3).T, torch.tensor(1.5)]
)
def test_our_arrays_are_flowers(tensor):
    assert to_array(tensor).object_id == Array(tensor.contiguous().numpy()).object_id
    assert torch.equal(to_tensor(Array(tensor.numpy()), torch.device("cpu")), tensor)


@pytest.mark.parametrize("layer", ["fc1", "fc2"])
def test_split_learning_trains_as_the_whole_model_does(scenario_of, layer):
    whole, _ = federate(scenario_of(rows=3000, clients=3, sensitive="none"), NoDefense())
    scenario = scenario_of(rows=3000, clients=3, share="activations", setting="split", layer=layer)
    split, views = federate(scenario, NoDefense())
    assert_close(split.weights, whole.weights)
    rows = np.concatenate([scenario.schedule(False).draw(c, 1).rows for c in range(3)])
    expected = scenario.model[: scenario.cut](scenario.records.inputs[rows])
    assert_close(views[0].messages, expected)


def test_batchnorm_statistics_are_averaged_like_weights(scenario_of):
    scenario = scenario_of(rows=3000, clients=3, model="tabnet", share="activations")
    _, views = federate(scenario, NoDefense())
    untrained = Network(scenario.model, scenario.device).statistics
    assert views[-1].statistics.shape == untrained.shape
    assert not torch.allclose(views[-1].statistics, untrained)


@pytest.mark.parametrize("share", ["gradients", "updates"])
def test_the_quick_average_is_flowers(scenario_of, monkeypatch, share):
    def stock(step, present):
        average = FedAvg(fraction_evaluate=0.0)
        return GradientSteps(average, step) if step else average

    scenario = scenario_of(rows=3000, clients=3, share=share, model="tabnet")
    quick, _ = federate(scenario, NoDefense(), rounds=1)  # later ones amplify the rounding
    monkeypatch.setattr(rounds, "QuickAverage", stock)
    flowers, _ = federate(scenario, NoDefense(), rounds=1)
    assert_close(quick.weights, flowers.weights)
    assert_close(quick.statistics, flowers.statistics)
