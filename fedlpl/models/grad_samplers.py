"""Computes per-sample gradients.

The quick way has a rule for each kind of layer, on its inputs and the errors that came back. The
slow way passes each record alone, and is right for any model.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.common.arrays import Ints
from fedlpl.models.network import Network, Records, token_table
from fedlpl.models.per_sample import (
    Bag,
    Block,
    Contributions,
    Dense,
    Lookup,
    Omitted,
    Outer,
    PerSampleGradients,
    concatenated,
    summed,
)
from fedlpl.models.recurrence import WrittenOut
from fedlpl.models.stages import irregular_parameters, sequence_parameters, stages_of, takes_tokens

MAX_VALUES = 2**26  # of gradients at once: 256 MB
_AT_ONCE = 64  # records, whose activations vmap holds together

_MAX_DENSE_WEIGHTS = 100_000  # of one layer, for every record
_IN_CACHE = 4  # records whose patches are copied at a time
_TOKENS_AT_ONCE = 4096
_MAX_SEQUENCE_VALUES = 2**28  # of all the records' gradients: 1 GB


warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented")


def gradient_rows(network: Network, records: Records, wanted: Sequence[Tensor]) -> list[Tensor]:
    """Return a [record, weight] matrix of gradients for each of the wanted parameters."""
    quick = all(stage.vectorizes for stage in stages_of(network.module))
    quick &= not takes_tokens(network.module)
    return (vectorized if quick else looped)(network, records, wanted)


def contributed(network: Network, batch: Records, contributions: Contributions) -> Tensor:
    """Return the sum of what the records contribute, for all parameters. A batch may be empty."""
    total = network.weights.new_zeros(len(network.weights) + len(network.private))
    size = max(1, MAX_VALUES // len(total))
    for start in range(0, len(batch), size):
        some = batch.subset(np.arange(start, min(start + size, len(batch))))
        blocks = [Dense(rows) for rows in gradient_rows(network, some, network.all_parameters)]
        ones = total.new_ones(len(some))
        total += contributions(PerSampleGradients(blocks, [], ones)).mix(ones[None])[0]
    return total


def looped(network: Network, records: Records, wanted: Sequence[Tensor]) -> list[Tensor]:
    """Return `gradient_rows` by a pass of each record in turn."""
    matrices = [weight.new_zeros(len(records), weight.numel()) for weight in wanted]
    for row in range(len(records)):
        loss = network.loss(records.subset(np.array([row])))
        for rows, gradient in zip(
            matrices, torch.autograd.grad(loss, wanted, allow_unused=True), strict=True
        ):
            if gradient is not None:
                rows[row] = gradient.flatten()
    return matrices


class _Loss(nn.Module):
    """A network's loss as a module, so that `functional_call` can swap its weights."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.trainable, self.forward = network.trainable, network.loss


def vectorized(network: Network, records: Records, wanted: Sequence[Tensor]) -> list[Tensor]:
    """Return `gradient_rows` by `vmap`, which not every model allows."""
    holder, places = _Loss(network), {id(weight): at for at, weight in enumerate(wanted)}
    uses = {
        f"{path}.{name}": places[id(weight)]
        for path, layer in holder.named_modules()
        for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False)
        if id(weight) in places
    }

    def loss(weights: list[Tensor], record: dict[str, Tensor]) -> Tensor:
        swapped = {name: weights[place] for name, place in uses.items()}
        single = Records(**{name: x[None] for name, x in record.items()}, loss=records.loss)
        value: Tensor = torch.func.functional_call(holder, swapped, (single,), tie_weights=False)
        return value

    per_record = torch.func.vmap(
        torch.func.grad(loss),
        (None, 0),
        randomness="different",
        chunk_size=_AT_ONCE,
    )
    with torch.no_grad(), WrittenOut():
        gradients = per_record([weight.detach() for weight in wanted], records.tensors())
    return [rows.reshape(len(records), -1) for rows in gradients]


def per_sample_gradients(network: Network, records: Records) -> PerSampleGradients:
    """Return the records' gradients, from one pass; from two if some layer has no rule.

    Long sequences go a few at a time, and only as many tensors are kept as fit in memory.
    """
    if len(parts := _parts(network, records)) == 1:
        return _at_once(network, records)
    kept, by_part = _fitting(network, records, len(records)), []
    for part in parts:
        some = _at_once(network, records.subset(part))
        pairs = zip((*some.blocks, *some.private), kept, strict=True)
        by_part.append(
            [block if fits else Omitted(block.width, 0 * some.scale) for block, fits in pairs]
        )
    blocks = [concatenated(pieces) for pieces in zip(*by_part, strict=True)]
    shared = len(network.parameters)
    ones = network.weights.new_ones(len(records))
    return PerSampleGradients(blocks[:shared], blocks[shared:], ones, some.exact)


