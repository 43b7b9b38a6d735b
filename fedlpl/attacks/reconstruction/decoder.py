"""Records from their activations, by a network that is trained on the attacker's own."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.preimage import Preimage
from fedlpl.attacks.reconstruction.searches import Steps
from fedlpl.defenses.turn import Step
from fedlpl.errors import RunError
from fedlpl.modalities.spaces import Table
from fedlpl.models.architectures import channel_axis, channels_first
from fedlpl.models.network import Records, seeded
from fedlpl.runtime.randomness import integer_seed

_MAX_RECORDS = 10_000
_MAX_VALUES = 2**26  # of activations
_WIDTH = 256
_CHANNELS = 32
_RATE = 3e-3
_CHECKS = 20
_SPARE = 0.1  # of its records, which it never trains on
_ROWS_TO_CHECK = 128
_MAX_FEATURES_TO_SOLVE = 1024  # the cost grows with their square
# By the number of axes beside the channels.
_LAYERS: dict[int, tuple[Callable[..., nn.Module], ...]] = {
    1: (nn.Conv1d, nn.ConvTranspose1d, nn.AdaptiveAvgPool1d),
    2: (nn.Conv2d, nn.ConvTranspose2d, nn.AdaptiveAvgPool2d),
    3: (nn.Conv3d, nn.ConvTranspose3d, nn.AdaptiveAvgPool3d),
}


class Decoder(MessageAttack):
    """The attack that recovers records from their activations, by training a decoder.

    Its own activations go through the defense too, so it learns whatever that lets through.
    A table's rows are then solved for, from where the decoder left them.
    """

    needs = ("activations", "numbers")

    steps: Steps = 1500

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        records = self._decoded(seen.message, known)
        if search := known.once(self._preimage):
            with known.network.predicting():
                records = search.rows(records, seen.message, seen.generator)
        return Guess(records)

    def _decoded(self, activations: Tensor, known: MessageKnowledge) -> Tensor:
        decoded = known.once(self._trained)(activations).detach()
        return known.space.nearest(known.space.unstandardized(decoded))

    def _preimage(self, known: MessageKnowledge) -> Preimage | None:
        """Return the search for a table's rows, if it helps on rows that the decoder never saw.

        Under much noise it does not: it fits the noise, where the decoder knows the usual rows.
        """
        if not isinstance(table := known.space, Table) or table.shape[0] > _MAX_FEATURES_TO_SOLVE:
            return None
        own = known.sample(min(_ROWS_TO_CHECK, math.ceil(len(known.own) * _SPARE)))
        sent = _released(own, known)
        decoded = self._decoded(sent, known)

        def encode(rows: Tensor) -> Tensor:
            return known.network.encode(Records(rows, own.labels.new_zeros(len(rows))))[0]

        with known.network.predicting():
            search = Preimage(encode, table, own.inputs, sent)
            tried = decoded, search.rows(decoded, sent, known.generator("preimage"))
        before, after = (float(table.costs(own.inputs, rows).diagonal().sum()) for rows in tried)
        return search if after <= before else None

    def _trained(self, known: MessageKnowledge) -> nn.Module:
        """Kept as it was when it did best on a tenth of the records, which it never trains on."""
        with known.network.predicting():
            shape = known.network.encode(known.sample(2))[0].shape[1:]
        auxiliary = known.sample(min(_MAX_RECORDS, _MAX_VALUES // math.prod(shape)))
        rows, records = _released(auxiliary, known), known.space.standardized(auxiliary.inputs)
        generator = known.generator("decoder")
        build = partial(_DecoderNetwork, rows.cpu(), shape, records.cpu())
        network = seeded(build, integer_seed(known.seed, "decoder")).to(known.device)
        optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=True)
        steps = self.affordable_steps(self.steps, known)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        spare, size = math.ceil(len(rows) * _SPARE), known.space.decoder_batch
        lowest, best = math.inf, network
        for step in range(steps, 0, -1):
            some = torch.randint(spare, len(rows), [size], generator=generator, device=known.device)
            optimizer.zero_grad()
            known.space.loss(network(rows[some]), records[some]).backward()
            optimizer.step()
            decay.step()
            if (step - 1) % math.ceil(steps / _CHECKS) == 0:
                with torch.no_grad():
                    loss = float(known.space.loss(network(rows[:spare]), records[:spare]))
                if not math.isfinite(loss):
                    raise RunError("the decoder's training diverged")
                if loss < lowest:
                    lowest, best = loss, copy.deepcopy(network)
        return best


class _DecoderNetwork(nn.Module):
    """A network from standardized activations to a record's difference from the mean one."""

    center: Tensor
    scale: Tensor
    usual: Tensor

    def __init__(self, rows: Tensor, shape: torch.Size, records: Tensor) -> None:
        super().__init__()
        spread = rows.std(dim=0)
        self.register_buffer("center", rows.mean(dim=0))
        self.register_buffer("scale", spread + 0.1 * spread.mean() + 1e-12)
        self.register_buffer("usual", records.mean(dim=0))
        record = channels_first(records).shape[1:]
        maps = len(shape) == len(record) and len(record) - 1 in _LAYERS
        self.layers = _Upsampling(shape, records) if maps else _dense(shape, self.usual)

    def forward(self, rows: Tensor) -> Tensor:
        change: Tensor = self.layers((rows - self.center) / self.scale)
        return self.usual + change.reshape(-1, *self.usual.shape)


def _dense(shape: torch.Size, record: Tensor) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(math.prod(shape), _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH), nn.GELU()),
        nn.Linear(_WIDTH, record.numel()),
    )


class _Upsampling(nn.Module):
    """A decoder of feature maps, in which each place paints the patch that it came from."""

    def __init__(self, shape: torch.Size, records: Tensor) -> None:
        super().__init__()
        self._shape, self._axis = shape, 1 + (channel_axis(tuple(records.shape[1:])) or 0)
        # Recurrent layers and attention leave a series' steps first, as they came.
        self._maps_last = self._axis > 1 and shape[:-1] == records.shape[1:-1]
        inputs, *small = (shape[-1], *shape[:-1]) if self._maps_last else shape
        outputs, *large = channels_first(records).shape[1:]
        sides = list(zip(small, large, strict=True))
        ratio = min((big - 1) / max(little - 1, 1) for little, big in sides)
        stride = 2 ** int(math.log2(max(1, ratio)))
        # A kernel below the stride would leave places unpainted. What runs over is cut off.
        self._kept = (slice(None), slice(None), *(slice(side) for side in large))
        kernel = tuple(max(stride, big - stride * (little - 1)) for little, big in sides)
        channels = max(_CHANNELS, min(inputs, _WIDTH))
        convolution, transposed, pooling = _LAYERS[len(sides)]
        self.layers = nn.Sequential(
            convolution(inputs, channels, 3, padding=1),
            nn.GELU(),
            transposed(channels, outputs, kernel, stride),
            pooling(tuple(large)) if any(little > big for little, big in sides) else nn.Identity(),
        )

    def forward(self, rows: Tensor) -> Tensor:
        maps = rows.unflatten(1, self._shape)
        painted: Tensor = self.layers(maps.movedim(-1, 1) if self._maps_last else maps)
        return painted[self._kept].movedim(1, self._axis)


def _released(auxiliary: Records, known: MessageKnowledge) -> Tensor:
    step = Step(known.batch_size, 1.0, known.generator("activations"), {})
    weights, parts = known.network.weights, auxiliary.batches(known.device)
    return torch.cat([known.trainer.release(weights, part, step, known.eraser) for part in parts])
