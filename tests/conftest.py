import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import fedlpl.federation  # noqa: F401  (turns off Flower's telemetry before a test imports Flower)
from fedlpl import Study
from fedlpl.attacks.base import Guess, MessageAttack
from fedlpl.cli import app
from fedlpl.data import adult as adult_data
from fedlpl.data.people import grouped
from fedlpl.games.messages import MessageChallenger, MessageGame
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.frozen import Frozen
from fedlpl.sources.live import Live
from fedlpl.workflows.pipeline import Pipeline
from fedlpl.workflows.simulate import simulate as run_scenario

ROOT = Path(__file__).parent.parent


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def _own_cache_and_one_thread(tmp_path_factory):
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDLPL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def adult():
    """Adult, with two columns that say nothing beyond the label."""
    dataset = adult_data.load(None)
    rng = np.random.default_rng(0)
    noise = rng.random(len(dataset)) < 0.4
    echo = (dataset.table["income"] == ">50K").to_numpy() ^ (rng.random(len(dataset)) < 0.3)
    added = {
        name: pd.Categorical(np.where(column, "yes", "no"))
        for name, column in (("noise", noise), ("echo", echo))
    }
    return dataclasses.replace(dataset, table=dataset.table.assign(**added))


@pytest.fixture(scope="session")
def scenario_of(adult):
    """A short local study; `rows` takes a sample of Adult."""

    def make(rows=None, drop=(), **settings):
        settings = {"engine": "local", "device": "cpu", "defense": "none", "rounds": 30} | settings
        study = Study(drop=("noise", "echo", *drop), **settings)
        table = adult.table
        if rows is not None:
            table = table.sample(rows, random_state=study.seed).reset_index(drop=True)
        return prepare(study, dataset=grouped(dataclasses.replace(adult, table=table), study.group))

    return make


@pytest.fixture(scope="session")
def simulate(scenario_of):
    return lambda **settings: run_scenario(scenario_of(**settings))


@pytest.fixture(scope="session")
def federate():
    """Trains under the scenario's only defense, with no attacker: the job, its end, its views."""

    def train(scenario, game=None):
        source, views = Live(scenario), []
        job = source.job(*scenario.defenses, game or source.game)
        return job, source.rounds(job, views.append), views

    return train


class _Listener(MessageAttack):
    def guess(self, seen, known):
        return Guess(seen.message)


class _Collector(MessageChallenger):
    def _judge(self, sent, guess):
        self._scored.append(sent)


class _Intercepting(MessageGame):
    def challenger(self, job, attack):
        return _Collector(job, attack, self.trials)


@pytest.fixture(scope="session")
def intercepted():
    """What clients send at fixed weights, trial by trial, and what an attacker then knows."""

    def listen(scenario, trials=(0,), snapshot=None):
        source = Frozen(scenario, snapshot, attack := _Listener())
        pipeline = Pipeline(source, _Intercepting(trials=trials), attack)
        return pipeline.play(lambda played: (played.challenger._scored, played.challenger._known))

    return listen


@pytest.fixture
def fedlpl_command(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="session")
def isolated():
    """A command's prefix that leaves it no network but its own loopback, which starts down."""
    prefix = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    try:
        subprocess.run([*prefix, sys.executable, "-c", ""], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine cannot make a network namespace")
    return prefix
