"""Findings in words, whichever command made them. Their verdicts are only read here."""

from collections.abc import Iterator, Sequence

from fedlpl.report.tables import by_attacker
from fedlpl.report.words import capitalized, joined
from fedlpl.results.finding import Finding
from fedlpl.results.simulation import Comparison, Leakage, Result, Run, WholeRun

_CLEARLY_LESS = 0.8
_TOO_WIDE_BITS = 0.5
_MANY_CLIENTS = 50  # in a round

# What a score means, by its metric. Those that are plainest to a reader come first.
_SCORES = {
    "tpr_at_1%_fpr": (
        "{who} finds {score:.0%} of those who took part, while wrongly accusing 1% of the others."
    ),
    "exact_rows": "{who} rebuilds {score:.0%} of the records behind a message exactly.",
    "exact_images": "{who} rebuilds {score:.0%} of the images behind a message exactly.",
    "exact_signals": "{who} rebuilds {score:.0%} of the signals behind a message exactly.",
    "exact_texts": "{who} rebuilds {score:.0%} of the texts behind a message exactly.",
    "rebuilt_rows": "over the run, {who} rebuilds {score:.1%} of a site's records.",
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
    "label_accuracy": (
        "{who} counts how many records behind a message have each label, and gets {score:.0%} "
        "right; without the message, {baseline:.0%}."
    ),
    "auc": "shown {pair}, {who} picks rightly {score:.0%} of the time; {blind}, {baseline:.0%}.",
    "gain_bits": "{who} guesses {about} better than from the labels alone.",
}
_ANY_SCORE = "{who}'s guess at a record is clearly closer to it than a blind guess."


def leak_in_words(findings: Sequence[Finding], who: str) -> str:
    """Say what the attacker achieved in the plainest of these findings that leaks."""
    leak = min((finding for finding in findings if finding.verdict == "leaks"), key=_plainness)
    if errors := _telling_share_errors(leak):
        sentence = (
            f"{who} can estimate each site's share of {leak.about} to within "
            f"{100 * errors[0]:.0f} points; from the labels alone, {100 * errors[1]:.0f}."
        )
    elif isinstance(leak, WholeRun):
        sentence = (
            f"{who} can tell a site where half the people have {leak.about} from one where none "
            f"do, {leak.attack_accuracy:.0%} of the time; guessing is right 50% of the time."
        )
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
            pair=_pair(leak),
            blind="without the messages" if leak.risk == "membership" else "from the labels alone",
        )
    return capitalized(sentence)


def _plainness(leak: Finding) -> tuple[int, float]:
    """Return its place in a sort: first by what is easiest to picture, then the largest."""
    if isinstance(leak, WholeRun):
        place = -2 if _telling_share_errors(leak) else -1
    else:
        place = list(_SCORES).index(leak.metric) if leak.metric in _SCORES else len(_SCORES)
    return place, (leak.baseline or 0) - (leak.score or 0)


def _telling_share_errors(leak: Finding) -> tuple[float, float] | None:
    """Return the attacker's and the labels' errors on real sites, if the attacker's is less."""
    if not isinstance(leak, WholeRun) or leak.share_error is None:
        return None
    error, blind_error = leak.errors()
    return (error, blind_error) if error < _CLEARLY_LESS * blind_error else None


def _pair(leak: Finding) -> str:
    """Name the two cases that its AUC is the chance of telling apart."""
    if leak.risk == "membership":
        return "one who took part and one who did not"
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
    if own := run.own_attack:
        if own.whole_run:
            yield verdicts_in_words(own.whole_run, "your attacker", _on_probes(result))
        if own.leakage:
            yield verdicts_in_words(own.leakage, "your attacker", "From messages")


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
