"""`fedlpl compare`"""

from typing import Any

import typer

from fedlpl.cli.common import RUN_FAILED, JsonFlag, quiet_stdout, show_reading
from fedlpl.cli.flags import deliver, salvaged, with_flags
from fedlpl.config.study import Sweep


@with_flags(Sweep)
def compare(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Sweep defenses over strengths and seeds, and find which to ship and what it costs."""
    study, problems = salvaged(settings, Sweep)

    from fedlpl.cli.progress import progress_bar
    from fedlpl.workflows.compare import sweep

    with quiet_stdout():
        planned = sweep.plan(study, problems)
    shown = show_reading(planned.scenario, as_json)
    with quiet_stdout(), progress_bar(total=1) as progress:
        result = sweep.compare(planned, progress)
    deliver(result, study, as_json, shown)
    if result.failures:
        raise typer.Exit(RUN_FAILED)
