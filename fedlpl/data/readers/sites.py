"""Tells by their names whether a folder's files are sites, or the splits of one data set."""

import re
from collections import Counter
from collections.abc import Sequence

from fedlpl.data.readers.file_names import SPLITS

_SPLIT = "|".join((*SPLITS, "t10k", "eval", "holdout", "extra", "unsupervised"))
_MARK = re.compile(
    rf"(?<![a-z])({_SPLIT})([ _-]?(set|data|batch))?(?![a-z])"
    r"|\d+-of-\d+(-[0-9a-f]{8,})?|^part-\d{5}.*|(?<![a-z])(data_)?(batch|chunk|fold)[ _-]?\d+",
    re.I,
)


def sites_of(titles: Sequence[str]) -> list[str | None] | None:
    """Return each file's site, which a split of no one site lacks; or None if there are no sites.

    >>> sites_of(["label_train", "label_val"]), sites_of(["data_batch_1", "test_batch"])
    (None, None)
    >>> sites_of(["north_test", "north_train", "south", "Test Valley", "test"])
    ['north', 'north', 'south', 'Test Valley', None]
    """
    rests = [_without_its_split(title) for title in titles]
    counts = Counter(filter(None, rests))
    if len(counts) < 2:
        return None
    all_marked = all(rest != title for rest, title in zip(rests, titles, strict=True))
    return [
        (rest if all_marked or counts[rest] > 1 else title) if rest else None
        for rest, title in zip(rests, titles, strict=True)
    ]


def _without_its_split(title: str) -> str:
    rest, marks = _MARK.subn("", re.sub(r"(?<=[a-z])(?=T(rain|est)|Val)", "_", title))
    if not marks:
        return title
    rest = re.sub(r"([ ._-])[ ._-]+", r"\1", rest).strip(" ._-")
    return rest if re.search(r"[^\W\d_]", rest) else ""  # a number alone counts the split's parts


def names_a_split(text: str) -> bool:
    return bool(_MARK.fullmatch(text))
