"""Infers how an app's clients train, from its first round, and says how well that imitates them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.words import listed
from fedlpl.config.attack import AttackSettings
from fedlpl.config.optimizers import Adam, AdamW, Momentum, Optimizer, parse_optimizer
from fedlpl.errors import InputError
from fedlpl.models.network import Records
from fedlpl.models.stack import stack_of
from fedlpl.runtime.gauges import stepwise
from fedlpl.sources.app.data import OwnRows, own_training, users_code
from fedlpl.sources.app.likeness import Likeness, is_noise
from fedlpl.sources.app.model import AppModel
from fedlpl.sources.app.rounds import Rounds
from fedlpl.sources.app.run import AppRun
from fedlpl.sources.budget import ImitationBudget
from fedlpl.training.surrogate import BATCH_SIZE, LocalTraining, SurrogateClient, Training

_FIRST_RATE = 0.03  # for SGD
_REFINEMENTS = 5
_HEAVY_STAND_INS = 6  # that a search can afford
_MAX_STACKED = 2**18  # weights; with more, a step is all arithmetic
_EPOCHS = (2, 3, 5, 10, 20)
_BATCH_SIZES = (16, 64, 8, 128, None)
_MAX_LABELS_TO_WEIGH = 4
# A plainer recipe stands, unless another lowers its misfit by this share and by this much.
_BETTER, _NOTICEABLY = 0.8, 0.15
_GROSSLY = 1.5
_ENOUGH_CLIENTS = 8
_FITS = 0.75  # a misfit that bears the app's config out
_IN_A_CONFIG = {
    "rate": r"(client|local)?(lr|learningrate)",
    "epochs": r"(num|n)?(local|client)?epochs?",
    "batch_size": r"(train|local|client)?batch(size)?",
    "steps": r"(num|max)?localsteps",
    "prox": r"(proximal)?mu",
    "momentum": r"momentum",
}


@dataclass(frozen=True)
class Imitation:
    """`agreement` is the cosine between the clients' first mean update and the stand-ins'.

    `length` is how many times as long the real updates are, and `scale` an update over a gradient.
    If `noisy`, updates are mostly noise. `scatter` is the stand-ins' variance over the real one.
    A perfect imitation's agreement would be about `attainable`. The clients' loss is one
    `of_predictions`, unless they train layers that those do not depend on, or there are fewer
    outputs than classes.
    """

    surrogate: SurrogateClient
    scale: float
    agreement: float
    length: float
    steps: int
    noisy: bool
    description: str
    scatter: float
    attainable: float
    of_predictions: bool


def imitate(
    given: AttackSettings,
    model: AppModel,
    rounds: Rounds,
    own: OwnRows,
    stand_ins: Sequence[Records],
    budget: ImitationBudget,
    run: AppRun,
) -> Imitation:
    """`stand_ins` are like some real clients in size and labels. No secret is used."""
    plain = LocalTraining(model.outputs, Optimizer(), _FIRST_RATE)
    surrogate = SurrogateClient(
        model.raw, plain, rounds.shared, rounds.statistics, model.local, budget.stretch
    )
    parameters = [model.raw.get_parameter(name) for name in rounds.shared]
    likeness = Likeness(rounds.first, parameters, summed=run.secure == "mean")
    differences = not rounds.channels[0].holds_weights
    if given.train:
        surrogate = replace(surrogate, training=_own_training(given, model, own, rounds))
        description, steps = Path(given.train).name, plain.steps_for(budget.records)
    else:
        # The user's own training is handed all on the CPU, and moves it as their app does.
        surrogate = replace(surrogate, device=model.device, frozen=model.frozen)
        remedy = "pass the app's own training with --train"
        with users_code("training --model", remedy, given.examples):
            if len(rounds.first.weights) <= _MAX_STACKED:
                stack = stack_of(model.network(rounds.first), own.records)
                surrogate = surrogate.stacked(stack, rounds.first.weights, stand_ins[:2])
            some = stand_ins[: _HEAVY_STAND_INS if budget.heavy else None]
            search = _Search(surrogate, likeness, some, budget, model.labels, differences)
            surrogate, source = search.best(_flagged(given), _hinted(run.settings))
        found = _local(surrogate)
        description, steps = f"{_described(found)}, {source}", found.steps_for(budget.records)
    first = rounds.first
    if not (ours := surrogate.updates(first.weights, stand_ins)).any():
        raise InputError(f"--train {given.train} left the model as it was; train it in place")
    if given.train and differences:
        gain = likeness.factor(ours)  # a gradient is an update over the learning rate
        surrogate, ours = replace(surrogate, gain=gain), gain * ours
    if noise := likeness.added_noise(ours):
        description += f", with noise of deviation {noise:.2g} as in the updates"
    elif not given.train and run.secure != "mean":
        _check_reach(ours, rounds, parameters)
    gradient = model.gradient(first, own.records) * budget.typical / BATCH_SIZE
    scale = max(likeness.along(ours, gradient), 1e-12)
    length = likeness.length(ours, noise)
    twins = [stand_ins[0]] * 2  # the user's own training may add its noise itself
    noisy = bool(noise or (given.train and is_noise(ours, surrogate.updates(first.weights, twins))))
    surrogate = replace(surrogate, noise=noise)
    beyond = given.train and _beyond(gradient[None], rounds, parameters)
    return Imitation(
        surrogate=surrogate,
        scale=scale,
        agreement=likeness.agreement(ours),
        length=length,
        steps=steps,
        noisy=noisy,
        description=description,
        scatter=likeness.scatter(ours),
        attainable=likeness.attainable(ours),
        of_predictions=(noisy or not beyond) and not model.calling.padding,
    )


def usual_batch(given: AttackSettings, run: AppRun) -> int:
    """Return the batch size that the flags or the app's config name, or else the commonest."""
    return int(told_recipe(given, run).get("batch_size", BATCH_SIZE))


