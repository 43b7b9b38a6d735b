"""`fedlpl audit`: test a privacy claim against the defense's real output."""

from typing import Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, JsonFlag, quiet_stdout
from fedlpl.cli.flags import with_flags
from fedlpl.config.audit import AuditSettings
from fedlpl.errors import InputError
from fedlpl.runtime.hangs import watched

_DEFENSE = typer.Option(
    metavar="SPEC", help="As for simulate, or flower-ldp, or FILE.py:ClassName.", show_default=False
)


@with_flags(AuditSettings)
def audit(
    flags: dict[str, Any], defense: Annotated[list[str], _DEFENSE], as_json: JsonFlag = False
) -> None:
    """Bound a defense's epsilon from below. It can show a violation, never compliance.

    The exit status is 3 if the claim is violated.
    """
    if len(defense) > 1:
        raise InputError("an audit takes one --defense; run it once for each")
    settings = AuditSettings(**flags)

    from fedlpl.report.audit import show
    from fedlpl.workflows.audit import auditor

    with quiet_stdout(), watched(settings.timeout, InputError):
        result = auditor.audit(defense[0], settings)
    print(result.to_json()) if as_json else show(result)
    if result.violated:
        raise typer.Exit(LIMIT_EXCEEDED)
