"""The names and the formats of numbers that every report shares."""

import math
from collections.abc import Iterable

from fedlpl.results.finding import Topic
from fedlpl.results.guarantees import Attacker
from fedlpl.results.simulation import Run

QUESTIONS: dict[Topic, str] = {
    "secret": "A secret in single messages",
    "make-up": "A site's make-up",
    "membership": "Whether one person took part",
    "reconstruction": "Their record",
    "labels": "Their labels",
}
ATTACKERS: dict[Attacker, str] = {"server": "the server", "participant": "a curious site"}
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced-accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "f1": "F1",
    "r2": "R²",
}


def name_of(spec: str) -> str:
    """Return what a sentence calls a defense."""
    return {"none": "no defense", "as recorded": "the app as recorded"}.get(spec, spec)


def joined(names: Iterable[str]) -> str:
    """Join names as a sentence lists them.

    >>> joined(["a"]), joined(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def capitalized(text: str) -> str:
    """Start it with a capital, and leave the rest alone, since it may hold a user's names."""
    return text[:1].upper() + text[1:]


def in_metric(run: Run, value: float) -> str:
    """Format a value of the metric that the run is judged by."""
    return f"{value:.1%}" if run.metric.endswith("accuracy") else f"{value:z.3f}"


def at_most(share: float) -> str:
    """Format a bound as a percentage, rounded up so that it still holds."""
    return f"{math.ceil(1000 * share) / 1000:.1%}"


def coin_at_most(bits: float) -> str:
    """Return how often a yes-or-no guess can be right after a gain of so many bits."""
    return at_most(min(2**bits / 2, 1))


def signed(bits: float) -> str:
    """Format a gain, with its sign."""
    return f"{bits:+z.2f}"


def amount(epsilon: float) -> str:
    """Format an epsilon.

    >>> amount(2.0), amount(1.1428), amount(73.96), amount(12345.6)
    ('2', '1.14', '74', '12,346')
    """
    return f"{epsilon:.3g}" if epsilon < 999 else f"{epsilon:,.0f}"


def gain_limits(message: float | None, run: float | None) -> str:
    """Name the user's limits on the gain of one message and of the whole run.

    >>> gain_limits(0.1, None), gain_limits(0.1, 0.5)
    ('0.1 bits', '0.1 bits for one message and 0.5 bits for the whole run')
    """
    if run is None:
        return f"{message:g} bits"
    whole = f"{run:g} bits for the whole run"
    return whole if message is None else f"{message:g} bits for one message and {whole}"
