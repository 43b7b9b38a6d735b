"""The report of `fedlpl simulate`: what leaked, and what stopping it cost."""

from collections.abc import Iterator
from functools import partial

from fedlpl.common.words import counted
from fedlpl.report import charts, screen, sections, sweep, tables
from fedlpl.report.blocks import Chart, Heading, ReportBlock, in_the_terminal, note, on_the_page
from fedlpl.report.words import (
    METRIC_NAMES,
    capitalized,
    conditions,
    doubts,
    failures,
    few_clients,
    gain_limits,
    in_metric,
    joined,
    membership_in_words,
    not_safe,
    observer_of,
    own_attack_in_words,
    proofs_in_words,
    undefended,
    verdicts_in_words,
)
from fedlpl.results.simulation import Data, Detection, Ranking, Result, Run, Timeline

_FULL_BIT = 0.995


def blocks(result: Result) -> list[ReportBlock]:
    """Return the report."""
    title = f"What the {result.study.get('observer', 'server')} learns"
    first_screen = screen.of_simulation(result)
    return sections.detailed_report(
        result, title, first_screen, sentences(result), _evidence(result)
    )


def _evidence(result: Result) -> Iterator[ReportBlock]:
    charted = sweep.with_one_run_of_each(result)
    yield from sections.whole_run(result, charted)
    yield from sweep.section(result)
    yield from sections.leakage(result, charted)
    if any(run.whole_run for run in result.runs) and not any(run.leakage for run in result.runs):
        yield from in_the_terminal([tables.leakage_legend(result)])  # it explains AUC and utility
    yield from sections.roc_curves(charted)
    if (near := tables.near_guesses(result)).rows:
        yield Heading("How often a guess is right, or near")
        yield near
        yield note(
            "Focal entropy confuses an attacker mainly among similar values, so it can give away "
            "which values are similar to the true one. Every run is scored on the same groups."
        )
    if any(run.timelines for run in charted.runs):
        yield Heading("When the property is noticed", only="page")
        yield Chart(
            "timelines",
            partial(charts.timelines, charted),
            "Each attacker's score by round, against the rounds in which the property was present",
            "A running mean of the attacker's score for one client. The alarm level is one that "
            "the attacker's own batches without the property pass in 1% of rounds.",
        )
    yield from sections.rankings(charted)
    yield from sections.guarantees(result)
    if result.study.get("metric") or result.runs[0].metric != "accuracy":
        yield from sections.metrics(result)
    else:
        yield from on_the_page(sections.metrics(result))
    caption = f"Accuracy on {result.data.held_out_rows:,} records that the model never trained on."
    if result.study.get("setting") == "inference":
        caption += (
            " These curves are of the model in training, before any defense alters its activations."
        )
    draw = partial(charts.learning_curves, charted)
    yield Chart("learning", draw, "Held-out accuracy by round under each defense", caption)


def sentences(result: Result) -> list[str]:
    """Return a paragraph on each run or sweep, and then all that qualifies them."""
    paragraphs = [" ".join(_run(result, run)) for run in sweep.runs_outside(result)]
    return [*paragraphs, *sweep.sentences(result), *qualifications(result)]


def qualifications(result: Result) -> list[str]:
    """Return what was found of single clients, what failed or is in doubt, and any limit's fate."""
    paragraphs = []
    for run in result.runs:
        paragraphs += [_timeline(run, timeline) for timeline in run.timelines]
        paragraphs += [_ranking(run, ranking, result.data) for ranking in run.rankings]
    paragraphs += failures(result)
    paragraphs += conditions(result)
    paragraphs += few_clients(result)
    paragraphs += doubts(result)
    paragraphs += not_safe(result)
    if gate := result.gate:
        outcome = "is met" if gate.passed else "is NOT met"
        reasons = f": {'; '.join(gate.reasons)}" if gate.reasons else ""
        limits = gain_limits(gate.max_gain_bits, gate.max_run_gain_bits)
        paragraphs.append(f"The limit of {limits} {outcome}{reasons}.")
    return paragraphs


def _run(result: Result, run: Run) -> Iterator[str]:
    if run.whole_run:
        yield from _whole_run(result, run)
    if run.leakage:
        yield from _messages(result, run)
    elif not run.whole_run:
        why = "no secret could be scored" if run.unscored else "no attack was run"
        yield f"{_under(run)}, {why}."
    yield from _cost(run, undefended(result))
    yield from caveats(run)
    yield from proofs_in_words(run, result.attacker())
    yield from membership_in_words(run, result.attacker())
    yield from witness(run)
    yield from own_attack_in_words(result, run)


