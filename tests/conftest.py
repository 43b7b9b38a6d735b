import copy
import dataclasses
import importlib.util
import os
import subprocess
import sys
from functools import cache, partial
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
from fedlpl.commands.attack import open_trace
from fedlpl.commands.bench import attacked
from fedlpl.commands.simulate import simulate as run_scenario
from fedlpl.config.attack import AttackSettings
from fedlpl.core import Question
from fedlpl.data import adult as adult_data
from fedlpl.data.catalog import for_study
from fedlpl.data.people import grouped
from fedlpl.games.messages import MessageChallenger, MessageGame
from fedlpl.measure import measure
from fedlpl.models.network import seeded
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Frozen, Simulation
from fedlpl_record import TraceWriter

ROOT = Path(__file__).parent.parent
TASK = ROOT / "tests/sources/their_task.py"
WORDS = 300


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
def notes():
    """Made-up texts. Each `tone` and each `side` has words of its own, and `coin` has none."""
    rng, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(rng.choice(letters, 5)) for _ in range(WORDS)])
    tone, side, coin = rng.integers(2, size=(3, 1000))
    texts = [
        " ".join(words[rng.permutation([*rng.integers(40, WORDS, rng.integers(3, 10)), *marks])])
        for marks in np.column_stack([10 * tone, 20 + 10 * side]) + rng.integers(10, size=(1000, 2))
    ]
    columns = {"tone": 3 + 5 * tone + rng.integers(2, size=1000), "side": np.where(side, "l", "r")}
    return pd.DataFrame({"note": texts, **columns, "coin": np.where(coin, "heads", "tails")})


