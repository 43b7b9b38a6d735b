"""A few plain sentences: what leaked, and what stopping it cost."""

from collections.abc import Callable, Iterator, Sequence

from fedlpl.common.words import counted
from fedlpl.report.proofs import membership_in_words, proofs_in_words
from fedlpl.report.sweep import EpsilonSweep, outside, sweeps
from fedlpl.report.tables import METRIC_NAMES, amount, in_metric, undefended
from fedlpl.results.simulation import (
    Data,
    Detection,
    Leakage,
    RankedClient,
    Ranking,
    Result,
    Run,
    Timeline,
)

_TOO_WIDE_BITS = 0.5
_FULL_BIT = 0.995
_MANY_CLIENTS = 50  # in a round
_OBSERVERS = {
    "server": "the server",
    "aggregate": "a server that sees only the sum",
    "participant": "a participant that sees only the global models",
}


def findings(result: Result) -> list[str]:
    plain = undefended(result)
    swept = sweeps(result)
    paragraphs = [
        " ".join(
            [
                *_whole_run(run),
                *_leaks(run),
                *_cost(run, plain),
                *proofs_in_words(run, result.attacker()),
                *membership_in_words(run, result.attacker()),
                *_witness(run),
                *own_attack_in_words(run),
            ]
        )
        for run in outside(result, swept)
    ]
    paragraphs += [" ".join(_sweep(sweep)) for sweep in swept]
    if swept:
        paragraphs.append(" ".join(_swept_proofs(swept)))
    paragraphs += [_timeline(run, each) for run in result.runs for each in run.timelines]
    paragraphs += [_ranking(run, each, result.data) for run in result.runs for each in run.rankings]
    paragraphs += [f"The run under {x.defense} FAILED: {x.cause}." for x in result.failures]
    paragraphs += [*few_clients(result), *doubts(result)]
    every = (leak for run in result.runs for leak in (*run.whole_run, *run.leakage))
    quiet = [leak for leak in every if leak.verdict == "not shown"]
    if quiet:
        paragraphs.append(" ".join(_caveats(quiet)))
    if gate := result.gate:
        outcome = "is met" if gate.passed else "is NOT met"
        reasons = f": {'; '.join(gate.reasons)}" if gate.reasons else ""
        limits = limits_in_words(gate.max_gain_bits, gate.max_run_gain_bits)
        paragraphs.append(f"The limit of {limits} {outcome}{reasons}.")
    return paragraphs


def limits_in_words(message: float | None, run: float | None) -> str:
    """
    >>> limits_in_words(0.1, None), limits_in_words(0.1, 0.5)
    ('0.1 bits', '0.1 bits for one message and 0.5 bits for the whole run')
    """
    if run is None:
        return f"{message:g} bits"
    whole = f"{run:g} bits for the whole run"
    return whole if message is None else f"{message:g} bits for one message and {whole}"


def doubts(result: Result) -> list[str]:
    """Say what was not scored, and which tests had no power, with what would help."""
    lines, powerless = [], dict[tuple[str, str], dict[str, list[str]]]()
    for run in result.runs:
        lines += [
            f"{x.property} was not scored for the whole run: {x.reason}."
            for x in run.whole_run_unscored
        ]
        lines += [f"{x.property} was not scored: {x.reason}." for x in run.unscored]
        for scope, leaks in (("Over the whole run, the", run.whole_run), ("The", run.leakage)):
            for leak in (leak for leak in leaks if leak.inconclusive_reason):
                under = powerless.setdefault((scope, str(leak.inconclusive_reason)), {})
                under.setdefault(run.defense, []).append(leak.property)
    for (scope, reason), under in powerless.items():
        what = "; ".join(f"{_listed(rules)} under {spec}" for spec, rules in under.items())
        lines.append(f"{scope} test of {what} is INCONCLUSIVE: {reason}.")
    return list(dict.fromkeys(lines))


