"""A page is passed around, so it names no path outside the working folder."""

import shlex
from typing import TypeVar

from fedlpl.common.paths import outside_folders, replaced
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Result

R = TypeVar("R", bound=Result | Benchmark)


def without_paths(result: R) -> R:
    """Also shorten the paths of code, which a result keeps in the names of its plug-ins."""
    named = [*result.study.values(), *shlex.split(result.command)]
    if isinstance(result, Benchmark):  # a suite's file may name more
        named += [[x.attack, x.defense, x.model] for x in result.results]
    return replaced(result, outside_folders(named))
