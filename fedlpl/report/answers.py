"""What was found of each risk, in one plain sentence."""

from fedlpl.metrics.risks import lasting
from fedlpl.report.tables import at_most
from fedlpl.results.assessment import Risk, RiskName
from fedlpl.results.benchmark import Score
from fedlpl.results.guarantees import Attacker
from fedlpl.results.simulation import Leakage, Run, WholeRun

QUESTIONS: dict[RiskName, str] = {
    "make-up": "A site's make-up",
    "membership": "Whether one person took part",
    "reconstruction": "Their record",
    "labels": "Their labels",
}
ATTACKERS: dict[Attacker, str] = {"server": "the server", "participant": "a curious site"}
_CLEARLY_LESS = 0.8


def name_of(spec: str) -> str:
    return {"none": "no defense", "as recorded": "the app as recorded"}.get(spec, spec)


def answer(run: Run, risk: Risk, attacker: Attacker) -> str:
    about, who = QUESTIONS[risk.risk], ATTACKERS[attacker]
    if risk.status == "bounded":
        assert risk.bound is not None
        return _proved(risk.risk, risk.bound, who)
    if risk.status == "inconclusive":
        return f"{about} could not be judged: {risk.reason}."
    if risk.status == "not shown":
        return (
            f"Our attack as {who} did not learn {about.lower()}, and no proof within your limit "
            "rules that out."
        )
    if risk.risk == "make-up":
        return _make_up(run, who)
    if not risk.scores:
        return f"{who.capitalize()} knows {about.lower()}: {risk.reason}."
    return found(risk.scores, who)


def _proved(risk: RiskName, bound: float, who: str) -> str:
    if risk == "make-up":
        return (
            f"It is proved that a yes-or-no guess by {who} about a site, which would be right half "
            f"the time, is right at most {coin_at_most(bound)} of the time. That is beyond what "
            "the other sites imply: what all sites have in common can be learned."
        )
    if risk == "labels":
        return (
            f"It is proved that a guess by {who} at a label, which would be right half the time, "
            f"is right at most {coin_at_most(bound)} of the time."
        )
    if risk == "membership":
        return (
            f"It is proved that a test by {who} finds at most {at_most(bound)} of the people who "
            "took part, if it wrongly accuses 1% of the others."
        )
    return (
        f"It is proved that a guess by {who} at a person's record, which would succeed 1% of the "
        f"time, succeeds at most {at_most(bound)} of the time."
    )


def coin_at_most(bits: float) -> str:
    """Return how often a yes-or-no guess can be right after a gain of so many bits."""
    return at_most(min(2**bits / 2, 1))


def _make_up(run: Run, who: str) -> str:
    leaks = [leak for leak in lasting(run) or run.leakage if leak.verdict == "leaks"]
    probed = [leak for leak in leaks if isinstance(leak, WholeRun)]
    checked = [leak for leak in probed if leak.share_error is not None]
    best = min(checked, key=lambda x: x.errors()[0] / (x.errors()[1] + 1e-9), default=None)
    if best and best.errors()[0] < _CLEARLY_LESS * best.errors()[1]:
        return (
            f"{who.capitalize()} can estimate each site's share of {best.property} to within "
            f"{100 * best.errors()[0]:.0f} points; from the labels alone, "
            f"{100 * best.errors()[1]:.0f}."
        )
    if not probed:
        return told_apart(leaks, "site that holds more than others of {}", "that holds less", who)
    worst = max(probed, key=lambda leak: leak.attack_accuracy)
    return (
        f"{who.capitalize()} can tell a site where half the people have {worst.property} from one "
        f"where none do, {worst.attack_accuracy:.0%} of the time; guessing is right 50% of the "
        "time."
    )


def told_apart(leaks: list[Leakage], one: str, other: str, who: str) -> str:
    """Read the AUC of the worst of these leaks."""
    worst = max(leaks, key=lambda leak: leak.auc - leak.label_only_auc)
    return (
        f"Shown one {one.format(worst.property)} and one {other}, {who} picks rightly "
        f"{worst.auc:.0%} of the time; from the labels alone, {worst.label_only_auc:.0%}."
    )


_FOUND = {
    "tpr_at_1%_fpr": (
        "{Who} finds {:.0%} of those who took part, while wrongly accusing 1% of the others."
    ),
    "exact_rows": "{Who} rebuilds {:.0%} of the records behind a message exactly.",
    "exact_images": "{Who} rebuilds {:.0%} of the images behind a message exactly.",
    "exact_signals": "{Who} rebuilds {:.0%} of the signals behind a message exactly.",
    "exact_texts": "{Who} rebuilds {:.0%} of the texts behind a message exactly.",
    "rebuilt_rows": "Over the run, {who} rebuilds {:.1%} of a site's records.",
    "cell_accuracy": ("{Who} gets {:.0%} of a record's values right; a blind guess gets {:.0%}."),
    "correlation": (
        "The signal that {who} rebuilds has a correlation of {:.2f} with the true one; a "
        "blind guess has {:.2f}."
    ),
    "token_f1": (
        "{Who}'s list of the words behind a message is {:.0%} right; a blind guess is {:.0%}."
    ),
    "label_accuracy": (
        "{Who} counts how many records behind a message have each label, and gets {:.0%} "
        "right; without the message, {:.0%}."
    ),
    "auc": (
        "Shown one who took part and one who did not, {who} picks rightly {:.0%} of the "
        "time; without the messages, {:.0%}."
    ),
}


def _by_plainness(scores: list[Score]) -> list[Score]:
    order = list(_FOUND)
    return sorted(scores, key=lambda x: order.index(x.metric) if x.metric in order else len(order))


def found(scores: list[Score], who: str) -> str:
    """Put the plainest of the scores that leak in words."""
    score = next(x for x in _by_plainness(scores) if x.verdict == "leaks")
    sentence = _FOUND.get(
        score.metric, "{Who}'s guess at a record is clearly closer to it than a blind guess."
    )
    return sentence.format(score.score, score.baseline, who=who, Who=who.capitalize())
