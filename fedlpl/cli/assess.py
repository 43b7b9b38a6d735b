"""`fedlpl assess`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, RUN_FAILED, JsonFlag, quiet_stdout, show_reading
from fedlpl.cli.flags import check_trace, deliver, salvaged, with_flags
from fedlpl.config.fields import flag
from fedlpl.config.study import Assess, AssessApp
from fedlpl.errors import InputError

_FOLDER = typer.Argument(help="The trace of your own app, in place of a simulation.")
_FOR_APPS = [
    x
    for x in AssessApp.model_fields
    if x not in (*Assess.model_fields, *AssessApp.REFUSED, "folder")
]


@with_flags(Assess, hidden=Assess.REFUSED, also=dict.fromkeys(_FOR_APPS, AssessApp))
def assess(
    settings: dict[str, Any],
    folder: Annotated[Path | None, _FOLDER] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say in plain words what the whole run gives away, and which defense to use."""
    known = AssessApp if folder else Assess
    other = (Assess if folder else AssessApp).model_fields.keys() - known.model_fields.keys()
    if strays := [name for name in settings if name in other]:
        kind = "a simulation; name no folder" if folder else "a recorded app; name its folder"
        raise InputError(f"{flag(name)} is for {kind}, or leave it out" for name in strays)
    if folder:
        _assess_app(AssessApp(folder=folder, **settings), as_json)
        return
    study, problems = salvaged(settings, Assess)

    from fedlpl.commands import assess as workflow
    from fedlpl.report.terminal import progress_bar

    with quiet_stdout():
        planned = workflow.plan(study, problems)
    shown = show_reading(planned.prepared, as_json)
    with quiet_stdout(), progress_bar(total=1) as progress:
        result = workflow.assess(planned, progress)
    deliver(result, study, as_json, shown)
    if result.failures:
        raise typer.Exit(RUN_FAILED)


def _assess_app(settings: AssessApp, as_json: bool) -> None:
    check_trace(settings)

    from fedlpl.commands.assess import assess_app
    from fedlpl.report.terminal import progress_bar

    with quiet_stdout():
        result = assess_app(settings, progress_bar)
    deliver(result, settings, as_json)
    if (claim := result.runs[0].claim) and claim.verdict != "agrees":
        raise typer.Exit(LIMIT_EXCEEDED)
