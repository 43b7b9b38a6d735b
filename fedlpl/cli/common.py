"""What every command shares: exit statuses and the `--json` flag."""

import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from fedlpl.common.words import printable
from fedlpl.errors import InputError, RunError
from fedlpl.runtime.memory import exhaustion_named

if TYPE_CHECKING:
    from fedlpl.preparation.prepared import PreparedStudy

RUN_FAILED = 1
BAD_INPUT = 2
LIMIT_EXCEEDED = 3
INTERRUPTED = 130

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")
]


@contextmanager
def exit_statuses() -> Iterator[None]:
    """Turn expected failures into one message on standard error and an exit status."""
    # A polite kill must clean up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with exhaustion_named():
            yield
    except InputError as error:
        for problem in error.problems:
            print(f"error: {printable(problem)}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
    except RunError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(RUN_FAILED) from None
    except KeyboardInterrupt:
        print("Interrupted; nothing was scored.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def show_reading(prepared: "PreparedStudy", as_json: bool) -> tuple[str, ...]:
    """Print how the user's data was read.

    Before the long work, so that the user can stop it. Returns the notices that it printed.
    """
    if prepared.data.dataset.readings:
        from fedlpl.preparation.summary import data_summary
        from fedlpl.report import tables, terminal

        terminal.show([tables.reading(data_summary(prepared))], stderr=as_json)
    for notice in prepared.data.dataset.notices:
        print(f"note: {printable(notice)}", file=sys.stderr)
    return tuple(prepared.data.dataset.notices)


def quiet_stdout() -> AbstractContextManager[object]:
    """Return a context that sends standard output to standard error.

    Standard output is for the result, so whatever Ray or a plug-in prints goes elsewhere.
    """
    return redirect_stdout(sys.stderr)
