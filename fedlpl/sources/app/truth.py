"""Reads `--truth`: the records that an app's clients trained on, which only the scorer sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from fedlpl.common.arrays import Bools, Ints
from fedlpl.common.words import counted
from fedlpl.config.attack import NEEDS_TASK, AttackSettings, holds_inputs
from fedlpl.data.dataset import Dataset, folded, is_numeric
from fedlpl.data.properties import parse_property
from fedlpl.errors import InputError
from fedlpl.models.network import Records
from fedlpl.sources.app import data
from fedlpl.sources.app.data import OwnRows, Rows
from fedlpl.sources.app.gaps import in_words
from fedlpl.sources.app.run import AppRun
from fedlpl.sources.app.task import class_numbers, spellings

_STRANGER = -1
_NAME_PARTITIONS = (
    "those are node ids, and the clients' sizes do not tell them apart. To go by partition-id, "
    "record with RecordingMod, or put a partition-id in each reply's metrics"
)


@dataclass(frozen=True)
class ClientRecords:
    """`holds` is [property, record]. `records` are there if the inputs were given too.

    `rows` are by client and round; the round is 0 if a client trains on the same ones in all.
    """

    labels: Ints
    holds: Bools
    rows: dict[tuple[int, int], Ints]
    by_round: bool
    records: Records | None

    def rows_of(self, client: int, number: int) -> Ints | None:
        return self.rows.get((client, number * self.by_round))


def read_truth(given: AttackSettings, own: OwnRows, run: AppRun) -> ClientRecords:
    """Read the clients' records from `--truth`, and match them to the trace's clients."""
    assert given.truth is not None
    if holds_inputs(spec := given.truth):
        dataset = (theirs := data.from_function(spec, "--truth", given.examples)).dataset
        _check_alike(theirs, own.rows)
        labels = _labels(dataset, own, theirs)
        records: Records | None = _records(theirs, labels, own)
    else:
        dataset = data.read_table(given.truth, given, "client")
        labels = _labels(dataset, own, None)
        records = _in_the_table(dataset, labels, own)
    clients = _clients(dataset.column("client", "--truth"), run, dataset.name, given.examples)
    by_round = dataset.spelled("round") in dataset.table.columns
    numbers = _whole(dataset.column("round", "--truth")) if by_round else 0 * labels
    if numbers is None:
        raise InputError(f"--truth: the column round of {dataset.name} must hold whole numbers")
    groups = pd.DataFrame({"client": clients, "round": numbers}).groupby(["client", "round"])
    holds = [parse_property(about.rule, dataset, "--truth").holds for about in own.properties]
    rows = {(int(c), int(n)): np.asarray(rows) for (c, n), rows in groups.indices.items()}  # type: ignore
    truth = ClientRecords(
        labels, np.array(holds, bool).reshape(-1, len(labels)), rows, by_round, records
    )
    _check_cover(truth, run, dataset.name)
    _check_replies(truth, run, dataset.name)
    return truth


def _labels(dataset: Dataset, own: OwnRows, theirs: Rows | None) -> Ints:
    if own.summary and own.summary.is_empty:
        return np.zeros(len(dataset), dtype=np.int64)
    if not (theirs or own.task):
        raise InputError(
            f"{NEEDS_TASK}; or pass --truth FILE.py:function, which returns the clients' targets "
            "as --data does"
        )
    if not own.grouping:
        if theirs:
            return class_numbers(theirs.targets)
        if len(own.task) != 1:
            raise InputError("--task names several columns; name the one that holds the class")
        return _class_numbers(dataset.column(own.task[0], "--task"), own, dataset.name)
    if theirs and own.summary:
        return own.grouping.codes(own.summary.columns(theirs.targets))
    if len(own.task) != len(own.grouping.cuts):
        raise InputError(
            f"--task must name the {len(own.grouping.cuts)} columns of {dataset.name} that hold "
            "the model's targets, in their order, or columns that the table of --data has too"
        )
    with data.blaming("--truth"):
        return own.grouping.codes([dataset.column(name, "--task") for name in own.task])


def _check_alike(theirs: Rows, ours: Rows) -> None:
    shapes = [(x.inputs.shape[1:], x.inputs.dtype, x.targets.shape[1]) for x in (theirs, ours)]
    if shapes[0] != shapes[1] or theirs.calling != ours.calling:
        raise InputError("--truth and --data have other inputs or targets; encode both alike")


def _records(theirs: Rows, labels: Ints, own: OwnRows) -> Records:
    targets = torch.tensor(theirs.targets, dtype=torch.float32) if own.grouping else None
    return replace(
        own.records, inputs=theirs.inputs, labels=torch.from_numpy(labels), targets=targets
    )


def _in_the_table(dataset: Dataset, labels: Ints, own: OwnRows) -> Records | None:
    """Return the records, if the table has the same inputs as that of --data."""
    columns = own.rows.columns
    if not columns or any(dataset.spelled(name) not in dataset.table.columns for name in columns):
        return None
    try:
        inputs, targets = (data.numbers_in(dataset, x, "", "") for x in (columns, own.task))
    except InputError:  # it was not encoded, and serves for the labels and the secrets alone
        return None
    return _records(
        replace(own.rows, inputs=torch.tensor(inputs).float(), targets=targets), labels, own
    )


def _whole(column: pd.Series) -> Ints | None:
    if not is_numeric(column) or not ((column >= 0) & (column % 1 == 0)).all():
        return None
    return column.to_numpy(np.int64, copy=True)


def _class_numbers(column: pd.Series, own: OwnRows, file: str) -> Ints:
    """A label is numbered as in the auxiliary rows, or else is its class number already."""
    name, known = own.rows.dataset.spelled(str(column.name)), own.rows.dataset.table
    if name in known.columns:
        pairs = pd.Series(own.records.labels.numpy(), spellings(known[name])).groupby(level=0)
        mapped = spellings(column).map(pairs.first()[pairs.nunique() == 1]).astype(float)
        if not mapped.hasnans:
            return np.array(mapped, dtype=np.int64)
        odd = f"{mapped.isna().sum():,} values have no one class in the rows of --data"
    elif (numbers := _whole(column)) is not None:
        return numbers
    else:
        odd = f"the table of --data has no column {name} to number its values by"
    raise InputError(f"--truth: in the column {column.name} of {file}, {odd}; check --task")


def _clients(column: pd.Series, run: AppRun, file: str, examples: bool) -> Sequence[int]:
    """Return each record's client, which is -1 for one that the trace never met."""
    if column.hasnans:
        raise InputError(f"--truth: some rows of {file} name no client; fill them in")
    known = {str(node): client for node, client in run.clients.items()}
    known |= {str(run.ids[node]): client for node, client in run.clients.items()}
    known |= {folded(name): client for client, name in enumerate(run.names)}
    names = spellings(column)
    if by_size := _by_size(names, known, run):
        known = by_size
        run.note(
            f"the clients of {file} are not named as in the trace, and were matched to it by their "
            "numbers of records"
        )
    clients = [known.get(name, _STRANGER) for name in names]
    strangers = column[np.array(clients) == _STRANGER]
    such = ""
    if examples and len(strangers):  # they may be people's ids
        such = f", such as {str(strangers.iloc[0]).removesuffix('.0')!r}"
    if len(strangers) == len(clients):
        by_node = run.names == list(map(str, run.nodes)) and max(run.nodes) > 2**31
        raise InputError(
            f"--truth: no client of {file}{such} is in the trace, which has "
            f"{', '.join(run.names[:3])} and so on; "
            + (_NAME_PARTITIONS if by_node else "write them as --list-clients shows them")
        )
    if len(strangers):
        run.note(
            f"{len(strangers):,} rows of {file} are of clients that the trace never met{such}; "
            "they count only towards the share at all clients"
        )
        if not any(each.is_servers for each in run.files):  # which would say who was not asked
            run.lacks(
                f"the trace has no reply of {counted(strangers.nunique(), 'client')} of {file}"
            )
    return clients


