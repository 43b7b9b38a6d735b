"""The model of a user's app, and a stand-in for the way that its clients train it."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.errors import InputError
from fedlpl.models.network import Network, Records
from fedlpl.models.own.trials import RECORDS, in_one_piece
from fedlpl.models.stages import Ending, stages_of
from fedlpl.preparation.own_model import raw_module
from fedlpl.results.simulation import CurvePoint
from fedlpl.sources.app.data import function_in, users_code
from fedlpl.sources.app.rounds import AppRun, Round
from fedlpl.training.surrogate import BATCH_SIZE, Epoch, SurrogateClient, added_noise, best_epoch

CPU = torch.device("cpu")
_STAND_INS = 10
_STAND_INS_FOR_TRIES = 3
_LARGEST_LOSS = 1e30  # also stands for one that is not a number


@dataclass(frozen=True)
class AppModel:
    """`raw` is as the app has it, and `readable` as the attacker's extractors take it."""

    raw: nn.Module
    readable: nn.Sequential
    ending: Ending
    classes: int

    def network(self, sent: Round) -> Network:
        network = Network(self.readable, CPU)
        stages_of(network.module)[0].body.load_state_dict(sent.state, strict=False)
        network.draw_from(torch.Generator().manual_seed(0))
        return network

    def curve_point(self, sent: Round, records: Records) -> CurvePoint:
        """Score the model as it was sent out, which is as the round before left it."""
        accuracy, loss = self.network(sent).evaluate(records)
        return CurvePoint(round=sent.number - 1, accuracy=accuracy, loss=min(_LARGEST_LOSS, loss))


@dataclass(frozen=True)
class Fit:
    """`agreement` is the cosine between the clients' first mean update and the stand-ins'."""

    surrogate: SurrogateClient
    scale: float
    agreement: float
    description: str


def open_model(spec: str, records: Records, run: AppRun) -> tuple[AppModel, Round]:
    """The model, checked against the trace and the attacker's records; and the first round."""
    sample, highest = records.subset(np.arange(RECORDS)), int(records.labels.max())
    doing = f"running it on inputs of shape {list(sample.inputs.shape)}"
    try:
        raw = copy.deepcopy(raw_module(spec, tuple(sample.inputs.shape[1:]), highest + 1))
        with users_code(doing, "give the app's model, and encode --data as the app does"):
            outputs = raw.float().cpu().eval()(sample.inputs.clone())  # which builds lazy layers
            classes = max(outputs[0].numel(), 2) if torch.is_tensor(outputs) else highest + 1
            readable, ending = in_one_piece(raw, sample, classes)
    except InputError as error:
        raise InputError(f"--model {spec}: {fault}" for fault in error.problems) from error
    if (first := next(run.rounds(raw), None)) is None:
        raise InputError("no update in the trace is finite; lower the app's learning rate")
    if highest >= classes:
        raise InputError(
            f"--data has the label {highest}, but the model tells {classes} classes; number them "
            "from 0, as the app does"
        )
    # Shadows are given only the weights, and a buffer may be a constant that the app drew or set.
    for module in (raw, stages_of(readable)[0].body):
        module.load_state_dict(first.state, strict=False)
    return AppModel(raw, readable, ending, classes), first


def fit(
    model: AppModel,
    train: str | None,
    first: Round,
    records: Records,
    size: int,
    stretch: float,
    rng: np.random.Generator,
) -> Fit:
    """On the first round, where all clients still pull one way, and with no use of the truth."""
    clients = [
        records.subset(rng.choice(len(records), size, replace=size > len(records)))
        for _ in range(_STAND_INS)
    ]
    if train is None:
        with users_code("training --model", "pass the app's own training with --train"):
            surrogate = SurrogateClient(model.raw, Epoch(model.ending), stretch)
            surrogate = best_epoch(
                surrogate,
                model.ending,
                first.weights,
                first.updates,
                clients[:_STAND_INS_FOR_TRIES],
            )
        description = f"{surrogate.training}, the best match of those tried"
    else:
        guarded = users_code(f"--train {train}", "it must take a model, inputs and labels")
        surrogate = SurrogateClient(model.raw, guarded(function_in(train, "--train")), stretch)
        description = train
    each = surrogate.updates(first.weights, clients)
    if not (ours := each.mean(dim=0)).any():
        raise InputError(f"--train {train} left the model as it was; train it in place")
    if noise := added_noise(first.updates, each):
        description += f", with noise of deviation {noise:.2g} as in the updates"
    network = model.network(first)
    gradient = sum(network.gradient(network.loss(c)) for c in clients) / (_STAND_INS * BATCH_SIZE)
    assert isinstance(gradient, Tensor)
    scale = float(ours.norm() / (gradient.norm() + 1e-30))
    agreement = _agreement(network.unflatten(ours), network.unflatten(first.updates.mean(dim=0)))
    return Fit(replace(surrogate, noise=noise), scale, agreement, description)


def _agreement(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """In the first layer that moves, which is where another encoding of the inputs shows."""
    pairs = [(a.flatten(), b.flatten()) for a, b in zip(ours, theirs, strict=True) if a.dim() > 1]
    first = next((pair for pair in pairs if pair[1].any()), None)
    return float(torch.cosine_similarity(*first, dim=0, eps=1e-30)) if first else 0.0
