"""strategies/private_app: from recommended.toml, through Flower's SecAgg+, to a bounded page."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Context, RecordDict

import fedlpl
from fedlpl.preparation.deployment import study_file
from fedlpl.preparation.prepare import prepare

SIZES = (400, 650, 900)
CLAIM = "shared-dp-sgd:gain=0.2,clip=2"


def patients(count, seed):
    rng = np.random.default_rng(seed)
    numbers, sex = rng.normal(size=(count, 8)), rng.choice(["f", "m"], count)
    table = pd.DataFrame(50 + 10 * numbers).add_prefix("test_").round(2)
    table["ward"] = rng.choice(["a", "b", "c", None], count)
    ill = 2 * numbers[:, 0] + (sex == "f") + rng.normal(size=count) > 1.5
    return table.assign(sex=sex, outcome=np.where(ill, "ill", "well"))


@pytest.fixture
def app(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "strategies/private_app")
    names = ("task", "client_app", "server_app")
    return SimpleNamespace(**{x: importlib.import_module(f"private.{x}") for x in names})


@pytest.fixture
def config(tmp_path):
    """Writes the sites' files and what `assess` would recommend for them, as a run config."""

    def written(**changes):
        (sites := tmp_path / "sites").mkdir()
        for at, size in enumerate(SIZES):
            patients(size, at).to_csv(sites / f"site{at}.csv", index=False)
        patients(1000, 100).to_csv(tmp_path / "public.csv", index=False)
        given = {"data": sites, "task": "outcome", "sensitive": "sex", "model": "linear"}
        given |= {"rounds": 10, "batch_size": 200, "optimizer": "momentum:momentum=0.5"}
        given |= {"learning_rate": 1, "average": 0.5, "defense": CLAIM}
        prepared = prepare(study := fedlpl.Study(**given | changes))
        (file := tmp_path / "recommended.toml").write_text(study_file(study, prepared))
        paths = {"recommended": file, "sites": sites, "out": tmp_path / "model.pt"}
        return {k: str(x) for k, x in (paths | {"trace": tmp_path / "trace"}).items()}, prepared

    return written


@pytest.fixture
def trained(app, plain_grid, monkeypatch):
    """Runs both apps in this process. Only here is their noise seeded."""

    def train(config):
        draws = torch.Generator().manual_seed(100)
        monkeypatch.setattr(app.client_app, "secret_generator", lambda: draws)
        grid = plain_grid(app.client_app.app, len(SIZES), config, copies=True)
        app.server_app.main(grid, Context(1, 0, {}, RecordDict(), config))

    return train


@pytest.fixture
def assessed(app, fedlpl_command):
    def assess(config):
        deploy = app.task.settings(config["recommended"])
        app.task.write_encoded("public.csv", deploy, "public")
        for file in Path(config["sites"]).iterdir():
            app.task.write_encoded(file, deploy, "encoded")
        flags = f"--model {app.task.__file__}:linear --data public/public.csv --truth encoded"
        flags += " --task outcome --sensitive sex --drop sex --accept make-up --effort 0.1"
        flags += f" --probes 0 --defense {CLAIM} --out result --json"
        done = fedlpl_command("assess", config["trace"], *flags.split())
        return done.exit_code, json.loads(done.stdout), Path("result/report.html").read_text()

    return assess


@pytest.mark.parametrize(
    ("verdict", "status"), [("agrees", 0), ("inconclusive", 3), ("contradicted", 3)]
)
def test_a_script_passes_only_a_claim_that_agrees(fedlpl_command, monkeypatch, verdict, status):
    result = SimpleNamespace(runs=[SimpleNamespace(claim=SimpleNamespace(verdict=verdict))])
    command = importlib.import_module("fedlpl.cli.assess")
    monkeypatch.setattr("fedlpl.commands.assess.assess_app", lambda *given: result)
    for name in ("check_trace", "deliver"):
        monkeypatch.setattr(command, name, lambda *given: None)
    assert fedlpl_command("assess", "trace", "--defense", CLAIM).exit_code == status


def test_it_encodes_and_builds_as_the_simulation_does(app, config):
    given, prepared = config(model="mlp")
    deploy = app.task.settings(given["recommended"])
    table = pd.concat(map(app.task.read, sorted(Path(given["sites"]).iterdir())))
    inputs, labels = app.task.encode(table, deploy)
    torch.testing.assert_close(inputs, prepared.data.records.inputs)
    assert labels.equal(prepared.data.records.labels)
    ours, theirs = (x.parameters() for x in (app.task.model_of(deploy), prepared.model))
    assert [x.shape for x in ours] == [x.shape for x in theirs]


