"""Turns the guesses about an app's updates into scores, as far as the truth allows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from fedlpl.attacks.property.knowledge import Population
from fedlpl.attacks.property.label_only import LabelOnly
from fedlpl.attacks.property.priors import Batching, Natural
from fedlpl.common.arrays import Floats, Ints
from fedlpl.metrics.dependence import RecordTrials
from fedlpl.metrics.gain import the_better_way_round
from fedlpl.metrics.leakage import References, Secret, Trials, leakage, too_few, yes_or_no
from fedlpl.results.simulation import ClientGuess, Leakage, RankedClient, Ranking, Sought, Unscored
from fedlpl.sources.app.data import Truth

_MAX_EXACT = 500  # records; the exact rule costs their square, and the normal law is close by then


@dataclass(frozen=True)
class Update:
    node: int
    round: int
    size: int


@dataclass(frozen=True)
class Trial:
    """Updates that were trained on the same records, and the attacker's score for them."""

    key: tuple[int, int]
    updates: int
    score: float


def trials_of(updates: Sequence[Update], log_odds: Floats, by_round: bool) -> list[Trial]:
    """The population is the clients together, so "more than it" is "above their average".

    Centering also takes out whatever the shadows get wrong about all clients alike.
    """
    centered = log_odds - np.average(log_odds, weights=[update.size for update in updates])
    scores: dict[tuple[int, int], list[float]] = {}
    for update, score in zip(updates, centered, strict=True):
        scores.setdefault((update.node, update.round * by_round), []).append(score)
    return [Trial(key, len(own), float(np.mean(own))) for key, own in scores.items()]


def guesses(
    trials: Sequence[Trial], names: dict[int, int], truth: Truth | None, index: int
) -> list[ClientGuess]:
    """One for each client, the likeliest holder first."""
    by_node: dict[int, list[Trial]] = {}
    for trial in trials:
        by_node.setdefault(trial.key[0], []).append(trial)
    found = []
    for node, own in by_node.items():
        rows = np.concatenate([truth.rows[trial.key] for trial in own]) if truth else None
        found.append(
            ClientGuess(
                client=str(names[node]),
                updates=sum(trial.updates for trial in own),
                score=float(np.mean([trial.score for trial in own])),
                share=float(truth.holds[index, rows].mean()) if truth else None,
            )
        )
    return sorted(found, key=lambda guess: -guess.score)


def ranking(
    sought: Sought, names: dict[int, int], truth: Truth, population: Population, index: int
) -> Ranking:
    """For clients whose records are the same in every round."""
    rows = {str(name): truth.rows.get((node, 0)) for node, name in names.items()}
    clients = [
        RankedClient(
            client=int(guess.client),
            share=guess.share or 0.0,
            score=guess.score,
            label_only_score=label_only_odds(population, index, truth.labels[rows[guess.client]]),
        )
        for guess in sought.guesses
    ]
    return Ranking(
        property=sought.property, population_share=sought.population_share, clients=clients
    )


def scored(
    secret: Secret,
    trials: Sequence[Trial],
    learners: list[str],
    truth: Truth,
    population: Population,
    index: int,
    against: References,
) -> Leakage | Unscored:
    """A client's trials may share records, so the interval takes clients as its units."""
    rows = [truth.rows[trial.key] for trial in trials]
    above = (
        np.array([truth.holds[index, own].mean() for own in rows]) > population.prevalence[index]
    )
    secrets = above.astype(np.int64)
    if unscored := too_few(secret, secrets, "that takes a run with more clients"):
        return unscored
    ours = np.array([trial.score for trial in trials])
    theirs = np.array([label_only_odds(population, index, truth.labels[own]) for own in rows])
    theirs = the_better_way_round(above, theirs)
    nodes = {node: unit for unit, (node, _) in enumerate(trial.key for trial in trials)}
    units = RecordTrials(np.array([nodes[trial.key[0]] for trial in trials]))
    return leakage(
        secret, Trials(secrets, yes_or_no(ours), yes_or_no(theirs), learners, units), against
    )


def label_only_odds(population: Population, index: int, labels: Ints) -> float:
    """Bayes' log odds that records with these labels hold more than the population's share."""
    size, counts = len(labels), np.bincount(labels, minlength=population.frequencies.shape[-1])
    if size <= _MAX_EXACT:
        return LabelOnly(Natural(), Batching(size), population).log_odds(0, index, counts)
    table = population.frequencies[0, index]
    rates = table[1] / np.maximum(table.sum(axis=0), 1e-300)
    threshold = np.floor(population.prevalence[index] * size) + 0.5
    margin = (counts @ rates - threshold) / np.sqrt(counts @ (rates * (1 - rates)) + 1e-9)
    return float(log_ndtr(margin) - log_ndtr(-margin))
