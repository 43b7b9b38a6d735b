"""Findings and proofs in words, whichever command made them.

Verdicts are only read here, and `Guarantee.answers` decides what a sentence may claim as proved.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from fedlpl.common.words import listed
from fedlpl.metrics.gate import is_proved
from fedlpl.results.assessment import Assessment, Risk
from fedlpl.results.base import Interval
from fedlpl.results.finding import Finding, Topic
from fedlpl.results.guarantees import Attacker, Guarantee, PrivacyQuestion
from fedlpl.results.simulation import Comparison, Leakage, Result, Run, WholeRun

QUESTIONS: dict[Topic, str] = {
    "secret": "A secret in single messages",
    "make-up": "A site's make-up",
    "membership": "Whether one person took part",
    "reconstruction": "Their record",
    "labels": "Their labels",
    "attribute": "Their secret (given the rest)",
}
ATTACKERS: dict[Attacker, str] = {"server": "the server", "participant": "a curious site"}
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced-accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "f1": "F1",
    "r2": "R²",
}

# The two warnings that any advice may need.
SERVER_NOT_BOUND = "Its guarantee does not hold against the server, which sees each message first."
LIMIT_NOT_PROVED = "That limit is measured, not proved, so a better attack may break it."

_CLEARLY_LESS = 0.8
_TOO_WIDE_BITS = 0.5
_MAX_SITES_NAMED = 5
_MANY_CLIENTS = 50  # in a round

# What a score means, by its metric. Those that are plainest to a reader come first.
_SCORES = {
    "tpr_at_1%_fpr": (
        "{who} finds {score:.0%} of those who took part, while wrongly accusing 1% of the others."
    ),
    "exact_rows": "{who} rebuilds {score:.0%} of the records behind a message exactly.",
    "exact_images": "{who} rebuilds {score:.0%} of the images behind a message exactly.",
    "identified_images": (
        "{score:.0%} of the images that {who} rebuilds pick the true one out of a line-up; of "
        "blind guesses, {baseline:.0%} do."
    ),
    "exact_signals": "{who} rebuilds {score:.0%} of the signals behind a message exactly.",
    "exact_texts": "{who} rebuilds {score:.0%} of the texts behind a message exactly.",
    "exact_bags": "{who} lists exactly the words of {score:.0%} of the texts behind a message.",
    "rebuilt_rows": "over the run, {who} rebuilds {score:.1%} of a site's records.",
    "right_guesses": "of the records that {who} names over the run, {score:.0%} are wholly right.",
    "cell_accuracy": (
        "{who} gets {score:.0%} of a record's values right; a blind guess gets {baseline:.0%}."
    ),
    "correlation": (
        "the signal that {who} rebuilds has a correlation of {score:.2f} with the true one; a "
        "blind guess has {baseline:.2f}."
    ),
    "token_f1": (
        "{who}'s list of the words behind a message is {score:.0%} right; a blind guess is "
        "{baseline:.0%}."
    ),
    "balanced_accuracy": (
        "given the rest of a person's record, {who} tells {secret} rightly {score:.0%} of the "
        "time, at even odds; without their messages, {baseline:.0%}."
    ),
    "rebuilt_labels": (
        "{who} reads the label of {score:.0%} of the records that it rebuilds; the record alone "
        "gives {baseline:.0%}."
    ),
    "label_rate": (
        "{who} can estimate how common each label is at a site to within {error:.0f} points; "
        "without the messages, {blind_error:.0f}."
    ),
    "absent_values": "{who} can tell that nobody at a site has certain values, such as {about}.",
    "label_accuracy": (
        "{who} counts how many records behind a message have each label, and gets {score:.0%} "
        "right; without the message, {baseline:.0%}."
    ),
    "auc": "shown {pair}, {who} picks rightly {score:.0%} of the time; {blind}, {baseline:.0%}.",
    "gain_bits": "{who} guesses {about} better than from the labels alone.",
}
_ANY_SCORE = "{who}'s guess at a record is clearly closer to it than a blind guess."

_BEYOND_LABELS = ("secret", "make-up")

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


def name_of(spec: str) -> str:
    """Return what a sentence calls a defense."""
    return {"none": "no defense", "as recorded": "the app as recorded"}.get(spec, spec)


def title_of(result: object, spec: str) -> str:
    """Return the same on a first screen, which leaves out the settings that a search chose."""
    if isinstance(result, Assessment) and result.search and spec in result.search.changes:
        return spec.partition(":")[0]
    return name_of(spec)


def joined(names: Iterable[str]) -> str:
    """Join names as a sentence lists them.

    >>> joined(["a"]), joined(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def capitalized(text: str) -> str:
    """Start it with a capital, and leave the rest alone, since it may hold a user's names."""
    return text[:1].upper() + text[1:]


def uncapitalized(sentence: str) -> str:
    """Make one of our sentences fit to follow a comma."""
    return sentence[:1].lower() + sentence[1:]


def in_metric(run: Run, value: float) -> str:
    """Format a value of the metric that the run is judged by."""
    return f"{value:.1%}" if run.metric.endswith("accuracy") else f"{value:z.3f}"


def at_most(share: float) -> str:
    """Format a bound as a percentage, rounded up so that it still holds."""
    return f"{math.ceil(1000 * share) / 1000:.1%}"


def coin_at_most(bits: float) -> str:
    """Return how often a yes-or-no guess can be right after a gain of so many bits."""
    return at_most(min(2**bits / 2, 1))


def points(difference: float) -> str:
    """Format a difference between two shares."""
    return f"{100 * difference:.1f} points"


def share_within(share: float, interval: Interval | None) -> str:
    """Format an estimated share, with its interval if it has one.

    >>> share_within(0.25, (0.218, 0.29)), share_within(0.25, None)
    ('25% (22 to 29)', '25%')
    """
    ends = "" if interval is None else f" ({100 * interval[0]:.0f} to {100 * interval[1]:.0f})"
    return f"{share:.0%}{ends}"


def signed(bits: float) -> str:
    """Format a gain, with its sign."""
    return f"{bits:+z.2f}"


def amount(epsilon: float) -> str:
    """Format an epsilon.

    >>> amount(2.0), amount(1.1428), amount(73.96), amount(12345.6)
    ('2', '1.14', '74', '12,346')
    """
    return f"{epsilon:.3g}" if epsilon < 999 else f"{epsilon:,.0f}"


def gain_limits(message: float | None, run: float | None) -> str:
    """Name the user's limits on the gain of one message and of the whole run.

    >>> gain_limits(0.1, None), gain_limits(0.1, 0.5)
    ('0.1 bits', '0.1 bits for one message and 0.5 bits for the whole run')
    """
    if run is None:
        return f"{message:g} bits"
    whole = f"{run:g} bits for the whole run"
    return whole if message is None else f"{message:g} bits for one message and {whole}"


def undefended(result: Result) -> Run | None:
    """Return the run with no defense, if there is one."""
    return next((run for run in result.runs if run.defense == "none"), None)


def by_attacker(result: Result) -> Result:
    """Return the result with what the user's own attacker found as a further run after each."""
    runs = []
    for run in result.runs:
        runs.append(run)
        if custom := run.own_attack:
            name = f"{run.defense}, by {custom.attacker.rpartition('.py:')[2]}"
            theirs = {"defense": name, "leakage": custom.leakage, "whole_run": custom.whole_run}
            runs.append(run.model_copy(update=theirs | {"naive": [], "own_attack": None}))
    return result.model_copy(update={"runs": runs})


def leak_in_words(findings: Sequence[Finding], who: str) -> str:
    """Say what the attacker achieved in the plainest of these findings that leaks."""
    leak = plainest(findings)
    if isinstance(leak, WholeRun):
        sentence = _sites_in_words(leak, who)
    elif isinstance(leak, Leakage) and leak.values > 2:
        sentence = (
            f"{who} guesses {leak.about} right in {leak.attack_accuracy:.0%} of trials, with an "
            f"AUC of {leak.auc:.2f}; from the labels alone, {leak.label_only_accuracy:.0%} and "
            f"{leak.label_only_auc:.2f}."
        )
    else:
        sentence = _SCORES.get(leak.metric or "", _ANY_SCORE).format(
            who=who,
            about=leak.about,
            score=leak.score,
            baseline=leak.baseline,
            error=100 * (1 - (leak.score or 0)),
            blind_error=100 * (1 - (leak.baseline or 0)),
            secret=f"whether {leak.about}" if leak.about else "their label",
            pair=_pair(leak),
            blind="from the labels alone"
            if leak.risk in _BEYOND_LABELS
            else "without the messages",
        )
    return capitalized(sentence)


def plainest(findings: Sequence[Finding]) -> Finding:
    """Return the leak among these findings that is easiest to picture."""
    return min((finding for finding in findings if finding.verdict == "leaks"), key=_plainness)


def _plainness(leak: Finding) -> tuple[int, float]:
    """Return its place in a sort: first by what is easiest to picture, then the largest."""
    if isinstance(leak, WholeRun):
        place = -2 if tells_shares(leak) else -1
    else:
        place = list(_SCORES).index(leak.metric) if leak.metric in _SCORES else len(_SCORES)
    return place, (leak.baseline or 0) - (leak.score or 0)


def _sites_in_words(leak: WholeRun, who: str) -> str:
    """Say how well the real sites' shares are told. The probes come in only where those are not."""
    shares = f"each site's share of {leak.about}"
    low, high = (f"{x:.0%}" for x in leak.probe_shares) if leak.probe_shares else ("none", "half")
    on_probes = (
        f"tell a made-up site where {high}{' of' if leak.probe_shares else ''} the people have "
        f"{leak.about} from one where {low} do, "
        f"{leak.attack_accuracy:.0%} of the time; guessing is right 50% of the time."
    )
    if leak.share_error is None:
        if not leak.share_intervals:
            return f"{who} can {on_probes}"
        margin = fmean(high - low for low, high in leak.share_intervals) / 2
        return (
            f"{who} estimates {shares}{_span(leak)}, give or take {points(margin)}, with no truth "
            f"to check that against. It can {on_probes}"
        )
    error, blind_error = map(points, leak.errors())
    if tells_shares(leak):
        return (
            f"{who} can estimate {shares}{_span(leak)}, and is off by {error} on average; from the "
            f"labels alone, by {blind_error}."
        )
    return (
        f"{who} did not tell {shares} much better than from the labels alone: it is off by {error} "
        f"on average, against {blind_error}. But it can {on_probes}"
    )


def _span(leak: WholeRun) -> str:
    """Name the least and the greatest of its estimates, if they differ and may be shown."""
    least, most = (f"{pick(leak.shares, default=0):.0%}" for pick in (min, max))
    return "" if least == most else f" (from {least} to {most})"


def tells_shares(leak: WholeRun) -> bool:
    """Say whether the attacker's error on the real sites is clearly less than the labels'."""
    return leak.share_error is not None and leak.share_error < _CLEARLY_LESS * leak.errors()[1]


def _pair(leak: Finding) -> str:
    """Name the two cases that its AUC is the chance of telling apart."""
    if leak.risk == "membership":
        return "one who took part and one who did not"
    if leak.risk in ("labels", "attribute"):
        return f"one person with {leak.about or 'one label'} and one without"
    if leak.risk == "make-up":
        return f"one site that holds more than others of {leak.about} and one that holds less"
    count = leak.messages_per_trial if isinstance(leak, Leakage) else 1
    sent = "message" if count == 1 else f"series of {count:,} messages"
    return f"one {sent} from data with {leak.about} and one from data with less or none"


def verdicts_in_words(findings: Sequence[Leakage], who: str, scope: str = "") -> str:
    """Say which of these secrets leak, and how badly; or, if none does, what the tests gave."""

    def secrets(verdict: str) -> list[str]:
        return [finding.about for finding in findings if finding.verdict == verdict]

    if leaking := secrets("leaks"):
        said = f"{who} learns more than the labels tell about {joined(leaking)}. "
        said += leak_in_words(findings, who)
    else:
        clauses = []
        if quiet := secrets("not shown"):
            clauses.append(f"no leak of {joined(quiet)} to {who} was shown beyond the labels")
        if unsure := secrets("inconclusive"):
            clauses.append(f"it is inconclusive whether {who} learns {joined(unsure)}")
        said = ", and ".join(clauses) + "."
    return f"{scope}, {said}" if scope else capitalized(said)


def observer_of(result: Result, observer: str = "server") -> str:
    """Name whoever saw the messages, given a finding's `observer`."""
    if result.attack and result.attack.view == "before masking":
        return "whoever sees the unmasked updates"
    return {
        "server": "the server",
        "aggregate": "a server that sees only the sum",
        "participant": "a participant that sees only the global models",
    }[observer]


def own_attack_in_words(result: Result, run: Run) -> Iterator[str]:
    """Say what the user's own attacker found, if they gave one."""
    if custom := run.own_attack:
        if custom.whole_run:
            yield verdicts_in_words(custom.whole_run, "your attacker", _on_probes(result))
        if custom.leakage:
            yield verdicts_in_words(custom.leakage, "your attacker", "From messages")


def _on_probes(result: Result) -> str:
    return "On probe clients" if result.attack else "Over the whole run"


def doubts(result: Result) -> list[str]:
    """Say what was not scored, and which tests had no power, with what would help."""
    lines = []
    for run in result.runs:
        for entry in run.whole_run_unscored:
            lines.append(f"{entry.about} was not scored for the whole run: {entry.reason}.")
        for entry in run.unscored:
            lines.append(f"{entry.about} was not scored: {entry.reason}.")
    powerless: dict[str | None, dict[str, list[str]]] = {}  # by reason, each test's secrets
    for run in by_attacker(result).runs:
        for finding in (*run.whole_run, *run.leakage):
            if finding.verdict == "inconclusive":
                test = run.defense if result.attack else f"under {run.defense}"
                if isinstance(finding, WholeRun):
                    test += f", {_on_probes(result).lower()}"
                tests = powerless.setdefault(finding.inconclusive_reason, {})
                tests.setdefault(test, []).append(finding.about)
    for reason, tests in powerless.items():
        what = "; ".join(f"{joined(secrets)} ({test})" for test, secrets in tests.items())
        lines.append(f"The test of {what} is INCONCLUSIVE: {reason}.")
    return list(dict.fromkeys(lines))


def not_safe(result: Result) -> list[str]:
    """Return the paragraph that goes with any verdict of "not shown"."""
    every = (finding for run in result.runs for finding in (*run.whole_run, *run.leakage))
    intervals = [finding.gain_interval for finding in every if finding.verdict == "not shown"]
    if not intervals:
        return []
    said = '"Not shown" is not "safe": only a proved bound rules out a better attack.'
    if any(high - low > _TOO_WIDE_BITS for low, high in intervals):
        said += " Some intervals are too wide to say much; more probes, rounds or data narrow them."
    return [said]


def failures(result: Result) -> list[str]:
    """Say which defenses' runs failed, and why. Of several seeds, the first speaks for all."""
    lines: dict[str, str] = {}
    for failure in result.failures:
        seed = f" on seed {failure.seed}" if isinstance(result, Comparison) else ""
        line = f"The run under {failure.defense} FAILED{seed}: {failure.cause}."
        lines.setdefault(failure.defense, line)
    return list(lines.values())


def conditions(result: Result) -> list[str]:
    """Say what each defense with no proof assumes, and which sites it kept out."""
    assuming: dict[str, list[str]] = {}
    for run in result.runs:
        for words in run.assumptions:
            assuming.setdefault(words, []).append(run.defense)
    lines = [f"Under {joined(specs)}, {words}." for words, specs in assuming.items()]
    data = result.data
    for run in result.runs:
        if run.stayed_out:
            which = f"({listed([*map(data.site, run.stayed_out)], _MAX_SITES_NAMED)})"
            lines.append(
                f"Under {run.defense}, {len(run.stayed_out):,} of the {len(data.client_rows):,} "
                f"sites {'on the worst seed' if isinstance(result, Comparison) else which} could "
                "not fill the quota and stayed out. That itself shows that each is short of some "
                "kind of people, which no figure here counts."
            )
    return lines


def few_clients(result: Result) -> list[str]:
    """Say so, where noise that hides a whole client is shared among too few of them."""
    senders = result.study.get("clients_per_round") or result.study["clients"]
    hiding = [run.defense for run in result.runs if any(x.unit == "client" for x in run.guarantees)]
    if not hiding or senders >= _MANY_CLIENTS:
        return []
    return [
        f"Under {joined(hiding)}, the noise that hides a whole client is shared by only "
        f"{senders:,} a round. With so few it costs most of what the model can learn; it suits "
        "hundreds of clients or more."
    ]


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
        most = at_most(run.membership_bound)
        lines.append(f"{test}: the {attacker} finds at most {most} at 1% false alarms")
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
        if run.settings.get("curious") is not None:
            return (
                "each site adds a part of the noise, and the server sees only their sum, which "
                f"hides any one {binding[0].unit}"
            )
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
    if risk.risk in ("labels", "attribute"):
        what = "a label" if risk.risk == "labels" else "one secret of a person"
        return (
            f"It is proved that a guess by {who} at {what}, which would be right half the time, "
            f"is right at most {coin_at_most(risk.bound)} of the time. One that starts surer gains "
            "no more than that."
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
        yield SERVER_NOT_BOUND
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
    of_a_message = {one.unit: one.epsilon for one in run.guarantees if one.scope == "message"}
    for total in run.guarantees:
        is_of_the_run = total.scope == "run" and total.neighbors == "replace"
        if is_of_the_run and total.epsilon > of_a_message.get(total.unit, math.inf):
            yield f"Messages add up, to ε={amount(total.epsilon)} over the run."
            return
