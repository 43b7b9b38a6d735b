"""`fedlpl attack`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedlpl.cli.common import LIMIT_EXCEEDED, JsonFlag, exit_statuses, quiet_stdout
from fedlpl.cli.study_flags import deliver
from fedlpl.config.attack import AttackSettings
from fedlpl.config.study import Study
from fedlpl.errors import InputError
from fedlpl.storage import output

if TYPE_CHECKING:
    from fedlpl.sources.app.source import AppTrace
    from fedlpl.sources.stored import Replay

_APP = {"rich_help_panel": "For a Flower app's trace"}
_SIMULATION = {"rich_help_panel": "For a simulation's trace"}


def _option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False, **more)


def attack(
    folder: Annotated[
        Path, typer.Argument(help="A run made with --keep-trace, or the trace of a Flower app.")
    ],
    model: Annotated[str | None, _option("FILE.py:NAME", "Your own model.")] = None,
    data: Annotated[
        str | None,
        _option(
            "VALUE",
            "For an app, the attacker's records: FILE.py:function, or a table of encoded inputs. "
            "For a simulation, where its data is now.",
        ),
    ] = None,
    sensitive: Annotated[
        str | None, _option("LIST", "Attributes to look for, such as sex,age>=45.", **_APP)
    ] = None,
    truth: Annotated[
        Path | None, _option("TABLE", "The clients' records, to score the attack on.", **_APP)
    ] = None,
    task: Annotated[str | None, _option("COLUMN", "The label's column.", **_APP)] = None,
    train: Annotated[
        str | None,
        _option("FILE.py:NAME", "The clients' training. Default: fitted to the trace.", **_APP),
    ] = None,
    drop: Annotated[
        str | None, _option("LIST", "Columns of --data that are no inputs.", **_APP)
    ] = None,
    read: Annotated[
        str | None, _option("LIST", "How to read the tables, as for simulate.", **_APP)
    ] = None,
    run: Annotated[
        int | None, _option("ID", "Which Flower run. Default: the latest.", **_APP)
    ] = None,
    seed: Annotated[
        int | None, _option("N", "The attacker's seed. Default: 0.", min=0, max=2**32, **_APP)
    ] = None,
    defense: Annotated[
        list[str] | None, _option("SPEC", "Each plug-in defense that it used.", **_SIMULATION)
    ] = None,
    data_dir: Annotated[
        Path | None, _option("FOLDER", "Where the data sets are now.", **_SIMULATION)
    ] = None,
    images: Annotated[
        Path | None, _option("FOLDER", "Where its images are now.", **_SIMULATION)
    ] = None,
    out: Annotated[Path | None, _option("FOLDER", "For result.json and report.html.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite a result in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Attack stored rounds: a simulation's, or those of your own Flower app."""
    request = AttackSettings(
        folder,
        model=model,
        data=data,
        data_dir=data_dir,
        images=images,
        defense=tuple(defense or ()),
        task=task,
        sensitive=sensitive,
        drop=drop,
        read=read,
        truth=truth,
        train=train,
        run=run,
        seed=seed,
    )
    with exit_statuses():
        with quiet_stdout():
            opened = _opened(request, out or output.new_folder_name(), force)

            from fedlpl.cli.progress import progress_bar

            with progress_bar(opened.steps) as progress:
                result = opened.attack(progress)
        deliver(result, Study(out=out, force=force), as_json)
    if result.gate and not result.gate.passed:
        raise typer.Exit(LIMIT_EXCEEDED)


def _opened(request: AttackSettings, out: Path, force: bool) -> "Replay | AppTrace":
    from fedlpl.storage import container

    trace, header = container.find(request.folder)
    is_app = header.origin == "flower"
    problems = request.app_problems() if is_app else request.simulation_problems()
    if problems := [*problems, *output.folder_problems(out, force)]:
        raise InputError(problems)
    if is_app:
        from fedlpl.sources.app.source import open_app

        return open_app(trace, request)

    from fedlpl.sources.stored import open_simulation

    return open_simulation(trace, header, request)
