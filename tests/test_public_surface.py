"""Checks that the public surface still contains the one that was released.

A surface is a flat map from a path to a JSON value, so anything may be added to it. Everything is
reached as a user reaches it, so that the inside can move. To pin what a later release adds:

    python tests/test_public_surface.py tests/fixtures/surface-4.json
"""

import inspect
import json
import os
import re
import sys
import tempfile
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import fedlpl
from fedlpl import flower, theory
from fedlpl.cli import app

FIXTURES = Path(__file__).with_name("fixtures")
PINNED = [json.loads(file.read_text()) for file in sorted(FIXTURES.glob("surface-*.json"))]
REQUIRES = " requires"  # ends the paths of lists that may only shrink

PROBLEM = {
    "joint": [[0.45, 0.05], [0.12, 0.18], [0.02, 0.18]],
    "channel": [[0.8, 0.2], [0.4, 0.6], [0.1, 0.9]],
    "attribute": ["young", "middle-aged", "old"],
}
# The classes inherit more than this, which is not public.
CALLABLES = """run compare run_bench check_defense InputError Result.load Result.to_json
    Benchmark.load Benchmark.to_json CustomDefense.protect CustomAttack.recover
    assess CustomDefense.protect_with_state CustomLoss.penalty CustomAggregation.aggregate"""

PLUG_INS = """
import inspect, json, pathlib
from fedlpl import CustomAttack, CustomDefense

class Looking(CustomAttack):
    def recover(self, view):
        offered = {name: getattr(view, name) for name in dir(view) if name[0] != "_"}
        calls = {n: list(inspect.signature(x).parameters) for n, x in offered.items()
                 if inspect.ismethod(x)}
        kinds = {n: type(x).__mro__[-2 if n == "model" else 0].__name__ for n, x in offered.items()}
        pathlib.Path({seen!r}).write_text(json.dumps(kinds | calls))
        return view.own_inputs[: view.records]

class Needy(Looking):
    needs = ("gradients", "?")

class Claiming(CustomDefense):
    epsilon: float = 2.0
    delta: float = 0.001
    gaussian = True

    def protect(self, messages, generator):
        return messages * 0
"""


def table():
    rng = np.random.default_rng(0)
    words = {name: rng.choice(["a", "b"], 300) for name in ("y", "s", "t")}
    return pd.DataFrame(words | {"x": rng.normal(size=300)})


def tiny(kind, **settings):
    small = {"task": "y", "sensitive": "none", "clients": 2, "batch_size": 2, "engine": "local"}
    return kind(data=table(), **small, **settings)


def plug_ins(folder):
    file = folder / "own.py"
    file.write_text(PLUG_INS.replace("{seen!r}", repr(str(folder / "seen.json"))))
    return file


