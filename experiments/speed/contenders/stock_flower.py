"""Flower's own simulation and FedAvg. Only Ray's start is fedlpl's, so that it calls nobody."""

import logging

from workload import Clock, workload

import fedlpl.federation  # noqa: F401  (turns Flower's telemetry off before Flower is imported)
from fedlpl.runtime.cluster import ray_session, usable_cores


def main():
    import stock_client
    from flwr.app import ArrayRecord
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    work, clock, server = workload(), Clock(), ServerApp()
    model = work.model()

    @server.main()
    def serve(grid, context):
        logging.getLogger("flwr").setLevel(logging.ERROR)
        result = FedAvg(fraction_evaluate=0.0, min_train_nodes=work.clients).start(
            grid,
            ArrayRecord(model.state_dict()),
            work.rounds,
            evaluate_fn=lambda number, _: clock.round_over() if number else None,
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())

    with ray_session(usable_cores(), "cpu"):
        resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
        run_simulation(server, stock_client.app, work.clients, backend_config=resources)
    clock.report(work.clients, work.accuracy(model))


main()
