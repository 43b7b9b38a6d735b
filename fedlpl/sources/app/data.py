"""The records that the user brings to an app's trace: a function's, or a table's.

We never encode inputs for an app. Any encoding but its own would blind the attacker, and that
looks like privacy. So inputs come through the user's function, or as the numbers in their table.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedlpl.common.arrays import Bools, Floats
from fedlpl.config import plugins
from fedlpl.config.attack import AttackSettings, holds_inputs
from fedlpl.config.fields import Given
from fedlpl.config.specs import IN_A_FILE
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset, Reading, folded, is_numeric, rejoined
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.data.own_data import read_plain
from fedlpl.data.properties import Property, parse_property
from fedlpl.errors import InputError
from fedlpl.models.app_losses import FittedLoss, PositionLoss, TargetLoss
from fedlpl.models.network import Records
from fedlpl.models.stages import withheld
from fedlpl.preparation.reading import dataset_of
from fedlpl.sources.app.calling import Calling, packed
from fedlpl.sources.app.task import (
    NO_LABEL,
    Grouping,
    Summary,
    class_numbers,
    classes_at_positions,
    objective_of,
    position_loss,
    records_of,
)
from fedlpl.training.surrogate import Training

_RETURNS = "return inputs, labels, table: the model's inputs, its targets, and a DataFrame"
_BY_FUNCTION = "pass --data FILE.py:function, which encodes the rows with the app's own code"


Parts = Callable[[Tensor], object]  # from a row for each record to the app's dict or tuple


def _is_callable(value: object) -> TypeGuard[Callable[..., Any]]:
    return callable(value)


_FUNCTIONS = plugins.Kind("a function", "a function", _is_callable, placeholder="function")


@dataclass(frozen=True)
class Rows:
    """`targets` is [record, output], and the app has each record's in `target_shape`.

    `columns` names the model's inputs, if they come from a table. `target_type` is that of the
    app's targets, if the user's function shows it. Targets in several `parts` lie side by side.
    """

    dataset: Dataset
    inputs: Tensor
    targets: Floats
    calling: Calling
    target_shape: tuple[int, ...]
    columns: tuple[str, ...] | None = None
    target_type: torch.dtype | None = None
    parts: Parts | None = None

    @property
    def texts(self) -> list[Tensor]:
        """Those of the inputs that hold whole numbers, as tokens do."""
        given = self.calling.unpacked(self.inputs)
        every = given.values() if isinstance(given, dict) else [given]
        return [each for each in every if not each.is_floating_point()]

    def as_in_the_app(self, records: Records) -> object:
        """Return these records' targets in the shape and type that the app has them in."""
        targets = records.labels if records.targets is None else records.targets
        if self.targets.shape[1] > 1 and records.targets is None:
            targets = nn.functional.one_hot(targets, self.targets.shape[1]).float()
        targets = targets.reshape(len(records), *self.target_shape)
        return self.parts(targets) if self.parts else targets.to(self.target_type or targets.dtype)


@dataclass(frozen=True)
class OwnRows:
    """The auxiliary records. Unless they have classes, `grouping` makes their labels.

    It does so from their columns `task`, or from a `summary` of their targets if they have no such
    columns.
    """

    rows: Rows
    records: Records
    properties: list[Property]
    task: Sequence[str]
    grouping: Grouping | None
    summary: Summary | None

    @property
    def holds(self) -> Bools:
        holds = np.array([about.holds for about in self.properties], dtype=bool)
        return holds.reshape(-1, len(self.records))

    def label_in_words(self) -> str | None:
        """Say what a leak must go beyond, where a record's targets are more than its label."""
        if self.summary and self.summary.is_empty:
            return (
                "The model predicts the words of texts, so a record has no label, and all that the "
                "attacker finds counts as a leak. --task can name a column as the label."
            )
        if self.records.loss.predicts_labels and not (self.summary and self.summary.chosen):
            return None
        label = self.summary.words if self.summary else f"its “{', '.join(self.task)}”"
        return (
            f"The model learns more of a record than one label, so the label is taken to be "
            f"{label}. What the rest of its targets give away counts as a leak."
        )


