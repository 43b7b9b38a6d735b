"""Client updates a second: fedlpl against stock Flower simulation, in alternating runs.

Both run the same client code, model and batches, with start-up left out.

    python experiments/speed/against_flower.py
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import fedlpl.federation  # turns Flower's telemetry off before Flower is imported
from fedlpl.scheduling import ray_session, usable_cores

WARM_UP_ROUNDS = 3


def ours(clients, rounds):
    import stock_app

    run = fedlpl.run(stock_app.study(clients, rounds=rounds, device="cpu")).runs[0]
    return run.updates_per_second, run.accuracy


def stock(clients, rounds):
    import stock_app
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    from fedlpl.federation.strategy import GradientSteps
    from fedlpl.federation.wire import WEIGHTS, pack, vector
    from fedlpl.models.network import Network
    from fedlpl.preparation import prepare

    scenario = prepare(stock_app.study(clients, device="cpu"))
    network = Network(scenario.model, scenario.device)
    server, finished = ServerApp(), []

    @server.main()
    def main(grid, context):
        logging.getLogger("flwr").setLevel(logging.ERROR)
        average = FedAvg(fraction_evaluate=0.0, min_train_nodes=clients)
        result = GradientSteps(average, stock_app.LEARNING_RATE).start(
            grid,
            pack({WEIGHTS: network.weights}),
            rounds,
            evaluate_fn=lambda *_: finished.append(time.perf_counter()),
        )
        network.load(vector(result.arrays, scenario.device))

    with ray_session(usable_cores(), gpus=0):
        resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
        run_simulation(server, stock_app.app, clients, backend_config=resources)
    speed = clients * (rounds - WARM_UP_ROUNDS) / (finished[-1] - finished[WARM_UP_ROUNDS])
    held_out = scenario.records.take(scenario.split.held_out, scenario.device)
    return speed, network.evaluate(held_out)[0]


def in_fresh_process(contender, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(contender, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    pairs = [
        [in_fresh_process(each, arguments.clients, arguments.rounds) for each in (ours, stock)]
        for _ in range(arguments.pairs)
    ]
    report = {
        name: {
            "updates_per_second": statistics.median(pair[side][0] for pair in pairs),
            "accuracy": pairs[0][side][1],
        }
        for side, name in enumerate(("fedlpl", "stock Flower"))
    }
    report["ratios"] = sorted(first[0] / second[0] for first, second in pairs)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
