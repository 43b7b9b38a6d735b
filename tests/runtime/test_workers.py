"""Ray, as the product starts and stops it."""

import json
import math
import os
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import psutil
import pytest
from packaging.requirements import Requirement
from torch import nn

from fedlpl import InputError, RunError
from fedlpl.commands import simulate as workflow
from fedlpl.preparation.memory import in_transit
from fedlpl.runtime import cluster, memory
from fedlpl.runtime.shipping import size_of
from fedlpl.runtime.tasks import start_tasks
from fedlpl.runtime.workers import start_workers
from fedlpl.storage.checkpoints import checkpoints_in

# The kernel counts every packet that it finds no route for. Loopback is down at first, which shows
# that the count works without aiming at any other address.
OFFLINE_RUN = """
import fcntl, json, socket, struct
import psutil
def unroutable():
    names, values = (line.split() for line in open("/proc/net/snmp").readlines()[:2])
    return int(values[names.index("OutNoRoutes")])
socket.socket().connect_ex(("127.0.0.1", 9))
control = unroutable()
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))
from fedlpl import Study
from fedlpl.preparation.prepare import prepare
from fedlpl.commands.simulate import simulate
seen = {"listening": set(), "commands": set()}
def look(doing, done):
    seen["listening"] |= {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"}
    seen["commands"] |= {" ".join(p.cmdline()) for p in psutil.Process().children(recursive=True)}
simulate(prepare(Study(rounds=3, defense="none", sensitive="none", workers=1)), look)
print(json.dumps({"control": control, "sent": unroutable() - control}
                 | {name: sorted(values) for name, values in seen.items()}))
"""


def comparable(result):
    return [run.model_dump(exclude={"updates_per_second"}) for run in result.runs]


def survivors(processes):
    psutil.wait_procs(processes, timeout=20)
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_the_same_bits_on_any_engine(simulate, root):
    study = partial(simulate, sensitive="sex", clients=30, rounds=3)  # two cohorts
    study = partial(study, defense=["dp-sgd", "ldp"], probes=10)
    local = comparable(study())
    assert comparable(study(engine="ray", workers=1)) == local  # whole runs, side by side
    assert comparable(study(engine="ray", workers=2)) == local  # each round's clients
    feedback = f"{root}/strategies/error_feedback.py:ErrorFeedback"
    recipe = {"share": "updates", "local_epochs": 1, "optimizer": "adam", "keep_local": "output"}
    own = partial(study, probes=0, defense=feedback, sensitive="none", rows=3000, **recipe)
    assert comparable(own(engine="ray", workers=2)) == comparable(own())
    plain = partial(study, defense="dp-sgd", sensitive="none", probes=0)
    assert comparable(plain(engine="ray")) == comparable(plain())  # this process takes a cohort
    assert study(seed=1, defense="none").runs[0].model_sha256 != local[0]["model_sha256"]


@pytest.mark.parametrize(
    ("cores", "settings", "expected"),
    [
        (2, {}, ("runs", 1)),
        (2, {"workers": 1}, ("runs", 1)),
        (16, {}, ("runs", 2)),
        (16, {"clients": 100}, ("clients", None)),
        (2, {"clients": 100}, ("runs", 1)),
        (1, {}, None),
        (2, {"keep_trace": True, "workers": 1}, ("clients", 1)),
        (2, {"defense": "none"}, None),
        (2, {"sensitive": "none"}, None),
        (2, {"sensitive": "none", "defense": "none", "clients": 100}, None),
        (16, {"sensitive": "none", "defense": "none", "clients": 100}, ("clients", None)),
        (2, {"sensitive": "none", "defense": "ldp", "clients": 100}, ("clients", None)),
        (2, {"defense": "none", "clients": 100}, ("clients", None)),
        (2, {"defense": "none", "workers": 1}, ("clients", 1)),
        (2, {"defense": "none", "share": "updates", "local_steps": 10}, ("clients", None)),
        (2, {"defense": "none", "model": nn.Sequential(nn.LazyLinear(2))}, ("clients", None)),
        (2, {"ray_address": "127.0.0.1:1"}, ("clients", None)),
    ],
    ids=str,
)
def test_ray_gets_the_work_that_is_worth_sending(
    scenario_of, monkeypatch, tmp_path, cores, settings, expected
):
    asked = [None]

    def noting(kind):
        return lambda engine, count, *_, **__: nullcontext(asked.append((kind, count)))

    monkeypatch.setattr(workflow, "usable_cores", lambda: cores)
    monkeypatch.setattr(workflow, "measure_system", lambda *_: None)
    monkeypatch.setattr(workflow, "start_tasks", noting("runs"))
    monkeypatch.setattr(workflow, "start_workers", noting("clients"))
    monkeypatch.setattr(memory, "room", lambda: memory.Room(1e11, math.inf))
    usual = {"rows": 2000, "engine": "ray", "sensitive": "sex", "batch_size": 2}
    usual |= {"defense": ["none", "sign", "topk"]}
    workflow.simulate(scenario_of(**usual | settings, out=tmp_path))
    assert asked[-1] == expected


