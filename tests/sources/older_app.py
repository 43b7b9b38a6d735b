"""An app on Flower's older API that needs only NumPy, and runs under any release from 1.0 on.

    python older_app.py FOLDER WAY...

It trains each way without recording and with it, and writes both last models to FOLDER/ends.json.
"""

import fcntl
import json
import random
import socket
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import flwr
import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server.strategy import FedAvg

from fedlpl_record import Recording, RecordingMod

ROUNDS, RUN = 2, 77


class Site(flwr.client.NumPyClient):
    """Takes one step of least squares."""

    def __init__(self, number):
        self.number = number

    def fit(self, parameters, config):
        (weights, bias), count = parameters, 100 * (1 + self.number)
        inputs = np.random.default_rng(self.number).normal(size=(count, 3))
        errors = inputs @ weights[0] + bias - inputs[:, 0] - self.number
        steps = errors @ inputs / count, errors.mean()
        return [x - config["lr"] * step for x, step in zip(parameters, steps)], count, {}  # noqa: B905


class Keeping(FedAvg):
    def __init__(self, clients):
        super().__init__(
            fraction_evaluate=0.0,
            min_fit_clients=clients,
            min_available_clients=clients,
            initial_parameters=ndarrays_to_parameters([np.ones((1, 3)), np.zeros(1)]),
        )

    def evaluate(self, server_round, parameters):
        self.last = [x.tolist() for x in flwr.common.parameters_to_ndarrays(parameters)]


def made(clients, folder):
    strategy = Recording(Keeping(clients), folder) if folder else Keeping(clients)
    strategy.on_fit_config_fn = lambda number: {"lr": 0.25, "pin": 1234}
    return strategy


def over_grpc(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    sites = [subprocess.Popen([sys.executable, __file__, address, n]) for n in "01"]
    try:
        strategy = made(2, folder)  # two replies add up to the same bits in either order
        flwr.server.start_server(
            server_address=address, config=ServerConfig(ROUNDS), strategy=strategy
        )
    finally:
        for site in sites:
            site.kill()
    return strategy.last


def site(address, number):
    import grpc

    grpc.channel_ready_future(grpc.insecure_channel(address)).result(timeout=120)
    if hasattr(Site, "to_client"):
        flwr.client.start_client(server_address=address, client=Site(number).to_client())
    else:
        flwr.client.start_numpy_client(server_address=address, client=Site(number))


def simulated(folder):
    def client_fn(context):
        return Site(int(context.node_config["partition-id"])).to_client()

    flwr.simulation.start_simulation(
        client_fn=client_fn,
        num_clients=2,
        config=ServerConfig(ROUNDS),
        strategy=(strategy := made(2, folder)),
        ray_init_args={"num_cpus": 1, "include_dashboard": False, "ignore_reinit_error": True},
    )
    return strategy.last


class Transport:
    """Calls the ClientApp in this process. It serves as a Driver, and as a Grid."""

    run = SimpleNamespace(run_id=RUN)

    def __init__(self, app, clients):
        self._app = app
        self._contexts = {
            500 + n: context(500 + n, {"partition-id": n, "site-name": f"site {n}"})
            for n in range(clients)
        }

    def get_node_ids(self):
        return list(self._contexts)

    def create_message(self, content, message_type, dst_node_id, group_id, ttl=None):
        about = flwr.common.Metadata(RUN, "", 1, dst_node_id, "", group_id, 600, message_type)
        return flwr.common.Message(about, content)

    def send_and_receive(self, messages, timeout=None):
        from flwr.common.serde import message_from_proto, message_to_proto

        copies = [message_from_proto(message_to_proto(each)) for each in messages]
        return [self._app(each, self._contexts[each.metadata.dst_node_id]) for each in copies]


def context(node, config):
    records = flwr.common.RecordSet if hasattr(flwr.common, "RecordSet") else flwr.app.RecordDict
    kind = flwr.common.Context
    return kind(run_id=RUN, node_id=node, node_config=config, state=records(), run_config={})


def by_workflow(folder, secure=False):
    from flwr.client.mod import secaggplus_mod
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

    def client_fn(context):
        return Site(context.node_config["partition-id"]).to_client()

    mods, clients = [secaggplus_mod] * secure, 2 + secure
    if folder:
        mods = [RecordingMod(folder / "first"), *mods, RecordingMod(folder / "last")]
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002 (SecAgg+ rounds at random, from this)
    strategy = made(clients, folder and folder / "server")
    legacy = flwr.server.LegacyContext(context(1, {}), ServerConfig(ROUNDS), strategy)
    workflow = DefaultWorkflow(SecAggPlusWorkflow(3, 2) if secure else None)
    workflow(Transport(flwr.client.ClientApp(client_fn, mods), clients), legacy)
    return strategy.last


WAYS = {
    "grpc": over_grpc,
    "simulation": simulated,
    "workflow": by_workflow,
    "secagg": lambda folder: by_workflow(folder, secure=True),
}


def main(folder, *ways):
    with socket.socket() as any_socket:  # a new network namespace has its loopback down
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH14x", b"lo", 0x41))
    if tuple(map(int, flwr.__version__.split(".")[:2])) >= (1, 42):
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN, 1
    ends = {way: [WAYS[way](None), WAYS[way](Path(folder, way))] for way in ways}
    Path(folder, "ends.json").write_text(json.dumps(ends))


if __name__ == "__main__":
    site(sys.argv[1], int(sys.argv[2])) if sys.argv[2].isdecimal() else main(*sys.argv[1:])
