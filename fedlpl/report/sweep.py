"""Finds the runs of a result that differ only in the epsilon of one message."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedlpl.results.simulation import Leakage, Result, Run


@dataclass(frozen=True)
class Point:
    epsilon: float
    run: Run

    @property
    def worst(self) -> Leakage:
        return max(self.run.leakage, key=lambda leak: leak.gain_bits)

    @property
    def bound_bits(self) -> float:
        return max(leak.gain_bound_bits or 0.0 for leak in self.run.leakage)


@dataclass(frozen=True)
class EpsilonSweep:
    """One mechanism's runs, in order of epsilon."""

    mechanism: str
    points: list[Point]


def sweeps(result: Result) -> list[EpsilonSweep]:
    """Each mechanism with a proved bound that was attacked at two values of epsilon or more."""
    by_mechanism: dict[str, list[Point]] = defaultdict(list)
    for run in result.runs:
        epsilons = [each.epsilon for each in run.guarantees if each.scope == "message"]
        if "links" in run.settings:  # a chain is no one mechanism
            continue
        if epsilons and run.leakage and all(x.gain_bound_bits is not None for x in run.leakage):
            by_mechanism[_without_epsilon(run.defense)].append(Point(epsilons[0], run))
    return [
        EpsilonSweep(mechanism, sorted(points, key=lambda point: point.epsilon))
        for mechanism, points in by_mechanism.items()
        if len({point.epsilon for point in points}) > 1
    ]


def outside(result: Result, found: Sequence[EpsilonSweep]) -> list[Run]:
    swept = {point.run.defense for sweep in found for point in sweep.points}
    return [run for run in result.runs if run.defense not in swept]


def _without_epsilon(spec: str) -> str:
    """
    >>> _without_epsilon("ldp:epsilon=2"), _without_epsilon("ldp:delta=1e-6, epsilon=2,clip=1")
    ('ldp', 'ldp:clip=1,delta=1e-6')
    """
    name, _, arguments = spec.replace(" ", "").partition(":")
    others = sorted(item for item in arguments.split(",") if not item.startswith("epsilon="))
    return f"{name}:{','.join(others)}".rstrip(":")
