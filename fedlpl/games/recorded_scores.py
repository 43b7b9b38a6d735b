"""Scores the guesses about an app's updates, as far as the truth allows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from fedlpl.attacks.property.inference import Estimates
from fedlpl.attacks.property.priors import LabelOnly, Population, Prior
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.games.recorded_probes import Staged
from fedlpl.metrics.gain import BatchTrials, Drawn, RecordTrials, the_better_way_round
from fedlpl.metrics.judge import CONTROL_AUC, judge
from fedlpl.metrics.leakage import References, Secret, Trials, leakage, too_few, yes_or_no
from fedlpl.results.simulation import ClientGuess, Leakage, Unscored
from fedlpl.training.batching import Batching

_MORE = "that takes a run with more clients"
_AHEAD = 0.1  # in AUC
_MAX_EXACT = 500  # records; the exact rule costs their square, and the normal law is close by then


@dataclass(frozen=True)
class ClientTrial:
    """A client's updates that were trained on the same `rows`, and the guesses about them."""

    client: int
    rows: Ints
    updates: int
    score: float
    share: float


def guesses(trials: Sequence[ClientTrial], holds: Bools, names: Sequence[str]) -> list[ClientGuess]:
    """Return one for each client, the likeliest holder first."""
    by_client: dict[int, list[ClientTrial]] = {}
    for trial in trials:
        by_client.setdefault(trial.client, []).append(trial)
    found = [
        ClientGuess(
            client=names[client],
            updates=sum(trial.updates for trial in own),
            score=float(np.mean([trial.score for trial in own])),
            share=float(holds[rows].mean()) if len(rows) else None,
            estimated_share=round(float(np.mean([trial.share for trial in own])), 4),
        )
        for client, own in by_client.items()
        for rows in [np.concatenate([trial.rows for trial in own])]
    ]
    return sorted(found, key=lambda guess: -guess.score)


def scored(
    secret: Secret,
    trials: Sequence[ClientTrial],
    above: Bools,
    label_odds: Floats,
    learners: list[str],
    against: References,
) -> Leakage | Unscored:
    """A client's trials may share records, so the interval takes clients as its units."""
    secrets = above.astype(np.int64)
    if unscored := too_few(secret, secrets, _MORE):
        return unscored
    ours, theirs = np.array([x.score for x in trials]), the_better_way_round(above, label_odds)
    places = {trial.client: place for place, trial in enumerate(trials)}
    units = RecordTrials(np.array([places[trial.client] for trial in trials]))
    leak = leakage(
        secret, Trials(secrets, yes_or_no(ours), yes_or_no(theirs), learners, units, _MORE), against
    )
    if leak.auc < max(CONTROL_AUC, leak.label_only_auc + _AHEAD):
        return leak
    why = f"the attacker is well ahead, but {len(places):,} clients are too few to rule out luck"
    return judge(leak, f"{why}; {_MORE}, or see the verdict of --probes")


def on_probes(
    secret: Secret, probes: Staged, holds: Bools, found: Estimates, against: References
) -> Leakage:
    """All have the same labels, and the attacker knows that half of them have the property."""
    truth = probes.secrets.astype(np.int64)
    drawn = BatchTrials(truth, [Drawn(rows, holds[rows]) for rows in probes.rows])
    ours, blind = yes_or_no(found.shares - np.median(found.shares)), np.zeros((len(truth), 2))
    remedy = "raise --probes" if drawn.effective > len(truth) / 2 else "bring more --data"
    return leakage(secret, Trials(truth, ours, blind, found.learners, drawn, remedy), against)


def label_only_odds(population: Population, index: int, labels: Ints) -> float:
    """Bayes' log odds that records with these labels hold more than the population's share."""
    size, counts = len(labels), np.bincount(labels, minlength=population.frequencies.shape[-1])
    if size <= _MAX_EXACT:
        return LabelOnly(Prior(), Batching(size), population).log_odds(0, index, counts)
    table = population.frequencies[0, index]
    rates = table[1] / np.maximum(table.sum(axis=0), 1e-300)
    threshold = np.floor(population.prevalence[index] * size) + 0.5
    margin = (counts @ rates - threshold) / np.sqrt(counts @ (rates * (1 - rates)) + 1e-9)
    return float(log_ndtr(margin) - log_ndtr(-margin))
