"""`fedlpl bench`"""

from typing import Any

import typer

from fedlpl.cli.common import RUN_FAILED, JsonFlag, quiet_stdout, show_reading
from fedlpl.cli.flags import deliver, salvaged, with_flags
from fedlpl.config.bench import Bench
from fedlpl.errors import InputError


@with_flags(Bench, hidden=Bench.REFUSED)
def bench(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Recover records, labels and membership from clients' messages, beside blind guesses."""
    study, problems = salvaged(settings, Bench)
    if problems or study.refusals():  # what is left of the settings may mean another suite
        raise InputError([*problems, *study.refusals()])

    from fedlpl.cli.progress import progress_bar
    from fedlpl.workflows.bench.plan import plan
    from fedlpl.workflows.bench.run import run

    with quiet_stdout():
        planned = plan(study)
    shown = [note for scenario in planned.scenarios for note in show_reading(scenario, as_json)]
    with quiet_stdout(), progress_bar(total=1) as progress:
        result = run(planned, progress)
    deliver(result, study, as_json, shown)
    if any(entry.failed_trials for entry in result.results):
        raise typer.Exit(RUN_FAILED)
