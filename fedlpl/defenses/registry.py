"""Reads `NAME:key=value,key=value`, where a name may also be `path/to/file.py:ClassName`.

A `+` between two of these chains them.
"""

import inspect
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeGuard

from fedlpl.config import plugins
from fedlpl.config.fields import Given
from fedlpl.config.specs import ENTRY_POINT_GROUP, HOMES, IN_A_FILE, configured
from fedlpl.defenses.base import Defense, GradientDefense
from fedlpl.defenses.chain import Chain, chain_problems
from fedlpl.errors import InputError

DEFENSES: dict[str, type[Defense]] = {
    name: pkgutil.resolve_name(f"fedlpl.defenses.{home}") for name, home in HOMES.items()
}


def _is_defense(value: object) -> TypeGuard[type[Defense]]:
    return isinstance(value, type) and issubclass(value, Defense) and not inspect.isabstract(value)


_OWN = plugins.Kind(
    "a defense", "a subclass of fedlpl.CustomDefense", _is_defense, ENTRY_POINT_GROUP
)
_JOINING_PLUS = re.compile(r"(?<![\d.][eE])(?<!=)\+|\+(?![\d.])")


def parse_defense(spec: str, built_in: Mapping[str, type[Defense]] = DEFENSES) -> Chain:
    """Return the chain that a `--defense` names, or raise an InputError with every fault."""
    links: list[tuple[str, Defense]] = []
    faults: list[str] = []
    given = spec.value if isinstance(spec, Given) else [spec]
    parts = [
        link for piece in given for link in (_links(piece) if isinstance(piece, str) else [piece])
    ]
    for link in parts:
        part = link if isinstance(link, str) else type(link).__name__
        try:
            if not part and len(parts) > 1:
                raise InputError("a + needs a defense on each side, as in topk+ldp")
            links.append((part, configured(link, "defense", built_in, _OWN)))
        except InputError as error:
            where = f"in {part}, " if part and len(parts) > 1 else ""
            faults += [where + fault for fault in error.problems]
    if len(links) > 1:
        faults += chain_problems(links)
    if any(isinstance(link, GradientDefense) for _, link in links):
        try:
            links = [(part, link.under_clipping()) for part, link in links]
        except InputError as error:
            faults += error.problems
    if faults:
        raise InputError(f"--defense {spec}: {fault}" for fault in dict.fromkeys(faults))
    return Chain(tuple(link for _, link in links))


def joined(specs: Iterable[str]) -> tuple[str, ...]:
    """Join each spec that starts with `+` to the one before.

    >>> joined(["none", "topk", "+ldp:epsilon=1"])
    ('none', 'topk+ldp:epsilon=1')
    """
    whole: list[str] = []
    for spec in specs:
        if whole and spec.lstrip().startswith("+"):
            whole[-1] += spec.lstrip()
        else:
            whole.append(spec)
    return tuple(whole)


def _links(spec: str) -> Iterator[str]:
    """Cut at every `+` that is neither in a number nor in the path of a file that exists."""
    while True:
        in_a_file = IN_A_FILE.fullmatch(spec := spec.strip())
        exists = in_a_file and os.path.isfile(in_a_file["file"])  # noqa: PTH113 (it never raises)
        plus = _JOINING_PLUS.search(spec, in_a_file.end("file") if in_a_file and exists else 0)
        if plus is None:
            yield spec
            return
        yield spec[: plus.start()].strip()
        spec = spec[plus.end() :]
