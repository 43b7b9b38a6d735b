"""How often do the attacks on people say `leaks` under DP-SGD, and of people who did not train?

python experiments/calibration/people.py --first 100 --seeds 20
"""

import argparse
from dataclasses import replace

import pandas as pd
import torch

from fedlpl import Study
from fedlpl.attacks.registry import parse_attack
from fedlpl.commands.bench_plan import question_for
from fedlpl.data import adult
from fedlpl.measure import measure
from fedlpl.preparation.prepare import prepare
from fedlpl.results.benchmark import Score
from fedlpl.sources.live import Live, Simulation

ATTACKS = ("rare-holder", "person-member", "person-label", "person-attribute", "absence")
ROWS = 20_000


def verdicts(dataset, seed, defense, stand_ins):
    """With `stand_ins`, other people train in the places of those whom the games ask about."""
    shuffled = dataset.table.sample(frac=1, random_state=seed).reset_index(drop=True)
    study = Study(sensitive="sex", game="natural", defense=defense, rounds=100, probes=0, seed=seed)
    prepared = prepare(study, dataset=replace(dataset, table=shuffled.head(ROWS)))
    questions = [question_for(Simulation(prepared), parse_attack(x), range(1)) for x in ATTACKS]
    system, data = Simulation(prepared.unstaged()), prepared.data
    federation = system.prepared.federation(defense)
    if stand_ins:
        others = shuffled.iloc[ROWS : 2 * ROWS]
        inputs = torch.from_numpy(data.encoding.encode(others))
        labels = torch.tensor((others["income"] == data.labels.classes[1]).to_numpy()).long()
        records = replace(data.records, inputs=inputs, labels=labels)
        federation = federation.with_clients(records=records)
    answers = measure(Live(system, defense, federation), questions).answers
    for attack, answer in zip(ATTACKS, answers, strict=True):
        headline, *_ = scores = answer.of(Score)
        yield {
            "case": "did not train" if stand_ins else defense,
            "attack": attack,
            "headline leaks": headline.verdict == "leaks",
            "any score leaks": any(score.verdict == "leaks" for score in scores),
            "score": headline.score,
            "baseline": headline.baseline,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=20)
    given, dataset = parser.parse_args(), adult.load(None)
    torch.set_num_threads(1)
    rows = [
        row
        for seed in range(given.first, given.first + given.seeds)
        for case in (("dp-sgd:epsilon=1", False), ("none", True))
        for row in verdicts(dataset, seed, *case)
    ]
    print(pd.DataFrame(rows).groupby(["case", "attack"], sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