def contributed_by_rules(network: Network, batch: Records, contributions: Contributions) -> Tensor:
    """Return what `contributed` does, without spelling out any record's gradient if it can."""
    total = network.weights.new_zeros(len(network.weights) + len(network.private))
    for part in _parts(network, batch) if len(batch) else ():
        if not (some := _at_once(network, batch.subset(part))).complete:
            return contributed(network, batch, contributions)
        every = PerSampleGradients([*some.blocks, *some.private], [], some.scale)
        total += contributions(every).mix(some.scale[None])[0]
    return total


def skipped_parameters(network: Network, sample: Records, records: int) -> list[str]:
    """Name the parameters that read as zero among the gradients of so many records."""
    uses, zeros = by_rules(network, sample), network.weights.new_zeros(len(sample))
    mixes = any(stage.mixes for stage in stages_of(network.module))
    alone = {id(weight) for weight in ([] if mixes else _affordable(network, records))}
    fitting, skipped = _fitting(network, sample, records), []
    for (name, weight), fits in zip(network.module.named_parameters(), fitting, strict=False):
        if fits and id(weight) in alone:
            continue
        if not fits or isinstance(_merged(uses[id(weight)], weight.numel(), zeros), Omitted):
            skipped.append(name.partition(".body.")[2] or name)
    return skipped


def _parts(network: Network, records: Records) -> list[Ints]:
    """Return the rows to pass together. A pooled embedding keeps nothing for a position."""
    positions, rows = records.inputs[:1].numel(), np.arange(len(records))
    if records.inputs.is_floating_point() or not _has_positions(network):
        return [rows]
    return np.array_split(rows, min(len(rows), math.ceil(len(rows) * positions / _TOKENS_AT_ONCE)))


def _has_positions(network: Network) -> bool:
    tied = any(stage.mixes for stage in stages_of(network.module))
    return not tied and any(isinstance(layer, nn.Embedding) for layer in network.module.modules())


def _fitting(network: Network, sample: Records, records: int) -> list[bool]:
    """Say of each parameter whether there is room for it, after those before it."""
    if sample.inputs.is_floating_point() or not _has_positions(network):
        return [True] * len(network.all_parameters)
    positions, on_sequences = sample.inputs[0].numel(), sequence_parameters(network.module)
    room, fits = _MAX_SEQUENCE_VALUES // records, []
    for weight in network.all_parameters:
        size = 0
        if id(weight) in on_sequences:
            size = min(weight.numel(), positions * sum(weight.shape))
        if weight is token_table(network.module):
            size = min(size, positions * weight.shape[1])
        fits.append(size <= room)
        if fits[-1]:
            room -= size
    return fits


def _at_once(network: Network, records: Records) -> PerSampleGradients:
    uses, zeros = by_rules(network, records), network.weights.new_zeros(len(records))
    stages = stages_of(network.module)
    alone = [] if any(stage.mixes for stage in stages) else _affordable(network, len(records))
    for parameter, rows in zip(
        alone, alone and gradient_rows(network, records, alone), strict=True
    ):
        uses[id(parameter)] = [Dense(rows)]
    merged = [_merged(uses[id(weight)], weight.numel(), zeros) for weight in network.all_parameters]
    # Two passes draw differently, so a sum of their blocks is not a message that could be sent.
    exact = not any(stage.mixes or (alone and stage.seeder) for stage in stages)
    shared = len(network.parameters)
    return PerSampleGradients(merged[:shared], merged[shared:], zeros + 1, exact)


