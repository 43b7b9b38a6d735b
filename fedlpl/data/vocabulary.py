"""Turns texts into rows of token ids, and back."""

import heapq
import itertools
import re
import string
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedlpl.common.arrays import Ints

_MAX_SIZE = 2048
_MAX_WORDS = 20_000  # the commonest, which merges are learned from
_MIN_USES = 2
_MARKS = re.escape(string.punctuation)
# Some scripts have no spaces, so a long run is cut into words.
_WORD = re.compile(rf" ?(?:[^ {_MARKS}]{{1,24}}|[{_MARKS}])")
_CHARACTERS_A_TOKEN = 100  # more than any token holds, so the rest of a text need not be read

Pair = tuple[int, int]


class Vocabulary(ABC):
    """A way to turn texts into token ids, and back.

    Ids lie below `size`. `padding` fills a short text's row, and `special` ids hold no text.
    """

    size: int
    padding: int
    special: tuple[int, ...]
    longest: int | None = None  # the most tokens that the model takes

    @abstractmethod
    def tokens(self, texts: Sequence[str], most: int) -> list[list[int]]:
        """Return each text's token ids, at most so many."""

    @abstractmethod
    def text(self, tokens: Sequence[int]) -> str:
        """Return the text that these token ids spell."""


@dataclass(frozen=True)
class TextEncoding:
    """A vocabulary, and how many of the texts were cut to `length` tokens or had none."""

    vocabulary: Vocabulary
    length: int
    truncated: int
    empty: int


def tokenized(texts: Sequence[str], vocabulary: Vocabulary, most: int) -> tuple[Ints, TextEncoding]:
    """Return the texts' token ids as [text, position], padded at the end, and their encoding."""
    length = min(most, vocabulary.longest or most)
    starts = [text[: _CHARACTERS_A_TOKEN * length] for text in texts]
    rows = np.full((len(texts), length), vocabulary.padding, dtype=np.int64)
    for row, tokens in zip(rows, vocabulary.tokens(starts, length), strict=True):
        row[: len(tokens)] = tokens
    full = [starts[row] for row in np.flatnonzero(rows[:, -1] != vocabulary.padding)]
    truncated = sum(len(tokens) > length for tokens in vocabulary.tokens(full, length + 1))
    return rows, TextEncoding(
        vocabulary, length, truncated, sum(not text.strip() for text in texts)
    )


class BytePairs(Vocabulary):
    """Byte-pair encoding (Sennrich et al., 2016) of lower-case UTF-8, so no text is unknown.

    >>> pairs = BytePairs(["the cat", "the hat"])
    >>> [pairs.text([token]) for token in pairs.tokens(["The bat"], 9)[0]]
    ['the', '', 'b', 'at']
    >>> pairs.text(pairs.tokens(["猫 🐈"], 99)[0])
    '猫 🐈'
    """

    padding, special = 0, (0,)

    def __init__(self, texts: Iterable[str]) -> None:
        self._pieces = [b"", *(bytes([byte]) for byte in range(256))]
        self.size = len(self._pieces)
        self._merges: dict[Pair, int] = {}
        self._spellings: dict[str, list[int]] = {}
        # A word counts once a text, so that no single text decides a token.
        uses = Counter(word for text in texts for word in dict.fromkeys(_words(text)))
        self._learn(uses.most_common(_MAX_WORDS))

    @classmethod
    def of_merges(cls, merges: Iterable[Pair]) -> Self:
        """Return the vocabulary that has these `merges`."""
        vocabulary = cls(())
        for first, second in merges:
            vocabulary._add((first, second))
        return vocabulary

    @property
    def merges(self) -> list[Pair]:
        """The pairs of tokens that were made one, in order."""
        return list(self._merges)

    def tokens(self, texts: Sequence[str], most: int) -> list[list[int]]:
        words = (_words(text)[:most] for text in texts)
        return [[token for word in row for token in self._spelled(word)][:most] for row in words]

    def text(self, tokens: Sequence[int]) -> str:
        return b"".join(self._pieces[token] for token in tokens).decode(errors="replace").strip()

    def _spelled(self, word: str) -> list[int]:
        if word not in self._spellings:
            tokens = _bytes(word)
            while known := [pair for pair in itertools.pairwise(tokens) if pair in self._merges]:
                first = min(known, key=self._merges.__getitem__)
                tokens = _merged(tokens, first, self._merges[first])
            self._spellings[word] = tokens
        return self._spellings[word]

    def _add(self, pair: Pair) -> int:
        token = self._merges[pair] = self.size
        self._pieces.append(self._pieces[pair[0]] + self._pieces[pair[1]])
        self.size += 1
        return token

    def _learn(self, words: Sequence[tuple[str, int]]) -> None:
        """Merge the commonest pair, again and again. The heap may hold counts that have fallen."""
        spellings = [_bytes(word) for word, _ in words]
        counts: Counter[Pair] = Counter()
        holders: dict[Pair, set[int]] = defaultdict(set)

        def count(place: int, sign: int) -> list[Pair]:
            for pair in (pairs := list(itertools.pairwise(spellings[place]))):
                counts[pair] += sign * words[place][1]
                holders[pair].add(place)
            return pairs

        for place in range(len(words)):
            count(place, 1)
        heap = sorted((-uses, pair) for pair, uses in counts.items())
        while heap and len(self._pieces) < _MAX_SIZE and -heap[0][0] >= _MIN_USES:
            noted, pair = heapq.heappop(heap)
            if -noted != counts[pair]:
                heapq.heappush(heap, (-counts[pair], pair))
                continue
            token = self._add(pair)
            fresh: set[Pair] = set()
            for place in list(holders[pair]):
                count(place, -1)
                spellings[place] = _merged(spellings[place], pair, token)
                fresh.update(new for new in count(place, 1) if token in new)
            for new_pair in fresh:
                heapq.heappush(heap, (-counts[new_pair], new_pair))


def _words(text: str) -> list[str]:
    plain = " ".join(text.lower().split())
    return _WORD.findall(f" {plain}")


def _bytes(word: str) -> list[int]:
    return [byte + 1 for byte in word.encode(errors="replace")]


def _merged(tokens: list[int], pair: Pair, token: int) -> list[int]:
    merged: list[int] = []
    for following in tokens:
        if merged and (merged[-1], following) == pair:
            merged[-1] = token
        else:
            merged.append(following)
    return merged