def function_in(spec: str, asked_by: str) -> Callable[..., Any]:
    """Return the user's function that `FILE.py:function` names."""
    if isinstance(spec, Given):
        return cast(Callable[..., Any], spec.value)
    if not (parts := IN_A_FILE.fullmatch(spec)) or parts["arguments"]:
        raise InputError(f"{asked_by} is {spec!r}; write FILE.py:function")
    with blaming(asked_by):
        return _FUNCTIONS.in_file(Path(parts["file"]), (parts["name"] or "").strip())


@contextmanager
def blaming(flag: str) -> Iterator[None]:
    """Put a flag's name before each fault that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{flag}: {fault}" for fault in error.problems) from error


@contextmanager
def users_code(what: str, remedy: str, examples: bool) -> Iterator[None]:
    """Turn its failure into an InputError. Its own words may show a record, so need `examples`."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if examples:
            raise InputError(f"{what} raised {type(error).__name__} ({error}); {remedy}") from error
        raise InputError(with_remedy(withheld(what, error), remedy)) from None


def with_remedy(fault: str, remedy: str) -> str:
    """Return a fault of the user's code with this remedy, in place of the one for a model."""
    return fault.replace("; fix the model", f"; {remedy}")


def read_rows(given: AttackSettings) -> Rows:
    """Read the attacker's records from `--data`."""
    if not holds_inputs(spec := given.data or ""):
        return _from_table(given)
    if faults := given.refused(
        ["drop", "text", "tokenizer"], "is for a table; your function chooses the inputs"
    ):
        raise InputError(faults)
    return from_function(spec, "--data", given.examples)


def own_rows(given: AttackSettings, rows: Rows, outputs: Sequence[int]) -> OwnRows:
    """Give the rows labels, and the loss that suits a model with outputs of this shape."""
    dataset, grouping, summary = rows.dataset, None, None
    task = rejoined(names_in(given.task), dataset.table.columns)
    objective = _objective(given, rows, outputs)
    if objective == "classification":
        labels = class_numbers(rows.targets)
    else:
        known = task and all(dataset.spelled(name) in dataset.table.columns for name in task)
        summary = _summary(rows, objective)
        # Otherwise `task` names the columns of --truth that hold the targets themselves.
        if known or (task and summary.chosen is not None):
            summary, columns = None, [dataset.column(name, "--task") for name in task]
        else:
            columns = summary.columns(rows.targets)
        labels = (grouping := Grouping.of(columns)).codes(columns)
    balanced = given.class_weights == "balanced"
    records = records_of(rows.inputs, labels, rows.targets, objective, balanced)
    return OwnRows(rows, records, _properties(given, dataset, task), task, grouping, summary)


def own_training(given: AttackSettings, rows: Rows) -> Training:
    """Return `--train`, as a training that returns the arrays that the user's function does."""
    function = function_in(spec := given.train or "", "--train")

    @users_code(f"--train {spec}", "it must take a model, inputs and labels", given.examples)
    def train(module: nn.Module, records: Records) -> list[Tensor]:
        inputs = rows.calling.unpacked(records.inputs)
        return list(_arrays_in(function(module, inputs, rows.as_in_the_app(records))))

    return train


def _arrays_in(returned: object) -> Iterator[Tensor]:
    if isinstance(returned, Tensor | np.ndarray):
        yield torch.as_tensor(returned).detach().float()
    elif isinstance(returned, Mapping | list | tuple):
        for each in returned.values() if isinstance(returned, Mapping) else returned:
            yield from _arrays_in(each)


def _objective(given: AttackSettings, rows: Rows, outputs: Sequence[int]) -> str | TargetLoss:
    """Return the loss that the shapes show. Failing that, it is one still to be fitted."""
    targets, width = rows.targets, math.prod(outputs)
    if given.objective != "regression" and (
        loss := position_loss(targets, rows.target_shape, outputs, rows.texts)
    ):
        return loss
    with blaming(f"--data {given.data}"):
        objective = objective_of(targets, given.objective)
    unclear = objective == "regression" and not given.objective and classes_at_positions(targets)
    if objective == "classification" or (
        width == targets.shape[1] and (given.train or not unclear)
    ):
        return objective
    if given.train:
        return FittedLoss.of_sum(width, targets.shape[1])
    amounts = ", or if the targets are amounts add --objective regression"
    raise InputError(
        f"--data and --model: a record has targets of shape {[*rows.target_shape] or [1]} and "
        f"outputs of shape {[*outputs]}, which do not show the loss; pass the app's training with "
        f"--train FILE.py:function{amounts if width == targets.shape[1] else ''}"
    )


