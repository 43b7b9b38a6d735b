"""What the user brings to an app's trace: the attacker's own records, and perhaps the truth.

We never encode inputs for an app. Any encoding but its own would blind the attacker, and that
looks like privacy. So inputs come through the user's function, or as the numbers in their table.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import torch

from fedlpl.common.arrays import Bools, Ints
from fedlpl.config import plugins
from fedlpl.config.attack import AttackSettings
from fedlpl.config.specs import IN_A_FILE
from fedlpl.data.dataset import Dataset, Reading, folded, is_numeric, rejoined
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.data.properties import Property, parse_property
from fedlpl.data.readers.table import read_plain
from fedlpl.errors import InputError
from fedlpl.models.network import Records
from fedlpl.sources.app.rounds import AppRun

_RETURNS = "return inputs, labels, table: the model's inputs, class numbers, and a DataFrame"
_BY_FUNCTION = "pass --data FILE.py:function, which encodes the rows with the app's own code"
_STRANGER = "-1"
_NAME_PARTITIONS = (
    "those are node ids. To go by partition-id, record with RecordingMod, or put a partition-id "
    "in each reply's metrics"
)


def _is_callable(value: object) -> TypeGuard[Callable[..., Any]]:
    return callable(value)


_FUNCTIONS = plugins.Kind("a function", "a function", _is_callable, placeholder="function")


@dataclass(frozen=True)
class OwnRows:
    """The auxiliary records. `inputs` names the columns that the model gets, if that is known."""

    dataset: Dataset
    records: Records
    properties: list[Property]
    inputs: tuple[str, ...] | None

    @property
    def holds(self) -> Bools:
        return np.array([about.holds for about in self.properties])


@dataclass(frozen=True)
class Truth:
    """The clients' records. `holds` is [property, record].

    `rows` are by node and round; the round is 0 if a client trains on the same ones in all.
    """

    labels: Ints
    holds: Bools
    rows: dict[tuple[int, int], Ints]
    by_round: bool

    def key(self, node: int, number: int) -> tuple[int, int]:
        return node, number * self.by_round


def function_in(spec: str, asked_by: str) -> Callable[..., Any]:
    if not (parts := IN_A_FILE.fullmatch(spec)) or parts["arguments"]:
        raise InputError(f"{asked_by} is {spec!r}; write FILE.py:function")
    try:
        return _FUNCTIONS.in_file(Path(parts["file"]), (parts["name"] or "").strip())
    except InputError as error:
        raise InputError(f"{asked_by}: {fault}" for fault in error.problems) from error


@contextmanager
def users_code(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} raised {type(error).__name__} ({error}); {remedy}") from error


def own_rows(given: AttackSettings) -> OwnRows:
    spec, inputs = str(given.data), None
    if IN_A_FILE.fullmatch(spec):
        if faults := given.refused(["drop"], "is for a table; your function chooses the inputs"):
            raise InputError(faults)
        dataset, records = _from_function(spec)
    else:
        dataset, records, inputs = _from_table(given)
    specs = rejoined(_names(given.sensitive), dataset.table.columns)
    properties = {p.rule: p for p in (parse_property(spec, dataset) for spec in specs)}
    if not properties:
        raise InputError("--sensitive names nothing; name a column or a rule, such as age>=45")
    for about in properties.values():
        if {folded(name) for name in about.columns} == {folded(given.task or "")}:
            raise InputError(f"--sensitive {about.rule} is the task's label; choose another")
    return OwnRows(dataset, records, list(properties.values()), inputs)


def read_truth(given: AttackSettings, own: OwnRows, run: AppRun) -> Truth:
    assert given.truth is not None
    assert given.task is not None
    table = _table(given.truth, given, ["client"])
    dataset = _dataset(given.truth.name, table)
    nodes = _nodes(dataset.column("client", "--truth"), run, given.truth)
    by_round = dataset.spelled("round") in table.columns
    numbers = _whole(dataset.column("round", "--truth")) if by_round else np.zeros(len(table), int)
    if numbers is None:
        raise InputError(f"--truth: the column round of {given.truth} must hold whole numbers")
    groups = pd.DataFrame({"node": nodes, "round": numbers}).groupby(["node", "round"]).indices
    truth = Truth(
        _class_numbers(dataset.column(given.task, "--task"), own, given.truth),
        np.array(
            [parse_property(about.rule, dataset, "--truth").holds for about in own.properties]
        ),
        {(int(node), int(number)): rows for (node, number), rows in groups.items()},  # type: ignore
        by_round,
    )
    _check_cover(truth, run, given.truth)
    return truth


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _table(path: Path, given: AttackSettings, as_text: Sequence[str] = ()) -> pd.DataFrame:
    return read_plain(path, as_text, _names(given.read))


def _dataset(name: str, table: pd.DataFrame) -> Dataset:
    """With readings, its names and values are found in any letter case."""
    kinds = {str(n): "number" if is_numeric(column) else "category" for n, column in table.items()}
    readings = tuple(Reading(column, kind, "") for column, kind in kinds.items())
    return Dataset(name, table, f"your own, from {name}", "", (), readings=readings)


def _from_function(spec: str) -> tuple[Dataset, Records]:
    function = function_in(spec, "--data")
    with users_code(f"--data {spec}", "it must run with no argument"):
        returned = function()
    with users_code(f"reading what --data {spec} returned", f"it must {_RETURNS}"):
        features, targets, attributes = returned
        inputs = torch.as_tensor(features if torch.is_tensor(features) else np.array(features))
        labels = _whole(pd.Series(np.asarray(targets, dtype=float).reshape(-1)))
        table = pd.DataFrame(attributes).reset_index(drop=True).rename(columns=str)
        table = pd.DataFrame({name: _typed(column) for name, column in table.items()})
    if labels is None or labels.max(initial=0) >= MAX_CLASSES:
        raise InputError(f"--data {spec}: labels must be class numbers, 0 to {MAX_CLASSES - 1}")
    if inputs.dim() < 2 or not len(inputs) == len(labels) == len(table):
        raise InputError(
            f"--data {spec} returned inputs of shape {list(inputs.shape)}, {len(labels):,} labels "
            f"and {len(table):,} rows; each needs one entry for each record"
        )
    if not inputs.isfinite().all():
        raise InputError(f"--data {spec}: some inputs are not finite; fill them as the app does")
    is_index = inputs.dtype in (torch.int32, torch.int64)
    records = Records(inputs if is_index else inputs.detach().float(), torch.from_numpy(labels))
    # Whatever is not a row of features costs as much as an image does.
    modality = "table" if inputs.dim() == 2 else "image"
    return replace(_dataset(spec, table), modality=modality), records


def _typed(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        return column.astype(float)
    return column.astype(object).map(str, na_action="ignore").astype("category")


def _from_table(given: AttackSettings) -> tuple[Dataset, Records, tuple[str, ...]]:
    path = Path(str(given.data))
    if not path.suffix:
        raise InputError(
            f"--data {path}: fedlpl cannot know how your app encodes it; {_BY_FUNCTION}"
        )
    if given.task is None:
        raise InputError("--task is missing; name the column of --data that holds the class number")
    dataset = _dataset(path.name, _table(path, given))
    task = dataset.column(given.task, "--task")
    dropped = rejoined(_names(given.drop), dataset.table.columns)
    left_out = {task.name, *(dataset.column(name, "--drop").name for name in dropped)}
    inputs = tuple(name for name in dataset.table.columns if name not in left_out)
    table = dataset.table[list(inputs)]
    if raw := [str(n) for n, column in table.items() if not is_numeric(column) or column.hasnans]:
        raise InputError(
            f"--data: the columns of {path} go to the model as they are, and text or blanks are "
            f"in {', '.join(raw[:10])}. List those that are no inputs in --drop, or {_BY_FUNCTION}"
        )
    if (labels := _whole(task)) is None or labels.max() >= MAX_CLASSES:
        raise InputError(
            f"--task: {task.name} must hold the app's class numbers, from 0; or {_BY_FUNCTION}"
        )
    features = torch.from_numpy(table.to_numpy(np.float32, copy=True))
    return dataset, Records(features.contiguous(), torch.from_numpy(labels)), inputs


def _whole(column: pd.Series) -> Ints | None:
    if not is_numeric(column) or not ((column >= 0) & (column % 1 == 0)).all():
        return None
    return column.to_numpy(np.int64, copy=True)


def _spellings(column: pd.Series) -> pd.Series:
    """Alike for a number and its text, and for text in any letter case."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(np.array([folded(str(v)).removesuffix(".0") for v in values], object)[codes])