def _whole_run(run: Run) -> Iterator[str]:
    if not run.whole_run:
        return
    under, observer = f"{_under(run)}, over the whole run", _OBSERVERS[run.whole_run[0].observer]
    if leaks := [leak for leak in run.whole_run if leak.verdict == "leaks"]:
        worst, names = max(leaks, key=lambda leak: leak.auc), _listed([x.property for x in leaks])
        yield (
            f"{under} {observer} can tell which clients hold {names}. On {worst.property} it is "
            f"right for {worst.attack_accuracy:.0%} of clients with the same labels, where "
            "guessing gives half."
        )
    elif all(leak.verdict != "inconclusive" for leak in run.whole_run):
        yield f"{under} no leak was shown to {observer}."
    else:
        yield f"{under} the test was inconclusive."
    if (bound := run.whole_run[0].gain_bound_bits) is not None:
        empty = ", which is a right guess every time and so says nothing" * (bound > _FULL_BIT)
        yield (
            f"For a whole site, beyond what the others imply, the proved bound against {observer} "
            f"is {bound:.2f} bits{empty}."
        )


def own_attack_in_words(run: Run) -> Iterator[str]:
    if not (own := run.own_attack):
        return
    for scope, leaks in (("over the whole run", own.whole_run), ("from messages", own.leakage)):
        if found := [leak.property for leak in leaks if leak.verdict == "leaks"]:
            yield f"Your attacker learns {_listed(found)} {scope}."
        elif reason := next(
            (x.inconclusive_reason for x in leaks if x.verdict == "inconclusive"), None
        ):
            yield f"Your attacker's test {scope} is inconclusive: {reason}."
        elif leaks:
            yield f"Your attacker shows no leak {scope}."


def _under(run: Run) -> str:
    return "With no defense" if run.defense == "none" else f"Under {run.defense}"


def _leaks(run: Run) -> Iterator[str]:
    one = all(leak.messages_per_trial == 1 for leak in run.leakage)
    under = (
        ("From one message" if one else "From real clients' messages")
        if run.whole_run
        else _under(run)
    )
    leaks = [leak for leak in run.leakage if leak.verdict == "leaks"]
    if not run.leakage:
        if not run.whole_run:
            why = "no secret could be scored" if run.unscored else "no attack was run"
            yield f"{under}, {why}."
    elif not (leaks or any(leak.verdict != "inconclusive" for leak in run.leakage)):
        yield f"{under}, the test was inconclusive."
    elif not leaks:
        observer = _OBSERVERS[run.leakage[0].observer]
        yield f"{under}, no leak beyond the labels was shown to {observer}."
    else:
        worst = max(leaks, key=lambda leak: leak.gain_bits)
        names = _listed([leak.property for leak in leaks])
        observer = _OBSERVERS[worst.observer]
        yield f"{under}, {observer} learns more than the labels tell about {names}."
        if worst.gain_interval[0] > 0:
            yield (
                f"It guesses {worst.property} right in {worst.attack_accuracy:.0%} of trials, "
                f"against {worst.label_only_accuracy:.0%} from the labels alone."
            )
        else:
            yield (
                f"On {worst.property} its AUC is {worst.auc:.2f}, against "
                f"{worst.label_only_auc:.2f} from the labels alone."
            )
        if withheld := [leak.attribute for leak in leaks if not leak.model_input]:
            yield f"The model is given no column for {_listed(withheld)}; that did not stop it."


def _cost(run: Run, plain: Run | None) -> Iterator[str]:
    name, guessing = METRIC_NAMES[run.metric], in_metric(run, run.merit_of_guessing())
    if plain is None or run is plain:
        score = in_metric(run, run.merit())
        yield f"{name[0].upper()}{name[1:]} is {score}; guessing gives {guessing}."
    elif (lost := round(100 * (plain.merit() - run.merit()), 1)) > 0:
        yield f"It costs {lost} points of {name}."
    else:
        yield f"It cost no {name} in this run."
    if run.only_guesses():
        yield "The model is no better than guessing, so this says little about one that works."
    if run.abandoned_rounds:
        yield f"{counted(run.abandoned_rounds, 'round')} had too few clients, and went unused."


