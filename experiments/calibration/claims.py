"""How often the test of a claim errs, on made-up apps that keep theirs and that break it.

    python experiments/calibration/claims.py --seeds 10

The apps add their noise themselves, and share no training code with fedlpl.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedlpl.commands.attack import open_trace
from fedlpl.config.study import AssessApp
from fedlpl.theory.gaussian import separation_for
from fedlpl_record.exchanges import Exchange, Sender

INPUTS, HIDDEN, SITES = 12, 8, 4
FAULTS = ("tenth", "half", "filter", "bare tensor", "bare row", "bare round", "same seed")


def model():
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 2))


def one_step(own, inputs, labels):
    """For the attacker's shadows, which the test of a claim does not use."""
    nn.functional.cross_entropy(own(inputs), labels).backward()
    for weight in own.parameters():
        weight.data -= 0.3 * weight.grad


@cache
def patients(site, count):
    """Sites differ in their share of women, which moves two inputs."""
    rng = np.random.default_rng(site)
    woman, ill = rng.random(count) < 0.2 + 0.1 * (site % 5), rng.random(count) < 0.3
    inputs = rng.normal(size=(count, INPUTS))
    inputs[:, 0] += 1.5 * ill
    inputs[:, 1:3] += woman[:, None]
    table = pd.DataFrame({"sex": np.where(woman, "f", "m"), "client": site})
    return torch.tensor(inputs).float(), torch.tensor(ill).long(), table


def clipped_sum(weights, inputs, labels, clip):
    """Return the sum of the records' clipped gradients, worked out by hand."""
    first, bias, second, last = weights.split([HIDDEN * INPUTS, HIDDEN, 2 * HIDDEN, 2])
    hidden = (inputs @ first.view(HIDDEN, -1).T + bias).tanh()
    error = (hidden @ second.view(2, -1).T + last).softmax(1) - nn.functional.one_hot(labels, 2)
    back = error @ second.view(2, -1) * (1 - hidden**2)
    outer = [(a[:, :, None] * b[:, None]).flatten(1) for a, b in [(back, inputs), (error, hidden)]]
    rows = torch.cat([outer[0], back, outer[1], error], dim=1)
    return (rows * (clip / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(dim=0)


@dataclass(frozen=True)
class App:
    """`noise` is the multiplier at a site. With a `batch` it is DP-SGD, and else on the message."""

    claim: str
    noise: float
    batch: int | None = None
    steps: int = 1
    summed: bool = False
    rate: float = 0.3
    records: int = 200
    rounds: int = 12
    fault: str = ""

    def size(self, site):
        return self.records + 20 * site

    def record(self, folder, seed):
        """Train, and write what the server sees."""
        draws = torch.Generator().manual_seed(seed)
        shapes = {name: x.shape for name, x in model().named_parameters()}
        weights = torch.randn(sum(x.numel() for x in shapes.values()), generator=draws) / 4

        def content(vector):
            parts = zip(shapes, vector.split([x.numel() for x in shapes.values()]), strict=True)
            return {"arrays": {name: x.view(shapes[name]).numpy() for name, x in parts}}

        told = [self.size(x) if self.batch or not self.summed else 1 for x in range(SITES)]
        senders = [Sender(site, examples=count) for site, count in enumerate(told)]
        for number in range(1, self.rounds + 1):
            new = [weights - self._update(weights, x, number, draws) for x in range(SITES)]
            mean = sum(x * count for x, count in zip(new, told, strict=True)) / sum(told)
            exchange = Exchange(1, number, "server0", content(weights), asked=SITES)
            each = [{} if self.summed else content(x) for x in new]
            exchange.replies = list(zip(senders, each, strict=True))
            if self.summed:
                exchange.secure, exchange.mean = "mean", content(mean)
            exchange.write(Path(folder))
            weights = mean

    def settings(self, truth=True):
        """Return the arguments of `fedlpl.assess`."""
        given = {"model": model(), "data": patients(101, 1200), "sensitive": "sex", "effort": 0.1}
        if truth:
            inputs, labels, tables = zip(*map(self._held, range(SITES)), strict=True)
            given["truth"] = torch.cat(inputs), torch.cat(labels), pd.concat(tables)
        given |= {"train": one_step, "local_steps": self.steps, "learning_rate": self.rate}
        return given | {"defense": self.claim, "batch_size": self.batch}

    def _held(self, site):
        return patients(site, self.size(site))

    def _update(self, start, site, number, draws):
        (inputs, labels, _), weights = self._held(site), start.clone()
        noises = torch.Generator().manual_seed(site) if self.fault == "same seed" else draws
        if not self.batch:
            update = self.rate * clipped_sum(weights, inputs, labels, 100) / len(labels)
            update *= min(1, 0.1 / update.norm())
            return self._filtered(update + 0.1 * self._noise(len(update), number, noises))
        sizes = [self.size(site)] if "shared" not in self.claim else map(self.size, range(SITES))
        chance = min(1, self.batch / np.mean([*sizes]))
        for _ in range(self.steps):
            drawn = torch.rand(len(labels), generator=draws) < chance
            total = clipped_sum(weights, inputs[drawn], labels[drawn], 1.0)
            total += self._noise(len(total), number, noises)
            weights -= self.rate * total / (chance * len(labels))
        return self._filtered(start - weights)

    def _noise(self, size, number, draws):
        share = {"tenth": 0.1, "half": 0.5, "filter": 0.0}.get(self.fault, 1.0)
        noise = torch.randn(size, generator=draws) * self.noise * share
        bare = {"bare tensor": slice(-2, None), "bare row": slice(INPUTS)}
        if self.fault == "bare round" and number == self.rounds - 1:
            return 0 * noise
        noise[bare.get(self.fault, slice(0))] = 0
        return noise

    def _filtered(self, update):
        """As NVFlare's percentile filter: the smallest tenth is dropped, and the rest cut off."""
        if self.fault != "filter":
            return update
        return (update * (update.abs() > update.abs().quantile(0.1))).clamp(-0.01, 0.01)


APPS = {
    "shared-dp-sgd": App("shared-dp-sgd:noise=20", 20 / (SITES - 1) ** 0.5, 120, summed=True),
    "dp-sgd": App("dp-sgd:noise=4", 4, 32),
    "dp-sgd, five steps": App("dp-sgd:noise=4", 4, 32, steps=5, rate=0.1),
    "ldp": App("ldp:epsilon=2", 2 / separation_for(2, 1e-5)),
    "distributed-dp": App(
        "distributed-dp:epsilon=8", 2 * (12 / SITES) ** 0.5 / separation_for(8, 1e-5), summed=True
    ),
}


def claim_of(app, seed, truth=True):
    """Return the test of the claim alone, with no attack."""
    with tempfile.TemporaryDirectory() as folder:
        app.record(folder, seed)
        return open_trace(AssessApp(folder=folder, seed=seed, **app.settings(truth))).claim


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10, help="for each honest app and truth")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    given = parser.parse_args()
    for name, app in APPS.items():
        for fault in ("", *FAULTS):
            seeds = range(given.first, given.first + (1 if fault else given.seeds))
            for truth in (True, False):
                found = [claim_of(replace(app, fault=fault), seed, truth) for seed in seeds]
                verdicts = dict(Counter(claim.verdict for claim in found))
                why = next((claim.reasons[0] for claim in found if claim.reasons), "")
                print(name, fault or "honest", f"{truth=}", verdicts, why, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
