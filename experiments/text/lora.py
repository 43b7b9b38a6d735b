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
from fedlpl.core import Question
from fedlpl.games import run_membership
from fedlpl.games.registry import GAMES
from fedlpl.measure import measure
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE
from fedlpl.metrics.leakage import References
from fedlpl.preparation.prepare import prepare
from fedlpl.sources import budget, live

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


def with_larger_probes(*given):
    """A probe holds one batch unless records are plentiful, and four texts would say little."""
    plan = budget.simulation_plan(*given)
    return replace(plan, probes=replace(plan.probes, fewest=PROBE_TEXTS))


def lower_states(scenario):
    with torch.no_grad():
        return torch.cat(
            [scenario.model[:FROZEN](x) for x in scenario.data.records.inputs.split(32)]
        )


def on_top(scenario, states):
    """Return the scenario of the last block alone, which takes the lower blocks' states."""
    model = scenario.model[FROZEN:]
    weights = sum(x.numel() for x in model.parameters())
    return replace(
        scenario.with_data(records=replace(scenario.data.records, inputs=states)),
        model=model,
        cut=scenario.cut - FROZEN,
        plan=replace(scenario.plan, weights=weights, message_size=weights),
    )


def secrets(scenario):
    """Return each secret's AUC for the attacker, and for each of its learners alone."""
    scores, learners = {}, BuiltInExtractor.learners
    game = scenario.probes if scenario.probes.secrets else scenario.game

    def noting(self, family, index, *features):
        found = learners(self, family, index, *features)
        if family == index:  # each secret's probes are a family, in order
            scores[index] = {learner.name: learner.victims for learner in found}
        return found

    BuiltInExtractor.learners = noting
    try:
        source = live.Simulation(scenario.unstaged()).source("none")
        (challenger,) = measure(source, [Question(game, parse_attack("property"))]).challengers
        leaks = challenger.answer(References(TESTS_PER_ATTRIBUTE * challenger.tests)).findings
    finally:
        BuiltInExtractor.learners = learners
    return {
        leak.property: {
            "auc": leak.auc,
            "excess": leak.excess_auc_interval,
            "verdict": leak.verdict,
            "texts": leak.probe_records,
            "by round": {x.round: round(x.auc, 3) for x in leak.by_round},
            "alone": {
                name: round(roc_auc_score(leak.by_trial.truth, guesses), 3)
                for name, guesses in scores[index].items()
            },
        }
        for index, leak in enumerate(leaks)
    }


def members(scenario):
    """Return how well `fedmia` tells which texts a client trained on."""
    question = Question(GAMES["membership of the run"](), parse_attack("fedmia"))
    (answer,) = measure(live.Simulation(scenario.unstaged()).source("none"), [question]).answers
    return {x.metric: [x.score, x.interval, x.baseline] for x in answer.findings}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rank", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", nargs="+", default=["secrets", "members", "control"])
    given = parser.parse_args()
    torch.set_num_threads(1)
    budget._WORK = np.finfo(np.float32).max  # so that the probes answer every round
    live.simulation_plan, budget._SHADOWS = with_larger_probes, 8
    run_membership._MEMBERS = run_membership._OUTSIDERS = 400
    table = pd.read_csv(given.data)
    table["coin"] = np.random.default_rng(0).choice(["heads", "tails"], len(table))
    states = {}
    for part in given.parts:
        for rank in given.rank:
            started = time.process_time()
            own = {"lora": rank, "rounds": given.rounds, "seed": given.seed}
            scenario = prepare(Study(data=table, **SETTINGS, **own))
            if planted := part == "control":
                scenario = scenario.control(scenario.probes)
                scenario = replace(scenario, plan=replace(scenario.plan, rounds=2))
            if planted not in states:
                states[planted] = lower_states(scenario)
            found = (members if part == "members" else secrets)(on_top(scenario, states[planted]))
            seconds = round(time.process_time() - started)
            print(json.dumps({"part": part, "rank": rank, "seconds": seconds, **found}), flush=True)


if __name__ == "__main__":
    main()
