"""What stock `flwr run` loads: our two apps, and the recorder for a user's own.

They build nothing until a run's config reaches them, and import no torch.
"""

from collections.abc import Callable, Mapping
from operator import methodcaller

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

import fedlpl_record

ROLL = "fedlpl-roll"

FlowerGrid = Grid
RunConfig = Mapping[str, bool | float | int | str]
Serve = Callable[[Grid, RunConfig], None]
AppFor = Callable[[RunConfig, str], ClientApp]


class StudyClient(ClientApp):
    """Answers the roll call, and hands all else to the ClientApp of the defense that it named."""

    def __init__(self, app_for: AppFor) -> None:
        super().__init__()
        self._app_for = app_for

    def __call__(self, message: Message, context: Context) -> Message:
        if ROLL not in message.content:
            defense = str(context.state[ROLL]["defense"])
            return self._app_for(context.run_config, defense)(message, context)
        context.state.clear()
        context.state[ROLL] = message.content[ROLL]
        here = ConfigRecord({"client": int(context.node_config["partition-id"])})
        return Message(RecordDict({ROLL: here}), reply_to=message)


def study_server(serve: Serve) -> ServerApp:
    """Return a ServerApp that calls `serve` with its grid and the run's config."""
    app = ServerApp()
    app.main()(lambda grid, context: serve(grid, context.run_config))
    return app


# `Strategy`'s own methods would otherwise hide those of the strategy that is wrapped.
_Delegating = type(
    "_Delegating",
    (fedlpl_record.Recording, Strategy),
    {
        name: property(methodcaller("__getattr__", name))
        for name in vars(Strategy)
        if not name.startswith("_")
    },
)


class Recording(_Delegating):  # type: ignore[misc, valid-type]
    """A Flower `strategy`, with each round of training stored in `folder` for `fedlpl attack`."""
