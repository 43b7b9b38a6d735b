"""Writes the pages in this folder from the code's own help texts and docstrings.

python docs/reference/make.py
"""

import dataclasses
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

import fedlpl
import fedlpl_record
from fedlpl import flower, theory
from fedlpl.attacks.registry import ATTACKS
from fedlpl.cli import app
from fedlpl.config.attack import AttackSettings
from fedlpl.config.bench import Bench
from fedlpl.config.study import Assess, Study, Sweep
from fedlpl.data.readers.base import Options
from fedlpl.defenses.registry import DEFENSES
from fedlpl.results.assessment import Assessment
from fedlpl.results.audit import Audit
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.reproduction import Reproduction
from fedlpl.results.simulation import Comparison, Result
from fedlpl.storage.exchanges import StoredExchange, StoredReply
from fedlpl.theory.channels import BestChannel
from fedlpl.theory.leakage import Analysis, AttributeLeakage, WorstAttribute

FOLDER = Path(__file__).parent
NOTE = "<!-- Made by docs/reference/make.py. Edit the code's help or docstring, and run that. -->"
EXPORTS = ["load", "to_json", "to_frame", "to_csv", "to_latex", "figures"]
METHODS = {
    "Result": EXPORTS,
    "Benchmark": ["arrays"],
    "CustomAggregation": ["aggregate"],
    "CustomAttack": ["recover"],
    "CustomBatch": ["transform"],
    "CustomDefense": ["protect", "protect_with_state"],
    "CustomLoss": ["penalty"],
    "CustomPropertyAttack": ["learn", "read", "learner"],
    "TraceWriter": ["sent", "received"],
}


def prose(thing):
    """Return a docstring as Markdown, without its attributes and its examples."""
    parts = inspect.cleandoc(thing.__doc__ or "").split("\n\n")
    return "\n\n".join(x for x in parts if not x.startswith(("Attributes:", "Args:", ">>>")))


def attributes(kind):
    """Return what a class's own docstring says under `Attributes:`, by each tuple of names."""
    listed = inspect.cleandoc(vars(kind).get("__doc__") or "").partition("Attributes:\n")[2]
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", listed, re.MULTILINE)
    return {tuple(names.split(", ")): " ".join(text.split()) for names, text in entries}


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(x.replace('|', '&#124;') for x in row)} |" for row in lines)


def commands():
    yield (
        "Every command takes `--help`, and `--json`, which prints the result and nothing else. "
        "`python -m fedlpl.simulate` is the same as `fedlpl simulate`. "
        "[Running](../running.md#scripts-and-study-files) explains study files and exit statuses."
    )
    found = typer.main.get_command(app).commands
    settings = {"simulate": Study, "assess": Assess, "compare": Sweep, "bench": Bench}
    shared = flags_of(found["simulate"], Study)
    for name in dict.fromkeys([*settings, *found]):
        command, kind = found[name], (settings | {"attack": AttackSettings}).get(name)
        flags = flags_of(command, kind)
        given = [x for x in command.params if not x.opts[0].startswith("--")]
        arguments = [x.name.upper() if x.required else f"[{x.name.upper()}]" for x in given]
        yield f"## {name}\n\n`{' '.join(['fedlpl', name, *arguments])}`\n\n{command.help}"
        if name in settings and name != "simulate":
            refused = [flag for flag in shared if flag not in flags]
            but = f", except {listed(refused)}" if refused else ""
            yield f"It takes the flags of [`simulate`](#simulate){but}. These are new or differ:"
            flags = {flag: row for flag, row in flags.items() if row != shared.get(flag)}
        yield table(["flag", "meaning"], [[f"`{flag}`", text] for flag, text in flags.items()])


def flags_of(command, kind):
    """Return each flag's help, with the most that its setting allows."""
    flags = {}
    for option in command.params:
        if option.opts[0].startswith("--") and not option.hidden and option.opts != ["--json"]:
            field = kind.model_fields.get(option.name) if kind else None
            most = [x.le for x in field.metadata if hasattr(x, "le")] if field else []
            flags[option.opts[0]] = option.help + "".join(f" At most {x:,}." for x in most)
    return flags


def members(registry):
    """Yield each defense or attack. A setting that several inherit is explained at the first."""
    explained = {}
    for name, kind in registry.items():
        yield f"## {name}\n\n{prose(kind)}"
        if needs := getattr(kind, "needs", None):
            yield f"Needs: {', '.join(needs)}."
        if kind.model_fields:
            yield f"Settings: {listed(with_default(*x) for x in kind.model_fields.items())}."
        lines, elsewhere = [], {}
        for base in kind.__mro__[: kind.__mro__.index(BaseModel)]:
            if described := attributes(base):
                first = explained.setdefault(base, name)
                if first == name:
                    lines += [f"- {listed(names)}: {text}" for names, text in described.items()]
                else:
                    elsewhere[f"[`{first}`](#{first})"] = None
        if elsewhere:
            lines.append(f"- See {' and '.join(elsewhere)} for the settings that they share.")
        if lines:
            yield "\n".join(lines)


def with_default(name, field):
    if field.is_required() or field.default in (None, ()):
        return name
    value = field.default
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={str(value).lower()}"