def few_clients(result: Result) -> Iterator[str]:
    """Say where noise that hides a whole client is shared among too few of them."""
    senders = result.study.get("clients_per_round") or result.study["clients"]
    hiding = [x.defense for x in result.runs if any(g.unit == "client" for g in x.guarantees)]
    if hiding and senders < _MANY_CLIENTS:
        yield (
            f"Under {_listed(hiding)}, the noise that hides a whole client is shared by only "
            f"{senders:,} a round. With so few it costs most of what the model can learn; it suits "
            "hundreds of clients or more."
        )


def _witness(run: Run) -> Iterator[str]:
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


def _noticed(found: Detection) -> str:
    false = f"false alarms in {found.false_alarm_rounds} rounds"
    if found.delay is None:
        return f"missed that, with {false}"
    alarmed = sum(last - first + 1 for first, last in found.alarms) - found.false_alarm_rounds
    return f"noticed after {found.delay} rounds, with true alarms in {alarmed} and {false}"


def _ranking(run: Run, ranking: Ranking, data: Data) -> str:
    def right(score: Callable[[RankedClient], float]) -> int:
        return sum((score(c) > 0) == (c.share > ranking.population_share) for c in ranking.clients)

    top = ranking.clients[0]
    return (
        f"{_under(run)}, the server picks {data.site(top.client)} as richest in "
        f"{ranking.property}: it holds {top.share:.0%}, against "
        f"{ranking.population_share:.0%} overall. It puts "
        f"{right(lambda c: c.score)} of {len(ranking.clients)} clients on the right side of that "
        f"share, and {right(lambda c: c.label_only_score)} from the labels alone."
    )


def _sweep(sweep: EpsilonSweep) -> Iterator[str]:
    points = sweep.points
    epsilons = _listed([amount(point.epsilon) for point in points])
    accuracies = _listed([f"{point.run.accuracy:.1%}" for point in points])
    bounds = _listed([f"{point.bound_bits:.2f}" for point in points])
    yield f"Under {sweep.mechanism} at ε={epsilons}, accuracy is {accuracies},"
    yield f"and the proved bound {bounds} bits."
    leaks = [
        f"ε={amount(point.epsilon)} ({_listed(rules)})"
        for point in points
        if (rules := [leak.property for leak in point.run.leakage if leak.verdict == "leaks"])
    ]
    yield (
        f"One message leaks at {_listed(leaks)}." if leaks else "No leak of one message was shown."
    )
    if whole := [p for p in points if any(leak.verdict == "leaks" for leak in p.run.whole_run)]:
        yield f"The whole run leaks at ε={_listed([amount(p.epsilon) for p in whole])}."
    if useless := [p for p in points if p.run.only_guesses()]:
        yield f"At ε={_listed([amount(p.epsilon) for p in useless])} it is no better than guessing."


def _swept_proofs(swept: Sequence[EpsilonSweep]) -> Iterator[str]:
    by_cover: dict[str | None, list[str]] = {}
    for sweep in swept:
        by_cover.setdefault(sweep.points[0].run.bound_covers, []).append(sweep.mechanism)
    for covers, mechanisms in by_cover.items():
        yield f"For {_listed(mechanisms)} the bound covers {covers}."
    totals = [
        guarantee.epsilon
        for sweep in swept
        for point in sweep.points
        for guarantee in point.run.guarantees
        if guarantee.scope == "run" and guarantee.epsilon > point.epsilon
    ]
    if totals:
        yield (
            f"Each ε is in nats, for one message; over the run they add up to between "
            f"{amount(min(totals))} and {amount(max(totals))}."
        )


def _caveats(quiet: Sequence[Leakage]) -> Iterator[str]:
    yield '"Not shown" is not "safe": only a proved bound rules out a better attack.'
    if any(leak.gain_interval[1] - leak.gain_interval[0] > _TOO_WIDE_BITS for leak in quiet):
        yield "Some intervals are too wide to say much; more probes, rounds or data narrow them."


def _listed(names: Sequence[str]) -> str:
    """
    >>> _listed(["a"]), _listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
