"""What Python programs can pass in, and take out."""

import importlib
import io
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

import fedlpl
from fedlpl.preparation import fingerprints
from fedlpl.preparation.prepare import prepare

ROWS = 3000
RNG = np.random.default_rng(0)
SEX = RNG.random(ROWS) < 0.4
X = RNG.normal(size=(ROWS, 4)).round(3) + 2.0 * SEX[:, None] * np.array([0, 1, 1, 0])
Y = (X[:, 0] > 0).astype(int)
QUICK = {"engine": "local", "defense": "none", "rounds": 12, "probes": 0, "batch_size": 16}


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return torch.tensor(X[row]), int(Y[row]), {"sex": "F" if SEX[row] else "M"}


class Scaled(fedlpl.CustomDefense):
    factor: float = 0.5

    def protect(self, messages, generator):
        return self.factor * messages


def prepared(data, **settings):
    return prepare(fedlpl.Study(data=data, **QUICK | settings))


def test_every_public_name_is_listed_and_found():
    assert {"assess", "attack", "run"} <= set(fedlpl.__all__) <= set(dir(fedlpl))
    assert all(getattr(fedlpl, name) for name in fedlpl.__all__)


@pytest.mark.parametrize(
    "data",
    [
        (X, Y, {"sex": SEX}),
        [X, Y, SEX],
        (torch.tensor(X), torch.tensor(Y), pd.Series(SEX, name="sex", index=np.arange(ROWS) + 5)),
        (pd.DataFrame(X), pd.Series(Y), pd.DataFrame({"sex": SEX})),
        (X, Y.astype(float)[:, None], {"sex": SEX}),
        TensorDataset(*map(torch.tensor, (X, Y, SEX))),
        Items(),
        [Items()[row] for row in range(ROWS)],
    ],
    ids=[
        "arrays",
        "a list",
        "tensors",
        "pandas",
        "a column of floats",
        "TensorDataset",
        "Dataset",
        "items",
    ],
)
def test_every_form_of_the_same_records_gives_the_same_study(data):
    scenario = prepared(data)
    public = X[scenario.data.split.attacker]
    expected = (X - public.mean(axis=0)) / public.std(axis=0)
    assert scenario.data.records.inputs.numpy() == pytest.approx(
        expected, abs=0.01
    )  # and no secret
    assert (scenario.data.labels.codes == Y).all()
    assert (scenario.game.secrets[0].holds == SEX).all()


def test_named_arrays_are_columns_like_any_other():
    scenario = prepared({"x": X, "y": Y, "sex": SEX}, task="y", sensitive="sex")
    assert scenario.data.inputs == ("x_1", "x_2", "x_3", "x_4", "sex")


def test_a_secret_may_be_one_of_the_inputs():
    scenario = prepared((pd.DataFrame({"a": X[:, 1], "sex": SEX}), Y, {"sex": SEX}))
    assert (scenario.data.inputs, scenario.study.sensitive) == (("a", "sex"), ("sex",))


@pytest.mark.parametrize("inputs", [X > 0, torch.tensor(X).bfloat16()], ids=["bool", "bfloat16"])
def test_an_array_keeps_its_width(inputs):
    assert prepared((inputs, Y, SEX)).data.records.inputs.shape == X.shape


