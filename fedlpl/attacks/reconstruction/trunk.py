"""The layers below a model's first dense one, in a form that a search for images can follow."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedlpl.attacks.client_model import ClientModel

_RELUS = (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)


class _ReachedError(Exception):
    """The pass has come to the dense layer, and need go no further."""


class Pass(NamedTuple):
    """The dense layer's `features` before their ReLU, and the last convolution's two ends."""

    features: Tensor
    below: Tensor
    above: Tensor


class Trunk:
    """Runs images up to the first dense layer.

    Past the last convolution, ReLUs are left out and a max-pool passes its errors to all its inputs
    by their softmax, so that a wrong unit can still be pulled the right way.

    Attributes:
        name, convolution: The last one.
    """

    def __init__(self, client: ClientModel) -> None:
        self._model, self._dense = client.model, client.model.get_submodule(client.dense[0])
        named = [each for each in client.model.named_modules() if isinstance(each[1], nn.Conv2d)]
        self.name, self.convolution = named[-1]

    def __call__(self, images: Tensor, softness: float) -> Pass:
        kept: list[Tensor] = []
        with ExitStack() as stack, suppress(_ReachedError):

            def convolved(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
                kept[:] = inputs[0], output
                mode.active = True

            def reached(_: nn.Module, inputs: tuple[Tensor]) -> None:
                kept.insert(0, inputs[0])
                raise _ReachedError

            mode = stack.enter_context(_Softened(softness))
            stack.enter_context(self.convolution.register_forward_hook(convolved))
            stack.enter_context(self._dense.register_forward_pre_hook(reached))
            self._model(images.contiguous(memory_format=torch.channels_last))
        return Pass(*kept)

    def weight_gradient(self, below: Tensor, errors: Tensor) -> Tensor:
        """Return the last convolution's, from its inputs and the errors at its outputs."""
        weight = self.convolution.weight.detach().requires_grad_()
        outputs = self.convolution._conv_forward(below, weight, None)
        gradient: Tensor = torch.autograd.grad(outputs, weight, errors, create_graph=True)[0]
        return gradient


class _Softened(TorchFunctionMode):
    """A mode that, once `active`, leaves ReLUs out and softens the gradient of max-pools."""

    active = False

    def __init__(self, softness: float) -> None:
        super().__init__()
        self._softness = softness

    def __torch_function__(
        self, called: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.active and called in _RELUS:
            return args[0]
        result = called(*args, **kwargs or {})
        if self.active and called is functional.max_pool2d and args[0].requires_grad:
            return _softly(args[0], result, self._softness)
        return result


def _softly(inputs: Tensor, pooled: Tensor, softness: float) -> Tensor:
    """Return `pooled` with a softmax's gradient, where its windows tile the inputs."""
    height, width = pooled.shape[-2:]
    side = min(inputs.shape[-2] // height, inputs.shape[-1] // width)
    tiles = inputs[..., : height * side, : width * side].unflatten(3, (width, side))
    tiles = tiles.unflatten(2, (height, side))
    tops = pooled.detach()[:, :, :, None, :, None]
    odds = ((tiles - tops) / (softness * inputs.detach().std())).clamp(-30, 0).exp()
    shares = odds / odds.sum(dim=(3, 5), keepdim=True)
    softened: Tensor = pooled.detach() + (shares * (tiles - tiles.detach())).sum(dim=(3, 5))
    return softened
