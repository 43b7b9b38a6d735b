from functools import partial

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx

from fedlpl_record import Recording
from income import task

STRATEGIES = {
    "FedAvg": FedAvg,
    "FedProx": partial(FedProx, proximal_mu=0.1),
    "FedAdam": partial(FedAdam, eta=0.03),
}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = STRATEGIES[config["strategy"]](fraction_evaluate=0.0)
    if config["server-trace"]:
        strategy = Recording(strategy, config["server-trace"])
    torch.manual_seed(0)
    arrays = ArrayRecord(task.Net().state_dict())
    strategy.start(grid, arrays, num_rounds=config["rounds"], evaluate_fn=evaluate)


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model = task.Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    inputs, labels, _ = task.auxiliary()
    return MetricRecord({"accuracy": float((model(inputs).argmax(1) == labels).float().mean())})
