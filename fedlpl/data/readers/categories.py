"""Reads a column as categories, and decides which of its spellings are one value."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fedlpl.common.words import listed
from fedlpl.data.readers.spellings import MAX_SHOWN, Spellings

# A spelling is common if it has so many rows, and this share of the rows of its commonest rival.
_COMMON_ROWS, _COMMON_SHARE = 10, 0.1


def read_categories(
    spellings: Spellings, is_person: bool = False, private: bool = False, are_codes: bool = False
) -> tuple[pd.Series, tuple[str, ...]]:
    """Return the cells and any notices. Spellings that are one value go under the commonest.

    No notice quotes a `private` column. Among codes, 250.0 is another than 250.
    """
    texts: list[str] = spellings.texts.to_pylist()
    if not are_codes:
        texts = pc.replace_substring_regex(spellings.texts, r"^(-?\d+)\.0+$", r"\1").to_pylist()
    case = spellings.options.case
    exact = case == "keep" or spellings.declared == "name" or (case is None and is_person)
    decides = case is None and not exact and spellings.options.rules != "earlier"
    apart = _told_apart_by_case(texts, spellings) if decides else set()

    def key(text: str) -> str:
        return text if exact or text.casefold() in apart else text.casefold()

    known = set(map(key, texts))
    texts = [text[:-1] if text[-1:] == "." and key(text[:-1]) in known else text for text in texts]
    uses: Counter[str] = Counter()
    for text, count in zip(texts, spellings.counts.tolist(), strict=True):
        uses[text] += count
    usual = {key(text): text for text, _ in reversed(uses.most_common())}
    place = {each: index for index, each in enumerate(sorted(usual, key=_natural_order))}
    codes = np.array([*(place[key(text)] for text in texts), -1])[spellings.codes]
    names = pd.Index([usual[each] for each in place])
    cells = pd.Series(pd.Categorical.from_codes(codes, names), name=spellings.name)
    if case is not None:
        return cells, ()
    alike = defaultdict(list)
    for text in uses:
        alike[text.casefold()].append(text)
    clashes = [group for group in alike.values() if len(group) > 1]
    kept = [group for group in clashes if key(group[0]) != key(group[1])]
    merged = [group for group in clashes if key(group[0]) == key(group[1])]
    outcomes = (
        (kept, "kept apart; if they mean the same, pass --read case=merge"),
        (merged, "merged; to keep them apart, pass --read case=keep"),
    )
    quotes = spellings.options.examples and not private
    return cells, tuple(
        f"in {spellings.name}, {_which(groups, quotes)} differ only in case, and are {outcome}"
        for groups, outcome in outcomes
        if groups
    )


def some_of(cells: pd.Series) -> str:
    """List a column's first few categories, shortened."""
    names = list(cells.cat.categories)
    return listed([*map(_short, names[:MAX_SHOWN]), *names[MAX_SHOWN:]], MAX_SHOWN)


def _told_apart_by_case(texts: Sequence[str], spellings: Spellings) -> set[str]:
    """Return the folded values whose case means something, as that of AA, Aa and aa does.

    Two spellings must be common in one file, since each site may have its own way of writing.
    """
    folded = [text.casefold() for text in texts]
    if len(set(folded)) == 1:
        return set(folded)
    rivals: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for at in np.flatnonzero(spellings.counts >= _COMMON_ROWS).tolist():
        rivals[spellings.files[at], folded[at]][texts[at]] += spellings.counts[at]
    counts = ((value, sorted(uses.values())) for (_, value), uses in rivals.items())
    return {value for value, rows in counts if rows[1:] and rows[-2] >= _COMMON_SHARE * rows[-1]}


def _which(groups: Sequence[Sequence[str]], quotes: bool) -> str:
    if not quotes:
        return f"{sum(map(len, groups)):,} values"
    return listed(["/".join(map(_short, group[:MAX_SHOWN])) for group in groups], MAX_SHOWN)


def _short(text: str) -> str:
    return text if len(text) < 25 else f"{text[:22]}…"


def _natural_order(text: str) -> tuple[int, str, str]:
    """Whole numbers go by size, before any word."""
    return (len(text) if text.isdecimal() else 2**31), text.casefold(), text
