"""Which tokens a batch holds, from the rows of the embedding's gradient (Melis et al., 2019)."""

import itertools
from collections.abc import Callable

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.modalities.token_space import Tokens, best_for_f1

_SHADOW_ROWS = 50_000  # of the embedding, over all the shadows
_MIN_SHADOWS = 2


class TokenRecovery(MessageAttack):
    """Names the tokens of a batch, from the rows of the embedding's gradient.

    A token that does not occur leaves its row at zero.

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
        return Guess(space.packed(present, known.records), pooled=True)


def _lengths(message: Tensor, known: MessageKnowledge) -> Tensor:
    position = known.network.embedding()
    assert position is not None
    lengths: Tensor = known.network.unflatten(message)[position].norm(dim=1)
    return lengths


def _reader(known: MessageKnowledge) -> Callable[[Tensor], Tensor]:
    """Return what gives each token's chance, from the rows' lengths."""
    space, half, numbers = known.space, len(known.own) // 2, itertools.count()
    assert isinstance(space, Tokens)

    def shadow() -> tuple[Tensor, Tensor]:
        sent = [known.shadow(next(numbers), range(half)) for _ in range(known.senders)]
        lengths = _lengths(sum((x for x, _ in sent[1:]), sent[0][0]) / known.senders, known)
        occurs = torch.zeros_like(lengths, dtype=torch.bool)
        occurs[space.distinct(torch.cat([own.inputs.long() for _, own in sent]))] = True
        return lengths, occurs

    lengths, occurs = shadow()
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
    shadows = [(lengths, occurs), *(shadow() for _ in range(count - 1))]
    truth = torch.cat([occurs[is_text] for _, occurs in shadows]).cpu()
    if truth.all() or not truth.any():
        return lambda lengths: usual.clone()
    given = torch.cat([features(lengths)[is_text.cpu()] for lengths, _ in shadows])
    fitted = LogisticRegression(C=1e3, solver="newton-cholesky").fit(given.double(), truth)
    return lambda x: torch.from_numpy(fitted.predict_proba(features(x).double())[:, 1]).to(x)
