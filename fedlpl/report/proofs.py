"""What is proved of a run, in words. `Guarantee.answers` decides what each sentence may claim."""

from collections.abc import Iterator

from fedlpl.report.answers import ATTACKERS
from fedlpl.report.tables import amount, at_most
from fedlpl.results.guarantees import Attacker, PrivacyQuestion
from fedlpl.results.simulation import Result, Run

_NEARLY_ALL = 0.995


def is_answered(run: Run, question: PrivacyQuestion) -> bool:
    return any(guarantee.answers(question) for guarantee in run.guarantees)


def spares_the_server(run: Run) -> bool:
    """Say whether it has a guarantee, and none that binds the server."""
    questions = (PrivacyQuestion("record", "server", x.covers) for x in run.guarantees)
    return bool(run.guarantees) and not any(is_answered(run, each) for each in questions)


def is_staged(run: Run) -> bool:
    """Say whether its game drew some records more often than the training that is bounded."""
    return any(guarantee.staged for guarantee in run.guarantees)


def membership_in_words(run: Run, attacker: Attacker) -> Iterator[str]:
    if (bound := run.membership_bound) is None:
        return
    test = f"a test by {ATTACKERS[attacker]} for whether one person took part"
    run_of = "a whole ordinary training, with nothing staged" if is_staged(run) else "the whole run"
    if bound > _NEARLY_ALL:
        yield f"Over {run_of}, its proof does not stop {test}."
    else:
        yield (
            f"Over {run_of}, {test} that wrongly accuses 1% of others is proved to find at "
            f"most {at_most(bound)} of those that did."
        )


def proofs_in_words(run: Run, attacker: Attacker) -> Iterator[str]:
    """Say what bounds the gains, or else why its guarantee does not."""
    bounds = [leak.gain_bound_bits for leak in run.leakage if leak.gain_bound_bits is not None]
    if bounds:
        yield from _bounded(run, attacker, bounds)
    if spares_the_server(run):
        yield "Its guarantee does not hold against the server, which sees each message first."
    elif bounds or not run.guarantees:
        return
    elif any(item in run.unprotected for item in ("activations", "single-record gradients")):
        yield "Its ε covers the training only, not the records that are sent afterwards."
    elif not is_answered(run, PrivacyQuestion("message", attacker, run.guarantees[0].covers)):
        unit = run.guarantees[0].unit
        yield f"Its ε hides one {unit}, not a property that many records of a batch share."


def assumptions(result: Result) -> list[str]:
    """Return what any of the guarantees takes as public."""
    every = (guarantee for run in result.runs for guarantee in run.guarantees)
    return list(dict.fromkeys(what for guarantee in every for what in guarantee.public))


def _bounded(run: Run, attacker: Attacker, bounds: list[float]) -> Iterator[str]:
    messages = max(leak.messages_per_trial for leak in run.leakage)
    covers = run.bound_covers if messages == 1 else f"a yes-or-no secret in {messages:,} messages"
    yield (
        f"No attack by {ATTACKERS[attacker]} can gain over {max(bounds):.2f} bits; that bound "
        f"covers {covers}."
    )
    if all(leak.gain_ceiling_bits <= min(bounds) for leak in run.leakage):
        yield "Even a perfect attack gains less here, so it says nothing about these secrets."
    if run.utility_bound_bits is not None:
        yield f"The same proof caps the task's utility at {run.utility_bound_bits:.2f} bits."
    local = {x.unit: x.epsilon for x in run.guarantees if x.scope == "message"}
    totals = (x for x in run.guarantees if x.scope == "run" and x.neighbors == "replace")
    if total := next((x.epsilon for x in totals if x.epsilon > local.get(x.unit, x.epsilon)), None):
        yield f"Messages add up, to ε={amount(total)} over the run."
