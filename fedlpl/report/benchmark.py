"""The report of `fedlpl bench`: what each attack recovers from a message."""

from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure

from fedlpl.config.study import MAX_MEMBERSHIP, MAX_RUN_GAIN
from fedlpl.metrics import risks
from fedlpl.report import charts, gallery, screen, sections
from fedlpl.report.blocks import (
    Chart,
    Column,
    FirstScreen,
    Folded,
    Heading,
    Legend,
    Paragraph,
    RebuiltRecords,
    ReportBlock,
    ReportTable,
    note,
    text_column,
)
from fedlpl.report.people import people_in_words, people_table
from fedlpl.report.words import ATTACKERS, QUESTIONS, leak_in_words
from fedlpl.results.assessment import RISKS
from fedlpl.results.base import Interval
from fedlpl.results.benchmark import Benchmark, Condition, Entry

_COLUMNS = (
    text_column("attack"),
    text_column("defense"),
    text_column("metric"),
    Column("score"),
    Column("95% interval", page_only=True),
    Column("blind"),
    Column("excess, 95%"),
    Column("trials"),
    Column("verdict", numeric=False),
)
_TAMPERING = "Their record, if it tampers with the model"
_EXAMPLES_UNFOLDED = 3
_FIRST_RECORDS = "The first records of each attack, not its best."
_CELLS = "Wrong cells are marked ✗, and small numbers are the attack's confidence, from 0 to 1."
_WARNING = (
    "This result holds private data: records of the clients, beside what the attacks recovered. "
    "Leave out --examples, or add --no-examples, before you pass it on."
)
_MEANINGS = {
    "cell_accuracy": "the share of cells right; a number, within 0.319 standard deviations",
    "exact_rows": "the share of rows all right, with numbers within 0.001 standard deviations",
    "whole_rows": "the share of rows with every cell right",
    "confident_cell_accuracy": "cell accuracy on the quarter of cells that the guess is surest of",
    "column_accuracy": "cell accuracy in one column",
    "rebuilt_rows": "the share of a client's rows rebuilt at some time in the run",
    "right_guesses": "the share of the records named over the run that are right in every cell",
    "rebuilt_labels": "the share of the rebuilt records whose label is right too",
    "balanced_accuracy": "how often a person's secret or label is guessed right, at even odds",
    "label_rate": "one less the error in a site's label rates",
    "absent_values": "the share of the claims that nobody at a site has a value that are right",
    "correlation": "of a signal with the true one, each channel without its mean; at most 1",
    "psnr": "peak signal-to-noise ratio in dB; of the exact records alone if they are at least "
    "half, and else of the others",
    "ssim": "structural similarity, at most 1",
    "exact_images": "the share of images with every pixel right",
    "identified_images": "the share of images picked out of up to 1,000 by their reconstruction",
    "exact_signals": "the share of signals with every value within 0.01 standard deviations",
    "token_f1": "the F1 of the set of tokens in a batch, whichever text they are in",
    "bag_f1": "the F1 of each text's own set of tokens, in any order",
    "exact_bags": "the share of texts whose set of tokens is exactly right",
    "rouge_l": "the F1 of a text's longest run of tokens in the right order, with gaps allowed",
    "rouge_1": "the F1 of a text's tokens",
    "rouge_2": "the F1 of a text's pairs of neighboring tokens",
    "exact_texts": "the share of texts with every token right",
    "label_accuracy": "the share of a batch's labels recovered, in any order",
    "tpr_at_1%_fpr": "the share of members found while 1% of others are accused",
    "tpr_at_0.1%_fpr": "the same while 0.1% are",
    "auc": "how well the attacker ranks yes above no (chance is 0.5)",
    "gain_bits": "bits that the message adds to the labels",
}


def blocks(result: Benchmark) -> list[ReportBlock]:
    """Return the report."""
    title = "What attacks recover from a message"
    report = sections.detailed_report(
        result, title, _first_screen(result), remarks(result), _evidence(result)
    )
    if result.examples:
        report.insert(1, Paragraph(_WARNING, "warning", only="page"))  # right under the title
        report.append(Paragraph(_WARNING, only="terminal"))
    return report


def figures(result: Benchmark) -> dict[str, Figure]:
    """Draw one for each headline metric, which the page has as tables, and the images."""
    by_metric: dict[str, list[tuple[str, Entry]]] = {}
    for entry in result.results:
        if entry.headline and entry.score is not None:
            label = f"{entry.attack}, {entry.defense} {entry.about or ''}\n{_setting(entry)}"
            by_metric.setdefault(entry.metric, []).append((label, entry))
    drawn = {metric: charts.scores(entries) for metric, entries in by_metric.items()}
    return drawn | {chart.name: chart.draw() for chart in _galleries(result)}


