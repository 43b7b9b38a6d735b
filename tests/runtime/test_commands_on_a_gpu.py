"""Every command on a GPU, at a tiny size: on the pretend one, and on a real one if there is one."""

import json

import pytest

import fedlpl
from fedlpl.audit.auditor import audit
from fedlpl.commands.simulate import simulate
from fedlpl.config.commands import AuditSettings
from fedlpl.preparation.prepare import prepare

QUICK = {"effort": 0.02, "device": "cuda"}


@pytest.fixture
def on_a_gpu(a_gpu, tmp_path, monkeypatch):
    """Calls a function where there is a GPU, and sees that it sent something there."""
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path / "cache"))

    def call(function, *arguments, **named):
        with a_gpu() as pretend:
            found = function(*arguments, **named)
        assert pretend is None or pretend.sent
        assert not getattr(found, "failures", None)
        return found

    return call


@pytest.fixture
def study(adult):
    table = adult.table[["age", "sex", "race", "hours-per-week", "income"]].head(900)
    sizes = {"clients": 3, "rounds": 2, "batch_size": 8, "engine": "local"}
    return {"data": table, "task": "income", "sensitive": "sex"} | sizes | QUICK


def test_simulate_and_then_attack(on_a_gpu, study, tmp_path):
    kept = {"keep_trace": True, "out": tmp_path / "run", "defense": "dp-sgd", "probes": 10}
    (live,) = on_a_gpu(fedlpl.run, fedlpl.Study(**study | kept)).runs
    (again,) = on_a_gpu(fedlpl.attack, tmp_path / "run", device="cuda").runs
    assert again.whole_run[0].auc == pytest.approx(live.whole_run[0].auc, abs=0.05)
    labels = on_a_gpu(fedlpl.attack, tmp_path / "run", attack="labels", trials=2, device="cuda")
    assert labels.results[0].score is not None


def test_a_stopped_run_goes_on(on_a_gpu, study, tmp_path, monkeypatch, caplog):
    def stop(doing, done):
        if done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("fedlpl.storage.checkpoints._MIN_SECONDS_APART", 0)
    own = study | {"rounds": 4, "defense": "dp-sgd", "probes": 10, "optimizer": "adam"}
    with pytest.raises(KeyboardInterrupt):
        on_a_gpu(lambda: simulate(prepare(fedlpl.Study(**own, out=tmp_path / "run")), stop))
    resumed = on_a_gpu(fedlpl.run, fedlpl.Study(**own, out=tmp_path / "run", resume=True))
    assert "going on from the checkpoint" in caplog.text
    assert resumed.runs[0].whole_run


@pytest.mark.slow
def test_assess(on_a_gpu, study):
    own = study | {"probes": 10, "defense": "none", "batch_size": 1}  # so no record is searched for
    assert on_a_gpu(fedlpl.assess, fedlpl.Study(**own)).risks


def test_compare(on_a_gpu, study):
    sweep = fedlpl.Sweep(**study, defense="dp-sgd:epsilon=1", seeds=1, probes=0)
    assert on_a_gpu(fedlpl.compare, sweep).runs


def test_bench(on_a_gpu, study):
    bench = fedlpl.Bench(**study, attack=["labels", "membership", "property"], trials=2)
    assert None not in [x.score for x in on_a_gpu(fedlpl.run_bench, bench).results]


@pytest.mark.parametrize(
    "spec",
    ["ldp", "duchi", "dp-sgd", "shared-dp-sgd", "distributed-dp", "central-dp", "flower-ldp"],
)
def test_audit(on_a_gpu, spec):
    assert not on_a_gpu(audit, spec, AuditSettings(trials=100, size=4, device="cuda")).violated


def test_an_audit_on_a_gpu_finds_a_false_claim(on_a_gpu):
    settings = AuditSettings(trials=500, size=4, claim=0.1, device="cuda")
    assert on_a_gpu(audit, "ldp:epsilon=20", settings).violated


@pytest.mark.slow
def test_reproduce(on_a_gpu, fedlpl_command):
    words = "tabnet --tasks=income --sensitive=sex --rounds=2 --repeats=1 --engine=local --json"
    ended = on_a_gpu(fedlpl_command, "reproduce", *words.split(), "--device=cuda")
    assert all(each["run"] for each in json.loads(ended.stdout)["measurements"])


@pytest.mark.parametrize("spec", ["ldp", "dp-sgd", "maxent:hide=sex"])
def test_check_defense_works_beside_a_gpu(a_gpu, spec):
    with a_gpu():
        assert fedlpl.check_defense(spec)


@pytest.fixture
def app(recorded_app, task, tmp_path):
    """The settings for a recorded app, with and without its own training."""
    own = recorded_app(clients=6, rounds=2, opened=False) | QUICK | {"probes": 10}
    return own, own | {"train": None, "optimizer": "sgd", "local_steps": 2, "batch_size": 32}


@pytest.mark.slow
@pytest.mark.parametrize("way", [0, 1], ids=["its own training", "a recipe"])
def test_a_recorded_app_is_attacked(on_a_gpu, app, way):
    assert on_a_gpu(fedlpl.attack, **app[way]).runs[0].whole_run
    on_messages = app[way] | {"attack": ["labels", "fedmia"], "trials": 2}
    on_messages["truth"] = on_messages["model"].replace(":Net", ":clients")
    assert None not in [x.score for x in on_a_gpu(fedlpl.attack, **on_messages).results]


@pytest.mark.slow
@pytest.mark.parametrize("claim", [(), "dp-sgd:noise=1"], ids=["a search", "a claim"])
def test_a_recorded_app_is_assessed(on_a_gpu, app, task, claim):
    settings = app[1] | {"truth": task.clients(6, 50), "defense": claim, "learning_rate": 0.05}
    settings["effort"] = 0.01
    assert on_a_gpu(fedlpl.assess, settings.pop("folder"), **settings).risks


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("image", {"model": "cnn256", "defense": ["none", "dp-sgd"]}),
        ("image", {"model": "resnet20", "defense": "none"}),
        ("signal", {"defense": "soteria"}),
        ("text", {"defense": ["none", "dp-sgd"], "text": "note", "sensitive": "side"}),
        ("text", {"model": "gpt2", "lora": 2, "text": "note", "sensitive": "side"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_kind_of_data(on_a_gpu, samples, tiny, kind, settings):
    own = {"clients": 2, "rounds": 1, "batch_size": 4, "sensitive": "sex", "game": "natural"}
    own |= {"engine": "local", "probes": 0, "defense": "none", "witness": "skip"} | QUICK | settings
    own |= {"model": tiny("gpt2")} if "lora" in own else {}
    assert on_a_gpu(lambda: simulate(prepare(fedlpl.Study(**own), dataset=samples[kind]))).runs


def test_without_a_gpu_cuda_is_refused(app, monkeypatch):
    monkeypatch.setattr("fedlpl.runtime.devices._gpus_seen", lambda: 0)
    with pytest.raises(fedlpl.InputError, match="finds no GPU here; use --device cpu"):
        fedlpl.attack(**app[0])
    with pytest.raises(fedlpl.InputError, match="finds no GPU here; use --device cpu"):
        audit("ldp", AuditSettings(device="cuda"))
