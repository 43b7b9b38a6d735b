"""Images and people, on a small made-up set and on the real LFWA+."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedlpl import InputError, Study
from fedlpl.commands import simulate
from fedlpl.data.dataset import Dataset
from fedlpl.data.people import labeled_by_person
from fedlpl.preparation.prepare import prepare


@pytest.fixture(scope="module")
def pictures():
    """Each person has a pattern of their own; `lit` brightens the top, and `red` adds red."""
    rng = np.random.default_rng(0)
    person = np.r_[np.zeros(200, int), rng.integers(1, 400, 1300)]
    lit, red, noise = rng.random((3, len(person))) < 0.5
    images = rng.normal(100, 25, (400, 3, 24, 24))[person] + rng.normal(0, 10, (1500, 3, 24, 24))
    images[lit, :, :12] += 40
    images[red, 0] += 40
    columns = {"lit": lit, "red": red, "noise": noise}
    table = pd.DataFrame({name: np.where(holds, "yes", "no") for name, holds in columns.items()})
    table = table.assign(identity=[f"person-{each}" for each in person]).astype("category")
    pixels = images.clip(0, 255).astype(np.uint8)
    return Dataset(
        "made-up", table, "", "lit", ("red", "noise"), pixels, "image", "identity", "cnn256"
    )


def scenario(pictures, **settings):
    quick = {"engine": "local", "defense": "none", "clients": 3, "rounds": 30, "batch_size": 8}
    return prepare(Study(**quick | {"probes": 0} | settings), dataset=pictures)


def people(scenario, rows):
    return set(scenario.data.dataset.table["identity"].iloc[rows])


def test_attacker_and_victims_share_nobody_unless_asked(pictures):
    apart = scenario(pictures)
    parts = [apart.data.split.attacker, apart.data.split.held_out, *apart.data.partitions]
    assert sum(len(people(apart, rows)) for rows in parts) == pictures.table["identity"].nunique()
    for together in (scenario(pictures, split_by="row"), scenario(pictures, sensitive="identity")):
        assert "person-0" in people(together, together.data.split.attacker)
        assert "person-0" in people(together, together.data.split.training)
    with pytest.raises(InputError, match="must recognize"):
        scenario(pictures, sensitive="identity", split_by="person")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=pytest.mark.slow),
        {"share": "activations", "layer": "conv1"},
        {"share": "activations", "setting": "split", "rounds": 80},
    ],
    ids=str,
)
def test_a_color_leaks_and_noise_does_not(pictures, settings):
    (run,) = simulate.simulate(scenario(pictures, **settings)).runs
    assert run.accuracy > 0.9
    assert [leak.verdict for leak in run.leakage] == ["leaks", "not shown"]


@pytest.mark.slow
def test_one_persons_presence(pictures):
    (leak,) = simulate.simulate(scenario(pictures, sensitive="identity")).runs[0].leakage
    assert (leak.property, leak.verdict) == ("identity=person-0", "leaks")


def test_few_people_can_be_the_secrets_values(pictures):
    kept = scenario(pictures, share="activations", sensitive="identity", min_records=7)
    counts = pictures.table["identity"].value_counts()
    assert kept.game.secrets[0].values == (counts >= 7).sum()
    assert len(kept.data.records) == counts[counts >= 7].sum()


def test_the_task_can_be_a_group_of_people(pictures):
    made = scenario(pictures, task="lit,red", label_by="person", sensitive="noise")
    labels = pd.Series(made.data.labels.codes).groupby(pictures.table["identity"], observed=True)
    assert (labels.nunique() == 1).all()
    assert len(made.data.labels.classes) == 4


def test_a_person_gets_their_commonest_labels_together():
    # Column by column, ann would get "x" and 1, which none of her records has.
    rows = [
        *(("ann", *cells) for cells in [("x", 2), ("x", 3), ("x", 4), ("y", 1), ("y", 1)]),
        *(("bob", *cells) for cells in [("y", 5), ("x", 6)]),
        *(("cy", *cells) for cells in [("x", 7), (None, 8), (None, 8)]),
        *((None, *cells) for cells in [("x", 9), ("y", 0), ("y", 0)]),
    ]
    table = pd.DataFrame(rows, columns=["who", "a", "b"])
    table = table.astype({"who": "category", "a": "category"})
    data = Dataset("made-up", table, "", "a", (), person="who")
    found = labeled_by_person(data, ["a", "b"]).table
    assert found["b"].tolist() == [1] * 5 + [5] * 2 + [8] * 3 + [9, 0, 0]
    assert found["a"].cat.codes.tolist() == [1] * 7 + [-1] * 3 + [0, 1, 1]
    with pytest.raises(InputError, match="--label-by person: made-up names no people"):
        labeled_by_person(replace(data, person=None), ["a"])


@pytest.mark.parametrize(("defense", "shared"), [("none", True), ("ldp", False)])
def test_resnet_says_when_it_shares_batchnorm_statistics(pictures, defense, shared):
    settings = {"model": "resnet18", "rounds": 1, "clients": 1, "sensitive": "none"}
    larger = replace(pictures, images=pictures.images.repeat(2, axis=2).repeat(2, axis=3))
    small = replace(
        larger, table=larger.table[-300:].reset_index(drop=True), images=larger.images[-300:]
    )
    made = scenario(small, defense=defense, **settings)
    assert ("BatchNorm" in str(made.model), "GroupNorm" in str(made.model)) == (shared, not shared)
    assert ("BatchNorm statistics" in simulate.simulate(made).runs[0].unprotected) == shared


@pytest.mark.slow
def test_the_real_faces_are_split_by_person():
    if not (Path(os.environ.get("FEDLPL_DATA_DIR", "/nowhere")) / "lfw").is_dir():
        pytest.skip("FEDLPL_DATA_DIR holds no lfw folder")
    real = prepare(Study(data="lfwa"))
    assert not people(real, real.data.split.attacker) & people(real, real.data.split.training)
    assert (real.study.task, real.study.model, real.plan.rounds) == (("Smiling",), "cnn256", 200)
    assert [about.rule for about in real.game.secrets] == ["Male=yes", "White=yes", "Pale_Skin=yes"]
    assert list(real.defenses) == ["none", "ldp:epsilon=2"]


def test_censoring_and_heuristics_train_on_images_at_any_layer(pictures):
    specs = ["focal:hide=red", "ceb+dropout", "sign", "qsgd"]
    study = scenario(pictures, defense=specs, layer="conv2", sensitive="none", clients=1, rounds=40)
    accuracies = {run.defense: run.accuracy for run in simulate.simulate(study).runs}
    assert min(accuracies.values()) > 0.8, accuracies
