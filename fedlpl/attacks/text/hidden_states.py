"""Texts from a transformer's hidden states, after SipIt (Nikolaou et al., 2025).

In a causal model a state depends only on the tokens up to it, so given the prefix, the true token
is the one whose state matches. Trying a whole vocabulary costs too much, so a linear map from
states to embeddings says which tokens to try.
"""

from functools import cached_property

import torch
from sklearn.linear_model import Ridge
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.searches import Steps
from fedlpl.modalities.token_space import Tokens
from fedlpl.models.network import Records, token_table

_POSITIONS_A_FEATURE = 8  # that the map is fitted to
_MIN_POSITIONS = 4096
_RIDGE = 1e-3
_SWEEPS = 4
_TRIED = (8, 24, 64)  # tokens for one position, in turn until one matches
_ROUNDING = 1e-3  # of the distance between two tokens


class HiddenStates(MessageAttack):
    """Recovers texts from their hidden states.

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
    """Maps hidden states back to tokens.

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
