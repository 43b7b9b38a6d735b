"""Digests of all that a stored result depends on besides its settings."""

import ast
import hashlib
import importlib.util
import pickle
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
from pydantic import BaseModel

from fedlpl.attacks.registry import own_attacker
from fedlpl.config.attack import AttackSettings
from fedlpl.config.fields import Given, Trait
from fedlpl.config.study import Study
from fedlpl.data.dataset import is_numeric
from fedlpl.defenses.chain import Chain
from fedlpl.federation.data import FederatedData
from fedlpl.models.pretrained import is_pretrained
from fedlpl.preparation import own_model
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.runtime.shipping import of_source
from fedlpl.storage.container import SERVER, TRUTH

SOURCES = "sources"  # the digest of data and code, among the settings that identify a study
_NOT_USERS = ("fedlpl", "pydantic")
_LIBRARIES = ("fedlpl", "flwr", "numpy", "opacus", "pandas", "scikit-learn", "scipy", "torch")
_ONLY_FOR_ATTACKS = ("sensitive", "witness", "probes", "effort", "examples")
_FIRST_SEEN: dict[ModuleType, bytes] = {}


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    """Return a SHA-256 of the parts, which also tells where each ends."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return whole.hexdigest()


def of_software() -> str:
    """Return a digest of our source and of the libraries' versions."""
    return digest([*map(version, _LIBRARIES), of_source()])


def of_study(study: Study | AttackSettings, but: Iterable[str] = ()) -> str:
    """Return the settings that decide a result, with a digest of any objects among them."""
    settings = study.model_dump_json(exclude={*study.having(Trait.UNKEYED), *but})
    return settings + of_objects(study)


def of_objects(study: Study | AttackSettings) -> str:
    """Of defenses and attacks that were made in Python, whose classes may be in no file."""
    specs = (*(study.defense or ()), study.attacker, *(getattr(study, "attack", None) or ()))
    given = [*_parts([spec.value for spec in specs if isinstance(spec, Given)])]
    return digest([of_plug_ins(*given), *map(_pickled, given)]) if given else ""


def _pickled(part: BaseModel) -> bytes:
    """Return its settings and its methods, with the variables that those use. Never unpickled."""
    members = [
        (name, value)
        for kind in _users_classes(part)
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc", "model_"))
    ]
    try:
        return bytes(cloudpickle.dumps((members, vars(part), part.__pydantic_private__)))
    except (TypeError, pickle.PicklingError):  # it cannot be recognized again
        return uuid.uuid4().bytes


def _users_classes(part: BaseModel) -> list[type]:
    kinds = (kind for kind in type(part).__mro__ if issubclass(kind, BaseModel))
    return [kind for kind in kinds if _package(kind.__module__) not in _NOT_USERS]


def of_inputs(prepared: PreparedStudy) -> str:
    """What the study's settings only name."""
    device = "cuda" if prepared.study.device == "cuda" else prepared.device.type  # the workers'
    data = table_sha256(prepared.data), prepared.data.dataset.payload, of_owners(prepared)
    return digest([*data, device, of_model(prepared)])


class TaskKeys:
    """Makes the cache's key for any task on one study's data and model."""

    def __init__(self, prepared: PreparedStudy) -> None:
        self._defenses, self._data = prepared.defenses, prepared.data
        self._inputs = of_inputs(prepared) + own_model.version_of(prepared.study.model)

    def of(self, study: Study, *parts: str | bytes, but: Iterable[str] = ()) -> str:
        """Return it for this variant of the study, and the `parts` that tell its tasks apart."""
        # Any other is one of ours, which a search chose.
        defenses = (self._defenses[x] for x in study.defense or () if x in self._defenses)
        code = of_plug_ins(*defenses, *filter(None, [own_attacker(study.attacker)]))
        return digest([self._inputs, code, of_study(study, but), *parts])

    def of_training(self, study: Study, *parts: str | bytes) -> str:
        """Return it for a training that nobody attacks, whatever secrets the study names.

        Naming one can change which rows are used and who holds them, so those count instead.
        """
        unattacked = study.model_copy(update={"attacker": "stack"})
        return self.of(unattacked, self._layout, *parts, but=_ONLY_FOR_ATTACKS)

    @cached_property
    def _layout(self) -> str:
        data = self._data
        rows = *data.partitions, data.split.attacker, data.split.held_out
        return digest([inputs_sha256(data), *(each.tobytes() for each in rows)])


