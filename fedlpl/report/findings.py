"""A few plain sentences: what leaked, and what stopping it cost."""

from collections.abc import Callable, Iterator, Sequence

from fedlpl.report.sweep import EpsilonSweep, outside, sweeps
from fedlpl.report.tables import amount, undefended
from fedlpl.results.simulation import (
    Detection,
    Leakage,
    RankedClient,
    Ranking,
    Result,
    Run,
    Timeline,
)

_TOO_WIDE_BITS = 0.5
_OBSERVERS = {
    "server": "the server",
    "aggregate": "a server that sees only the sum",
    "participant": "a participant that sees only the global models",
}


def findings(result: Result) -> list[str]:
    plain = undefended(result)
    swept = sweeps(result)
    paragraphs = [
        " ".join([*_leaks(run), *_cost(run, plain), *_proofs(run), *_witness(run)])
        for run in outside(result, swept)
    ]
    paragraphs += [" ".join(_sweep(sweep)) for sweep in swept]
    if swept:
        paragraphs.append(" ".join(_swept_proofs(swept)))
    paragraphs += [_timeline(run, each) for run in result.runs for each in run.timelines]
    paragraphs += [_ranking(run, each) for run in result.runs for each in run.rankings]
    unscored = {
        (entry.property, entry.reason): None for run in result.runs for entry in run.unscored
    }
    paragraphs += [f"{rule} was not scored: {reason}." for rule, reason in unscored]
    quiet = [leak for run in result.runs for leak in run.leakage if leak.verdict == "not shown"]
    if quiet:
        paragraphs.append(" ".join(_caveats(quiet)))
    if gate := result.gate:
        outcome = "is met" if gate.passed else "is NOT met"
        reasons = f": {'; '.join(gate.reasons)}" if gate.reasons else ""
        paragraphs.append(f"The limit of {gate.max_gain_bits:g} bits {outcome}{reasons}.")
    return paragraphs


def _under(run: Run) -> str:
    return "With no defense" if run.defense == "none" else f"Under {run.defense}"


def _leaks(run: Run) -> Iterator[str]:
    under = _under(run)
    leaks = [leak for leak in run.leakage if leak.verdict == "leaks"]
    if not run.leakage:
        yield f"{under}, no gain was measured."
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
    if plain is None or run is plain:
        yield f"Accuracy is {run.accuracy:.1%}; guessing gives {run.majority_accuracy:.1%}."
    elif (lost := round(100 * (plain.accuracy - run.accuracy), 1)) > 0:
        yield f"It costs {lost} points of accuracy."
    else:
        yield "It cost no accuracy in this run."
    if run.accuracy <= run.majority_accuracy:
        yield "The model is no better than guessing, so this says little about one that works."


def _proofs(run: Run) -> Iterator[str]:
    bounds = [leak.gain_bound_bits for leak in run.leakage if leak.gain_bound_bits is not None]
    whole_run = [guarantee for guarantee in run.guarantees if guarantee.scope == "run"]
    if bounds:
        yield f"No attack can gain over {max(bounds):.2f} bits;"
        yield f"that bound covers {run.bound_covers}."
        if all(leak.gain_ceiling_bits <= min(bounds) for leak in run.leakage):
            yield "Even a perfect attack gains less here, so it says nothing about these secrets."
        if run.utility_bound_bits is not None:
            yield f"The same proof caps the task's utility at {run.utility_bound_bits:.2f} bits."
        if whole_run and any(each.epsilon < whole_run[0].epsilon for each in run.guarantees):
            yield f"Messages add up, to ε={amount(whole_run[0].epsilon)} over the run."
    elif any(guarantee.against != "server" for guarantee in run.guarantees):
        yield "Its guarantee does not hold against the server, which sees each message first."
    elif any(item in run.unprotected for item in ("activations", "single-record gradients")):
        if run.guarantees:
            yield "Its ε covers the training only, not the records that are sent afterwards."
    elif any(guarantee.neighbors == "add-remove" for guarantee in run.guarantees):
        yield "Its ε hides one record, not a property that many records of a batch share."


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


def _ranking(run: Run, ranking: Ranking) -> str:
    def right(score: Callable[[RankedClient], float]) -> int:
        return sum((score(c) > 0) == (c.share > ranking.population_share) for c in ranking.clients)

    top = ranking.clients[0]
    return (
        f"{_under(run)}, the server picks client {top.client} as richest in {ranking.property}: it "
        f"holds {top.share:.0%}, against {ranking.population_share:.0%} overall. It puts "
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
    yield f"It leaks at {_listed(leaks)}." if leaks else "No leak was shown."
    if useless := [p for p in points if p.run.accuracy <= p.run.majority_accuracy]:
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
        yield "Some intervals are too wide to say much; more rounds or more data narrow them."
    if any(leak.label_only_accuracy >= 0.99 for leak in quiet):
        yield "Where the labels alone give the secret away, a message has nothing left to add."


def _listed(names: Sequence[str]) -> str:
    """
    >>> _listed(["a"]), _listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
