"""`fedlpl attack`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, RUN_FAILED, JsonFlag, quiet_stdout
from fedlpl.cli.flags import deliver, with_flags
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.runtime.hangs import watched
from fedlpl.storage import output

_FOLDER = typer.Argument(help="A run made with --keep-trace, or the trace of an app.")


@with_flags(AttackSettings, own=["folder"])
def attack(
    flags: dict[str, Any], folder: Annotated[Path, _FOLDER], as_json: JsonFlag = False
) -> None:
    """Attack stored rounds: a simulation's, or those of your own app."""
    from fedlpl.storage import container

    settings = AttackSettings(folder=folder, **flags)
    container.find(folder)  # a wrong path is answered before PyTorch loads
    if problems := list(
        output.folder_problems(settings.out or output.new_folder_name(), settings.force)
    ):
        raise InputError(problems)

    from fedlpl.cli.progress import progress_bar
    from fedlpl.results.benchmark import Benchmark
    from fedlpl.workflows import attack as workflow

    with quiet_stdout():
        with watched(settings.timeout, InputError):
            source = workflow.open_trace(settings)
        with watched(settings.timeout), progress_bar(source.steps) as progress:
            result = (
                workflow.bench(source, settings, progress)
                if settings.attack
                else workflow.attack(source, progress)
            )
    deliver(result, settings, as_json)
    if isinstance(result, Benchmark):
        if any(entry.failed_trials for entry in result.results):
            raise typer.Exit(RUN_FAILED)
    elif result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)