def of_trace(folder: Path) -> str:
    """Return a digest that changes when any of a trace's files does."""
    files = sorted(path for part in (SERVER, TRUTH) for path in (folder / part).rglob("*"))
    return digest(f"{x.resolve()} {x.stat().st_size} {x.stat().st_mtime_ns}" for x in files)


def of_owners(prepared: PreparedStudy) -> str:
    """Return a digest of which client holds each row, where the user said so."""
    owners = prepared.data.dataset.owners
    return "" if owners is None else digest([owners.cat.codes.to_numpy().tobytes()])


def table_sha256(data: FederatedData) -> str:
    """Return the table's digest. Traces store it, so it must never change."""
    whole = hashlib.sha256()
    for name, column in data.dataset.table.items():
        if is_numeric(column):
            values = column.to_numpy(np.float64, na_value=np.nan)
            whole.update(f"{name}\n".encode() + np.nan_to_num(values, nan=np.inf).tobytes())
        else:
            whole.update("\n".join(map(str, [name, *column.cat.categories])).encode())
            whole.update(column.cat.codes.to_numpy(np.int64).tobytes())
    return whole.hexdigest()


def inputs_sha256(data: FederatedData) -> str:
    """Return a digest of the records as the model takes them."""
    whole = hashlib.sha256()
    for tensor in (data.records.inputs, data.records.labels):
        whole.update(tensor.contiguous().numpy().data)
    return whole.hexdigest()


def of_model(prepared: PreparedStudy) -> str:
    """A user's: its source and weights, and what it computes, since a notebook leaves no source."""
    if is_pretrained(spec := prepared.study.model or ""):  # its folder's files may change
        tensors = (*prepared.model.state_dict().values(), prepared.data.records.inputs)
        return digest(x.contiguous().numpy().data for x in tensors)
    if not own_model.is_own(spec):
        return ""
    found: dict[str, bytes] = {}
    for module in own_model.modules_of(spec):
        _gather(module, found)
    return digest([*found.values(), *own_model.behavior(prepared)])


def of_plug_ins(*chosen: BaseModel | Chain) -> str:
    """The source of users' defenses and attacks, and of their own modules that those import."""
    found: dict[str, bytes] = {}
    for part in _parts(chosen):
        for kind in _users_classes(part):
            if kind.__module__ in sys.modules:
                _gather(sys.modules[kind.__module__], found)
    return digest(part for entry in sorted(found.items()) for part in entry)


def _parts(value: object) -> Iterator[BaseModel]:
    if isinstance(value, Chain):
        value = value.links
    elif isinstance(value, BaseModel):
        yield value
        value = tuple(vars(value).values())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _parts(item)


def _gather(module: ModuleType, found: dict[str, bytes]) -> None:
    file = Path(getattr(module, "__file__", None) or "")
    if module.__name__ in found or not file.is_file():
        return
    # A module that was edited since this process imported it is neither the old one nor the new.
    source = file.read_bytes()
    found[module.__name__] = _FIRST_SEEN.setdefault(module, source) + source
    for name in _imports(source, module.__package__ or "") if file.suffix == ".py" else ():
        if (other := sys.modules.get(name)) and _package(name) != "fedlpl":
            where = Path(getattr(other, "__file__", None) or sys.prefix)
            installed = any(where.is_relative_to(root) for root in (sys.prefix, sys.base_prefix))
            installed |= any(part.endswith("-packages") for part in where.parts)  # pip's --user
            if not installed or _package(name) == _package(module.__name__):
                _gather(other, found)


def _imports(source: bytes, package: str) -> Iterator[str]:
    with suppress(SyntaxError, ImportError):  # caught in the middle of an edit
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _package(module: str) -> str:
    return module.partition(".")[0]
