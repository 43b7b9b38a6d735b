"""How many records of each class lie behind a gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.subspace import SubspaceTest
from fedlpl.modalities.spaces import Table
from fedlpl.models.network import SquaredLoss

_SHADOWS = 400
_FIRST_SHADOWS = 32
_GOOD_ENOUGH = 0.995
_RECORDS_FOR_THE_MEAN = 1000
_MAX_FEATURES = 2**15
_RIDGES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e3)  # of the kernel's largest eigenvalue

# From [message, the last of its coordinates] to the share of each class.
Estimator = Callable[[Tensor], Tensor]


class LabelInference(MessageAttack):
    """The attack that counts the records of each class behind a message.

    From the last bias's gradient, or by regression on shadow messages if that does better.
    Under regression, records that can be found exactly give their own targets.
    """

    finds = "labels"

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        counts, exact = label_counts(seen.message, known), _solved_labels(seen, known)
        if not len(exact):
            return Guess(counts)
        found = torch.bincount(exact, minlength=known.classes)
        return Guess(found + rounded(counts / known.records, known.records - len(exact)))


def _solved_labels(seen: Intercept, known: MessageKnowledge) -> Tensor:
    """Return the bins of the records that the subspace test finds under regression.

    The last bias shows only the mean residual, but a record's weight in the message is its own.
    """
    loss, table, none = known.own.loss, known.space, seen.message.new_zeros(0)
    if not (isinstance(loss, SquaredLoss) and isinstance(table, Table)):
        return none
    # Weights are residuals only in one gradient of a known scale, which an app's update is not.
    clipped = known.recipe.record_clip or known.recipe.message_clip
    if known.steps > 1 or clipped or known.protocol.surrogate:
        return none
    subspace = SubspaceTest(known.client, table, seen.message, known.records)
    if subspace.applies:
        subspace.run(known.sample(_RECORDS_FOR_THE_MEAN).inputs, known.classes, seen.generator)
    if not subspace.labels:
        return none
    outputs = known.client.model(subspace.records[subspace.explained])[:, 0]
    assumed = outputs - loss.means.to(outputs)[subspace.labels]
    residuals = assumed * outputs.new_tensor(subspace.weights) * known.records
    return loss.labels((outputs - residuals)[:, None])


def label_counts(message: Tensor, known: MessageKnowledge) -> Tensor:
    """Return how many records of each class seem to lie behind a message."""
    return rounded(known.once(_estimator)(message[None, -_MAX_FEATURES:])[0], known.records)


def recovered_labels(message: Tensor, known: MessageKnowledge) -> Tensor:
    """Return the labels that seem to lie behind a message: one for each record, sorted."""
    classes = torch.arange(known.classes, device=message.device)
    return classes.repeat_interleave(label_counts(message, known))


def rounded(shares: Tensor, total: int) -> Tensor:
    """Return the nearest whole counts with this total.

    >>> rounded(torch.tensor([0.65, -0.2, 0.55]), 4).tolist()
    [2, 0, 2]
    """
    left = shares[:, None] * total - torch.arange(total, device=shares.device)
    return torch.bincount(left.flatten().topk(total).indices // total, minlength=len(shares))


def _estimator(known: MessageKnowledge) -> Estimator:
    """Return the method that does best on the attacker's own defended messages."""
    formula, size = _formula(known), known.batch_size * known.steps
    first = known.affordable(_FIRST_SHADOWS)
    messages, shares = _shadows(known, range(first))
    if formula and _overlap(formula(messages), shares, size) >= _GOOD_ENOUGH:
        return formula
    more = _shadows(known, range(first, known.affordable(_SHADOWS)))
    messages, shares = torch.cat([messages, more[0]]), torch.cat([shares, more[1]])
    last_layer = sum(weight.numel() for weight in known.network.parameters[-2:])
    tried = [(formula, formula(messages))] if formula else []
    tried += [_ridge(messages, shares, width) for width in (last_layer, _MAX_FEATURES)]
    return max(tried, key=lambda pair: _overlap(pair[1], shares, size))[0]


def _shadows(known: MessageKnowledge, numbers: range) -> tuple[Tensor, Tensor]:
    messages, shares = [], []
    for message, records in known.shadows(numbers):
        messages.append(message[-_MAX_FEATURES:].clone())
        shares.append(torch.bincount(records.labels, minlength=known.classes) / len(records))
    return torch.stack(messages), torch.stack(shares)


def _formula(known: MessageKnowledge) -> Estimator | None:
    """The last bias's gradient is the mean prediction less the share of each class."""
    shape = known.network.parameters[-1].shape
    one_logit = shape == (1,) and known.classes == 2
    if not known.own.loss.is_plain or (shape != (known.classes,) and not one_logit):
        return None
    # One record's label is the only negative entry, whatever is predicted (Zhao et al., 2020).
    usual = torch.zeros(known.classes, device=known.device)
    if known.records > 1:
        with torch.no_grad():
            logits = known.client.model(known.sample(_RECORDS_FOR_THE_MEAN).inputs)
        usual = logits.softmax(dim=1).mean(dim=0)
    if one_logit:
        return lambda messages: usual - torch.stack([-messages[:, -1], messages[:, -1]], dim=1)
    return lambda messages: usual - messages[:, -known.classes :]


def _ridge(messages: Tensor, shares: Tensor, width: int) -> tuple[Estimator, Tensor]:
    """Fit ridge regression on the last `width` coordinates; also estimate each shadow left out.

    It is not scikit-learn's, because one kernel, on the device, gives both the scale of the
    penalties and every fit.
    """
    features, usual = messages[:, -width:], shares.mean(dim=0)
    center = features.mean(dim=0)
    centered, wanted = features - center, (shares - usual).double()
    values, vectors = torch.linalg.eigh((centered @ centered.T).double())
    largest = values[-1].clamp(min=1e-30)
    fits = []
    for ridge in _RIDGES:
        # Centering leaves one direction empty, which stands for the intercept.
        inverse = (vectors / (values + ridge * largest)) @ vectors.T
        inverse -= 1 / (ridge * largest * len(values))
        weights = inverse @ wanted
        fits.append((weights, weights / inverse.diagonal()[:, None]))
    weights, errors = min(fits, key=lambda fit: float(fit[1].square().sum()))
    coefficients = centered.T @ weights.float()
    return partial(_linear, center, coefficients, usual), shares - errors.float()


def _linear(center: Tensor, coefficients: Tensor, usual: Tensor, messages: Tensor) -> Tensor:
    return usual + (messages[:, -len(center) :] - center) @ coefficients


def _overlap(estimates: Tensor, shares: Tensor, size: int) -> float:
    counts = torch.stack([rounded(estimate, size) for estimate in estimates])
    return float(torch.minimum(counts / size, shares).sum(dim=1).mean())
