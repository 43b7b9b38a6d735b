"""What apps in the wild do: miscount their records, straggle, send more, or use no labels."""

import copy
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from fedlpl import InputError
from fedlpl.attacks.property.clients import GradedClients, Stock
from fedlpl.attacks.property.learners import Spread
from fedlpl.commands.attack import attack as bench
from fedlpl.commands.attack import open_trace
from fedlpl.config.attack import AttackSettings
from fedlpl.config.plugins import module_in
from fedlpl.models.network import Records, seeded
from fedlpl.sources.app.rounds import Rounds
from fedlpl.sources.app.run import choose_run
from fedlpl_record import TraceWriter

RECIPE = {"optimizer": "sgd", "local_epochs": 1, "batch_size": 32}

CODE = """
import pandas as pd, torch
from torch import nn

def Sized(num_classes):
    return nn.Linear(16, num_classes)

def Convolution():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))

class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 2), nn.Linear(2, 16)

    def forward(self, inputs):
        return self.encoder(inputs)

def step(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()

def classify(model, inputs, labels):
    step(model, nn.functional.cross_entropy(model(inputs), labels))

def encode(model, inputs, labels):
    step(model, nn.functional.mse_loss(model.decoder(model(inputs)), inputs))

def rows(count=200, seed=0):
    inputs = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)) + 1
    return inputs, torch.arange(count) % 4, pd.DataFrame({"odd": (inputs[:, 0] > 1).numpy()})

def images(count=200, seed=0):
    draws = torch.Generator().manual_seed(seed)
    colors = nn.functional.interpolate(torch.rand(count, 3, 4, 4, generator=draws), scale_factor=2)
    return 4 * colors - 2, torch.arange(count) % 10, pd.DataFrame(index=range(count))

def held(records, each):
    inputs, labels, table = records(4 * each, seed=1)
    return inputs, labels, table.assign(client=table.index // each)

def held_rows():
    return held(rows, 32)

def held_images():
    return held(images, 1)
"""


@pytest.fixture
def opened(clinics, tmp_path):
    def record(changes, **flags):
        clinics.record(replace(clinics.KINDS["plain"], **changes), tmp_path)
        settings = clinics.flags("plain", tmp_path) | {"sensitive": "smoker"} | RECIPE | flags
        return open_trace(AttackSettings(**{k: v for k, v in settings.items() if v is not None}))

    return record


@pytest.fixture
def own(tmp_path):
    """Records one round of four clients with `CODE`, and returns the attack's settings."""
    (file := tmp_path / "own.py").write_text(CODE)
    code = module_in(file)

    def record(model, training, records, *arguments, **flags):
        start = seeded(lambda: getattr(code, model)(*arguments), 0)
        inputs, labels, _ = getattr(code, f"held_{records}")()
        (trace := TraceWriter(tmp_path / "trace")).sent(1, start)
        for client, held in enumerate(zip(inputs.chunk(4), labels.chunk(4), strict=True)):
            getattr(code, training)(trained := copy.deepcopy(start), *held)
            trace.received(client, trained)
        named = {"model": model, "data": records, "truth": f"held_{records}", "train": training}
        named = {flag: f"{file}:{name}" for flag, name in named.items()}
        return AttackSettings(folder=tmp_path / "trace", **named, **flags)

    return record


def notices(source):
    return " ".join(source.data_summary().notices)


