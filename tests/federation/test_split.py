"""What the server of split learning does with its own layers."""

import pytest
import torch
from torch import nn

from fedlpl.federation import server

SPLIT = {"share": "activations", "setting": "split", "sensitive": "none", "clients": 2}


@pytest.mark.parametrize("defense", ["rr", "laplace"])
def test_heavy_noise_on_activations_does_not_wreck_training(simulate, defense):
    def loss(**rate):
        return simulate(rows=3000, defense=defense, **SPLIT, **rate).runs[0].learning_curve[-1].loss

    assert loss() < loss(learning_rate=0.4) / 2


def test_light_noise_keeps_the_models_rate(scenario_of):
    scenario = scenario_of(rows=3000, defense="privunit", **SPLIT)
    assert scenario.federation("privunit").protocol.learning_rate == 0.4


def test_the_servers_dropout_follows_the_seed(simulate, monkeypatch):
    def masks(seed):
        def noting(network, features, labels):
            kept.append(network.top(torch.ones_like(features[:1]))[0] == 0)
            return real(network, features, labels)

        kept = []
        monkeypatch.setattr(server, "at_the_server", noting)
        model = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 2), nn.Dropout())
        simulate(rows=2000, rounds=8, model=model, layer="1", seed=seed, **SPLIT)
        return torch.cat(kept).tolist()

    real = server.at_the_server
    assert masks(0) == masks(0) != masks(1)
