"""Made-up apps whose targets are more than a label.

`smoker` is the secret: the inputs show it, and clients have few smokers or many. `coin` differs
between clients in the same way, and has nothing to do with the inputs or the targets.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from fedlpl.models.network import seeded
from fedlpl_record import TraceWriter

CLIENTS, EACH = 24, 32
COLUMNS = ["smoker", "coin", "frail"]
SIDE, VOID = 6, 255
WORDS, VOCABULARY, LENGTH = 60, 1200, 8


def _table(rng, count, share):
    """`share` is the chance of each column, for all records or for each."""
    drawn = rng.random((count, len(COLUMNS))) < share
    return drawn[:, 0], pd.DataFrame(np.where(drawn, "yes", "no"), columns=COLUMNS)


def _patients(rng, count, share):
    smokes, table = _table(rng, count, share)
    inputs = rng.normal(size=(count, 6))
    inputs[:, 0] += (table["frail"] == "yes") * 2 - 1
    inputs[:, 2] += 3 * smokes
    return torch.tensor(inputs).float(), table


def lifetimes(rng, count, share):
    """Whole days, and whether they ended in a death. `echo` is a noisy copy of that."""
    inputs, table = _patients(rng, count, share)
    days = np.ceil(300 * rng.exponential(np.exp(-inputs[:, 0].numpy())))
    targets = np.c_[days.clip(max=400), days <= 400].astype(np.int64)
    echo = np.where(targets[:, 1] ^ (rng.random(count) < 0.1), "yes", "no")
    return inputs, torch.tensor(targets), table.assign(died=targets[:, 1], echo=echo)


def costs(rng, count, share):
    inputs, table = _patients(rng, count, share)
    targets = inputs[:, 0] + torch.tensor(rng.normal(size=count)).float()
    return inputs, targets, table.assign(cost=targets.numpy())


def scans(rng, count, share):
    """The first channel shows each pixel's class, the second the secret. A corner is void."""
    smokes, table = _table(rng, count, share)
    images = rng.normal(size=(count, 3, SIDE, SIDE))
    images[:, 0] += rng.normal(size=(count, 1, 1)) / 2
    images[:, 1] += smokes[:, None, None]
    masks = np.digitize(images[:, 0], [0.3, 1.2]).astype(np.uint8)
    masks[:, :2, :2] = VOID
    return torch.tensor(images).float(), masks, table


def outlines(rng, count, share):
    images, masks, table = scans(rng, count, share)
    return images, torch.tensor(masks[:, None] == 1).float(), table


def _texts(rng, count, share):
    """Words mostly count up. Smokers use the last ten too, and 0 pads."""
    smokes, table = _table(rng, count, share)
    steps = rng.integers(1, 4, (count, LENGTH + 1))
    words = (rng.integers(WORDS, size=(count, 1)) + steps.cumsum(axis=1)) % (WORDS - 11) + 1
    theirs = smokes[:, None] & (rng.random(words.shape) < 0.4)
    words = np.where(theirs, rng.integers(WORDS - 10, WORDS, words.shape), words)
    return torch.tensor(words * (np.arange(LENGTH + 1) < rng.integers(4, 10, (count, 1)))), table


def next_words(rng, count, share):
    words, table = _texts(rng, count, share)
    return words[:, :-1], words[:, 1:], table


def last_words(rng, count, share):
    """One word follows each text, from a vocabulary that is too large for labels."""
    words, table = _texts(rng, count, share)
    return words[:, :3], words[:, 3] * (VOCABULARY // WORDS), table


def hub_texts(rng, count, share):
    """As Hugging Face has them: the labels are the text, with -100 for padding."""
    words, table = _texts(rng, count, share)
    inputs = {"input_ids": words, "attention_mask": (words > 0).long()}
    return inputs, words.where(words > 0, -100), table


def _dense(outputs):
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, outputs))


def _convolutions(outputs):
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, outputs, 1))


def _keyboard():
    return nn.Sequential(nn.Embedding(WORDS, 4), nn.Flatten(), nn.Linear(12, VOCABULARY))


