"""Recording on Flower's older API, under an old release, a middle one and the current one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedlpl import InputError
from fedlpl.sources.app.run import choose_run

APP = Path(__file__).with_name("older_app.py")
WAYS = {
    "1.0.0": ["grpc"],
    "1.13.1": ["grpc", "workflow", "secagg"],
    "current": ["grpc", "simulation", "workflow", "secagg"],
}

pytestmark = pytest.mark.slow


def python_of(root, release):
    if release == "current":
        return Path(sys.executable)
    if not (root / f"build/flower-{release}/installed").exists():
        pytest.skip(f"`make test` installs Flower {release}")
    return root / f"build/flower-{release}/bin/python"


@pytest.fixture(scope="module")
def trained(root, isolated, tmp_path_factory):
    """Runs the app once under each release: its folder, and each way's two last models."""
    done = {}

    def train(release):
        if release not in done:
            home = tmp_path_factory.mktemp(release)
            (home / "ray_bootstrap_config.yaml").write_text("{}")
            quiet = {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0"}
            quiet |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": str(home)}
            quiet["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # or it may kill a client as that starts
            # The older ones must get the package from its own distribution.
            path = {"PYTHONPATH": str(root) if release == "current" else ""}
            command = [*isolated, python_of(root, release), APP, home, *WAYS[release]]
            subprocess.run(
                command, env=os.environ | quiet | path, cwd=home, check=True, timeout=600
            )
            done[release] = home, json.loads((home / "ends.json").read_text())
        return done[release]

    return train


def mean_of(run, number):
    """The weighted mean of what the clients returned, as one vector."""
    replies, counts = [], []
    for file in (file for file in run.files if file.about.round == number):
        for reply in file.about.replies:
            arrays = file.read()[1][reply.node]["parameters"]
            replies.append(np.concatenate([x.ravel() for x in arrays.values()]))
            counts.append(reply.examples)
    return np.average(replies, axis=0, weights=counts)


@pytest.mark.parametrize(("release", "way"), [(r, way) for r in WAYS for way in WAYS[r]])
def test_the_model_is_the_same_and_the_trace_adds_up_to_it(trained, release, way):
    folder, ends = trained(release)
    plain, recorded = ends[way]
    assert recorded == plain
    last = np.append(*recorded)
    assert not np.allclose(last, [1, 1, 1, 0], atol=0.1)
    places = {"workflow": ["server", "first", "last"], "secagg": ["server", "last"]}.get(way, [""])
    for place in places:
        run = choose_run(folder / way / place, None)
        assert (run.numbers, run.settings, run.notices) == ([1, 2], {"lr": 0.25}, [])
        assert sorted({x.examples for x in run.replies.values()})[:2] == [100, 200]
        np.testing.assert_allclose(mean_of(run, 2), last, atol=1e-4 if way == "secagg" else 1e-12)
    if way == "simulation":
        assert run.names == ["0", "1"]


@pytest.mark.parametrize("release", ["1.13.1", "current"])
def test_each_place_under_secure_aggregation_has_its_own_view(trained, release):
    folder = trained(release)[0]
    server, inside = (choose_run(folder / "secagg" / x, None) for x in ("server", "last"))
    assert (server.secure, inside.secure) == ("mean", "plain")
    assert server.nodes == [500, 501, 502]
    assert not any(reply.keys for reply in server.replies.values())
    assert inside.names == ["site 0", "site 1", "site 2"]
    with pytest.raises(InputError, match=r"masked by secure aggregation.*in Recording"):
        choose_run(folder / "secagg/first", None)
    assert choose_run(folder / "workflow/server", None).secure is None


@pytest.mark.parametrize("release", ["1.0.0", "1.13.1"])
def test_the_small_distribution_brings_nothing_heavy(root, release):
    listing = [python_of(root, release), "-I", "-m", "pip", "list", "--format", "json"]
    found = {x["name"]: x["version"] for x in json.loads(subprocess.check_output(listing))}
    assert found["flwr"] == release
    assert {"fedlpl-record", "numpy", "safetensors"} <= {x.replace("_", "-") for x in found}
    assert found.keys().isdisjoint({"fedlpl", "torch", "ray", "pydantic", "pandas"})
