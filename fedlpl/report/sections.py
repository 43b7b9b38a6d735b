"""The sections that more than one report has. One with nothing to show has no blocks."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from fedlpl.report import charts, tables
from fedlpl.report.blocks import (
    Bullets,
    Chart,
    FirstScreen,
    Folded,
    Heading,
    Paragraph,
    ReportBlock,
    in_the_terminal,
    note,
    on_the_page,
)
from fedlpl.report.words import ATTACKERS, METRIC_NAMES, by_attacker
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Data, Result


def detailed_report(
    result: Result | Benchmark,
    title: str,
    screen: FirstScreen,
    sentences: Sequence[str],
    evidence: Iterable[ReportBlock],
) -> list[ReportBlock]:
    """Put a report together.

    The sentences go where they are seen first: at the top of a page, and the end of a terminal.
    """
    paragraphs = [Paragraph(text) for text in sentences]
    blocks = on_the_page([Heading(title, 1), screen])
    if paragraphs:
        blocks.append(Heading("In detail", only="page"))
    if isinstance(result, Result):
        blocks += [note(_setting(result)), *terminal_heading(result)]
    blocks += [*on_the_page(paragraphs), *evidence, *in_the_terminal(paragraphs)]
    return [*blocks, *threat_model(result), *provenance(result)]


def terminal_heading(result: Result) -> list[ReportBlock]:
    """Return what was run, which heads the terminal in place of a title."""
    return in_the_terminal([Heading(_setting(result), 1), *_bins(result.data)])


def _setting(result: Result) -> str:
    study = result.study
    if attack := result.attack:
        return (
            f"Run {attack.run}: {attack.updates:,} updates from {study['clients']:,} clients "
            f"in {study['rounds']:,} rounds"
        )
    shared = study["share"]
    if shared == "activations":
        shared = f"{study['layer']} activations ({study['setting']})"
    setting = (
        f"{result.data.name} ({result.data.rows:,} rows), task {', '.join(study['task'])}: "
        f"{study['clients']:,} clients share {shared}, {study['rounds']:,} rounds"
    )
    if isinstance(result, Comparison):
        setting += f"; {study['seeds']} seed(s) for each configuration"
    return setting


def whole_run(result: Result, charted: Result) -> Iterator[ReportBlock]:
    """Show what the whole run leaks. The figure has only the runs of `charted`."""
    if not any(run.whole_run for run in result.runs):
        return
    yield Heading("What the whole run leaks")
    if any(run.whole_run for run in charted.runs):
        yield Chart(
            "growth",
            partial(charts.growth, by_attacker(charted)),
            "Each secret's AUC against the number of rounds that the attacker has seen; the last "
            "values are in the table below",
            "How well the attacker tells a client with the property from one without, when both "
            "have the same labels. 0.5 is chance and 1 is certainty. Evidence that is faint in "
            "one message adds up.",
        )
    yield tables.whole_run(result)
    yield from in_the_terminal([Heading("AUC as the rounds go by", 3), tables.growth(result)])
    yield tables.whole_run_legend(result)


def leakage(result: Result, charted: Result) -> Iterator[ReportBlock]:
    """Show what real clients' messages leak. The figure has only the runs of `charted`."""
    counts = [leak.messages_per_trial for run in result.runs for leak in run.leakage]
    if not counts:
        return
    if max(counts) == 1:
        yield Heading("What one message leaks")
    else:
        yield Heading(f"What {max(counts):,} of a real client's messages leak")
    over_seeds = ", over the seeds," if isinstance(result, Comparison) else ""
    yield Chart(
        "gains",
        partial(charts.gains, by_attacker(charted)),
        "Each secret's gain and interval under each defense, as in the table below",
        f"A dot is the measured gain{over_seeds} and its bar the 95% interval. A bar wholly to the "
        "right of zero is a leak.",
    )
    yield tables.leakage(result)
    yield tables.leakage_legend(result)


