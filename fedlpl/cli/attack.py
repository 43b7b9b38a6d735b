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

    from fedlpl.report.terminal import progress_bar
    from fedlpl.results.benchmark import Benchmark
    from fedlpl.workflows import attack as workflow

    with quiet_stdout():
        result = workflow.attack_trace(settings, progress_bar)
    deliver(result, settings, as_json)
    if isinstance(result, Benchmark):
        if any(entry.failed_trials for entry in result.results):
            raise typer.Exit(RUN_FAILED)
    elif result.failures:
        raise typer.Exit(RUN_FAILED)
    elif result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)
