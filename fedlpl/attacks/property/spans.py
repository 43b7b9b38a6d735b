"""Reads a batch's average input to a dense layer out of that layer's gradient.

The weight gradient is the sum of error_i * input_i, and the bias gradient the sum of error_i. The
errors differ wildly in size and sign, which is what makes a gradient a poor average. But where the
layer is wider than the batch, the shortest u with (weight gradient) u = (bias gradient) satisfies
input_i . u = 1 for every record, whatever its error. In whitened coordinates that u points at
about the plain mean of the inputs, so a linear probe on it counts the records with a property.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.property.pool import Sample
from fedlpl.common.state import Stateful

_MEMORY = 0.8
_SHRINKAGE = 0.1  # of the mean variance, so that rare inputs are not blown up
_RIDGE = 1e-3
_MAX_WHITENED = 512  # wider inputs are only rescaled
_ENOUGH_UNITS = 256  # any that outnumber the records span the same inputs
_TINY = 1e-30


class InputSpan(Stateful):
    """One dense layer's extractor. Each fold of the attacker's rows has a probe of its own."""

    STATE = ("_covariance", "_shifts", "_mean", "_whitening", "_probes")

    def __init__(self, name: str, position: int, records: int) -> None:
        """The layer's weight is parameter number `position`, and its bias the next.

        A message is about so many `records`.
        """
        self._units = max(_ENOUGH_UNITS, 2 * records)
        self.name = f"input span of {name}"
        self._position = position
        self._covariance: Tensor | float = 0.0
        self._shifts: Tensor | float = 0.0

    def learn(self, samples: Sequence[Sample]) -> None:
        by_fold = [sample.dense_inputs[self._position] for sample in samples]
        inputs = torch.cat(by_fold)
        self._mean = inputs.mean(dim=0)
        centered = inputs - self._mean
        narrow = inputs.shape[1] <= _MAX_WHITENED
        fresh = centered.T @ centered if narrow else centered.square().sum(dim=0)
        self._covariance = covariance = _MEMORY * self._covariance + fresh
        if narrow:
            shrunk = _plus_ridge(covariance.clone(), _SHRINKAGE)
            factor = torch.linalg.cholesky_ex(shrunk).L
            identity = torch.eye(len(factor), device=factor.device)
            self._whitening = torch.linalg.solve_triangular(factor, identity, upper=False).T
        else:
            self._whitening = (covariance + _SHRINKAGE * covariance.mean() + _TINY).rsqrt()
        shifts = [sample.contrasts @ rows for sample, rows in zip(samples, by_fold, strict=True)]
        self._shifts = _MEMORY * self._shifts + torch.stack(shifts)
        self._probes = normalize(self._whitened(self._shifts), dim=2, eps=_TINY)

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        """[fold, message, property], from messages shaped like the parameters."""
        weight, bias = parameters[self._position], parameters[self._position + 1][:, :, None]
        if weight.shape[2] > self._units:  # the cost is the cube of the shorter side
            weight, bias = weight[:, : self._units], bias[:, : self._units]
        scale = bias.norm(dim=1, keepdim=True) + _TINY
        system = self._whitened(torch.addcmul(weight, bias, self._mean, value=-1).div_(scale))
        shortest = _shortest(system, bias / scale)
        return torch.nan_to_num(normalize(shortest, dim=1, eps=_TINY) @ self._probes.mT, 0, 0, 0)

    def _whitened(self, rows: Tensor) -> Tensor:
        whiten = torch.matmul if self._whitening.dim() == 2 else torch.mul
        return whiten(rows, self._whitening)


def _shortest(system: Tensor, wanted: Tensor) -> Tensor:
    """Solve each system by ridge, on whichever of its two sides is shorter."""
    _, rows, columns = system.shape
    if rows <= columns:
        mixture = torch.linalg.solve_ex(_plus_ridge(system @ system.mT, _RIDGE), wanted).result
        found: Tensor = (mixture.mT @ system)[:, 0]
    else:
        # The same ridge as above, until it would be lost in rounding.
        gram = _plus_ridge(system.mT @ system, _RIDGE * columns / min(rows, _ENOUGH_UNITS))
        found = torch.linalg.solve_ex(gram, system.mT @ wanted).result[..., 0]
    return found


def _plus_ridge(matrices: Tensor, share: float) -> Tensor:
    """In place."""
    diagonal = matrices.diagonal(dim1=-2, dim2=-1)
    diagonal += share * diagonal.mean(dim=-1, keepdim=True) + _TINY
    return matrices