def told_recipe(given: AttackSettings, run: AppRun) -> dict[str, Any]:
    """Return the fields of a `LocalTraining` that the flags name, or else the app's config."""
    return _beside(flagged := _flagged(given), _hinted(run.settings)) | flagged


def _beside(flagged: dict[str, Any], hinted: dict[str, Any]) -> dict[str, Any]:
    """Return the hints, less any on the number of steps if a flag gives that."""
    told = {"epochs", "steps"} if flagged.keys() & {"epochs", "steps"} else set()
    return {name: x for name, x in hinted.items() if name not in told}


@dataclass(frozen=True)
class _Tried:
    """A recipe that was tried, and how far its updates are from the real clients'."""

    surrogate: SurrogateClient
    misfit: float
    needs_noise: bool = False

    @property
    def training(self) -> LocalTraining:
        return _local(self.surrogate)


class _Search:
    """Changes one part of the recipe at a time, and fits the rate to each try."""

    def __init__(
        self,
        start: SurrogateClient,
        likeness: Likeness,
        stand_ins: Sequence[Records],
        budget: ImitationBudget,
        labels: int,
        differences: bool,
    ) -> None:
        self._start, self._likeness, self._stand_ins = start, likeness, stand_ins
        self._budget, self._labels = budget, labels
        self._differences = differences
        self._left = budget.updates_to_search  # of one pass in usual batches

    def best(self, flagged: dict[str, Any], hinted: dict[str, Any]) -> tuple[SurrogateClient, str]:
        hinted = _beside(flagged, hinted)
        found, source = self._search(hinted | flagged), "from the app's config"
        if hinted.keys() <= flagged.keys():
            source = ""
        elif found.misfit > _FITS and self._beats(free := self._search(flagged), found):
            found, source, hinted = free, "", {}
        told = [*(["as given"] * bool(flagged)), *([source] * bool(source))]
        rest = "and otherwise " * bool(told) + "the best match of those tried"
        return found.surrogate, ", ".join([*told, rest])

    def _search(self, fixed: dict[str, Any]) -> _Tried:
        self._fixed = fixed
        best = self._try(self._start.trained_by(**fixed), first=True)
        if self._differences and not fixed.keys() & {"optimizer", "epochs", "steps", "batch_size"}:
            # One step on all the records, at a rate of about 1, is a gradient.
            gradient = self._try(self._start.trained_by(**{"rate": 1.0, **fixed}, batch_size=None))
            best = (
                best
                if self._beats(best, gradient) or abs(gradient.training.rate - 1) > 0.3
                else gradient
            )
        # Which way the labels pull shows first, then the kind of step, and their number least.
        parts = self._optimizers, self._samplers, self._epochs, self._batch_sizes
        for part in stepwise(parts, len(parts), 0.8):
            best = part(best)
        return self._optimizers(best) if best.training.epochs > 1 else best

    def _optimizers(self, best: _Tried) -> _Tried:
        kinds = () if "optimizer" in self._fixed else (Optimizer(), Adam(), Momentum())
        for kind in (x for x in kinds if x != best.training.optimizer):
            best = self._better(best, best, optimizer=kind)
        return best

    def _samplers(self, best: _Tried) -> _Tried:
        if not self._stand_ins[0].loss.of_classes:
            return best
        counts = torch.cat([x.labels for x in self._stand_ins]).bincount(minlength=self._labels)
        if counts.max() > 2 * counts[counts > 0].min():
            best = self._better(best, best, sampler=tuple((1 / counts.clamp(min=1)).tolist()))
        for label in range(1, self._labels if self._labels <= _MAX_LABELS_TO_WEIGH else 0):
            for factor in (3, 1 / 3, 1.5, 1 / 1.5):
                before = None
                while best is not before and (best.training.sampler or factor in (3, 1 / 3)):
                    weights = list(best.training.sampler or [1.0] * self._labels)
                    weights[label] *= factor
                    before, best = best, self._better(best, best, sampler=tuple(weights))
        return best

    def _epochs(self, best: _Tried) -> _Tried:
        if self._fixed.keys() & {"epochs", "steps"} or self._is_unbeatable(best):
            return best
        last = best
        for epochs in _EPOCHS:
            before, last = last, self._changed(last, epochs=epochs)
            best = last if self._beats(last, best) else best
            if last.misfit > before.misfit and before is not best:
                break
        one_step = best.training.epochs == 1 and self._likeness.knows_spread
        return self._better(best, best, steps=1) if one_step else best

    def _batch_sizes(self, best: _Tried) -> _Tried:
        start = best
        for size in (
            _BATCH_SIZES if self._likeness.knows_spread and "batch_size" not in self._fixed else ()
        ):
            if (size or 0) < self._budget.records:
                best = self._better(best, start, batch_size=size)
        return best

    def _better(self, best: _Tried, start: _Tried, **changes: Any) -> _Tried:
        if self._is_unbeatable(best):
            return best
        return tried if self._beats(tried := self._changed(start, **changes), best) else best

    def _is_unbeatable(self, best: _Tried) -> bool:
        """Say whether even a recipe that fitted perfectly would not be noticeably better."""
        return not (best.needs_noise or self._beats(replace(best, misfit=0.0), best))

    def _beats(self, new: _Tried, old: _Tried) -> bool:
        """Few clients, or layers that each draws for itself, make every comparison much rougher."""
        if new.needs_noise != old.needs_noise:  # noise explains anything, Adam's steps too
            return old.misfit > _FITS if new.needs_noise else new.misfit < _FITS
        rough = len(self._start.local) > 1 or self._likeness.clients < _ENOUGH_CLIENTS
        margin = _NOTICEABLY * (3 if rough else 1)
        if new.training.epochs != old.training.epochs and not self._likeness.knows_spread:
            margin = _GROSSLY
        return new.misfit < min(_BETTER * old.misfit, old.misfit - margin)

    def _changed(self, start: _Tried, **changes: Any) -> _Tried:
        """Start from the rate that would go as far."""
        old, new = start.training, replace(start.training, **changes)
        if self._cost(new) > self._left:
            return _Tried(start.surrogate, math.inf)
        if "rate" not in self._fixed:
            far = [x.optimizer.step_scale * x.steps_for(self._budget.records) for x in (old, new)]
            changes["rate"] = old.rate * far[0] / far[1]
        return self._try(start.surrogate.trained_by(**changes))

    def _try(self, surrogate: SurrogateClient, first: bool = False) -> _Tried:
        tries = []
        for _ in range(1 if "rate" in self._fixed else _REFINEMENTS + 2 * first):
            training = _local(surrogate)
            ours = surrogate.updates(self._likeness.weights, self._stand_ins)
            self._left -= self._cost(training)
            off = abs(math.log(factor := self._likeness.factor(ours)))
            noisy = bool(self._likeness.added_noise(ours))
            tries.append((off, _Tried(surrogate, self._likeness.misfit(ours), noisy)))
            if off < 0.04:
                break
            rate = training.rate * min(max(factor, 0.1), 10)
            surrogate = surrogate.trained_by(rate=float(f"{rate:.2g}"))
        return min(tries, key=lambda tried: tried[0])[1]

    def _cost(self, training: LocalTraining) -> float:
        passes = training.steps_for(self._budget.records) / math.ceil(
            self._budget.records / BATCH_SIZE
        )
        return len(self._stand_ins) * max(passes, training.epochs)


