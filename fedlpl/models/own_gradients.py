"""Per-sample gradients from a pass of each record alone, which is right for any model."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.models.network import Network, Records
from fedlpl.models.per_sample import Contributions, Dense, PerSampleGradients
from fedlpl.models.recurrence import WrittenOut
from fedlpl.models.stages import stages_of, takes_tokens

MAX_VALUES = 2**26  # of gradients at once: 256 MB
_AT_ONCE = 64  # records, whose activations vmap holds together

warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented")


def gradient_rows(network: Network, records: Records, wanted: Sequence[Tensor]) -> list[Tensor]:
    """Return a [record, weight] matrix of gradients for each of the wanted parameters."""
    quick = all(stage.vectorizes for stage in stages_of(network.module))
    quick &= not takes_tokens(network.module)
    return (vectorized if quick else looped)(network, records, wanted)


def contributed(network: Network, batch: Records, contributions: Contributions) -> Tensor:
    """The sum of what the records contribute, over all the parameters. The batch may be empty."""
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