def defenses():
    yield (
        "Write one as `--defense NAME` or `--defense NAME:key=value,key=value`. Settings are shown "
        "with their defaults. [How the defenses work](../defenses.md) is the guide."
    )
    yield from members(DEFENSES)


def attacks():
    yield (
        "Write one as `--attack NAME` or `--attack NAME:key=value,key=value`. Settings are shown "
        "with their defaults. [The attack benchmark](../bench.md) is the guide."
    )
    yield from members({name: kind for name, kind in ATTACKS.items() if kind.in_bench})


def python():
    yield "These are all the public names. [Python](../python.md) is the guide."
    for module in (fedlpl, fedlpl_record, flower, theory):
        yield f"## {module.__name__}"
        if module is theory:
            yield prose(theory).partition("\n\n")[2]
        for name in module.__all__:
            thing = getattr(module, name)
            if module is flower and name in fedlpl_record.__all__:
                yield f"### {name}\n\nThe same as in `fedlpl_record`."
                continue
            yield f"### {name}"
            yield from described(thing, name)
            for method in METHODS.get(name, ()):
                yield from described(getattr(thing, method), f"{name}.{method}")
    for kind in (Analysis, AttributeLeakage, WorstAttribute, BestChannel):
        yield f"### The fields of {kind.__name__}\n\n{prose(kind)}"
        yield fields(kind, {x.name: None for x in dataclasses.fields(kind)})


def described(thing, name):
    if inspect.isroutine(thing):
        given = [x for x in inspect.signature(thing).parameters.values() if x.name != "self"]
        bare = inspect.Signature([x.replace(annotation=x.empty) for x in given])
        yield f"`{name}{bare}`: {prose(thing)}"
    elif inspect.isclass(thing):
        yield prose(thing)
    else:
        yield f"Flower's `{name.title().replace('_', '')}` for a study under `flwr run`."


def results():
    yield (
        "`result.json` is a [Result](#result), a [Comparison](#comparison), an "
        "[Assessment](#assessment), a [Benchmark](#benchmark), an [Audit](#audit) or a "
        "[Reproduction](#reproduction). A field is null where it does not apply, and later "
        "releases may add fields. [Reading a result](../reading.md) explains the quantities."
    )
    left, done = [Result, Comparison, Assessment, Benchmark, Audit, Reproduction], set()
    while left:
        if (kind := left.pop(0)) in done:
            continue
        done.add(kind)
        bases = [x for x in kind.__bases__ if x.model_fields]
        inherited = {name for x in bases for name in x.model_fields | x.model_computed_fields}
        own = {
            name: part_in(field.annotation) if name in kind.model_fields else None
            for name, field in (kind.model_fields | kind.model_computed_fields).items()
            if name not in inherited or (name in kind.__annotations__ and part_in(field.annotation))
        }
        yield f"## {kind.__name__}\n\n{prose(kind)}"
        if bases:
            yield f"It has the fields of {' and '.join(map(link, bases))}, and these:"
        yield fields(kind, own)
        left += [*bases, *filter(None, own.values())]


def part_in(annotation):
    """Return the part of a result that a field holds, alone or in a list, if it holds one."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(part_in, typing.get_args(annotation))), None)


def link(kind):
    return f"[{kind.__name__}](#{kind.__name__.lower()})"


def fields(kind, parts):
    """List the fields: first those whose names say it all, and then those that are explained."""

    def shown(name):
        alias = getattr(getattr(kind, "model_fields", {}).get(name), "alias", None)
        return f"`{alias or name}`" + (f" ({link(parts[name])})" if parts.get(name) else "")

    explained = attributes(kind)
    plain = [name for name in parts if not any(name in names for names in explained)]
    lines = [", ".join(map(shown, plain))] if plain else []
    lines += [f"{', '.join(map(shown, names))}: {text}" for names, text in explained.items()]
    return "\n".join(f"- {line}" for line in lines)


def formats():
    def module(name):
        """Return a module's docstring, less its first line, which is about the code."""
        return prose(pkgutil.resolve_name(name)).partition("\n\n")[2]

    def model(kind):
        return f"{prose(kind)}\n\n{fields(kind, dict.fromkeys(kind.model_fields))}"

    yield f"## Data files\n\n{module('fedlpl.data.readers.formats')}"
    yield f"## Settings for reading\n\n{model(Options)}"
    yield f"## recommended.toml\n\n{module('fedlpl.preparation.deployment')}"
    yield f"## Traces\n\n{module('fedlpl.storage.container')}"
    yield f"### A simulation\n\n{module('fedlpl.storage.traces')}"
    yield f"### An app\n\n{module('fedlpl_record.exchanges')}"
    yield from map(model, (StoredExchange, StoredReply))
    yield f"## Checkpoints\n\n{module('fedlpl.storage.checkpoints')}"


def pages():
    """Return each page's text, by its file."""
    titles = {
        commands: "Commands and flags",
        defenses: "Defenses",
        attacks: "Attacks",
        python: "Python names",
        results: "Result fields",
        formats: "File formats",
    }
    return {
        FOLDER / f"{write.__name__}.md": "\n\n".join([f"# {title}", NOTE, *write()]) + "\n"
        for write, title in titles.items()
    }


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
