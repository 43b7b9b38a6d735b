"""One run in the trace of a user's app: who replied when, and whose view it is."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fedlpl.errors import InputError
from fedlpl.sources.app.gaps import first_replies, gaps, unread_numbers
from fedlpl.storage import exchanges
from fedlpl.storage.exchanges import Listed, StoredReply
from fedlpl_record.files import in_units

_RECORD_THE_SUMS = (
    "To attack the sums that the server sees under SecAgg+, wrap its strategy in Recording; to see "
    "what the masks hide, list RecordingMod after secaggplus_mod"
)


@dataclass(frozen=True)
class AppRun:
    """`files` hold replies that can be read. Wrapper and mod may both have stored one.

    Clients are numbered from 0 in the order of `nodes`. `met` are all replies, readable or not.
    `gaps` say what the server had that the attacker lacks, and are among the `notices` too.
    """

    id: int
    files: list[Listed]
    met: list[StoredReply]
    notices: list[str]
    gaps: list[str] = field(default_factory=list)

    @property
    def secure(self) -> str | None:
        return self.files[0].about.secure

    @cached_property
    def ids(self) -> dict[int, int]:
        """By node, its partition-id if all have their own, and else its node id."""
        nodes = {reply.node for file in self.files for reply in file.about.replies}
        known = {x.node: x.partition for x in self.met if x.partition is not None}
        own = {node: known[node] for node in nodes if node in known}
        return own if len(set(own.values())) == len(nodes) else {node: node for node in nodes}

    @cached_property
    def nodes(self) -> list[int]:
        return sorted(self.ids, key=lambda node: (self._named.get(node, ""), self.ids[node]))

    @cached_property
    def clients(self) -> dict[int, int]:
        """Each node's number."""
        return {node: client for client, node in enumerate(self.nodes)}

    @cached_property
    def names(self) -> list[str]:
        """What the user calls each client."""
        return [self._named.get(node, str(self.ids[node])) for node in self.nodes]

    @cached_property
    def replies(self) -> dict[tuple[int, int], StoredReply]:
        """By round and client."""
        return {
            (file.about.round, self.clients[reply.node]): reply
            for file in self.files
            for reply in file.about.replies
        }

    @cached_property
    def numbers(self) -> list[int]:
        return sorted({number for number, _ in self.replies})

    @cached_property
    def settings(self) -> dict[str, float]:
        """What the app's config said of its training in the first round."""
        first = [file.about for file in self.files if file.about.round == self.numbers[0]]
        return {key: value for about in first for key, value in about.settings.items()}

    @property
    def updates_per_second(self) -> float:
        """From the end of the first round, since nothing says when it began."""
        first = self.numbers[0]
        start = max(file.about.time for file in self.files if file.about.round == first)
        seconds = max(file.about.time for file in self.files) - start
        return sum(number > first for number, _ in self.replies) / seconds if seconds else 0.0

    def note(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def lacks(self, gap: str) -> None:
        self.gaps.append(gap)
        self.note(gap)

    @cached_property
    def _named(self) -> dict[int, str]:
        """Names that two nodes share cannot tell them apart."""
        named = {reply.node: reply.name for reply in self.met if reply.name}
        return named if len(set(named.values())) == len(named) else {}


def choose_run(trace: Path, wanted: int | None) -> AppRun:
    """Return the wanted run of a trace, or else its latest with a reply."""
    runs = {
        run: files
        for run, files in exchanges.runs_in(trace).items()
        if any(file.about.replies for file in files)
    }
    if not runs:
        raise InputError(
            f"{trace} holds no client's reply; see the app's log for why, and rerun it"
        )
    listed = ", ".join(map(str, runs))
    if wanted is not None and wanted not in runs:
        raise InputError(f"--run: {trace} holds no run {wanted}; choose from {listed}")
    chosen, notices = list(runs)[-1] if wanted is None else wanted, []
    if wanted is None and len(runs) > 1:
        notices.append(f"this is the latest of the runs {listed}; --run picks another")
    every = runs[chosen]
    if not (files := [file for file in every if _is_readable(file)]):
        raise InputError(_why_unreadable(trace, every))
    # The server's view is the one that is asked about, where there are two.
    sums = [file for file in files if file.about.secure == "mean"]
    if sums and len(sums) < len(files):
        notices.append(
            "the trace also holds updates from before they were masked, which are not attacked "
            "here; for that, give RecordingMod a folder of its own"
        )
    met = [reply for file in every for reply in file.about.replies]
    if numbers := unread_numbers(met)[0]:
        notices.append(f"the replies also hold numbers that are not recorded or read: {numbers}")
    attacked, repeated = first_replies(sums or files)
    run = AppRun(chosen, attacked, met, notices)
    for gap in gaps(every, attacked, repeated):
        run.lacks(gap)
    return run


def _is_readable(file: Listed) -> bool:
    about = file.about
    replied = any(about.mean.values()) or any(any(x.keys.values()) for x in about.replies)
    return replied and bool(about.sent_in or any(about.sent.values()))


def _why_unreadable(trace: Path, files: list[Listed]) -> str:
    replies = [reply for file in files for reply in file.about.replies]
    if any(file.about.secure == "masked" for file in files):
        return f"the replies in {trace} are masked by secure aggregation. {_RECORD_THE_SUMS}"
    if any(any(reply.keys.values()) for reply in replies):
        return (
            f"the server sent no arrays in {trace}, so its clients train no model of its own, as "
            "in vertical or split learning. fedlpl attacks apps that send a model out"
        )
    numbers, matter = unread_numbers(replies)
    if matter:
        return (
            f"the replies in {trace} hold no arrays, and their metrics and configs are not "
            f"recorded: {numbers}. If those are the update, send it as arrays and record again"
        )
    opaque = sum(reply.opaque for reply in replies)
    held = f"only {in_units(opaque)} of bytes that are no arrays" if opaque else "no arrays"
    return (
        f"the replies in {trace} hold {held}, as under secure aggregation or encryption, or where "
        f"the model is trees, which fedlpl cannot attack. {_RECORD_THE_SUMS}"
    )
