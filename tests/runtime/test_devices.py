"""Whole runs on a device other than the host's, with no GPU at hand."""

import dataclasses
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fedlpl import RunError
from fedlpl.attacks.property.pool import Pool
from fedlpl.defenses.heuristics import Sign
from fedlpl.games import knowledge
from fedlpl.workflows import simulate as pipeline

_spec = importlib.util.spec_from_file_location("gpu", Path(__file__).with_name("pretend_gpu.py"))
gpu = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(gpu)


@pytest.fixture
def on_device(scenario_of, monkeypatch):
    monkeypatch.setattr(knowledge, "_MAX_SHADOWS_A_ROUND", 2)

    def run(**settings):
        small = {"rows": 600, "clients": 2, "rounds": 2, "sensitive": "sex", "batch_size": 8}
        scenario = dataclasses.replace(scenario_of(**small | settings), device=gpu.DEVICE)
        monkeypatch.setattr(torch, "Generator", gpu.Generator)
        with gpu.PretendGpu():
            return pipeline.simulate(scenario)

    return run


RECORDS = {"share": "activations", "witness": "skip", "attacker": "forest"}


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
