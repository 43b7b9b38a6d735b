"""Which studies take a GPU, what it then holds, and what crosses to it."""

import gc
import pickle
from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import Array
from torch import nn

import fedlpl
from fedlpl.commands import simulate as workflow
from fedlpl.commands.attack import open_trace
from fedlpl.commands.runner import Outcome, Runner
from fedlpl.config.attack import AttackSettings
from fedlpl.config.optimizers import Optimizer
from fedlpl.federation.wire import Replies, to_array
from fedlpl.models import copies
from fedlpl.models.custom import in_one_piece
from fedlpl.models.network import Network, Records, flatten, seeded
from fedlpl.preparation import fingerprints
from fedlpl.preparation.prepare import prepare
from fedlpl.results.simulation import CurvePoint
from fedlpl.runtime.cluster import Seat
from fedlpl.runtime.devices import CPU
from fedlpl.runtime.tasks import RayTasks, Tasks
from fedlpl.sources.app.model import AppModel
from fedlpl.training.surrogate import LocalTraining, SurrogateClient

SMALL = {"rows": 600, "clients": 3, "rounds": 3, "sensitive": "none", "batch_size": 8}
WIDTH = 1009
BACKBONED = f"{__file__}:backboned"


def backboned(input_shape, classes):
    """A million frozen weights, and a few that train."""
    backbone = nn.Sequential(nn.Linear(input_shape[0], WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    head = nn.Linear(WIDTH, 4), nn.ReLU(), nn.Linear(4, classes)
    return nn.Sequential(backbone.requires_grad_(False), *head)


@pytest.mark.parametrize(
    ("device", "model", "takes_it"),
    [
        ("auto", "mlp", False),
        ("cuda", "mlp", True),
        ("auto", BACKBONED, True),
        ("cpu", BACKBONED, False),
    ],
)
def test_auto_takes_a_gpu_only_for_a_large_model(gpu, simulate, device, model, takes_it):
    with gpu.pretended() as pretend:
        simulate(**SMALL, device=device, model=model)
    assert bool(pretend.sent) == takes_it


def test_auto_takes_it_for_images_and_not_for_a_small_app(gpu, samples, recorded_app):
    app = recorded_app(clients=3, rounds=1, opened=False) | {"probes": 0}
    with gpu.pretended():
        study = fedlpl.Study(sensitive="none", clients=2, model="lenet", defense="none")
        assert prepare(study, dataset=samples["image"]).device == gpu.DEVICE
        assert open_trace(AttackSettings(**app)).device == CPU


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({"device": "auto", "workers": 1}, ["cpu"]),
        ({"device": "cuda", "workers": 1}, ["cuda"]),
        ({"device": "auto", "model": BACKBONED, "ray_address": "127.0.0.1:1"}, ["auto"]),
        ({"device": "auto", "model": BACKBONED}, []),  # on the one card, in this process
    ],
)
def test_workers_are_asked_for_the_same(gpu, scenario_of, monkeypatch, settings, asked):
    seen = []
    monkeypatch.setattr(workflow, "measure_system", lambda *_: None)
    monkeypatch.setattr(workflow, "start_workers", lambda *x, **_: nullcontext(seen.append(x[3])))
    with gpu.pretended():
        workflow.simulate(scenario_of(**SMALL | settings, engine="ray"))
    assert seen == asked


def test_a_key_in_the_cache_follows_the_device_that_is_used(gpu, scenario_of):
    def key(device, **settings):
        prepared = scenario_of(**SMALL, device=device, **settings)
        return fingerprints.TaskKeys(prepared).of(prepared.study)

    small, large = key("auto"), key("auto", model=BACKBONED)
    with gpu.pretended():
        assert small == key("auto") == key("cpu") != key("cuda")
        assert large == key("cpu", model=BACKBONED) != key("auto", model=BACKBONED)


def test_nor_are_a_traces_attacks_taken_from_another_device(gpu, simulate, tmp_path, monkeypatch):
    simulate(**SMALL, keep_trace=True, out=tmp_path / "run")
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(cache := tmp_path / "cache"))
    # As under auto, where the settings do not tell the devices apart.
    monkeypatch.setattr("fedlpl.sources.live.Simulation.identity", lambda _: {"sources": ""})
    kept = []
    for device in ("cpu", "cpu", "cuda"):
        with gpu.pretended():
            fedlpl.attack(tmp_path / "run", attack="labels", trials=1, effort=0.02, device=device)
        kept.append(sum(path.is_file() for path in cache.rglob("*")))
    assert kept[0] == kept[1] < kept[2]


