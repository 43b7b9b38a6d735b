"""Property inference, as `simulate` plays it, against a model that is held at one stage."""

from dataclasses import replace

import torch

from fedlpl.errors import RunError
from fedlpl.games.batches import BatchChallenger
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE
from fedlpl.metrics.leakage import References
from fedlpl.results.benchmark import Score
from fedlpl.results.simulation import Leakage
from fedlpl.sharing.view import RoundView
from fedlpl.training.observers import Observer
from fedlpl.workflows.bench.stage import Stage

MIN_ROUNDS = 100  # each message answers one yes-or-no question, which says little


def played(stage: Stage, trials: int) -> tuple[list[Score], list[str]]:
    """The scores, and why some properties have none."""
    protocol, weights = stage.clients.protocol, stage.probe.weights
    rounds = max(trials, MIN_ROUNDS)
    scenario = replace(stage.scenario, plan=replace(stage.scenario.plan, rounds=rounds))
    observer = Observer("aggregate" if stage.known.senders > 1 else "server")
    scan = BatchChallenger(scenario, protocol, stage.clients.schedule, observer)
    everyone = tuple(range(scenario.plan.clients))
    for number in range(1, rounds + 1):
        messages = torch.stack(stage.probe.training(everyone, number))
        scan.observe(RoundView(number, weights, everyone, messages, weights))
    found = scan.score(References(TESTS_PER_ATTRIBUTE * len(scenario.properties), 0.0, None))
    unscored = [
        f"{x.property} is not scored: {x.reason}" for x in scenario.unscored + found.unscored
    ]
    if not found.leakage:
        raise RunError("; ".join(unscored).replace("--rounds", "--trials"))
    scores = [metric(leak) for metric in (_auc, _gain) for leak in found.leakage]
    return scores, [line.replace("--rounds", "--trials") for line in unscored]


def _auc(leak: Leakage) -> Score:
    return Score(
        metric="auc",
        about=leak.property,
        score=leak.auc,
        baseline=leak.label_only_auc,
        baseline_name="labels only",
        excess_interval=leak.excess_auc_interval,
        verdict="leaks" if leak.excess_auc_interval[0] > 0 else "not shown",
        trials=leak.trials,
    )


def _gain(leak: Leakage) -> Score:
    return Score(
        metric="gain_bits",
        about=leak.property,
        score=leak.gain_bits,
        interval=leak.gain_interval,
        baseline=0.0,
        baseline_name="labels only",
        excess_interval=leak.gain_interval,
        verdict="leaks" if leak.gain_interval[0] > 0 else "not shown",
        trials=leak.trials,
    )
