"""Finds records exactly, one by one, in a gradient that no noise has touched.

The rows of a dense layer's gradient span that layer's inputs, and nothing else while there are
fewer records than units. So a record can be tested alone: it must lie in the first layer's span,
and its activation in the second's. Each record that passes narrows both spans for the rest.
"""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from fedlpl.attacks.client_model import ClientModel, MessageModel
from fedlpl.modalities.spaces import Space

_ROUNDING = 3e-7  # of the largest singular value: what single precision leaves
_MAX_NOISE = 1e-4
_PASSES = 2e-3  # distance from a span, over the length
_PASSES_AS_IS = 1e-5  # the same, where no rounding to a category mends what is a little off
_SAME = 0.02  # between two features
_FINITE_DIFFERENCE = 1e-2
_NEWTON_STEPS = 6
_STARTS = 128
_ICA_STEPS, _ICA_NOISE = 30, 0.3
_PATIENCE = 6  # rounds in a row that find nothing


class SubspaceTest:
    """A search of one message for records that pass the test.

    After `run`, `remainder` is the message without the gradients of the `explained` records.

    The others in `records` are as sure, but dropout or a private loss changed their gradients.
    """

    def __init__(self, client: ClientModel, space: Space, message: Tensor, count: int) -> None:
        self._client, self._space, self._count = client, space, count
        self._matrices = [client.matrix(message, layer).double() for layer in client.dense[:2]]
        self._decompositions = [torch.linalg.svd(x, full_matrices=False) for x in self._matrices]
        self._floors = [_floor(each.S, count) for each in self._decompositions]
        self._errors = [matrix[:, :0] for matrix in self._matrices]
        self.records = message.new_zeros(0, *space.shape)
        self.explained = torch.zeros(0, dtype=torch.bool, device=message.device)
        self.labels: list[int] = []  # of the explained records
        self.weights: list[float] = []  # of their gradients in the message
        self.remainder = message

    @property
    def applies(self) -> bool:
        """Whether the second layer's gradient has no more rank than its records can give it."""
        if not (self._client.starts_dense and len(self._matrices) == 2):
            return False
        values = self._decompositions[1].S
        return len(values) > self._count and bool(values[self._count] < _MAX_NOISE * values[0])

    @property
    def exhausted(self) -> bool:
        """Whether all is explained, perhaps by fewer records since some occur twice."""
        return bool(self.labels) and not len(self._spans(1)[0])

    def run(self, auxiliary: Tensor, classes: int, generator: torch.Generator) -> None:
        """Search, starting from the attacker's `auxiliary` records."""
        idle, device = 0, auxiliary.device
        while idle < _PATIENCE and len(self.records) < self._count:
            inside, outside = self._spans(0)[0], self._spans(1)[1]
            if not len(inside):
                return
            drawn = torch.randint(len(auxiliary), [_STARTS], generator=generator, device=device)
            starts = auxiliary[drawn].flatten(1)
            if self._space.smooth:
                starts = self._independent(inside, generator)
            near = self._nearest(self._solved(starts, inside, outside))
            before = len(self.records)
            for record in self._passing(self._solved(near, inside, outside), outside):
                apart = (self.records.flatten(1) - record).abs().amax(dim=1)
                if len(self.records) < self._count and not (apart < _SAME).any():
                    self._keep(record.view(self._space.shape), classes)
            idle = 0 if len(self.records) > before else idle + 1

    def likeliest(self, generator: torch.Generator) -> Tensor:
        """Return the independent components of what is left, as guesses at the missing images."""
        if not len(inside := self._spans(0)[0]):
            return self.records[:0]
        count = min(len(inside), self._count - len(self.records))
        guesses = self._independent(inside, generator)[:count].nan_to_num()
        images: Tensor = guesses.unflatten(1, self._space.shape)
        return images

    def _nearest(self, points: Tensor) -> Tensor:
        return self._space.nearest(points.unflatten(1, self._space.shape)).flatten(1)

    def _independent(self, inside: Tensor, generator: torch.Generator) -> Tensor:
        """Return starts near the span's independent components, since images' edges are sparse."""
        images = inside[:, :-1].unflatten(1, self._space.shape)
        edges = torch.cat([images.diff(dim=axis).flatten(1) for axis in (-1, -2)], dim=1)
        values, vectors = torch.linalg.eigh(edges @ edges.T / edges.shape[1])
        whitening = (vectors * values.clamp(min=1e-20).rsqrt()).T
        white, size = whitening @ edges, len(inside)
        turn = torch.randn(size, size, generator=generator, device=inside.device)
        for _ in range(_ICA_STEPS):  # FastICA (Hyvärinen, 1999)
            left, _, right = torch.linalg.svd(turn)
            bent = (left @ right @ white).tanh_()
            slopes = 1 - bent.square().mean(dim=1, keepdim=True)
            turn = bent @ white.T / white.shape[1] - slopes * (left @ right)
        copies = normalize(turn)[torch.arange(_STARTS, device=inside.device) % size]
        noise = torch.randn(copies.shape, generator=generator, device=inside.device)
        copies[size:] += _ICA_NOISE / size**0.5 * noise[size:]
        starts = copies @ whitening @ inside
        scaled: Tensor = starts[:, :-1] / starts[:, -1:]
        return scaled

    def _spans(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return bases of the span of the inputs still unexplained, and of what lies outside it."""
        matrix, known = self._matrices[layer], torch.linalg.qr(self._errors[layer]).Q
        left = matrix - known @ (known.T @ matrix)
        if self._space.smooth:  # images' errors are so alike that this would take the others' too
            left = self._client.matrix(self.remainder, self._client.dense[layer]).double()
        _, values, rows = torch.linalg.svd(left, bool(layer))
        rank = min(int((values > self._floors[layer]).sum()), self._count - len(self.labels))
        return rows[:rank].float(), rows[rank:].float()

    def _outside(self, records: Tensor, outside: Tensor, moves: Tensor | None = None) -> Tensor:
        """With `moves`, it is of each record plus each. An image's go in past the first layer."""
        client, shaped = self._client, records.unflatten(1, self._space.shape)
        first = client.model.get_submodule(client.dense[0])
        with ExitStack() as hooks:
            if moves is not None and self._space.smooth:
                shifts = moves @ client.weights[f"{client.dense[0]}.weight"].T
                hooks.enter_context(
                    first.register_forward_hook(
                        lambda *ends: (ends[2][:, None] + shifts).flatten(0, 1)
                    )
                )
            elif moves is not None:
                shaped = (shaped[:, None] + moves).flatten(0, 1)
            inputs = client.layer_inputs(shaped)[client.dense[1]]
        return torch.addmm(outside[:, -1], inputs, outside[:, :-1].T)

    def _solved(self, starts: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        """Gauss and Newton's method, moving within the first span to reach the second."""
        ones = inside[:, -1]  # every input ends with a 1, for the bias
        origin = (ones @ inside / (ones @ ones))[:-1]
        moves = (torch.linalg.svd(ones[None]).Vh[1:] @ inside)[:, :-1]
        points = origin + (starts - origin) @ moves.T @ moves
        offsets = pad(_FINITE_DIFFERENCE * moves, (0, 0, 1, 0))
        ridge = 1e-6 * torch.eye(len(moves), device=moves.device)
        for _ in range(_NEWTON_STEPS if len(moves) else 0):
            near = self._outside(points, outside, offsets)
            near = near.unflatten(0, (len(points), -1))
            jacobian = (near[:, 1:] - near[:, :1]) / _FINITE_DIFFERENCE
            gram = jacobian @ jacobian.mT + ridge
            step = torch.linalg.solve_ex(gram, jacobian @ near[:, :1].mT)[0]
            points = (points - step[..., 0] @ moves).nan_to_num(0, 0, 0)
        solved: Tensor = points
        return solved

    def _passing(self, points: Tensor, outside: Tensor) -> Tensor:
        valid = self._nearest(points)
        lengths = self._client.layer_inputs(valid.unflatten(1, self._space.shape))[
            self._client.dense[1]
        ].norm(dim=1)
        distances = self._outside(valid, outside).norm(dim=1) / lengths
        passes = (distances < (_PASSES_AS_IS if self._space.smooth else _PASSES)) & (
            (points - valid).abs().amax(dim=1) < _SAME
        )
        return valid[passes][distances[passes].argsort()]

    def _keep(self, record: Tensor, classes: int) -> None:
        """Keep a record. Its label's error lies in the errors' span at a weight above 0."""
        targets = one_hot(torch.arange(classes, device=record.device)).to(record)
        factors = self._client.factored(record.expand(1, classes, *record.shape), targets[None])[0][
            :2
        ]
        layer = 0 if self._space.smooth else 1  # where the records are surely independent
        errors, inputs = (factor[0].detach().double() for factor in factors[layer])
        columns, values, rows = self._decompositions[layer]
        rank = int((values > self._floors[layer]).sum())
        inverse_weights = (errors @ columns[:, :rank] / values[:rank]) @ (rows[:rank] @ inputs[0])
        misfits = (normalize(errors) @ columns[:, rank:]).norm(dim=1).where(inverse_weights > 0, 1)
        label = int(misfits.argmin())
        explained = misfits[label] < _PASSES
        self.records = torch.cat([self.records, record[None]])
        self.explained = torch.cat([self.explained, explained[None]])
        if explained:
            self.labels.append(label)
            self.weights.append(1 / float(inverse_weights[label]))
            self._errors = [
                torch.cat([known, new[0, label, :, None].detach().double()], dim=1)
                for known, (new, _) in zip(self._errors, factors, strict=True)
            ]
            gradient = self._client.gradient(
                record[None], targets[[label]], MessageModel()
            ).detach()
            self.remainder = self.remainder - gradient * self.weights[-1]


def _floor(values: Tensor, count: int) -> float:
    return float(max(_ROUNDING * values[0], 3 * values[count:].sum() / max(1, len(values) - count)))