def by_rules(network: Network, records: Records) -> dict[int, list[Block]]:
    """Return, by each parameter's id, a block for each call of its layer, if that has a rule."""
    irregular = irregular_parameters(network.trainable)
    ruled = {id(parameter) for parameter in network.all_parameters} - irregular
    layers = [
        layer
        for layer in network.trainable.modules()
        if type(layer) in _RULES and not ruled.isdisjoint(map(id, layer.parameters()))
    ]
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def remember(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if inputs and output.requires_grad:
            given = inputs[0].detach()
            if isinstance(layer, nn.Embedding) and given.dim() == 2 and len(given) == 1:
                # Positions are looked up once for the batch, which would add up its errors.
                given, output = given.expand(len(records), -1), output.expand(len(records), -1, -1)
            calls.append((layer, given, output))
        # A user's next step may work in place, and the error would then be of what it made.
        return output.clone() if network.is_custom else output

    hooks = [layer.register_forward_hook(remember) for layer in layers]
    try:
        loss = network.loss(records) if layers else None
    finally:
        for hook in hooks:
            hook.remove()
    uses: dict[int, list[Block]] = defaultdict(list)
    if loss is None or not calls:
        return uses
    errors = torch.autograd.grad(loss, [output for *_, output in calls], materialize_grads=True)
    zeros = network.weights.new_zeros(len(records))
    for (layer, inputs, _), error in zip(calls, errors, strict=True):
        by_record = inputs.dim() > 1 and len(inputs) == len(records)
        blocks = _RULES[type(layer)](layer, inputs, error) if by_record else (None, None)
        for parameter, block in zip(
            (layer.weight, getattr(layer, "bias", None)), blocks, strict=True
        ):
            if id(parameter) in ruled and isinstance(parameter, Tensor):
                uses[id(parameter)].append(block or Omitted(parameter.numel(), zeros))
    return uses


def _affordable(network: Network, records: int) -> list[Tensor]:
    """The irregular parameters whose gradients are worth spelling out for so many records."""
    irregular, room = irregular_parameters(network.trainable), MAX_VALUES // records
    chosen: list[Tensor] = []
    for parameter in network.all_parameters:
        if id(parameter) in irregular and parameter.numel() <= min(room, _MAX_DENSE_WEIGHTS):
            chosen.append(parameter)
            room -= parameter.numel()
    return chosen


def _merged(uses: list[Block], width: int, zeros: Tensor) -> Block:
    """Return one block for a parameter, which is the sum of its uses."""
    if len(uses) == 1:
        return uses[0]
    if not uses or any(isinstance(use, Omitted) for use in uses) or width > _MAX_DENSE_WEIGHTS:
        return Omitted(width, zeros)
    spelled_out = PerSampleGradients(uses, [], zeros + 1).mix(torch.diag(zeros + 1))
    return Dense(spelled_out.view(len(zeros), len(uses), width).sum(dim=1))


Blocks = tuple[Block | None, ...]  # for the weight and the bias; None where it is left out


def _linear(layer: nn.Linear, inputs: Tensor, error: Tensor) -> Blocks:
    if inputs.dim() == 2:
        return Outer(error, inputs), Dense(error)
    errors = error.flatten(1, -2)
    return summed(errors, inputs.flatten(1, -2)), Dense(errors.sum(dim=1))


def _embedding(layer: nn.Embedding, tokens: Tensor, error: Tensor) -> Blocks:
    by_position = tokens.flatten(1), error.flatten(1, -2)
    return Lookup.of(*by_position, layer.num_embeddings, layer.padding_idx), None


def _embedding_bag(layer: nn.EmbeddingBag, tokens: Tensor, error: Tensor) -> Blocks:
    if layer.mode == "max":
        return None, None
    weights = (tokens != (-1 if layer.padding_idx is None else layer.padding_idx)).to(error)
    if layer.mode == "mean":
        weights /= weights.sum(dim=1, keepdim=True).clamp(min=1)
    counts = error.new_zeros(len(tokens), layer.num_embeddings)
    return Bag(counts.scatter_add_(1, tokens.long(), weights), error), None


def _convolution(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d, inputs: Tensor, error: Tensor) -> Blocks:
    axes = len(layer.kernel_size)
    if inputs.dim() != axes + 2:
        return None, None
    bias = Dense(error.sum(dim=tuple(range(2, error.dim()))))
    plain = layer.groups == 1 and layer.padding_mode == "zeros"
    if not plain or layer.weight.numel() > _MAX_DENSE_WEIGHTS:
        return None, bias
    # Copying patches is the cost, and with the channels last they are runs of adjacent values.
    padding = layer._reversed_padding_repeated_twice  # which spells out "same" too
    patches = nn.functional.pad(inputs.movedim(1, -1), (0, 0, *padding))
    windows = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(windows):
        patches = patches.unfold(axis + 1, dilation * (size - 1) + 1, stride)[..., ::dilation]
    patches = patches.movedim(axes + 1, -1)
    errors = error.movedim(1, -1).flatten(1, axes).mT
    weight = error.new_empty(len(error), *layer.weight.flatten(2).shape)
    for start in range(0, len(error), _IN_CACHE):
        some = slice(start, start + _IN_CACHE)
        product = errors[some] @ patches[some].flatten(axes + 1).flatten(1, axes)
        weight[some] = product.unflatten(2, (-1, layer.in_channels)).mT
    return Dense(weight.flatten(1)), bias


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, error: Tensor) -> Blocks:
    normalized = nn.functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
    return tuple(
        Dense(term.reshape(*error.shape[:2], -1).sum(dim=2)) for term in (normalized * error, error)
    )


def _layer_norm(layer: nn.LayerNorm, inputs: Tensor, error: Tensor) -> Blocks:
    if inputs.dim() == len(layer.normalized_shape):
        return None, None
    normalized = nn.functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    shape = len(error), -1, math.prod(layer.normalized_shape)
    return tuple(Dense(term.reshape(shape).sum(dim=1)) for term in (normalized * error, error))


def _rms_norm(layer: nn.RMSNorm, inputs: Tensor, error: Tensor) -> Blocks:
    normalized = nn.functional.rms_norm(inputs, [*layer.normalized_shape], eps=layer.eps)
    shape = len(error), -1, math.prod(layer.normalized_shape)
    return Dense((normalized * error).reshape(shape).sum(dim=1)), None


# BatchNorm has no rule: it ties a batch's records together, so they have no gradients of their own.
_RULES: dict[type, Callable[[Any, Tensor, Tensor], Blocks]] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Conv3d: _convolution,
    nn.GroupNorm: _group_norm,
    nn.LayerNorm: _layer_norm,
    nn.RMSNorm: _rms_norm,
    nn.Embedding: _embedding,
    nn.EmbeddingBag: _embedding_bag,
}