def roc_curves(result: Result) -> Iterator[ReportBlock]:
    """Show how the attacker trades catches against false alarms."""
    if any(run.leakage for run in result.runs):
        yield Chart(
            "roc",
            partial(charts.roc_curves, by_attacker(result)),
            "ROC curves of the attacker and of the label-only attacker",
            "How many true cases the attacker catches for a given rate of false alarms. The gap "
            "between a solid line and the dotted one is what the messages add to the labels.",
        )


def rankings(result: Result) -> Iterator[ReportBlock]:
    """Show each client's score against the truth."""
    if any(run.rankings for run in result.runs):
        yield Heading("Which clients hold the property", only="page")
        yield Chart(
            "rankings",
            partial(charts.rankings, result),
            "Each client's score against its true share of the property",
            "A mark is one client, scored on all its messages. The guess is right for marks in "
            "the upper right and lower left; the vertical line is the population's share.",
        )


def guarantees(result: Result) -> Iterator[ReportBlock]:
    """Show what each defense costs and proves, and what the proofs take as public."""
    yield Heading("What each defense costs, proves and leaves unprotected")
    yield tables.training(result)
    who = ATTACKERS[result.attacker()]
    every = [guarantee for run in result.runs for guarantee in run.guarantees]
    reading = (
        f"A smaller ε is stronger: what is hidden can change the odds of anything that {who} "
        "sees by a factor of at most exp(ε), except with probability δ. The figures are for the "
        "worst-off client. An ε for one client (a whole site) says much more than the same ε for "
        "one record. With no guarantee, all of a message is unprotected; otherwise only what is "
        "listed so. Utility is in bits: 1 doubles the chance of a right answer."
    )
    if any(guarantee.staged for guarantee in every):
        reading += (
            " Staging draws some records more often than real training would, so that ε is given "
            "both ways."
        )
    yield note(reading)
    if public := dict.fromkeys(what for guarantee in every for what in guarantee.public):
        yield note(
            f"Every proof takes these as public, and hides none of them: {'; '.join(public)}."
        )


def metrics(result: Result) -> Iterator[ReportBlock]:
    """Show how good each model is, by every metric."""
    first = result.runs[0]
    if not first.metrics:
        return
    yield Heading("How good the model is")
    yield tables.metrics(result)
    if by_client := tables.client_metrics(result):
        yield Folded(f"{METRIC_NAMES[first.metric]} for each client", [by_client])
    yield note("On held-out records. A client is scored on those that are like its own.")


def threat_model(result: Result | Benchmark) -> list[ReportBlock]:
    """Show what the attacker was given."""
    return on_the_page([Heading("Threat model"), Bullets(result.threat_model)])


def repeat_it(command: str) -> list[ReportBlock]:
    """Show the command that makes the result again."""
    return on_the_page([Heading("Repeat it"), Paragraph(command, "command")])


def provenance(result: Result | Benchmark, *further: str) -> list[ReportBlock]:
    """Show how to repeat it, what made it, and how its data was read."""
    made_by = f"Made by fedlpl {result.version}"
    if isinstance(result, Benchmark):
        datasets = result.data
    else:
        datasets = [result.data]
        made_by += f" with seed {result.study['seed']}"
    credits = "; ".join(dict.fromkeys(data.credit for data in datasets))
    blocks = [*repeat_it(result.command), note(f"{made_by}. Data: {credits}."), *map(note, further)]
    for data in datasets:
        if data.columns or data.bins:
            blocks.append(Heading("How the data was read"))
        if data.columns:
            blocks.append(tables.reading(data))
        blocks += [*_bins(data), *(note(f"Note: {notice}") for notice in data.notices)]
    return on_the_page(blocks)


def _bins(data: Data) -> list[Paragraph]:
    return [Paragraph(f"{name} is binned: {'; '.join(bins)}") for name, bins in data.bins.items()]
