"""The first screen of the commands that ask only some of an assessment's questions."""

from collections.abc import Iterator, Sequence

from fedlpl.common.words import listed
from fedlpl.config.study import MAX_MEMBERSHIP, MAX_RUN_GAIN
from fedlpl.metrics import risks
from fedlpl.report.answers import (
    ATTACKERS,
    QUESTIONS,
    answer,
    coin_at_most,
    found,
    name_of,
    told_apart,
)
from fedlpl.report.comparison import is_limit_proved
from fedlpl.report.proofs import is_staged
from fedlpl.report.screen import EPSILON, NOT_ASKED, Screen, cost, lead, limits_in_words, terms
from fedlpl.report.tables import METRIC_NAMES, in_metric
from fedlpl.results.assessment import RISKS, Risk, RiskName
from fedlpl.results.benchmark import Benchmark, Entry
from fedlpl.results.guarantees import Attacker
from fedlpl.results.simulation import Comparison, Leakage, Result, Run

_ONE_MESSAGE = "A secret in single messages"
_TAMPERING = "Their record, if it tampers with the model"
_MAX_NAMED = 4


def of_simulation(result: Result) -> Screen:
    limit, first = result.study.get("max_run_gain") or MAX_RUN_GAIN, result.runs[0]
    one = result.study.get("max_gain") or limit
    attacker = result.attacker()
    runs = [_with_own_leaks(run) for run in result.runs]
    each = [_risks(run, limit) for run in runs]
    statuses: dict[str, list[str]] = {
        QUESTIONS[name]: [own[name].status if name in own else NOT_ASKED for own in each]
        for name in RISKS
    }
    said = [answer(runs[0], each[0]["make-up"], attacker)] if "make-up" in each[0] else []
    if any(_single(run) for run in runs):
        single = [risks.of_secrets(x.defense, [*_single(x), *x.unscored], one) for x in runs]
        statuses = {_ONE_MESSAGE: [risk.status for risk in single], **statuses}
        said.append(_one_message(runs[0], single[0], ATTACKERS[attacker]))
    said += [answer(first, own, attacker) for name, own in each[0].items() if name != "make-up"]
    if any(is_staged(run) and run.membership_bound for run in runs):
        said.append("A bound on a person is for ordinary training, not for staged batches.")
    if unasked := [QUESTIONS[name].lower() for name in RISKS if name not in each[0]]:
        said.append(f"Not asked here: {'; '.join(unasked)}. fedlpl assess asks all four questions.")
    chosen = result.recommended if isinstance(result, Comparison) else None
    useful = [x.defense for x in runs if risks.beats_guessing(x, result.data.held_out_rows)]
    advice = [*_others([x.defense for x in runs], statuses, attacker), *_choice(result, chosen)]
    advice += [f"The run under {each.defense} failed." for each in result.failures]
    return Screen(
        lead=lead(result),
        defenses=[run.defense for run in runs],
        statuses=statuses,
        cost=cost(result, useful),
        answers=said,
        advice=" ".join(advice),
        limits=limits_in_words(limit, MAX_MEMBERSHIP)
        + f" From one message, a guess may rise to {coin_at_most(one)}." * (one != limit),
        chosen=chosen,
        terms=terms(runs),
        attacker=attacker,
    )


def of_benchmark(result: Benchmark) -> Screen:
    defenses = list(dict.fromkeys(entry.defense for entry in result.results))
    attacker = result.attacker()
    who = ATTACKERS[attacker]
    questions = [_ONE_MESSAGE, *QUESTIONS.values(), _TAMPERING]
    asked = {x: [entry for entry in result.results if _question(entry) == x] for x in questions}
    statuses = {
        question: [_status([x for x in entries if x.defense == spec]) for spec in defenses]
        for question, entries in asked.items()
        if entries or question in QUESTIONS.values()
    }
    said = [
        _best(question, [x for x in entries if x.defense == defenses[0]], who)
        for question, entries in asked.items()
        if any(x.defense == defenses[0] for x in entries)
    ]
    return Screen(
        lead=(
            f"Attacks on {listed([data.name for data in result.data], _MAX_NAMED)}. Each answer is "
            "the worst of all the attacks and settings below. Most attack one message, and a "
            "server sees every round."
        ),
        defenses=defenses,
        statuses=statuses,
        cost=None,
        answers=said,
        terms=[EPSILON] * any("epsilon" in spec for spec in defenses),
        advice=" ".join(
            [*_others(defenses, statuses, attacker), "To choose a defense, run fedlpl assess."]
        ),
        limits=limits_in_words(MAX_RUN_GAIN, MAX_MEMBERSHIP),
        attacker=attacker,
    )