def _by_size(names: pd.Series, named: Mapping[str, int], run: AppRun) -> dict[str, int]:
    """Return each name's client, if names fit no client's size and the sizes leave no doubt."""
    told = {(client, reply.examples) for (_, client), reply in run.replies.items()}
    counts = names.value_counts()
    if any((named.get(str(name)), rows) in told for name, rows in counts.items()):
        return {}
    having = {rows: str(name) for name, rows in counts.drop_duplicates(keep=False).items()}
    matched = {having[rows]: client for client, rows in told if rows in having}
    return matched if len(matched) == len(told) == len(run.nodes) else {}


def _are_batches(counts: list[tuple[int, int]]) -> bool:
    """Say whether one batch size makes each number of records the count that was reported.

    >>> _are_batches([(100, 4), (64, 2)]), _are_batches([(100, 80)])
    (True, False)
    """
    size = max(math.ceil(records / told) for records, told in counts)
    return size > 1 and all(math.ceil(records / size) == told for records, told in counts)


def _check_replies(truth: ClientRecords, run: AppRun, file: str) -> None:
    """A truth by round says who trained when, so it shows which replies are missing."""
    trained = (key for key in truth.rows if truth.by_round and key[0] != _STRANGER)
    if absent := [
        (n, run.names[client]) for client, n in trained if (n, client) not in run.replies
    ]:
        run.lacks(f"{file} has rows, and the trace no reply, of {in_words(absent)}")


def _check_cover(truth: ClientRecords, run: AppRun, file: str) -> None:
    known = {
        (number, client): len(rows)
        for number, client in run.replies
        if (rows := truth.rows_of(client, number)) is not None
    }
    if not known:
        raise InputError(
            f"--truth: no round of {file} is in the trace; count rounds from {run.numbers[0]}"
        )
    if lacking := len(run.replies) - len(known):
        run.note(f"{lacking:,} updates have no rows in {file}, and are left out")
    counts = [(size, told) for key, size in known.items() if (told := run.replies[key].examples)]
    if (odd := sum(size != told for size, told in counts)) and not _are_batches(counts):
        run.note(
            f"for {odd:,} of {len(known):,} updates, num-examples is not the number of rows in "
            f"{file}; check that it lists just the records that each client trained on"
        )
