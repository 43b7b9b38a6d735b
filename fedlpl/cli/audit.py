"""`fedlpl audit`: test a privacy claim against the defense's real output."""

from typing import Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, JsonFlag, exit_statuses, quiet_stdout
from fedlpl.config.audit import AuditSettings
from fedlpl.errors import InputError


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def audit(
    defense: Annotated[
        list[str], _option("SPEC", "As for simulate, or flower-ldp, or FILE.py:ClassName.")
    ],
    claim: Annotated[
        str | None, _option("EPSILON", "Test this epsilon, in nats. Default: the defense's own.")
    ] = None,
    delta: Annotated[
        str | None, _option("VALUE", "The claim's delta. Default: the defense's own, or 1e-5.")
    ] = None,
    confidence: Annotated[
        str | None, _option("VALUE", "Of the whole verdict. Default: 0.95.")
    ] = None,
    trials: Annotated[
        str | None, _option("N", "Scored trials of each input. Default: suits the defense.")
    ] = None,
    size: Annotated[
        str | None, _option("N", "Coordinates in a message. Default: both 32 and 20,000.")
    ] = None,
    seed: Annotated[str | None, _option("N", "Seed of every random draw. Default: 0.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Bound a defense's epsilon from below. It can show a violation, never compliance.

    The exit status is 3 if the claim is violated.
    """
    flags = dict(locals())
    given = {name: flags[name] for name in AuditSettings.model_fields if flags[name] is not None}
    with exit_statuses():
        if len(defense) > 1:
            raise InputError("an audit takes one --defense; run it once for each")
        settings = AuditSettings(**given)

        from fedlpl.report.audit_text import show
        from fedlpl.workflows.audit import auditor

        with quiet_stdout():
            found = auditor.audit(defense[0], settings)
        print(found.model_dump_json(indent=1)) if as_json else show(found)
    if found.violated:
        raise typer.Exit(LIMIT_EXCEEDED)