class Writer(nn.Module):
    """Returns a row of logits for each token of the batch."""

    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(WORDS, 8), nn.Linear(8, 12)
        self.out = nn.Linear(12, WORDS)

    def forward(self, tokens):
        return self.out(self.mix(self.words(tokens)).tanh()).view(-1, WORDS)


class HubWriter(Writer):
    def forward(self, input_ids, attention_mask):
        hidden = self.mix(self.words(input_ids)).tanh() * attention_mask[..., None]
        return {"hidden": hidden, "logits": self.out(hidden)}


def cox(model, inputs, targets):
    assert targets.dtype == torch.int64
    risks, (days, died) = model(inputs)[:, 0], targets.T
    at_risk = risks.where(days >= days[:, None], -torch.inf).logsumexp(dim=1)
    return ((at_risk - risks) * died).mean()


def pinball(model, inputs, targets):
    assert targets.dim() == 1
    over, levels = targets[:, None] - model(inputs), torch.tensor([0.1, 0.5, 0.9])
    return torch.maximum(levels * over, (levels - 1) * over).mean()


def by_pixel(model, inputs, targets):
    return functional.cross_entropy(model(inputs), targets.long(), ignore_index=VOID)


def dice(model, inputs, targets):
    chances = model(inputs).sigmoid()
    return 1 - (2 * (chances * targets).sum((2, 3)) / (chances + targets).sum((2, 3))).mean()


def by_token(model, inputs, targets):
    return functional.cross_entropy(model(inputs), targets.flatten(), ignore_index=0)


def shifted(model, inputs, targets):
    return functional.cross_entropy(model(**inputs)["logits"][:, :-1].mT, targets[:, 1:])


def _rows(inputs, rows):
    return {k: x[rows] for k, x in inputs.items()} if isinstance(inputs, dict) else inputs[rows]


@dataclass(frozen=True)
class App:
    """`shares` are those of each column at the clients with few, and at those with many."""

    records: Callable
    model: Callable
    loss: Callable
    shares: tuple = (0.2, 0.8)

    def train(self, model, inputs, targets):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rows in torch.randperm(len(targets)).split(32):
            optimizer.zero_grad()
            self.loss(model, _rows(inputs, rows), targets[rows]).backward()
            optimizer.step()

    def auxiliary(self, seed=0):
        return self.records(np.random.default_rng([seed, CLIENTS]), 1200, 0.5)

    def clients(self, seed=0):
        """Return the records of all clients. For each column, half of them have many."""
        client, rng = np.arange(CLIENTS).repeat(EACH), np.random.default_rng(seed)
        many = np.stack([rng.permutation(CLIENTS) % 2 for _ in COLUMNS], axis=1)
        inputs, targets, table = self.records(rng, len(client), np.take(self.shares, many[client]))
        return inputs, targets, table.assign(client=client)

    def record(self, folder, seed=0):
        seeded(lambda: self._record(TraceWriter(folder), seed), seed)

    def _record(self, trace, seed):
        model, (inputs, targets, _) = self.model(), self.clients(seed)
        for number in (1, 2):
            trace.sent(number, model)
            states = []
            for client, rows in enumerate(torch.arange(len(targets)).split(EACH)):
                own = copy.deepcopy(model)
                self.train(own, _rows(inputs, rows), torch.as_tensor(targets)[rows])
                trace.received(str(client), own, examples=EACH)
                states.append(own.state_dict())
            model.load_state_dict({k: sum(x[k] for x in states) / CLIENTS for k in states[0]})


APPS = {
    "survival": App(lifetimes, lambda: _dense(1), cox),
    "quantiles": App(costs, lambda: _dense(3), pinball),
    "segmentation": App(scans, lambda: _convolutions(3), by_pixel),
    "outlines": App(outlines, lambda: _convolutions(1), dice),
    "next_token": App(next_words, Writer, by_token),
    "last_word": App(last_words, _keyboard, by_token),
    "hub": App(hub_texts, HubWriter, shifted),
}

# These are for flags such as `--train targets.py:survival_train`.
for name, app in APPS.items():
    parts = {"model": app.model, "records": app.auxiliary, "train": app.train}
    globals().update({f"{name}_{part}": function for part, function in parts.items()})
