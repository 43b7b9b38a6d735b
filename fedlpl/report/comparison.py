"""The report of `fedlpl compare`: which defense, at what cost."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from fedlpl.metrics.gate import gate, is_proved
from fedlpl.metrics.risks import beats_guessing
from fedlpl.report import charts, screen, sections
from fedlpl.report.blocks import (
    Chart,
    Column,
    Heading,
    Legend,
    Paragraph,
    ReportBlock,
    ReportTable,
    note,
    on_the_page,
    text_column,
)
from fedlpl.report.words import (
    ATTACKERS,
    LIMIT_NOT_PROVED,
    METRIC_NAMES,
    SERVER_NOT_BOUND,
    amount,
    conditions,
    doubts,
    failures,
    few_clients,
    gain_limits,
    held_to_limits,
    in_metric,
    is_limit_proved,
    membership_in_words,
    signed,
    spares_the_server,
    undefended,
)
from fedlpl.results.simulation import Compared, Comparison, Forecast, Leakage

_LEGEND = (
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


def blocks(result: Comparison) -> list[ReportBlock]:
    """Return the report."""
    title, first_screen = "Which defense, at what cost", screen.of_simulation(result)
    report = sections.detailed_report(
        result, title, first_screen, sentences(result), _evidence(result)
    )
    work = f"{result.cells_computed} runs were computed, and {result.cells_reused} reused."
    return [*report, Paragraph(work, only="terminal")]


def _evidence(result: Comparison) -> Iterator[ReportBlock]:
    yield from sections.whole_run(result, charted=result)
    yield from _frontier(result)
    if moles := whack_a_mole(result):
        yield Heading("Whack-a-mole: what moved when one attribute was hidden")
        yield moles
        yield note(
            'Bits, against the undefended run. "Rose" marks an interval wholly above the '
            "undefended one."
        )
    if any(run.embedding for run in result.runs):
        if result.study["share"] == "activations":
            drawn = "the activations that the server gets"
        else:
            drawn = "the trained model's hidden layer, which is not itself sent"
        yield Heading("The representation", only="page")
        yield Chart(
            "representations",
            partial(charts.representations, result),
            "A t-SNE picture of each configuration's representation, colored by a secret",
            f"t-SNE of {drawn}. Separate colors show a leak; mixed ones do not show privacy.",
        )
    every_secret = sections.leakage(result, charted=result)
    if any(run.own_attack for run in result.runs):  # the frontier has only our attacker's gains
        yield from every_secret
    else:
        yield from on_the_page(every_secret)
    yield from on_the_page([*sections.guarantees(result), *sections.metrics(result)])


def _frontier(result: Comparison) -> Iterator[ReportBlock]:
    metric = METRIC_NAMES[result.runs[0].metric]
    yield Heading(f"The model's {metric} against the worst gain of one message")
    if any(run.leakage for run in result.runs):
        yield Chart(
            "frontier",
            partial(charts.frontier, result),
            f"Each configuration's {metric} against its worst gain, as in the table below",
            "Up and to the left is better. Bars are 95% intervals. The model is scored after "
            "training with nothing staged.",
        )
    columns: Sequence[Column] = (
        Column("#"),
        text_column("defense"),
        Column(metric.replace(" ", "\n")),
        Column("whole\nrun"),
        Column("one\nmessage"),
        Column("95% interval"),
        Column("naive\ngain"),
        Column("leaks"),
        text_column("proof"),
    )
    rows = (_row(result, number, run) for number, run in enumerate(result.runs, start=1))
    yield ReportTable.of(columns, rows)
    yield Legend(_LEGEND)
    if unmeasured := result.unmeasured():
        yield Heading("Forecast only, and not measured")
        columns = (
            text_column("defense"),
            Column(metric.replace(" ", "\n")),
            Column("whole\nrun"),
            Column("one\nmessage"),
            text_column("on these secrets,\nno better than"),
        )
        yield ReportTable.of(columns, map(_forecast_row, unmeasured))
        yield note(
            "These figures come from made-up clients on one seed, and the model is scored on the "
            "attacker's rows. A whole run is forecast only where Gaussian noise dominates."
        )


def _forecast_row(forecast: Forecast) -> list[str]:
    whole = forecast.run_gain_bits
    return [
        forecast.defense,
        f"~{forecast.merit:z.3f}",
        "-" if whole is None else f"~{whole:.2f}",
        f"~{max(forecast.gain_bits.values()):.2f}",
        str(forecast.beaten_by),
    ]


def _row(result: Comparison, number: int, run: Compared) -> list[str]:
    verdicts = [leak.verdict for leak in run.leakage]
    unsure = "?" if "inconclusive" in verdicts else ""
    return [
        f"*{number}" if run.defense in result.frontier else f"{number}",
        run.defense,
        f"{run.merit():z.3f}",
        signed(max(leak.gain_bits for leak in run.whole_run)) if run.whole_run else "-",
        "-" if run.worst_gain_bits is None else signed(run.worst_gain_bits),
        " to ".join(map(signed, run.worst_gain_interval or ())) or "-",
        signed(max(score.gain_bits for score in run.naive)) if run.naive else "-",
        f"{verdicts.count('leaks')} of {len(verdicts)}{unsure}",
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


def whack_a_mole(result: Comparison) -> ReportTable | None:
    """Tabulate how every secret's gain moved from the undefended run's, under each censoring."""
    plain = undefended(result)
    censoring = [run for run in result.runs if hidden_by(run)]
    if plain is None or not plain.leakage or not censoring:
        return None
    columns = [text_column("change in gain"), *(Column(x.about, wraps=True) for x in plain.leakage)]
    rows = ([run.defense, *(_shift(run, leak) for leak in plain.leakage)] for run in censoring)
    return ReportTable.of(columns, rows)


def _shift(run: Compared, before: Leakage) -> str:
    after = next((leak for leak in run.leakage if leak.about == before.about), None)
    if after is None:
        return "-"
    marks = []
    if before.attribute in hidden_by(run):
        marks.append("hidden")
    if after.gain_interval[0] > before.gain_interval[1]:
        marks.append("rose")
    return " ".join([*marks, signed(after.gain_bits - before.gain_bits)])


def sentences(result: Comparison) -> list[str]:
    """Return the advice, and then all that qualifies it."""
    return [
        " ".join(_advice(result)),
        *_unmeasured(result),
        *failures(result),
        *conditions(result),
        *few_clients(result),
        *doubts(result),
        *_unprotected(result),
        " ".join(_proofs(result)),
    ]


def _unmeasured(result: Comparison) -> Iterator[str]:
    if specs := [forecast.defense for forecast in result.unmeasured()]:
        yield (
            f"Not measured, and so in no verdict above: {'; '.join(specs)}. On these secrets, each "
            "is forecast to be no better than one that was. It may still protect single people "
            "better, which fedlpl assess asks. --measure all attacks them too."
        )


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
        yield from _without_a_limit(result)
        return
    within = gain_limits(*limits)
    for confirmation in result.confirmations:
        if not confirmation.gate.passed:
            yield f"{confirmation.defense} was within {within} at first, but not on fresh seeds."
    if chosen := next((run for run in result.runs if run.defense == result.recommended), None):
        yield from _recommendation(result, chosen, within)
        return
    yield f"No configuration is shown to keep every gain within {within}."
    if not result.confirmations:
        nearest = min(result.runs, key=partial(_excess_over_limits, result))
        yield f"The nearest fails because {'; '.join(gate([nearest], *limits).reasons)}."


def _without_a_limit(result: Comparison) -> Iterator[str]:
    leaking = [x.defense for x in result.runs if any(y.verdict == "leaks" for y in x.whole_run)]
    if leaking:
        every = "every measured configuration" if result.unmeasured() else "every configuration"
        which = every if len(leaking) == len(result.runs) else "; ".join(leaking)
        yield f"Over the whole run, a secret leaks under {which}."
    if result.frontier:
        order = "; ".join(result.frontier)
        yield f"For one message, from least gain to the best model, the frontier is {order}."
    yield "Add --max-run-gain BITS for a recommendation, or --max-gain BITS for one message."


def _recommendation(result: Comparison, chosen: Compared, within: str) -> Iterator[str]:
    plain = undefended(result)
    name = "no defense at all (none)" if chosen is plain else chosen.defense
    against = f", against {in_metric(plain, plain.merit())} undefended" if plain else ""
    yield (
        f"Recommended against {ATTACKERS[result.attacker()]}: {name}, the best configuration that "
        f"keeps every gain within {within}, confirmed on fresh seeds. Its "
        f"{METRIC_NAMES[chosen.metric]} is {in_metric(chosen, chosen.merit())}{against}."
    )
    if reasons := result.confirmations[-1].gate.reasons:
        yield f"Note that {'; '.join(reasons)}."
    guessing = chosen.merit_of_guessing()
    lowest, _ = chosen.metric_interval or chosen.accuracy_interval
    if lowest <= guessing or not beats_guessing(chosen, result.data.held_out_rows):
        yield f"That is not clearly better than guessing, at {in_metric(chosen, guessing)}."
    yield from membership_in_words(chosen, result.attacker())
    if not is_limit_proved(result, chosen):
        yield LIMIT_NOT_PROVED
    if spares_the_server(chosen):
        yield SERVER_NOT_BOUND


def _excess_over_limits(result: Comparison, run: Compared) -> float:
    excesses = (leak.highest_gain() - limit for leak, limit in held_to_limits(result, run))
    return max(excesses, default=math.inf)
