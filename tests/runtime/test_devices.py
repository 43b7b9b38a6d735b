"""Whole runs on a device other than the host's: a pretend one, and a GPU if there is one."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

from fedlpl import RunError
from fedlpl.attacks.property.knowledge import Pool
from fedlpl.commands import simulate as pipeline
from fedlpl.defenses.heuristics import Sign
from fedlpl.models import stack
from fedlpl.models.catalog import build_model, layer_names
from fedlpl.models.custom import Needs, adopt
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Network, Records, seeded
from fedlpl.runtime.devices import full_precision

EITHER = pytest.mark.parametrize(
    "device", ["pretend", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
CPU = torch.device("cpu")
TABLE = Records(
    torch.randn(12, 12, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 2
)


@pytest.fixture
def device(request, gpu):
    """A context that yields the device."""

    @contextmanager
    def pretend():
        with gpu.pretended():
            yield gpu.DEVICE

    real = getattr(request, "param", None) == "cuda"
    return (lambda: nullcontext(torch.device("cuda"))) if real else pretend


@pytest.fixture
def on_device(scenario_of, device):

    def run(**settings):
        small = {"rows": 600, "clients": 2, "rounds": 2, "sensitive": "sex", "batch_size": 8}
        with device():
            return pipeline.simulate(scenario_of(**small | settings, effort=0.05, device="cuda"))

    return run


RECORDS = {"share": "activations", "witness": "skip", "attacker": "forest"}


@EITHER
@pytest.mark.parametrize(
    "settings",
    [
        {"defense": ["none", "dp-sgd", "ldp", "topk+qsgd", "sign+noise", "privunit", "duchi"]},
        {"defense": ["secagg", "central-dp", "laplace", "rr"], "observer": "participant"},
        {"defense": ["dp-sgd", "dropout+maxent:hide=sex"], "share": "updates", "local_steps": 2},
        {"defense": ["grad:hide=sex", "ml-arl:hide=sex"], "active": 0.5},
        {"defense": "dp-sgd", "model": "tabnet", "game": "natural"},
        {"defense": ["leace:hide=sex", "ceb", "focal:hide=race"], **RECORDS},
        {"defense": "ldp", "setting": "split", **RECORDS},
        {"defense": "none", "game": "record", "witness": "skip", "attacker": "forest"},
        {"defense": ["secagg", "none"], "probes": 10, "weighting": "size", "strategy": "fedadam"}
        | {"optimizer": "adam", "task": "age", "objective": "regression"},
        {"defense": "distributed-dp", "share": "updates", "local_epochs": 1, "optimizer": "adamw"}
        | {"keep_local": "output", "task": "income,noise", "objective": "multilabel"},
    ],
    ids=str,
)
def test_no_tensor_strays_to_the_host(on_device, settings):
    specs = [settings["defense"]] if isinstance(settings["defense"], str) else settings["defense"]
    assert [run.defense for run in on_device(**settings).runs if run.accuracy > 0] == specs


@pytest.mark.parametrize(
    "careless",
    [
        lambda self, rows, generator: rows + torch.ones(rows.shape),
        lambda self, rows, generator: torch.from_numpy(rows.numpy()).to(rows),
        lambda self, rows, generator: rows.normal_(generator=torch.Generator()),
    ],
)
def test_a_stray_one_would_be_caught(on_device, monkeypatch, careless):
    monkeypatch.setattr(Sign, "protect", careless)
    with pytest.raises(RunError, match="StrayTensorError"):
        on_device(defense="sign")


EARLIER = torch.ones(3)
REFUSED = {
    "made before": lambda there: there + EARLIER,
    "made from one that was": lambda there: there + EARLIER.clone(),
    "unpickled": lambda there: there + pickle.loads(pickle.dumps(EARLIER)),
    "from a list": lambda there: there + torch.as_tensor([1.0, 2, 3]),
    "fetched by name": lambda there: there + there.to("cpu"),
    "a sum on the device": lambda there: EARLIER * there.sum(),
    "a sum for NumPy": lambda there: there.sum().numpy(),
    "indexed from the device": lambda there: EARLIER[there.long()],
    "put by index": lambda there: there.__setitem__(torch.arange(3), EARLIER),
    "a gradient": lambda there: torch.autograd.grad(there.requires_grad_().sum(), there)[0].numpy(),
    "in vmap": lambda there: torch.vmap(lambda x: x * EARLIER)(there[None]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_pretend_device_refuses_on_any_thread(gpu, name):
    with gpu.pretended() as pretend, ThreadPoolExecutor(1) as pool:
        there = torch.ones(3, device=gpu.DEVICE)
        assert gpu.on_device(there[torch.arange(3)] * EARLIER.sum() + EARLIER.to(there))
        with pytest.raises(gpu.StrayTensorError):
            REFUSED[name](there)
        with pytest.raises(gpu.StrayTensorError):
            pool.submit(REFUSED[name], there).result()
        pretend.refused.clear()


@pytest.mark.parametrize("where", [(Sign, "protect"), (Pool, "draw")])
def test_running_out_of_memory_names_what_to_change(simulate, monkeypatch, where):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    emptied = []
    monkeypatch.setattr(*where, full)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with pytest.raises(RunError, match="GPU ran out of memory; lower --workers or --batch-size"):
        simulate(rows=1000, clients=2, rounds=2, sensitive="sex", defense="sign")
    assert emptied


class Asking(nn.Module):
    """Asks where its weights are, which a trace would answer once and for all."""

    def __init__(self, extra):
        super().__init__()
        self.first, self.head, self.extra = nn.Linear(12, 8), nn.Linear(8, 2), extra
        self.register_buffer("scale", torch.full((8,), 2.0))

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.head(hidden + self.extra(self, hidden, next(self.parameters()).device))


def both_gradients(model, device):
    """Return the gradient on the CPU and that on the device, after a journey as to a worker."""
    here, model = Network(model, CPU), pickle.loads(cloudpickle.dumps(model))
    with device() as there, full_precision():
        network = Network(model, there)
        found = network.gradient(network.loss(TABLE.take(np.arange(12), there))).cpu()
    return found, here.gradient(here.loss(TABLE))


@EITHER
@pytest.mark.parametrize(
    "extra",
    [
        lambda net, x, device: x.to(device),
        lambda net, x, device: x.to(device=net.scale.device) * net.scale.sqrt(),
        lambda net, x, device: torch.ones((x.size(0), 8), device=device),
        lambda net, x, device: torch.ones((x.size(0), 8)).to(device),
        lambda net, x, device: torch.arange(x.size(1)) * torch.arange(8, device=device),
    ],
)
def test_a_traced_model_follows_its_inputs_to_the_device(device, extra):
    model, _ = adopt(seeded(lambda: Asking(extra), 0), TABLE, Needs(2))
    assert layer_names(model)[:2] == ("first", "relu")
    torch.testing.assert_close(*both_gradients(model, device))


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(x.view(-1, 3, 4))[0][:, -1])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_recurrent_layers_weights_stay_in_the_networks_vector(monkeypatch, gpu, where):
    model, _ = adopt(seeded(Flattening, 0), TABLE, Needs(2))
    if where == "cpu":
        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", gpu.flatten_as_cudnn_does)
    network = Network(pickle.loads(cloudpickle.dumps(model)), torch.device(where))
    assert per_sample_gradients(network, TABLE.take(np.arange(12), network.device)).complete
    network.outputs(TABLE)
    network.load(torch.zeros_like(network.weights))
    assert not any(weight.any() for weight in network.parameters)


@pytest.fixture(params=["the older switch", "the newer one"])
def tf32(request):
    """As a user's file may ask for it."""
    with full_precision():  # which puts all back afterwards
        if request.param == "the older switch":
            torch.set_float32_matmul_precision("high")
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        yield


