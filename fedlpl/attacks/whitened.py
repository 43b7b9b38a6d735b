"""Gradient matching for deep convolutional networks, whose plain cosine says little.

A few directions hold nearly all of such a gradient's length, and they are much the same for every
image. So a search reaches a cosine of 0.99 with the wrong one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedlpl.attacks.client_model import ClientModel, MessageModel

_DAMPING = 0.01  # of a layer's largest singular value
_NEGLIGIBLE = 1e-3  # a share that whitening would take off a direction
_BEND = 0.15  # how wide a ReLU's corner is taken to be, in deviations of its input
_TINY = 1e-30


class WhitenedMatcher:
    """One minus the cosine of the convolutions' gradients, each whitened by the message's own.

    Scores candidates of [restart, record, ...], with targets of [restart, record, class].
    """

    def __init__(self, client: ClientModel, message: Tensor, recipe: MessageModel) -> None:
        self._client, self._recipe = client, recipe
        self._weightings: dict[str, tuple[Tensor, Tensor, Tensor]] = {}
        for name, gradient in client.named(message).items():
            if gradient.dim() == 4:
                left, values, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
                floor = _DAMPING * values[0] + _TINY
                kept = (floor / (values + floor)).sqrt()
                # A deep layer sees few places of an image, so its gradient has a low rank.
                some = 1 - kept > _NEGLIGIBLE
                self._weightings[name] = (left * kept / floor).T, right[some], 1 - kept[some]
        self._message = self._whitened(message)
        self._length = torch.stack([x.norm() for x in self._message]).norm() + _TINY**0.5

    def cosine(self, records: Tensor, targets: Tensor) -> Tensor:
        """Return one minus the cosine, for each restart."""
        with _BentRelu():
            ours = [
                self._client.gradient(batch, labels, self._recipe)
                for batch, labels in zip(records, targets, strict=True)
            ]
        return 1 - torch.stack([self._cosine(gradient) for gradient in ours])

    def _cosine(self, gradient: Tensor) -> Tensor:
        """Layer by layer, since copies of a whole ResNet's gradient are slow."""
        pairs = zip(self._whitened(gradient), self._message, strict=True)
        products = [torch.stack([ours @ theirs, ours @ ours]) for ours, theirs in pairs]
        dot, square = torch.stack(products).sum(dim=0)
        cosine: Tensor = dot * (square + _TINY).rsqrt() / self._length
        return cosine

    def _whitened(self, message: Tensor) -> list[Tensor]:
        named, pieces = self._client.named(message), []
        for name, (left, right, removed) in self._weightings.items():
            rows = left @ named[name].flatten(1)
            pieces.append(rows.addmm(rows @ right.T * removed, right, alpha=-1).flatten())
        return pieces


class _BentRelu(TorchFunctionMode):
    """A mode in which ReLU keeps its value and slope, but has a softplus's second derivative.

    Its own is zero, which hides from a search all that it could gain by switching a unit.
    """

    def __torch_function__(
        self, called: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if called not in (nn.functional.relu, torch.relu, Tensor.relu) or not args:
            return called(*args, **kwargs or {})
        inputs, still = args[0], args[0].detach()
        width = _BEND * still.std(correction=0) + _TINY**0.5
        on = (still / width).sigmoid()
        outputs = inputs.relu() + on * (1 - on) / (2 * width) * (inputs - still).square()
        return inputs.copy_(outputs) if (kwargs or {}).get("inplace") else outputs
