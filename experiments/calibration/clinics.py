"""A made-up federation of clinics, as each kind of app that `fedlpl attack` takes.

`smoker` is the secret: it moves three of ten readings, and clinics have few smokers or many. Each
`coin` column differs between clinics in the same way, and has nothing to do with the readings.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from fedlpl_record import TraceWriter

CLINICS, PATIENTS, READINGS, LEVELS, COINS = 24, 96, 10, 4, 10


def patients(count, shares, rng):
    """Return readings and a table. `shares` are those of smokers and of each coin."""
    secrets = rng.random((count, 1 + COINS)) < shares
    readings = rng.normal(size=(count, READINGS))
    readings[:, :3] += 1.5 * secrets[:, :1]
    stay = readings[:, 3:6] @ [1.0, -1.0, 0.5] + rng.normal(0, 0.7, count)
    table = pd.DataFrame(secrets, columns=["smoker", *(f"coin{n}" for n in range(COINS))])
    table = table.map({True: "yes", False: "no"}.get).assign(stay=stay, ill=1 * (stay > 0.4))
    table = table.assign(**{f"tag{n}": 1 * (readings[:, 5 + n] > 0.3) for n in range(3)})
    return torch.tensor(readings, dtype=torch.float32), table


def clinic(number, seed=0, count=PATIENTS):
    many = [np.random.default_rng([seed, n]).permutation(CLINICS)[number] % 2 for n in range(COINS)]
    shares = 0.1 + 0.55 * np.array([number % 2, *many])
    return patients(count, shares, np.random.default_rng([seed, number, 1]))


def as_ids(readings):
    edges = torch.tensor([-0.7, 0.3, 1.3])
    return torch.bucketize(readings, edges) + LEVELS * torch.arange(READINGS)


def as_dict(readings):
    return {"codes": as_ids(readings)[:, 3:], "vitals": readings[:, :3]}


def Net(outputs=2):
    return nn.Sequential(nn.Linear(READINGS, 40), nn.ReLU(), nn.Linear(40, outputs))


def Stay():
    return Net(1)


def Tags():
    return Net(3)


def Normed():
    return nn.Sequential(nn.Linear(READINGS, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 2))


def Pretrained():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        model = Net()
    model[0].requires_grad_(False)
    return model


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, _, self.last = Pretrained().requires_grad_(False)
        self.a = nn.Parameter(torch.randn(READINGS, 3) / 3)
        self.b = nn.Parameter(torch.zeros(3, 40))

    def forward(self, readings):
        return self.last(functional.relu(self.first(readings) + readings @ self.a @ self.b))


def Bag():
    return nn.Sequential(nn.EmbeddingBag(LEVELS * READINGS, 12), nn.Linear(12, 2))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.EmbeddingBag(LEVELS * READINGS, READINGS - 3)
        self.net = Net()

    def forward(self, codes, vitals):
        features = torch.cat([vitals, self.codes(codes)], dim=1)
        return {"features": features, "logits": self.net(features)}


def Decoding():
    (model := Net()).decoder = nn.Parameter(torch.zeros(3))
    return model


def scores(model, inputs):
    return model(**inputs)["logits"] if isinstance(inputs, dict) else model(inputs)


def shuffled(labels):
    return torch.randperm(len(labels))


def favoring_the_ill(labels):
    return (1.0 + 3 * labels).multinomial(len(labels), replacement=True)


@dataclass(frozen=True)
class Kind:
    """`reply` makes what a client sends from its new state, the one it got, and its records."""

    model: Callable = Net
    sends: Callable = lambda name: True
    reply: Callable = lambda new, old, inputs: new
    encode: Callable = lambda readings: readings
    task: str = "ill"
    loss: Callable = functional.cross_entropy
    optimizer: Callable = lambda weights: torch.optim.SGD(weights, lr=0.08)
    order: Callable = shuffled
    epochs: int = 1
    batch: int = 32
    clinics: int = CLINICS
    patients: int = PATIENTS
    examples: Callable = len  # what a client reports, from its targets

    def records(self, readings, table):
        targets = torch.tensor(table[self.task.split(",")].to_numpy(copy=True))
        targets = targets[:, 0] if self.task == "ill" else targets.float()
        return self.encode(readings), targets, table

    def train(self, model, inputs, targets):
        optimizer = self.optimizer([x for x in model.parameters() if x.requires_grad])
        for _ in range(self.epochs):
            for rows in self.order(targets).split(self.batch):
                several = isinstance(inputs, dict)
                batch = {key: x[rows] for key, x in inputs.items()} if several else inputs[rows]
                optimizer.zero_grad()
                self.loss(scores(model, batch), targets[rows]).backward()
                optimizer.step()


def noised(new, old=None, inputs=None):
    return {name: x + 0.5 * torch.randn_like(x) for name, x in new.items()}


def moved(new, old, times):
    return {name: times * (new[name] - old[name]) for name in new}


KINDS = {
    "plain": Kind(),
    "list": Kind(reply=lambda new, old, inputs: list(new.values())),
    "body": Kind(sends=lambda name: name.startswith("0.")),
    "head": Kind(Pretrained, sends=lambda name: name.startswith("2.")),
    "fedbn": Kind(Normed, sends=lambda name: not name.startswith("1.")),
    "adapter": Kind(Adapted, sends=lambda name: name in "ab"),
    "differences": Kind(reply=lambda new, old, inputs: moved(new, old, 1)),
    "gradients": Kind(reply=lambda new, old, inputs: moved(new, old, -1 / 0.08), batch=PATIENTS),
    "batchnorm": Kind(Normed),
    "regression": Kind(Stay, task="stay", loss=functional.mse_loss),
    "multilabel": Kind(
        Tags, task="tag0,tag1,tag2", loss=functional.binary_cross_entropy_with_logits
    ),
    "embedding": Kind(Bag, encode=as_ids),
    "dicts": Kind(Mixed, encode=as_dict),
    "epochs": Kind(epochs=5),
    "adam": Kind(optimizer=lambda weights: torch.optim.Adam(weights, lr=0.01)),
    "sampler": Kind(order=favoring_the_ill),
    # The weights are drowned in noise, and the control variate was forgotten.
    "scaffold": Kind(
        reply=lambda new, old, inputs: {"model": noised(new), "control": moved(new, old, -4)}
    ),
    "three": Kind(clinics=3),
    "noisy": Kind(reply=noised),
}


def plain_training(model, inputs, labels):
    KINDS["plain"].train(model, inputs, labels)


def training_with_means(model, inputs, labels):
    """For --train, where a client also sends its mean input."""
    plain_training(model, inputs, labels)
    return inputs.mean(dim=0)


def record(kind, folder, seed=0, rounds=2):
    """Train by FedAvg, and write the trace and its truth."""
    folder, trace = Path(folder), TraceWriter(folder)
    held = [clinic(number, seed, kind.patients) for number in range(kind.clinics)]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        models = [kind.model() for _ in held]
        shared = {k: x.clone() for k, x in models[0].state_dict().items() if kind.sends(k)}
        for number in range(1, rounds + 1):
            trace.sent(number, shared)
            for at, (model, own) in enumerate(zip(models, held, strict=True)):
                model.load_state_dict(shared, strict=False)
                inputs, targets, _ = kind.records(*own)
                kind.train(model, inputs, targets)
                new = {name: model.state_dict()[name] for name in shared}
                reply = kind.reply(new, shared, inputs)
                trace.received(f"clinic {at:02}", reply, kind.examples(targets))
            states = [copy.deepcopy(model.state_dict()) for model in models]
            shared = {k: (sum(x[k] for x in states) / len(held)).to(v) for k, v in shared.items()}
    tables = (table.assign(client=f"clinic {at:02}") for at, (_, table) in enumerate(held))
    pd.concat(tables).to_csv(folder / "truth.csv", index=False)


def flags(name, folder):
    """Return the settings of `fedlpl attack` for this kind's trace."""
    kind, code = KINDS[name], {"data": f"{__file__}:{name}_records"}
    code["model"] = f"{__file__}:{kind.model.__name__}"
    return code | {"folder": folder, "task": kind.task, "truth": Path(folder) / "truth.csv"}


def _auxiliary(kind):
    return lambda: kind.records(*patients(2400, 0.375, np.random.default_rng(99)))


globals().update({f"{name}_records": _auxiliary(kind) for name, kind in KINDS.items()})
