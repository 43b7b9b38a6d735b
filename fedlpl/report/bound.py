"""Everything that `fedlpl bound` reports, and its JSON."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fedlpl.theory.attributes import AttributeLeakage, attribute_leakage
from fedlpl.theory.frontier import Frontier, frontier
from fedlpl.theory.optimal import BestChannel, best_channel
from fedlpl.theory.problem_file import Problem
from fedlpl.theory.quantities import Analysis, analyze
from fedlpl.theory.worst import WorstAttribute, worst_attribute

Section = TypeVar("Section")


@dataclass(frozen=True)
class BoundReport:
    """The parts of the answer. One is None if not asked for, or if `refused` says why not."""

    problem: Problem
    order: float
    gamma: float | None
    analysis: Analysis
    attribute: AttributeLeakage | None
    worst_conditional: WorstAttribute | None
    worst_unconditional: WorstAttribute | None
    best: BestChannel | None
    frontier: Frontier | None
    refused: list[str]


def build_report(
    problem: Problem,
    *,
    with_worst: bool,
    tolerance: float,
    gamma: float | None,
    order: float,
    with_frontier: bool,
) -> BoundReport:
    joint, channel = problem.joint, problem.channel
    analysis = analyze(joint, channel)
    refused: list[str] = []

    def attempt(name: str, build: Callable[[], Section]) -> Section | None:
        try:
            return build()
        except ValueError as error:
            refused.append(f"{name}: {error}")
            return None

    attribute = conditional = unconditional = best = curves = None
    if problem.attribute is not None:
        attribute = attempt(
            "attribute", partial(attribute_leakage, joint, channel, problem.attribute)
        )
    if with_worst:
        worst = partial(worst_attribute, joint, channel, tolerance=tolerance)
        conditional = attempt("--worst-attribute, given the label", worst)
        unconditional = attempt(
            "--worst-attribute, without the label", partial(worst, conditional=False)
        )
    if gamma is not None:
        best = attempt("--gamma", partial(best_channel, joint, gamma, order=order))
    if with_frontier:
        reach = analysis.conditional_maximal_leakage_bits
        curves = attempt("--figure", partial(frontier, joint, order, reach))
    return BoundReport(
        problem,
        order,
        gamma,
        analysis,
        attribute,
        conditional,
        unconditional,
        best,
        curves,
        refused,
    )


def to_json(report: BoundReport) -> str:
    inputs, labels = report.problem.joint.shape
    order = {"order": "1" if report.order == 1 else "inf"}
    asked = {"gamma_bits": report.gamma, **order}
    document = {
        "format": 1,
        "inputs": inputs,
        "labels": labels,
        "outputs": report.problem.channel.shape[-1],
        **_plain(report.analysis),
        "attribute": _plain(report.attribute),
        "worst_conditional_attribute": _plain(report.worst_conditional),
        "worst_unconditional_attribute": _plain(report.worst_unconditional),
        "best_channel": report.best and asked | _plain(report.best),
        "frontier": report.frontier and order | _plain(report.frontier),
        "refused": report.refused,
    }
    # One field a line: full indentation would give every entry of a table its own.
    lines = (f'  "{key}": {json.dumps(value, allow_nan=False)}' for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if value == math.inf else value
