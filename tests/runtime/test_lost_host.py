"""A Ray cluster of three hosts with a token, which loses two of them while it works.

Each host has a network of its own. They meet on a bridge inside one more namespace, with no route
out of it. A lost host says no goodbye: its link goes down before its processes end.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import json, logging, os, subprocess, sys, time
HEAD, address = "10.9.8.1", "10.9.8.1:6379"

def run(*lines):
    for line in lines:
        subprocess.run(line.split(), check=True)

run("mount -t tmpfs none /run", "mount -t tmpfs none /tmp/ray", "ip link set lo up")
run("ip link add name bridge0 type bridge", f"ip address add {HEAD}/24 dev bridge0")
run("ip link set bridge0 up")
start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=1"]
start += ["--object-store-memory=100000000", "--disable-usage-stats"]
head = ["--head", "--include-dashboard=false", f"--node-ip-address={HEAD}"]
subprocess.run([*start, *head], check=True, stdout=subprocess.DEVNULL)
hosts = {}
for host in (2, 3):
    run(f"ip netns add h{host}", f"ip link add hub{host} type veth peer name eth0 netns h{host}")
    run(f"ip link set hub{host} master bridge0 up", f"ip -n h{host} link set lo up")
    run(f"ip -n h{host} address add 10.9.8.{host}/24 dev eth0", f"ip -n h{host} link set eth0 up")
    apart = f"ip netns exec h{host} unshare --pid --fork --kill-child --mount-proc sh -c".split()
    apart += ['mount -t tmpfs none /tmp/ray && "$@" >&2 && echo up && exec sleep 600', "sh"]
    own = ["--address", address, f"--node-ip-address=10.9.8.{host}"]
    hosts[host] = subprocess.Popen([*apart, *start, *own], stdout=subprocess.PIPE)
    assert hosts[host].stdout.readline() == b"up\\n"

def lose(host):
    if process := hosts.pop(host, None):
        run(f"ip link set hub{host} down")
        process.kill()

import fedlpl, ray
from fedlpl.commands.simulate import simulate
from fedlpl.federation.base import LARGEST_COHORT
from fedlpl.preparation.prepare import prepare
from fedlpl.runtime import cluster, ray_internals
from fedlpl.runtime.tasks import start_tasks

found = {"notes": []}
logging.getLogger("fedlpl").addFilter(lambda note: found["notes"].append(note.getMessage()))
try:
    with ray_internals.with_token("another"), cluster.ray_session(1, "cpu", address):
        pass
except fedlpl.InputError as error:
    found["wrong token"] = str(error)

# Its clients keep a privacy account and a residual, so a turn that counted twice would show.
study = dict(data="people.csv", task="income", sensitive="sex", rounds=6, probes=0)
study |= dict(clients=2 * LARGEST_COHORT + 1, batch_size=4)  # a cohort for each host
study |= dict(defense=f"dp-sgd+{sys.argv[1]}:ErrorFeedback", device="cpu", effort=0.1)
for name, where, progress in (
    ("here", {"engine": "local"}, lambda doing, done: None),
    ("cluster", {"ray_address": address}, lambda doing, done: done == 3 and lose(3)),
):
    (measured,) = simulate(prepare(fedlpl.Study(**study | where)), progress).runs
    found[name] = measured.model_dump(mode="json", exclude={"updates_per_second"})

def job(folder, number):
    host = ray.util.get_node_ip_address()
    open(f"{folder}/began on {host}", "w").close()
    while host != HEAD or not os.path.exists(f"{folder}/began on 10.9.8.2"):
        time.sleep(0.1)
    return number

found["jobs"] = []
with start_tasks("ray", None, "cpu", os.getcwd(), address) as tasks:
    for ended in tasks.map(job, {number: number for number in range(4)}):
        lose(2)
        found["jobs"].append(ended)
    found["nodes"] = len(cluster.nodes(with_gpus=False))
print(json.dumps(found, default=repr))
"""


@pytest.mark.slow
def test_a_lost_host_changes_nothing_and_nothing_is_counted_twice(isolated, adult, root, tmp_path):
    # With a process namespace too, the cluster ends when the script does.
    contained = [*isolated, "--pid", "--fork", "--kill-child", "--mount-proc"]
    wiring = "ip link add type bridge && ip link add type veth && mount -t tmpfs none /run"
    tried = subprocess.run([*contained, "sh", "-c", wiring], capture_output=True)
    if not shutil.which("ip") or tried.returncode:
        pytest.skip("this machine cannot join network namespaces by a bridge")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
    adult.table[["age", "sex", "race", "income"]].head(1500).to_csv(tmp_path / "people.csv")
    Path("/tmp/ray").mkdir(exist_ok=True)
    settings = {name: value for name, value in os.environ.items() if "RAY_" not in name}
    settings |= {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "the-users-own"}
    # By default Ray takes a minute to give a silent host up.
    settings |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "2000"}
    ended = subprocess.run(
        [*contained, sys.executable, "-c", SCRIPT, root / "strategies/error_feedback.py"],
        cwd=tmp_path,
        env=settings,
        capture_output=True,
        text=True,
        timeout=360,  # Ray alone would wait seven minutes for a silent host
    )
    assert ended.returncode == 0, ended.stderr
    found = json.loads(ended.stdout.splitlines()[-1])
    assert "RAY_AUTH_TOKEN" in found["wrong token"]
    assert sum("a node of the cluster is lost" in note for note in found["notes"]) == 2
    assert found["cluster"] == found["here"]
    assert found["cluster"]["guarantees"]
    assert found["cluster"]["leakage"]
    assert sorted(found["jobs"]) == [[number, number] for number in range(4)]
    assert found["nodes"] == 1
