"""What a valid text is, as a row of token ids, and how alike two texts are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedlpl.modalities.spaces import Space


class Tokens(Space):
    """The valid texts, as rows of token ids.

    Ids below `size`, where that is known. The `special` ones, such as `padding`, are no text.
    """

    center_name, search_rate = "commonest text", 0.0
    blind_records, reference_records, decoder_batch = 1000, 512, 32

    def __init__(
        self,
        length: int,
        size: int | None,
        padding: int,
        special: Sequence[int],
        device: torch.device,
    ) -> None:
        self.shape, self.padding = (length,), padding
        self.special = torch.tensor(special, device=device)
        self.low, self.high = torch.tensor([0, (size or 2**24) - 1], device=device)

    def nearest(self, records: Tensor) -> Tensor:
        return records.round().long().clamp(self.low, self.high)

    def is_text(self, tokens: Tensor) -> Tensor:
        """Mark the tokens that are not special."""
        return ~torch.isin(tokens, self.special)

    def lists(self, records: Tensor) -> list[list[int]]:
        """Return each record's tokens, without the special ones."""
        return [
            row[kept].tolist() for row, kept in zip(records, self.is_text(records), strict=True)
        ]

    def distinct(self, records: Tensor) -> Tensor:
        """Return the tokens that occur in any of them."""
        tokens: Tensor = records.unique()
        return tokens[self.is_text(tokens)]

    def rows(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Return lists of tokens as padded rows."""
        rows = self.special.new_full((len(texts), *self.shape), self.padding)
        for row, text in zip(rows, texts, strict=True):
            row[: len(text)] = row.new_tensor(text)
        return rows

    def packed(self, tokens: Tensor, records: int) -> Tensor:
        """Deal tokens out to so many records, as far as those have room."""
        tokens = tokens[: records * self.shape[0]]
        return self.rows([tokens[start::records].tolist() for start in range(records)])

    def firsts(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """Return each record's tokens sorted, and where a token of its text first stands there."""
        ordered = records.sort(dim=1).values
        new = ordered.diff(dim=1, prepend=ordered[:, :1] - 1) != 0
        return ordered, new & self.is_text(ordered)

    def chances(self, own: Tensor, records: int) -> Tensor:
        """Return, by id up to the highest there, each token's chance to be in such a batch."""
        ordered, first = self.firsts(own)
        shares = torch.bincount(ordered[first], minlength=1) / (len(own) + 1)
        return 1 - (1 - shares) ** records

    def costs(self, some: Tensor, others: Tensor) -> Tensor:
        """One less the F1 of their sets of tokens."""
        known, marks, sizes = some.unique(), [], []
        for records in (some, others):
            ordered, first = self.firsts(records)
            places = torch.searchsorted(known, ordered).clamp(max=len(known) - 1)
            has = (first & (known[places] == ordered)).float()
            marks.append(has.new_zeros(len(records), len(known)).scatter_add_(1, places, has))
            sizes.append(first.sum(dim=1))
        f1: Tensor = (2 * marks[0] @ marks[1].T + 1e-6) / (sizes[0][:, None] + sizes[1] + 1e-6)
        return 1 - f1

    def ties(self, true: Tensor, guessed: Tensor) -> Tensor:
        apart = torch.cdist(true.double(), guessed.double(), p=0)
        return apart / (4 * len(true) * self.shape[0] ** 3)

    def centers(self, groups: Tensor) -> Tensor:
        return self.rows([_commonest(self.lists(group)) for group in groups])

    def recombined(self, own: Tensor, draw: Callable[[], Tensor]) -> dict[str, Tensor]:
        """The set of tokens with the best expected F1."""
        records = len(draw())
        return {"commonest tokens": self.packed(best_for_f1(self.chances(own, records)), records)}


def best_for_f1(chances: Tensor) -> Tensor:
    """Return the likeliest tokens, as many as have the best expected F1."""
    ordered, order = chances.sort(descending=True, stable=True)
    sizes = torch.arange(1, len(order) + 1, device=order.device)
    best = int((ordered.cumsum(dim=0) / (sizes + ordered.sum())).argmax())
    return order[: best + 1]


def _commonest(texts: Sequence[Sequence[int]]) -> list[int]:
    """Return a text of the usual length, with the tokens that most have, in their usual order."""
    places = defaultdict(list)
    for text in texts:
        seen: Counter[int] = Counter()
        for place, token in enumerate(text):
            seen[token] += 1
            places[token, seen[token]].append(place / len(text))
    length = int(np.median([len(text) for text in texts]))
    kept = sorted(places, key=lambda use: -len(places[use]))[:length]
    return [token for token, _ in sorted(kept, key=lambda x: sum(places[x]) / len(places[x]))]


def rouge_n(true: Sequence[int], guessed: Sequence[int], n: int) -> float:
    """Return the F1 of the runs of n tokens (Lin, 2004).

    >>> rouge_n([1, 2, 2, 3], [2, 3, 4, 5], 1), rouge_n([1, 2, 3], [2, 3, 1], 2)
    (0.5, 0.5)
    """
    ours, theirs = (
        Counter(zip(*(text[start:] for start in range(n)), strict=False))
        for text in (guessed, true)
    )
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else float(true == guessed)


def rouge_l(true: Sequence[int], guessed: Sequence[int]) -> float:
    """Return the F1 of the longest common subsequence, found a row of bits at a time.

    >>> rouge_l([1, 2, 3, 4], [1, 3, 2, 4])
    0.75
    """
    places: dict[int, int] = defaultdict(int)
    for place, token in enumerate(true):
        places[token] |= 1 << place
    row = every = (1 << len(true)) - 1
    for token in guessed:
        matches = row & places[token]
        row = ((row + matches) | (row - matches)) & every
    total = len(true) + len(guessed)
    return 2 * (len(true) - row.bit_count()) / total if total else 1.0
