"""The commands and the program of the tutorial and of the guide to plug-ins, with fewer rounds."""

import json
import re
import runpy
import shlex

import pandas as pd
import pytest

import fedlpl

pytestmark = pytest.mark.slow


def blocks(root, guide, language):
    page = (root / f"docs/{guide}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_from_a_file_for_each_site_to_a_page(root, tmp_path, fedlpl_command, monkeypatch):
    monkeypatch.setattr("fedlpl.commands.assess_risks.MESSAGES", 1)
    (tmp_path / "strategies").symlink_to(root / "strategies")
    assert blocks(root, "tutorial", "toml") == [(root / "strategies/hospitals.toml").read_text()]
    short = ["--rounds=15", "--model=linear", "--effort=0.2", "--probes=40", "--engine=local"]
    _, *steps = blocks(root, "tutorial", "sh")  # the first installs it
    for name, *words in map(shlex.split, "".join(steps).splitlines()):
        if name == "python":
            runpy.run_path(*words, run_name="__main__")
        else:
            less = {"assess": short, "simulate": ["--rounds=2", "--probes=10", "--engine=local"]}
            done = fedlpl_command(*words, *less.get(words[0], []))
            assert done.exit_code == 0, done.output
    first, second = (
        json.loads((tmp_path / x / "result.json").read_text()) for x in ("first", "second")
    )
    make_up = [x["status"] for x in first["risks"] if x["risk"] == "make-up"]
    assert make_up == ["leaks", "bounded", "leaks"]
    assert "Lakeview" in (tmp_path / "first/report.html").read_text()
    assert (first["recommended"], first["offered"][:14]) == (None, "shared-dp-sgd:")
    assert second["recommended"].startswith("shared-dp-sgd:")
    assert (tmp_path / "second/recommended.toml").stat().st_mode & 0o077 == 0


def test_from_a_defense_and_an_attack_to_a_table(root, tmp_path, monkeypatch):
    def short(sweep, compare=fedlpl.compare):
        assert sweep.seeds == 5
        less = {"seeds": 2, "rounds": 10, "probes": 0, "learning_rate": 0.1}
        return compare(sweep.model_copy(update=less | {"defense": sweep.defense[:2]}))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fedlpl, "compare", short)
    exec(*blocks(root, "plugins", "python"), {"__name__": "__main__"})  # on Ray, as from a notebook
    seeds = pd.read_csv("seeds.csv")
    assert len(seeds.groupby(["defense", "attacker", "seed"])) == len(seeds) == 2 * 2 * 2
    assert seeds.query("defense == 'none' and attacker == 'Contrast'")["auc"].min() > 0.85
    assert "Prune:keep=0.1 & Contrast" in (tmp_path / "table.tex").read_text()
    assert (tmp_path / "gains.pdf").read_bytes().startswith(b"%PDF")
