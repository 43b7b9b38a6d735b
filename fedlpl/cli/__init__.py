"""The `fedlpl` command: thin subcommands, with their heavy imports kept lazy."""

import typer

from fedlpl.cli.assess import assess
from fedlpl.cli.attack import attack
from fedlpl.cli.commands import audit, bench, bound, compare, reproduce
from fedlpl.cli.data import data
from fedlpl.cli.simulate import simulate
from fedlpl.runtime.memory import tune_process

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(assess)
app.command()(simulate)
app.command()(compare)
app.command()(bench)
app.command()(bound)
app.command()(data)
app.command()(audit)
app.command()(attack)
app.command()(reproduce)


@app.callback()
def _describe() -> None:
    """Measure what a federated-learning server learns beyond the task label."""
    tune_process()


def main() -> None:
    """Run the `fedlpl` command."""
    app(prog_name="fedlpl")
