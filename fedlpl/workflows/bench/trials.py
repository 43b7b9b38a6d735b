"""A worker's job: some trials of one attack under one condition, attacked and then scored."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlpl.attacks.base import Attack, Guess, Intercept
from fedlpl.attacks.labels import rounded
from fedlpl.attacks.membership import by_loss
from fedlpl.attacks.reconstruction.blind import blind_guesses
from fedlpl.common.arrays import Bools, Floats
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.properties import parse_property
from fedlpl.errors import RunError
from fedlpl.metrics.means import Trial
from fedlpl.metrics.membership import CHANCE, ENOUGH_OUTSIDERS, membership
from fedlpl.modalities.recovery import label_accuracy, paired, recovery
from fedlpl.modalities.spaces import Table
from fedlpl.preparation.prepare import prepare
from fedlpl.results.base import Part
from fedlpl.results.benchmark import Pairs, Score
from fedlpl.runtime.devices import device_memory
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.runtime.threads import single_threaded
from fedlpl.workflows.bench import properties
from fedlpl.workflows.bench.examples import example_pairs
from fedlpl.workflows.bench.stage import Checkpoint, Sent, Stage, staged

_MIN_OUTSIDERS = 500  # in a trial of membership


@dataclass(frozen=True)
class AttackTask:
    study: Study
    data: int
    attack: Attack
    trials: range
    checkpoint: Checkpoint | None


class Findings(Part):
    """`scores` are for an attack that has no trials of this kind."""

    trials: list[Trial] = Field(default_factory=list)
    scores: list[Score] = Field(default_factory=list)
    notices: list[str] = Field(default_factory=list)
    pairs: Pairs | None = None
    seconds: float = 0.0


def trained(datasets: Sequence[Dataset], job: tuple[Study, int]) -> Checkpoint:
    with single_threaded(), device_memory():
        return Checkpoint.after_training(prepare(job[0], dataset=datasets[job[1]]))


def attacked(datasets: Sequence[Dataset], job: AttackTask) -> Findings:
    started, scenario = time.process_time(), prepare(job.study, dataset=datasets[job.data])
    # A column can be recovered even if it is too rare to play a game for.
    rare = [parse_property(each.property, scenario.dataset) for each in scenario.unscored]
    secrets = [column for about in (*scenario.properties, *rare) for column in about.columns]
    if job.attack.finds != "property":
        scenario = scenario.unstaged()
    staging = staged(scenario, job.attack, job.checkpoint, job.trials.stop)
    with single_threaded(), device_memory(), staging as stage:
        if job.attack.finds == "property":
            scores, notices = properties.played(stage, len(job.trials))
            found = Findings(scores=scores, notices=notices)
        elif job.attack.finds == "records":
            found = _records(stage, job, secrets)
        else:
            found = (_labels if job.attack.finds == "labels" else _members)(stage, job)
    return found.model_copy(update={"seconds": time.process_time() - started})


def _guesses(
    stage: Stage,
    job: AttackTask,
    failed: list[Trial],
    shape: tuple[int, ...] | None,
    intercept: Callable[[Intercept, Sent, int], Intercept] = lambda seen, sent, trial: seen,
) -> Iterator[tuple[int, Sent, Guess]]:
    """Of the trials that finish. The others are added to `failed`."""
    for trial in job.trials:
        sent = stage.sent(trial)
        generator = torch_rng(stage.known.seed, "attack", trial, device=stage.known.device)
        seen = intercept(Intercept(sent.message, generator), sent, trial)
        try:
            if not sent.message.isfinite().all():
                raise RunError("the client diverged: its message is not finite")
            yield trial, sent, _checked(job.attack.guess(seen, stage.known), shape, sent.message)
        except RunError as error:
            failed.append(Trial(failure=str(error)))


def _checked(guess: Guess, shape: tuple[int, ...] | None, message: Tensor) -> Guess:
    """More guesses than records would win by assignment alone."""
    values: object = guess.values
    if not isinstance(values, Tensor):
        raise RunError(f"the attack returned {type(values).__name__}; return a tensor")
    if shape and values.shape != shape:
        raise RunError(f"the attack returned the shape {list(values.shape)}; return {list(shape)}")
    if not values.isfinite().all():
        raise RunError("the attack diverged: its guess is not finite")
    return replace(guess, values=values.detach().to(message))


def _records(stage: Stage, job: AttackTask, secrets: Sequence[str]) -> Findings:
    known, scenario, trials, pairs = stage.known, stage.scenario, list[Trial](), None
    space, inputs = known.space, scenario.inputs if isinstance(known.space, Table) else ()
    columns = {name: inputs.index(name) for name in secrets if name in inputs}
    for trial, sent, guess in _guesses(stage, job, trials, (known.records, *space.shape)):
        true = scenario.records.take(sent.rows, known.device).inputs
        blind = blind_guesses(known, torch_rng(known.seed, "blind", trial, device=known.device))
        ours = paired(space, true, guess)
        theirs = {
            name: recovery(space, paired(space, true, x), columns) for name, x in blind.items()
        }
        trials.append(Trial(scores=recovery(space, ours, columns), blind=theirs))
        if pairs is None and job.trials.start == 0:
            pairs = example_pairs(space, scenario.encoding, ours)
    notices = [
        f"{name} is not an input of the model, so no recovered record holds it"
        for name in dict.fromkeys(secrets)
        if name not in columns
    ]
    return Findings(trials=trials, pairs=pairs, notices=notices)


def _labels(stage: Stage, job: AttackTask) -> Findings:
    known, trials = stage.known, list[Trial]()
    own = torch.bincount(known.own.labels, minlength=known.classes)
    usual = rounded(own / own.sum(), known.records)
    for _, sent, guess in _guesses(stage, job, trials, (known.classes,)):
        true = torch.bincount(stage.scenario.records.labels[sent.rows], minlength=known.classes)
        ours, theirs = (
            {"label_accuracy": label_accuracy(true, x.cpu())} for x in (guess.values, usual)
        )
        trials.append(Trial(scores=ours, blind={"usual counts": theirs}))
    return Findings(trials=trials)


def _members(stage: Stage, job: AttackTask) -> Findings:
    scenario, known, trials = stage.scenario, stage.known, list[Trial]()
    wanted = max(_MIN_OUTSIDERS, math.ceil(ENOUGH_OUTSIDERS / len(job.trials)))
    # Non-members must be like members, so they are the same clients' other records.
    alike = scenario.iid and scenario.dataset.person is None
    members: dict[int, Bools] = {}
    losses: dict[int, Floats] = {}

    def with_suspects(seen: Intercept, sent: Sent, trial: int) -> Intercept:
        rng = numpy_rng(known.seed, "suspects", trial)
        held = np.concatenate([scenario.partitions[client] for client in sent.senders])
        others = np.setdiff1d(scenario.split.training if alike else held, sent.rows)
        if not len(others):
            raise RunError("every record lies behind the message; lower --batch-size")
        rows = rng.permutation(np.union1d(sent.rows, rng.permutation(others)[:wanted]))
        suspects = scenario.records.take(rows, known.device)
        members[trial] = np.isin(rows, sent.rows)
        losses[trial] = by_loss(suspects, known).cpu().numpy()
        return replace(seen, suspects=suspects)

    guesses = _guesses(stage, job, trials, None, with_suspects)
    if not (scores := {trial: guess.values.cpu().numpy() for trial, _, guess in guesses}):
        return Findings(trials=trials)
    truth = [members[trial] for trial in scores]
    ours = membership(list(scores.values()), truth)
    theirs = membership([losses[trial] for trial in scores], truth)
    trials += [
        Trial(scores=own, blind={"chance": CHANCE, "the model's loss": blind})
        for own, blind in zip(ours, theirs, strict=True)
    ]
    notices = [
        f"membership has too few non-members to measure {metric}; raise --trials"
        for metric in CHANCE
        if metric not in ours[0]
    ]
    return Findings(trials=trials, notices=notices)
