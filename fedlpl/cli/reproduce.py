"""`fedlpl reproduce`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedlpl.cli.common import RUN_FAILED, JsonFlag, quiet_stdout
from fedlpl.cli.flags import with_flags
from fedlpl.config.fields import flag
from fedlpl.errors import InputError
from fedlpl.report.text import printable
from fedlpl.results.base import RESULT
from fedlpl.storage import output
from fedlpl.workflows.reproduce.request import HOMES, ReproduceSettings

if TYPE_CHECKING:
    from fedlpl.results.reproduction import Reproduction


_NAME = typer.Argument(help=f"One of: {', '.join(HOMES)}.", show_default=False)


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

    if sizes := ["quick"] if request.quick else [*request.sizes()]:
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