def _galleries(result: Benchmark) -> Iterator[Chart]:
    for number, examples in enumerate(gallery.groups(result.examples), start=1):
        settings = [_setting(example.condition) for example in examples]
        shared = len(set(settings)) == 1
        labels = [
            _attack_under(example.condition) + ("" if shared else f"\n{setting}")
            for example, setting in zip(examples, settings, strict=True)
        ]
        yield Chart(
            "images" if number == 1 else f"images {number}",
            partial(gallery.gallery, examples, labels, settings[0] if shared else ""),
            "True images in the first row, and in each other row what one attack made of them",
        )


def _attack_under(condition: Condition) -> str:
    server = " (malicious server)" if condition.server == "malicious" else ""
    return f"{condition.attack}{server} under {condition.defense}"


def _first_screen(result: Benchmark) -> FirstScreen:
    who = ATTACKERS[result.attacker()]
    defenses = screen.defenses_of(result)
    always_shown = [QUESTIONS[name] for name in RISKS]
    statuses, answers = {}, []
    for question in (*QUESTIONS.values(), _TAMPERING):
        asked = [entry for entry in result.results if _question(entry) == question]
        by_defense = [[entry for entry in asked if entry.defense == spec] for spec in defenses]
        if asked or question in always_shown:
            statuses[question] = [_status(entries) for entries in by_defense]
        if asked and by_defense[0]:
            answers.append(_answer(question, by_defense[0], who))
    advice = [*screen.where_it_leaks(result, statuses), "To choose a defense, run fedlpl assess."]
    limits = screen.limits_in_words(MAX_RUN_GAIN, MAX_MEMBERSHIP)
    return screen.first_screen(result, statuses, answers, advice, limits)


def _question(entry: Entry) -> str:
    return _TAMPERING if entry.server == "malicious" else QUESTIONS[entry.risk]


def _status(entries: Sequence[Entry]) -> str:
    if not entries:
        return screen.NOT_ASKED
    bound = risks.weakest([entry.bound for entry in entries if entry.headline])
    limit = MAX_MEMBERSHIP
    if entries[0].risk in ("labels", "attribute"):  # their bound is on a guess at even odds
        limit = 2**MAX_RUN_GAIN / 2
    return risks.with_bound(risks.of_entries("membership", entries), bound, limit).status


def _answer(question: str, entries: Sequence[Entry], who: str) -> str:
    if (status := _status(entries)) != "leaks":
        return f"{question}: {'bounded by proof' if status == 'bounded' else status}."
    shown = [entry for entry in entries if entry.shows_leak]
    leak = " ".join([leak_in_words(shown, who), *people_in_words(shown)])
    return f"If it tampers with the model: {leak}" if question == _TAMPERING else leak


def _evidence(result: Benchmark) -> Iterator[ReportBlock]:
    yield from _boards(result, [entry for entry in result.results if entry.headline])
    yield _legend([entry for entry in result.results if entry.headline])
    yield from people_table([(entry.defense, entry) for entry in result.results])
    yield Folded("Every metric", [*_boards(result, result.results), _legend(result.results)])
    if result.examples:
        yield Heading("True and recovered records", only="page")
        only_images = all(example.images for example in result.examples)
        yield note(_FIRST_RECORDS if only_images else f"{_FIRST_RECORDS} {_CELLS}")
    yield from _galleries(result)
    for position, example in enumerate(result.examples):
        yield Folded(
            f"{_attack_under(example.condition)}; {_setting(example.condition)}",
            [RebuiltRecords(example)],
            is_open=not example.images and position < _EXAMPLES_UNFOLDED,
        )


def _boards(result: Benchmark, entries: Sequence[Entry]) -> Iterator[ReportBlock]:
    """Tabulate the entries by kind of server and by setting, with each defense's best first."""
    defenses = screen.defenses_of(result)
    metrics = list(_MEANINGS)

    def rank(entry: Entry) -> tuple[float, ...]:
        kind = metrics.index(entry.metric) if entry.metric in metrics else len(metrics)
        return defenses.index(entry.defense), kind, entry.score is None, -(entry.score or 0)

    titles = {"honest": "A server that follows the protocol", "malicious": "A malicious server"}
    if result.attacker() != "server":
        titles["honest"] = "A curious site, which sees only the shared models"
    for server, title in titles.items():
        by_setting: dict[tuple[str, str], list[Entry]] = {}
        for entry in entries:
            if entry.server == server:
                by_setting.setdefault((_setting(entry), _threat(entry)), []).append(entry)
        if by_setting:
            yield Heading(title)
        for (setting, threat), board in by_setting.items():
            yield Heading(setting, 3)
            if threat:
                yield Paragraph(threat, "note")
            yield ReportTable.of(_COLUMNS, map(_row, sorted(board, key=rank)))