def test_a_count_of_batches_is_told_from_one_of_records(opened):
    batches = {"patients": 256, "examples": lambda targets: len(targets) // 32}
    guessed = opened(batches, truth=None)
    assert guessed.budget.records == 256
    assert guessed.imitation.surrogate.training.rate == pytest.approx(0.08, rel=0.25)
    assert "taken to count batches of 32" in notices(guessed)
    assert "num-examples" not in notices(opened(batches))


@pytest.mark.parametrize("records", [8, 96])
def test_a_true_count_stands(opened, records):
    source = opened({"patients": records}, truth=None)
    assert (source.budget.records, "batches" in notices(source)) == (records, False)


def test_client_records_replaces_a_count_that_is_made_up(opened):
    constant = {"examples": lambda targets: 55_000}
    assert opened(constant, truth=None, client_records=96).budget.records == 96
    assert "num-examples is not the number of rows" in notices(opened(constant))
    with pytest.raises(InputError, match="--client-records is known from --truth"):
        opened(constant, client_records=96)


def test_stragglers_that_did_not_train_are_left_out(opened):
    turns = iter(range(1000))
    source = opened({"reply": lambda new, old, inputs: new if next(turns) % 3 == 1 else old})
    assert source.imitation.surrogate.training.rate == pytest.approx(0.08, rel=0.25)
    assert not source.doubts
    assert "return the model untrained" in notices(source)


def test_a_control_variate_that_outgrows_the_model_is_not_taken_for_it(tmp_path):
    model, trace = seeded(lambda: nn.Linear(3, 2), 0), TraceWriter(tmp_path)
    weights = [x.detach() for x in model.parameters()]
    for number, times in ((1, 1.1), (2, 9.0)):
        trace.sent(number, [*weights, *(times * x for x in weights)])
        trace.received(0, [x - 0.01 for x in weights])
    for each in Rounds(choose_run(tmp_path, None), model):
        torch.testing.assert_close(each.updates, torch.full((1, 8), 0.01))


def test_the_trace_gives_the_classes_that_the_data_lacks(own):
    source = open_trace(own("Sized", "classify", "rows", 7, sensitive="odd"))
    assert len(source.data.labels.classes) == 7


def test_an_autoencoder_with_more_labels_than_outputs_opens_and_gives_no_comfort(own):
    source = open_trace(own("Autoencoder", "encode", "rows", sensitive="odd"))
    assert source.imitation.agreement > 0.9
    assert ["not one on the model's predictions" in doubt for doubt in source.doubts] == [True]


def test_an_apps_images_are_rebuilt_and_shown(own):
    settings = own(
        "Convolution", "classify", "images", attack=("sme:steps=100",), trials=4, examples=True
    )
    result = bench(open_trace(settings), settings)
    (psnr,) = (entry for entry in result.results if entry.headline)
    assert (psnr.verdict, psnr.score > psnr.baseline + 3) == ("leaks", True)
    assert result.examples[0].images[0].psnr > psnr.baseline


def test_one_message_is_too_few_for_not_shown(own):
    settings = own("Sized", "classify", "rows", 7, attack=("labels",), trials=1)
    assert not (source := open_trace(settings)).doubts
    assert {entry.verdict for entry in bench(source, settings).results} == {"inconclusive"}


def test_a_right_imitation_of_few_small_clients_is_not_called_poor(own):
    settings = own("Convolution", "classify", "images", attack=("labels",))
    assert open_trace(settings).doubts[0].startswith("the imitation cannot be checked")


def test_a_stranger_is_named_as_the_truth_has_it(own, tmp_path):
    settings = own("Sized", "classify", "rows", 4, sensitive="odd")
    next((tmp_path / "trace").glob("server/*/*-3.*")).unlink()
    assert "such as '3';" in notices(open_trace(settings.model_copy(update={"examples": True})))


def test_a_file_in_a_package_imports_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (package := tmp_path / "their_package").mkdir()
    (package / "__init__.py").write_text("WIDTH = 5")
    (package / "task.py").write_text("from their_package import WIDTH")
    assert module_in(package / "task.py").WIDTH == 5


def test_shadows_may_hold_a_property_under_one_label_only():
    stock = Stock(np.arange(400) % 2, np.arange(400)[None] % 4 < 2, np.arange(400), 2)

    def likeness(by_label):
        prior = GradedClients([400], np.full((1, 2), 0.5), by_label)
        rows = prior.shadows(stock, torch.zeros(400, 1), 200, np.random.default_rng(0))
        shares = [pd.Series(stock.holds[0, x]).groupby(stock.labels[x]).mean() for x in rows]
        return np.corrcoef(np.transpose(shares))[0, 1]

    assert 0.25 < likeness(True) < 0.75 < 0.9 < likeness(False)


def test_spread_tells_mixed_clients_from_pure_ones_once_the_mean_is_gone():
    rng, layer, way = np.random.default_rng(0), nn.Linear(6, 40), np.eye(6)[2]
    holds = rng.random((1, 600)) < 0.5
    inputs = torch.tensor(rng.normal(size=(600, 6)) + 3 * holds[0, :, None] * way)
    records = Records(inputs, torch.zeros(600, dtype=torch.int64))
    own = SimpleNamespace(records=records, holds=holds, folds=np.split(np.arange(600), 2))
    network = SimpleNamespace(parameters=[*layer.parameters()])
    spread = Spread(SimpleNamespace(auxiliary=own), network, torch.arange(240))
    mixed = np.arange(800) % 2
    # Each unit's update has the covariance of the centered inputs.
    rows = rng.normal(size=(800, 80, 6)) * np.sqrt(1 + mixed[:, None, None] * way)
    shadows, victims = np.split(rows.reshape(800, -1), 2)
    assert roc_auc_score(mixed[400:], spread.read(0, shadows, mixed[:400], victims)[1]) > 0.95
    pure = rng.normal(size=victims.shape)
    assert (
        abs(roc_auc_score(mixed[400:], spread.read(0, shadows, mixed[:400], pure)[1]) - 0.5) < 0.1
    )
