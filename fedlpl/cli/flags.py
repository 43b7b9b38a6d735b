"""Turns settings into flags, so that the two cannot drift apart, and delivers the result."""

import functools
import inspect
import sys
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer

from fedlpl.cli.common import exit_statuses
from fedlpl.common.words import printable
from fedlpl.config.attack import AttackSettings
from fedlpl.config.fields import Settings, Trait, flag
from fedlpl.config.parts import OutputSettings
from fedlpl.config.specs import HOMES, misspelling
from fedlpl.config.study import S, Study, read_settings, salvage
from fedlpl.errors import InputError
from fedlpl.results.base import RESULT
from fedlpl.storage import output

if TYPE_CHECKING:
    from fedlpl.results.benchmark import Benchmark
    from fedlpl.results.simulation import Result

Command = Callable[..., None]


_PANELS = {Trait.APP: "For an app's trace", Trait.SIMULATION: "For a simulation's trace"}
_MOST_USED = (
    *("data", "task", "sensitive", "defense", "model"),
    *("clients", "partition", "rounds", "share", "out"),
)
_STUDY_FILE = Annotated[
    Path | None,
    typer.Option("--study", metavar="FILE", help="A TOML file of these settings; flags win."),
]


def with_flags(
    kind: type[Settings],
    hidden: Container[str] = (),
    own: Container[str] = (),
    also: Mapping[str, type[Settings]] | None = None,
) -> Callable[[Command], Command]:
    """Give a command a flag for each setting. It gets them, unchecked, as its first argument.

    `hidden` flags stay out of its help: it takes them only to say why they cannot be used. It
    declares the `own` ones itself, and `also` takes some of other settings' flags.
    """
    names = {name: kind for name in kind.model_fields if name not in own} | dict(also or {})
    return functools.partial(_with_flags, kind, names, hidden)


def check_trace(settings: AttackSettings) -> None:
    """Answer a wrong path before PyTorch loads."""
    from fedlpl.storage import container

    container.find(settings.folder)
    out = settings.out or output.new_folder_name()
    if problems := list(output.folder_problems(out, settings.force)):
        raise InputError(problems)


def salvaged(settings: dict[str, Any], kind: type[S]) -> tuple[S, list[str]]:
    """Return the study that the sound settings make, and what is wrong with the others.

    As `salvage`, and a command also needs somewhere to put its result.

    If that finds faults, and the slow checks have nothing to look at, they are raised at once.
    """
    study, problems = salvage(settings, kind)
    if study.out is None:
        problems += output.folder_problems(output.new_folder_name(), force=False)
    misspelled = [misspelling(spec) for spec in study.defense or () if spec not in HOMES]
    faults = [*problems, *output.folder_problems(study.out, study.force), *filter(None, misspelled)]
    if faults and all(misspelled) and study.model_fields_set.isdisjoint(kind.having(Trait.SLOW)):
        raise InputError(faults)
    return study, problems


def deliver(
    result: "Result | Benchmark",
    study: OutputSettings | AttackSettings,
    as_json: bool,
    shown: Container[str] = (),
    in_brief: bool = False,
) -> None:
    """Save a result, and print it with its notices.

    `shown` are the notices that were printed before the work.
    """
    from fedlpl.report import delivery
    from fedlpl.results.benchmark import Benchmark

    try:
        folder = delivery.save_as_asked(result, study)
    finally:  # a full disk must not cost the user the answer
        if as_json:
            print(result.to_json())
        else:
            delivery.show(result, in_brief)
    datasets = result.data if isinstance(result, Benchmark) else [result.data]
    for notice in dict.fromkeys(notice for data in datasets for notice in data.notices):
        if notice not in shown:
            print(f"note: {printable(notice)}", file=sys.stderr)
    saved = f"Saved {folder / RESULT} and {folder / output.REPORT}"
    if (folder / output.RECOMMENDED).exists():
        saved += f", and the recommended system in {folder / output.RECOMMENDED}"
    print(printable(saved), file=sys.stderr if as_json else sys.stdout)


def _with_flags(
    kind: type[Settings],
    names: Mapping[str, type[Settings]],
    hidden: Container[str],
    command: Command,
) -> Command:
    @functools.wraps(command)
    def wrapper(study_file: Path | None = None, **values: Any) -> None:
        flags = {name: values.pop(name) for name in names}
        given = {name: value for name, value in flags.items() if value not in (None, False, [])}
        with exit_statuses():
            command({**(read_settings(study_file) if study_file else {}), **given}, **values)

    annotations = {name: _option(home, name, name in hidden) for name, home in names.items()}
    if issubclass(kind, Study):
        annotations["study_file"] = _STUDY_FILE
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    declared = list(inspect.signature(command).parameters.values())[1:]
    parameters += [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in declared]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _option(kind: type[Settings], name: str, hidden: bool) -> Any:
    """Values stay text here: the settings check them, and report all the bad ones together."""
    field, declared = kind.model_fields[name], kind.declared(name)
    text = field.description or ""
    is_rare = issubclass(kind, Study) and name in Study.model_fields and name not in _MOST_USED
    rest = "More options" if is_rare else None
    if field.annotation is bool:
        return Annotated[
            bool | None, typer.Option(flag(name), help=text, hidden=hidden, rich_help_panel=rest)
        ]
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(get_args(field.annotation))}."
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    option = typer.Option(
        flag(name),
        help=text,
        metavar=declared.metavar,
        show_default=False,
        hidden=hidden,
        rich_help_panel=next((_PANELS[x] for x in _PANELS if x in declared.traits), rest),
    )
    if Trait.SEVERAL in declared.traits:
        return Annotated[list[str] | None, option]
    return Annotated[str | None, option]
