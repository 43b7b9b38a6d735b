"""Makes the tables and recordings that the gate's commands read, in the working folder."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedlpl_record import TraceWriter

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "strategies/flower_app"), str(ROOT / "experiments/calibration")]

import clinics  # noqa: E402
import targets  # noqa: E402
from income import task  # noqa: E402


def with_nulls(rows, rng):
    """Add two columns that say nothing beyond the label: a coin, and a noisy copy of the label."""
    echo = (rows["income"] == ">50K").to_numpy() ^ (rng.random(len(rows)) < 0.3)
    coin = rng.random(len(rows)) < 0.4
    return rows.assign(coin=np.where(coin, "yes", "no"), echo=np.where(echo, "yes", "no"))


def nulls(seed, count):
    """Write nulls.csv: so many rows of Adult, with the two columns that cannot leak."""
    rng = np.random.default_rng(seed)
    rows = task.census().sample(int(count), random_state=rng)
    with_nulls(rows, rng).to_csv("nulls.csv", index=False)


def sites(seed):
    """Write sites.csv: Adult in 40 sites with like labels, and from few women to many."""
    rows, rng = task.census(), np.random.default_rng(seed)
    women, rich = (rows["sex"] == "Female").to_numpy(), (rows["income"] == ">50K").to_numpy()
    shares, site = np.linspace(0.05, 0.6, 40), np.zeros(len(rows), dtype=int)
    for label in (rich, ~rich):
        share = shares * women[label].mean() / shares.mean()
        for cell, chances in ((label & women, share), (label & ~women, 1 - share)):
            site[cell] = rng.choice(len(shares), cell.sum(), p=chances / chances.sum())
    rows.assign(site=[f"site {number:02}" for number in site]).to_csv("sites.csv", index=False)


def example_app(seed, clients=40, rounds=4):
    """Train the example app by FedAvg, and write its recording and its truth to app/."""
    torch.manual_seed(seed)
    state, trace = task.Net().state_dict(), TraceWriter("app")
    held = [task.rows_of(client) for client in range(clients)]
    for number in range(1, rounds + 1):
        trace.sent(number, state)
        returned = []
        for client, rows in enumerate(held):
            model = task.Net()
            model.load_state_dict(state)
            task.train(model, *task.encode(rows))
            trace.received(client, model)
            returned.append(model.state_dict())
        state = {key: torch.stack([each[key] for each in returned]).mean(dim=0) for key in state}
    truth = pd.concat(rows.assign(client=client) for client, rows in enumerate(held))
    with_nulls(truth, np.random.default_rng(seed)).to_csv("app/truth.csv", index=False)


def auxiliary():
    """Return the attacker's records for the example app, with the columns that cannot leak."""
    inputs, labels, rows = task.auxiliary()
    return inputs, labels, with_nulls(rows, np.random.default_rng(2**32))


def clinic_app(seed, kind):
    """Write the recording and the truth of this kind of made-up app to app/."""
    clinics.record(clinics.KINDS[kind], "app", seed)


def target_app(seed, name):
    """Write the recording of an app whose targets are more than a label, and its truth, to app/."""
    targets.APPS[name].record("app", seed)
    torch.save(targets.APPS[name].clients(seed), "app/truth.pt")


def target_truth():
    """Return the clients' records as `target_app` wrote them."""
    return torch.load("app/truth.pt", weights_only=False)
