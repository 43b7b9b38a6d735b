"""Exact recovery of texts from a causal transformer's gradient (DAGER; Petrov et al., 2024).

A linear layer's gradient is a sum over tokens of error times input. While the inputs are fewer than
its width, its rows span them and nothing else. The first block's span says which tokens stand at
each position, and the second's which prefix each of them continues.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.errors import RunError
from fedlpl.modalities.token_space import Tokens
from fedlpl.models.network import Network, token_table
from fedlpl.models.pretrained.layers import Frame, TransformerBlock, parts_of

_CLEAR_GAP = 8.0  # between neighboring singular values
_LOST_TO_NORMS = 2  # directions that a normalized input never takes, however many there are
_SKETCH = 16  # directions outside the span, along which the whole vocabulary is screened
_SHORTLIST = 2  # times as many tokens as may be kept
_ROWS_AT_ONCE = 1024
_ALIKE = 1e-3
_MAX_ECHOES = 4  # of its first token, that a text may begin with


@dataclass(frozen=True)
class _Span:
    """What a gradient shows of a block's attention inputs, perhaps through an `adapter`'s A.

    `outside` is a basis of all that lies outside the span. `gap` says how sharply the span ends.
    """

    adapter: Tensor | None
    outside: Tensor
    gap: float

    @property
    def clear(self) -> bool:
        return self.gap >= _CLEAR_GAP

    @property
    def tolerance(self) -> float:
        """Rounding moves a true input off the span by about one over the gap."""
        return min(max(1 / self.gap, 1e-3), 0.1) if self.clear else torch.inf

    def distances(self, inputs: Tensor) -> Tensor:
        seen = inputs if self.adapter is None else inputs @ self.adapter.T
        distances: Tensor = (seen @ self.outside).norm(dim=1) / seen.norm(dim=1)
        return distances.nan_to_num(1.0)  # padding may be embedded as zeros, which lie in any span

    def sketch(self) -> Tensor:
        some = self.outside[:, :_SKETCH]
        return some if self.adapter is None else self.adapter.T @ some


class Dager(MessageAttack):
    """Recovers texts token by token, from the spans of two blocks' gradients.

    With noise no span is sharp, and it then takes whatever lies nearest.
    """

    needs = ("gradients", "text", "causal model")

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        space, (frame, blocks) = known.space, parts_of(known.model)
        assert isinstance(space, Tokens)
        assert frame is not None
        auxiliary = known.sample(space.blind_records).inputs
        lengths = (auxiliary != space.padding).sum(dim=1).clamp(min=1).float()
        usual = round(float(lengths.mean()) * known.records)
        spare = auxiliary[torch.arange(known.records, device=known.device) % len(auxiliary)]
        with torch.no_grad():
            read = [_gradient(known.network, seen.message, block) for block in blocks[:2]]
            spans = [_span(gradient, adapter, usual) for gradient, adapter in read]
            rank, clear = min(read[1][0].shape), all(span.clear for span in spans)
            if not clear and usual >= rank - _LOST_TO_NORMS:
                return Guess(spare, doubt=_outnumbered(usual, rank))
            most = space.shape[0] if clear else int(lengths.median())
            texts = _PrefixSearch(frame, blocks, spans, known.records).texts(most)
        blurred = not (
            clear or known.protocol.defense.on_message or known.protocol.defense.on_gradient
        )
        doubt = (
            f"the gradient has no sharp span, as after several steps or with {rank:,} tokens or "
            "more in a message; dager then fails, which is no privacy"
        )
        # Fewer texts than records means that some are alike, or that one begins another.
        recovered = space.rows((texts * known.records)[: known.records]) if texts else spare
        return Guess(recovered, doubt=doubt if blurred else None)


def _outnumbered(tokens: int, rank: int) -> str:
    return (
        f"a message holds about {tokens:,} tokens, which outnumber the gradient's rank of "
        f"{rank:,}; dager then fails, which is no privacy: try membership, or smaller batches"
    )


def _gradient(
    network: Network, message: Tensor, block: TransformerBlock
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of its attention's projections, and the A that they take inputs through.

    A fresh adapter has B = 0, so only B has a gradient.
    """
    of = dict(zip(map(id, network.parameters), network.unflatten(message), strict=True))
    layers: list[Any] = [block.layer.get_submodule(name) for name in block.projections]
    if not (adapted := [layer for layer in layers if hasattr(layer, "lora_A")]):
        return torch.cat([of[id(layer.weight)] for layer in layers]), None
    # The last is the values', which alone have a gradient at a text's first position.
    return of[id(adapted[-1].lora_B["default"].weight)], adapted[-1].lora_A["default"].weight


