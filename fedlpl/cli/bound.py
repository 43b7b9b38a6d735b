"""`fedlpl bound`: exact utility and leakage of a finite channel."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedlpl.cli.common import JsonFlag, exit_statuses
from fedlpl.common.files import read_text
from fedlpl.common.words import printable
from fedlpl.errors import InputError, RunError

_FIGURE_FORMATS = ("svg", "png", "pdf")


class Order(StrEnum):
    """The values of `--order`: which utility is meant."""

    INFINITY = "inf"
    ONE = "1"


def bound(
    file: Annotated[Path, typer.Argument(readable=False)],  # the reader explains its failures
    worst_attribute: Annotated[
        bool,
        typer.Option("--worst-attribute", help="Build the attributes that leak most."),
    ] = False,
    tolerance: Annotated[
        float,
        typer.Option(
            metavar="BITS", help="How near the worst attribute comes to a bound that none attains."
        ),
    ] = 1e-3,
    gamma: Annotated[
        float | None,
        typer.Option(
            metavar="BITS", help="Find the most useful channel that leaks at most this much."
        ),
    ] = None,
    order: Annotated[
        Order,
        typer.Option(help="The utility for --gamma and --figure: accuracy (inf) or Shannon's (1)."),
    ] = Order.INFINITY,
    figure: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw utility against leakage to .svg, .png or .pdf."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the figure's file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compute exactly what a finite channel gives the task, and the most that it can leak.

    FILE is JSON with "joint" P(x, y), "channel" P(z | x) and optionally "attribute".

    Each has one row for every input x. For example:

    {"joint": [[0.4, 0.1], [0.1, 0.4]], "channel": [[0.9, 0.1], [0.2, 0.8]]}
    """
    with exit_statuses():
        if problems := _flag_problems(tolerance, gamma, figure, force):
            raise InputError(problems)

        from fedlpl.report.bound import build_report, to_json, to_text
        from fedlpl.theory.tables import parse_problem

        text = read_text(file)
        try:
            problem = parse_problem(text)
        except ValueError as error:
            raise InputError(f"{file}: {error}") from None
        report = build_report(
            problem,
            with_worst=worst_attribute,
            tolerance=tolerance,
            gamma=gamma,
            order=float(order),
            with_frontier=figure is not None,
        )
        print(to_json(report) if as_json else to_text(report), flush=True)
        if figure and report.frontier:
            from fedlpl.report.charts import frontier_image

            _save(frontier_image(report, report.frontier, _format(figure)), figure)
            if not as_json:
                print(f"\nWrote {printable(str(figure))}")
        if report.refused:
            raise InputError(report.refused)


def _flag_problems(
    tolerance: float, gamma: float | None, figure: Path | None, force: bool
) -> list[str]:
    problems = []
    if not 0 < tolerance < math.inf:
        problems.append(f"--tolerance is {tolerance:g}; give a finite number of bits above 0")
    if gamma is not None and not 0 <= gamma < math.inf:
        problems.append(f"--gamma is {gamma:g}; give a finite number of bits, 0 or more")
    if figure and (problem := _figure_problem(figure, force)):
        problems.append(f"--figure {figure} {problem}")
    return problems


def _figure_problem(figure: Path, force: bool) -> str | None:
    try:
        if figure.is_dir():
            return "is a folder; name a file"
        if _format(figure) not in _FIGURE_FORMATS:
            return "has no known format; end its name in .svg, .png or .pdf"
        if not figure.parent.is_dir():
            return "is in a folder that does not exist; make the folder first"
        if figure.exists() and not force:
            return "exists; choose another name, or pass --force to overwrite it"
    except OSError as error:
        return f"cannot be used ({error.strerror}); choose another name"
    return None


def _format(figure: Path) -> str:
    return figure.suffix.lower().removeprefix(".")


def _save(image: bytes, figure: Path) -> None:
    from fedlpl_record.files import write_whole

    try:
        write_whole(figure, image)
    except OSError as error:
        raise RunError(f"cannot write {figure} ({error.strerror}); choose another place") from None
