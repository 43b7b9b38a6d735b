"""Unmixes the inputs of a dense layer from its gradient, where they come out of a ReLU.

The gradient's rows are mixtures of the records' inputs. Those are never negative and often zero, so
the gradient's columns fill a cone with one edge for each record, and many lie on its faces.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROUNDING = 1e-7  # of the largest singular value: what single precision leaves
_ABOVE_THE_NOISE = 1.2
_SEPARATING_STEPS = 200
_SHRINKING_STEPS, _PENALTIES = 60, (1e1, 1e2, 1e3)
_FITS, _NARROWING = 30, 0.7
_NOISELESS, _MENDINGS, _FEWER_ZEROS = 1e-7, 3, 0.8
_FILLS, _FADING = 25, 0.85
_EXACT, _ZEROS = 1e-4, 0.05  # of a record's largest input; and the share that must be so near zero


class Unmixed(NamedTuple):
    """Records' `inputs` to a dense layer, and their `errors` as the message weighs them."""

    inputs: Tensor
    errors: Tensor

    @property
    def is_exact(self) -> bool:
        """Whether most records have many exact zeros, which a mixture or noise would spoil."""
        near_zero = self.inputs.abs() < _EXACT * self.inputs.abs().amax(dim=1, keepdim=True)
        if len(near_zero) > 1:  # a feature that no record has says nothing of how they are mixed
            near_zero = near_zero[:, ~near_zero.all(dim=0)]
        return bool(near_zero.numel() and near_zero.float().mean(dim=1).median() > _ZEROS)


def unmixed(gradient: Tensor, most: int, pruned: bool = False) -> Unmixed:
    """Return at most so many records.

    The last column of `gradient` is the bias's. A record that is lost in noise is left out.
    """
    matrix, heard = gradient.double(), (gradient[:, :-1] != 0).sum(dim=0)
    trusted = heard > 0
    if pruned:
        matrix = _completed(matrix, min(most, *matrix.shape))
        trusted = heard >= heard.clamp(max=3 * most).max()
    _, values, rows = torch.linalg.svd(matrix, full_matrices=False)
    beyond = values[min(most, len(values) - 1) :].square()
    noise = float((beyond.sum() / (len(beyond) * max(gradient.shape))).sqrt())
    edge = noise * (len(gradient) ** 0.5 + gradient.shape[1] ** 0.5)
    rank = min(most, int((values > max(_ABOVE_THE_NOISE * edge, _ROUNDING * values[0])).sum()))
    span, blur = rows[:rank], noise / values[:rank]
    if (columns := span[:, :-1][:, trusted]).shape[1] > rank > 1:
        faces = _onto_the_faces(_smallest_cone(columns, blur), columns, blur)
        if noise < _NOISELESS * values[0] and not pruned:
            faces = _mended(faces, columns, blur)
        span = faces @ span
    inputs = span / span[:, -1:]
    inputs = inputs[inputs.isfinite().all(dim=1)]
    errors = torch.linalg.pinv(inputs).T @ matrix.T
    return Unmixed(inputs[:, :-1].to(gradient), errors.to(gradient))


def _smallest_cone(columns: Tensor, blur: Tensor) -> Tensor:
    """Return the faces of about the narrowest cone that holds these columns, as rows."""
    lengths = columns.norm(dim=0)
    loud = lengths > torch.maximum(4 * blur.norm(), lengths.median() / 20)
    points = columns[
        :, loud if loud.sum() > len(columns) else lengths.argsort()[-4 * len(columns) :]
    ]
    points = points / points.norm(dim=0)
    axis = points.mean(dim=1)
    for step in range(_SEPARATING_STEPS):  # towards the axis that is nearest to all of them
        axis += (points @ (-20 * axis @ points / axis.norm()).softmax(dim=0) - axis) / (step + 2)
    heights = axis @ points / axis.norm()
    points = points[:, heights > 0] / heights.clamp(min=heights.median() / 4)[heights > 0]
    left, corners = points.clone(), []
    for _ in range(len(points)):  # the corners, by successive projection (Araújo et al., 2001)
        corners.append(corner := int(left.norm(dim=0).argmax()))
        unit = left[:, corner] / left[:, corner].norm()
        left -= unit[:, None] * (unit @ left)
    faces: Tensor = torch.linalg.pinv(points[:, corners])
    for penalty in _PENALTIES:
        faces = _shrunk(faces @ points, penalty) @ faces
    return faces


