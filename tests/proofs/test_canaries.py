"""Every proof, against the worst that a person or a site can do to the real clients' messages.

A canary's rows have one huge input, and its two worlds differ in their label, so their gradients
point opposite ways. The attacker adds up all that it sees along that direction.
"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedlpl import Study
from fedlpl.commands.simulate import simulate
from fedlpl.defenses.proofs import Footprint
from fedlpl.defenses.registry import DEFENSES
from fedlpl.defenses.turn import Step
from fedlpl.federation.bounds import Bounds
from fedlpl.federation.flower_dp import noised_averages
from fedlpl.preparation.prepare import prepare
from fedlpl.training.step import Trainer

TRIALS, ROUNDS, SITES, VISITS = 1000, 2, 3, 4
SPECS = [
    "dp-sgd:noise=5",
    "dp-sgd:noise=2,unit=person",
    "shared-dp-sgd:noise=8,curious=0",
    "shared-dp-sgd:noise=4,curious=0,unit=person",
    "ldp:epsilon=1.5",
    "rr:epsilon=0.6",
    "laplace:epsilon=0.6",
    "duchi:epsilon=0.6",
    "privunit:epsilon=0.6",
    "central-dp:epsilon=2",
    "distributed-dp:epsilon=2",
]
PEOPLE, SPLIT = ["records", "people"], ["whole", "split"]


def scenario_for(spec, people, sites):
    """Each person has two visits at each of two sites."""
    rng, rows = np.random.default_rng(0), np.arange(60 * VISITS)
    site = (rows // VISITS + rows % 2) % SITES
    table = pd.DataFrame(
        {
            "x": rng.normal(size=len(rows)),
            "y": rng.choice(["no", "yes"], len(rows)),
            "who": [f"p{row // VISITS}" for row in rows],
            "site": np.array(list("abc"))[site],
        }
    )
    settings = {"group": "who"} if people == "people" else {"group": "none", "drop": "who,site"}
    if sites == "split":
        settings["clients"] = 2 * SITES
    if "central" in spec:
        settings["observer"] = "participant"
    # Only DP-SGD gains from sampling, so the others get their worst case: every row, every round.
    size = 256 if "dp-sgd" not in spec else 12 if sites == "split" else 24
    model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 2))
    usual = {"task": "y", "sensitive": "none", "partition": "by:site", "drop": "site"}
    fixed = {"rounds": ROUNDS, "batch_size": size, "engine": "local", "device": "cpu"}
    return prepare(Study(data=table, model=model, defense=spec, **usual | fixed | settings))


def worst_off(job, groups):
    """Return the rows of the group that lies at most honest clients, and those clients."""
    honest = [c for c in range(job.plan.clients) if c != job.schedule.attacker]
    held = {c: groups[job.data.partitions[c]] for c in honest}

    def reach(group):
        counts = [(own == group).sum() for own in held.values()]
        return np.count_nonzero(counts), sum(counts)

    worst = max(np.unique(np.concatenate([*held.values()])), key=reach)
    return groups == worst, [c for c in honest if worst in held[c]]


def scores(job, canary, clients, label):
    """Return what the attacker adds up in each of many runs, at weights that are held still."""
    records, protocol = job.clients.records, job.protocol
    inputs, labels = torch.zeros_like(records.inputs), records.labels.clone()
    inputs[canary], labels[canary] = 1e6, label
    records = replace(records, inputs=inputs, labels=labels)
    trainer, generator = Trainer(protocol, job.clients.device), torch.Generator().manual_seed(label)
    # The first layer is zero and the second passes its errors back, so only the first has a say.
    weights = torch.tensor([0.0, 0, 0, 0, 1, 0, 0, 1, 0, 0])
    if job.observer.name == "aggregate":
        clients = range(job.plan.clients)
    turns = [(c, label + 2 * number) for number in range(TRIALS * ROUNDS) for c in clients]
    batches = [job.schedule.draw(*turn).batches for turn in turns]
    steps = [Step(job.schedule.expected_size(c), 1.0, generator, {}) for c, _ in turns]
    sent = trainer.messages(weights, records, batches, steps, together=True)
    sent = sent.view(TRIALS * ROUNDS, len(clients), -1)
    if noise := job.observer.server_noise:
        sent = noised_averages(replace(noise, clients=len(clients)), sent, label)
    along = (sent[..., 0] - sent[..., 1]).reshape(TRIALS, -1).sum(dim=1).numpy()
    return along + 1e-9 * np.random.default_rng(label).normal(size=TRIALS)  # to break ties


def measured(job, groups):
    """Return the true positives at 1% false ones, and the accuracy at even odds."""
    no, yes = (scores(job, *worst_off(job, groups), label) for label in (0, 1))
    if yes.mean() < no.mean():
        no, yes = -no, -yes
    return (yes > np.quantile(no, 0.99)).mean(), ((yes > 0).mean() + (no < 0).mean()) / 2


def excesses(spec, people, sites):
    """Return, in standard errors, how far a person's and a site's canary get past their bounds."""
    scenario = scenario_for(spec, people, sites)
    job, (run,) = scenario.federation(spec), simulate(scenario).runs
    everyone = scenario.data.units if scenario.data.people is None else scenario.data.people
    found, bound = measured(job, everyone)[0], run.membership_bound
    # The threshold rests on ten false positives, and its error moves the rate by a part of it.
    over = [(found - bound) / math.sqrt(bound * (1 - bound) * (1 / TRIALS + bound / 10) + 1e-6)]
    if (bits := Bounds(job).of_site()) is not None:
        right = measured(job, scenario.data.sites[0])[1]
        over.append((right - 2**bits / 2) / math.sqrt(0.25 / (2 * TRIALS)))
    assert (bits is None) == ("dp-sgd" in spec)
    return over


def test_every_defense_with_a_guarantee_is_tried():
    private = {name for name, kind in DEFENSES.items() if kind.model_construct().is_private}
    assert {spec.partition(":")[0] for spec in SPECS} == private


@pytest.mark.slow
@pytest.mark.parametrize("sites", SPLIT)
@pytest.mark.parametrize("people", PEOPLE)
@pytest.mark.parametrize("spec", SPECS)
def test_no_canary_is_found_more_often_than_the_printed_bound(spec, people, sites):
    assert max(excesses(spec, people, sites)) < 3.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "people", "sites"),
    [
        ("dp-sgd:noise=5", "people", "whole"),
        ("dp-sgd:noise=2,unit=person", "people", "split"),
        ("ldp:epsilon=1.5", "people", "split"),
        ("distributed-dp:epsilon=2", "records", "split"),
        ("central-dp:epsilon=2", "people", "whole"),
    ],
)
def test_a_bound_for_one_record_or_client_would_be_caught(spec, people, sites, monkeypatch):
    one = Footprint.of_messages(ROUNDS)
    monkeypatch.setattr(Bounds, "_footprints", dict.fromkeys(("client", "person", "site"), one))
    assert max(excesses(spec, people, sites)) > 3.5
