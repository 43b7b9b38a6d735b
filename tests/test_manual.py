"""The commands, flags, names and defaults that the manual shows are the product's.

The manual is read afresh, so a page and the code can only change together.
"""

import inspect
import itertools
import json
import pkgutil
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import fedlpl
from fedlpl import theory
from fedlpl.cli import app
from fedlpl.models.catalog import MODELS

ROOT = Path(__file__).parents[1]
PAGES = {
    file.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/"): file.read_text()
    for file in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
}
FLAGS = {
    name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    | {"--help"}
    for name, command in typer.main.get_command(app).commands.items()
}
# This page also shows the flags of a script in experiments/.
WITH_SCRIPTS = {"measurements"}


def section(page, title):
    """Return the text under one of the page's headings, up to the next of its rank."""
    _, found, rest = PAGES[page].partition(f"\n## {title}\n")
    assert found, f"docs/{page}.md has no section {title}"
    return rest.partition("\n## ")[0]


def code(text):
    return re.findall(r"`([^`]+)`", text)


def defaults(text):
    """Return the `key=value` pairs that the text shows."""
    return dict(re.findall(r"`(\w+)=([\w.-]+)`", text))


def fields_shown(part):
    """Return the fields that the reference lists for a part of a result, with those it inherits."""
    text = section("reference/results", part)
    bases = re.findall(r"\[(\w+)\]", "".join(re.findall(r"It has the fields of .*", text)))
    own = code("".join(re.findall(r"^- (`[^:\n]*)", text, re.MULTILINE)))
    return set(own).union(*map(fields_shown, bases))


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


@pytest.mark.parametrize("page", sorted(PAGES.keys() - WITH_SCRIPTS))
def test_each_flag_that_a_page_names_belongs_to_a_command(page):
    assert set(re.findall(r"`(--[a-z][a-z-]*)", PAGES[page])) <= set().union(*FLAGS.values())


def test_the_reference_is_what_the_code_makes():
    made = runpy.run_path(ROOT / "docs/reference/make.py")["pages"]()
    assert set(made) == set(ROOT.glob("docs/reference/*.md"))
    stale = [file.name for file, text in made.items() if file.read_text("utf-8") != text]
    assert not stale, "run python docs/reference/make.py"


def test_the_references_flags_are_settings_with_those_defaults():
    compared = 0
    for command, kind in (("simulate", fedlpl.Study), ("compare", fedlpl.Sweep)):
        settings = kind().model_dump(mode="json")
        rows = re.findall(r"^\| `--(.*?)` \| (.*)", section("reference/commands", command), re.M)
        for flag, text in rows:
            if flag not in ("study", "verbose"):
                default = settings[flag.replace("-", "_")]
                if default not in (None, []) and default is not False:
                    assert f"Default: {default}." in text
                    compared += 1
    assert compared > 10


def test_the_references_python_names_can_be_imported():
    for module in ("fedlpl", "fedlpl_record", "fedlpl.flower", "fedlpl.theory"):
        shown = re.findall(r"^### (\w+)$", section("reference/python", module), re.MULTILINE)
        assert shown == pkgutil.resolve_name(module).__all__
        assert all(pkgutil.resolve_name(f"{module}:{name}") for name in shown)


def test_the_theorys_functions_have_the_parameters_shown():
    text = section("reference/python", "fedlpl.theory")
    shown = re.findall(r"^`(\w+)\((.*?)\)`:", text, re.MULTILINE)
    assert len(shown) >= 5
    for name, parameters in shown:
        expected = [each.partition("=")[0] for each in parameters.split(", ") if each != "*"]
        assert list(inspect.signature(getattr(theory, name)).parameters) == expected


def test_the_models_have_the_learning_rates_shown():
    shown = re.findall(r"^\| `(\w+)` \|.*\| ([\d.]+) \|$", section("data", "Models"), re.MULTILINE)
    assert {name: float(rate) for name, rate in shown} == MODELS


def test_links_into_the_manual_lead_to_a_heading():
    """The site's build checks the links between pages, and not these."""
    for name in ("README.md", "CHANGELOG.md", "experiments/README.md"):
        for page, anchor in re.findall(r"docs/([\w/-]+)\.md#?([\w-]*)", (ROOT / name).read_text()):
            titles = re.findall(r"^#+ (.*)", PAGES[page].lower(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
            assert anchor in {"", *anchors}, (name, page)


def test_one_script_measures_each_part_that_the_manual_names():
    parts = runpy.run_path(ROOT / "experiments/measure_all.py")["PARTS"]
    named = set(re.findall(r"the\s+part\s+`([\w-]+)`", PAGES["measurements"]))
    assert named == parts.keys() - {"screen", "speed", "papers"}
    for program, *words in map(shlex.split, itertools.chain(*parts.values())):
        assert all(Path(x.replace("ROOT", str(ROOT))).exists() for x in words if "ROOT" in x)
        if program == "fedlpl":
            assert {x for x in words if x.startswith("--")} <= FLAGS[words[0]]


def test_a_result_has_the_fields_shown():
    study = tiny(fedlpl.Study, sensitive="s", defense="none", rounds=20, probes=0, examples=True)
    result = json.loads(fedlpl.run(study).to_json())
    (run,) = result["runs"]
    for name, part in {"Result": result, "Run": run, "Leakage": run["leakage"][0]}.items():
        assert fields_shown(name) == part.keys()


def test_defenses_have_the_defaults_shown():
    names = re.findall(r"^## (.*)", PAGES["reference/defenses"], re.MULTILINE)
    lines = {x: re.findall("Settings: .*", section("reference/defenses", x)) for x in names}
    shown = {name: found for name, line in lines.items() if (found := defaults("".join(line)))}
    censors = ("grad", "ml-arl", "maxent", "focal")
    specs = [f"{name}:hide=s" if name in censors else name for name in shown]
    runs = fedlpl.run(tiny(fedlpl.Study, defense=specs, rounds=1)).runs
    assert len(runs) > 10
    for (name, expected), run in zip(shown.items(), runs, strict=True):
        used = {key: "true" if run.settings[key] is True else run.settings[key] for key in expected}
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

    shown = defaults(section("reference/attacks", attack))
    spelled_out = ",".join(map("=".join, shown.items()))
    assert recovered(attack) == recovered(f"{attack}:{spelled_out}")


def test_a_users_attack_is_offered_the_view_shown():
    shown = set(re.findall(r"`view\.(\w+)", PAGES["plugins"]))
    offered = set()

    class Looking(fedlpl.CustomAttack):
        def recover(self, view):
            offered.update(name for name in shown if getattr(view, name) is not None)
            assert len(view.labels()) == view.records
            assert view.defended(view.message[None]).equal(view.message[None])
            return view.own_inputs[: view.records]

    fedlpl.run_bench(tiny(fedlpl.Bench, attack=Looking(), trials=1))
    assert offered == shown >= {"message", "model"}