def _shrunk(points: Tensor, penalty: float) -> Tensor:
    """Return the change of faces that best trades the cone's volume for the points outside it."""
    eye = torch.eye(len(points)).to(points)
    change = torch.zeros_like(eye, requires_grad=True)
    search = torch.optim.LBFGS([change], max_iter=_SHRINKING_STEPS, line_search_fn="strong_wolfe")
    points = points / points.square().mean(dim=1, keepdim=True).sqrt().mean()
    means = points.mean(dim=1)

    def loss() -> Tensor:
        faces = eye + change
        faces = faces / (faces @ means)[:, None].abs() * means.mean()
        outside = (faces @ points).clamp(max=0).square().mean(dim=1).sum()
        total: Tensor = penalty * outside - torch.linalg.slogdet(faces).logabsdet
        change.grad = torch.autograd.grad(total, change)[0].contiguous()
        return total

    search.step(loss)
    faces = eye + change.detach()
    return faces / (faces @ means)[:, None]


def _onto_the_faces(faces: Tensor, columns: Tensor, blur: Tensor) -> Tensor:
    """Turn each face until the columns that lie near it lie on it, as far as the noise allows."""
    alive = columns.norm(dim=0) > 3 * blur.norm()
    columns = columns[:, alive]
    pairs = (columns.T[:, :, None] * columns.T[:, None]).flatten(1)
    values = faces @ columns
    widths = values.clamp(max=0).square().sum(dim=1) / (values < 0).sum(dim=1).clamp(min=1)
    widths = 3 * widths.sqrt() + 1e-3 * values.std(dim=1)
    for _ in range(_FITS):
        # Each face is held at its own edge, or two could settle on one record.
        values, edges = faces @ columns, torch.linalg.pinv(faces).T
        widths = torch.maximum(widths * _NARROWING, 1.5 * (faces * blur).norm(dim=1))
        near = 1 / (1 + (values / widths[:, None]).clamp(min=0).pow(4))
        moments = (near @ pairs).view(-1, len(faces), len(faces))
        ridge = 1e-13 * moments.diagonal(dim1=1, dim2=2).mean() * torch.eye(len(faces)).to(faces)
        faces = torch.linalg.solve(moments + ridge, edges)
        faces = faces / (faces * edges).sum(dim=1, keepdim=True)
    return faces


def _mended(faces: Tensor, columns: Tensor, blur: Tensor) -> Tensor:
    """Push in each face that cuts the cone or barely touches it, by a linear program."""
    from scipy.optimize import linprog

    points = columns[:, columns.norm(dim=0) > 100 * blur.norm()]
    points = points / points.norm(dim=0)
    table = points.T.cpu().numpy()
    for _ in range(_MENDINGS):
        zeros = _zeros(values := faces @ points)
        cuts = values.amin(dim=1) < -100 * _EXACT * values.abs().mean(dim=1)
        faulty = cuts | (zeros < _FEWER_ZEROS * zeros.median())
        if not faulty.any() or zeros.max() < _ZEROS:  # with no zeros, there are no faces to find
            break
        for row in faulty.nonzero()[:, 0].tolist():
            edge, tried = torch.linalg.pinv(faces)[:, row].cpu().numpy(), [faces[row].clone()]
            slack = np.full(len(table), _EXACT * float((faces[row] @ points).abs().mean()))
            for side in (1, -1):  # its record may lie beyond the others, and not among them
                found = linprog(table.sum(axis=0), -table, slack, edge[None], [side], (None, None))
                tried += [faces.new_tensor(found.x)] if found.success else []
            faces[row] = tried[int(_zeros(torch.stack(tried) @ points).argmax())]
        faces = _onto_the_faces(faces, columns, blur)
    return faces


def _zeros(rows: Tensor) -> Tensor:
    return (rows.abs() < 10 * _EXACT * rows.abs().mean(dim=1, keepdim=True)).float().mean(dim=1)


def _completed(gradient: Tensor, rank: int) -> Tensor:
    """Fit a matrix of this rank to the entries that pruning left, by alternating least squares."""
    kept = gradient != 0
    least, fit = gradient.abs().where(kept, torch.inf).min(), gradient
    factor = torch.linalg.svd(gradient, full_matrices=False).U[:, :rank]
    for step in range(2 * _FILLS):
        # A missing entry is small, which counts for less and less as the fit improves.
        weights = torch.where(kept, 1.0, _FADING ** (1 + step)).to(gradient)
        wanted = gradient.where(kept, fit.clamp(-least, least)) * weights
        factor = torch.linalg.qr(factor).Q
        pairs = (factor[:, :, None] * factor[:, None]).flatten(1)
        moments = (weights.T @ pairs).view(-1, factor.shape[1], factor.shape[1])
        other = torch.linalg.solve(moments, wanted.T @ factor)
        fit, factor, gradient, kept = other @ factor.T, other, gradient.T, kept.T
    return fit
