"""A recording takes a simulation's flags, whether fedlpl stored it or a user's app did."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
from flwr.serverapp.strategy import FedAvg

import fedlpl
from fedlpl.commands.attack import attack, open_trace
from fedlpl.config.attack import AttackSettings
from fedlpl.flower import RecordingMod
from fedlpl.storage import checkpoints

TASK = Path(__file__).with_name("their_task.py")
ROUNDS = 4
SMALL = {"clients": 4, "rounds": ROUNDS, "sensitive": "sex", "effort": 0.15}
SMALL |= {"defense": "none", "engine": "local", "keep_trace": True}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulation")
    fedlpl.run(fedlpl.Study(**SMALL, probes=20, out=folder))
    return {"folder": folder}


@pytest.fixture(scope="module")
def app(run_app, task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    run_app(FedAvg(fraction_evaluate=0.0), 24, rounds=ROUNDS, mods=[RecordingMod(folder)])
    task.truth(24).to_csv(folder / "truth.csv", index=False)
    code = {"model": f"{TASK}:Net", "data": f"{TASK}:auxiliary", "truth": str(folder / "truth.csv")}
    return code | {"folder": folder, "sensitive": "shown", "task": "outcome", "effort": 0.15}


@pytest.fixture(params=["simulation", "app"])
def recording(request):
    return request.getfixturevalue(request.param)


def attacked(flags, stop_after=None):
    """The run, and the rounds that went by."""
    settings, rounds = AttackSettings(**flags), set()

    def progress(doing, done):
        if isinstance(done, int):  # a fraction comes from within a round
            rounds.add(done)
        if done == stop_after:
            raise Killed

    (run,) = attack(open_trace(settings), settings, lambda steps: nullcontext(progress)).runs
    return run.model_dump(exclude={"updates_per_second"}), sorted(rounds - {0})


def words(flags):
    named = {name: value for name, value in flags.items() if name != "folder"}
    return [flags["folder"], *(x for name, value in named.items() for x in (f"--{name}", value))]


def test_a_stopped_attack_goes_on_to_the_same_answer(recording, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MIN_SECONDS_APART", 0.0)
    monkeypatch.setattr(checkpoints, "_MAX_SHARE_OF_TIME", float("inf"))
    flags = recording | {"probes": 20}
    whole, _ = attacked(flags)
    with pytest.raises(Killed):
        attacked(flags | {"out": tmp_path}, stop_after=2)
    with pytest.raises(fedlpl.InputError, match="probes"):
        attacked(flags | {"out": tmp_path, "resume": True, "probes": 30})
    assert attacked(flags | {"out": tmp_path, "resume": True}) == (whole, [3, 4])
    assert not list(tmp_path.glob("checkpoints/*"))


def test_the_metric_and_the_probes_are_the_user_s(recording):
    (run,) = fedlpl.attack(**recording, metric="auroc", probes=30).runs
    assert (run.metric, run.whole_run[0].trials) == ("auroc", 30)
    assert run.metrics["auroc"] != run.accuracy
    assert not fedlpl.attack(**recording, probes=0).runs[0].whole_run


def test_a_metric_of_another_task_is_refused(recording):
    with pytest.raises(fedlpl.InputError, match="--metric r2"):
        fedlpl.attack(**recording, metric="r2")


@pytest.mark.parametrize("limit", ["max-gain", "max-run-gain"])
def test_a_leak_past_the_limit_fails_the_command(recording, fedlpl_command, limit):
    outcome = fedlpl_command("attack", *words(recording | {limit: 0.05}), "--json")
    assert outcome.exit_code == 3
    assert not json.loads(outcome.stdout)["gate"]["passed"]


def test_a_limit_on_the_run_needs_probes(recording):
    with pytest.raises(fedlpl.InputError, match="--max-run-gain"):
        fedlpl.attack(**recording, probes=0, max_run_gain=0.9)


def test_a_limit_is_not_passed_because_the_simulation_measured_nothing(tmp_path):
    fedlpl.run(fedlpl.Study(**SMALL, probes=0, out=tmp_path / "unprobed"))
    with pytest.raises(fedlpl.InputError, match="--max-run-gain"):
        fedlpl.attack(tmp_path / "unprobed", max_run_gain=0.9)
    fedlpl.run(fedlpl.Study(**SMALL | {"sensitive": "none"}, out=tmp_path / "unasked"))
    with pytest.raises(fedlpl.InputError, match="--sensitive"):
        fedlpl.attack(tmp_path / "unasked", max_gain=0.9)
