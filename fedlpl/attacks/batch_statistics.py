"""What BatchNorm's statistics, which a client sends beside its message, say of its batch."""

from functools import partial

import torch
from torch import Tensor, nn

from fedlpl.attacks.client_model import ClientModel
from fedlpl.attacks.knowledge import MessageKnowledge

_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_MIN_VARIANCE = 1e-5


def batch_statistics(known: MessageKnowledge, moved: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Return a batch's mean and unbiased variance at each BatchNorm, by the layer's name.

    One step moves a running statistic a known share of the way to the batch's, so how far they
    `moved` gives the batch's own away. After more steps, or in a sum, they are no one batch's.
    """
    if not known.local_steps == known.senders == 1:
        return {}
    buffers, found = known.network.buffers, {}
    moves = dict(zip(map(id, buffers), moved.split([x.numel() for x in buffers]), strict=True))
    for name, layer in known.model.named_modules():
        if not (isinstance(layer, _BATCH_NORM) and layer.momentum):
            continue
        pair = layer.running_mean, layer.running_var
        # A layer that the client freezes or keeps to itself comes back as it went.
        if all(id(x) in moves for x in pair) and moves[id(pair[1])].any():
            mean, variance = (x + moves[id(x)] / layer.momentum for x in pair)
            found[name] = mean, variance.clamp(min=0)
    return found


class BatchStatistics:
    """How far candidate batches' means and variances are from a client's (Yin et al., 2021)."""

    def __init__(self, known: MessageKnowledge, moved: Tensor) -> None:
        self._model = ClientModel(known.model, known.client.pair[0]).model
        self._misfits: list[Tensor] = []
        found = batch_statistics(known, moved)
        self.layers = len(found)
        for name, (mean, variance) in found.items():
            compare = partial(self._compare, mean, variance + _MIN_VARIANCE)
            self._model.get_submodule(name).register_forward_pre_hook(compare)

    def misfit(self, records: Tensor) -> Tensor:
        """Return, for each of [restart, record, ...], the layers' mean distance."""
        if not self.layers:
            return records.new_zeros(len(records))
        means = []
        for batch in records:
            self._misfits = []
            self._model(batch)
            means.append(torch.stack(self._misfits).mean())
        return torch.stack(means)

    def _compare(self, mean: Tensor, variance: Tensor, _: nn.Module, given: tuple[Tensor]) -> None:
        """Note the distance in the channels' own deviations, so that every layer counts alike."""
        our_variance, our_mean = torch.var_mean(given[0], [0, *range(2, given[0].dim())])
        shift = (our_mean - mean).square() / variance
        stretch = ((our_variance + _MIN_VARIANCE) / variance).log().square() / 2
        self._misfits.append(((shift + stretch).mean() + 1e-12).sqrt())