def _beyond(ours: Tensor, rounds: Rounds, parameters: Sequence[Tensor]) -> list[str]:
    """Return the tensors that real updates move, and none of ours does."""
    real, own = (x.split([p.numel() for p in parameters], 1) for x in (rounds.first.updates, ours))
    each = zip(rounds.shared, real, own, strict=True)
    return [name for name, x, y in each if x.any() and not y.any()]


def _check_reach(ours: Tensor, rounds: Rounds, parameters: Sequence[Tensor]) -> None:
    """Refuse an app that trains layers which no loss on the model's predictions would."""
    if beyond := _beyond(ours, rounds, parameters):
        raise InputError(
            f"the clients train {listed(beyond, 3)}, on which the model's predictions do not "
            "depend, so their loss is of another kind, as an autoencoder's is; pass the app's "
            "training with --train"
        )


def _local(surrogate: SurrogateClient) -> LocalTraining:
    assert isinstance(surrogate.training, LocalTraining)
    return surrogate.training


def _flagged(given: AttackSettings) -> dict[str, Any]:
    told = {
        "optimizer": given.optimizer and parse_optimizer(given.optimizer),
        "rate": given.learning_rate,
        "epochs": given.local_epochs,
        "steps": given.local_steps,
        "batch_size": given.batch_size,
        "prox": given.prox,
    }
    return {name: value for name, value in told.items() if value is not None}


