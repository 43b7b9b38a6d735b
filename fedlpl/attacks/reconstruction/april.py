"""One image, solved for from the gradients of a vision transformer's embeddings."""

from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fedlpl.attacks.client_model import ClientModel
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.matching import lbfgs
from fedlpl.attacks.reconstruction.closed_form import ClosedForm

_RIDGES = (1e-14, 1e-10, 1e-8, 1e-6, 1e-4, 1e-2)  # of the errors' largest squared singular value
_MAX_OTHER_TOKENS = 2  # such as one for the class, which come before the patches
_STEPS_TO_UNDO = 40  # the padding, scaling or resizing before the patches are cut


class April(ClosedForm):
    """After APRIL (Lu et al., 2022): a position embedding's gradient is each patch's error.

    The patch embedding's gradient is those errors times the patches, so it can be solved for them.
    The paper solves at the first attention, which must then have no LayerNorm and no shortcut.
    """

    needs: ClassVar[tuple[str, ...]] = ("gradients", "numbers", "patches", "one record")

    def _solutions(
        self, message: Tensor, usual: Tensor, known: MessageKnowledge
    ) -> Iterator[Tensor]:
        client, found = known.client, embeddings_of(known.client)
        assert found is not None
        named, start = client.named(message.double()), _patches(client, found.patch, usual)
        product = named[f"{found.patch}.weight"].flatten(1)
        errors = named[found.position].reshape(-1, len(product))[-len(start) :]
        left, values, right = torch.linalg.svd(errors, full_matrices=False)
        unexplained = right @ (product - errors.T @ start.double())
        for ridge in _RIDGES:
            gains = values / (values.square() + ridge * values[0].square() + 1e-300)
            patches = start + (left @ (gains[:, None] * unexplained)).float()
            yield _image_of(client, found.patch, patches, usual)


class Embeddings(NamedTuple):
    """The names of the layer that embeds the patches, and of the positions' weights."""

    patch: str
    position: str


def embeddings_of(client: ClientModel) -> Embeddings | None:
    """Return them if the model trains both, as a vision transformer does."""
    layers = ((name, x) for name, x in client.model.named_modules() if isinstance(x, nn.Conv2d))
    name, layer = next(layers, ("", None))
    if layer is None or client.pair.dim() != 4 or f"{name}.weight" not in client.weights:
        return None
    if layer.stride != layer.kernel_size or layer.padding != (0, 0) or layer.groups != 1:
        return None
    count, width = len(_patches(client, name, client.pair)), layer.out_channels
    for position, weight in client.weights.items():
        fits = weight.shape[-1:] == (width,) and "pos" in position
        if fits and 0 < count <= weight.numel() // width <= count + _MAX_OTHER_TOKENS:
            return Embeddings(name, position)
    return None


class _Reached(BaseException):
    """Ends a pass at the layer that was wanted. A stage would report an Exception as a fault."""


def _patches(client: ClientModel, name: str, image: Tensor) -> Tensor:
    """Return [patch, value]: what the layer of this name is given of the first image."""
    layer, given = client.model.get_submodule(name), list[Tensor]()
    assert isinstance(layer, nn.Conv2d)

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        given.append(inputs[0])
        raise _Reached

    with layer.register_forward_pre_hook(stop), suppress(_Reached):
        client.model(image)
    if not given:
        return image.new_zeros(0, 0)
    return nn.functional.unfold(given[0], layer.kernel_size, stride=layer.kernel_size)[0].T


def _image_of(client: ClientModel, name: str, patches: Tensor, start: Tensor) -> Tensor:
    """Return the image that comes nearest to having these patches."""

    def loss(points: Tensor) -> Tensor:
        return (_patches(client, name, points.view_as(start)) - patches).square().sum()[None]

    return lbfgs(loss, start.flatten(1), _STEPS_TO_UNDO).points.view_as(start)
