"""Studies of the user's own table."""

import base64
import json
import re

import numpy as np
import pandas as pd
import pytest

import fedlpl
from fedlpl import InputError, Result, Study, Sweep
from fedlpl.data import catalog
from fedlpl.data.properties import parse_property
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.summary import data_summary

QUICK = {"engine": "local", "defense": "none", "rounds": 20, "device": "cpu", "probes": 0}


def people(rows=600):
    rng = np.random.default_rng(0)
    income = rng.integers(1, 101, rows)
    return pd.DataFrame(
        {
            "sex": rng.choice(["f", "m"], rows),
            "Age, years": rng.integers(18, 80, rows),
            "income": income,
            "region": rng.integers(1, 6, rows),
            "family": rng.integers(rows // 4 + 1, size=rows),
            "default": np.where(income + rng.normal(0, 20, rows) < 50, "yes", "no"),
        }
    )


def scenario(table=None, **settings):
    table = people() if table is None else table
    return prepare(
        Study(**QUICK | {"data": table, "task": "default", "sensitive": "sex"} | settings)
    )


def test_names_may_be_typed_in_any_case_and_hold_commas():
    found = scenario(task="DEFAULT", sensitive="Sex=F,age, years>=45", drop="AGE, YEARS")
    assert [about.rule for about in found.game.secrets] == ["sex=f", "Age, years>=45"]
    assert found.data.inputs == ("sex", "income", "region", "family")


def test_numeric_tasks_and_secrets_are_binned_and_the_bins_are_shown():
    table = people().assign(income=np.arange(600) % 100 + 1)
    halves, quarters = scenario(table, task="income"), scenario(table, task="income", bins=4)
    median = table["income"][halves.data.split.attacker].median()
    assert data_summary(halves).bins == {"income": [f"<={median:g}", f">{median:g}"]}
    public = np.bincount(quarters.data.labels.codes[quarters.data.split.attacker])
    assert public.tolist() == pytest.approx([30] * 4, abs=3)
    asked = {"table": table, "sensitive": "income,region", "bins": "income=30/60"}
    rules = [about.rule for about in scenario(**asked).game.secrets]
    assert rules == ["income<=30", "income>30 & income<=60", "income>60", "region>3"]
    records = scenario(**asked, game="record")
    assert [about.values for about in records.game.secrets] == [3, 5]
    assert data_summary(records).bins == {"income": ["<=30", "(30, 60]", ">60"]}


@pytest.mark.parametrize("partition", ["iid", "dirichlet:0.5", "by:family"])
def test_a_group_stays_together(partition):
    table = people()
    found = scenario(table, group="family", partition=partition)
    parts = [found.data.split.attacker, found.data.split.held_out, *found.data.partitions]
    assert sum(table["family"][rows].nunique() for rows in parts) == table["family"].nunique()
    assert "family" not in found.data.inputs


def test_only_a_column_that_restates_the_label_is_warned_of():
    table = people()
    yes = table["default"] == "yes"
    table = table.assign(
        status=np.where(yes, "lost", np.resize(["open", "paid"], 600)), loss=yes * table["income"]
    )
    warned = [n.split()[0] for n in scenario(table).data.dataset.notices if "restates" in n]
    assert warned == ["status", "loss"]


@pytest.mark.parametrize(
    ("table", "settings", "words"),
    [
        (people().assign(default="no"), {}, "default has only one value"),
        (people(12), {}, "12 independent records"),
        (people(30), {}, "attacker's records hold only"),
        (people(), {"task": None}, "--task is missing.*sex, Age, years"),
        (people(), {"sensitive": None}, "--sensitive is missing"),
        (people(), {"bins": "sex=1/2"}, "holds categories"),
        (people().assign(default=[f"n{i}" for i in range(600)]), {}, "600 values in 600 rows"),
        ("people.csv", {}, "there is no file people.csv"),
        ("adult", {"kinds": "age=category"}, "--kinds is for a file of your own"),
    ],
    ids=range(9),
)
def test_unsound_data_gets_its_cause(table, settings, words):
    with pytest.raises(InputError, match=words):
        scenario(table, **settings)


def test_a_small_table_gets_fewer_clients_unless_the_user_chose():
    small = scenario(people(300))
    assert (small.plan.clients, small.plan.batch_size) == (2, 16)
    assert "--clients 2 --batch-size 16" in small.data.dataset.notices[-1]
    chosen = scenario(people(300), clients=10)
    assert (chosen.plan.clients, chosen.plan.batch_size) == (10, 4)
    assert "--clients 10" in chosen.command


def test_compare_notices_a_changed_file(tmp_path):
    def compare(table):
        table.to_csv(tmp_path / "t.csv", index=False)
        settings = QUICK | {"rounds": 3, "seeds": 1, "learning_rate": 0.1, "task": "default"}
        return fedlpl.compare(Sweep(data=tmp_path / "t.csv", sensitive="sex", **settings))

    table = people(300)
    assert (compare(table).cells_reused, compare(table).cells_computed) == (0, 0)
    table.loc[7, "income"] += 1
    assert compare(table).cells_reused == 0


HOSTILE = ["<script>", "[bold]", "=1+1", "$\\frac$ & b", "\x1b[2Jx", "_hidden", ":smile:", "性别"]


def test_every_rule_that_is_shown_can_be_typed_back():
    cells = {name: [name, "z", "z", "a/b"] for name in HOSTILE} | {"<n>": [1, 2, 2, 2]}
    dataset = catalog.for_study(
        Study(data=pd.DataFrame(cells | {"on": ["2019-12-31", *["2020-01-01"] * 3]}))
    )
    for name in HOSTILE:
        both = parse_property(f"{name}={name} & <n><=1 & on<2020-01-01", dataset)
        assert (both.columns, both.codes.tolist()) == ((name, "<n>", "on"), [1, 0, 0, 0])


def test_a_rule_puts_a_time_near_midnight_on_its_own_day():
    days = pd.date_range("2019-12-20", "2020-03-10")
    times = pd.Series([day + pd.Timedelta(minutes=m) for day in days for m in (-5, 0, 5)])
    dataset = catalog.for_study(Study(data=pd.DataFrame({"on": times.astype(str), "y": 1})))
    for day in days.strftime("%Y-%m-%d"):
        assert parse_property(f"on<{day}", dataset).holds.tolist() == (times < day).tolist()
        assert parse_property(f"on<={day}", dataset).holds.tolist() == (times <= day).tolist()


@pytest.mark.parametrize("command", ["simulate", "compare"])
def test_names_and_values_stay_text_in_every_output(fedlpl_command, tmp_path, command):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice([name, "z"], 300, p=[0.4, 0.6]) for name in HOSTILE})
    table["[/y]"] = rng.choice(HOSTILE[:4], 300)
    table.to_csv(tmp_path / "[red]t.csv", index=False)
    own = ["--witness", "skip", *(["--seeds", 1] if command == "compare" else ["--verbose"])]
    done = fedlpl_command(
        *(command, "--data", "[red]t.csv", "--task", "[/y]", "--sensitive", ",".join(HOSTILE)),
        *("--engine", "local", "--defense", "none", "--rounds", 30, "--out", "out", *own),
        *("--learning-rate", 0.1, "--share", "activations", "--attacker", "forest"),
    )
    assert done.exit_code == 0, done.output
    rules = [leak.property for leak in Result.load("out").runs[0].leakage]
    assert rules == [f"{name}={name}" for name in HOSTILE]
    assert "\x1b" not in done.output
    for name in ["[red]t.csv", "[/y]", *HOSTILE]:
        assert name.replace("\x1b", "\\x1b") in done.stdout
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page
    figures = [base64.b64decode(x).decode() for x in re.findall(r"base64,([^\"]+)", page)]
    assert not any("<script" in text or "\x1b" in text for text in [page, *figures])
    assert command == "compare" or ">性别=性别</text>" in figures[0]


def test_show_says_how_a_file_is_read(fedlpl_command, tmp_path):
    people().to_csv(tmp_path / "t.csv")
    shown = json.loads(fedlpl_command("data", "show", "t.csv", "--json").stdout)
    assert [c["kind"] for c in shown["columns"][:3]] == ["identifier", "category", "number"]
    assert "18 to 79" in fedlpl_command("data", "show", "t.csv").stdout
