"""What the attacker's shadow gradients cost for one attribute, and for twelve.

Every attribute gets the same number of shadow batches. Needs LFWA+ in $FEDLPL_DATA_DIR.

    python experiments/speed/shadow_gradients.py
"""

import json
import statistics
import time

import numpy as np
import torch

from fedlpl import Study
from fedlpl.attacks.property.knowledge import Pool, Sampler
from fedlpl.defenses.turn import Step
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Simulation
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import messages

TWELVE = (
    "Pale_Skin,Attractive,Male,Young,White,Oval_Face,Heavy_Makeup,Big_Lips,Chubby,"
    "High_Cheekbones,Wavy_Hair,Bushy_Eyebrows"
)
REPEATS = 7
AT_ONCE = 9


def rehearsal(sensitive):
    """A function that makes one fold's shadow gradients for one round, as the attack does."""
    scenario = prepare(Study(data="lfwa", sensitive=sensitive, defense="none", clients=2))
    source, game = Simulation(scenario).source("none"), scenario.game
    knowledge, shadows = game.knowledge(source), game.shadow_plan(source).family.shadows
    trainer, sampler = Trainer(knowledge.protocol, scenario.device), Sampler(knowledge)
    weights, rng = trainer.network.weights.clone(), np.random.default_rng(0)
    steps = [Step(knowledge.batching.size, 1.0, torch.Generator(), {})]

    def timed():
        started = time.process_time()
        pool = Pool(knowledge, knowledge.auxiliary.folds[0], knowledge.budget.pool_size, rng)
        gradients = sampler.sample(weights, pool, {}).gradients
        batches = [
            pool.draw(index, 0, knowledge.prior).steps
            for index in range(len(scenario.game.secrets))
            for _ in range(shadows)
        ]
        for start in range(0, len(batches), AT_ONCE):
            some = batches[start : start + AT_ONCE]
            messages(trainer, weights, None, pool.records, some, steps * len(some), gradients)
        return time.process_time() - started

    return timed


def main():
    torch.set_num_threads(1)
    one, twelve = rehearsal(TWELVE.split(",")[0]), rehearsal(TWELVE)
    times = [
        statistics.median(side)
        for side in zip(*[(one(), twelve()) for _ in range(REPEATS)], strict=True)
    ]
    print(json.dumps({"one": times[0], "twelve": times[1], "ratio": times[1] / times[0]}))


if __name__ == "__main__":
    main()
