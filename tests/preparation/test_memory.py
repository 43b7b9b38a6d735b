"""A study that cannot fit is refused before it trains, and a failed allocation is named."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import fedlpl
from fedlpl import InputError, RunError
from fedlpl.commands.simulate import simulate
from fedlpl.preparation import memory as estimate
from fedlpl.runtime import memory

GB = 10**9


def wide(width):
    layers = nn.LazyLinear(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 2))


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "room", lambda: memory.Room(size, float("inf")))


def test_the_refusal_names_a_number_of_clients_that_fits(scenario_of, free):
    free(GB)
    settings = {"rows": 2000, "sensitive": "none", "model": wide(1000)}
    with pytest.raises(InputError, match=r"1\.0 GB is free here; lower --clients") as caught:
        simulate(scenario_of(clients=200, **settings))
    fitting = int(re.search(r"--clients-per-round (\d+)", str(caught.value))[1])
    assert fitting > 20
    estimate.check_memory(scenario_of(clients=200, clients_per_round=fitting, **settings))


def test_fewer_workers_are_started_where_that_is_enough(scenario_of, free, caplog):
    scenario = scenario_of(rows=2000, engine="ray", workers=8)
    free(100 * GB)
    assert (estimate.run_workers(scenario), estimate.client_workers(scenario)) == (8, 8)
    free(1.3 * GB)
    assert (estimate.run_workers(scenario), estimate.client_workers(scenario)) == (2, 2)
    assert "runs with --workers 2" in caplog.text


def test_ray_is_not_started_where_it_would_abort(scenario_of, monkeypatch, caplog):
    monkeypatch.setattr(memory, "room", lambda: memory.Room(100 * GB, GB))
    monkeypatch.setattr("fedlpl.runtime.workers.ray_session", None)
    assert simulate(
        scenario_of(rows=2000, rounds=1, sensitive="none", engine="ray", workers=1)
    ).runs
    assert "runs with --engine local" in caplog.text


def test_only_an_attacked_large_model_gets_a_notice(scenario_of, monkeypatch):
    def said(**settings):
        return "will be slow" in " ".join(scenario_of(rows=2000, **settings).data.dataset.notices)

    assert not said(sensitive="sex")
    monkeypatch.setattr(estimate, "_CRAWLING_WEIGHTS", 10_000)
    assert (said(sensitive="sex"), said(sensitive="none")) == (True, False)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/step",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_control_group_above_the_process_limits_it(tmp_path, monkeypatch, own, files):
    job, (limit, use, cache) = tmp_path / own.split(":")[1] / "job", files
    (job / "step").mkdir(parents=True)
    written = {f"step/{limit}": "max", limit: 9000, use: 5000, "memory.stat": f"{cache} 700"}
    for name, content in (written | {tmp_path / "own": f"1:cpu:/\n{own}"}).items():
        (job / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    assert memory.room().together == 4700


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_limit_on_the_address_space_counts():
    code = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
    code += "; from fedlpl.runtime.memory import room; print(room().each)"
    assert 2**29 < int(subprocess.check_output([sys.executable, "-c", code])) < 2**30


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_failed_allocation_is_one_message(fedlpl_command, monkeypatch, allocate):
    monkeypatch.setattr("fedlpl.data.catalog.for_study", lambda study: allocate(2**58))
    done = fedlpl_command("simulate")
    assert (done.exit_code, done.stderr) == (1, f"error: {memory.EXHAUSTED}\n")
    with pytest.raises(RunError, match="memory ran out"):
        fedlpl.run(fedlpl.Study())
