"""A comparison's tables and sentences, for the terminal and the page alike."""

from collections.abc import Iterator

from fedlpl.metrics.gate import gate
from fedlpl.report.tables import Column, amount, signed, undefended
from fedlpl.results.simulation import Compared, Comparison, Leakage

COLUMNS = (
    Column("#"),
    Column("defense", numeric=False, wraps=True),
    Column("accuracy"),
    Column("worst\ngain"),
    Column("95% interval"),
    Column("naive\ngain"),
    Column("leaks"),
    Column("proof", numeric=False),
)
LEGEND = (
    ("*", "on the frontier: no other configuration has both more accuracy and less gain"),
    ("worst gain", "bits that a message adds to the labels, for the secret that gains most"),
    ("naive gain", "the same for an attacker that does not know the defense, on the first seed"),
    ("leaks", "how many of the secrets are shown to leak"),
    ("proof", "a proved bound on one message's gain, in bits; or an ε that bounds no gain"),
)


def rows(result: Comparison) -> list[list[str]]:
    return [_row(result, number, run) for number, run in enumerate(result.runs, start=1)]


def _row(result: Comparison, number: int, run: Compared) -> list[str]:
    naive = max((score.gain_bits for score in run.naive), default=None)
    return [
        f"{'*' * (run.defense in result.frontier)}{number}",
        run.defense,
        f"{run.accuracy:.3f}",
        "-" if run.worst_gain_bits is None else signed(run.worst_gain_bits),
        " to ".join(map(signed, run.worst_gain_interval or ())) or "-",
        "-" if naive is None else signed(naive),
        f"{sum(leak.verdict == 'leaks' for leak in run.leakage)} of {len(run.leakage)}",
        _proof(run),
    ]


def _proof(run: Compared) -> str:
    if run.proved:
        return f"gain ≤ {max(leak.gain_bound_bits or 0 for leak in run.leakage):.2f}"
    if not run.guarantees:
        return "none"
    first = run.guarantees[0]
    return f"{first.unit} ε={amount(first.epsilon)}"


def hidden_by(run: Compared) -> set[str]:
    """Return the attributes in the `hide` setting of the run's defense, or of a chain's links."""
    links = run.settings.get("links")
    hidden: set[str] = set()
    for link in (run.settings, *(links if isinstance(links, list) else ())):
        # A plug-in's settings may have these names and any type.
        if isinstance(link, dict) and (names := link.get("hide")):
            hidden.update(map(str, names) if isinstance(names, list) else str(names).split("/"))
    return hidden


def whack_a_mole(result: Comparison) -> tuple[list[Column], list[list[str]]] | None:
    """For each censoring run, how every secret's gain moved from the undefended run's."""
    plain = undefended(result)
    censoring = [run for run in result.runs if hidden_by(run)]
    if plain is None or not plain.leakage or not censoring:
        return None
    columns = [Column("change in gain", numeric=False, wraps=True)]
    columns += [Column(leak.property, wraps=True) for leak in plain.leakage]
    return columns, [[run.defense, *(_shift(run, x) for x in plain.leakage)] for run in censoring]


def _shift(run: Compared, before: Leakage) -> str:
    after = next((leak for leak in run.leakage if leak.property == before.property), None)
    if after is None:
        return "-"
    marks = ["hidden"] * (before.attribute in hidden_by(run))
    marks += ["rose"] * (after.gain_interval[0] > before.gain_interval[1])
    return " ".join([*marks, signed(after.gain_bits - before.gain_bits)])


def findings(result: Comparison) -> list[str]:
    failed = {failure.defense: failure for failure in reversed(result.failures)}
    unscored = {entry.property: entry.reason for run in result.runs for entry in run.unscored}
    return [
        " ".join(_advice(result)),
        *(f"{f.defense} failed on seed {f.seed}: {f.cause}." for f in reversed(failed.values())),
        *(f"{rule} was not scored: {reason}." for rule, reason in unscored.items()),
        "A measured gain is what our attacker reached from one message. A better attacker, or one "
        "that combines rounds, may reach more; only a proved bound limits that.",
    ]


def _advice(result: Comparison) -> Iterator[str]:
    if (limit := result.study["max_gain"]) is None:
        if result.frontier:
            yield f"From least gain to most accuracy, the frontier is {'; '.join(result.frontier)}."
        yield "Add --max-gain BITS for a recommendation."
        return
    for each in result.confirmations:
        if not each.gate.passed:
            yield f"{each.defense} was within {limit:g} bits at first, but not on fresh seeds."
    chosen = next((run for run in result.runs if run.defense == result.recommended), None)
    if chosen is None:
        yield f"No configuration is shown to keep every gain within {limit:g} bits."
        scored = [run for run in result.runs if run.worst_gain_interval]
        if scored and not result.confirmations:
            nearest = min(scored, key=lambda run: (run.worst_gain_interval or (0, 0))[1])
            yield f"The nearest fails because {'; '.join(gate([nearest], limit).reasons)}."
        return
    yield (
        f"Recommended: {chosen.defense}, the most accurate configuration that keeps every gain "
        f"within {limit:g} bits, confirmed on fresh seeds. Its accuracy is {chosen.accuracy:.1%}"
        + (f", against {plain.accuracy:.1%} undefended." if (plain := undefended(result)) else ".")
    )
    if chosen.accuracy_interval[0] <= chosen.majority_accuracy:
        yield f"That is not clearly better than guessing, at {chosen.majority_accuracy:.1%}."
    if not chosen.proved or any((x.gain_bound_bits or 0) > limit for x in chosen.leakage):
        yield "That limit is measured, not proved."
    if reasons := result.confirmations[-1].gate.reasons:
        yield f"Note that {'; '.join(reasons)}."
