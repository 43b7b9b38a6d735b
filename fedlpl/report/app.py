"""The report of `fedlpl attack` on a user's own app."""

from collections.abc import Iterator

from fedlpl.report import screen, sections, tables
from fedlpl.report.blocks import (
    Column,
    Folded,
    Heading,
    ReportBlock,
    ReportTable,
    in_the_terminal,
    note,
)
from fedlpl.report.words import (
    capitalized,
    doubts,
    not_safe,
    observer_of,
    own_attack_in_words,
    share_within,
    signed,
    verdicts_in_words,
)
from fedlpl.results.simulation import AppAttack, Result, Sought

_SHOWN_AT_EACH_END = 3
_MAX_UNFOLDED = 10
_GUESS_COLUMNS = (
    Column("client", numeric=False),
    Column("updates"),
    Column("score"),
    Column("estimated share"),
    Column("true share"),
)


def blocks(result: Result) -> list[ReportBlock]:
    """Return the report."""
    attack = _attack(result)
    title = f"{capitalized(observer_of(result))}: what your app gives away"
    first_screen = screen.of_simulation(result)
    return sections.detailed_report(
        result, title, first_screen, sentences(result), _evidence(result, attack)
    )


def _attack(result: Result) -> AppAttack:
    assert result.attack is not None
    return result.attack


def _evidence(result: Result, attack: AppAttack) -> Iterator[ReportBlock]:
    run = result.runs[0]
    if run.leakage:
        yield Heading("What leaks about the real clients")
        yield tables.leakage(result)
    if run.leakage or run.whole_run:
        yield tables.leakage_legend(result)
    yield from sections.roc_curves(result)
    if run.whole_run:
        yield Heading("What leaks about probe clients")
        yield tables.whole_run(result)
        yield tables.whole_run_legend(result)
    yield from sections.rankings(result)
    if guessed := [sought for sought in attack.properties if sought.guesses]:
        yield Heading("Who holds the most, by the attacker")
        yield note(
            "A score above 0 is the guess that the client holds more of the property than the "
            "average client does. In brackets is the attacker's own 95% interval for the share."
        )
    for sought in guessed:
        yield from _guesses(sought, attack)


def _guesses(sought: Sought, attack: AppAttack) -> Iterator[ReportBlock]:
    """The page has every client, and the terminal the first and the last few."""
    rows = [
        [
            guess.client,
            f"{guess.updates:,}",
            signed(guess.score),
            "" if (share := guess.estimated_share) is None else share_within(share, guess.interval),
            "unknown" if guess.share is None else f"{guess.share:.0%}",
        ]
        for guess in sought.guesses
    ]
    yield Folded(
        f"{sought.property}: all {len(rows)} clients",
        [ReportTable.of(_GUESS_COLUMNS, rows)],
        is_open=not attack.with_truth or len(rows) <= _MAX_UNFOLDED,
    )
    if len(rows) > 2 * _SHOWN_AT_EACH_END + 1:
        rows = [*rows[:_SHOWN_AT_EACH_END], ["..."], *rows[-_SHOWN_AT_EACH_END:]]
    yield from in_the_terminal([Heading(sought.property, 3), ReportTable.of(_GUESS_COLUMNS, rows)])


def sentences(result: Result) -> list[str]:
    """Return a paragraph on each secret, and then all that qualifies them."""
    attack = _attack(result)
    paragraphs = attack.assumptions[:1] if attack.view != "server" else []
    paragraphs += [" ".join(_secret(result, sought)) for sought in attack.properties]
    if not attack.with_truth:
        paragraphs.append(
            "Without the truth, this shows what the attacker would guess, and by the control "
            "whether clients that train like these can give a property away. It cannot show that "
            "a guess is right, that it rests on more than the clients' labels, or that nothing "
            "leaks. Some client comes first even if all are alike, and the estimates assume "
            "that the clients together have the same share as --data."
        )
    if custom := " ".join(own_attack_in_words(result, result.runs[0])):
        paragraphs.append(custom)
    paragraphs += doubts(result)
    paragraphs += not_safe(result)
    return [*paragraphs, " ".join(_imitation(result))]


def _secret(result: Result, sought: Sought) -> Iterator[str]:
    run = result.runs[0]
    real = next((leak for leak in run.leakage if leak.about == sought.property), None)
    probes = next((leak for leak in run.whole_run if leak.about == sought.property), None)
    if real:
        yield verdicts_in_words([real], observer_of(result, real.observer))
        trials = "updates" if _attack(result).by_round else "clients"
        yield f"That is over {real.trials:,} real {trials}."
    else:
        yield f"On the real clients {sought.property} was not scored."
    if probes:
        scope = f"On {probes.trials:,} probe clients of {probes.probe_records:,} records"
        who = observer_of(result, probes.observer)
        yield verdicts_in_words([probes], who, scope)
        yield "That rests on the imitation: probes train as the shadow clients do."
    control = (
        f"AUC {sought.control_auc:.2f} on {sought.control_updates} made-up clients with "
        "matched labels, half of them with the property planted"
    )
    scored = real or probes
    if sought.control_passed:
        yield f"The positive control passed ({control})."
    elif scored and scored.verdict == "leaks":
        yield f"The positive control failed ({control}), so the true leak may be larger."
    else:
        yield (
            f"The positive control FAILED ({control}). The inputs may not show the property, or "
            "such training may hide it, or this attacker may be too weak here; draw no comfort "
            "from it."
        )


def _imitation(result: Result) -> Iterator[str]:
    attack, run = _attack(result), result.runs[0]
    yield f"Shadow clients train by {attack.imitation}."
    yield f"Their first update agrees with the real ones to a cosine of {attack.agreement:.2f}."
    if attack.whole_model:
        yield (
            f"On the rows of --data the last model that was sent out has {run.metric} "
            f"{run.merit():.3f}; guessing gives {run.merit_of_guessing():.3f}."
        )
    yield from attack.assumptions[1:]
    said = {leak.inconclusive_reason for leak in (*run.leakage, *run.whole_run)}
    who = capitalized(observer_of(result))
    for doubt in attack.doubts:
        if doubt not in said:
            yield f"{who} may learn more than our attacker, since {doubt}."