def _with_own_leaks(run: Run) -> Run:
    """What the user's own attacker learned is a leak like any other."""
    if not run.own_attack:
        return run
    both = {
        name: [*getattr(run, name), *(x for x in own if x.verdict == "leaks")]
        for name, own in (
            ("leakage", run.own_attack.leakage),
            ("whole_run", run.own_attack.whole_run),
        )
    }
    return run.model_copy(update=both)


def _risks(run: Run, limit: float) -> dict[RiskName, Risk]:
    """Return those of the four that a simulation can answer."""
    known = [risks.make_up(run, limit)] if risks.lasting(run) or run.whole_run_unscored else []
    if (bound := run.membership_bound) is not None and bound <= MAX_MEMBERSHIP:
        known += [
            risks.with_bound(risks.untested(run.defense, name, "it was not asked"), bound, bound)
            for name in RISKS[1:3]
        ]
    if "labels" in run.unprotected:
        known.append(risks.with_bound(risks.in_the_clear(run.defense, "labels"), None, limit))
    return {each.risk: each for each in known}


def _single(run: Run) -> list[Leakage]:
    lasting = risks.lasting(run)
    return [leak for leak in run.leakage if leak not in lasting]


def _one_message(run: Run, risk: Risk, who: str) -> str:
    if risk.status == "leaks":
        leaks = [leak for leak in _single(run) if leak.verdict == "leaks"]
        count = leaks[0].messages_per_trial
        sent = "message" if count == 1 else f"series of {count:,} messages"
        return told_apart(leaks, sent + " from data with {}", "from data with less or none", who)
    if risk.status == "inconclusive":
        return f"Single messages could not be judged: {risk.reason}."
    if risk.status == "bounded":
        return f"It is proved that one message keeps {who} within the limit, but messages add up."
    return f"Our attack as {who} learned no secret from one message alone, but messages add up."


def _others(
    defenses: Sequence[str], statuses: dict[str, list[str]], attacker: Attacker
) -> Iterator[str]:
    leaking = [
        name_of(spec)
        for at, spec in enumerate(defenses)
        if any(own[at] == "leaks" for own in statuses.values())
    ]
    if len(leaking) == len(defenses) > 1:
        yield f"Something leaks to {ATTACKERS[attacker]} under every configuration that was tried."
    elif leaking and len(defenses) > 1:
        yield f"Something leaks to {ATTACKERS[attacker]} with {listed(leaking, _MAX_NAMED)}."


def _choice(result: Result, chosen: str | None) -> Iterator[str]:
    who = ATTACKERS[result.attacker()]
    if run := next((run for run in result.runs if run.defense == chosen), None):
        yield (
            f"The best configuration that keeps {who} within the limit that you gave is "
            f"{name_of(run.defense)}, with {METRIC_NAMES[run.metric]} "
            f"{in_metric(run, run.merit())}. That limit covers "
            + ("the whole run." if result.study.get("max_run_gain") else "one message only.")
        )
        if not is_limit_proved(result, run):
            yield "It is measured, not proved, so a better attack may break it."
    elif result.gate:
        yield f"For {who}, the limit that you gave is {'met' if result.gate.passed else 'NOT met'}."
    else:
        yield "We recommend no configuration here; fedlpl assess looks for one."


def _question(entry: Entry) -> str:
    if entry.server == "malicious":
        return _TAMPERING
    return _ONE_MESSAGE if entry.risk == "secret" else QUESTIONS[entry.risk]


def _status(entries: Sequence[Entry]) -> str:
    if not entries:
        return NOT_ASKED
    bound = risks.weakest([x.bound for x in entries if x.headline])
    return risks.with_bound(risks.of_entries("membership", entries), bound, MAX_MEMBERSHIP).status


def _best(question: str, entries: list[Entry], who: str) -> str:
    if (status := _status(entries)) != "leaks":
        return f"{question}: {'bounded by proof' if status == 'bounded' else status}."
    ranked = sorted(entries, key=lambda x: (x.baseline or 0) - (x.score or 0))
    if question == _ONE_MESSAGE:
        worst = next(x for x in ranked if x.verdict == "leaks")
        return f"One message tells {who} more than the labels do about {worst.about}."
    return "If it tampers with the model: " * (question == _TAMPERING) + found([*ranked], who)
