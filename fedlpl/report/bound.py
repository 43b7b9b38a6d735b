"""Everything that `fedlpl bound` reports: as JSON, and in the terminal within 100 columns."""

import json
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fedlpl.config.commands import BoundSettings
from fedlpl.theory.channels import BestChannel, Frontier, best_channel, frontier
from fedlpl.theory.leakage import (
    Analysis,
    AttributeLeakage,
    WorstAttribute,
    analyze,
    attribute_leakage,
    worst_attribute,
)
from fedlpl.theory.tables import Problem

Section = TypeVar("Section")

_WIDTH = 100
_ROWS_SHOWN = 12
_COLUMNS_SHOWN = 10


@dataclass
class BoundReport:
    """The answer of `fedlpl bound`. A part is None if not asked for, or if `refused` says why."""

    problem: Problem
    order: float
    gamma: float | None
    analysis: Analysis
    attribute: AttributeLeakage | None = None
    worst_conditional: WorstAttribute | None = None
    worst_unconditional: WorstAttribute | None = None
    best: BestChannel | None = None
    frontier: Frontier | None = None
    refused: list[str] = field(default_factory=list)


def build_report(problem: Problem, settings: BoundSettings) -> BoundReport:
    """Work out each part that was asked for."""
    joint, channel, order = problem.joint, problem.channel, float(settings.order)
    report = BoundReport(problem, order, settings.gamma, analyze(joint, channel))

    def attempt(name: str, build: Callable[[], Section]) -> Section | None:
        try:
            return build()
        except ValueError as error:
            report.refused.append(f"{name}: {error}")
            return None

    if problem.attribute is not None:
        scored = partial(attribute_leakage, joint, channel, problem.attribute)
        report.attribute = attempt("attribute", scored)
    if settings.worst_attribute:
        worst = partial(worst_attribute, joint, channel, tolerance=settings.tolerance)
        report.worst_conditional = attempt("--worst-attribute, given the label", worst)
        report.worst_unconditional = attempt(
            "--worst-attribute, without the label", partial(worst, conditional=False)
        )
    if settings.gamma is not None:
        report.best = attempt("--gamma", partial(best_channel, joint, settings.gamma, order=order))
    if settings.figure:
        gamma = report.analysis.conditional_maximal_leakage_bits
        report.frontier = attempt("--figure", partial(frontier, joint, order, gamma))
    return report


