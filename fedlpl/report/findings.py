"""A few plain sentences: what leaked, and what stopping it cost."""

from collections.abc import Iterator, Sequence

from fedlpl.report.sweep import Sweep, outside, sweeps
from fedlpl.report.tables import amount
from fedlpl.result import Leakage, Result, Run

_TOO_WIDE_BITS = 0.5


def findings(result: Result) -> list[str]:
    plain = next((run for run in result.runs if run.defense == "none"), None)
    swept = sweeps(result)
    paragraphs = [
        " ".join([*_leaks(run), *_cost(run, plain), *_proofs(run)])
        for run in outside(result, swept)
    ]
    paragraphs += [" ".join(_sweep(sweep)) for sweep in swept]
    if swept:
        paragraphs.append(" ".join(_swept_proofs(swept)))
    unscored = {
        (entry.property, entry.reason): None for run in result.runs for entry in run.unscored
    }
    paragraphs += [f"{rule} was not scored: {reason}." for rule, reason in unscored]
    quiet = [leak for run in result.runs for leak in run.leakage if leak.verdict == "not shown"]
    if quiet:
        paragraphs.append(" ".join(_caveats(quiet)))
    return paragraphs


def _leaks(run: Run) -> Iterator[str]:
    under = "With no defense" if run.defense == "none" else f"Under {run.defense}"
    leaks = [leak for leak in run.leakage if leak.verdict == "leaks"]
    if not run.leakage:
        yield f"{under}, no attack was scored."
    elif not leaks:
        yield f"{under}, no leak beyond the labels was shown."
    else:
        worst = max(leaks, key=lambda leak: leak.gain_bits)
        names = _listed([leak.property for leak in leaks])
        yield f"{under}, the {worst.observer} learns more than the labels tell about {names}."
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
            yield f"Keeping {_listed(withheld)} out of the model's inputs did not stop that."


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
        if whole_run and any(each.epsilon < whole_run[0].epsilon for each in run.guarantees):
            yield f"Messages add up, to ε={amount(whole_run[0].epsilon)} over the run."
    elif any(guarantee.against != "server" for guarantee in run.guarantees):
        yield "Its guarantee does not hold against the server, which sees each message first."
    elif any(guarantee.unit == "record" for guarantee in run.guarantees):
        yield "Its ε hides one record, not a property that many records of a batch share."


def _sweep(sweep: Sweep) -> Iterator[str]:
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


def _swept_proofs(swept: Sequence[Sweep]) -> Iterator[str]:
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
