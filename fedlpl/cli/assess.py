"""`fedlpl assess`"""

from typing import Any

import typer

from fedlpl.cli.common import RUN_FAILED, JsonFlag, quiet_stdout, show_reading
from fedlpl.cli.flags import deliver, salvaged, with_flags
from fedlpl.config.study import Assess


@with_flags(Assess, hidden=Assess.REFUSED)
def assess(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Say in plain words what the whole run gives away, and which defense to use."""
    study, problems = salvaged(settings, Assess)

    from fedlpl.cli.progress import progress_bar
    from fedlpl.workflows import assess as workflow

    with quiet_stdout():
        planned = workflow.plan(study, problems)
    shown = show_reading(planned.scenario, as_json)
    with quiet_stdout(), progress_bar(total=1) as progress:
        result = workflow.assess(planned, progress)
    deliver(result, study, as_json, shown)
    if result.failures:
        raise typer.Exit(RUN_FAILED)
