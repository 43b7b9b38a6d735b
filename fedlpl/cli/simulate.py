"""`fedlpl simulate`"""

from typing import Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, JsonFlag, quiet_stdout
from fedlpl.cli.study_flags import deliver, salvaged, with_study_flags
from fedlpl.study import Study


@with_study_flags(Study)
def simulate(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Train a federation under each defense, attack it, and report what leaks beyond the label."""
    from fedlpl.preparation import prepare

    study, problems = salvaged(settings, Study)
    with quiet_stdout():
        scenario = prepare(study, problems)

    from fedlpl import pipeline
    from fedlpl.cli.progress import progress_bar

    with quiet_stdout(), progress_bar(scenario.plan.rounds * len(scenario.defenses)) as progress:
        result = pipeline.simulate(scenario, progress)
    deliver(result, study, as_json)
    if result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)