@pytest.mark.slow
def test_a_run_on_a_worker_keeps_its_checkpoint_and_names_its_failure(simulate, faulty, tmp_path):
    specs = ["none", "sign", f"{faulty}raise"]
    study = partial(simulate, defense=specs, sensitive="sex", rows=2000, clients=2, rounds=4)
    with pytest.raises(
        RunError, match=r"under --defense .*fault=raise, client 0 failed in round 1"
    ):
        study(engine="ray", workers=2, out=tmp_path / "out")
    assert {x.position for _, x in checkpoints_in(tmp_path / "out", True) if x.run} == {1, 2}


@pytest.mark.slow
def test_ray_stays_on_loopback_and_calls_nobody(isolated, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "RAY_" not in name}
    printed = subprocess.run(
        [*isolated, sys.executable, "-c", OFFLINE_RUN],
        env=environment | {"HOME": str(tmp_path)},
        capture_output=True,
        check=True,
    )
    seen = json.loads(printed.stdout)
    assert (seen["control"] > 0, seen["sent"]) == (True, 0)
    assert {address.removeprefix("::ffff:") for address in seen["listening"]} == {"127.0.0.1"}
    assert any("raylet" in command for command in seen["commands"])
    assert not any("dashboard.py" in command for command in seen["commands"])


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["gcs_server", "ray::_Actor.serve", "ray::_on_a_worker"])
def test_ctrl_c_leaves_no_process_and_no_result(tmp_path, moment):
    command = [sys.executable, "-m", "fedlpl.simulate", "--rounds", "5000", "--workers", "1"]
    command += [] if "_on_a_worker" in moment else ["--defense", "none"]
    job = psutil.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and so would ours if the tests ran as one.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    )
    started = set()
    try:
        while job.poll() is None and not any(moment in title(each) for each in started):
            started |= set(job.children(recursive=True))
            time.sleep(0.01)
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                started |= set(job.children(recursive=True))
            time.sleep(0.05)
    finally:
        if job.poll() is None:
            job.kill()
    assert job.returncode == 130
    assert survivors(started) == []
    assert b"Traceback" not in job.stderr.read()
    # By the time that a worker has begun a run, this process may have kept a checkpoint of its own.
    left = tmp_path.rglob("result.json") if "_on_a_worker" in moment else tmp_path.iterdir()
    assert list(left) == []


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


# Misbehaves in the client's step, but not when it is probed or imitated by the attacker.
FAULTY = """
import os, signal, sys, time
import fedlpl

class Faulty(fedlpl.CustomDefense):
    fault: str
    marker: str = ""

    def protect(self, messages, generator):
        frame, in_client = sys._getframe(), False
        while frame := frame.f_back:
            in_client |= frame.f_code.co_name == "train_together"
        if in_client and self.fault == "hang":
            time.sleep(1000)
        if in_client and self.fault == "raise":
            raise ValueError
        if in_client and self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if in_client and self.fault == "crash-once":
            with open(self.marker, "ab") as calls:
                calls.write(b".")
            if os.path.getsize(self.marker) == 12:
                os.kill(os.getpid(), signal.SIGKILL)
        return messages
"""


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    return f"{tmp_path / 'faulty.py'}:Faulty:marker={tmp_path / 'calls'},fault="


@pytest.mark.slow
def test_a_worker_killed_in_mid_round_is_replaced_and_nothing_changes(simulate, faulty, tmp_path):
    spec = f"dp-sgd+{faulty}crash-once"
    study = partial(simulate, defense=spec, sensitive="sex", clients=5, rounds=6, rows=4000)
    disturbed = study(engine="ray", workers=1)
    assert (tmp_path / "calls").stat().st_size == 5 * 6 + 2  # round 3 was begun twice
    assert comparable(disturbed) == comparable(study())
    assert len(disturbed.runs[0].guarantees) == 2