@pytest.fixture(scope="session")
def tiny(notes, tmp_path_factory):
    """Saves a small untrained transformer of some kind, and returns its value of --model."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    words = ["[UNK]", "[CLS]", *sorted({*" ".join(notes["note"]).split()}), "[END]"]

    @cache
    def saved(kind):
        folder = tmp_path_factory.mktemp(kind)
        splitter = Tokenizer(models.WordLevel({x: at for at, x in enumerate(words)}, "[UNK]"))
        splitter.pre_tokenizer = pre_tokenizers.Whitespace()
        if kind.endswith("bert"):
            splitter.post_processor = processors.TemplateProcessing(
                "[CLS] $A", special_tokens=[("[CLS]", 1)]
            )
        marks = {"unk_token": "[UNK]", "cls_token": "[CLS]", "eos_token": "[END]"}
        PreTrainedTokenizerFast(tokenizer_object=splitter, **marks).save_pretrained(folder)
        sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
        sizes |= {"vocab_size": len(words), "max_position_embeddings": 16, "intermediate_size": 64}
        ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), len(words) - 1)
        config = AutoConfig.for_model(kind, **sizes, **ids, initializer_range=0.1)
        seeded(partial(AutoModel.from_config, config), 0).save_pretrained(folder)
        return f"hf:{folder}"

    return saved


def _leads(table):
    """Three smooth leads, each on a scale of its own. They show income and sex, and not race."""
    coarse = torch.randn(len(table), 3, 8, generator=torch.Generator().manual_seed(0))
    leads = torch.nn.functional.interpolate(coarse, 32, mode="linear").numpy()
    wave = np.sin(np.arange(32) / 2)
    leads[(table["income"] == ">50K").to_numpy(), 0] += wave
    leads[(table["sex"] == "Female").to_numpy(), 1] += 3 * wave
    return (leads * [[1e-3], [1], [500]] + [[0], [-4], [2000]]).astype(np.float32)


@pytest.fixture(scope="session")
def samples(adult, notes):
    """A small data set of each modality. A new one needs its own here."""
    rows = dataclasses.replace(adult, table=adult.table.drop(columns=["noise", "echo"]).head(3000))
    # Smooth, and each unlike the others.
    coarse = torch.rand(300, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    images = (255 * torch.nn.functional.interpolate(coarse, (22, 22), mode="bilinear")).byte()
    pictures = {"table": rows.table.head(300), "images": images.numpy()}
    leads = {"table": rows.table.head(1200), "signals": _leads(rows.table.head(1200))}
    written = dataclasses.replace(for_study(Study(data=notes, text="note")), readings=())
    return {
        "table": rows,
        "image": dataclasses.replace(rows, **pictures, modality="image"),
        "signal": dataclasses.replace(rows, **leads, modality="signal", model="signalnet"),
        "text": dataclasses.replace(written, task="tone>=7", sensitive=("side",)),
    }


@pytest.fixture(scope="session")
def scenario_of(adult):
    """A short local study; `rows` takes a sample of Adult."""

    def make(rows=None, drop=(), **settings):
        usual = {"engine": "local", "device": "cpu", "defense": "none", "rounds": 30, "probes": 0}
        study = Study(drop=("noise", "echo", *drop), **usual | settings)
        table = adult.table
        if rows is not None:
            table = table.sample(rows, random_state=study.seed).reset_index(drop=True)
        return prepare(study, dataset=grouped(dataclasses.replace(adult, table=table), study.group))

    return make


@pytest.fixture(scope="session")
def simulate(scenario_of):
    return lambda **settings: run_scenario(scenario_of(**settings))


@pytest.fixture
def small(scenario_of):
    """About the least scenario in which a leak shows."""
    return partial(scenario_of, rows=8000, clients=4, rounds=25, sensitive="sex", effort=0.3)


@pytest.fixture(scope="session")
def task():
    spec = importlib.util.spec_from_file_location("their_task", TASK)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def recorded_app(task, tmp_path):
    """Opens, with its truth, the trace of FedAvg on a user's task."""

    def record(clients=30, rounds=6, opened=True, **settings):
        model, trace = seeded(task.Net, 0), TraceWriter(tmp_path)
        for number in range(1, rounds + 1):
            models = [copy.deepcopy(model) for _ in range(clients)]
            trace.sent(number, model)
            for client, own in enumerate(models):
                seeded(partial(task.train, own, *task.records_of(client)[:2]), number)
                trace.received(client, own)
            states = [each.state_dict() for each in (model, *models)]
            model.load_state_dict({k: sum(x[k] for x in states[1:]) / clients for k in states[0]})
        task.truth(clients).to_csv(truth := tmp_path / "truth.csv", index=False)
        code = {"model": f"{TASK}:Net", "data": f"{TASK}:auxiliary", "train": f"{TASK}:train"}
        columns = {"sensitive": "shown", "task": "outcome"}
        settings = {"folder": tmp_path, "truth": truth, "effort": 0.15} | code | columns | settings
        return open_trace(AttackSettings(**settings)) if opened else settings

    return record


@pytest.fixture(scope="session")
def scored():
    """The scores of any attack, in any game, on any source, by metric."""

    def score(source, game, attack):
        return {x.metric: x for x in attacked(source, Question(game, attack), 0).scores}

    return score


@pytest.fixture(scope="session")
def federate():
    """Trains under the only defense, with no attacker: the federation, its end, and its views."""

    def train(scenario):
        source = Simulation(scenario).source(*scenario.defenses)
        views = list(source.rounds())
        return source.federation, source.trained, views

    return train


class _Listener(MessageAttack):
    def guess(self, seen, known):
        return Guess(seen.message)


class _Collector(MessageChallenger):
    def _score(self, sent, guess):
        self._scored.append(sent)


class _Intercepting(MessageGame):
    def start(self, source, attack):
        return _Collector(source, self, attack)


@pytest.fixture(scope="session")
def intercepted():
    """What clients send at fixed weights, trial by trial, and what an attacker then knows."""

    def listen(scenario, trials=(0,), snapshot=None):
        question = Question(_Intercepting(trials=trials), _Listener())
        (challenger,) = measure(Frozen(scenario, question, snapshot), [question]).challengers
        return challenger._scored, challenger._known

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
