"""What a result may hold but a report does not show: outside paths, and claims beyond a proof."""

import shlex
from typing import Any

from fedlpl.common.paths import outside_folders, replaced
from fedlpl.results.assessment import Assessment
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Result

_AGAIN = "an earlier release proved its bound for one record or one client only; run it again"


def without_paths(result: Result | Benchmark) -> Result | Benchmark:
    """Return the result with no path outside the working folder, since a page is passed around.

    That includes the paths of code, which a result keeps in the names of its plug-ins.
    """
    named = [*result.study.values(), *shlex.split(result.command)]
    if isinstance(result, Benchmark):  # a suite's file may name more
        named += [[entry.attack, entry.defense, entry.model] for entry in result.results]
    return replaced(result, outside_folders(named))


def without_old_claims(result: Result | Benchmark) -> Result | Benchmark:
    """Return the result with no bound on a person or a site, if an earlier release stored it."""
    if "examples" in result.study and not _has_old_guarantee(result):
        return result
    changes: dict[str, Any]
    if isinstance(result, Benchmark):
        changes = {"results": [x.model_copy(update={"bound": None}) for x in result.results]}
        return result.model_copy(update=changes)
    changes = {"runs": [run.model_copy(update={"membership_bound": None}) for run in result.runs]}
    if isinstance(result, Assessment):
        unproved = {"status": "inconclusive", "reason": _AGAIN}
        risks = (
            x.model_copy(update=unproved) if x.status == "bounded" else x for x in result.risks
        )
        changes |= {"risks": list(risks), "recommended": None, "proved": False}
    return result.model_copy(update=changes)


def _has_old_guarantee(result: Result | Benchmark) -> bool:
    runs = () if isinstance(result, Benchmark) else result.runs
    return any(not guarantee.public for run in runs for guarantee in run.guarantees)
