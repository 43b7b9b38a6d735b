"""What commands that run a study share. Every field is a flag, so the two cannot drift apart."""

import functools
import inspect
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from fedlpl.cli.common import exit_statuses
from fedlpl.config.defense_names import HOMES, misspelling
from fedlpl.config.study import S, Study, flag, read_settings, salvage
from fedlpl.errors import InputError
from fedlpl.report.text import printable
from fedlpl.results.base import RESULT
from fedlpl.storage import output

if TYPE_CHECKING:
    from fedlpl.results.benchmark import Benchmark
    from fedlpl.results.simulation import Result

Command = Callable[..., None]

# Only loading the data and PyTorch can show a fault in these.
_SLOW_TO_CHECK = {"data", "task", "sensitive", "drop", "group", "bins", "read", "kinds", "images"}
_SLOW_TO_CHECK |= {"model", "layer", "game", "window", "partition"}

_STUDY_FILE = Annotated[
    Path | None,
    typer.Option("--study", metavar="FILE", help="A TOML file of these settings; flags win."),
]


def with_study_flags(
    kind: type[Study], hidden: Container[str] = ()
) -> Callable[[Command], Command]:
    """The command takes the settings as its first argument, unchecked, and then its own flags.

    `hidden` flags stay out of its help. It takes them only to say why they cannot be used.
    """
    return functools.partial(_with_flags, kind, hidden)


def salvaged(settings: dict[str, Any], kind: type[S]) -> tuple[S, list[str]]:
    """As `salvage`, and a command also needs somewhere to put its result.

    If that finds faults, and the slow checks have nothing to look at, they are raised at once.
    """
    study, problems = salvage(settings, kind)
    if study.out is None:
        problems += output.folder_problems(output.new_folder_name(), force=False)
    misspelled = [misspelling(spec) for spec in study.defense or () if spec not in HOMES]
    faults = [*problems, *output.folder_problems(study.out, study.force), *filter(None, misspelled)]
    if faults and all(misspelled) and not _SLOW_TO_CHECK & study.model_fields_set:
        raise InputError(faults)
    return study, problems


def deliver(
    result: "Result | Benchmark", study: Study, as_json: bool, shown: Container[str] = ()
) -> None:
    """`shown` are the notices that were printed before the work."""
    from fedlpl import api
    from fedlpl.results.benchmark import Benchmark

    try:
        folder = api.save(result, study.out or output.new_folder_name(), study.force)
    finally:  # a full disk must not cost the user the answer
        if as_json:
            print(result.to_json())
        else:
            api.show(result)
    datasets = result.data if isinstance(result, Benchmark) else [result.data]
    for notice in dict.fromkeys(notice for data in datasets for notice in data.notices):
        if notice not in shown:
            print(f"note: {printable(notice)}", file=sys.stderr)
    saved = f"Saved {folder / RESULT} and {folder / output.REPORT}"
    print(printable(saved), file=sys.stderr if as_json else sys.stdout)


def _with_flags(kind: type[Study], hidden: Container[str], command: Command) -> Command:
    @functools.wraps(command)
    def wrapper(study_file: Path | None, **values: Any) -> None:
        flags = {name: values.pop(name) for name in kind.model_fields}
        given = {name: value for name, value in flags.items() if value not in (None, False, [])}
        with exit_statuses():
            command({**(read_settings(study_file) if study_file else {}), **given}, **values)

    annotations = {
        name: _option(name, field, name in hidden) for name, field in kind.model_fields.items()
    }
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in {**annotations, "study_file": _STUDY_FILE}.items()
    ]
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters += [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _option(name: str, field: FieldInfo, hidden: bool) -> Any:
    """Values stay text here: the study checks them, and reports all the bad ones together."""
    text = field.description or ""
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(flag(name), help=text, hidden=hidden)]
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(get_args(field.annotation))}."
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    option = typer.Option(flag(name), help=text, metavar="VALUE", show_default=False, hidden=hidden)
    if name in ("defense", "attack"):
        return Annotated[list[str] | None, option]
    return Annotated[str | None, option]
