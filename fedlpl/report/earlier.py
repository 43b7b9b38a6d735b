"""A result that an earlier release stored is drawn without the claims that went past its proofs."""

from typing import Any, TypeVar

from fedlpl.results.assessment import Assessment
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Result

R = TypeVar("R", bound=Result | Benchmark)

_AGAIN = "an earlier release proved its bound for one record or one client only; run it again"


def without_old_claims(result: R) -> R:
    """Return it with no bound on a person or a site, if it is that old."""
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
