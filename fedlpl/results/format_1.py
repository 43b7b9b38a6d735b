"""Opens the findings of format 1, in a result or a checkpoint. Every figure is kept."""

from typing import Any

_LASTING_GAMES = ("whole run", "holders")
_MIN_TRIALS = 3


def finding_of_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a finding's fields with today's verdict and risk. Today's are returned as they are."""
    if "status" in fields and "verdict" not in fields:
        return _of_a_risk(fields)
    if "verdict" not in fields or "risk" in fields:
        return fields
    verdict, reason = fields["verdict"], fields.get("inconclusive_reason")
    if verdict == "failed":
        verdict, reason = "inconclusive", fields.get("cause")
    elif not fields.get("conclusive", True):
        verdict = "inconclusive"
    elif verdict == "not shown" and fields.get("trials", _MIN_TRIALS) < _MIN_TRIALS:
        verdict, reason = "inconclusive", "too few trials finished to tell"  # as its page said
    return fields | {"risk": _risk(fields), "verdict": verdict, "inconclusive_reason": reason}


def _of_a_risk(fields: dict[str, Any]) -> dict[str, Any]:
    """A bounded risk did not say what its attack found, so that counts as unknown."""
    verdict = "inconclusive" if fields["status"] == "bounded" else fields["status"]
    reason = fields.get("reason") if verdict == "inconclusive" else None
    return fields | {"verdict": verdict, "inconclusive_reason": reason}


def _risk(fields: dict[str, Any]) -> str:
    """Format 1 did not say, but its games and metrics do."""
    if (metric := fields.get("metric")) is None:
        return "make-up" if fields.get("game") in _LASTING_GAMES else "secret"
    if metric == "gain_bits" or (metric == "auc" and fields.get("about")):
        return "secret"
    if metric == "auc" or metric.startswith("tpr"):
        return "membership"
    return "labels" if metric == "label_accuracy" else "reconstruction"
