"""What the trace of an app lacks, or holds in a form that is not attacked. Each is a sentence."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fedlpl.common.words import listed
from fedlpl.storage.exchanges import Listed, StoredReply

Turn = tuple[int, int]  # a round and a node

NO_REPLY = "no reply was stored, or only an error, of"

_MAX_NAMED = 5
# One number of such a name is in nearly every reply, and says little of whose records they are.
_USUAL_METRIC = re.compile(
    r"(?<![a-z])(loss|acc|accuracy|auc|f1|time|duration|seconds|epochs?|steps|round|lr|epsilon)"
    r"(?![a-z])"
)
_MAX_USUAL_METRICS = 6


def turns_in(files: Iterable[Listed]) -> set[Turn]:
    """Return the round and node of each reply in these files."""
    return {(file.about.round, reply.node) for file in files for reply in file.about.replies}


def first_replies(files: Sequence[Listed]) -> tuple[list[Listed], set[Turn]]:
    """Return the files with just each client's first reply of a round, and who sent more.

    The server and the client may each have stored the same reply, which is no repeat.
    """
    seen, repeated, firsts = set[tuple[bool, Turn]](), set[Turn](), {}
    for file in sorted(files, key=lambda file: (file.about.time, len(file.path.name))):
        kept = []
        for reply in file.about.replies:
            turn = file.about.round, reply.node
            if (file.is_servers, turn) in seen:
                repeated.add(turn)
            else:
                kept.append(reply)
            seen.add((file.is_servers, turn))
        if kept:
            firsts[file.path] = Listed(file.path, file.about.model_copy(update={"replies": kept}))
    return [firsts[file.path] for file in files if file.path in firsts], repeated


def gaps(every: Sequence[Listed], attacked: Sequence[Listed], repeated: set[Turn]) -> Iterator[str]:
    """Say what the server had, or asked for, that is not among the `attacked` files of a run."""
    stored, names = turns_in(attacked), _names(every)
    if rounds := _missing_rounds(every, {number for number, _ in stored}):
        yield f"the trace has no reply of {rounds}"
    failed = {(file.about.round, node) for file in every for node in file.about.failed}
    for turns, what in (
        (failed - stored, NO_REPLY),
        (turns_in(every) - stored, "a reply or its message holds no arrays, and is left out, for"),
        (repeated, "a client replied more than once, and only its first reply is attacked:"),
    ):
        if turns:
            yield f"{what} {in_words((n, names.get(node, str(node))) for n, node in turns)}"
    yield from _short_rounds(every, stored, names)


def unread_numbers(replies: Iterable[StoredReply]) -> tuple[str, bool]:
    """Return the numbers in the replies' metrics and configs in words, and if they could matter."""
    counts = dict[str, int]()
    for reply in replies:
        for name, count in reply.unread.items():
            counts[name] = max(count, counts.get(name, 0))
    usual = {x for x, count in counts.items() if count == 1 and _USUAL_METRIC.search(x.lower())}
    words = [
        f"{name} ({counts[name]:,} numbers)" if counts[name] > 1 else name
        for name in sorted(counts, key=lambda name: (name in usual, -counts[name]))
    ]
    return listed(words, _MAX_NAMED), len(counts) > min(len(usual), _MAX_USUAL_METRICS)


def uneven_arrays(replies: Iterable[StoredReply]) -> str:
    """Name the arrays that some replies hold and others do not."""
    held = {frozenset(f"{x}/{key}" for x in each.keys for key in each.keys[x]) for each in replies}
    return listed(sorted(frozenset.union(*held) - frozenset.intersection(*held)), _MAX_NAMED)


def in_words(turns: Iterable[tuple[int, str]]) -> str:
    """Name some turns, the earliest first.

    >>> in_words([(2, "York"), (1, "7")])
    'client 7 in round 1, client York in round 2'
    """
    return listed([f"client {name} in round {n}" for n, name in sorted(turns)], _MAX_NAMED)


def _names(every: Sequence[Listed]) -> dict[int, str]:
    replies = [reply for file in every for reply in file.about.replies]
    partitions = {x.node: str(x.partition) for x in replies if x.partition is not None}
    return partitions | {x.node: x.name for x in replies if x.name}


def _missing_rounds(every: Sequence[Listed], numbers: set[int]) -> str:
    begun = [file.about.round for file in every]
    planned = max(file.about.planned or 0 for file in every)
    edges = [min(1, *begun) - 1, *sorted(numbers), max(planned, *begun) + 1]
    spans = [
        f"round {before + 1}" if after - before == 2 else f"rounds {before + 1} to {after - 1}"
        for before, after in itertools.pairwise(edges)
        if after - before > 1
    ]
    return listed(spans, _MAX_NAMED)


def _short_rounds(
    every: Sequence[Listed], stored: set[Turn], names: dict[int, str]
) -> Iterator[str]:
    """Only the server's files say who was asked. Elsewhere, every round should have as many."""
    known, asked = defaultdict[int, set[int]](set), dict[int, int]()
    for file in every:
        known[file.about.round] |= {*file.about.failed, *(x.node for x in file.about.replies)}
        if file.is_servers:
            asked[file.about.round] = file.about.asked or 0
    if lost := [f"round {n}" for n, count in asked.items() if len(known[n]) < count]:
        yield f"more clients were asked than the trace knows of in {listed(lost, _MAX_NAMED)}"
    most, nodes = max(map(len, known.values())), set[int]().union(*known.values())
    short = sorted({n for n, _ in stored if n not in asked and len(known[n]) < most})
    if short and most == len(nodes):
        absent = ((n, names.get(node, str(node))) for n in short for node in nodes - known[n])
        yield f"the trace has no reply of {in_words(absent)}"
    elif short:
        counts = listed([f"round {n} has {len(known[n]):,}" for n in short], _MAX_NAMED)
        yield f"replies may be missing, since the fullest round has {most:,} and {counts}"