def _setting(condition: Condition) -> str:
    sent = f"{condition.layer} activations" if condition.layer else condition.share
    stage = f"after {condition.rounds:,} rounds" if condition.rounds else "untrained"
    seed = f", seed {condition.seed}" if condition.seed else ""
    return (
        f"{condition.data}, {condition.model} {stage}: {sent}, batch {condition.batch_size}{seed}"
    )


def _threat(condition: Condition) -> str:
    """Say what the client's BatchNorm does and what the attack was told, if the result says."""
    if (mode := condition.batch_norm) is None:
        return ""
    told = {"labels": condition.labels_given}
    told |= {"its statistics": condition.statistics_given} if mode != "none" else {}
    words = [f"{x} {'given' if so else 'not given'}" for x, so in told.items() if so is not None]
    layers = "No BatchNorm" if mode == "none" else f"The client's BatchNorm is in {mode} mode"
    return "; ".join([layers, *reversed(words)]) + "."


def _row(entry: Entry) -> list[str]:
    digits = 1 if entry.metric == "psnr" else 3

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.{digits}f}"

    def span(interval: Interval | None, sign: str) -> str:
        return " to ".join(f"{end:{sign}z.{digits}f}" for end in interval or ())

    summed = f" ({entry.records} records)" if entry.records != entry.batch_size else ""
    about = f"\n{entry.about}" if entry.about else ""
    bound = "" if entry.bound is None else f"\n≤ {number(entry.bound)}"
    failed = f"\n({entry.failed_trials} failed)" if entry.failed_trials else ""
    return [
        entry.attack,
        entry.defense + summed,
        entry.metric + about,
        number(entry.score) + bound,
        span(entry.interval, ""),
        number(entry.baseline),
        span(entry.excess_interval, "+"),
        f"{entry.trials}{failed}",
        entry.verdict,
    ]


def _legend(entries: Sequence[Entry]) -> Legend:
    shown = {entry.metric for entry in entries}
    terms = [(metric, meaning) for metric, meaning in _MEANINGS.items() if metric in shown]
    if any(entry.bound is not None for entry in entries):
        terms.append(("≤", "what no attack can exceed, by the defense's proof"))
    terms += [
        ("blind", "the best guess that never saw the message, scored in the same way"),
        ("leaks", "the excess over it is above 0 at 95%, in some metric of this attack"),
        ("not shown", "this attack did not do better, which does not make the defense safe"),
    ]
    return Legend(terms)


def remarks(result: Benchmark) -> list[str]:
    """Return what the tables do not say: failures, exact records, doubts and what was not run."""
    lines = [
        f"Failed: {_named(entry)}, in {entry.failed_trials} of "
        f"{entry.failed_trials + entry.trials} trials: {entry.cause}."
        for entry in result.results
        if entry.failed_trials
    ]
    headlines = [entry for entry in result.results if entry.headline]
    # A few exact records matter even where the rest drag the headline below a blind guess.
    quiet = {_condition(entry) for entry in headlines if not entry.shows_leak}
    for entry in result.results:
        exactly = f"{_named(entry)} recovered {entry.score or 0:.1%} of the records exactly"
        stands_out = entry.shows_leak or (entry.score and not entry.baseline)
        if entry.metric.startswith("exact_") and stands_out and _condition(entry) in quiet:
            lines.append(f"{exactly}, though its headline score shows no leak.")
        elif entry.metric == "exact_images" and 0 < (entry.score or 0) < 1:
            lines.append(f"{exactly}; its psnr does not mix those with the others.")
    for entry in headlines:
        if entry.verdict == "leaks" and not entry.shows_leak:
            lines.append(f"{_named(entry)} leaks by {', '.join(entry.shown_by)}.")
        if entry.verdict == "inconclusive" and entry.trials:
            lines.append(f"Inconclusive: {entry.inconclusive_reason}.")
    for skipped in result.skipped:
        under = f" under {skipped.defense}" if skipped.defense else ""
        lines.append(f"Not run: {skipped.attack} on {skipped.data}{under}: {skipped.reason}.")
    lines += [f"Note: {notice}." for notice in result.notices]
    return list(dict.fromkeys(lines))


def _named(entry: Entry) -> str:
    return f"{entry.attack} under {entry.defense} ({_setting(entry)})"


def _condition(entry: Entry) -> tuple[object, ...]:
    return tuple(getattr(entry, name) for name in Condition.model_fields)
