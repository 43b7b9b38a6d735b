"""Checks of the attackers that follow a whole run.

python experiments/calibration/whole_run.py alarms --rows 800 --runs 100
python experiments/calibration/whole_run.py holders --seed 7
python experiments/calibration/whole_run.py members --data german.csv --task good --seed 7
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from fedlpl import Study
from fedlpl.attacks.base import Intercept, Suspects
from fedlpl.attacks.fedmia import FedMia
from fedlpl.attacks.membership import Membership, by_loss
from fedlpl.data import adult
from fedlpl.games.base import Game
from fedlpl.games.messages import knowledge_at, message_knowledge
from fedlpl.games.over_rounds import suspects_of
from fedlpl.metrics.leakage import References
from fedlpl.metrics.membership import membership
from fedlpl.models.layer_gradients import per_sample_gradients
from fedlpl.preparation.prepare import prepare
from fedlpl.runtime.process import tune_process
from fedlpl.sources.live import Live
from fedlpl.workflows.pipeline import Pipeline

HERE = {"engine": "local", "device": "cpu"}
CPU = torch.device("cpu")


def with_columns(table, **columns):
    added = {name: pd.Categorical(values.astype(str)) for name, values in columns.items()}
    return replace(adult.load(None), table=table.assign(**added))


def alarms(given):
    """Count the runs in which a coin, or a noisy copy of the label, is called a leak."""
    whole, counts = adult.load(None).table, {"coin": 0, "echo": 0}
    for seed in range(given.seed, given.seed + given.runs):
        rng = np.random.default_rng(seed)
        table = whole.sample(given.rows, random_state=seed).reset_index(drop=True)
        echo = (table["income"] == ">50K").to_numpy() ^ (rng.random(given.rows) < 0.3)
        dataset = with_columns(table, coin=rng.random(given.rows) < 0.5, echo=echo)
        settings = {"sensitive": "coin,echo", "drop": "coin,echo", "defense": "none", "clients": 4}
        study = Study(**HERE | settings, rounds=given.rounds, seed=seed)
        scenario = replace(prepare(study, dataset=dataset), properties=[])
        # Each is held to 95% by itself, which is harder than a study's correction for all tests.
        found = Pipeline.of(Live(scenario)).play(lambda x: x.challenger.score(References(2)))
        for leak in found.whole_run:
            counts[leak.attribute] += leak.verdict == "leaks"
    print(f"{given.rows} rows, {given.rounds} rounds: alarms in {given.runs} runs: {counts}")


def plain_filter(job, views):
    """Return each client's sum of its messages along the mean gradient's shift for women."""
    scenario, network = job.scenario, job.protocol.network(CPU)
    rows = scenario.split.attacker[:4000]
    own, holds = scenario.records.take(rows, CPU), torch.from_numpy(scenario.holds[0, rows])
    contrast, scores = torch.zeros(len(rows)), 0
    for label in (0, 1):
        for side, sign in ((holds, 1), (~holds, -1)):
            cell = (own.labels == label) & side
            contrast[cell] = sign * (own.labels == label).float().mean() / cell.sum()
    for view in views:
        network.load(view.weights)
        gradients = per_sample_gradients(network, own)
        if clipping := job.protocol.defense.on_gradient:
            gradients = clipping.contributions(gradients)
        scores = scores + view.messages @ gradients.mix(contrast[None])[0]
    return scores


def holders(given):
    """Set `--game holders` beside a plain filter, on 40 sites with like labels and unlike women."""
    table, rng = adult.load(None).table, np.random.default_rng(given.seed)
    women, shares = (table["sex"] == "Female").to_numpy(), np.linspace(0.05, 0.6, 40)
    sites = np.zeros(len(table), dtype=int)
    for rich in (True, False):
        label = (table["income"] == ">50K").to_numpy() == rich
        own = shares * women[label].mean() / shares.mean()
        for rows, chances in ((label & women, own), (label & ~women, 1 - own)):
            sites[rows] = rng.choice(len(shares), rows.sum(), p=chances / chances.sum())
    dataset = with_columns(table, site=sites)
    for spec in ("dp-sgd", "privunit:epsilon=8", "ldp:epsilon=8"):
        settings = {"game": "holders", "partition": "by:site", "drop": "site", "clients": 40}
        study = Study(
            **HERE | settings,
            sensitive="sex",
            defense=spec,
            probes=0,
            rounds=given.rounds,
            seed=given.seed,
        )
        source, views = Live(scenario := prepare(study, dataset=dataset)), []
        job = source.job(spec, source.game)
        challenger = source.game.challenger(job, Pipeline.of(source).attack)
        source.rounds(job, lambda view, c=challenger, v=views: (c.observe(view), v.append(view)))
        (ours,), holds = challenger.score(References()).leakage, scenario.holds[0]
        truth = [
            holds[x].mean() > holds[scenario.split.training].mean() for x in scenario.partitions
        ]
        plain = roc_auc_score(truth, plain_filter(job, views))
        print(f"{spec}: ours {ours.auc:.3f}, filter {plain:.3f}")


def members(given):
    """Set `fedmia` beside the attack on one message, in its best round, on the same suspects."""
    settings = {"share": "updates", "local_epochs": 5, "sensitive": "none", "defense": "none"}
    study = Study(
        **HERE | settings, data=given.data, task=given.task, rounds=given.rounds, seed=given.seed
    )
    source, views = Live(scenario := prepare(study)), []
    job = source.job("none", Game())
    trained = source.rounds(job, views.append)
    rows, clients, truth = suspects_of(scenario)
    suspects = scenario.records.take(rows, CPU)
    follower, single = FedMia().prepare(message_knowledge(job), Suspects(suspects, clients)), []
    for view in views:
        follower.observe(seen := job.observer.see(view, job.protocol))
        known, scores = knowledge_at(job, view.weights), torch.zeros(len(rows))
        for client, message in zip(seen.clients, seen.messages, strict=True):
            asked = np.flatnonzero(clients == client)
            intercept = Intercept(message, torch.Generator(), suspects.subset(asked))
            scores[asked] = Membership().guess(intercept, known).values
        single.append(scores)
    loss = by_loss(suspects, knowledge_at(job, trained.weights))
    for name, each in {
        "fedmia": [follower.guess().values],
        "membership": single,
        "loss": [loss],
    }.items():
        found = [membership([scores.numpy()], [truth], 3)[0] for scores in each]
        print(name, {metric: round(max(x[metric] for x in found), 3) for metric in found[0]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "check", choices=(checks := {x.__name__: x for x in (alarms, holders, members)})
    )
    for flag, default in {"rows": 800, "runs": 100, "rounds": 30, "seed": 0}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--data")
    parser.add_argument("--task")
    tune_process()
    torch.set_num_threads(1)
    checks[(given := parser.parse_args()).check](given)
