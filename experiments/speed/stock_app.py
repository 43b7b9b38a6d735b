"""fedlpl's own client, for Flower's stock runtime.

That runtime ships the app with every message, so the data is built once a worker, outside it.
"""

from functools import cache

from flwr.clientapp import ClientApp

from fedlpl import Study
from fedlpl.federation.client import Clients, client_app
from fedlpl.preparation import prepare
from fedlpl.step import Protocol

LEARNING_RATE = 0.4


def study(clients, **settings):
    return Study(
        clients=clients, defense="none", sensitive="none", learning_rate=LEARNING_RATE, **settings
    )


@cache
def _app(clients):
    scenario = prepare(study(clients, device="cpu"))
    protocol = Protocol(scenario.model, scenario.defenses["none"], "gradients", LEARNING_RATE)
    return client_app(
        Clients(protocol, scenario.records, scenario.schedule(poisson=False), scenario.device)
    )


def train(message, context):
    return _app(int(context.node_config["num-partitions"]))(message, context)


app = ClientApp()
app.train()(train)
