"""Studies of the user's own model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedlpl
from fedlpl import InputError, Study, Sweep
from fedlpl.preparation import fingerprints
from fedlpl.preparation.own_model import raw_module
from fedlpl.preparation.prepare import prepare

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {name: _rng.choice(["no", "yes"], 1500) for name in ("secret", "other", "noise")}
    | {"x": (_x := _rng.normal(size=1500)), "y": np.where(_x > 0, "high", "low")}
)
QUICK = {"data": TABLE, "task": "y", "sensitive": "secret", "drop": "noise", "defense": "none"}
QUICK |= {"engine": "local", "device": "cpu", "rounds": 30, "probes": 0}
SOURCE = """
from torch import nn
def build(features, classes):
    return nn.Sequential(nn.Linear(features, 8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, classes))
def shaped(input_shape, num_classes=10, hidden=5): return nn.Linear(input_shape[0], num_classes)
def terse(d, k): return nn.Linear(d, k)
def needy(features, hidden): ...
def broken(): return 1 / 0
def empty(): return None
"""


class Gated(nn.Module):
    """No quick rule covers its gate, and it draws from torch's own generator."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(5))
        self.hidden, self.head = nn.Linear(5, 16), nn.Linear(16, 1)

    def forward(self, x):
        x = self.hidden(x * self.gate).relu_()
        return self.head(nn.functional.dropout(x, 0.1, self.training)).squeeze()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def test_a_module_from_python_leaks_its_input_and_not_noise():
    given = Gated()
    first = given.hidden.weight.clone()
    result = fedlpl.run(
        Study(**QUICK | {"model": given, "sensitive": "secret,noise", "rounds": 16})
    )
    assert [leak.verdict for leak in result.runs[0].leakage] == ["leaks", "not shown"]
    stored = json.loads(result.to_json())["study"]
    assert (stored["model"], stored["data"]) == ("<Gated>", "<DataFrame>")
    assert given.hidden.weight.equal(first)


@pytest.mark.parametrize(
    "settings",
    [
        {"defense": "dp-sgd"},
        {"defense": "maxent:hide=secret+dp-sgd", "share": "updates"},
        {"share": "activations", "setting": "split", "layer": "hidden"},
    ],
)
def test_a_model_that_draws_repeats_exactly(settings):
    study = Study(**QUICK | {"model": Gated(), "sensitive": "none", "rounds": 2} | settings)
    first, again = (fedlpl.run(study).runs[0] for _ in range(2))
    assert first.model_sha256 == again.model_sha256
    assert first.learning_curve[-1].loss != first.learning_curve[0].loss


@pytest.mark.parametrize("name", ["shaped", "terse"])
def test_a_builder_gets_the_sizes_that_it_asks_for(file, name):
    assert raw_module(f"{file}:{name}", (7,), 3).weight.shape == (3, 7)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("biuld", {}, "did you mean 'build'"),
        ("needy", {}, "no value for its parameter 'hidden'"),
        ("broken", {"partition": "x"}, "(?s)--partition.*building it raised ZeroDivisionError"),
        ("empty", {}, "returns a NoneType"),
        ("build", {"layer": "fc"}, "no hidden layer 'fc'; choose from 0, 1, 2"),
        ("terse", {"share": "activations"}, "--share activations needs a layer"),
        ("terse", {"defense": "dropout"}, "--defense dropout needs a layer"),
    ],
)
def test_an_unsound_model_is_refused_before_the_run(file, name, settings, words):
    with pytest.raises(InputError, match=words):
        prepare(Study(**QUICK | {"model": f"{file}:{name}"} | settings))


def test_what_weakens_the_attack_or_cannot_travel_is_said():
    bare = prepare(Study(**QUICK | {"model": nn.Linear(5, 2, bias=False)}))
    assert "leaks may be understated" in bare.data.dataset.notices[-1]
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(5, 2))
    with pytest.raises(InputError, match=r"sending it to a worker.*--engine local"):
        prepare(Study(**QUICK | {"model": normed, "engine": "ray"}))


def test_compare_notices_a_changed_model(file):
    def reused(model):
        settings = {"model": model, "rounds": 1, "seeds": 1, "learning_rate": 0.1}
        return fedlpl.compare(Sweep(**QUICK | settings | {"game": "natural"})).cells_reused

    assert [reused(f"{file}:build"), reused(f"{file}:build")] == [0, 1]
    file.write_text(SOURCE.replace("ReLU", "Tanh"))
    assert reused(f"{file}:build") == 0
    given = Gated()

    def fingerprint():
        return fingerprints.of_inputs(prepare(Study(**QUICK | {"model": given})))

    first = fingerprint()
    assert fingerprint() == first
    given.gate.data[0] = 2
    assert fingerprint() != first
    assert reused(given) == 0
