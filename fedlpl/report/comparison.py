"""A comparison's tables and sentences, for the terminal and the page alike."""

import math
from collections.abc import Iterator, Sequence

from fedlpl.metrics.gate import gate, is_proved
from fedlpl.metrics.risks import beats_guessing
from fedlpl.report.answers import ATTACKERS
from fedlpl.report.findings import doubts, few_clients, limits_in_words
from fedlpl.report.proofs import membership_in_words, spares_the_server
from fedlpl.report.tables import METRIC_NAMES, Column, amount, in_metric, signed, undefended
from fedlpl.results.simulation import Compared, Comparison, Leakage, Result, Run

_Limits = tuple[float | None, float | None]  # on one message, and on the whole run

_COLUMNS = (
    Column("#"),
    Column("defense", numeric=False, wraps=True),
    Column("whole\nrun"),
    Column("one\nmessage"),
    Column("95% interval"),
    Column("naive\ngain"),
    Column("leaks"),
    Column("proof", numeric=False, wraps=True),
)
LEGEND = (
    (
        "*",
        "on the frontier: no other configuration has a better model and less gain from one message",
    ),
    ("whole run", "bits that all of a client's messages add to the labels, for the worst secret"),
    ("one message", "the same for a single message, with its interval"),
    ("naive gain", "the same for an attacker that does not know the defense, on the first seed"),
    ("leaks", "how many of the secrets one message is shown to leak; ? marks inconclusive ones"),
    ("proof", "a proved bound on one message's gain, in bits; or an ε that bounds no gain"),
)


def columns(result: Comparison) -> list[Column]:
    metric = METRIC_NAMES[result.runs[0].metric].replace(" ", "\n")
    return [*_COLUMNS[:2], Column(metric), *_COLUMNS[2:]]


def rows(result: Comparison) -> list[list[str]]:
    return [_row(result, number, run) for number, run in enumerate(result.runs, start=1)]


def _row(result: Comparison, number: int, run: Compared) -> list[str]:
    naive = max((score.gain_bits for score in run.naive), default=None)
    return [
        f"{'*' * (run.defense in result.frontier)}{number}",
        run.defense,
        f"{run.merit():z.3f}",
        signed(max(x.gain_bits for x in run.whole_run)) if run.whole_run else "-",
        "-" if run.worst_gain_bits is None else signed(run.worst_gain_bits),
        " to ".join(map(signed, run.worst_gain_interval or ())) or "-",
        "-" if naive is None else signed(naive),
        f"{sum(leak.verdict == 'leaks' for leak in run.leakage)} of {len(run.leakage)}"
        + "?" * any(leak.verdict == "inconclusive" for leak in run.leakage),
        _proof(run),
    ]


def _proof(run: Compared) -> str:
    if spares_the_server(run):
        return "none against the server"
    if run.proved:
        return f"gain ≤ {max(leak.gain_bound_bits or 0 for leak in run.leakage):.2f}"
    if not run.guarantees:
        return "none"
    return f"{run.guarantees[0].unit} ε={amount(run.guarantees[0].epsilon)}"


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
    return [
        " ".join(_advice(result)),
        *(f"{f.defense} failed on seed {f.seed}: {f.cause}." for f in reversed(failed.values())),
        *few_clients(result),
        *doubts(result),
        *_unprotected(result),
        " ".join(_proofs(result)),
    ]


def _unprotected(result: Comparison) -> Iterator[str]:
    by_what: dict[str, list[str]] = {}
    for run in result.runs:
        if run.unprotected:
            by_what.setdefault(", ".join(run.unprotected), []).append(run.defense)
    for what, specs in by_what.items():
        yield f"Sent unprotected under {'; '.join(specs)}: {what}."


def _proofs(result: Comparison) -> Iterator[str]:
    who = ATTACKERS[result.attacker()]
    yield f"A measured gain is what we reached as {who}, and a better attack may reach more."
    scopes: dict[str, list[tuple[Compared, Sequence[Leakage]]]] = {
        "one message": [(run, run.leakage) for run in result.runs],
        "the whole run": [(run, run.whole_run) for run in result.runs],
    }
    for scope, runs in scopes.items():
        proved = [
            run.defense for run, leaks in runs if leaks and all(map(_bound_says_something, leaks))
        ]
        if proved:
            yield f"For {scope}, a proof limits that under {'; '.join(proved)}."
        elif any(leaks for _, leaks in runs):
            yield f"For {scope}, no proof limits that under any of these."


def _bound_says_something(leak: Leakage) -> bool:
    return is_proved(leak, leak.gain_ceiling_bits - 0.005)


def _advice(result: Comparison) -> Iterator[str]:
    limits = result.study["max_gain"], result.study.get("max_run_gain")
    if limits == (None, None):
        if leaking := [
            run.defense for run in result.runs if any(x.verdict == "leaks" for x in run.whole_run)
        ]:
            which = (
                "every configuration" if len(leaking) == len(result.runs) else "; ".join(leaking)
            )
            yield f"Over the whole run, a secret leaks under {which}."
        if result.frontier:
            order = "; ".join(result.frontier)
            yield f"For one message, from least gain to the best model, the frontier is {order}."
        yield "Add --max-run-gain BITS for a recommendation, or --max-gain BITS for one message."
        return
    within = limits_in_words(*limits)
    for each in result.confirmations:
        if not each.gate.passed:
            yield f"{each.defense} was within {within} at first, but not on fresh seeds."
    chosen = next((run for run in result.runs if run.defense == result.recommended), None)
    if chosen is None:
        yield f"No configuration is shown to keep every gain within {within}."
        if not result.confirmations:
            nearest = min(result.runs, key=lambda run: _excess(run, limits))
            yield f"The nearest fails because {'; '.join(gate([nearest], *limits).reasons)}."
        return
    name = "no defense at all (none)" if chosen is (plain := undefended(result)) else chosen.defense
    yield (
        f"Recommended against {ATTACKERS[result.attacker()]}: {name}, the best configuration that "
        f"keeps every gain within {within}, confirmed on fresh seeds. Its "
        f"{METRIC_NAMES[chosen.metric]} is {in_metric(chosen, chosen.merit())}"
        + (f", against {in_metric(plain, plain.merit())} undefended." if plain else ".")
    )
    if reasons := result.confirmations[-1].gate.reasons:
        yield f"Note that {'; '.join(reasons)}."
    blind, lowest = (
        chosen.merit_of_guessing(),
        (chosen.metric_interval or chosen.accuracy_interval)[0],
    )
    if lowest <= blind or not beats_guessing(chosen, result.data.held_out_rows):
        yield f"That is not clearly better than guessing, at {in_metric(chosen, blind)}."
    yield from membership_in_words(chosen, result.attacker())
    if not is_limit_proved(result, chosen):
        yield "That limit is measured, not proved."
    if spares_the_server(chosen):
        yield "It does not bind the server, which sees each message first."


def is_limit_proved(result: Result, run: Run) -> bool:
    limits = result.study["max_gain"], result.study.get("max_run_gain")
    return all(is_proved(leak, limit) for leak, limit in _held(run, limits))


def _held(run: Run, limits: _Limits) -> list[tuple[Leakage, float]]:
    """Return each score with the limit that it is held to."""
    both: list[Sequence[Leakage]] = [run.leakage, run.whole_run]
    pairs = zip(both, limits, strict=True)
    return [(leak, limit) for leaks, limit in pairs if limit is not None for leak in leaks]


def _excess(run: Compared, limits: _Limits) -> float:
    return max((x.highest_gain() - limit for x, limit in _held(run, limits)), default=math.inf)