def test_it_refuses_what_it_does_not_do(app, config):
    with pytest.raises(ValueError, match="a defense but shared-dp-sgd"):
        app.task.settings(config(defense="dp-sgd:noise=5")[0]["recommended"])
    with pytest.raises(ValueError, match="set `recommended`"):
        app.task.settings("")


def test_no_seed_repeats_its_noise(app):
    def noise():
        torch.manual_seed(0)
        return torch.randn(20_000, generator=app.client_app.secret_generator())

    with torch.random.fork_rng():
        first, second = noise(), noise()
    assert float(first.std()) == pytest.approx(1, abs=0.05)
    assert abs(float(first @ second)) < 1000  # seven deviations


def test_the_secure_sum_is_the_clipped_mean_over_all_records(app, config, trained, monkeypatch):
    given, _ = config(rounds=1, batch_size=4000)
    deploy = app.task.settings(given["recommended"]) | {"site-noise-multiplier": 0.0}
    monkeypatch.setattr(app.task, "settings", lambda file: deploy)
    trained(given)
    table = pd.concat(map(app.task.read, Path(given["sites"]).iterdir()))
    inputs, labels = app.task.encode(table, deploy)
    errors = 0.5 - torch.nn.functional.one_hot(labels)
    lengths = errors.norm(dim=1) * (inputs.square().sum(dim=1) + 1).sqrt()
    expected = (errors * (2 / lengths).clamp(max=1)[:, None]).T @ inputs / sum(SIZES)
    weights = torch.load(given["out"])["weight"]
    torch.testing.assert_close(weights, -deploy["learning-rate"] * expected, atol=2e-5, rtol=0)


def test_a_round_with_too_few_sites_is_abandoned(app, config, trained, monkeypatch):
    honest = app.client_app.noisy_sum
    broken = lambda model, x, y, deploy: 1 / (len(y) - SIZES[0]) and honest(model, x, y, deploy)  # noqa: E731
    monkeypatch.setattr(app.client_app, "noisy_sum", broken)
    with pytest.raises(RuntimeError, match="every round was abandoned"):
        trained(config(rounds=1)[0])


@pytest.mark.slow
def test_its_recording_is_bounded_if_it_clips(config, trained, assessed):
    trained(given := config()[0])
    status, result, page = assessed(given)
    assert (status, result["runs"][0]["claim"]["verdict"]) == (0, "agrees")
    assert [x["status"] for x in result["risks"] if x["risk"] != "make-up"] == ["bounded"] * 4
    assert result["recommended"] == "as recorded"
    assert "bounded if the app clips as declared" in page
    assert "bounded by proof" not in page
    assert "Each person has one record" in page


def percentile_filter(sums):
    cut = np.percentile(np.abs(np.concatenate([x.ravel() for x in sums])), 10)
    return [np.where(np.abs(x) > cut, x, 0).clip(-5, 5) for x in sums]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["tenth", "filter", "bare"])
def test_with_its_noise_broken_it_exits_3(app, config, trained, assessed, monkeypatch, fault):
    honest, key = app.client_app.noisy_sum, "site-noise-multiplier"

    def broken(model, inputs, labels, deploy):
        def at(share):
            twin = app.task.model_of(deploy)
            twin.load_state_dict(model.state_dict())
            return honest(twin, inputs, labels, deploy | {key: share * deploy[key]})

        if fault == "bare":
            return [at(1)[0], at(0)[1]]
        return at(0.1) if fault == "tenth" else percentile_filter(at(0))

    monkeypatch.setattr(app.client_app, "noisy_sum", broken)
    trained(given := config()[0])
    status, result, page = assessed(given)
    assert (status, result["recommended"]) == (3, None)
    assert not any(x["status"] == "bounded" for x in result["risks"])
    assert "does NOT do the shared-dp-sgd that it claims" in page
    assert fault != "bare" or "the tensor bias" in page


@pytest.mark.slow
def test_it_runs_under_flwr_run(root, config, isolated, tmp_path):
    given, _ = config(rounds=2)
    pairs = " ".join(f"{key}='{value}'" for key, value in given.items())
    script = f'flwr run {root}/strategies/private_app --stream --run-config "{pairs}" '
    script += f"--federation-config num-supernodes={len(SIZES)}"
    environment = os.environ | {
        "HOME": str(tmp_path),
        "FLWR_HOME": str(tmp_path / "flwr"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [*isolated, sys.executable, Path(__file__).with_name("under_superlink.py"), script]
    with (tmp_path / "log").open("w") as log:
        subprocess.run(command, cwd=tmp_path, env=environment, stdout=log, stderr=log, check=True)
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert torch.load(given["out"])["weight"].any()
    assert len([*Path(given["trace"]).glob("server/*/*")]) == 2