@pytest.mark.slow
def test_a_client_that_kills_every_worker_ends_the_run(simulate, faulty, monkeypatch):
    monkeypatch.setattr("fedlpl.runtime.workers._MAX_REPLACEMENTS", 0)
    with pytest.raises(RunError, match=r"client 0 failed in round 1: its Ray worker died"):
        simulate(engine="ray", workers=1, sensitive="none", defense=faulty + "crash")


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_stuck_client_times_out(simulate, faulty, engine):
    with pytest.raises(RunError, match=r"client 0 failed in round 1: .* 1 s; .*--timeout"):
        simulate(engine=engine, workers=1, sensitive="none", defense=faulty + "hang", timeout=1)


@pytest.mark.slow
def test_workers_are_packed_onto_rays_gpus(monkeypatch):
    monkeypatch.setattr(cluster, "gpus_here", lambda device: 2)
    with start_workers("ray", 4, most=4, device="auto") as workers:
        workers.install(lambda device: os.environ.get)
        seen = [workers.submit(worker, "CUDA_VISIBLE_DEVICES")() for worker in range(4)]
    assert sorted(seen) == ["0", "0", "1", "1"]


def test_the_object_store_follows_the_study_and_what_is_free(scenario_of, monkeypatch):
    small, large = (in_transit(scenario_of(clients=n, sensitive="none")) for n in (10, 2000))
    monkeypatch.setattr(memory, "room", lambda: memory.Room(1e11, math.inf))
    assert 75 * 2**20 <= cluster.object_store_bytes(small) < 1e8
    assert 2000 * 84_000 < cluster.object_store_bytes(large) < 2e9
    monkeypatch.setattr(memory, "room", lambda: memory.Room(6e8, math.inf))
    assert cluster.object_store_bytes(large) == 2e8
    assert 1e6 < size_of({"rows": np.zeros(10**6, dtype=np.uint8)}) < 1.001e6


@pytest.mark.slow
def test_ray_starts_with_little_memory_and_outgrows_its_store(monkeypatch):
    monkeypatch.setattr("ray._private.utils.estimate_available_memory", lambda: 1e9)
    with start_workers("ray", 1, most=1, device="cpu") as workers:
        workers.install(lambda device: np.ones)
        assert workers.submit(0, 12_000_000)().nbytes > cluster.object_store_bytes(0)


WITHOUT_RAY = """
import sys
sys.modules["ray"] = None
from fedlpl.cli import main
main()
"""


@pytest.mark.slow
def test_without_ray_the_command_runs_here_and_says_so(tmp_path):
    words = ["simulate", "--rounds", "2", "--sensitive", "sex", "--probes", "0", "--workers", "1"]
    ended = subprocess.run(
        [sys.executable, "-c", WITHOUT_RAY, *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert "Ray is not installed" in ended.stderr


def test_without_ray_tasks_run_here_and_a_cluster_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with start_tasks("ray", None, "auto", 3) as tasks:
        assert list(tasks.map(pow, {0: 2})) == [(0, 9)]
    with pytest.raises(InputError, match="--ray-address: Ray is not installed"):
        cluster.runs_here("ray", "127.0.0.1:1")


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"sys_platform": "linux", "platform_machine": "x86_64"}, True),
        ({"sys_platform": "linux", "platform_machine": "aarch64"}, True),
        ({"sys_platform": "linux", "platform_machine": "ppc64le"}, False),
        ({"sys_platform": "linux", "platform_machine": "x86_64", "python_version": "3.15"}, False),
        ({"sys_platform": "darwin", "platform_machine": "arm64"}, True),
        ({"sys_platform": "darwin", "platform_machine": "x86_64"}, False),
        ({"sys_platform": "win32", "platform_machine": "AMD64"}, True),
        ({"sys_platform": "win32", "platform_machine": "AMD64", "python_version": "3.13"}, False),
        ({"sys_platform": "win32", "platform_machine": "ARM64"}, False),
    ],
)
def test_ray_is_required_only_where_it_has_a_wheel(root, machine, expected):
    listed = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    markers = [each.marker for each in map(Requirement, listed) if each.name == "ray"]
    assert any(x.evaluate({"python_version": "3.12"} | machine) for x in markers) == expected
