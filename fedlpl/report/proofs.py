"""What is proved of a run, in words. `Guarantee.answers` decides what each sentence may claim."""

from collections.abc import Iterator

from fedlpl.metrics.gate import is_proved
from fedlpl.report.words import ATTACKERS, amount, at_most, coin_at_most
from fedlpl.results.assessment import Risk
from fedlpl.results.guarantees import Attacker, Guarantee, PrivacyQuestion
from fedlpl.results.simulation import Leakage, Result, Run

_NEARLY_ALL = 0.995
_HIDDEN = {
    ("message", "message"): "one message",
    ("message", "run"): "all of a client's messages, whole run",
    ("record", "message"): "one record, one message",
    ("record", "run"): "one record, whole run",
    ("person", "run"): "one person, whole run",
    ("client", "message"): "one client, one round",
    ("client", "run"): "one client, whole run",
    ("site", "run"): "one site with all its clients, whole run",
}


def _is_answered(run: Run, question: PrivacyQuestion) -> bool:
    return any(guarantee.answers(question) for guarantee in run.guarantees)


def _binding_the_server(run: Run) -> list[Guarantee]:
    return [x for x in run.guarantees if x.answers(PrivacyQuestion("record", "server", x.covers))]


def spares_the_server(run: Run) -> bool:
    """Say whether it has a guarantee, and none that binds the server."""
    return bool(run.guarantees) and not _binding_the_server(run)


def is_staged(run: Run) -> bool:
    """Say whether its game drew some records more often than the training that is bounded."""
    return any(guarantee.staged for guarantee in run.guarantees)


def held_to_limits(result: Result, run: Run) -> list[tuple[Leakage, float]]:
    """Return each of the run's findings that the user gave a limit for, with that limit."""
    held: list[tuple[Leakage, float]] = []
    if (limit := result.study["max_gain"]) is not None:
        held += [(leak, limit) for leak in run.leakage]
    if (limit := result.study.get("max_run_gain")) is not None:
        held += [(leak, limit) for leak in run.whole_run]
    return held


def is_limit_proved(result: Result, run: Run) -> bool:
    """Say whether a proof, and not only a measurement, keeps the run within the user's limits."""
    return all(is_proved(leak, limit) for leak, limit in held_to_limits(result, run))


def privacy_spent(run: Run, attacker: Attacker) -> list[str]:
    """Return a short line for each thing that is proved, and one for what is left out."""
    lines = [_guarantee_in_words(guarantee) for guarantee in run.guarantees] or ["no guarantee"]
    if run.membership_bound is not None:
        test = "membership, unstaged" if is_staged(run) else "membership"
        found = at_most(run.membership_bound)
        lines.append(f"{test}: the {attacker} finds at most {found} at 1% false alarms")
    if run.utility_bound_bits is not None:
        lines.append(f"utility proved at most {run.utility_bound_bits:.2f} bits")
    if run.unprotected:
        lines.append(f"unprotected: {', '.join(run.unprotected)}")
    return lines


def _guarantee_in_words(guarantee: Guarantee) -> str:
    hidden = _HIDDEN[guarantee.unit, guarantee.scope]
    delta = f", δ={guarantee.delta:g}" if guarantee.delta else ""
    against = "" if guarantee.against == "server" else f", only against {guarantee.against}"
    staged = ", as staged here" if guarantee.staged else ""
    zeroed = " (beside a zero gradient)" if guarantee.neighbors == "zero-out" else ""
    return f"ε={amount(guarantee.epsilon)}{delta}: {hidden}{staged}{zeroed}{against}"


def noise_in_words(run: Run) -> str | None:
    """Say who adds the noise that its proof rests on, and what that hides. None with no proof."""
    if spares_the_server(run):
        return "the server adds noise after it has seen every message, so nothing binds the server"
    if not (binding := _binding_the_server(run)):
        return None
    if not _is_answered(run, PrivacyQuestion("client")):
        return f"each site adds noise that is sized to hide any one {binding[0].unit}"
    if any(guarantee.unit == "client" for guarantee in binding):
        return "each client adds noise, and the server sees only their sum, which hides a client"
    return "each site adds noise to its whole message"


def bound_in_words(risk: Risk, who: str) -> str:
    """Say what the bound on a risk means, in one plain sentence."""
    assert risk.bound is not None
    if risk.risk == "make-up":
        return (
            f"It is proved that a yes-or-no guess by {who} about a site, which would be right half "
            f"the time, is right at most {coin_at_most(risk.bound)} of the time. That is beyond "
            "what the other sites imply: what all sites have in common can be learned."
        )
    if risk.risk == "labels":
        return (
            f"It is proved that a guess by {who} at a label, which would be right half the time, "
            f"is right at most {coin_at_most(risk.bound)} of the time."
        )
    if risk.risk == "membership":
        return (
            f"It is proved that a test by {who} finds at most {at_most(risk.bound)} of the people "
            "who took part, if it wrongly accuses 1% of the others."
        )
    return (
        f"It is proved that a guess by {who} at a person's record, which would succeed 1% of the "
        f"time, succeeds at most {at_most(risk.bound)} of the time."
    )


def membership_in_words(run: Run, attacker: Attacker) -> Iterator[str]:
    """Say what its proof leaves of a test for who took part, over the whole run."""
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
    elif not _is_answered(run, PrivacyQuestion("message", attacker, run.guarantees[0].covers)):
        unit = run.guarantees[0].unit
        yield f"Its ε hides one {unit}, not a property that many records of a batch share."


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
