"""The commands `compare`, `bench`, `audit`, `bound` and `reproduce`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, RUN_FAILED, JsonFlag, quiet_stdout, show_reading
from fedlpl.cli.flags import deliver, salvaged, with_flags
from fedlpl.common.files import read_text
from fedlpl.common.words import printable
from fedlpl.config.bench import Bench
from fedlpl.config.commands import EXPERIMENTS, AuditSettings, BoundSettings, ReproduceSettings
from fedlpl.config.fields import flag
from fedlpl.config.study import Sweep
from fedlpl.errors import InputError, RunError
from fedlpl.results.base import RESULT
from fedlpl.runtime.hangs import watched
from fedlpl.storage import output

if TYPE_CHECKING:
    from fedlpl.results.reproduction import Reproduction

_DEFENSE = typer.Option(
    metavar="SPEC", help="As for simulate, or flower-ldp, or FILE.py:ClassName.", show_default=False
)

_NAME = typer.Argument(help=f"One of: {', '.join(EXPERIMENTS)}.", show_default=False)


@with_flags(Sweep)
def compare(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Sweep defenses over strengths and seeds, and find which to ship and what it costs."""
    study, problems = salvaged(settings, Sweep)

    from fedlpl.commands import compare as workflow
    from fedlpl.report.terminal import progress_bar

    with quiet_stdout():
        planned = workflow.plan(study, problems)
    shown = show_reading(planned.prepared, as_json)
    with quiet_stdout(), progress_bar(total=1) as progress:
        result = workflow.compare(planned, progress)
    deliver(result, study, as_json, shown)
    if result.failures:
        raise typer.Exit(RUN_FAILED)


@with_flags(Bench, hidden=Bench.REFUSED)
def bench(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Recover records, labels and membership from clients' messages, beside blind guesses."""
    study, problems = salvaged(settings, Bench)
    if problems or study.refusals():  # what is left of the settings may mean another suite
        raise InputError([*problems, *study.refusals()])

    from fedlpl.commands.bench import run
    from fedlpl.commands.bench_plan import plan
    from fedlpl.report.terminal import progress_bar

    with quiet_stdout():
        planned = plan(study)
    shown = [
        note for prepared in planned.prepared_studies for note in show_reading(prepared, as_json)
    ]
    with quiet_stdout(), progress_bar(total=1) as progress:
        result = run(planned, progress)
    deliver(result, study, as_json, shown)
    if any(entry.failed_trials for entry in result.results):
        raise typer.Exit(RUN_FAILED)


@with_flags(AuditSettings)
def audit(
    flags: dict[str, Any], defense: Annotated[list[str], _DEFENSE], as_json: JsonFlag = False
) -> None:
    """Bound a defense's epsilon from below. It can show a violation, never compliance.

    The exit status is 3 if the claim is violated.
    """
    if len(defense) > 1:
        raise InputError("an audit takes one --defense; run it once for each")
    settings = AuditSettings(**flags)

    from fedlpl.audit import auditor
    from fedlpl.report.audit import show
    from fedlpl.report.terminal import progress_bar
    from fedlpl.runtime.gauges import heard_by

    with (
        quiet_stdout(),
        watched(settings.timeout, InputError),
        progress_bar(total=1) as progress,
        heard_by(lambda done: progress("auditing", done)),
    ):
        result = auditor.audit(defense[0], settings)
    print(result.to_json()) if as_json else show(result)
    if result.violated:
        raise typer.Exit(LIMIT_EXCEEDED)


@with_flags(BoundSettings)
def bound(
    flags: dict[str, Any],
    file: Annotated[Path, typer.Argument(readable=False)],  # the reader explains its failures
    as_json: JsonFlag = False,
) -> None:
    """Compute exactly what a finite channel gives the task, and the most that it can leak.

    FILE is JSON with "joint" P(x, y), "channel" P(z | x) and optionally "attribute".

    Each has one row for every input x. For example:

    {"joint": [[0.4, 0.1], [0.1, 0.4]], "channel": [[0.9, 0.1], [0.2, 0.8]]}
    """
    settings = BoundSettings(**flags)
    from fedlpl.report.bound import build_report, to_json, to_text
    from fedlpl.theory.tables import parse_problem

    text = read_text(file)
    try:
        problem = parse_problem(text)
    except ValueError as error:
        raise InputError(f"{file}: {error}") from None
    report = build_report(problem, settings)
    print(to_json(report) if as_json else to_text(report), flush=True)
    if (path := settings.figure) and report.frontier:
        from fedlpl.report.charts import frontier_image
        from fedlpl_record.files import write_whole

        try:
            write_whole(path, frontier_image(report, report.frontier, path.suffix[1:].lower()))
        except OSError as error:
            raise RunError(
                f"cannot write {path} ({error.strerror}); choose another place"
            ) from None
        if not as_json:
            print(f"\nWrote {printable(str(path))}")
    if report.refused:
        raise InputError(report.refused)


@with_flags(ReproduceSettings, own=["name"])
def reproduce(
    flags: dict[str, Any], name: Annotated[str, _NAME], as_json: JsonFlag = False
) -> None:
    """Run a published experiment again, and set its claims beside what is measured."""
    request = ReproduceSettings(name=name, **flags)
    folder = request.out or output.new_folder_name()
    if problems := list(output.folder_problems(folder, request.force)):
        raise InputError(problems)
    with quiet_stdout():
        record = _stored(request, request.redraw) if request.redraw else _measured(request)
    _deliver(record, folder, request.force, as_json)
    if any(measurement.failure and not measurement.diverged for measurement in record.measurements):
        raise typer.Exit(RUN_FAILED)


def _measured(request: ReproduceSettings) -> "Reproduction":
    from fedlpl.papers.run import plan, run
    from fedlpl.report.terminal import progress_bar

    planned = plan(request)
    print(planned.summary(), file=sys.stderr)
    with progress_bar(total=1) as progress:
        return run(planned, progress)


def _stored(request: ReproduceSettings, path: Path) -> "Reproduction":
    from fedlpl.papers.run import judged
    from fedlpl.results.reproduction import Reproduction

    if sizes := ["quick"] if request.quick else [*request.sizes()]:
        raise InputError(f"--redraw keeps the stored size; leave out {flag(sizes[0])}")
    record = Reproduction.load(path)
    if record.experiment != request.name:
        raise InputError(f"{path} is a result of {record.experiment}; name that experiment")
    return judged(record)


def _deliver(record: "Reproduction", folder: Path, force: bool, as_json: bool) -> None:
    from fedlpl.papers.report import save, show

    try:
        folder = save(record, folder, force)
    finally:  # a full disk must not cost the user the answer
        if as_json:
            print(record.to_json())
        else:
            show(record)
    saved = f"Saved {RESULT}, {output.REPORT} and the figures in {folder}"
    print(printable(saved), file=sys.stderr if as_json else sys.stdout)
