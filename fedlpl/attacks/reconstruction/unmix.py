"""Rebuilds a whole batch of images: first its inputs to a dense layer, and then their pixels."""

import math
from collections.abc import Callable
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.cone import Unmixed, unmixed
from fedlpl.attacks.reconstruction.image_prior import ImagePrior
from fedlpl.attacks.reconstruction.trunk import Pass, Trunk
from fedlpl.attacks.subspace import SubspaceTest

_OWN_IMAGES, _AT_ONCE = 1200, 32
_STEPS, _MOST_STEPS, _VALUES = 220, 400, 9000  # a smaller image than of so many values gets more
_FEATURES_ALONE = 0.12  # the share of the steps before the convolution's gradient counts
_RATE, _SOFTNESS = 0.3, (0.15, 0.02)  # the first and the last, of a max-pool
_GRADIENT, _SURPRISE, _ROUGHNESS = 0.1, 0.02, 0.007  # weights, beside the features' mismatch
_ENOUGH = 0.1  # features for each of an image's values; from fewer, another search may do better
_DAMPING = 0.5
_OFF = 1e-4  # of the largest feature


class Unmix(MessageAttack):
    """The attack on a batch of images that first tells its records apart, exactly.

    It needs a dense layer with more units than the message has records. Where that takes the image
    itself, that is all. Otherwise it searches for each image that gives those features.

    Clipping and sums do not hinder it, but noise and pruning do. After several local steps, only
    the first step's images come out well. Small images get up to 400 steps.
    """

    needs: ClassVar[tuple[str, ...]] = ("gradients", "image", "dense layer")
    searches = True

    steps: Annotated[int, Field(ge=1, le=1_000_000)] = _STEPS

    def is_certain(self, seen: Intercept, known: MessageKnowledge) -> bool:
        if known.client.starts_dense:
            return SubspaceTest(known.client, known.space, seen.message, known.records).applies
        if known.client.ties_records:  # features under a batch's own statistics say less
            return False
        records = _unmixed(seen, known)
        return records.is_exact and records.inputs.shape[1] >= _ENOUGH * math.prod(
            known.space.shape
        )

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        found = (_by_spans if known.client.starts_dense else self._by_features)(seen, known)
        usual = known.space.centers(known.sample(_OWN_IMAGES).inputs[None])
        return Guess(torch.cat([found, usual.expand(known.records - len(found), -1, -1, -1)]))

    def _by_features(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        records, space = _unmixed(seen, known), known.space
        if not len(features := records.inputs):
            return features.new_zeros(0, *space.shape)
        prior, trunk = known.once(_prior), known.once(_trunk)
        is_on = features > _OFF * features.amax(dim=1, keepdim=True)
        sizes = features.square().sum(dim=1)
        gradient_misfit = _gradient_misfit(seen.message, known, records, is_on)
        steps = self.steps
        if "steps" not in self.model_fields_set:
            more = max(1, _VALUES / math.prod(space.shape))
            steps = known.affordable(min(round(_STEPS * more), _MOST_STEPS))
        start = prior.likeliest(features)
        white = torch.zeros_like(start, requires_grad=True)
        search = torch.optim.Adam([white], _RATE, (0.9, 0.99))
        for step in range(steps):
            done, images = step / steps, start + prior.errors(white)
            passed = trunk(images, _SOFTNESS[0] ** (1 - done) * _SOFTNESS[1] ** done)
            apart = passed.features - features
            loss = (apart.where(is_on, apart.relu()).square().sum(dim=1) / sizes).mean()
            loss = loss + _SURPRISE * white.square().mean() + _ROUGHNESS * _edges(images)
            loss = loss + (images - space.nearest(images.detach())).square().mean()
            if done >= _FEATURES_ALONE:
                loss = loss + _GRADIENT * gradient_misfit(passed)
            search.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * done)) / 2
            (white.grad,) = torch.autograd.grad(loss, white)
            search.step()
        return space.nearest(start + prior.errors(white.detach()))


def _by_spans(seen: Intercept, known: MessageKnowledge) -> Tensor:
    test = SubspaceTest(known.client, known.space, seen.message, known.records)
    if test.applies:
        test.run(known.sample(_AT_ONCE).inputs, known.classes, seen.generator)
    return known.space.rounded(torch.cat([test.records, test.likeliest(seen.generator)]))


def _unmixed(seen: Intercept, known: MessageKnowledge) -> Unmixed:
    gradient = known.client.matrix(seen.message, known.client.dense[0])
    return unmixed(gradient, known.records, known.recipe.kept)


def _prior(known: MessageKnowledge) -> ImagePrior:
    client, images = known.client, known.sample(_OWN_IMAGES).inputs
    batches = images.split(known.batch_size if client.ties_records else _AT_ONCE)
    features = [client.layer_inputs(batch)[client.dense[0]] for batch in batches]
    return ImagePrior(torch.cat(features), images.contiguous())


def _trunk(known: MessageKnowledge) -> Trunk:
    return Trunk(known.client)


def _gradient_misfit(
    message: Tensor, known: MessageKnowledge, records: Unmixed, is_on: Tensor
) -> Callable[[Pass], Tensor]:
    """Return how far a pass is from the last convolution's gradient, whitened on both sides.

    The dense layer's errors are known, so this takes no second pass through the model.
    """
    client, trunk = known.client, known.once(_trunk)
    errors = records.errors @ client.weights[f"{client.dense[0]}.weight"]
    sent = client.named(message)[f"{trunk.name}.weight"].flatten(1)
    left, right = _whitening(sent @ sent.T), known.once(_patch_whitening)
    wanted, kept = left.T @ sent @ right, sent != 0

    def misfit(passed: Pass) -> Tensor:
        (above,) = torch.autograd.grad(
            passed.features, passed.above, errors * is_on, create_graph=True
        )
        ours = trunk.weight_gradient(passed.below, above).flatten(1)
        apart = left.T @ (ours * kept) @ right - wanted
        return apart.square().sum() / (wanted.square().sum() + 1e-30)

    return misfit


def _patch_whitening(known: MessageKnowledge) -> Tensor:
    trunk = known.once(_trunk)
    below, layer = trunk(known.sample(_AT_ONCE).inputs, 1.0).below, trunk.convolution
    below = below[:, : layer.weight.shape[1]]  # one group's channels
    # A small image can shrink to less than the kernel.
    reach = (max(layer.kernel_size) - 1) * max(layer.dilation) + 2 - min(below.shape[2:])
    patches = nn.functional.unfold(below, layer.kernel_size, layer.dilation, max(1, reach // 2))
    columns = patches.transpose(0, 1).flatten(1)
    return _whitening(columns @ columns.T)


def _whitening(moments: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(moments)
    whitening: Tensor = vectors * (values.clamp(min=0) + _DAMPING * values.mean() + 1e-30).rsqrt()
    return whitening


def _edges(images: Tensor) -> Tensor:
    """Return the total variation, in which an edge costs the same in one color as in all."""
    steps = (images.diff(dim=axis).square().sum(dim=1) for axis in (-1, -2))
    return torch.stack([(each + 1e-3).sqrt().mean() for each in steps]).sum()
