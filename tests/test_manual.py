"""The commands, flags, names and defaults that the manual shows are the product's.

The manual is read afresh, so a page and the code can only change together.
"""

import inspect
import json
import pkgutil
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import fedlpl
from fedlpl import flower, theory
from fedlpl.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {file.stem: file.read_text() for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
FLAGS = {
    name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    | {"--help"}
    for name, command in typer.main.get_command(app).commands.items()
}
# These pages also show the flags of scripts in experiments/.
FOR_CONTRIBUTORS = {"architecture", "measurements", "speed"}


def table(page, header):
    """Return the rows, as lists of cells, of the page's table whose header starts so."""
    _, found, rest = PAGES[page].partition(f"\n{header}")
    assert found, f"docs/{page}.md has no table that starts with {header}"
    lines = rest.partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def code(text):
    return re.findall(r"`([^`]+)`", text)


def defaults(cell):
    """Return the cell's `key=value` pairs, less those that are one of two alternatives."""
    return dict(re.findall(r"`(\w+)=([\w.-]+)`(?! or )", cell))


def tiny(kind, **settings):
    rng = np.random.default_rng(0)
    words = {name: rng.choice(["a", "b"], 300) for name in ("y", "s", "t")}
    small = {"task": "y", "sensitive": "none", "clients": 2, "batch_size": 2, "engine": "local"}
    return kind(data=pd.DataFrame(words | {"x": rng.normal(size=300)}), **small | settings)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_each_command_takes_the_flags_that_it_is_shown_with(page):
    text = PAGES[page].replace("\\\n", " ")
    shown = re.findall(r"^ *fedlpl (\w+ [^`\n]*--[^`\n]*)$", text, re.MULTILINE)
    for line in shown + re.findall(r"`fedlpl ([^`]+)`", text):
        command, *words = shlex.split(line, comments=True)
        if not command.startswith("--"):
            assert {x.partition("=")[0] for x in words if x.startswith("--")} <= FLAGS[command]


@pytest.mark.parametrize("page", sorted(PAGES.keys() - FOR_CONTRIBUTORS))
def test_each_flag_in_a_tables_row_belongs_to_a_command(page):
    rows = [line for line in PAGES[page].splitlines() if line.startswith("|")]
    shown = {flag for row in rows for flag in re.findall(r"`(--[a-z][a-z-]*)", row)}
    assert shown <= set().union(*FLAGS.values())


def test_the_references_flags_are_settings_with_those_defaults():
    settings = fedlpl.Sweep().model_dump(mode="json") | fedlpl.Study().model_dump(mode="json")
    compared = 0
    for flags, default, _ in table("reference", "| flag | default |"):
        assert set(code(flags)) <= FLAGS["simulate"] | FLAGS["compare"]
        names = [flag[2:].replace("-", "_") for flag in code(flags) if flag != "--study"]
        assert set(names) <= settings.keys()
        plain = re.fullmatch(r"\d+|`[a-z]+`", default)
        if plain and len(names) == 1 and settings[names[0]] is not None:
            assert settings[names[0]] == (int(default) if default.isdigit() else default[1:-1])
            compared += 1
    assert compared > 10


def test_the_references_python_names_can_be_imported():
    names = set()
    for cell, _ in table("reference", "| name | is |"):
        shown = [each.partition("(")[0] for each in code(cell)]
        module = shown.pop(0) if shown[0].startswith("fedlpl") else "fedlpl"
        assert set(shown) <= set(pkgutil.resolve_name(module).__all__)
        assert all(pkgutil.resolve_name(f"{module}:{name}") for name in shown)
        names |= set(shown)
    assert names >= {*fedlpl.__all__, *flower.__all__}


def test_the_theorys_functions_have_the_parameters_shown():
    shown = re.findall(r"^\| `(\w+)\((.*?)\)` \|", PAGES["theory"], re.MULTILINE)
    assert len(shown) >= 5
    for name, parameters in shown:
        expected = [each.partition("=")[0] for each in parameters.split(", ") if each != "*"]
        assert list(inspect.signature(getattr(theory, name)).parameters) == expected


def test_a_result_has_the_fields_shown():
    study = tiny(fedlpl.Study, sensitive="s", defense="none", rounds=20, probes=0, examples=True)
    result = json.loads(fedlpl.run(study).to_json())
    parts = {
        "| field | holds |": result,
        "| field of a run |": result["runs"][0],
        "| field of a leakage |": result["runs"][0]["leakage"][0],
    }
    for header, part in parts.items():
        assert {name for cell, _ in table("reading", header) for name in code(cell)} <= part.keys()


def test_defenses_have_the_defaults_shown():
    shown = {
        name: defaults(settings)
        for names, settings, shares, _ in table("defenses", "| name | settings and defaults |")
        for name in code(names)
        if "G" in shares and defaults(settings)
    }
    censors = ("grad", "ml-arl", "maxent", "focal")
    specs = [f"{name}:hide=s" if name in censors else name for name in shown]
    runs = fedlpl.run(tiny(fedlpl.Study, defense=specs, rounds=1)).runs
    assert len(runs) > 10
    for (name, expected), run in zip(shown.items(), runs, strict=True):
        used = {key: run.settings[key] for key in expected}
        written = {key: x if x.isalpha() else float(x) for key, x in expected.items()}
        assert used == written, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "attack", ["dlg", "inverting-gradients", "tableak", "tableak-plus", "decoder", "imprint"]
)
def test_an_attack_has_the_defaults_shown(attack):
    """No result states an attack's settings, so only what it recovers can show them."""

    def recovered(spec):
        bench = tiny(fedlpl.Bench, attack=spec, defense="noise", trials=1, examples=True)
        result = fedlpl.run_bench(bench)
        assert result.examples
        examples = result.model_dump_json(include={"examples"}).replace(spec, "")
        return examples, [entry.score for entry in result.results]

    (row,) = (x for x in table("bench", "| attack | needs | method |") if x[0] == f"`{attack}`")
    spelled_out = ",".join(map("=".join, defaults(row[-1]).items()))
    assert recovered(attack) == recovered(f"{attack}:{spelled_out}")


def test_a_users_attack_is_offered_the_view_shown():
    shown = set(re.findall(r"`view\.(\w+)", PAGES["bench"]))
    offered = set()

    class Looking(fedlpl.CustomAttack):
        def recover(self, view):
            offered.update(name for name in shown if getattr(view, name) is not None)
            assert len(view.labels()) == view.records
            assert view.defended(view.message[None]).equal(view.message[None])
            return view.own_inputs[: view.records]

    fedlpl.run_bench(tiny(fedlpl.Bench, attack=Looking(), trials=1))
    assert offered == shown >= {"message", "model"}
