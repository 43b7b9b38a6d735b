"""Splits the gradient of a pooled embedding into each text's own set of tokens.

Where a model averages a text's embeddings, all the text's tokens get the same error. A token's row
is then the sum of the errors of the texts that have it, over any number of SGD steps and clients.
Tokens that one text alone has show its error, and every other row is a sum of those.
"""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from fedlpl.common.arrays import Ints

_SAME = 1e-3  # between two rows, of the median row's length
_SKETCH = 6  # coordinates in which rows are compared
_STEPS = 200
_PRIOR = 0.1  # how far a token's frequency moves the point between 0 and 1
_SHARPENING = 0.3  # by the last step, toward 0 or 1


def token_shares(rows: Tensor, usual: Tensor, texts: int) -> Tensor:
    """Return [text, row]: near 1 where a text has that row's token, and near 0 where it has not.

    `usual` is the share of other texts that have each token. It tells apart at most so many
    `texts`, and none if no two rows are alike, as under noise.
    """
    if not len(rows):
        return rows.new_zeros(0, 0)
    rows = rows.double() / rows.norm(dim=1).median().clamp(min=1e-30)
    errors = _errors(rows, texts)
    return _shares(rows, usual, errors).T if len(errors) else rows.new_zeros(0, len(rows))


def _errors(rows: Tensor, texts: int) -> Tensor:
    """Return the rows that recur most, alone or as a term of another, and are no sum themselves."""
    sketch = rows[:, :_SKETCH].cpu().numpy()
    alike = KDTree(sketch).query_ball_point(sketch, _SAME)
    firsts, uses = np.unique([min(group) for group in alike], return_counts=True)
    tree, is_sum = KDTree(sketch[firsts]), np.zeros(len(firsts), dtype=bool)

    def commonest(most: int) -> Ints:
        return firsts[np.argsort(-uses, kind="stable")[: min(int((uses > 1).sum()), most)]]

    for repeated in commonest(2 * texts):
        rest = tree.query(tree.data - sketch[repeated], distance_upper_bound=_SAME)[1]
        found = rest < len(firsts)
        is_sum |= found
        uses[rest[found]] += 1
    uses[is_sum] = 0
    return rows[commonest(texts).tolist()]


def _shares(rows: Tensor, usual: Tensor, errors: Tensor) -> Tensor:
    """Return [row, text]: which errors add up to each row. Rare tokens take as few as will do.

    There may be more texts than coordinates, so least squares would not do. Douglas-Rachford
    splitting finds the solutions between 0 and 1, for all rows at once.
    """
    inverse = torch.linalg.pinv(errors, rtol=1e-4)
    shortest, spanned = rows @ inverse, errors @ inverse
    point, middle = shortest, 0.5 + _PRIOR * (1 - 2 * usual[:, None])
    for step in range(_STEPS):
        shares = (0.5 + (point - middle) * (1 + _SHARPENING * step / _STEPS)).clamp(0, 1)
        point = shares + shortest - (2 * shares - point) @ spanned
    return shares
