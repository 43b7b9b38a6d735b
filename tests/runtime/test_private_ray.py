"""The private Ray is its user's alone. Every Ray here is the test's own, in a network namespace."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

NO_TOKEN = {"RAY_AUTH_MODE": "disabled"}  # the default before Ray 2.61

START = """
import fcntl, json, os, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # loopback up
from pathlib import Path
import grpc, psutil, ray
from fedlpl.runtime.cluster import ray_session

def works():
    return ray.get(ray.remote(lambda: 42).remote()) == 42
"""

PRIVATE = """
from ray.core.generated import gcs_service_pb2 as gcs, node_manager_pb2 as raylet

def status(address, method, request, token):
    said = [("ray_cluster_id", cluster), *[("authorization", f"Bearer {token}")] * bool(token)]
    with grpc.insecure_channel(address) as channel:
        try:
            channel.unary_unary(method)(request.SerializeToString(), timeout=20, metadata=said)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"

before, found, earlier = dict(os.environ), [], "a guess"
for _ in range(2):
    with ray_session(1, "cpu"):
        token, node = os.environ["RAY_AUTH_TOKEN"], ray._private.worker._global_node
        cluster = node.cluster_id.hex()
        calls = [
            (node.gcs_address, "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
             gcs.GetAllNodeInfoRequest()),
            (f"127.0.0.1:{node.node_manager_port}", "/ray.rpc.NodeManagerService/GetSystemConfig",
             raylet.GetSystemConfigRequest()),
        ]
        seen = {"works": works()}
        for name, tried in {"none": None, "wrong": earlier, "right": token}.items():
            seen[name] = [status(*call, tried) for call in calls]
        children = psutil.Process().children(recursive=True)
        seen["in a command"] = any(token in " ".join(each.cmdline()) for each in children)
        folder = Path(node.temp_dir).parent
        seen["mode"] = oct(folder.stat().st_mode & 0o777)
    found.append(seen | {"left": folder.exists(), "environment": dict(os.environ) == before})
    earlier = token
print(json.dumps(found))
"""

THEN_A_CLUSTER = """
subprocess.run(["mount", "-t", "tmpfs", "none", "/tmp/ray"], check=True)
start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--num-cpus=1"]
start += ["--object-store-memory=80000000", "--disable-usage-stats", "--include-dashboard=false"]
subprocess.run([*start, "--node-ip-address=127.0.0.1"], check=True, stdout=subprocess.DEVNULL)
found = []
for address in (None, "127.0.0.1:6379"):
    with ray_session(1, "cpu", address):
        found.append([works(), os.environ.get("RAY_AUTH_TOKEN")])
print(json.dumps(found))
"""


A_LATER_RELEASE = """
from ray._private import node, services
from fedlpl.runtime.ray_internals import UnfitRayError

def a_new_process():
    services.start_ray_process(["true"], "herald", fate_share=False)

def a_wide_port():
    sockets.append(socket.create_server(("0.0.0.0", 0)))

usual, sockets, found = node.Node.start_ray_processes, [], []
for change in (a_new_process, a_wide_port):
    node.Node.start_ray_processes = lambda self: (change(), usual(self))
    try:
        with ray_session(1, "cpu"):
            pass
    except UnfitRayError as error:
        found.append([str(error), [each.name() for each in psutil.Process().children()]])
print(json.dumps(found))
"""


def printed(prefix, script, home, **variables):
    environment = {name: value for name, value in os.environ.items() if "RAY_" not in name}
    ended = subprocess.run(
        [*prefix, sys.executable, "-c", START + script],
        env=environment | {"HOME": str(home)} | variables,
        capture_output=True,
        text=True,
        umask=0,
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


@pytest.mark.slow
def test_only_its_own_token_is_answered_and_nothing_of_it_is_left(isolated, tmp_path):
    refused = ["UNAUTHENTICATED"] * 2
    expected = {"works": True, "none": refused, "wrong": refused, "right": ["OK"] * 2}
    expected |= {"in a command": False, "mode": "0o700", "left": False, "environment": True}
    assert printed(isolated, PRIVATE, tmp_path) == [expected] * 2
    assert not (tmp_path / ".ray").exists()


@pytest.mark.slow
@pytest.mark.parametrize("token", [None, "the-users-own"])
def test_a_users_cluster_is_joined_as_they_set_it_up(isolated, tmp_path, token):
    # With a process namespace too, the cluster ends when the script does.
    contained = [*isolated, "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*contained, "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot make a process namespace")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
    Path("/tmp/ray").mkdir(exist_ok=True)
    own = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    own |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else NO_TOKEN
    private, joined = printed(contained, THEN_A_CLUSTER, tmp_path, **own)
    assert private[0] is True
    assert private[1] not in (None, token)
    assert joined == [True, token]


@pytest.mark.slow
def test_a_ray_that_opens_more_than_we_know_is_ended(isolated, tmp_path):
    assert printed(isolated, A_LATER_RELEASE, tmp_path) == [
        ["it would start a process called herald", []],
        ["it listens on 0.0.0.0", []],
    ]