def test_nor_a_clusters_runs_once_it_has_gpus(monkeypatch):
    monkeypatch.setattr("ray.put", lambda value: value)
    monkeypatch.setattr(RayTasks, "map", Tasks.map)
    point, computed = CurvePoint(round=1, accuracy=1, loss=0), []
    for gpus in (0, 0, 1):
        runner = Runner(RayTasks(None, "auto", lambda n=gpus: [Seat("node", 1, n)], private=False))
        runner.outcomes(lambda _, job: job, Outcome[CurvePoint], [("a cluster's job", point)])
        computed.append(runner.computed)
    assert computed == [1, 0, 1]


def test_a_frozen_backbone_goes_to_the_card_once(gpu, scenario_of):
    settings = {"sensitive": "sex", "defense": ["none", "dp-sgd"], "probes": 10, "effort": 0.02}
    with gpu.pretended() as pretend:
        prepared = scenario_of(**SMALL | settings, model=BACKBONED, device="cuda")
        workflow.simulate(prepared)
        one, other = (Network(prepared.model, gpu.DEVICE).module.buffers() for _ in range(2))
        assert all(x is y and gpu.on_device(x) for x, y in zip(one, other, strict=True))
    assert pretend.sent.count(WIDTH**2) == 1
    held = len(copies._MOVED)
    del prepared
    gc.collect()
    assert len(copies._MOVED) <= held - 4


def test_so_does_an_apps_whose_clients_train_there_as_on_the_cpu(gpu):
    model = seeded(lambda: nn.Sequential(backboned((3,), 2), nn.BatchNorm1d(2)), 0)
    shared = {name: x for name, x in model.named_parameters() if x.requires_grad}
    training = LocalTraining(
        lambda own, x: own(x), Optimizer(), 0.1, batch_size=4, sampler=(1.0, 2.0)
    )
    kept = [{"1.running_var": torch.ones(2)}]
    client = SurrogateClient(model, training, [*shared], ["1.running_mean"], kept)
    records = Records(torch.arange(24.0).view(8, 3).sin(), torch.arange(8) % 2)
    weights = flatten(shared.values()).detach()
    with gpu.pretended() as pretend:
        there = replace(client, device=gpu.DEVICE, frozen=["0.0.2.weight"]).updates(
            weights, [records] * 3
        )
    assert pretend.sent.count(WIDTH**2) == 1
    assert there.any()
    torch.testing.assert_close(there, client.updates(weights, [records] * 3))


class Taught(nn.Module):
    """Its pass moves one of its frozen layers."""

    def __init__(self):
        super().__init__()
        self.still, self.teacher = (nn.Linear(8, 8, bias=False).requires_grad_(False) for _ in "ab")
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        self.teacher.weight.data.mul_(0.9)
        return self.head(self.teacher(self.still(x)))


def test_copies_share_no_weight_that_a_pass_changes():
    raw, sample = seeded(Taught, 0), Records(torch.eye(12, 8), torch.arange(12) % 2)
    readable, ending = in_one_piece(nn.Sequential(OrderedDict(model=raw)), sample, 2, [])
    assert AppModel(raw, readable, None, ending, 2, [{}], [], CPU).frozen == ["still.weight"]
    one, other = (Network(readable, CPU).module.buffers() for _ in range(2))
    assert [x is y for x, y in zip(one, other, strict=True)] == [True, False]


def test_a_language_models_goes_there_once(gpu, samples, tiny):
    own = {"model": tiny("gpt2"), "lora": 2, "text": "note", "defense": "none", "clients": 2}
    model = prepare(fedlpl.Study(**own), dataset=samples["text"]).model
    with gpu.pretended() as pretend:
        for _ in range(3):
            network = Network(model, gpu.DEVICE)
    assert sum(pretend.sent) == sum(x.numel() for x in model.buffers()) + 3 * len(network.weights)


@pytest.mark.parametrize("settings", [{}, {"share": "updates", "weighting": "size"}], ids=str)
def test_in_one_process_messages_stay_on_the_device(gpu, scenario_of, federate, settings):
    def crossing(rounds):
        with gpu.pretended() as pretend:
            prepared = scenario_of(**SMALL | settings | {"rounds": rounds}, device="cuda")
            weights = federate(prepared)[1].weights.cpu()
        return sum(size >= len(weights) for size in (*pretend.sent, *pretend.fetched)), weights

    (few, weights), (many, _) = crossing(3), crossing(8)
    assert few == many
    torch.testing.assert_close(weights, federate(scenario_of(**SMALL | settings))[1].weights)


def test_a_message_that_leaves_the_process_is_flowers_own(gpu):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    with gpu.pretended():
        tensor = torch.tensor(values, device=gpu.DEVICE)
        held, replies = to_array(tensor), pickle.loads(pickle.dumps(Replies({"x": tensor}, 1)))
        tensor.zero_()
        assert pickle.loads(pickle.dumps(held)) == Array(values)
        assert held.deflate() == Array(values).deflate()
    assert (type(replies.arrays["x"]), replies.arrays["x"].tolist()) == (
        np.ndarray,
        values.tolist(),
    )