def to_json(report: BoundReport) -> str:
    """Return what `--json` prints."""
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
        return {name: _plain(part) for name, part in vars(value).items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if value == math.inf else value


def to_text(report: BoundReport) -> str:
    """Return what the terminal shows."""
    inputs, labels = report.problem.joint.shape
    outputs = report.problem.channel.shape[-1]
    sections = [
        [
            f"Inputs X: {inputs:,}   Task labels Y: {labels:,}   Shared outputs Z: {outputs:,}",
            "A leak or utility of 1 bit doubles the chance that a best guess is right.",
        ],
        _utility(report.analysis),
        _leakage(report.analysis),
        _properties(report.analysis),
    ]
    if report.attribute:
        sections.append(_attribute(report.attribute))
    if report.worst_conditional:
        sections.append(_worst("given the label", report.worst_conditional))
    if report.worst_unconditional:
        sections.append(_worst("without the label", report.worst_unconditional))
    if report.best:
        sections.append(_best(report, report.best))
    return "\n\n".join("\n".join(section) for section in sections)


def _utility(analysis: Analysis) -> list[str]:
    return [
        "What the task gets",
        _row("utility", _bits(analysis.utility_bits), "how much Z helps to guess Y (order inf)"),
        _row("Shannon utility", _bits(analysis.shannon_utility_bits), "I(Y;Z) (order 1)"),
    ]


def _leakage(analysis: Analysis) -> list[str]:
    rows = [
        "The most that an attacker can get",
        _row(
            "conditional maximal leakage",
            _bits(analysis.conditional_maximal_leakage_bits),
            "about any attribute, beyond the label: gamma",
        ),
        _row(
            "maximal leakage",
            _bits(analysis.maximal_leakage_bits),
            "about any attribute of X, without the label",
        ),
    ]
    if analysis.depends_on_label:
        pair = _bits(analysis.pair_maximal_leakage_bits)
        rows.append(_row("maximal leakage of the pair", pair, "about any attribute of X and Y"))
    return rows


def _properties(analysis: Analysis) -> list[str]:
    if math.isinf(analysis.ldp_epsilon_nats):
        epsilon, meaning = "infinite", "some output rules an input out"
    else:
        epsilon = f"{_number(analysis.ldp_epsilon_nats)} nats"
        meaning = f"or {_bits(analysis.ldp_epsilon_bits)}, which no leakage can exceed"
    if analysis.depends_on_label:
        verdict = "Z is computed from the label too, so utility may exceed gamma."
    elif analysis.assumption_a:
        verdict = "No channel from X alone has more utility than its gamma on this distribution."
    else:
        verdict = "Assumption A fails, so utility may exceed gamma."
    information = _bits(analysis.conditional_information_bits)
    return [
        "Other properties",
        _row("I(X;Z|Y)", information, "Shannon information on X, beyond the label"),
        _row("local DP epsilon", epsilon, meaning),
        _row("perfect least privilege", _yes(analysis.perfect_lpp), "is gamma 0?"),
        _row(
            "Assumption A", _yes(analysis.assumption_a), "is every label possible for every input?"
        ),
        *_note(verdict),
    ]


def _attribute(leakage: AttributeLeakage) -> list[str]:
    def change(source: str, before: float, after: float) -> str:
        return f"{source} takes accuracy from {before:.4f} to {after:.4f}"

    blind, from_label = leakage.blind_accuracy, leakage.label_accuracy
    return [
        "The attribute in the file",
        _row(
            "fundamental leakage", _bits(leakage.fundamental_bits), change("Y", blind, from_label)
        ),
        _row(
            "gain",
            _bits(leakage.gain_bits),
            change("adding Z", from_label, leakage.label_and_output_accuracy),
        ),
        _row(
            "leakage without the label",
            _bits(leakage.unconditional_bits),
            change("Z alone", blind, leakage.output_accuracy),
        ),
        _row(
            "gain minus utility",
            _bits(leakage.delta_adv_bits),
            "above 0, the attacker gets more than the task",
        ),
    ]


def _worst(kind: str, worst: WorstAttribute) -> list[str]:
    values = f"{worst.attribute.shape[-1]:,}"
    outcome = "attains" if worst.attains_bound else "approaches"
    rows = [
        f"The worst attribute, {kind}",
        _row("values", values, "--json gives its table"),
        _row(
            "measured leakage",
            _bits(worst.leakage_bits),
            f"{outcome} the bound of {_bits(worst.bound_bits)}",
        ),
    ]
    if not worst.attains_bound:
        rows += _note(
            "Some labels leak more than others, so no finite attribute attains the bound. "
            "A smaller --tolerance comes closer."
        )
    return rows


def _best(report: BoundReport, best: BestChannel) -> list[str]:
    rows = [
        f"The best channel from X alone, with gamma at most {report.gamma:g} bits",
        _row(
            "Shannon utility" if report.order == 1 else "utility",
            _bits(best.utility_bits),
            "no such channel has more",
        ),
        _row("conditional maximal leakage", _bits(best.leakage_bits), ""),
    ]
    inputs, outputs = best.channel.shape
    if inputs > _ROWS_SHOWN or outputs > _COLUMNS_SHOWN:
        return rows + _note(f"--json gives its table of {inputs:,} by {outputs:,} entries.")
    rows.append(f"  {'P(z|x)':<8}" + "".join(f"{f'z={z}':>8}" for z in range(outputs)))
    for x, chances in enumerate(best.channel):
        rows.append(f"  {f'x={x}':<8}" + "".join(f"{chance:8.4f}" for chance in chances))
    return rows


def _row(name: str, value: str, meaning: str) -> str:
    return f"  {name:<28}{value:>16}   {meaning}".rstrip()


def _note(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="  ")


def _bits(value: float) -> str:
    return f"{_number(value)} bits"


def _number(value: float) -> str:
    # A small leak must not read as none.
    return f"{value:.2e}" if 1e-12 < abs(value) < 1e-5 else f"{value:z.6f}"


def _yes(holds: bool) -> str:
    return "yes" if holds else "no"
