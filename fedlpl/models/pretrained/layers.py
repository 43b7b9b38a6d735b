"""A transformer as a chain of layers, each of which passes on one tensor.

That tensor is [record, position, feature], and is zero where a text is padded. A model prepares its
blocks' other arguments, such as masks, in its own way. So its `Frame`, which is the model with gaps
where the blocks were, is run to see what it would give them.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedlpl.models.stages import TokenStage

_TOKENS_AT_ONCE = 4096  # where no gradient is taken


class _Enough(Exception):
    """Ends a pass that has shown what was wanted."""


class Call(NamedTuple):
    """The arguments that a model gave to one of its blocks."""

    states: Tensor
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Gap(nn.Module):
    """Notes a block's arguments. Some models' blocks return their states `in_a_tuple`."""

    def __init__(self, calls: list[Call], in_a_tuple: bool, last: bool) -> None:
        super().__init__()
        self._calls, self._in_a_tuple, self._last = calls, in_a_tuple, last

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        self._calls.append(Call(hidden_states, arguments, keywords))
        if self._last:
            raise _Enough
        return (hidden_states,) if self._in_a_tuple else hidden_states


class Frame(TokenStage):
    """The first layer: it embeds the tokens. In a `causal` model no state sees a later token."""

    def __init__(self, backbone: nn.Module, calls: list[Call], padding: int, causal: bool) -> None:
        super().__init__()
        self.backbone, self._calls, self.padding, self.causal = backbone, calls, padding, causal

    def forward(self, tokens: Tensor) -> Tensor:
        present = _from_the_start(tokens != self.padding)
        return self.calls(tokens, present.long())[0].states * present[..., None]

    def at(self, position: int, tokens: Tensor) -> Tensor:
        """Return [token, 1, feature]: each of the tokens, embedded at this position."""
        alone, places = tokens[:, None], tokens.new_full((1, 1), position)
        return self.calls(alone, torch.ones_like(alone), position_ids=places)[0].states

    def calls(self, tokens: Tensor, mask: Tensor, **keywords: Tensor) -> list[Call]:
        """Run the model on these tokens, and return what it would give each block."""
        with suppress(_Enough):
            self.backbone(input_ids=tokens, attention_mask=mask, **keywords)
        calls, self._calls[:] = [*self._calls], []
        return calls


class TransformerBlock(TokenStage):
    """One block of a transformer, as a layer from states to states.

    `projections` name its layers that make the attention's queries, keys and values.
    """

    def __init__(self, layer: nn.Module, frame: Frame, place: int, projections: list[str]) -> None:
        super().__init__()
        self.layer, self.projections = layer, projections
        self._of = frame, place  # in a tuple, since the frame's weights are not this layer's

    def forward(self, states: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and len(states) > (most := _records_at_once(states)):
            return torch.cat([self.forward(some) for some in states.split(most)])
        present = present_in(states)
        length = int(present.any(dim=0).nonzero().max()) + 1
        outputs = self._run(states[:, :length], present[:, :length]) * present[:, :length, None]
        return nn.functional.pad(outputs, (0, 0, 0, states.shape[1] - length))

    def attended(self, states: Tensor) -> Tensor:
        """Return what its `projections` are given, for states with no padding."""
        given: list[Tensor] = []

        def stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            given.append(inputs[0])
            raise _Enough

        first = self.layer.get_submodule(self.projections[0])
        with first.register_forward_pre_hook(stop), suppress(_Enough):
            self._run(states, present_in(states[:1]))
        return given[0]

    def continued(self, prefix: Tensor, tokens: Tensor) -> Tensor:
        """Return, for a first block, [token, 1, feature]: each token's state after the prefix.

        They go as one sequence, in which each sees the prefix and itself.
        """
        start, every = len(prefix), torch.arange(len(prefix) + len(tokens), device=tokens.device)
        sees = (every[:, None] == every) | ((every < start) & (every < every[:, None]))
        mask = torch.zeros_like(sees, dtype=torch.float32).masked_fill_(~sees, -torch.inf)
        given, places = torch.cat([prefix, tokens])[None], every.clamp(max=start)[None]
        call = self._of[0].calls(given, mask[None, None], position_ids=places)[0]
        return self._called(call.states, call)[0, start:, None]

    def _run(self, states: Tensor, present: Tensor) -> Tensor:
        frame, place = self._of
        with torch.no_grad():
            call = frame.calls(torch.zeros_like(present, dtype=torch.long), present.long())[place]
        return self._called(states, call)

    def _called(self, states: Tensor, call: Call) -> Tensor:
        returned = self.layer(states, *call.arguments, **call.keywords)
        first: Tensor = returned[0] if isinstance(returned, tuple) else returned
        return first


class MeanState(TokenStage):
    """The mean over a text's positions, after the model's last `norms`."""

    def __init__(self, norms: list[nn.Module]) -> None:
        super().__init__()
        self.norms = nn.Sequential(*norms)

    def forward(self, states: Tensor) -> Tensor:
        present = present_in(states)[..., None]
        mean: Tensor = (self.norms(states) * present).sum(dim=1) / present.sum(dim=1)
        return mean


def present_in(states: Tensor) -> Tensor:
    """Mark the positions of [record, position, feature] that are not padding."""
    return _from_the_start(states.detach().any(dim=2))


def _from_the_start(present: Tensor) -> Tensor:
    """An empty text is read as one token of padding, since attention needs something."""
    present[:, 0] = True
    return present


def _records_at_once(states: Tensor) -> int:
    return max(1, _TOKENS_AT_ONCE // states.shape[1])


def parts_of(model: nn.Module) -> tuple[Frame | None, list[TransformerBlock]]:
    """Return its frame and its blocks, which only a pretrained transformer has."""
    frame = next((layer for layer in model.modules() if isinstance(layer, Frame)), None)
    return frame, [layer for layer in model.modules() if isinstance(layer, TransformerBlock)]
