"""Splits the gradient of a pooled embedding into each text's own set of tokens.

Where a model averages a text's embeddings, all the text's tokens get the same error. A token's row
is then the sum of the errors of the texts that have it, over any number of SGD steps and clients.
Tokens that one text alone has show its error, and every other row is a sum of those.
"""

import torch
from torch import Tensor

_MAX_ROWS = 2048  # the rarest tokens', which are compared in pairs
# These two are of the median row's length.
_LEAST_NOISE = 1e-3  # allows for rounding
_LOOSEST_SUM = 0.2  # beyond it, nearly any row passes for a sum of two others
_ALIKE = 1.55  # times the noise's length; two noisy copies lie about the root of 2 apart
_SHARE_VARIANCE = 0.06  # of whether a text has a token
_STEPS = 200
_PRIOR = 0.1  # how far a token's frequency moves the point between 0 and 1
_SHARPENING = 0.3  # by the last step, toward 0 or 1


def token_shares(rows: Tensor, usual: Tensor, texts: int, noise: float) -> Tensor:
    """Return [text, row]: near 1 where a text has that row's token, and near 0 where it has not.

    `usual` is the share of other texts that have each token, and `noise` the length of an absent
    token's row. It tells apart at most so many `texts`, and none if no two rows are alike.
    """
    if not len(rows):
        return rows.new_zeros(0, 0)
    unit = max(float(rows.norm(dim=1).median()), 1e-30)
    rows, noise = rows.double() / unit, max(noise / unit, _LEAST_NOISE)
    rarest = usual.argsort(stable=True)[:_MAX_ROWS]
    errors = _errors(rows[rarest], (1 - usual[rarest].double()) ** (texts - 1), texts, noise)
    return _shares(rows, usual, errors, noise).T if len(errors) else rows.new_zeros(0, len(rows))


def _errors(rows: Tensor, alone: Tensor, texts: int, noise: float) -> Tensor:
    """Return the rows that recur most, alone or as a term of another, and are no sum themselves.

    A row counts by its token's chance to be in one text `alone`.
    """
    members = _groups(rows, alone, _ALIKE * noise)
    means, tolerance = members @ rows / members.sum(dim=1, keepdim=True), min(noise, _LOOSEST_SUM)
    # A row of noise alone would make every row the sum of itself and that one.
    heard = means.norm(dim=1) > 2 * tolerance
    means, uses, weights = means[heard], members[heard].sum(dim=1), members[heard] @ alone
    squares, support = torch.cdist(means, means).square(), weights.clone()
    is_sum = torch.zeros_like(uses, dtype=torch.bool)

    def commonest(most: int) -> Tensor:
        order = support.argsort(descending=True, stable=True)
        return order[((uses > 1) & ~is_sum)[order]][:most]

    for term in means[commonest(2 * texts)]:
        along = 2 * means @ term
        gaps, rests = (squares + along).min(dim=1)
        found = gaps - along + term @ term < tolerance**2
        is_sum |= found
        uses[rests[found]] += 1
        support[rests[found]] += weights[found] / 2
    return means[commonest(texts)]


def _groups(rows: Tensor, weights: Tensor, tolerance: float) -> Tensor:
    """Return [group, row]: 1 for rows that are alike. The densest places gather theirs first."""
    alike = torch.cdist(rows, rows) < tolerance
    order = (alike.to(weights) @ weights).argsort(descending=True, stable=True)
    left, groups = torch.ones_like(alike[0]), []
    for center in order.tolist():
        if left[center]:
            groups.append(alike[center] & left)
            left &= ~alike[center]
    return torch.stack(groups).to(rows)


def _shares(rows: Tensor, usual: Tensor, errors: Tensor, noise: float) -> Tensor:
    """Return [row, text]: which errors add up to each row. Rare tokens take as few as will do.

    There may be more texts than coordinates, so least squares would not do. Douglas-Rachford
    splitting finds the solutions between 0 and 1, for all rows at once.
    """
    left, values, right = torch.linalg.svd(errors, full_matrices=False)
    ridge = noise**2 / rows.shape[1] / _SHARE_VARIANCE
    inverse = (right.T * values / (values.square() + ridge)) @ left.T
    shortest, spanned = rows @ inverse, errors @ inverse
    point, middle = shortest, 0.5 + _PRIOR * (1 - 2 * usual[:, None])
    for step in range(_STEPS):
        shares: Tensor = (0.5 + (point - middle) * (1 + _SHARPENING * step / _STEPS)).clamp(0, 1)
        point = shares + shortest - (2 * shares - point) @ spanned
    return shares
