"""The server: it learns each round's noisy mean gradient through SecAgg+, and takes the step."""

import math

import torch
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedlpl_record import Recording
from private import task

MAX_RECORDS = 1_000_000  # at one site
MODULUS = 2**32


class NoisySteps(FedAvg):
    def __init__(self, deploy):
        self.deploy, self.model, self.history = deploy, task.model_of(deploy), []
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), lr=deploy["learning-rate"], momentum=deploy["momentum"]
        )
        # The trace keeps the rate, so that fedlpl assess need not be told it.
        config = {"sample-rate": deploy["sample-rate"], "max-records": MAX_RECORDS}
        super().__init__(
            fraction_evaluate=0.0,
            min_fit_clients=deploy["sites"],
            min_available_clients=deploy["sites"],
            on_fit_config_fn=lambda server_round: config,
            initial_parameters=self.parameters(),
        )

    def parameters(self):
        return ndarrays_to_parameters([x.detach().numpy() for x in self.model.parameters()])

    def aggregate_fit(self, server_round, results, failures):
        mean = parameters_to_ndarrays(results[0][1].parameters)  # every result holds the same
        for weight, gradient in zip(self.model.parameters(), mean, strict=True):
            weight.grad = torch.tensor(gradient, dtype=weight.dtype)
        self.optimizer.step()
        self.history.append({name: x.clone() for name, x in self.model.state_dict().items()})
        return self.parameters(), {}

    def final(self):
        """Return the mean of the last rounds' weights, in which much of the noise cancels."""
        if not self.history:
            raise RuntimeError("every round was abandoned; see the sites' errors in the log")
        last = self.history[-max(1, math.ceil(self.deploy["average"] * len(self.history))) :]
        return {name: torch.stack([each[name] for each in last]).mean(dim=0) for name in last[0]}


def secure_sum(deploy):
    """Return SecAgg+ among all the sites, which cannot unmask a sum of fewer than `min-sites`."""
    return SecAggPlusWorkflow(
        num_shares=1.0,
        reconstruction_threshold=deploy["min-sites"] / deploy["sites"],
        max_weight=MAX_RECORDS,
        # It cuts off what is beyond this, after weighing. No site's sum gets that far, even if it
        # draws every record: cut off at a site, a sum would no longer be DP-SGD's.
        clipping_range=2 * deploy["max-grad-norm"] / deploy["sample-rate"],
        # The default is so coarse that its rounding could be as large as the noise.
        quantization_range=MODULUS // (deploy["sites"] + 1),
        modulus_range=MODULUS,
    )


app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    deploy = task.settings(config["recommended"])
    if not config["out"]:
        raise ValueError("set `out` to a file for the trained model")
    steps = NoisySteps(deploy)
    strategy = Recording(steps, config["trace"]) if config["trace"] else steps
    context = LegacyContext(context, ServerConfig(deploy["rounds"]), strategy)
    DefaultWorkflow(secure_sum(deploy))(grid, context)
    torch.save(steps.final(), config["out"])
