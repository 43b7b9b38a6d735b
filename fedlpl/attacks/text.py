"""Attacks that recover texts or their tokens, from gradients or from hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedlpl.attacks.bags import token_shares
from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.searches import Steps
from fedlpl.errors import RunError
from fedlpl.modalities.spaces import Tokens, best_for_f1
from fedlpl.models.network import Network, Records, token_table
from fedlpl.models.pretrained import Frame, TransformerBlock, parts_of

_SHADOW_ROWS = 50_000  # of the embedding, over all the shadows
_MIN_SHADOWS = 2

_CLEAR_GAP = 8.0  # between neighboring singular values
_LOST_TO_NORMS = 2  # directions that a normalized input never takes, however many there are
_SKETCH = 16  # directions outside the span, along which the whole vocabulary is screened
_SHORTLIST = 2  # times as many tokens as may be kept
_ROWS_AT_ONCE = 1024
_ALIKE = 1e-3
_MAX_ECHOES = 4  # of its first token, that a text may begin with

_POSITIONS_A_FEATURE = 8  # that the map is fitted to
_MIN_POSITIONS = 4096
_RIDGE = 1e-3
_SWEEPS = 4
_TRIED = (8, 24, 64)  # tokens for one position, in turn until one matches
_ROUNDING = 1e-3  # of the distance between two tokens


class TokenRecovery(MessageAttack):
    """The attack of Melis et al. (2019) that names a batch's tokens, from the embedding's rows.

    A token that does not occur leaves its row at zero. Where the model pools its embeddings, the
    rows also say which tokens belong to one text.

    Where a defense fills or empties rows, shadow messages teach how far to believe a row's length,
    and how far the token's frequency.
    """

    needs = ("gradients", "text", "trained embedding")

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        space = known.space
        assert isinstance(space, Tokens)
        chances = known.once(_reader)(_lengths(seen.message, known))
        chances[space.special[space.special >= 0]] = 0
        best = best_for_f1(chances)
        present = best[chances[best] > 0]
        return Guess(_by_text(present, seen.message, known, space), pooled=True)


def _rows(message: Tensor, known: MessageKnowledge) -> Tensor:
    position = known.network.embedding()
    assert position is not None
    return known.network.unflatten(message)[position]


def _lengths(message: Tensor, known: MessageKnowledge) -> Tensor:
    lengths: Tensor = _rows(message, known).norm(dim=1)
    return lengths


def _by_text(tokens: Tensor, message: Tensor, known: MessageKnowledge, space: Tokens) -> Tensor:
    """Return a row of tokens for each text. Those with no known text go to the texts left over."""
    rows, usual = _rows(message, known), known.once(_usual)[tokens]
    heard = rows[tokens].any(dim=1)
    noise = float(rows.norm(dim=1).index_fill(0, tokens, torch.nan).nanmedian().nan_to_num(0))
    shares = token_shares(rows[tokens[heard]], usual[heard], known.records, noise)
    # A text that was not told apart still has the tokens that most texts have.
    has = (usual > 0.5).repeat(known.records, 1)
    has[: len(shares), heard] = shares > 0.5
    bags: list[list[int]] = [[] for _ in has]
    # Each token gets one place before any gets a second, so that a wrong split loses none.
    for token, marks in zip(tokens.tolist(), has.T.tolist(), strict=True):
        owners = list(compress(bags, marks)) or bags[len(shares) :]
        roomy = [bag for bag in owners if len(bag) < space.shape[0]]
        min(roomy or bags, key=len).append(token)
    for bag, row in zip(bags, has, strict=True):
        bag += [token for token in tokens[row].tolist() if token not in bag]
    return space.rows([bag[: space.shape[0]] for bag in bags])


def _usual(known: MessageKnowledge) -> Tensor:
    """Return, for each row of the embedding, the share of its own texts that have that token."""
    space, table = known.space, token_table(known.model)
    assert isinstance(space, Tokens)
    assert table is not None
    shares = space.chances(known.sample(space.blind_records).inputs.long(), 1)
    return pad(shares, (0, len(table) - len(shares)))


def _reader(known: MessageKnowledge) -> Callable[[Tensor], Tensor]:
    """Return what gives each token's chance, from the rows' lengths."""
    space, half = known.space, len(known.own) // 2
    assert isinstance(space, Tokens)

    def shadow(number: int) -> tuple[Tensor, Tensor]:
        message, batches = known.shadow_sum(number, range(half))
        lengths = _lengths(message, known)
        occurs = torch.zeros_like(lengths, dtype=torch.bool)
        occurs[space.distinct(torch.cat([batch.inputs.long() for batch in batches]))] = True
        return lengths, occurs

    lengths, occurs = shadow(0)
    is_text = space.is_text(torch.arange(len(lengths), device=known.device))
    if torch.equal((lengths > 0) & is_text, occurs) and not known.protocol.defense.on_message:
        return lambda lengths: (lengths > 0).float()
    others = known.own.inputs[half:].long().to(known.device)
    usual, seen = torch.zeros_like(lengths), space.chances(others, known.records)
    usual[: len(seen)] = seen
    prior = usual.clamp(min=0.3 * min(1, known.records / len(others))).logit(1e-4)

    def features(lengths: Tensor) -> Tensor:
        ranks = lengths.argsort(stable=True).argsort() / len(lengths)
        energy = lengths.square() / (lengths[lengths > 0].square().nanmedian() + 1e-30)
        columns = [prior, lengths > 0, energy.log1p(), energy.clamp(max=4), -(1 - ranks).log()]
        return torch.stack(columns, dim=1).nan_to_num(0).cpu()

    count = max(_MIN_SHADOWS, known.affordable(_SHADOW_ROWS) // len(lengths) // known.senders)
    shadows = [(lengths, occurs), *map(shadow, range(1, count))]
    truth = torch.cat([occurs[is_text] for _, occurs in shadows]).cpu()
    if truth.all() or not truth.any():
        return lambda lengths: usual.clone()
    given = torch.cat([features(lengths)[is_text.cpu()] for lengths, _ in shadows])
    fitted = LogisticRegression(C=1e3, solver="newton-cholesky").fit(given.double(), truth)
    return lambda rows: torch.tensor(fitted.predict_proba(features(rows).double())[:, 1]).to(rows)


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
    """Exact recovery of texts from a causal transformer's gradient (DAGER; Petrov et al., 2024).

    A linear layer's gradient is a sum over tokens of error times input. While the inputs are fewer
    than its width, its rows span them and nothing else. The first block's span says which tokens
    stand at each position, and the second's which prefix each of them continues.

    With noise no span is sharp, and it then takes whatever lies nearest.

    Once a message's tokens outnumber the model's width or the rank of `--lora`, it fails. That is
    no privacy, and the result is then inconclusive.
    """

    needs = ("gradients", "text", "causal model")

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        space, (frame, blocks) = known.space, parts_of(known.model)
        assert isinstance(space, Tokens)
        assert frame is not None
        auxiliary = known.sample(space.blind_records).inputs
        lengths = (auxiliary != space.padding).sum(dim=1).clamp(min=1).float()
        usual = round(float(lengths.mean()) * known.records)
        with torch.no_grad():
            read = [_gradient(known.network, seen.message, block) for block in blocks[:2]]
            spans = [_span(gradient, adapter, usual) for gradient, adapter in read]
            rank, clear = min(read[1][0].shape), all(span.clear for span in spans)
            if not clear and usual >= rank - _LOST_TO_NORMS:
                return Guess(known.other_records(), doubt=_outnumbered(usual, rank))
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
        rows = (texts * known.records)[: known.records]
        recovered = space.rows(rows) if rows else known.other_records()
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
    """A search that grows texts a token at a time, keeping the prefixes that lie in both spans."""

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
        parts = (self._inputs(position, some) for some in self._vocabulary.split(_ROWS_AT_ONCE))
        rough = torch.cat(
            [(inputs @ sketch).norm(dim=1) / (inputs.norm(dim=1) + 1e-30) for inputs in parts]
        )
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
        states = (first.continued(prefix, tokens) for prefix in prefixes)
        inputs = torch.cat([second.attended(state)[:, 0] for state in states])
        distances, order = self._spans[1].distances(inputs).sort()
        near = order[distances < self._spans[1].tolerance]
        echoes = self._echoes(tried[near])
        kept = near[~echoes][: self._records]
        if tried.shape[1] <= _MAX_ECHOES:
            kept = torch.cat([kept, near[echoes][: self._records]])
        return places[kept], tried[kept]


class HiddenStates(MessageAttack):
    """Texts from a transformer's hidden states, after SipIt (Nikolaou et al., 2025).

    In a causal model a state depends only on the tokens up to it, so given the prefix, the true
    token is the one whose state matches. Trying a whole vocabulary costs too much, so a linear map
    from states to embeddings says which tokens to try.

    First all positions are guessed at once. Then up to `steps` of a text's are put right.
    """

    needs = ("activations", "text", "token states")

    steps: Steps = 32

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        inverse = known.once(_StateInverter)
        with known.network.predicting():
            steps = self.affordable_steps(self.steps, known)
            return Guess(torch.stack([inverse.text(row, steps) for row in seen.message]))


class _StateInverter:
    """A map from hidden states back to tokens.

    Its own states go through the defense too, so it learns what that lets through.
    """

    def __init__(self, known: MessageKnowledge) -> None:
        assert isinstance(known.space, Tokens)
        table = token_table(known.model)
        assert table is not None
        self._known, self._space = known, known.space
        self._table = table.detach() - table.detach().mean(dim=0)
        generator = known.generator("hidden states")
        tokens = self._lessons(
            generator, max(_MIN_POSITIONS, _POSITIONS_A_FEATURE * table.shape[1])
        )
        with known.network.predicting():
            clean = self._states(tokens)
        defense, present = known.protocol.defense, tokens != self._space.padding
        sent = defense.protect(clean.flatten(1).clone(), generator).view_as(clean)
        self._center = sent[present].mean(dim=0)
        self._map = _ridge(sent[present] - self._center, self._table[tokens[present]])
        with_one = torch.cat([sent, torch.ones_like(sent[..., :1])], dim=2).flatten(0, 1)
        self._presence = _ridge(with_one, present.view(-1, 1).float() - 0.5)
        expected = defense.expected(clean.flatten(1)).view_as(clean)
        noise = ((sent - expected)[present] @ self._map).norm(dim=1).quantile(0.99)
        self._tolerance = float(noise + _ROUNDING * self._table.norm(dim=1).mean())

    def text(self, row: Tensor, repairs: int) -> Tensor:
        states = row.view(*self._space.shape, -1)
        length, wanted = self._length(states), (states - self._center) @ self._map
        tokens = self._space.rows([self._nearest(wanted[:length])[:, 0].tolist()])[0]
        misses = self._misses(tokens[None], wanted)[0, :length]
        for _ in range(_SWEEPS):
            if not (wrong := misses.norm(dim=1) > self._tolerance).any():
                return tokens
            tried, places = tokens.clone(), wrong.nonzero()[:, 0]
            tried[places] = self._nearest(self._table[tokens[places]] + misses[places])[:, 0]
            after = self._misses(tried[None], wanted)[0, :length]
            if after.norm(dim=1).sum() >= misses.norm(dim=1).sum():
                break
            tokens, misses = tried, after
        start = 0
        for _ in range(repairs):
            if not len(places := (misses[start:].norm(dim=1) > self._tolerance).nonzero()):
                break
            start += int(places[0])
            tokens, misses = self._repaired(tokens, misses, start, wanted)
            start += 1
        return tokens

    def _repaired(
        self, tokens: Tensor, misses: Tensor, place: int, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Try the tokens that lie where the best so far misses towards."""
        tried = tokens[place : place + 1]
        for count in _TRIED:
            aim = self._table[tokens[place]] + misses[place]
            near = self._nearest(aim[None], len(tried) + count)[0]
            if not len(near := near[~torch.isin(near, tried)][:count]):
                break
            texts, tried = tokens.repeat(len(near), 1), torch.cat([tried, near])
            texts[:, place] = near
            after = self._misses(texts, wanted)[:, : len(misses)]
            distance, best = after[:, place].norm(dim=1).min(dim=0)
            if distance < misses[place].norm():
                tokens, misses = texts[best], after[best]
            if distance <= self._tolerance:
                break
        return tokens, misses

    def _misses(self, tokens: Tensor, wanted: Tensor) -> Tensor:
        """Return [text, position, feature]: how far each state falls short, as an embedding."""
        states = self._states(tokens)
        states = self._known.protocol.defense.expected(states.flatten(1)).view_as(states)
        return wanted - (states - self._center) @ self._map

    def _nearest(self, embeddings: Tensor, count: int = 1) -> Tensor:
        scores = embeddings @ self._directions.T
        scores[:, self._space.padding] = -torch.inf
        return scores.topk(min(count, scores.shape[1] - 1), dim=1).indices

    @cached_property
    def _directions(self) -> Tensor:
        return normalize(self._table, dim=1)

    def _length(self, states: Tensor) -> int:
        if not (filled := states.any(dim=1)).all():
            return int(filled.nonzero().max()) + 1 if filled.any() else 0
        if self._pads_with_zeros and not self._known.protocol.defense.on_message:
            return len(states)
        votes = states @ self._presence[:-1, 0] + self._presence[-1]
        return int(votes.cumsum(dim=0).argmax()) + 1

    @cached_property
    def _pads_with_zeros(self) -> bool:
        return not self._states(self._space.rows([[]]))[0, -1].any()

    def _states(self, tokens: Tensor) -> Tensor:
        return self._known.network.encode(Records(tokens, tokens[:, 0]))[0]

    def _lessons(self, generator: torch.Generator, positions: int) -> Tensor:
        """Return its own texts with half their tokens drawn at random, to cover the vocabulary."""
        texts = self._known.sample(self._space.blind_records).inputs.long()
        lengths = (texts != self._space.padding).sum(dim=1).clamp(min=1)
        count = min(
            int(positions / lengths.float().mean()) + 1, 16 * positions // texts.shape[1] + 1
        )
        texts = texts[torch.arange(count, device=texts.device) % len(texts)]
        drawn = torch.randint(
            len(self._table), texts.shape, generator=generator, device=texts.device
        )
        coins = torch.rand(texts.shape, generator=generator, device=texts.device) < 0.5
        return drawn.where(coins & self._space.is_text(texts) & self._space.is_text(drawn), texts)


def _ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return ridge regression's weights, as [feature, target].

    A few features may dwarf the rest, so each is held back in proportion to its own size.
    """
    sizes = inputs.double().norm(dim=0).cpu() + 1e-15
    ridge = Ridge(_RIDGE, fit_intercept=False)
    ridge.fit((inputs.cpu() / sizes).numpy(), targets.double().cpu().numpy())
    weights: Tensor = torch.from_numpy(ridge.coef_) / sizes
    return weights.reshape(-1, len(sizes)).T.to(inputs)