def _summary(rows: Rows, objective: str | TargetLoss) -> Summary:
    """Where the classes are the words that the model reads, the target is the text itself."""
    logits = objective.logits if isinstance(objective, PositionLoss) else 0
    highest = max((int(text.max()) for text in rows.texts), default=MAX_CLASSES)
    if logits > min(highest, MAX_CLASSES):
        return NO_LABEL
    return Summary.of(rows.targets, rows.target_shape, logits)


def names_in(text: str | None) -> list[str]:
    """Return the names in a list with commas."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def read_table(spec: str, given: AttackSettings, owners: str | None = None) -> Dataset:
    """Read a file or a DataFrame as it is, with no encoding.

    `owners` is a column of names. With it, a folder may have a file for each owner instead.
    """
    if isinstance(spec, Given) and not isinstance(spec.value, pd.DataFrame):
        raise InputError(
            f"an app's records cannot be a {spec}; pass a DataFrame, or (inputs, labels, table)"
        )
    table = spec.value if isinstance(spec, Given) else Path(spec)
    read, task = names_in(given.read), names_in(given.task)
    as_text = [owners] if owners else []
    return _dataset(Path(spec).name, read_plain(table, as_text, read, given.examples, task, owners))


def from_function(spec: str, flag: str, examples: bool) -> Rows:
    """Return the inputs, targets and attributes that the user's function gives."""
    function = function_in(spec, flag)
    with users_code(f"{flag} {spec}", "it must run with no argument", examples):
        returned = spec.value if isinstance(spec, Given) else function()
    with users_code(f"reading what {flag} {spec} returned", f"it must {_RETURNS}", examples):
        features, labels, attributes = returned
        inputs, calling = packed(features)
        labels, parts = _side_by_side(labels, len(inputs))
        targets = np.asarray(labels, dtype=float)
        shape, targets = targets.shape[1:], targets.reshape(len(targets), -1)
        table = pd.DataFrame(attributes).reset_index(drop=True).rename(columns=str)
        table = pd.DataFrame({name: _typed(column) for name, column in table.items()}, table.index)
    if inputs.dim() < 2 or not len(inputs) == len(targets) == len(table):
        raise InputError(
            f"{flag} {spec} returned inputs of shape {list(inputs.shape)}, {len(targets):,} labels "
            f"and {len(table):,} rows; each needs one entry for each record"
        )
    if not (inputs.isfinite().all() and np.isfinite(targets).all()):
        raise InputError(f"{flag} {spec}: some values are not finite; fill them as the app does")
    dataset = replace(_dataset(Path(spec).name, table), modality=_modality_of(inputs))
    return Rows(dataset, inputs, targets, calling, shape, None, _type_of(labels), parts)


def numbers_in(dataset: Dataset, names: Sequence[str], asked_by: str, remedy: str) -> Floats:
    """Return these columns as numbers, or refuse any with text or blanks."""
    table = pd.DataFrame({name: dataset.column(name, asked_by) for name in names})
    if raw := [str(n) for n, column in table.items() if not is_numeric(column) or column.hasnans]:
        raise InputError(
            f"{asked_by}: the columns of {dataset.name} go to the model as they are, and text or "
            f"blanks are in {', '.join(raw[:10])}. {remedy}"
        )
    return np.ascontiguousarray(table.to_numpy(np.float64))


def _side_by_side(targets: Any, records: int) -> tuple[Any, Parts | None]:
    """Return targets that are a dict or a tuple of arrays as one array, and the way back.

    >>> joined, parts = _side_by_side((torch.tensor([7.5, 2.0]), torch.tensor([1, 0])), 2)
    >>> joined.tolist(), parts(joined)
    ([[7.5, 1.0], [2.0, 0.0]], (tensor([7.5000, 2.0000]), tensor([1, 0])))
    """
    if isinstance(targets, Mapping):
        joined, calling = packed(targets)
        return joined, calling.unpacked
    if isinstance(targets, tuple) and all(np.shape(x)[:1] == (records,) for x in targets):
        joined, calling = packed(dict(enumerate(targets)))
        return joined, lambda rows: tuple(cast(dict[str, Tensor], calling.unpacked(rows)).values())
    return targets, None


