"""A reader of a client's mean input, which counts a property's holders in every message."""

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.linalg import add_ridge
from fedlpl.attacks.property.features import as_taught
from fedlpl.attacks.property.knowledge import FOLDS, Auxiliary
from fedlpl.attacks.property.shares import Reading
from fedlpl.common.arrays import Floats, Ints
from fedlpl.models.network import Network

_MAX_INPUTS = 512
_MAX_BALANCED = 64  # directions of the inputs; the cost is their square
_PROBE_RIDGE, _SHRINKAGE, _RIDGE = 1e-3, 0.1, 1.0  # shares of a mean variance
_FAINT = 0.1  # of a unit's mean length, so that one that is nearly off is not blown up
_FARTHEST = 2.0  # shares or deviations; beyond that, a message's mixture has all but cancelled
_DECIDES = 0.9  # of a property's variance, which inputs that spell it out explain
_TINY = 1e-30


class InputMeans:
    """A reader of the mean input of a message's records, from the first layer's gradient.

    A unit's row, over its bias, is a mean of the inputs that is weighted by the records' errors. So
    is any mixture of the units. The errors differ wildly in size and sign, but the mixture in which
    the other inputs come out nearest to the population's mean weighs the records about evenly. The
    properties have no say in that mixture, so their shares in it are not drawn to the population's.
    """

    def __init__(self, auxiliary: Auxiliary, device: torch.device) -> None:
        inputs = auxiliary.records.inputs.flatten(1).cpu().double()
        mean, holds = inputs.mean(dim=0), torch.from_numpy(auxiliary.holds.T).to(inputs)
        inputs = inputs - mean
        probes = torch.stack([_probes(inputs[rows], holds[rows]) for rows in auxiliary.folds])
        covariance, both = inputs.T @ inputs / len(inputs), probes.mean(dim=0)
        scatter = both.T @ covariance @ both
        rest = torch.eye(len(mean)) - both @ torch.linalg.pinv(scatter) @ both.T @ covariance
        variances, directions = torch.linalg.eigh(rest.T @ covariance @ rest)
        scales = (variances.abs() + _SHRINKAGE * variances.mean().abs() + _TINY).rsqrt()
        others = (rest @ directions * scales)[:, -_MAX_BALANCED:]
        self._basis = torch.cat([*probes, others], dim=1).float().to(device)
        self._mean = mean.float().to(device) @ self._basis
        self._usual = auxiliary.holds.mean(axis=1)
        self._spelled_out = (_DECIDES * scatter.diagonal() < holds.var(dim=0)).tolist()

    @staticmethod
    def suits(network: Network, auxiliary: Auxiliary) -> bool:
        """Say whether the network begins with a dense layer on the records, which are narrow."""
        inputs, layers = auxiliary.records.inputs, network.dense_layers()
        if not (layers and layers[0].position == 0 and inputs.is_floating_point()):
            return False
        return network.parameters[0].shape[1] == inputs[0].numel() <= _MAX_INPUTS

    def read(self, weight: Tensor, bias: Tensor, teacher: Ints | None) -> Floats:
        """Return [message, value]: a 1, the shares, their squares, and the other inputs' means.

        The shares and the whitened means are less the population's. `weight` and `bias` are the
        messages' first layer.
        """
        bias, probed = bias[..., None], FOLDS * len(self._usual)
        rows = (weight @ self._basis).addcmul_(bias, self._mean, value=-1)
        lengths = rows[..., probed:].square().sum(dim=2, keepdim=True).sqrt()
        scale = 1 / (lengths + _FAINT * lengths.mean(dim=1, keepdim=True) + _TINY)
        rows, bias = rows.mul_(scale), bias * scale
        others = rows[..., probed:]
        factor = torch.linalg.cholesky_ex(add_ridge(others.mT @ others, _RIDGE)).L
        mixture = bias - others @ torch.cholesky_solve(others.mT @ bias, factor)
        mixed = (mixture.mT @ rows / (mixture.mT @ bias))[:, 0].nan_to_num(0, 0, 0)
        means = mixed.clamp(-_FARTHEST, _FARTHEST).cpu().numpy()
        by_fold = means[:, :probed].reshape(len(means), FOLDS, -1).swapaxes(0, 1)
        shares = as_taught(by_fold, teacher)
        return np.hstack([np.ones((len(means), 1)), shares, shares**2, means[:, probed:]])

    def reading(self, index: int, shadows: Floats, victims: Floats) -> Reading | None:
        """Return what the sums of trials' `read` say of one property, if any was heard.

        It errs as far as clients differ in their other inputs, be that by noise, by few records or
        in earnest. So its error on the shadows is scaled to how far the victims do.
        """
        if not (shadows[:, 0].any() and victims[:, 0].any()):
            return None
        count, usual = len(self._usual), self._usual[index]
        turns = [np.where(sums[:, :1] > 0, sums[:, :1], np.nan) for sums in (shadows, victims)]
        ours, theirs = shadows[:, 1:] / turns[0], victims[:, 1:] / turns[1]
        spreads = [_variance(means[:, 2 * count :]) for means in (ours, theirs)]
        unlike = (spreads[1] / spreads[0]) ** 0.5
        if unlike > 1:  # most of such a difference has nothing to do with the property
            unlike **= 0.5
        elif not self._spelled_out[index]:  # sites may differ in just the inputs that suggest it
            unlike = 1.0
        within = np.nansum(turns[1][:, 0] * (theirs[:, count + index] - theirs[:, index] ** 2))
        by_luck = np.sqrt(max(within, 0) / max(np.nansum(turns[1] - 1), 1) / turns[1][:, 0])
        return Reading(usual + ours[:, index], usual + theirs[:, index], unlike, by_luck)


def _variance(rows: Floats) -> float:
    """Return the total variance of those rows that are not NaN."""
    rows = rows[np.isfinite(rows).all(axis=1)]
    return float(np.square(rows - rows.mean(axis=0)).sum()) / max(len(rows) - 1, 1) + _TINY


def _probes(inputs: Tensor, holds: Tensor) -> Tensor:
    """Return [input, property]: linear scores that holders exceed the others in by one."""
    holds, inputs = holds - holds.mean(dim=0), inputs - inputs.mean(dim=0)
    shifts = inputs.T @ holds / (holds.square().sum(dim=0) + _TINY)
    probes: Tensor = torch.linalg.solve(add_ridge(inputs.T @ inputs, _PROBE_RIDGE), shifts)
    return probes / ((probes * shifts).sum(dim=0) + _TINY)
