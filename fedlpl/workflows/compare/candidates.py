"""Which configurations a comparison tries."""

import itertools
import re
from collections.abc import Sequence

from fedlpl.config.fields import Given
from fedlpl.defenses.registry import DEFENSES, joined

_NUMBER = r"[0-9.]+(?:[eE][-+]?[0-9]+)?"
_LISTED = re.compile(rf"(?<==)({_NUMBER}(?:/{_NUMBER})+)(?=[,+]|$)")


def default_specs(records: bool, activations: bool, hide: str | None) -> list[str]:
    local = ["ldp:epsilon=8/2", "privunit:epsilon=8/1"]
    if not activations:
        per_record = [] if records else ["dp-sgd:epsilon=8/1"]
        censoring = [f"maxent:hide={hide},weight=0.7"] if hide else []
        return ["none", *per_record, *local, "topk:keep=0.1/0.001", *censoring]
    censoring = [f"{name}:hide={hide}" for name in ("grad", "maxent", "leace") if hide]
    return ["none", *local, "narrow+privunit:epsilon=8/4", *censoring, "ceb"]


def expanded(specs: Sequence[str]) -> list[str]:
    """Every single configuration that the specs stand for.

    >>> expanded(["none", "ldp", "maxent:hide=sex/race,weight=0.1/0.5", "+dp-sgd:noise=1"])
    ... # doctest: +NORMALIZE_WHITESPACE
    ['none', 'ldp:epsilon=8', 'ldp:epsilon=4', 'ldp:epsilon=2',
     'maxent:hide=sex/race,weight=0.1+dp-sgd:noise=1',
     'maxent:hide=sex/race,weight=0.5+dp-sgd:noise=1']
    """
    each = (
        [spec] if isinstance(spec, Given) else _each(_with_strengths(spec.strip()))
        for spec in joined(specs)
    )
    return list(dict.fromkeys(itertools.chain.from_iterable(each)))


def _with_strengths(spec: str) -> str:
    name, _, arguments = spec.partition(":")
    usual = DEFENSES[name].usual_strengths if name in DEFENSES else ""
    if not usual or "+" in spec:
        return spec
    keys = {argument.partition("=")[0].strip() for argument in arguments.split(",")}
    if keys & {usual.partition("=")[0], "noise", "gain"}:
        return spec
    return f"{name}:{','.join(filter(None, [arguments, usual]))}"


def _each(spec: str) -> list[str]:
    pieces = _LISTED.split(spec)  # text, a list, text, a list, ...
    options = [piece.split("/") if place % 2 else [piece] for place, piece in enumerate(pieces)]
    return ["".join(choice) for choice in itertools.product(*options)]