def _type_of(targets: Any) -> torch.dtype | None:
    """The model runs in 32-bit floats. Floats that are no tensor may well be class numbers.

    >>> [_type_of(x) for x in (np.uint8([1]), torch.ones(1).double(), [1.0])]
    [torch.int64, torch.float32, None]
    """
    if torch.is_tensor(targets) and targets.is_floating_point():
        return torch.float32
    if torch.is_tensor(targets) and targets.dtype == torch.bool:
        return torch.bool
    return torch.int64 if np.asarray(targets).dtype.kind in "iu" else None


def _modality_of(inputs: Tensor) -> str:
    """
    >>> [_modality_of(torch.zeros(2, *shape)) for shape in ([8], [3, 8, 8], [4, 256])]
    ['table', 'image', 'signal']
    """
    if inputs.dim() == 2:
        return "table" if inputs.is_floating_point() else "text"
    is_picture = inputs.dim() == 4 and inputs.shape[1] in (1, 3)
    return "signal" if inputs.is_floating_point() and not is_picture else "image"


def _properties(given: AttackSettings, dataset: Dataset, task: Sequence[str]) -> list[Property]:
    specs = rejoined(names_in(given.sensitive), dataset.table.columns)
    properties = {p.rule: p for p in (parse_property(spec, dataset) for spec in specs)}
    if given.sensitive and not properties:
        raise InputError("--sensitive names nothing; name a column or a rule, such as age>=45")
    for about in properties.values():
        if set(map(folded, about.columns)) <= set(map(folded, task)):
            raise InputError(f"--sensitive {about.rule} is the task's label; choose another")
    return list(properties.values())


def _dataset(name: str, table: pd.DataFrame) -> Dataset:
    """With readings, its names and values are found in any letter case."""
    kinds = {str(n): "number" if is_numeric(column) else "category" for n, column in table.items()}
    readings = tuple(Reading(column, kind, "") for column, kind in kinds.items())
    return Dataset(name, table, f"your own, from {name}", "", (), readings=readings)


def _typed(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        return column.astype(float)
    return column.astype(object).map(str, na_action="ignore").astype("category")


def _from_table(given: AttackSettings) -> Rows:
    path = given.data or ""
    if not (Path(path).suffix or isinstance(path, Given)):
        raise InputError(
            f"--data {path}: fedlpl cannot know how your app encodes it; {_BY_FUNCTION}"
        )
    if given.task is None:
        raise InputError("--task is missing; name the column of --data that the model predicts")
    if given.text is None:
        dataset = read_table(path, given)
    else:
        dataset = dataset_of(
            Study(
                data=path,
                text=given.text,
                task=given.task,
                read=given.read or (),
                kinds=[f"{name}=number" for name in names_in(given.task)],
                group="none",
                examples=given.examples,
            )
        )
    task, dropped = (rejoined(names_in(x), dataset.table.columns) for x in (given.task, given.drop))
    targets = numbers_in(dataset, task, "--task", f"Number them as the app does, or {_BY_FUNCTION}")
    if dataset.texts is not None:
        inputs, calling = _tokenized(dataset.texts.tolist(), str(given.tokenizer), given.examples)
        return Rows(
            replace(dataset, texts=None),
            inputs,
            targets,
            calling,
            (len(task),) * (len(task) > 1),
            (),
        )
    left_out = {dataset.column(name, "--drop").name for name in (*task, *dropped)}
    columns = tuple(name for name in dataset.table.columns if name not in left_out)
    remedy = f"List those that are no inputs in --drop, or {_BY_FUNCTION}"
    inputs = torch.tensor(numbers_in(dataset, columns, "--data", remedy), dtype=torch.float32)
    return Rows(dataset, inputs, targets, Calling(), (len(task),) * (len(task) > 1), columns)


def _tokenized(texts: list[str], spec: str, examples: bool) -> tuple[Tensor, Calling]:
    function = function_in(spec, "--tokenizer")
    wanted = "it must take a list of texts, and return their padded ids, as a tensor or a dict"
    with users_code(f"--tokenizer {spec}", wanted, examples):
        inputs, calling = packed(function(texts))
    if inputs.dim() != 2 or len(inputs) != len(texts) or inputs.is_floating_point():
        raise InputError(f"--tokenizer {spec} returned {inputs.dtype} {[*inputs.shape]}; {wanted}")
    return inputs, calling
