"""A user's task. `shown` moves the inputs; `echo` follows the label, and says nothing more."""

import numpy as np
import pandas as pd
import torch
from torch import nn

FEATURES = 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, 16), nn.ReLU(inplace=True), nn.Dropout(0.1))
        self.head = nn.Linear(16, 2)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def wide(classes=2):
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, classes))


def of_ten(num_classes=10):
    return wide(num_classes)


def with_batch_norm():
    return nn.Sequential(nn.Linear(FEATURES, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 2))


class Projected(nn.Module):
    """Each build draws another projection, which only the sent arrays tell."""

    def __init__(self):
        super().__init__()
        self.body = Net()
        self.register_buffer("projection", torch.randn(FEATURES, FEATURES) / 3)

    def forward(self, inputs):
        return self.body(inputs @ self.projection)


def draw(count, shown_share, label_share, rng):
    shown, label = rng.random(count) < shown_share, rng.random(count) < label_share
    inputs = rng.normal(size=(count, FEATURES)) + np.arange(FEATURES) / 4
    inputs[:, 0] += 2 * label
    inputs[:, 1:3] += 3 * shown[:, None]
    table = pd.DataFrame(
        {
            "outcome": np.where(label, "Good", "Bad"),
            "shown": np.where(shown, "yes", "no"),
            "echo": np.where(label ^ (rng.random(count) < 0.25), "yes", "no"),
        }
    )
    return torch.tensor(inputs, dtype=torch.float32), torch.tensor(label).long(), table


def records_of(client):
    rng = np.random.default_rng(client)
    return draw(int(rng.integers(50, 65)), rng.uniform(0.05, 0.75), rng.uniform(0.2, 0.4), rng)


def truth(clients):
    return pd.concat(records_of(client)[2].assign(client=client) for client in range(clients))


def auxiliary():
    return draw(2000, 0.4, 0.3, np.random.default_rng(10_000))


def sorted_by_label():
    inputs, labels, table = auxiliary()
    order = labels.argsort()
    return inputs[order], labels[order], table.iloc[order.numpy()]


def otherwise_encoded():
    inputs, labels, table = auxiliary()
    return inputs.flip(1), labels, table


def per_token():
    inputs, labels, table = auxiliary()
    return inputs, torch.stack([labels, labels + 1], dim=1), table


def clients(count=24, each=4):
    """The first few records of some clients, with their inputs."""
    inputs, labels, tables = zip(*map(records_of, range(count)), strict=True)
    table = pd.concat(own[:each].assign(client=client) for client, own in enumerate(tables))
    return *(torch.cat([own[:each] for own in x]) for x in (inputs, labels)), table


def train(model, inputs, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in torch.randperm(len(labels)).tensor_split(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