def _span(gradient: Tensor, adapter: Tensor | None, usual_rank: int) -> _Span:
    # In double precision, the Gram matrix keeps all that the gradient's own rounding left.
    squares, directions = torch.linalg.eigh(gradient.double().T @ gradient.double())
    squares, directions = squares.flip(0)[: min(gradient.shape)], directions.flip(1)
    values = squares.clamp(min=1e-16 * float(squares[0]) + 1e-300).sqrt()
    gaps = (values[:-1] / values[1:])[: len(values) - 1 - _LOST_TO_NORMS]
    # A few directions may dwarf the rest, but a span ends where only rounding is left.
    gaps = gaps.where(values[1 : len(gaps) + 1] < 1e-4 * values[0], 1.0)
    gap = float(gaps.max()) if len(gaps) else 1.0
    rank = int(gaps.argmax()) + 1 if gap >= _CLEAR_GAP else min(usual_rank, len(values) - 1)
    return _Span(adapter, directions[:, rank:].to(gradient), gap)


class _PrefixSearch:
    """Grows texts a token at a time, keeping the prefixes that lie in both spans."""

    def __init__(
        self, frame: Frame, blocks: list[TransformerBlock], spans: list[_Span], records: int
    ) -> None:
        self._frame, self._blocks, self._spans, self._records = frame, blocks, spans, records
        table = token_table(frame)
        assert table is not None
        self._vocabulary = torch.arange(len(table), device=table.device)
        some = self._vocabulary[:8]
        text = some[some != frame.padding][:3]
        plain, quick = blocks[0](frame(text[None]))[0, -1], blocks[0].continued(text[:2], text[2:])
        if (plain - quick).norm() > _ALIKE * plain.norm():
            raise RunError("dager cannot extend a prefix in this kind of model")
        # With rotary positions, the first block's input is the same at every one.
        self._by_position = not torch.equal(self._inputs(0, some), self._inputs(1, some))

    def texts(self, most: int) -> list[list[int]]:
        """Return the prefixes that nothing continues, the longest first."""
        prefixes, finished = self._vocabulary.new_zeros(1, 0), list[list[int]]()
        for position in range(most):
            if self._by_position or not position:
                tokens = self._tokens_at(position)
            if position:  # padding stands only for an empty text
                tokens = tokens[tokens != self._frame.padding]
            places, extended = self._extended(prefixes, tokens)
            real = places[~self._echoes(extended)]
            ended = ~torch.isin(torch.arange(len(prefixes), device=places.device), real)
            ended &= ~self._echoes(prefixes)
            finished += prefixes[ended].tolist()
            if not len(prefixes := extended):
                break
        prefixes = prefixes[~self._echoes(prefixes)]
        return [text for text in (*prefixes.tolist(), *reversed(finished)) if text]

    def _echoes(self, prefixes: Tensor) -> Tensor:
        """With rotary positions, a token that only repeats has the state that it has alone."""
        alike = (prefixes == prefixes[:, :1]).all(dim=1)
        return alike & (prefixes.shape[1] > 1 and not self._by_position)

    def _inputs(self, position: int, tokens: Tensor) -> Tensor:
        return self._blocks[0].attended(self._frame.at(position, tokens))[:, 0]

    def _tokens_at(self, position: int) -> Tensor:
        """Return those in the first span. Tokens and positions add, so other positions' are too."""
        span = self._spans[0]
        sketch, most = span.sketch(), len(span.outside) - span.outside.shape[1]
        parts = (self._inputs(position, x) for x in self._vocabulary.split(_ROWS_AT_ONCE))
        rough = torch.cat([(x @ sketch).norm(dim=1) / (x.norm(dim=1) + 1e-30) for x in parts])
        shortlist = rough.argsort()[: _SHORTLIST * most]
        distances, order = span.distances(self._inputs(position, shortlist)).sort()
        return shortlist[order[distances < span.tolerance][:most]]

    def _extended(self, prefixes: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the extensions that lie in the second span, and the places of their prefixes."""
        places = torch.arange(len(prefixes), device=tokens.device).repeat_interleave(len(tokens))
        tried = torch.cat([prefixes[places], tokens.repeat(len(prefixes))[:, None]], dim=1)
        if not len(tried):
            return places, tried
        first, second = self._blocks[:2]
        inputs = torch.cat([second.attended(first.continued(x, tokens))[:, 0] for x in prefixes])
        distances, order = self._spans[1].distances(inputs).sort()
        near = order[distances < self._spans[1].tolerance]
        echoes = self._echoes(tried[near])
        kept = near[~echoes][: self._records]
        if tried.shape[1] <= _MAX_ECHOES:
            kept = torch.cat([kept, near[echoes][: self._records]])
        return places[kept], tried[kept]