@EITHER
def test_clients_are_stacked_though_tf32_is_on(device, gpu, tf32):
    model = seeded(lambda: build_model("mlp", (12,), 2, per_record=True), 0)
    with device() as there:
        network = Network(model, there)
        assert stack.stack_of(network, TABLE)
        if there == gpu.DEVICE:
            assert not stack._agrees.__wrapped__(stack.Stack(network), network, TABLE)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_run_is_at_full_precision_whatever_was_asked_for(on_device, tf32):
    assert on_device().runs[0].accuracy > 0
    with full_precision():
        assert not torch.backends.cudnn.allow_tf32


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_gpu_trains_and_attacks_as_the_cpu_does(simulate, engine):
    if engine == "ray":
        pytest.importorskip("ray")
    study = {"rows": 8000, "sensitive": "sex", "probes": 40, "clients": 4}
    study |= {"workers": 2} if engine == "ray" else {}
    (ours,), (theirs,) = (
        simulate(**study, **where).runs for where in ({"device": "cuda", "engine": engine}, {})
    )
    assert ours.accuracy == pytest.approx(theirs.accuracy, abs=0.005)
    for found, expected in ((ours.leakage, theirs.leakage), (ours.whole_run, theirs.whole_run)):
        assert found[0].auc == pytest.approx(expected[0].auc, abs=0.05)


WITH_TORCH_ALONE = """
import runpy, sys
for name in ("flwr", "ray", "opacus", "pandas", "pydantic", "scipy", "sklearn"):
    sys.modules[name] = None
import fedlpl.training.step
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_numeric_core_runs_with_torch_alone(root, device):
    script = root / "experiments/speed/numeric_core.py"
    ended = subprocess.run(
        [sys.executable, "-c", WITH_TORCH_ALONE, script, device], capture_output=True, text=True
    )
    assert (ended.returncode, len(ended.stdout.splitlines())) == (0, 5), ended.stderr
