"""Which configurations a comparison tries."""

import itertools
import re
from collections.abc import Sequence

from fedlpl.defenses.registry import joined

# A defense named without its strength is tried at these, from weak to strong.
_STRENGTHS = {
    "dp-sgd": "epsilon=8/2/0.5",
    "ldp": "epsilon=8/4/2",
    "central-dp": "epsilon=32/8/2",
    "privunit": "epsilon=8/2/1",
    "duchi": "epsilon=4/2/1",
    "laplace": "epsilon=8/4/2",
    "rr": "epsilon=8/4/2",
    "topk": "keep=0.1/0.01/0.001",
    "qsgd": "levels=16/4/1",
    "dropout": "rate=0.2/0.5/0.8",
    "noise": "scale=1/4/16",
    "grad": "weight=0.3/1/3",
    "ml-arl": "weight=0.1/0.5/0.8",
    "maxent": "weight=0.1/0.4/0.7",
    "focal": "weight=0.3/1/3",
    "ceb": "weight=0.0005/0.005/0.02",
}
_NUMBER = r"[0-9.]+(?:[eE][-+]?[0-9]+)?"
_LISTED = re.compile(rf"(?<==)({_NUMBER}(?:/{_NUMBER})+)(?=[,+]|$)")


def default_specs(records: bool, activations: bool, hide: str | None) -> list[str]:
    local = ["ldp:epsilon=8/2", "privunit:epsilon=8/1"]
    if not activations:
        per_record = [] if records else ["dp-sgd:epsilon=8/1"]
        censoring = [f"maxent:hide={hide},weight=0.7"] if hide else []
        return ["none", *per_record, *local, "topk:keep=0.1/0.001", *censoring]
    censoring = [f"{name}:hide={hide}" for name in ("grad", "maxent", "leace") if hide]
    return ["none", *local, *censoring, "ceb"]


def expanded(specs: Sequence[str]) -> list[str]:
    """Every single configuration that the specs stand for.

    >>> expanded(["none", "ldp", "maxent:hide=sex/race,weight=0.1/0.5", "+dp-sgd:noise=1"])
    ... # doctest: +NORMALIZE_WHITESPACE
    ['none', 'ldp:epsilon=8', 'ldp:epsilon=4', 'ldp:epsilon=2',
     'maxent:hide=sex/race,weight=0.1+dp-sgd:noise=1',
     'maxent:hide=sex/race,weight=0.5+dp-sgd:noise=1']
    """
    return list(
        dict.fromkeys(one for spec in joined(specs) for one in _each(_with_strengths(spec.strip())))
    )


def _with_strengths(spec: str) -> str:
    name, _, arguments = spec.partition(":")
    if name not in _STRENGTHS or "+" in spec:
        return spec
    keys = {argument.partition("=")[0].strip() for argument in arguments.split(",")}
    if keys & {_STRENGTHS[name].partition("=")[0], "noise"}:
        return spec
    return f"{name}:{','.join(filter(None, [arguments, _STRENGTHS[name]]))}"


def _each(spec: str) -> list[str]:
    pieces = _LISTED.split(spec)  # text, a list, text, a list, ...
    options = [piece.split("/") if place % 2 else [piece] for place, piece in enumerate(pieces)]
    return ["".join(choice) for choice in itertools.product(*options)]
