"""`fedlpl assess`: its five answers, its advice and its page."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest

import fedlpl
from fedlpl.metrics.means import Trial, means
from fedlpl.metrics.risks import is_proved, of_scores, recommend, with_bound
from fedlpl.report import advice as text
from fedlpl.report import delivery
from fedlpl.results.assessment import RISKS, Risk

SITES = ["<script>alert(1)</script>", "=1+1", r"\input{x}"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng, rows = np.random.default_rng(0), 4000
    site = rng.integers(3, size=rows)
    columns = {name: rng.normal(size=rows).round(2) for name in "abc"}
    columns |= {"sex": np.where(rng.random(rows) < 0.15 + 0.2 * site, "F", "M")}
    columns |= {"site": np.array(SITES)[site], "y": np.where(columns["a"] > 0, "yes", "no")}
    pd.DataFrame(columns).to_csv(file := tmp_path_factory.mktemp("assess") / "t.csv", index=False)
    return file


@pytest.fixture(scope="module")
def settings(table):
    data = {"data": table, "task": "y", "sensitive": "sex", "drop": "site", "partition": "by:site"}
    data["defense"] = ["none", "dp-sgd:epsilon=1", "distributed-dp:gain=0.2"]
    return data | {"clients": 3, "rounds": 12, "batch_size": 8, "probes": 40, "engine": "local"}


@pytest.fixture(scope="module")
def found(settings):
    return fedlpl.assess(fedlpl.Study(**settings))


def statuses(result, spec):
    return [x.status for x in result.risks if x.defense == spec]


@pytest.mark.slow
def test_each_defense_bounds_what_it_proves_and_no_more(found):
    assert [x.risk for x in found.risks[:5]] == list(RISKS)
    # The inputs decide the label here, which leaves the messages nothing to add.
    assert statuses(found, "none") == ["leaks", "leaks", "leaks", "inconclusive", "leaks"]
    assert statuses(found, "dp-sgd:epsilon=1")[:3] == ["leaks", "bounded", "bounded"]
    assert statuses(found, "distributed-dp:gain=0.2") == ["bounded"] * 5
    assert found.recommended not in ("none", "dp-sgd:epsilon=1")
    assert sorted(found.sites) == sorted(SITES)


@pytest.mark.slow
def test_the_page_keeps_names_as_text_and_shows_records_only_on_request(found, settings, tmp_path):
    page = delivery.page(found)
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "rebuilt</th>" not in page
    assert not any(x.example for x in found.risks)
    shown = fedlpl.assess(fedlpl.Assess(**settings, examples=True, out=tmp_path))
    assert "rebuilt</th>" in (tmp_path / "report.html").read_text()
    assert fedlpl.Result.load(tmp_path) == shown


@pytest.mark.slow
def test_a_tighter_limit_is_answered_from_the_cache(found, settings, fedlpl_command, monkeypatch):
    monkeypatch.setattr("fedlpl.commands.assess_trainings.assessed", None)
    command = fedlpl.Assess(**settings, max_membership=0.011).command().split()[1:]
    command[command.index("--data") + 1] = settings["data"]  # which a command does not show
    done = fedlpl_command(*command, "--json")
    assert done.exit_code == 0
    assert "bounded" not in [
        x["status"] for x in json.loads(done.stdout)["risks"] if x["risk"] == "membership"
    ]


@pytest.mark.slow
def test_the_advice_names_the_attacker_and_rests_on_a_proof(found):
    def advice(**fields):
        return " ".join(text.advice(found.model_copy(update=fields)))

    assert "cannot recommend" in advice(recommended=None)
    assert "more sites" in advice(recommended=None)
    assert "cannot recommend" in advice(recommended="none", proved=False)  # as was once stored
    assert "Against the server, use distributed-dp" in advice(
        recommended="distributed-dp:gain=0.2", proved=True
    )


@pytest.mark.slow
def test_only_what_is_proved_is_recommended(found):
    plain, _, proved = (run.model_copy(update={"whole_run": []}) for run in found.runs)
    quiet = [Risk(defense="none", risk=name, status="not shown") for name in RISKS]
    risks = [*quiet, *found.risks[10:]]
    assert recommend([plain, proved], partial(is_proved, risks=risks)) == proved.defense
    assert recommend([plain], partial(is_proved, risks=risks)) is None


@pytest.mark.parametrize(
    ("ours", "trials", "bound", "status"),
    [
        (0.9, 8, 0.05, "bounded"),
        (0.9, 8, 0.051, "leaks"),
        (0.5, 8, None, "not shown"),
        (0.5, 2, None, "inconclusive"),
    ],
)
def test_a_bound_within_the_limit_wins(ours, trials, bound, status):
    scores = means(
        [Trial(scores={"auc": ours}, blind={"coin": {"auc": 0.5}})] * trials, "membership"
    )
    assert with_bound(of_scores("d", "membership", scores), bound, 0.05).status == status


def test_flags_of_other_games_are_refused(fedlpl_command):
    done = fedlpl_command("assess", "--span", 5, "--probes", 0, "--engine", "local")
    assert done.exit_code == 2
    assert "--span cannot be used here" in done.stderr
    assert "--probes 0" in done.stderr


@pytest.mark.slow
def test_a_recorded_app_is_asked_all_that_its_truth_allows(recorded_app, task, fedlpl_command):
    given = recorded_app(rounds=2, opened=False)
    flags = [f"--{name}={value}" for name, value in given.items() if name != "folder"]
    done = fedlpl_command("assess", given["folder"], *flags, "--json")
    assert done.exit_code == 0, done.output
    risks = {x["risk"]: x for x in json.loads(done.stdout)["risks"]}
    assert risks["make-up"]["status"] == "leaks"
    assert [x["attack"] for x in risks["make-up"]["scores"]] == ["label-rate", "absence"]
    for name in ("membership", "reconstruction", "labels", "attribute"):
        assert risks[name]["status"] == "inconclusive"
        assert "--truth has none" in risks[name]["reason"]

    objects = {"data": task.auxiliary(), "truth": task.clients(30, 100), "train": task.train}
    folder = given.pop("folder")
    found = fedlpl.assess(folder, **given | objects | {"model": task.Net(), "probes": 0})
    assert all(x.scores for x in found.risks[1:])
    assert found.recommended is None
    assert "the app as recorded" in (page := delivery.page(found))
    assert page.count("(truly ") == 30


@pytest.mark.parametrize(
    ("words", "fault"),
    [(["--truth=t.csv"], "is for a recorded app"), ([".", "--clients=3"], "is for a simulation")],
)
def test_the_flags_of_apps_and_simulations_do_not_mix(fedlpl_command, words, fault):
    done = fedlpl_command("assess", *words)
    assert (done.exit_code, fault in done.stderr) == (2, True)
