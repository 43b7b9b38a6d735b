"""A real Ray cluster of three nodes, in namespaces of its own.

The head has no cores to give, and the others cannot see the user's folder. One of those has a GPU,
as far as Ray knows.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cloudpickle
import grpc
import pytest
import torch

import fedlpl
from fedlpl import InputError
from fedlpl.runtime import cluster

FILES = {
    "settings.py": "WIDTH, SHRINK = 12, 0.5\n",
    "model.py": """
from torch import nn
import settings

class Net(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.hidden = nn.Linear(input_shape[0], settings.WIDTH)
        self.output = nn.Linear(settings.WIDTH, classes)

    def forward(self, x):
        return self.output(self.hidden(x).relu())
""",
    "defense.py": """
import fedlpl
import settings

class Shrink(fedlpl.CustomDefense):
    def protect(self, messages, generator):
        return settings.SHRINK * messages
""",
}

ON_A_CLUSTER = """
import fcntl, json, os, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # loopback up
address, folder = "127.0.0.2:6379", os.getcwd()
start = [sys.executable, "-m", "ray.scripts.scripts", "start"]
start += ["--object-store-memory=200000000", "--disable-usage-stats"]
hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]
quiet = {"check": True, "cwd": "/", "stdout": subprocess.DEVNULL}
quiet["env"] = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}  # or it takes no second node
head = ["--head", "--num-cpus=0", "--include-dashboard=false", "--node-ip-address=127.0.0.2"]
subprocess.run(["mount", "-t", "tmpfs", "none", "/tmp/ray"], check=True)
subprocess.run([*start, *head], **quiet)
for host, has in (("127.0.0.3", ["--num-cpus=2"]), ("127.0.0.4", ["--num-cpus=1", "--num-gpus=1"])):
    own = ["--address", address, f"--node-ip-address={host}", *has]
    subprocess.run([*hidden, *start, *own], **quiet)

import fedlpl, ray
study = dict(data="people.csv", task="income", sensitive="sex", model="model.py:Net", clients=3)
study |= dict(rounds=20, defense="defense.py:Shrink", learning_rate=0.1, probes=0)
found = {}
for name, where in (("cluster", {"ray_address": address}), ("here", {"engine": "local"})):
    os.environ["FEDLPL_CACHE_DIR"] = f"{folder}/cache-{name}"
    simulated = fedlpl.run(fedlpl.Study(**study | where))
    compared = fedlpl.compare(fedlpl.Sweep(**study | where | {"game": "natural", "seeds": 1}))
    assessed = fedlpl.assess(fedlpl.Assess(**study | where | {"rounds": 2, "probes": 10}))
    runs = [*simulated.runs, *compared.runs, *assessed.runs]
    found[name] = [run.model_dump(mode="json", exclude={"updates_per_second"}) for run in runs]
    own = {key: study[key] for key in ("data", "task", "model", "defense")}
    bench = fedlpl.run_bench(fedlpl.Bench(**own | where, attack="labels", trials=2))
    found[name + " scores"] = [x.score for x in bench.results] + [x.status for x in assessed.risks]

ray.init(address, log_to_driver=False)
from fedlpl.runtime.tasks import start_tasks
from fedlpl.runtime.workers import start_workers
def place(*_):
    return ray.util.get_node_ip_address(), os.environ["CUDA_VISIBLE_DEVICES"]
for device in ("auto", "cpu"):
    with start_tasks("ray", None, device, None, address) as tasks:
        found[f"tasks on {device}"] = sorted({x for _, x in tasks.map(place, {0: 0, 1: 0, 2: 0})})
with start_workers("ray", 2, 10, "auto", address=address) as workers:
    workers.install(lambda device: place)
    found["workers"] = [workers.submit(worker, None)() for worker in range(len(workers))]
try:
    fedlpl.run(fedlpl.Study(**study, ray_address=address, device="cuda"))
except fedlpl.RunError as error:
    found["cuda"] = str(error)
