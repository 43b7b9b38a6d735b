"""Makes a flag of every field of a study, so that the two can never drift apart."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from fedlpl.cli.common import exit_statuses
from fedlpl.study import Study, flag, read_settings

_STUDY_FILE = Annotated[
    Path | None,
    typer.Option("--study", metavar="FILE", help="A TOML file of these settings; flags win."),
]


def with_study_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`command` takes the settings as its first argument, unchecked, and then its own flags."""

    @functools.wraps(command)
    def wrapper(study_file: Path | None, **values: Any) -> None:
        flags = {name: values.pop(name) for name in Study.model_fields}
        given = {name: value for name, value in flags.items() if value not in (None, False, [])}
        with exit_statuses():
            command({**(read_settings(study_file) if study_file else {}), **given}, **values)

    annotations = {name: _option(name, field) for name, field in Study.model_fields.items()}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in {**annotations, "study_file": _STUDY_FILE}.items()
    ]
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters += [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _option(name: str, field: FieldInfo) -> Any:
    """Values stay text here: the study checks them, and reports all the bad ones together."""
    text = field.description or ""
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(flag(name), help=text)]
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(get_args(field.annotation))}."
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    option = typer.Option(flag(name), help=text, metavar="VALUE", show_default=False)
    if name == "defense":
        return Annotated[list[str] | None, option]
    return Annotated[str | None, option]
