"""Measures what LoRA adapters tell of their writers over a whole run, with controls.

    python experiments/text/lora.py worry.csv --rank 8 32

To be affordable on a CPU, only the last block of all-MiniLM-L6-v2 is adapted, and the frozen
blocks' states are computed once. The game, the clients and the attacker are those of `simulate`.
"""

import argparse
import json
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from fedlpl import Study
from fedlpl.attacks.property.extractors import BuiltInExtractor
from fedlpl.attacks.registry import parse_attack
from fedlpl.games import following, over_rounds, whole_run
from fedlpl.games.control import control_of
from fedlpl.games.probes import probe_sets
from fedlpl.games.registry import GAMES
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import means
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Live
from fedlpl.workflows.pipeline import Pipeline

FROZEN = 6  # layers: the embedding and five blocks
PROBE_TEXTS = 32
SETTINGS = {
    "model": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "text": "text_long",
    "max_tokens": 64,
    "task": "worry>=7",
    "sensitive": "sex,age,coin",
    "share": "updates",
    "local_steps": 10,
    "batch_size": 4,
    "optimizer": "adamw",
    "learning_rate": 5e-4,
    "game": "natural",
    "defense": "none",
    "engine": "local",
}


def larger_probes(scenario):
    """A probe holds one batch unless records are plentiful, and four texts would say little."""
    return probe_sets(replace(scenario, plan=replace(scenario.plan, batch_size=PROBE_TEXTS)))


def lower_states(scenario):
    with torch.no_grad():
        return torch.cat([scenario.model[:FROZEN](x) for x in scenario.records.inputs.split(32)])


def on_top(scenario, states):
    """Return the scenario of the last block alone, which takes the lower blocks' states."""
    model = scenario.model[FROZEN:]
    weights = sum(x.numel() for x in model.parameters())
    return replace(
        scenario,
        model=model,
        cut=scenario.cut - FROZEN,
        records=replace(scenario.records, inputs=states),
        plan=replace(scenario.plan, weights=weights, message_size=weights),
        properties=[],
    )


def secrets(scenario):
    """Return each secret's AUC for the attacker, and for each of its learners alone."""
    scores, learners = {}, BuiltInExtractor.learners

    def noting(self, family, index, *features):
        found = learners(self, family, index, *features)
        if family == 0:
            scores[index] = {learner.name: learner.victims for learner in found}
        return found

    def finish(played):
        found = played.challenger.score(References(played.family)).whole_run
        (probes,) = whole_run.probe_sets(replace(scenario, properties=list(scenario.probed)))
        return {
            leak.property: {
                "auc": leak.auc,
                "excess": leak.excess_auc_interval,
                "verdict": leak.verdict,
                "texts": leak.probe_records,
                "by round": {x.round: round(x.auc, 3) for x in leak.by_round},
                "alone": {
                    name: round(roc_auc_score(truth, x), 3) for name, x in scores[at].items()
                },
            }
            for at, (leak, truth) in enumerate(zip(found, probes.secrets.T, strict=True))
        }

    BuiltInExtractor.learners = noting
    try:
        return Pipeline.of(Live(scenario)).play(finish)
    finally:
        BuiltInExtractor.learners = learners


def members(scenario):
    """Return how well `fedmia` tells which texts a client trained on."""
    game = GAMES["membership of the run"]()
    pipeline = Pipeline(Live(scenario.unstaged()), game, parse_attack("fedmia"))
    found = pipeline.play(lambda played: played.challenger.score(References()))
    return {
        x.metric: [x.score, x.interval, x.baseline] for x in means(found.trials, "reconstruction")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rank", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", nargs="+", default=["secrets", "members", "control"])
    given = parser.parse_args()
    torch.set_num_threads(1)
    following._WORK = np.finfo(np.float32).max  # so that the probes answer every round
    whole_run.probe_sets, whole_run._GRADED_SHADOWS = larger_probes, 8
    over_rounds._MEMBERS = over_rounds._OUTSIDERS = 400
    table = pd.read_csv(given.data)
    table["coin"] = np.random.default_rng(0).choice(["heads", "tails"], len(table))
    states = {}
    for part in given.parts:
        for rank in given.rank:
            started = time.process_time()
            own = {"lora": rank, "rounds": given.rounds, "seed": given.seed}
            scenario = prepare(Study(data=table, **SETTINGS, **own))
            if planted := part == "control":
                scenario = control_of(scenario, None, lasting=True)[0]
                scenario = replace(scenario, plan=replace(scenario.plan, rounds=2))
            if planted not in states:
                states[planted] = lower_states(scenario)
            found = (members if part == "members" else secrets)(on_top(scenario, states[planted]))
            seconds = round(time.process_time() - started)
            print(json.dumps({"part": part, "rank": rank, "seconds": seconds, **found}), flush=True)


if __name__ == "__main__":
    main()
