"""The size of a leak or of its bound, in the few words that a cell has room for."""

from collections.abc import Sequence

from fedlpl.report.words import at_most, coin_at_most, plainest, tells_shares
from fedlpl.results.assessment import Risk
from fedlpl.results.finding import Finding
from fedlpl.results.simulation import WholeRun

_A_LITTLE, _A_LOT = 0.1, 0.5  # of the way from the baseline to a perfect score
_RIGHT = "right {score:.0%} of the time, against {baseline:.0%}"
_FIGURES = {
    "tpr_at_1%_fpr": "finds {score:.0%}, against 1% by chance",
    "cell_accuracy": "{score:.0%} of its values, against {baseline:.0%}",
    "rebuilt_rows": "{score:.1%} of the records, whole",
    "right_guesses": "{score:.0%} of those that it names, whole",
    "label_rate": "label rates to within {error:.0f} points, against {blind_error:.0f}",
    "absent_values": "which values nobody has",
    "identified_images": "{score:.0%} picked out, against {baseline:.0%}",
    "token_f1": "{score:.0%} of the words, against {baseline:.0%}",
    **dict.fromkeys(("exact_rows", "exact_images", "exact_signals"), "{score:.0%} rebuilt exactly"),
    **dict.fromkeys(("exact_texts", "exact_bags"), "{score:.0%} rebuilt exactly"),
    **dict.fromkeys(("auc", "balanced_accuracy", "rebuilt_labels", "label_accuracy"), _RIGHT),
}
# Each of these is some people's whole record, so no share of them is called little.
_WHOLE = ("exact_", "rebuilt_rows", "right_guesses")


def leak_in_short(leaks: Sequence[Finding]) -> tuple[str, str]:
    """Return "a little", "a lot" or nothing; and the figures of the leak that the sentences name.

    It is called little only if all of them are.
    """
    leak, reach = plainest(leaks), [*map(_reach, leaks)]
    is_little = all(x is not None and x < _A_LITTLE for x in reach)
    if any((each.metric or "").startswith(_WHOLE) for each in leaks):
        is_little = False
    size = "a little" if is_little else "a lot" if (_reach(leak) or 0) >= _A_LOT else ""
    if isinstance(leak, WholeRun) and tells_shares(leak):
        error, blind = (100 * each for each in leak.errors())
        return size, f"a share to within {error:.1f} points, against {blind:.1f}"
    score, baseline = _scores(leak)
    words = _FIGURES.get(leak.metric or "", "")
    if isinstance(leak, WholeRun):
        words = f"of made-up sites, {_RIGHT}"
    errors = {"error": 100 * (1 - score), "blind_error": 100 * (1 - baseline)}
    return size, words.format(score=score, baseline=baseline, **errors)


def bound_in_short(risk: Risk) -> str:
    """Return the most that any attack can reach."""
    assert risk.bound is not None
    if risk.risk in ("membership", "reconstruction"):
        return f"a 1% chance rises to {at_most(risk.bound)} at most"
    return f"a 50% guess rises to {coin_at_most(risk.bound)} at most"


def _scores(leak: Finding) -> tuple[float, float]:
    if isinstance(leak, WholeRun):
        return leak.attack_accuracy, 0.5
    return leak.score or 0.0, leak.baseline or 0.0


def _reach(leak: Finding) -> float | None:
    """Return how far it goes from the baseline to a perfect score, if its metric has one."""
    score, baseline = _scores(leak)
    is_a_share = isinstance(leak, WholeRun) or leak.metric in _FIGURES
    return (score - baseline) / (1 - baseline) if is_a_share and baseline < 1 else None
