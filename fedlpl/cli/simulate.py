"""`fedlpl simulate`"""

import sys
from typing import Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, RUN_FAILED, JsonFlag, quiet_stdout, show_reading
from fedlpl.cli.flags import deliver, salvaged, with_flags
from fedlpl.common.words import printable
from fedlpl.config.study import Study

_Verbose = Annotated[bool, typer.Option("--verbose", help="Print every table, as the report has.")]


@with_flags(Study)
def simulate(
    settings: dict[str, Any], as_json: JsonFlag = False, verbose: _Verbose = False
) -> None:
    """Train a federation under each defense, attack it, and report what leaks beyond the label."""
    study, problems = salvaged(settings, Study)

    from fedlpl.commands.checkpoints import resumed
    from fedlpl.preparation.prepare import prepare

    with quiet_stdout():
        prepared = prepare(resumed(study), problems)
    shown = show_reading(prepared, as_json)

    from fedlpl.commands import checkpoints
    from fedlpl.commands import simulate as workflow
    from fedlpl.report.terminal import progress_bar
    from fedlpl.sources import writer
    from fedlpl.sources.live import Simulation
    from fedlpl.storage.checkpoints import FOLDER

    folder = checkpoints.folder_for(Simulation(prepared), study.out, study.resume)
    if study.keep_trace:
        print(f"note: {printable(writer.announcement(prepared, folder))}", file=sys.stderr)
    try:
        with (
            quiet_stdout(),
            progress_bar(prepared.plan.rounds * len(prepared.defenses)) as progress,
        ):
            result = workflow.simulate(prepared, progress, folder)
    except KeyboardInterrupt:
        if (folder / FOLDER).exists():
            print("note: to go on from here, repeat the command with --resume", file=sys.stderr)
        raise
    deliver(result, study.model_copy(update={"out": folder}), as_json, shown, not verbose)
    if result.failures:
        raise typer.Exit(RUN_FAILED)
    if result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)
