"""A site: one clipped and noised gradient a round, which leaves it only under SecAgg+'s masks."""

import logging
import os
import warnings
from pathlib import Path

import torch
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from private import task

STATE = slice(24, 24 + 8 * 624)  # where the Mersenne twister's words lie in a generator's state

logging.getLogger("flwr").propagate = False  # or the handler that Opacus adds prints its debugging


def secret_generator():
    """Return one that nobody can repeat. `manual_seed` keeps 32 bits, few enough to try all."""
    generator = torch.Generator()
    state = generator.get_state()
    state[STATE] = torch.tensor(list(os.urandom(STATE.stop - STATE.start)), dtype=torch.uint8)
    return generator.set_state(state)


def noisy_sum(model, inputs, labels, deploy):
    """Return the sum of a Poisson batch's clipped gradients, with this site's part of the noise."""
    generator = secret_generator()
    drawn = torch.rand(len(labels), generator=generator) < deploy["sample-rate"]
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters()),
        noise_multiplier=deploy["site-noise-multiplier"],
        max_grad_norm=deploy["max-grad-norm"],
        expected_batch_size=None,
        loss_reduction="sum",
        generator=generator,
        secure_mode=True,
    )
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    outputs = GradSampleModule(model, loss_reduction="sum")(inputs[drawn])
    torch.nn.functional.cross_entropy(outputs, labels[drawn], reduction="sum").backward()
    optimizer.pre_step()  # clips and adds the noise; the server takes the step
    return [weight.grad.double().numpy() for weight in model.parameters()]


class Site(NumPyClient):
    def __init__(self, context):
        self.deploy = task.settings(context.run_config["recommended"])
        self.file = Path(context.node_config.get("file") or simulated_file(context))

    def fit(self, parameters, config):
        model, deploy = task.model_of(self.deploy), self.deploy
        names = model.state_dict()
        model.load_state_dict(dict(zip(names, map(torch.tensor, parameters), strict=True)))
        inputs, labels = task.encode(task.read(self.file), deploy)
        # SecAgg+ weighs this by the records, so every record of every site counts alike.
        records, sums = len(labels), noisy_sum(model, inputs, labels, deploy)
        gradient = [each / (deploy["sample-rate"] * records) for each in sums]
        if records > config["max-records"]:
            raise ValueError(f"{self.file.name} has too many records; raise MAX_RECORDS")
        # No loss or accuracy goes with it, since no noise would cover those.
        return gradient, records, {"site-name": self.file.stem}


def simulated_file(context):
    files = sorted(Path(context.run_config["sites"]).glob("*.csv"))
    if (number := context.node_config["partition-id"]) >= len(files):
        raise ValueError(f"`sites` holds {len(files)} CSV files; set num-supernodes to that")
    return files[number]


app = ClientApp(lambda context: Site(context).to_client(), mods=[secaggplus_mod])
