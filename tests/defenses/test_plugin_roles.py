"""Plug-ins with state for each client, on the loss, and at the server."""

import pytest
import torch

from fedlpl import InputError, check_defense

SOURCE = """
import torch
from fedlpl import CustomAggregation, CustomDefense, CustomLoss

LAST, CACHE = {}, {}

class InAGlobal(CustomDefense):
    def protect(self, messages, generator):
        LAST[messages.shape] = messages + LAST.get(messages.shape, 0) / 2
        return LAST[messages.shape]

class InItself(CustomDefense):
    _calls: int = 0
    def protect(self, messages, generator):
        self._calls += 1
        return messages / self._calls

class InADefault(CustomDefense):
    def protect(self, messages, generator, seen=[]):
        seen.append(1)
        return messages * len(seen)

class OwnNoise(CustomDefense):
    def protect(self, messages, generator):
        return messages + CACHE.setdefault("scale", 0.01) * torch.randn_like(messages)

class Counts(CustomDefense):
    def protect_with_state(self, messages, generator, state):
        state["turns"] = state.get("turns", 0) + 1
        return messages

class Decorrelates(CustomLoss):
    hide: str = "sex"
    def penalty(self, features, labels, secrets):
        secret = secrets[:, 0].float()
        return 10 * ((secret - secret.mean()) @ features / len(secret)).square().sum()

class Forgets(CustomLoss):
    def penalty(self, features, labels, secrets):
        return features

class Median(CustomAggregation):
    def aggregate(self, messages, generator):
        return messages.median(dim=0).values

class Keeps(CustomAggregation):
    def aggregate(self, messages, generator):
        return messages
"""
SMALL = {"rows": 1000, "clients": 3, "rounds": 4, "sensitive": "none"}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (file := tmp_path_factory.mktemp("roles") / "roles.py").write_text(SOURCE)
    return file


@pytest.fixture
def feedback(root):
    return f"{root}/strategies/error_feedback.py:ErrorFeedback"


def test_each_client_owes_just_what_it_has_not_sent(scenario_of, federate, feedback):
    job, trained, views = federate(scenario_of(**SMALL, defense=feedback))
    network = job.protocol.network(torch.device("cpu"))
    for client, state in enumerate(trained.states):
        owed = 0
        for view in views:
            network.load(view.weights)
            batch = job.clients.records.subset(job.schedule.draw(client, view.number).rows)
            owed = owed + network.gradient(network.loss(batch) / 32) - view.messages[client]
        (residual,) = state.values()
        assert torch.allclose(residual, owed, atol=1e-6)
        assert residual.any()


def test_shadows_and_probes_have_states_of_their_own(simulate, feedback):
    settings = {"rows": 8000, "clients": 3, "rounds": 10, "game": "natural", "defense": feedback}
    alone = simulate(**settings, sensitive="none").runs[0]
    (attacked,) = simulate(**settings, sensitive="sex", probes=30).runs
    assert attacked.model_sha256 == alone.model_sha256
    assert attacked.whole_run[0].verdict == "leaks"


def test_the_example_keeps_the_contract(feedback):
    assert check_defense(feedback) == ["gradients", "updates", "inference", "split"]


@pytest.mark.parametrize(
    ("name", "where"), [("InAGlobal", "LAST"), ("InItself", "_calls"), ("InADefault", "defaults")]
)
def test_hidden_state_is_refused_with_the_way_to_declare_it(scenario_of, own, name, where):
    for attempt in (check_defense, lambda spec: scenario_of(**SMALL, defense=spec)):
        with pytest.raises(InputError, match=f"{where}.*protect_with_state"):
            attempt(f"{own}:{name}")


def test_noise_of_its_own_is_no_state(simulate, own):
    assert len(simulate(**SMALL, defense=f"{own}:OwnNoise").runs) == 1


def test_a_penalty_changes_what_is_learned(scenario_of, federate, own):
    def gap(spec):
        job, trained, _ = federate(scenario_of(**SMALL | {"rounds": 40}, defense=spec))
        network = job.protocol.network(torch.device("cpu"))
        network.load(trained.weights)
        with network.predicting():
            features = network.encode(job.data.records)[0]
        women = torch.tensor((job.data.dataset.table["sex"] == "Female").to_numpy())
        return features[women].mean(dim=0).dist(features[~women].mean(dim=0))

    assert gap(f"{own}:Decorrelates") < gap("none") / 3
    assert "gradients" in check_defense(f"{own}:Decorrelates")
    with pytest.raises(InputError, match="voids the clipping"):
        scenario_of(**SMALL, defense=f"{own}:Decorrelates+dp-sgd")


@pytest.mark.parametrize("share", ["gradients", "updates"])
def test_the_server_steps_along_what_aggregate_returns(scenario_of, federate, own, share):
    job, _, views = federate(scenario_of(**SMALL, share=share, defense=f"{own}:Median"))
    for view in views:
        median = view.messages.median(dim=0).values * (0.4 / job.protocol.scale)
        assert torch.allclose(view.weights - view.next_weights, median, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("Counts", "only tensors"), ("Forgets", "penalty returned"), ("Keeps", "aggregate returned")],
)
def test_a_broken_hook_is_named_before_the_run(scenario_of, own, name, fault):
    with pytest.raises(InputError, match=fault):
        scenario_of(**SMALL, defense=f"{own}:{name}")