def invoked(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def printed(*words):
    done = invoked(*words, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def offered(complaint):
    """Returns the names that the complaint about an unknown one offers instead."""
    if "it takes none" in complaint:
        return []
    listed = re.search(r"choose from (.*)", complaint)
    assert listed, complaint
    return re.split(r", | and ", listed[1])


def refusals(run, settings):
    with pytest.raises(fedlpl.InputError) as caught:
        run(settings)
    return caught.value.problems


def signature(path, function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.name != "self" and "VAR" not in p.kind.name]
    yield path + REQUIRES, [each.name for each in named if each.default is each.empty]
    for position, each in enumerate(named):
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{path}({each.name}=)", True
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{path}({each.name}) position", position
        if each.default is not each.empty:
            yield f"{path}({each.name}) default", repr(each.default)


def schema_paths(path, schema, definitions=None):
    """Yields each field's path with each type or choice that it can have."""
    definitions = definitions or schema.get("$defs")
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    choices = schema.get("enum", [schema["const"]] if "const" in schema else [])
    yield from ((f"{path} = {choice}", True) for choice in choices)
    if schema.get("type") not in (None, "object", "array", "null"):
        yield f"{path}: {schema['type']}", True
    parts = [("", each) for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    parts += [(f"[{at}]", each) for at, each in enumerate(schema.get("prefixItems", ()))]
    parts += [("[]", schema.get("items")), (".*", schema.get("additionalProperties"))]
    parts += [(f".{name}", each) for name, each in schema.get("properties", {}).items()]
    for step, part in parts:
        if isinstance(part, dict):
            yield from schema_paths(path + step, part, definitions)
    if schema.get("type") == "object":
        yield path, True


def value_paths(path, value):
    if isinstance(value, dict):
        for name, each in value.items():
            yield f"{path}.{name}", True
            yield from value_paths(f"{path}.{name}", each)
    elif isinstance(value, list):
        for each in value:
            yield from value_paths(f"{path}[]", each)


def commands(folder):
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        labels = {each: [f"argument {at}"] for at, each in enumerate(arguments, start=1)}
        labels |= {p: [*p.opts, *p.secondary_opts] for p in command.params if p not in labels}
        yield name + REQUIRES, [labels[each][0] for each in labels if each.required]
        for each, spellings in labels.items():
            for path in (f"{name} {spelling}" for spelling in spellings):
                yield path, "switch" if getattr(each, "is_flag", False) else "value"
                if each.multiple:
                    yield f"{path} repeats", True
                if isinstance(default := getattr(each.default, "value", each.default), str | float):
                    yield f"{path} default", default
                for choice in getattr(each.type, "choices", ()):
                    yield f"{path} = {getattr(choice, 'value', choice)}", True
    for name in offered(invoked("reproduce", "?", "--out", folder / "none").output):
        yield f"reproduce argument 1 = {name}", True


def python(folder):
    for module in (fedlpl, flower, theory):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name) is not None
    for name in CALLABLES.split():
        yield from signature(f"fedlpl.{name}", reduce(getattr, name.split("."), fedlpl))
    for name in ("Recording", "RecordingMod"):
        yield from signature(f"fedlpl.flower.{name}", getattr(flower, name))
    for name in theory.__all__:
        yield from signature(f"fedlpl.theory.{name}", getattr(theory, name))
    flowers = flower.Recording, type(flower.server_app), type(flower.client_app)
    for name, kind in zip(("Recording", "server_app", "client_app"), flowers, strict=True):
        for base in kind.__mro__:
            if base.__module__.startswith("flwr."):
                yield f"fedlpl.flower.{name} is a {base.__name__}", True
    yield "fedlpl.InputError is a ValueError", issubclass(fedlpl.InputError, ValueError)
    yield "fedlpl.RunError is a RuntimeError", issubclass(fedlpl.RunError, RuntimeError)
    yield "fedlpl.InputError.problems", list(fedlpl.InputError("fault").problems)

    joint, channel, attribute = PROBLEM.values()
    returned = {
        "analyze": theory.analyze(joint, channel),
        "attribute_leakage": theory.attribute_leakage(joint, channel, attribute),
        "worst_attribute": theory.worst_attribute(joint, channel),
        "best_channel": theory.best_channel(joint, 0.5),
    }
    for name, found in returned.items():
        for field in dir(found):
            if not field.startswith("_"):
                yield f"fedlpl.theory.{name}().{field}", True


def settings(folder):
    for name in ("Study", "Sweep", "Bench"):
        kind = getattr(fedlpl, name)
        yield f"{name} is immutable", kind.model_config["frozen"]
        for field, default in kind().model_dump(mode="json").items():
            yield f"{name}.{field} default", default
        yield from schema_paths(name, kind.model_json_schema())


def plug_in_hooks(folder):
    file = plug_ins(folder)
    fedlpl.run_bench(tiny(fedlpl.Bench, attack=f"{file}:Looking", trials=1))
    for name, kind in json.loads((folder / "seen.json").read_text()).items():
        yield f"view.{name}", kind
    yield "CustomAttack.needs default", list(fedlpl.CustomAttack().needs)
    for need in offered(refusals(fedlpl.run_bench, tiny(fedlpl.Bench, attack=f"{file}:Needy"))[0]):
        yield f"CustomAttack.needs = {need}", True
    yield "CustomDefense.gaussian default", fedlpl.CustomDefense.gaussian
    found = printed("audit", "--defense", f"{file}:Claiming", "--trials", 100, "--size", 4)
    for claim in ("epsilon_claimed", "delta"):
        yield f"CustomDefense claims {claim}", found[claim]
    yield "CustomDefense claims a Gaussian curve", found["separation_claimed"] is not None


def keys_of(noun, run, kind, names):
    faults = refusals(run, tiny(kind, **{noun: [f"{name}:?=1" for name in names]}))
    for name in names:
        yield name, True
        fault = next(each for each in faults if f" {name}:?=1" in each and "? is" in each)
        yield from ((f"{name}:{key}", True) for key in offered(fault))


def names_of(noun, run, kind):
    """Returns the built-in names. A complaint lists only so many, so pinned ones are tried too."""
    listed = offered(refusals(run, tiny(kind, **{noun: "?"}))[0])
    pinned = [path for surface in PINNED for path in surface[f"{noun}s"] if ":" not in path]
    return list(dict.fromkeys(name for name in [*pinned, *listed] if " " not in name))


def defenses(folder):
    names = names_of("defense", fedlpl.run, fedlpl.Study)
    keys = dict(keys_of("defense", fedlpl.run, fedlpl.Study, names))
    yield from keys.items()
    of_sums = {"secagg", "central-dp", "distributed-dp"}
    for share, refused in ("gradients", {"leace"}), ("activations", of_sums):
        used = [name for name in names if name not in refused]
        if PINNED:  # a newer defense may need settings that are not known here
            used = [name for name in used if any(name in each["defenses"] for each in PINNED)]
        specs = [name + ":hide=s" * (f"{name}:hide" in keys) for name in used]
        study = tiny(fedlpl.Study, defense=specs, share=share, rounds=1)
        for name, run in zip(used, fedlpl.run(study).runs, strict=True):
            for key, value in run.model_dump(mode="json")["settings"].items():
                if key != "hide":
                    yield f"{name}:{key} default for {share}", value
    for key in offered(invoked("audit", "--defense", "flower-ldp:?=1").output):
        yield f"flower-ldp:{key}", True


def attacks(folder):
    names = names_of("attack", fedlpl.run_bench, fedlpl.Bench)
    yield from keys_of("attack", fedlpl.run_bench, fedlpl.Bench, names)


def results(folder):
    comparison = type(fedlpl.Result.load(FIXTURES / "comparison-format-1.json"))
    kinds = {"simulate": fedlpl.Result, "compare": comparison, "bench": fedlpl.Benchmark}
    for name, kind in kinds.items():
        yield from schema_paths(name, kind.model_json_schema(mode="serialization"))

    (problem := folder / "problem.json").write_text(json.dumps(PROBLEM))
    table().to_csv(rows := folder / "rows.csv", index=False)
    record = json.loads((FIXTURES / "reproduction-format-1.json").read_text())
    run = record["measurements"][0]["run"]  # its optional parts are null, so have no fields
    run["witness"] = run["scores"][0]
    run["embedding"] = {"points": [[0, 0]], "labels": [0], "secrets": [0], "property": "s"}
    (stored := folder / "stored.json").write_text(json.dumps(record))
    lines = {
        "audit": ["--defense", "ldp", "--trials", 100, "--size", 4],
        "bound": [problem, "--worst-attribute", "--gamma", 0.5, "--figure", folder / "figure.svg"],
        "reproduce": [record["experiment"], "--redraw", stored, "--out", folder / "redrawn"],
        "data list": ["adult"],
        "data verify": ["adult"],
        "data show": [rows],
    }
    for name, words in lines.items():
        yield from value_paths(name, printed(*name.split(), *words))


PARTS = commands, python, settings, plug_in_hooks, defenses, attacks, results


def breaches(pinned, today):
    for path, value in pinned.items():
        if path not in today:
            yield f"{path} is gone"
        elif path.endswith(REQUIRES):
            yield from (f"{path} {name} now" for name in today[path] if name not in value)
        elif today[path] != value:
            yield f"{path} was {value!r}, and is {today[path]!r}"


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
def test_the_released_surface_is_still_there(part, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path / "cache"))
    today = dict(part(tmp_path))
    assert PINNED
    assert [fault for each in PINNED for fault in breaches(each[part.__name__], today)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "spelled_out",
    [
        "dlg:steps=600,restarts=4",
        "inverting-gradients:steps=1000,restarts=1,tv=0.05,rate=0.1",
        "cosine:steps=1500,restarts=1,rate=0.06",
        "tableak:steps=1500,restarts=30,rate=0.06",
        "tableak-plus:steps=600,restarts=12,rate=0.2",
        "decoder:steps=1500",
        "imprint:bins=256",
    ],
)
def test_an_attack_keeps_its_defaults(spelled_out):
    """No result states an attack's settings, so only what it recovers can show them."""

    def recovered(spec):
        found = fedlpl.run_bench(tiny(fedlpl.Bench, attack=spec, defense="noise", trials=1))
        return found.model_dump_json(include={"examples"}).replace(spec, ""), [
            entry.score for entry in found.results
        ]

    assert recovered(spelled_out.partition(":")[0]) == recovered(spelled_out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDLPL_CACHE_DIR"] = scratch
        surface = {part.__name__: dict(part(Path(scratch))) for part in PARTS}
    for name, found in surface.items():
        known = {path for each in PINNED for path in each[name]}
        surface[name] = {path: value for path, value in found.items() if path not in known}
    Path(sys.argv[1]).write_text(json.dumps(surface, indent=1, sort_keys=True) + "\n")
