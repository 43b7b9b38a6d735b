"""FedAvg as a plain PyTorch loop: each client in turn takes one epoch of Adam. Prints its rate."""

import json
import sys
import time

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedlpl import Study
from fedlpl.preparation.prepare import prepare
from fedlpl.runtime.session import usable_cores

scenario, clock = prepare(Study(**json.loads(sys.argv[1]))), getattr(time, sys.argv[2])
model, inputs, labels = scenario.model, scenario.records.inputs, scenario.records.labels
clients = [torch.from_numpy(rows) for rows in scenario.partitions]


def one_round():
    """Return how long it took."""
    started, weights, total = clock(), parameters_to_vector(model.parameters()).detach(), 0
    for rows in clients:
        vector_to_parameters(weights.clone(), model.parameters())
        optimizer = torch.optim.Adam(model.parameters())
        for batch in rows[torch.randperm(len(rows))].split(scenario.plan.batch_size):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        total = total + parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(total / len(clients), model.parameters())
    return clock() - started


def rate(threads, rounds=2):
    torch.set_num_threads(threads)
    return rounds * len(clients) / sum(one_round() for _ in range(rounds))


rate(1, rounds=1)  # the first optimizer takes seconds of imports
print(max(map(rate, {1, 1 if clock is time.process_time else usable_cores()})))
