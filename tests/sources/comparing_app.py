"""Stands in for the example's two apps, so that one costly start of Ray serves every check.

It runs the example, then each strategy with and without our wrapper, then the guide's study.
"""

import json
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch
from flwr.app import ArrayRecord, Context
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedlpl.federation.apps import ROLL
from fedlpl.flower import Recording

server = ServerApp()


def as_the_study(component, context):
    study = json.loads(Path("study.json").read_text())
    node = context.run_id, context.node_id, context.node_config, context.state
    return resolve_name(study["components"][component]), Context(*node, study["config"])


class EitherClient(ClientApp):
    def __call__(self, message, context):
        from income import client_app

        if ROLL not in message.content and ROLL not in context.state:
            return client_app.app(message, context)
        app, own = as_the_study("clientapp", context)
        return app(message, own)


client = EitherClient()


class TwoNodes:
    def __init__(self, grid):
        self.run, self.send_and_receive = grid.run, grid.send_and_receive
        self.get_node_ids = partial(sorted, list(grid.get_node_ids())[:2])


@server.main()
def main(grid, context):
    from income import server_app, task

    server_app.app(grid, context)
    first = ArrayRecord(task.Net().state_dict())
    for name, kind in server_app.STRATEGIES.items():
        make = partial(kind, fraction_evaluate=0.0)
        finals = [
            strategy.start(TwoNodes(grid), first, num_rounds=2).arrays.to_torch_state_dict()
            for strategy in (make(), Recording(make(), f"runs/{name}"))
        ]
        torch.save(finals, f"runs/{name}/finals.pt")
    app, own = as_the_study("serverapp", context)
    app(grid, own)