def _class_numbers(column: pd.Series, own: OwnRows, file: Path) -> Ints:
    """A label is numbered as in the auxiliary rows, or else is its class number already."""
    name, known = own.dataset.spelled(str(column.name)), own.dataset.table
    if name in known.columns:
        pairs = pd.Series(own.records.labels.numpy(), _spellings(known[name])).groupby(level=0)
        mapped = _spellings(column).map(pairs.first()[pairs.nunique() == 1]).astype(float)
        if not mapped.hasnans:
            return np.asarray(mapped, dtype=np.int64)
        odd = f"{column[mapped.isna()].iloc[0]!r} has no one class in the rows of --data"
    elif (numbers := _whole(column)) is not None:
        return numbers
    else:
        odd = f"the table of --data has no column {name} to number its values by"
    raise InputError(f"--truth: in the column {column.name} of {file}, {odd}; check --task")


def _nodes(column: pd.Series, run: AppRun, file: Path) -> Sequence[str]:
    """Each record's node id as text, which is -1 for a client that the trace never met."""
    if column.hasnans:
        raise InputError(f"--truth: some rows of {file} name no client; fill them in")
    known = {str(node): str(node) for node in run.names}
    known |= {str(name): str(node) for node, name in run.names.items()}
    nodes = [known.get(name, _STRANGER) for name in _spellings(column)]
    strangers = column[np.array(nodes) == _STRANGER]
    if len(strangers) == len(nodes):
        by_node = all(node == name for node, name in run.names.items())
        raise InputError(
            f"--truth: no client of {file} is in the trace. It has {strangers.iloc[0]!r}, and the "
            f"trace {', '.join(map(str, sorted(run.names.values())[:3]))} and so on; "
            + (_NAME_PARTITIONS if by_node else "write them as the trace does")
        )
    if len(strangers):
        run.notices.append(
            f"{len(strangers):,} rows of {file.name} are of clients that the trace never met, such "
            f"as {strangers.iloc[0]!r}; they count only towards the share at all clients"
        )
    return nodes


def _check_cover(truth: Truth, run: AppRun, file: Path) -> None:
    known = {
        (number, node): len(truth.rows[key])
        for number, node in run.replies
        if (key := truth.key(node, number)) in truth.rows
    }
    if not known:
        raise InputError(f"--truth: no round of {file} is in the trace; count rounds from 1")
    if lacking := len(run.replies) - len(known):
        run.notices.append(f"{lacking:,} updates have no rows in {file.name}, and are left out")
    if odd := sum(run.replies[key].examples not in (None, size) for key, size in known.items()):
        run.notices.append(
            f"for {odd:,} of {len(known):,} updates, num-examples is not the number of rows in "
            f"{file.name}; check that it lists just the records that each client trained on"
        )
