"""A small app of the kind that users write, and a Grid that runs it in this process."""

import importlib.util
import random
import sys

import pytest
import torch
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.run import Run

from fedlpl.federation.grid import server_identity


class PlainGrid:
    """As Flower's: node ids are 64 random bits, replies are out of order,
    and a client that raises sends an error. With `copies`, no two messages share a record."""

    run = Run.create_empty(2**63 + 7)

    def __init__(self, app, clients, config=None, copies=False):
        self._copy = (lambda x: message_from_proto(message_to_proto(x))) if copies else lambda x: x
        self._app, ids, self._contexts = app, random.Random(0), {}
        for client in range(clients):
            node, own = ids.getrandbits(64), {"partition-id": client}
            self._contexts[node] = Context(self.run.run_id, node, own, RecordDict(), config or {})

    def get_node_ids(self):
        return list(self._contexts)

    def send_and_receive(self, messages, *, timeout=None):
        return [self._reply(self._copy(message)) for message in messages][::-1]

    def _reply(self, message):
        try:
            return self._app(message, self._contexts[message.metadata.dst_node_id])
        except ZeroDivisionError:
            return Message(Error(0, "it broke"), reply_to=message)


@pytest.fixture
def plain_grid():
    with server_identity():
        yield PlainGrid


@pytest.fixture(scope="session")
def run_app(task):
    """Runs a strategy on the app, and returns the final state_dict."""

    def run(strategy, clients=4, rounds=2, mods=(), model=task.Net, broken=None, train=task.train):
        app = ClientApp(mods=list(mods))

        @app.train()
        def answer(message, context):
            client, own = context.node_config["partition-id"], model()
            if client == broken:
                raise ZeroDivisionError
            torch.manual_seed(1000 * client + message.content["config"]["server-round"])
            state = message.content["arrays"].to_torch_state_dict()
            own.load_state_dict(state)
            inputs, labels, _ = task.records_of(client)
            train(own, inputs, labels)
            metrics = MetricRecord({"num-examples": len(labels)})
            content = RecordDict({"arrays": ArrayRecord(own.state_dict()), "metrics": metrics})
            return Message(content, reply_to=message)

        state = random.getstate()
        random.seed(0)
        with server_identity(), torch.random.fork_rng():
            torch.manual_seed(0)
            arrays = ArrayRecord(model().state_dict())
            result = strategy.start(PlainGrid(app, clients), arrays, num_rounds=rounds)
        random.setstate(state)
        return result.arrays.to_torch_state_dict()

    return run


def _calibration(root, name):
    spec = importlib.util.spec_from_file_location(name, root / f"experiments/calibration/{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def clinics(root):
    """Made-up apps of every kind."""
    return _calibration(root, "clinics")


@pytest.fixture(scope="session")
def targets(root):
    """Made-up apps whose targets are more than a label."""
    return _calibration(root, "targets")


@pytest.fixture(scope="session")
def claims(root):
    """Made-up apps that add noise, and some that only claim to."""
    return _calibration(root, "claims")
