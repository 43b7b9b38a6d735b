"""`fedlpl simulate`"""

import sys
from typing import Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, RUN_FAILED, JsonFlag, quiet_stdout, show_reading
from fedlpl.cli.flags import deliver, salvaged, with_flags
from fedlpl.common.words import printable
from fedlpl.config.study import Study
from fedlpl.storage import output


@with_flags(Study)
def simulate(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Train a federation under each defense, attack it, and report what leaks beyond the label."""
    study, problems = salvaged(settings, Study)

    from fedlpl.preparation.prepare import prepare
    from fedlpl.workflows.checkpoints import resumed

    with quiet_stdout():
        scenario = prepare(resumed(study), problems)
    shown = show_reading(scenario, as_json)

    from fedlpl.report.terminal import progress_bar
    from fedlpl.sources import writer
    from fedlpl.storage.checkpoints import FOLDER
    from fedlpl.workflows import checkpoints
    from fedlpl.workflows import simulate as workflow

    stopped = checkpoints.stopped_run(scenario) if study.resume and not study.out else None
    folder = study.out or stopped or output.new_folder_name()
    if study.keep_trace:
        print(f"note: {printable(writer.announcement(scenario, folder))}", file=sys.stderr)
    try:
        with (
            quiet_stdout(),
            progress_bar(scenario.plan.rounds * len(scenario.defenses)) as progress,
        ):
            result = workflow.simulate(scenario, progress, folder)
    except KeyboardInterrupt:
        if (folder / FOLDER).exists():
            print("note: to go on from here, repeat the command with --resume", file=sys.stderr)
        raise
    deliver(result, study.model_copy(update={"out": folder}), as_json, shown)
    if result.failures:
        raise typer.Exit(RUN_FAILED)
    if result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)
