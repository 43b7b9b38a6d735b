"""A reader of how many distinct records lie behind a column of the first layer's gradient.

A client that draws its few holders of a property again and again sends the usual gradient on
average. But those records' own quirks come back in every round, where many records' would cancel.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.linalg import whitening
from fedlpl.attacks.property.knowledge import Sample
from fedlpl.attacks.property.layer_readers import input_correlations
from fedlpl.common.arrays import Floats
from fedlpl.common.state import Stateful
from fedlpl.models.network import Network
from fedlpl.models.per_sample import Outer

_MAX_UNITS = 128
_DAMPING = 0.03  # of the mean variance
_COLUMNS = 2  # of the input that goes most with a property, and of the one most against


class Persistence(Stateful):
    """With e_t a column's residual from the shadows' mean, its persistence is |Σ e_t|² - Σ |e_t|².

    The columns are whitened first, or the one direction that all errors share would drown the rest.
    """

    name = "persistence of a column"

    STATE = ("_columns", "_whitening")

    def __init__(self, network: Network) -> None:
        self._position = network.dense_layers()[0].position
        self._units = min(len(network.parameters[self._position]), _MAX_UNITS)
        self._columns: Tensor | None = None  # [property, column], the same in every round
        self._whitening = network.weights.new_zeros((self._units, self._units))
        self.width = _COLUMNS * (self._units + 1)  # of `with_squares`

    def learn(self, samples: Sequence[Sample]) -> None:
        """Learn from each fold's sample, at one round's weights."""
        blocks = [sample.gradients.blocks[self._position] for sample in samples]
        errors = [block.errors[:, : self._units] for block in blocks if isinstance(block, Outer)]
        if not errors:  # the clients keep this layer
            return
        if self._columns is None:
            found = torch.stack([input_correlations(x, self._position) for x in samples]).sum(dim=0)
            self._columns = torch.stack([found.argmax(dim=1), found.argmin(dim=1)], dim=1)
        rows = torch.cat(errors) * torch.cat([x.gradients.scale for x in samples])[:, None]
        rotated = whitening((rows.T @ rows).nan_to_num(0, 0, 0) / len(rows), _DAMPING)
        # Turned back to the units' own axes, so that the rounds can be compared.
        self._whitening = rotated @ normalize(rotated, dim=0).T

    def read(self, parameters: Sequence[Tensor], index: int) -> Tensor:
        """Return [message, value]: the whitened columns of one property."""
        weight = parameters[self._position][:, : self._units]
        if self._columns is None:
            return weight.new_zeros((len(weight), _COLUMNS * self._units))
        return (weight[..., self._columns[index]].mT @ self._whitening).flatten(1)

    def with_squares(self, residuals: Floats) -> Floats:
        """Append each column's squared length to rows that end in the residuals of `read`."""
        columns = residuals[:, -_COLUMNS * self._units :].reshape(-1, _COLUMNS, self._units)
        return np.hstack([residuals, np.square(columns).sum(axis=2)])

    def scores(self, means: Floats, messages: Floats) -> Floats:
        """Score trials of so many `messages`, from their `means` of `with_squares`.

        Each persistence is scaled to a correlation between rounds. The more records have the
        property, the lower is its column's, and the higher its sibling's.
        """
        columns, squares = means[:, -self.width : -_COLUMNS], means[:, -_COLUMNS:]
        of_the_mean = np.square(columns).reshape(-1, _COLUMNS, self._units).sum(axis=2)
        count = messages[:, None]
        alike = (count * of_the_mean - squares) / (squares + 1e-30) / (count - 1).clip(min=1)
        scores: Floats = alike[:, 1] - alike[:, 0]
        return scores