def _under(run: Run) -> str:
    return "With no defense" if run.defense == "none" else f"Under {run.defense}"


def _whole_run(result: Result, run: Run) -> Iterator[str]:
    who = observer_of(result, run.whole_run[0].observer)
    yield verdicts_in_words(run.whole_run, who, f"{_under(run)}, over the whole run")
    if (bound := run.whole_run[0].gain_bound_bits) is not None:
        said = (
            f"For a whole site, beyond what the others imply, the proved bound against {who} is "
            f"{bound:.2f} bits"
        )
        if bound > _FULL_BIT:
            said += ", which is a right guess every time and so says nothing"
        yield f"{said}."


def _messages(result: Result, run: Run) -> Iterator[str]:
    if not run.whole_run:
        scope = _under(run)
    elif all(leak.messages_per_trial == 1 for leak in run.leakage):
        scope = "From one message"
    else:
        scope = "From real clients' messages"
    who = observer_of(result, run.leakage[0].observer)
    yield verdicts_in_words(run.leakage, who, scope)
    if withheld := [x.attribute for x in run.leakage if x.verdict == "leaks" and not x.model_input]:
        yield f"The model is given no column for {joined(withheld)}; that did not stop it."


def _cost(run: Run, plain: Run | None) -> Iterator[str]:
    metric, guessing = METRIC_NAMES[run.metric], in_metric(run, run.merit_of_guessing())
    if plain is None or run is plain:
        yield f"{capitalized(metric)} is {in_metric(run, run.merit())}; guessing gives {guessing}."
    elif (lost := round(100 * (plain.merit() - run.merit()), 1)) > 0:
        yield f"It costs {lost} points of {metric}."
    else:
        yield f"It cost no {metric} in this run."


def caveats(run: Run) -> Iterator[str]:
    """Say why its training may be unlike one that works."""
    if run.only_guesses():
        yield "The model is no better than guessing, so this says little about one that works."
    if run.abandoned_rounds:
        yield f"{counted(run.abandoned_rounds, 'round')} had too few clients, and went unused."


def witness(run: Run) -> Iterator[str]:
    """Say what the search for the rule that leaks most confirmed, if there was one."""
    if run.witness is None:
        return
    leak, interval = run.witness.leakage, run.witness.delta_adv_interval
    if run.witness.confirmed and leak and interval:
        yield (
            f"Witness: the messages say more about {leak.property} than about the task, by "
            f"{leak.delta_adv_bits:.2f} bits on fresh records ({interval[0]:.2f} to "
            f"{interval[1]:.2f})."
        )
    else:
        yield "The witness search confirmed no rule that the messages tell better than the task."


def _timeline(run: Run, timeline: Timeline) -> str:
    first, last = timeline.window
    return (
        f"{_under(run)}, client {timeline.client} had {timeline.property} in rounds {first} to "
        f"{last}. The attacker {_noticed(timeline.attack)}. From the labels alone it "
        f"{_noticed(timeline.label_only)}."
    )


def _noticed(detection: Detection) -> str:
    false = f"false alarms in {detection.false_alarm_rounds} rounds"
    if detection.delay is None:
        return f"missed that, with {false}"
    rounds = sum(last - first + 1 for first, last in detection.alarms)
    alarmed = rounds - detection.false_alarm_rounds
    return f"noticed after {detection.delay} rounds, with true alarms in {alarmed} and {false}"


def _ranking(run: Run, ranking: Ranking, data: Data) -> str:
    overall, right, right_by_labels = ranking.population_share, 0, 0
    for client in ranking.clients:
        if (client.score > 0) == (client.share > overall):
            right += 1
        if (client.label_only_score > 0) == (client.share > overall):
            right_by_labels += 1
    top = ranking.clients[0]
    return (
        f"{_under(run)}, the server picks {data.site(top.client)} as richest in "
        f"{ranking.property}: it holds {top.share:.0%}, against {overall:.0%} overall. It puts "
        f"{right} of {len(ranking.clients)} clients on the right side of that share, and "
        f"{right_by_labels} from the labels alone."
    )
