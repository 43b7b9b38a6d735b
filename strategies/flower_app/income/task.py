"""The app's own model, data and training. Run this file to write the truth for `fedlpl attack`."""

import sys
from functools import cache
from importlib.resources import files

import numpy as np
import pandas as pd
import torch
from torch import nn

CENSUS = files("fedlpl") / "data/adult_files/adult.data.gz"  # UCI Adult; any copy would do
COLUMNS = [
    *("age", "workclass", "weight", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("country", "income"),
]
RECORDS = 200  # at each client
MAX_CLIENTS = 60
PUBLIC = 6000  # rows that no client holds
NUMBERS = {"age": 50, "education-num": 10, "hours-per-week": 50, "capital-gain": 10_000}
CATEGORIES = ["workclass", "marital-status", "occupation", "relationship", "race"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(44, 64)
        self.output = nn.Linear(64, 2)

    def forward(self, inputs):
        return self.output(self.hidden(inputs).relu())


@cache
def census():
    kinds = dict.fromkeys(CATEGORIES, "category")
    return pd.read_csv(CENSUS, names=COLUMNS, skipinitialspace=True, na_values="?", dtype=kinds)


def encode(rows):
    """The model is not given the column `sex`."""
    numbers = rows[list(NUMBERS)] / pd.Series(NUMBERS)
    inputs = pd.concat([numbers, pd.get_dummies(rows[CATEGORIES])], axis=1)
    labels = rows["income"] == ">50K"
    return torch.tensor(inputs.to_numpy(np.float32)), torch.tensor(labels.to_numpy(np.int64))


def rows_of(client):
    """Clients differ in how many high earners they hold, and in how many women among the rest."""
    own, rng = census()[PUBLIC + client :: MAX_CLIENTS], np.random.default_rng(client)
    high = own[own["income"] == ">50K"][: round(RECORDS * rng.uniform(0.15, 0.35))]
    rest = own[own["income"] != ">50K"]
    women = rest[rest["sex"] == "Female"][: round((RECORDS - len(high)) * rng.uniform(0.1, 0.65))]
    men = rest[rest["sex"] == "Male"][: RECORDS - len(high) - len(women)]
    return pd.concat([high, women, men])


def train(model, inputs, labels, proximal_mu=0.0):
    received = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.randperm(len(labels)).split(32):
        loss = nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
        for parameter, start in zip(model.parameters(), received, strict=True):
            loss = loss + proximal_mu / 2 * (parameter - start).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def auxiliary():
    """For `fedlpl attack --data`: rows that no client holds, through the app's own encoding."""
    rows = census()[:PUBLIC]
    return *encode(rows), rows


if __name__ == "__main__":
    clients, file = int(sys.argv[1]), sys.argv[2]
    truth = pd.concat(rows_of(client).assign(client=client) for client in range(clients))
    truth[["client", "income", "sex", "race", "age"]].to_csv(file, index=False)