def test_images_keep_their_pixels_and_many_classes_stay_classes():
    images = torch.randint(256, (600, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    scenario = prepared(TensorDataset(images / 255, torch.arange(600) % 20), sensitive="none")
    assert (scenario.data.records.inputs == images).all()
    assert len(scenario.data.labels.classes) == 20


@pytest.mark.parametrize("names", [None, ["b", "c", "a"]])
def test_each_client_trains_on_its_own_data_set_in_the_order_given(names):
    parts = np.split(np.arange(ROWS), [400, 2000])
    data = [(X[rows], Y[rows], {"sex": SEX[rows]}) for rows in parts]
    data = dict(zip(names, data, strict=True)) if names else data
    scenario = prepared(data)
    assert all(np.isin(*pair).all() for pair in zip(scenario.data.partitions, parts, strict=True))
    result = fedlpl.run(fedlpl.Study(data=data, **QUICK | {"rounds": 1, "sensitive": "none"}))
    assert result.data.sites == (names or ["client 0", "client 1", "client 2"])


@pytest.mark.slow
def test_a_flower_partitioner_lays_out_the_clients(tmp_path):
    from datasets import Dataset
    from flwr_datasets.partitioner import DirichletPartitioner, NaturalIdPartitioner

    frame = pd.DataFrame({"a": X[:, 0], "y": Y, "sex": SEX, "ward": np.arange(ROWS) % 3})
    named = {"task": "y", "sensitive": "sex"}
    scenario = prepared(frame, partition=NaturalIdPartitioner("ward"), **named)
    assert sorted(tuple(set(rows % 3)) for rows in scenario.data.partitions) == [(0,), (1,), (2,)]

    (assigned := NaturalIdPartitioner("ward")).dataset = Dataset.from_pandas(frame)
    assert prepared(assigned, **named).study.clients == 3

    def compared(alpha):
        own = {"partition": DirichletPartitioner(4, "y", alpha), "seeds": 1, "learning_rate": 0.1}
        return fedlpl.compare(fedlpl.Sweep(data=frame, **QUICK | named | own | {"rounds": 2}))

    even, skewed = compared(1000), compared(1)
    assert not skewed.cells_reused
    assert np.ptp(even.data.client_rows) < 100 < np.ptp(skewed.data.client_rows)

    own = {"partition": DirichletPartitioner(4, "y", 1), "out": tmp_path, "keep_trace": True}
    live = fedlpl.run(fedlpl.Study(data=frame, **QUICK | named | own))
    assert fedlpl.attack(tmp_path, data=frame).runs[0].leakage == live.runs[0].leakage


@pytest.mark.parametrize(
    ("data", "settings", "words"),
    [
        (X, {}, "^the ndarray has no labels"),
        ((X, Y[:-1]), {}, "3,000 in x, 2,999 in label"),
        (DataLoader(Items()), {}, "pass its `dataset`"),
        (([[1, 2], [1]] * 50, [0, 1] * 50), {}, "no regular array"),
        ([], {}, "no client's data set"),
        ([(X, Y), (X[:, :2], Y)], {}, "other inputs or labels"),
        ([(X, Y, SEX), (X, Y, SEX)], {"clients": 5}, "but 2 were given"),
        ((X, Y), {}, "--sensitive is missing"),
        ((X, Y, SEX), {"defense": fedlpl.Study()}, "is not a defense"),
    ],
)
def test_what_cannot_be_read_is_named(data, settings, words):
    with pytest.raises(fedlpl.InputError, match=words):
        prepared(data, **settings)


def test_defense_objects_run_alone_and_in_chains():
    defenses = ["none", Scaled(factor=1), Scaled, ("topk:keep=1", Scaled(factor=0.5))]
    settings = QUICK | {"defense": defenses, "sensitive": "none", "learning_rate": 0.1}
    runs = fedlpl.run(fedlpl.Study(data=(X, Y), **settings)).runs
    assert [run.defense for run in runs][1:] == [
        "Scaled:factor=1.0",
        "Scaled",
        "topk:keep=1+Scaled:factor=0.5",
    ]
    models = [run.model_sha256 for run in runs]
    assert models[0] == models[1] != models[2] == models[3]


def test_a_class_that_is_defined_again_is_not_answered_from_the_cache():
    def key(factor):
        class Own(fedlpl.CustomDefense):
            def protect(self, messages, generator):
                return factor * messages

        return fingerprints.of_study(fedlpl.Study(defense=Own()))

    assert key(1) == key(1) != key(2)


def test_a_plug_ins_key_leaves_out_libraries_installed_elsewhere(monkeypatch):
    found = {}
    monkeypatch.setattr("sys.prefix", "/another/environment")
    monkeypatch.setattr("sys.base_prefix", "/another/python")
    fingerprints._gather(importlib.import_module(__name__), found)
    assert "numpy" not in found


@pytest.fixture(scope="module", params=["=1+1", r"\input{x}", "<script>"])
def named(request):
    data = {request.param: (X, Y, {"sex": np.where(SEX, request.param, "no")})}
    settings = QUICK | {"rounds": 60, "sensitive": "sex"}
    return request.param, fedlpl.run(fedlpl.Study(data=data, **settings))


def test_trials_give_back_the_scores_and_survive_saving(named, tmp_path):
    (tmp_path / "result.json").write_text(named[1].to_json())
    result = fedlpl.Result.load(tmp_path)
    trials, row = result.to_frame("trial"), result.to_frame().iloc[0]
    assert len(trials) == row["trials"]
    assert roc_auc_score(trials["truth"], trials["score"]) == pytest.approx(row["auc"], abs=1e-3)
    assert (trials["truth"] == trials["guess"]).mean() == pytest.approx(row["attack_accuracy"])


def test_users_text_stays_text(named):
    name, result = named
    leak = result.runs[0].leakage[0].model_copy(update={"about": name})
    result = result.model_copy(
        update={"runs": [result.runs[0].model_copy(update={"leakage": [leak]})]}
    )
    cell = pd.read_csv(io.StringIO(result.to_csv()))["secret"][0]
    assert cell == {"=1+1": "'=1+1"}.get(name, name)
    commands = set(re.findall(r"\\([a-z]+)", result.to_latex()))
    assert not {x for x in commands if not x.startswith("text")} - {
        "begin",
        "end",
        "toprule",
        "midrule",
        "bottomrule",
    }
    assert "<script" not in result._repr_html_()
    assert result.figures()["gains"]._repr_png_().startswith(b"\x89PNG")


def test_a_secret_with_no_score_keeps_its_row():
    result = fedlpl.run(fedlpl.Study(data=(X, Y, SEX), **QUICK | {"rounds": 1, "clients": 2}))
    assert result.to_frame()["verdict"].tolist() == ["not scored"]
    assert "not scored" in result.to_latex()
