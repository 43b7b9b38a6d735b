"""`fedlpl attack`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, RUN_FAILED, JsonFlag, quiet_stdout
from fedlpl.cli.flags import check_trace, deliver, with_flags
from fedlpl.config.attack import AttackSettings

_FOLDER = typer.Argument(help="A run made with --keep-trace, or the trace of an app.")
_LIST = typer.Option(
    "--list-clients", help="Only list an app's clients, as --truth must name them."
)


@with_flags(AttackSettings, own=["folder"])
def attack(
    flags: dict[str, Any],
    folder: Annotated[Path, _FOLDER],
    list_clients: Annotated[bool, _LIST] = False,
    as_json: JsonFlag = False,
) -> None:
    """Attack stored rounds: a simulation's, or those of your own app."""
    settings = AttackSettings(folder=folder, **flags)
    if list_clients:
        _list_clients(settings, as_json)
        return
    check_trace(settings)

    from fedlpl.commands import attack as workflow
    from fedlpl.commands.checkpoints import folder_for
    from fedlpl.report.terminal import progress_bar
    from fedlpl.results.benchmark import Benchmark

    with quiet_stdout():
        system = workflow.open_trace(settings, progress_bar)
        out = folder_for(system, settings.out, settings.resume and not settings.attack)
        result = workflow.attack(system, settings, progress_bar, out)
    deliver(result, settings.model_copy(update={"out": out}), as_json)
    if isinstance(result, Benchmark):
        if any(entry.failed_trials for entry in result.results):
            raise typer.Exit(RUN_FAILED)
    elif result.failures:
        raise typer.Exit(RUN_FAILED)
    elif result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)


def _list_clients(settings: AttackSettings, as_json: bool) -> None:
    from fedlpl.report import terminal
    from fedlpl.report.blocks import Column, ReportTable
    from fedlpl.sources.app.clients import clients_of

    clients = clients_of(settings)
    if as_json:
        print(json.dumps([client._asdict() for client in clients], indent=1))
        return
    columns = [Column("client", numeric=False), *map(Column, ("node", "rounds", "num-examples"))]
    rows = (["" if cell is None else str(cell) for cell in client] for client in clients)
    terminal.show([ReportTable.of(columns, rows)])
