"""What `fedlpl assess` recommends when it searches, and the file and the page that say so."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import fedlpl
from fedlpl.commands import usefulness
from fedlpl.config.study import read_settings
from fedlpl.metrics.risks import best_proved, shortfall
from fedlpl.preparation.reading import dataset_of
from fedlpl.report import delivery
from fedlpl.report.advice import advice
from fedlpl.report.blocks import FirstScreen
from fedlpl.report.sizes import leak_in_short
from fedlpl.results.finding import Finding

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """A rare outcome with many weak causes, which no site has enough records to learn."""
    rng, rows = np.random.default_rng(0), 12_000
    table = pd.DataFrame(rng.normal(size=(rows, 24)).round(2)).add_prefix("x")
    site = rng.integers(24, size=rows)
    ill = 0.3 * table.sum(axis=1) + rng.logistic(size=rows) > 3
    table = table.assign(ill=np.where(ill, "yes", "no"), site=[f"site {x}" for x in site])
    table["sex"] = np.where(rng.random(rows) < 0.1 + site / 40, "F", "M")
    table.to_csv(file := tmp_path_factory.mktemp("search") / "t.csv", index=False)
    data = {"data": file, "task": "ill", "sensitive": "sex", "drop": "site", "partition": "by:site"}
    return data | {"probes": 40, "engine": "local", "effort": 0.2, "model": "linear", "rounds": 15}


@pytest.fixture(scope="module")
def accepted(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("accepted")
    return fedlpl.assess(
        fedlpl.Assess(**settings, accept="make-up", name="<b>Ill</b>", out=out)
    ), out


def test_it_recommends_what_is_proved_and_beats_training_alone(accepted):
    found, _ = accepted
    assert found.recommended.startswith("shared-dp-sgd:")
    statuses = {x.risk: x.status for x in found.risks if x.defense == found.recommended}
    assert statuses.pop("make-up") == "leaks"
    assert set(statuses.values()) == {"bounded"}
    assert found.runs[0].metric == "auroc"  # always saying no would be accurate
    assert len(found.alone) == 7  # which this effort affords
    assert 0.65 < found.median_alone() < found.merit(found.recommended) - 0.02
    assert found.search.changes[found.recommended].keys().isdisjoint({"model", "rounds"})
    own = found.usefulness[-1]
    assert own.interval[0] < min(own.by_seed) < max(own.by_seed) < own.interval[1]
    assert (len(own.by_site), len(own.by_group)) == (24, 2)


def test_its_file_trains_the_same_system_on_fresh_seeds(accepted):
    found, out = accepted
    study = fedlpl.Study(
        **read_settings(out / "recommended.toml"), engine="local", seed=7, probes=0
    )
    (run,) = fedlpl.run(study).runs
    assert run.merit() == pytest.approx(found.merit(found.recommended), abs=0.05)
    assert run.membership_bound == pytest.approx(found.runs[-1].membership_bound, rel=0.02)
    deploy = tomllib.loads((out / "recommended.toml").read_text())["deploy"]
    assert deploy["site-noise-multiplier"] * 23**0.5 == pytest.approx(run.settings["noise"])
    assert fedlpl.Result.load(out) == found


def test_the_page_can_be_signed_and_its_first_screen_is_plain(accepted):
    found, out = accepted
    page = (out / "report.html").read_text()
    for words in ("&lt;b&gt;Ill", found.date, "Signature", "max_grad_norm", "(accepted)"):
        assert words in page
    (screen,) = (x for x in delivery.blocks(found) if isinstance(x, FirstScreen))
    assert screen.grid.columns[-1].title == "each site alone"
    assert not re.search(r"--\w|[0-9a-f]{12}|nats|\w=\d.*clip", delivery.in_a_notebook(found))


def test_an_acceptance_that_would_help_is_offered(accepted, settings):
    found = fedlpl.assess(fedlpl.Assess(**settings))
    assert (found.recommended, found.study_file()) == (None, None)
    assert found.offered.startswith("shared-dp-sgd")
    assert "If the sites accept" in " ".join(advice(found))
    assert shortfall(found, found.runs[1].defense) in ("alone", "guessing")


def test_nothing_under_the_least_metric_or_a_site_alone_is_recommended(accepted):
    found, _ = accepted
    demanding = found.model_copy(update={"study": found.study | {"min_metric": 0.99}})
    strong = [site.model_copy(update={"score": 0.99}) for site in found.alone]
    for result in (demanding, found.model_copy(update={"alone": strong})):
        assert best_proved(result, ["make-up"]) is None
    assert "Of 7 sites that we trained alone, 7 did" in " ".join(
        advice(found.model_copy(update={"alone": strong}))
    )


def test_it_says_when_a_fixed_setting_is_in_the_way(settings):
    slow = settings | {"learning_rate": 1e-3, "rounds": 2, "batch_size": 4, "effort": 0.1}
    found = fedlpl.assess(fedlpl.Assess(**slow, accept="make-up"))
    assert found.recommended is None
    assert {"rounds", "batch_size"} <= found.search.freed.keys()
    assert found.search.freed_gain > 0.1


def test_tuning_never_looks_at_the_held_out_rows(settings):
    study = fedlpl.Study(**settings, defense="none", metric="auroc", game="natural")
    dataset = dataset_of(study)
    rows = usefulness.laid_out(dataset, study).data.split.held_out
    before = (
        usefulness.on_tuning_rows(dataset, study),
        usefulness.on_held_out_rows(dataset, (study, 1)),
    )
    dataset.table.loc[rows, "x0"] *= -9
    assert usefulness.on_tuning_rows(dataset, study) == before[0]
    assert usefulness.on_held_out_rows(dataset, (study, 1)).score < before[1].score - 0.05


def test_an_app_is_searched_on_its_own_model_and_records(recorded_app, task, monkeypatch):
    rng = np.random.default_rng
    monkeypatch.setattr(task, "records_of", lambda x: task.draw(300, 0.1 * x + 0.1, 0.3, rng(x)))
    given = recorded_app(clients=6, rounds=3, opened=False, probes=0) | {
        "truth": task.clients(6, 300)
    }
    found = fedlpl.assess(given.pop("folder"), **given, accept="make-up")
    recorded, tried = found.runs
    assert (recorded.defense, found.terms[tried.defense]["model"]) == ("as recorded", "the app's")
    assert found.terms[tried.defense]["local-epochs"] == 1
    assert tried.membership_bound < 0.03
    assert tried.merit() > tried.merit_of_guessing()
    assert "on its own model" in delivery.page(found)


@pytest.mark.parametrize(
    ("score", "baseline", "size"), [(0.71, 0.7, "a little"), (1, 0.5, "a lot")]
)
def test_a_cell_says_how_large_its_leak_is(score, baseline, size):
    leak = Finding(risk="attribute", metric="balanced_accuracy", score=score, baseline=baseline)
    words = leak_in_short([leak.model_copy(update={"verdict": "leaks"})])
    assert words == (size, f"right {score:.0%} of the time, against {baseline:.0%}")


def test_it_searches_on_images_that_shrink_to_less_than_a_kernel():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    images = (rng.integers(100, size=(400, 8, 8, 3)) + 100 * labels[:, None, None, None]).astype(
        "u1"
    )
    data = images, labels, {"coin": rng.integers(2, size=400)}
    quick = {"rounds": 3, "clients": 3, "probes": 20, "effort": 0.02, "engine": "local"}
    found = fedlpl.assess(fedlpl.Assess(data=data, model="lenet", accept="make-up", **quick))
    assert (found.failures, len(found.runs), len(found.alone)) == ([], 2, 3)
    assert found.runs[1].membership_bound < 0.03
