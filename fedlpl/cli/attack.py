"""`fedlpl attack`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, RUN_FAILED, JsonFlag, quiet_stdout
from fedlpl.cli.flags import check_trace, deliver, with_flags
from fedlpl.config.attack import AttackSettings

_FOLDER = typer.Argument(help="A run made with --keep-trace, or the trace of an app.")


@with_flags(AttackSettings, own=["folder"])
def attack(
    flags: dict[str, Any], folder: Annotated[Path, _FOLDER], as_json: JsonFlag = False
) -> None:
    """Attack stored rounds: a simulation's, or those of your own app."""
    check_trace(settings := AttackSettings(folder=folder, **flags))

    from fedlpl.commands import attack as workflow
    from fedlpl.commands.checkpoints import folder_for
    from fedlpl.report.terminal import progress_bar
    from fedlpl.results.benchmark import Benchmark

    with quiet_stdout():
        system = workflow.open_trace(settings)
        out = folder_for(system, settings.out, settings.resume and not settings.attack)
        result = workflow.attack(system, settings, progress_bar, out)
    deliver(result, settings.model_copy(update={"out": out}), as_json)
    if isinstance(result, Benchmark):
        if any(entry.failed_trials for entry in result.results):
            raise typer.Exit(RUN_FAILED)
    elif result.failures:
        raise typer.Exit(RUN_FAILED)
    elif result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)
