"""One secret's line in the result."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.metrics import roc_curve

from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.metrics.gain import (
    TESTS_PER_ATTRIBUTE,
    Contest,
    Dependence,
    Excess,
    Gain,
    delta_adv,
    excess_auc,
    gain,
    gain_at_even_odds,
)
from fedlpl.metrics.judge import judge, lack_of_power
from fedlpl.results.finding import Topic
from fedlpl.results.simulation import (
    EvenOdds,
    GroupScore,
    Leakage,
    Roc,
    RoundScore,
    TrialScores,
    Unscored,
)

MIN_TRIALS = 5  # for a value of the secret to be scored
_ROC_POINTS = 41


@dataclass(frozen=True)
class Secret:
    """The fields of a result that say what was asked."""

    attribute: str
    property: str
    model_input: bool
    game: str
    observer: str
    messages_per_trial: int = 1
    risk: Topic = "secret"


@dataclass(frozen=True)
class Trials:
    """Scores are [trial, value]: log probabilities, up to a constant for each trial."""

    truth: Ints
    scores: Floats
    label_scores: Floats
    learners: list[str]
    dependence: Dependence
    # What would help where the test has no power.
    more_trials: str = "use more data"
    apart_from_labels: str = "choose a secret that the labels say less about"


@dataclass(frozen=True)
class References:
    """What a run's gains are set against.

    Attributes:
        family: How many tests are made under its defense.
        of_messages: The bits that are proved of a secret of so many values, in so many messages.
        of_site: The same of a site's secret, over the whole run.
    """

    family: int = TESTS_PER_ATTRIBUTE
    utility_bits: float = 0.0
    of_messages: Callable[[int, int], float | None] = lambda values, messages: None
    of_site: Callable[[int], float | None] = lambda values: None

    def bound(self, risk: Topic, values: int, messages: int) -> float | None:
        """Return the bits that are proved of a secret, if any."""
        return self.of_site(values) if risk == "make-up" else self.of_messages(values, messages)


def too_few(secret: Secret, truth: Ints, remedy: str) -> Unscored | None:
    """Return the secret as unscored, unless two of its outcomes have trials enough."""
    if (np.bincount(truth) >= MIN_TRIALS).sum() >= 2:
        return None
    reason = f"its {len(truth)} trials do not hold {MIN_TRIALS} each of two outcomes; {remedy}"
    return Unscored(attribute=secret.attribute, about=secret.property, inconclusive_reason=reason)


def yes_or_no(log_odds: Floats) -> Floats:
    """Return [trial, (no, yes)]: the scores that these log odds amount to."""
    return np.column_stack([np.zeros(len(log_odds)), log_odds])


def leakage(secret: Secret, trials: Trials, against: References) -> Leakage:
    """Score the trials against the label-only attacker, and judge the finding."""
    found, excess, contests = _scored(trials, trials.scores, against.family)
    values = trials.scores.shape[1]
    leak = Leakage(
        **asdict(secret),
        values=values,
        trials=len(trials.truth),
        effective_trials=trials.dependence.effective,
        score=excess.auc,
        baseline=excess.label_only_auc,
        excess_interval=excess.interval,
        attack_accuracy=found.accuracy,
        label_only_accuracy=found.label_only_accuracy,
        fundamental_bits=found.fundamental_bits,
        gain_bits=found.bits,
        gain_interval=found.interval,
        gain_ceiling_bits=found.ceiling_bits,
        gain_bound_bits=against.bound(secret.risk, values, secret.messages_per_trial),
        delta_adv_bits=delta_adv(found.bits, against.utility_bits),
        learners=trials.learners,
        roc=_roc([(contest.truth, contest.scores) for contest in contests]),
        label_only_roc=_roc([(contest.truth, contest.label_scores) for contest in contests]),
        by_trial=_by_trial(trials),
        even_odds=_at_even_odds(trials, against.family),
    )
    best_gain, best_excess, _ = _scored(trials, np.eye(values)[trials.truth], against.family)
    perfect = best_gain.interval, best_excess.interval
    doubt = lack_of_power(leak, 1.0, perfect, trials.more_trials, trials.apart_from_labels)
    return judge(leak, doubt)


def round_score(number: int, trials: Trials) -> RoundScore:
    """Return a point on the curve of the leak against the rounds."""
    found, excess, _ = _scored(trials, trials.scores, 1)
    return RoundScore(round=number, auc=excess.auc, gain_bits=found.bits)


def _scored(trials: Trials, ours: Floats, family: int) -> tuple[Gain, Excess, list[Contest]]:
    truth, theirs = trials.truth, trials.label_scores
    found = gain(truth, ours.argmax(axis=1), theirs.argmax(axis=1), trials.dependence, family)
    many = ours.shape[1] > 2
    scored = np.flatnonzero(np.bincount(truth) >= MIN_TRIALS).tolist() if many else [1]
    contests = [Contest(truth == v, _log_odds(ours, v), _log_odds(theirs, v)) for v in scored]
    return found, excess_auc(contests, trials.dependence, family), contests


def _at_even_odds(trials: Trials, family: int) -> EvenOdds:
    values = np.flatnonzero(np.bincount(trials.truth) >= MIN_TRIALS)
    found = gain_at_even_odds(
        trials.truth, trials.scores, trials.label_scores, values, trials.dependence, family
    )
    return EvenOdds(
        gain_bits=found.bits, gain_interval=found.interval, gain_ceiling_bits=found.ceiling_bits
    )


def group_score(name: str, trials: Trials, size: int, groups: Ints | None) -> GroupScore:
    """How often the truth is in the likeliest group, or else in the `size` likeliest values."""

    def accuracy(scores: Floats) -> float:
        if groups is None:
            guesses = np.argsort(-scores, axis=1, kind="stable")[:, :size]
            return float((guesses == trials.truth[:, None]).any(axis=1).mean())
        chances = softmax(scores, axis=1) @ np.eye(groups.max() + 1)[groups]
        return float((chances.argmax(axis=1) == groups[trials.truth]).mean())

    return GroupScore(
        group=name,
        attack_accuracy=accuracy(trials.scores),
        label_only_accuracy=accuracy(trials.label_scores),
    )


def _by_trial(trials: Trials) -> TrialScores:
    def rounded(scores: Floats) -> list[float]:
        odds = _log_odds(scores, 1)
        if scores.shape[1] > 2:
            true = np.arange(scores.shape[1]) == trials.truth[:, None]
            odds = scores[true] - logsumexp(np.where(true, -np.inf, scores), axis=1)
        return [float(f"{each:.6g}") for each in np.nan_to_num(odds).clip(-1e30, 1e30)]

    return TrialScores(
        truth=trials.truth.tolist(),
        guess=trials.scores.argmax(axis=1).tolist(),
        label_only_guess=trials.label_scores.argmax(axis=1).tolist(),
        score=rounded(trials.scores),
        label_only_score=rounded(trials.label_scores),
    )


def _log_odds(scores: Floats, value: int) -> Floats:
    odds: Floats = scores[:, value] - logsumexp(np.delete(scores, value, axis=1), axis=1)
    return odds


def _roc(contests: list[tuple[Bools, Floats]]) -> Roc:
    """Points evenly spaced along the curve, which keeps its corner and keeps the file small."""
    along = np.linspace(0, 2, _ROC_POINTS)
    curves = [roc_curve(truth, scores)[:2] for truth, scores in contests]
    points = [
        [np.interp(along, false + true, rate) for rate in (false, true)] for false, true in curves
    ]
    false, true = np.average(points, axis=0, weights=[truth.sum() for truth, _ in contests])
    return Roc(
        false_positive_rate=false.round(4).tolist(), true_positive_rate=true.round(4).tolist()
    )
