"""One image, solved for layer by layer from a plain convolutional network's gradient."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from fedlpl.attacks.client_model import ClientModel
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.linalg import add_ridge
from fedlpl.attacks.reconstruction.closed_form import ClosedForm

_RIDGES = (1e-12, 1e-7, 1e-2)  # of the mean diagonal of a layer's normal equations
_MAX_UNKNOWNS = 10_000  # in one layer, whose equations then take 800 MB
_ACTIVATIONS = nn.Sigmoid, nn.Tanh, nn.ReLU, nn.LeakyReLU
_MARGIN = 1e-7  # from the ends of an activation's range
_OFF = 1e-5  # of the largest output, under which a ReLU is taken to be off


class RGap(ClosedForm):
    """R-GAP (Zhu and Blaschko, 2021), which works back from the last dense layer's input.

    Once a convolution's output and error are known, both that output and its weights' gradient
    are linear in its input. Each output counts as far as its activation is steep there.

    It takes no pooling or normalization, and at most 10,000 inputs a layer.
    """

    needs: ClassVar[tuple[str, ...]] = ("gradients", "numbers", "plain convolutions", "one record")

    def _solutions(
        self, message: Tensor, usual: Tensor, known: MessageKnowledge
    ) -> Iterator[Tensor]:
        client, chain = known.client, convolutions_of(known.client)
        named, usuals = client.named(message.double()), [usual]
        for _, layer, activation in chain:
            usuals.append(activation(layer(usuals[-1])))
        (last,) = client.dense
        of_logits = named[f"{last}.bias"]
        features = of_logits @ named[f"{last}.weight"] / (of_logits.square().sum() + 1e-300)
        of_features = of_logits @ client.weights[f"{last}.weight"].double()
        for ridge in _RIDGES:
            outputs, errors = features.view_as(usuals[-1]), of_features.view_as(usuals[-1])
            for (name, layer, activation), start in zip(chain[::-1], usuals[-2::-1], strict=True):
                before, slopes = _undone(activation, outputs)
                errors, gradient = errors * slopes, named[f"{name}.weight"]
                outputs = _input_of(layer, before, slopes, errors, gradient, start.double(), ridge)
                geometry = layer.stride, layer.padding, layer.dilation
                errors = conv2d_input(start.shape, layer.weight.double(), errors, *geometry)
            yield outputs.float()


def convolutions_of(client: ClientModel) -> list[tuple[str, nn.Conv2d, nn.Module]]:
    """Return each convolution's name, itself and its activation, if one dense layer is all else."""
    leaves = [
        (name, layer)
        for name, layer in client.model.named_modules(remove_duplicate=False)
        if not [*layer.children()] and not isinstance(layer, nn.Flatten | nn.Identity)
    ]
    # One of our stages holds its reading of the output as a last layer.
    leaves = [x for x in leaves if not x[0].endswith(".ending")]
    if len(leaves) % 2 == 0 or client.dense != [leaves[-1][0]] or client.pair.dim() != 4:
        return []
    chain, maps = list[tuple[str, nn.Conv2d, nn.Module]](), client.pair
    for (name, layer), (_, activation) in zip(leaves[:-1:2], leaves[1::2], strict=True):
        if type(layer) is not nn.Conv2d or not isinstance(activation, _ACTIVATIONS):
            return []
        plain = layer.groups == 1 and layer.padding_mode == "zeros"
        plain &= isinstance(layer.padding, tuple)
        if not plain or f"{name}.weight" not in client.weights or maps[0].numel() > _MAX_UNKNOWNS:
            return []
        chain.append((name, layer, activation))
        try:
            maps = activation(layer(maps))
        except RuntimeError:  # a user's `forward` may do more than call its layers in turn
            return []
    given = client.layer_inputs(client.pair)[client.dense[0]]
    return chain if torch.equal(given, maps.flatten(1)) else []


def _undone(activation: nn.Module, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the activation was given, and its slopes there."""
    if isinstance(activation, nn.Sigmoid):
        outputs = outputs.clamp(_MARGIN, 1 - _MARGIN)
        return outputs.logit(), outputs * (1 - outputs)
    if isinstance(activation, nn.Tanh):
        outputs = outputs.clamp(_MARGIN - 1, 1 - _MARGIN)
        return outputs.atanh(), 1 - outputs.square()
    leak = activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 0.0
    on = outputs > (0 if leak else _OFF * outputs.max())
    return outputs.where(on, outputs / (leak or 1)), torch.ones_like(outputs).where(on, leak)


def _input_of(
    layer: nn.Conv2d,
    outputs: Tensor,
    trust: Tensor,
    errors: Tensor,
    gradient: Tensor,
    start: Tensor,
    ridge: float,
) -> Tensor:
    """Return the input that best gives these outputs and, with these errors, this gradient."""

    def patches(maps: Tensor) -> Tensor:
        assert isinstance(layer.padding, tuple)
        geometry = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        return nn.functional.unfold(maps, *geometry)[0]

    # [tap, place]: which unknown each tap of the kernel meets there. Number 0 is the padding.
    size = start.numel() + 1
    unknowns = patches(torch.arange(1, size).to(start).view_as(start)).long()
    weight, usual = layer.weight.double().flatten(1), patches(start)
    outputs = outputs[0].flatten(1) - (0 if layer.bias is None else layer.bias[:, None])
    trust, errors = trust[0].flatten(1).square(), errors[0].flatten(1)
    scale = len(errors) / (errors.square().sum() + 1e-300)  # so that the loss's size is no matter
    wanted = weight.T @ (trust * (outputs - weight @ usual))
    wanted += scale * (gradient.flatten(1) - errors @ usual.T).T @ errors
    right = start.new_zeros(size).index_add_(0, unknowns.flatten(), wanted.flatten())
    normal, gram = start.new_zeros(size, size), scale * errors.T @ errors
    for met, each in zip(unknowns.T, trust.T, strict=True):
        normal.index_put_((met[:, None], met), (weight.T * each) @ weight, accumulate=True)
    for met in unknowns:
        normal.index_put_((met[:, None], met), gram, accumulate=True)
    factor = torch.linalg.cholesky_ex(add_ridge(normal[1:, 1:], ridge))[0]
    return start + torch.cholesky_solve(right[1:, None], factor).view_as(start)
