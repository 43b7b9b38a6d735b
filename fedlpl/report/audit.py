"""An audit in words."""

import math
from collections.abc import Iterator

from fedlpl.common.words import printable
from fedlpl.report.terminal import console
from fedlpl.report.words import amount
from fedlpl.results.audit import Audit, Evidence

_HIDDEN = {
    "message": "one message",
    "record": "one record in one step, with no sampling",
    "person": "one person in one step, with no sampling",
    "client": "one client in one round",
}


def show(audit: Audit) -> None:
    """Print the verdict, and the evidence for it."""
    out = console()
    verdict = "VIOLATED" if audit.violated else "no violation shown"
    style = "bold red" if audit.violated else "bold"
    out.print(printable(f"{audit.defense}: {verdict}"), style=style)
    for paragraph in _paragraphs(audit):
        out.print("\n" + paragraph)


def _paragraphs(audit: Audit) -> Iterator[str]:
    against = "" if audit.against == "server" else f", against {audit.against}"
    claimed = f"ε = {amount(audit.epsilon_claimed)} nats, δ = {audit.delta:g}"
    confidence = f"{100 * audit.confidence:g}% confidence"
    lines = [
        f"Claimed:  {claimed}, for {_HIDDEN[audit.unit]}{against}",
        f"Measured: ε ≥ {_down(audit.epsilon_lower)} nats, at {confidence}",
    ]
    if audit.assumes_gaussian:
        plain = _down(audit.epsilon_lower_without_assumption)
        lines.append(f"          given that the noise is Gaussian; assuming nothing, ε ≥ {plain}")
    yield "\n".join(lines)
    if audit.separation_claimed and audit.separation_lower is not None:
        yield (
            "Gaussian noise with that ε and δ keeps any two neighbors within "
            f"{audit.separation_claimed:.3f} deviations of each other. The canaries are at least "
            f"{_down(audit.separation_lower)} apart."
        )
    best = _decisive(audit)
    if best.lower > 0:
        yield (
            f"The best canary was {best.canary} (size {best.size:,}). A threshold on {best.score} "
            f"fired in {best.hits:,} of {best.trials:,} fresh trials on one input, and in "
            f"{best.false_hits:,} on the other."
        )
    if audit.server_epsilon_lower is not None:
        yield (
            "The claim does not cover the server, which sees each message before the noise is "
            f"added. Against it ε ≥ {_down(audit.server_epsilon_lower)}, a figure that only the "
            "number of trials holds down."
        )
    if not audit.violated and audit.epsilon_claimed >= audit.epsilon_reach:
        yield (
            f"Even a mechanism with no noise would show only ε ≥ {_down(audit.epsilon_reach)} in "
            "this many trials, so this says nothing about the claimed ε. Raise --trials, or audit "
            "a smaller ε."
        )
    yield audit.caveat + ("" if audit.violated else " Other inputs or tests may do better.")


def _decisive(audit: Audit) -> Evidence:
    by_curve = audit.assumes_gaussian or (
        audit.violated and audit.epsilon_lower <= audit.epsilon_claimed
    )
    kind = "separation" if by_curve else "epsilon"
    return max((item for item in audit.evidence if item.bounds == kind), key=lambda e: e.lower)


def _down(bound: float) -> str:
    """Format a lower bound, which is never rounded up.

    >>> _down(0.9996)
    '0.999'
    """
    return f"{math.floor(bound * 1000) / 1000:.3f}"