def _hinted(config: Mapping[str, float]) -> dict[str, Any]:
    """
    >>> _hinted({"lr": 0.1, "local-epochs": 2.0, "server-lr": 1.0, "batch_size": -1.0})
    {'rate': 0.1, 'epochs': 2}
    """
    found: dict[str, Any] = {
        name: value if name in ("rate", "prox", "momentum") else math.ceil(value)
        for key, value in config.items()
        for name, pattern in _IN_A_CONFIG.items()
        if 0 < value <= 1e4 and re.fullmatch(pattern, re.sub(r"[-_ ]|.*\.", "", key.lower()))
    }
    if (momentum := found.pop("momentum", 1)) < 1:
        found["optimizer"] = Momentum(momentum=momentum)
    return found


def _described(training: LocalTraining) -> str:
    optimizer, count = training.optimizer, training.steps or training.epochs
    kinds = {Optimizer: "SGD", Adam: "Adam", AdamW: "AdamW"}
    name = kinds.get(type(optimizer)) or f"SGD with momentum {getattr(optimizer, 'momentum', 0):g}"
    unit = "step" if training.steps else "epoch"
    words = f"{count} {unit}s" if count > 1 else f"one {unit}"
    words += f" of {name} at a rate of {training.rate:.2g}"
    words += f" in batches of {training.batch_size}" if training.batch_size else " in one batch"
    if sampler := training.sampler:
        odds = ":".join(f"{x / min(sampler):.2g}" for x in sampler)
        few = len(sampler) <= _MAX_LABELS_TO_WEIGH
        words += f", drawn with the labels weighted {odds if few else 'to balance them'}"
    return words + f", with a proximal weight of {training.prox:g}" * bool(training.prox)


def _own_training(given: AttackSettings, model: AppModel, own: OwnRows, rounds: Rounds) -> Training:
    """If the function returns the other arrays that a reply holds, the attacker reads them too."""
    train = own_training(given, own.rows)
    sample = own.records.subset(np.arange(min(BATCH_SIZE, len(own.records))))
    trial = SurrogateClient(model.raw, train, rounds.shared)
    returned = len(trial.reply(rounds.first.weights, None, sample, 0).beside)
    if not returned or returned != sum(array.size for array in rounds.others.values()):
        return lambda module, records: train(module, records)[:0]
    rounds.read_others()
    return train
