"""Checks and times the numeric core on one device, against the CPU. It needs torch and NumPy alone.

    PYTHONPATH=. python experiments/speed/numeric_core.py cuda

It ends with status 1 if the device's answers differ from the CPU's by more than rounding.
"""

import json
import sys
import time

import torch

from fedlpl.attacks.client_model import ClientModel, MessageModel
from fedlpl.attacks.matching import GradientMatcher
from fedlpl.models.catalog import build_model
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.stack import Stack
from fedlpl.runtime.devices import full_precision

TOLERANCE = 1e-3
TABLE, FACE = (107,), (3, 62, 47)


def setting(name, shape, records, device):
    network = Network(seeded(lambda: build_model(name, shape, 2, per_record=True), 0), device)
    inputs = torch.randn(records, *shape, generator=torch.Generator().manual_seed(0))
    return network, Records(inputs.to(device), torch.arange(records, device=device) % 2)


def stacked_clients(device, contributions=None):
    network, batch = setting("mlp", TABLE, 25 * 32, device)
    stack, shares = Stack(network), torch.full((25, 32), 1 / 32, device=device)
    return lambda: stack.gradients(network.weights, batch, shares, contributions)


def ghost_clipping(device):
    return stacked_clients(device, lambda gradients: gradients.clipped(1.0))


def cnn256_client(device):
    network, batch = setting("cnn256", FACE, 8, device)
    return lambda: network.gradient(network.loss(batch))


def cnn256_shadows(device):
    network, batch = setting("cnn256", FACE, 8, device)
    shares = torch.ones(2, 8, device=device).triu()
    return lambda: per_sample_gradients(network, batch).mix(shares)


def inversion_step(device):
    network, batch = setting("mlp", TABLE, 30 * 8, device)
    guesses = batch.inputs.view(30, 8, -1)
    targets = torch.nn.functional.one_hot(batch.labels).float().view(30, 8, -1)
    message = network.gradient(network.loss(batch))
    matcher = GradientMatcher(ClientModel(network.module, batch.inputs[0]), message, MessageModel())
    guesses = guesses.clone().requires_grad_()
    return lambda: torch.autograd.grad(matcher.cosine(guesses, targets).sum(), guesses)[0]


@full_precision()
def main():
    device, agreed = torch.device(sys.argv[1]), True
    for case in (stacked_clients, ghost_clipping, cnn256_client, cnn256_shadows, inversion_step):
        expected, work = case(torch.device("cpu"))(), case(device)
        error = float((work().cpu() - expected).norm() / expected.norm())
        started = time.perf_counter()
        for _ in range(5):
            float(work().sum())  # which waits for the device
        seconds = (time.perf_counter() - started) / 5
        print(json.dumps({"case": case.__name__, "error": error, "seconds": seconds}))
        agreed &= error < TOLERANCE
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