found["nodes"] = sum(node["Alive"] for node in ray.nodes())
found["files there"] = ray.get(ray.remote(lambda: os.listdir(folder)).remote())
print(json.dumps(found))
"""


@pytest.mark.slow
def test_each_command_runs_on_the_right_nodes_and_takes_the_users_files_along(
    isolated, adult, tmp_path
):
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
    (folder := tmp_path / "user").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    adult.table[["age", "sex", "race", "income"]].head(1500).to_csv(folder / "people.csv")
    Path("/tmp/ray").mkdir(exist_ok=True)
    # With a process namespace too, the cluster ends when the script does.
    contained = [*isolated, "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*contained, "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot make a process namespace")
    if torch.cuda.is_available():
        pytest.skip("a GPU would give other bits than the CPU")
    settings = {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings["RAY_AUTH_MODE"] = "disabled"  # the default before Ray 2.61
    ended = subprocess.run(
        [*contained, sys.executable, "-c", ON_A_CLUSTER],
        cwd=folder,
        env=os.environ | settings | {"RAY_USAGE_STATS_ENABLED": "0"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    found = json.loads(ended.stdout.splitlines()[-1])
    assert (found["nodes"], found["files there"]) == (3, [])
    assert found["cluster"] == found["here"]
    assert [len(run["leakage"]) for run in found["cluster"]] == [1, 1, 0]
    assert found["cluster scores"] == found["here scores"]
    assert None not in found["cluster scores"]
    assert found["workers"] == 2 * found["tasks on auto"] == 2 * [["127.0.0.4", "0"]]
    assert found["tasks on cpu"] == [["127.0.0.3", ""], ["127.0.0.4", ""]]
    assert "Ray gave a worker a GPU that its PyTorch cannot use" in found["cuda"]


def test_the_probe_tells_another_source_and_runs_where_fedlpl_is_missing(tmp_path):
    probe = cluster._software_probe()

    def on_a_node():  # -S leaves it only its folder and the standard library
        code = "import json, pickle, sys; print(json.dumps(pickle.load(sys.stdin.buffer)()))"
        ended = subprocess.run(
            [sys.executable, "-S", "-E", "-c", code],
            input=cloudpickle.dumps(probe),
            cwd=tmp_path,
            capture_output=True,
            check=True,
        )
        return json.loads(ended.stdout)

    shutil.copytree(Path(cloudpickle.__file__).parent, tmp_path / "cloudpickle")
    assert on_a_node() == dict.fromkeys(["fedlpl", "flwr", "opacus", "torch"])
    assert None not in probe().values()
    shutil.copytree(Path(fedlpl.__file__).parent, tmp_path / "fedlpl")
    assert on_a_node()["fedlpl"] == probe()["fedlpl"]
    (tmp_path / "fedlpl/cli/commands.py").write_text("")
    assert on_a_node()["fedlpl"] not in (None, probe()["fedlpl"])


def test_a_bad_address_is_refused_at_once(simulate):
    study = {"rows": 1000, "engine": "ray", "sensitive": "none"}
    with pytest.raises(InputError, match="write HOST:PORT"):
        simulate(ray_address="127.0.0.1", **study)
    with socket.socket() as ours:  # bound, so that no other program has the port, but deaf
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="nothing answers there"):
            simulate(ray_address=f"127.0.0.1:{ours.getsockname()[1]}", **study)


@pytest.mark.parametrize("says", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b"-ERR\r\n", b"", None])
def test_a_port_that_is_not_ray_is_named_before_ray_is_started(simulate, monkeypatch, says):
    monkeypatch.setattr(cluster, "_SECONDS_TO_CONNECT", 0.5)
    monkeypatch.setattr("ray.init", None)

    def serve():
        with ours.accept()[0] as caller, suppress(OSError):
            caller.recv(100)
            caller.recv(100) if says is None else caller.sendall(says)

    with socket.create_server(("127.0.0.1", 0)) as ours:
        threading.Thread(target=serve, daemon=True).start()
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(InputError, match="what answers there is not Ray's head"):
            simulate(rows=1000, engine="ray", sensitive="none", ray_address=address)


@pytest.mark.slow
def test_nor_does_another_grpc_server_pass_for_ray(simulate):
    server = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with pytest.raises(InputError, match=r"Ray could not join it .* give the head's port"):
            simulate(rows=1000, engine="ray", sensitive="none", ray_address=address)
    finally:
        server.stop(None)
