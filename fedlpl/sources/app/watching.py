"""Watches `--train` at work, to learn what its loss asks of the model's outputs."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.metrics.judge import GOOD_AGREEMENT
from fedlpl.models.app_losses import FittedLoss, PositionLoss
from fedlpl.models.network import Loss, Records
from fedlpl.models.stages import Ending
from fedlpl.sources.app.calling import Calling, packed
from fedlpl.sources.app.rounds import Round
from fedlpl.training.surrogate import SurrogateClient

_CLIENTS = 48  # that are watched, over all rounds
_RECORDS = 64  # at each
_MAX_SEEN, _MAX_VALUES = 256, 2**24  # records at one client, and outputs at all


@dataclass(frozen=True)
class Errors:
    """Some records, the model's outputs on them in training, and the loss's slope in those."""

    records: Records
    outputs: Tensor
    slopes: Tensor

    def agreement(self, loss: Loss) -> float:
        """Return the cosine between these slopes and the loss's."""
        outputs = self.outputs.clone().requires_grad_()
        total = loss.total(outputs, self.records.labels, self.records.targets)
        (slopes,) = torch.autograd.grad(total, outputs)
        return float(torch.cosine_similarity(slopes.flatten(), self.slopes.flatten(), 0, 1e-30))


def as_trained(records: Records, errors: Errors | None) -> tuple[Records, str | None]:
    """Return the records with the loss that is nearest to the training's, and any doubt of it."""
    loss, known = records.loss, not isinstance(records.loss, FittedLoss)
    if known and (errors is None or errors.agreement(loss) >= GOOD_AGREEMENT):
        return records, None
    if errors is None:
        return records, (
            "the clients' loss is not known, so only what the attacker learns from the shadows "
            "applies; have --train call the whole model on its inputs, so that it can be watched"
        )
    if not isinstance(loss, PositionLoss):  # whose outputs are too many to fit a loss to
        assert errors.records.targets is not None
        commonest = int(records.labels.mode().values)
        fitted = FittedLoss.of(errors.outputs, errors.records.targets, errors.slopes, commonest)
        loss = max(fitted, loss, key=errors.agreement)
    return replace(records, loss=loss), (
        "the attacker only approximates the clients' loss, with gradients that agree with those of "
        f"--train to a cosine of {errors.agreement(loss):.2f}"
    )


def watched(
    client: SurrogateClient,
    calling: Calling,
    ending: Ending,
    records: Records,
    rounds: Sequence[Round],
) -> Errors | None:
    """Train some clients of these records at these rounds' weights, and return their errors.

    There are none if the training never calls the whole model on inputs as `--data` has them.
    """
    rng, seen = np.random.default_rng(0), list[tuple[Tensor, Tensor, Tensor]]()

    def training(rows: Tensor, model: nn.Module, own: Records) -> list[Tensor]:
        start, known = len(seen), own.inputs.flatten(1).float()

        def watch(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any], out: Any) -> None:
            if sum(len(each[0]) for each in seen[start:]) >= _MAX_SEEN:
                return
            with suppress(LookupError, TypeError, ValueError, RuntimeError, StopIteration):
                inputs = _inputs(calling, args, named)
                # The nearest, since the training may add noise to its inputs.
                whose = rows[torch.cdist(inputs, known).argmin(dim=1)]
                given = out if calling.output is None else out[calling.output]
                given.register_hook(partial(note, whose, given.detach().clone()))

        model.register_forward_hook(watch, with_kwargs=True)
        return list(client.training(model, own))

    def note(whose: Tensor, given: Tensor, slopes: Tensor) -> None:
        with torch.enable_grad():
            outputs = ending(given.requires_grad_(), len(whose))
            (stretch,) = torch.autograd.grad(outputs.sum(), given)
        # A batch's loss is taken to be a mean.
        slopes = (slopes.detach() * len(whose) / stretch).nan_to_num(0, 0, 0)
        seen.append((whose, outputs.detach().float(), slopes.reshape(len(whose), -1).float()))

    for seed, sent in zip(range(_CLIENTS), itertools.cycle(rounds)):
        if sum(each[1].numel() for each in seen) >= _MAX_VALUES:
            break
        rows = rng.permutation(len(records))[:_RECORDS]
        watching = replace(client, training=partial(training, torch.from_numpy(rows)))
        watching.reply(sent.weights, sent.statistics, records.subset(rows), seed)
    if not (seen := [x for x in seen if x[1].isfinite().all() and x[2].any()]):
        return None
    whose, outputs, slopes = map(torch.cat, zip(*seen, strict=True))
    return Errors(records.subset(whose.numpy()), outputs, slopes)


def _inputs(calling: Calling, args: tuple[Any, ...], named: Mapping[str, Any]) -> Tensor:
    """Return what the model was called with, as a row for each record."""
    given = args[0] if args else named if calling.fields else next(iter(named.values()))
    if calling.fields:
        keys = [key for key, _, _ in calling.fields]
        whole = (
            given
            if isinstance(given, Mapping)
            else {**dict(zip(keys, args, strict=False)), **named}
        )
        given = {key: whole[key] for key in keys}
    return packed(given)[0].flatten(1).float()
