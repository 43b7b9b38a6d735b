"""`fedlpl reproduce`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedlpl.cli.common import RUN_FAILED, JsonFlag, exit_statuses, quiet_stdout
from fedlpl.config.fields import flag
from fedlpl.config.study import Study
from fedlpl.errors import InputError
from fedlpl.report.text import printable
from fedlpl.results.base import RESULT
from fedlpl.storage import output
from fedlpl.workflows.reproduce.request import HOMES, ReproduceSettings

if TYPE_CHECKING:
    from fedlpl.results.reproduction import Reproduction


def _value(text: str) -> Any:
    return typer.Option(help=text, metavar="VALUE", show_default=False)


def _as_in_a_study(name: str) -> Any:
    return _value(Study.model_fields[name].description or "")


def reproduce(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(HOMES)}.", show_default=False)],
    quick: Annotated[bool, typer.Option("--quick", help="A size that takes minutes.")] = False,
    tasks: Annotated[str | None, _value("Only these of its tasks, with commas.")] = None,
    sensitive: Annotated[str | None, _value("Only these of its secrets.")] = None,
    repeats: Annotated[str | None, _value("How many seeds.")] = None,
    rounds: Annotated[str | None, _value("Rounds of training.")] = None,
    lengths: Annotated[str | None, _value("whack-a-mole: other rounds to try, or none.")] = None,
    censored: Annotated[str | None, _value("whack-a-mole: GRAD on only these tasks.")] = None,
    min_records: Annotated[str | None, _as_in_a_study("min_records")] = None,
    redraw: Annotated[
        Path | None, _value("Judge and draw this earlier result.json, and train nothing.")
    ] = None,
    data_dir: Annotated[Path | None, _as_in_a_study("data_dir")] = None,
    engine: Annotated[str | None, _value("ray (default), or local: one run at a time.")] = None,
    workers: Annotated[str | None, _as_in_a_study("workers")] = None,
    ray_address: Annotated[str | None, _as_in_a_study("ray_address")] = None,
    device: Annotated[str | None, _value("auto (default), cpu or cuda.")] = None,
    out: Annotated[Path | None, _value("Folder for the result, the page and the figures.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite a result in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a published experiment again, and set its claims beside what is measured."""
    flags = dict(locals())
    given = {
        key: flags[key] for key in ReproduceSettings.model_fields if flags[key] not in (None, False)
    }
    with exit_statuses():
        request, folder = ReproduceSettings(**given), out or output.new_folder_name()
        if problems := list(output.folder_problems(folder, force)):
            raise InputError(problems)
        with quiet_stdout():
            record = _stored(request, redraw) if redraw else _measured(request)
        _deliver(record, folder, force, as_json)
    if any(each.failure and not each.diverged for each in record.measurements):
        raise typer.Exit(RUN_FAILED)


def _measured(request: ReproduceSettings) -> "Reproduction":
    from fedlpl.cli.progress import progress_bar
    from fedlpl.workflows.reproduce.run import plan, run

    planned = plan(request)
    print(planned.summary(), file=sys.stderr)
    with progress_bar(total=1) as progress:
        return run(planned, progress)


def _stored(request: ReproduceSettings, path: Path) -> "Reproduction":
    from fedlpl.results.reproduction import Reproduction
    from fedlpl.workflows.reproduce.run import judged

    if sizes := [*["quick"] * request.quick, *request.sizes()]:
        raise InputError(f"--redraw keeps the stored size; leave out {flag(sizes[0])}")
    record = Reproduction.load(path)
    if record.experiment != request.name:
        raise InputError(f"{path} is a result of {record.experiment}; name that experiment")
    return judged(record)


def _deliver(record: "Reproduction", folder: Path, force: bool, as_json: bool) -> None:
    from fedlpl.workflows.reproduce import views

    try:
        folder = views.save(record, folder, force)
    finally:  # a full disk must not cost the user the answer
        if as_json:
            print(record.to_json())
        else:
            views.show(record)
    saved = f"Saved {RESULT}, {output.REPORT} and the figures in {folder}"
    print(printable(saved), file=sys.stderr if as_json else sys.stdout)
