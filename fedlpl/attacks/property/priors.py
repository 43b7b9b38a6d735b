"""The public rules by which a batch's secret is drawn, and what its labels alone then say of it.

Who drew which secret is the game's to know. Workers import this, so it stays light.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from fedlpl.common.arrays import Floats, Ints
from fedlpl.training.batching import Batching

CERTAIN = 30.0  # the log odds that stand for certainty
_MAX_TERMS_AT_ONCE = 2**14
_NEVER = 1e-9  # stands for a frequency of zero


@lru_cache(maxsize=256)
def log_binomials(count: int) -> Floats:
    """Return the log of the ways to pick each number of things out of `count`."""
    picked = np.arange(count + 1)
    values: Floats = gammaln(count + 1) - gammaln(picked + 1) - gammaln(count - picked + 1)
    return values


def _log_binomial(trials: int, chance: float) -> Floats:
    """Return its log chances. `scipy.stats` would take every worker a second to import."""
    won, chance = np.arange(trials + 1), min(chance, 1.0)
    table: Floats = log_binomials(trials) + xlogy(won, chance) + xlog1py(trials - won, -chance)
    return table


@dataclass(frozen=True)
class Population:
    """How labels and properties go together in the data that clients draw from.

    `frequencies` is [stratum, property, has it, label], and sums to one over the last two. Clients
    with identically distributed rows share one stratum. `players` gives, for each property, the
    stratum of every client that is asked about it.
    """

    frequencies: Floats
    stratum_of_client: Ints
    prevalence: Floats
    players: list[Ints]

    def pooled(self) -> tuple[Floats, Floats]:
        """Return, over all strata, each label's share and P(property | label) by property."""
        joint = self.frequencies.mean(axis=0)
        return joint[0].sum(axis=0), joint[:, 1] / joint.sum(axis=1).clip(min=1e-12)


@dataclass(frozen=True)
class Prior:
    """The rule by which a batch's secret is drawn.

    In this base nothing is staged: does a batch hold more of the property than the population?
    """

    def planted(self, batch_size: int) -> int:
        """Return how many records with the property a batch is given when its secret is yes."""
        return 0

    def joint(self, records: int, batching: Batching, local: float, overall: float) -> Floats:
        """Return log P(secret, m of `records` records have the property), as [secret, m].

        The property's rate is `local` at the client, and `overall` in the population.
        """
        holders = np.arange(records + 1)
        above = holders > overall * records
        return np.where([~above, above], _log_binomial(records, local), -np.inf)

    def shadow(
        self, batching: Batching, local: float, overall: float, rng: np.random.Generator
    ) -> tuple[bool, Ints]:
        """Play once: the secret, and each step's records [without, with] the property."""
        totals = batching.sizes([batching.size], rng)[:, 0]
        holders = rng.binomial(totals, min(local, 1.0))
        secret = bool(holders.sum() > overall * totals.sum())
        return secret, np.stack([totals - holders, holders], axis=1)

    def worth(self, holders: int, others: int, batch_size: int) -> float:
        """Return how many independent trials these records are worth to a linear attacker."""
        return holders + others


@dataclass(frozen=True)
class PlantedPrior(Prior):
    """The prior in which a coin decides whether a batch holds a `share` of a property, or none."""

    share: float = 0.5

    def planted(self, batch_size: int) -> int:
        return math.floor(self.share * batch_size + 1e-9)

    def fits(self, holders: int, others: int, batch_size: int) -> bool:
        """Say whether a client with these records can stage both outcomes."""
        return holders >= self.planted(batch_size) and others >= batch_size

    def joint(self, records: int, batching: Batching, local: float, overall: float) -> Floats:
        table: Floats = np.full((2, records + 1), -np.inf)
        table[0, 0] = 0.0
        planted = self.planted(batching.size)
        if batching.poisson:
            table[1] = _log_binomial(records, planted / batching.size)
        else:
            table[1, planted * (records // batching.size)] = 0.0
        table -= math.log(2)
        return table

    def shadow(
        self, batching: Batching, local: float, overall: float, rng: np.random.Generator
    ) -> tuple[bool, Ints]:
        secret = bool(rng.integers(2))
        planted = self.planted(batching.size) if secret else 0
        return secret, batching.sizes([batching.size - planted, planted], rng)

    def worth(self, holders: int, others: int, batch_size: int) -> float:
        return 4 / (self.share**2 * batch_size * (1 / holders + 1 / others))


class LabelOnly:
    """The best possible guess of a batch's secret from its label counts alone.

    It is Bayes' rule on the true frequencies, not a fitted model: a weak baseline would overstate
    every gain.
    """

    def __init__(self, prior: Prior, batching: Batching, population: Population) -> None:
        self._prior = prior
        self._batching = batching
        self._population = population
        self._known: dict[tuple[int, int, bytes], float] = {}

    def log_odds(self, stratum: int, index: int, label_counts: Ints) -> float:
        """Return the log odds that the secret of property `index` is yes."""
        key = stratum, index, label_counts.tobytes()
        if key not in self._known:
            self._known[key] = self._work_out(stratum, index, label_counts)
        return self._known[key]

    def _work_out(self, stratum: int, index: int, label_counts: Ints) -> float:
        table = self._population.frequencies[stratum, index]
        joint = self._prior.joint(
            int(label_counts.sum()),
            self._batching,
            float(table[1].sum()),
            float(self._population.prevalence[index]),
        )
        given = (table + _NEVER) / (table + _NEVER).sum(axis=1, keepdims=True)
        likelihood = _likelihood(label_counts, np.log(given[1] / given[0]))
        no, yes = np.logaddexp.reduce(joint + likelihood, axis=1)
        return round(float(np.clip(yes - no, -CERTAIN, CERTAIN)), 9)  # so that ties stay ties


def _likelihood(label_counts: Ints, log_ratios: Floats) -> Floats:
    """Return log P(labels | m records have the property) - log P(labels | none has), for each m.

    That is the mean, over the ways to pick the m records, of the product of their ratios.
    """
    total: Floats = np.zeros(1)
    for label in np.flatnonzero(label_counts):
        count = int(label_counts[label])
        total = _log_convolve(
            total, log_binomials(count) + log_ratios[label] * np.arange(count + 1)
        )
    return total - log_binomials(len(total) - 1)


def _log_convolve(first: Floats, second: Floats) -> Floats:
    short, long = sorted((first, second), key=len)
    result = np.full(len(short) + len(long) - 1, -np.inf)
    if len(short) * len(result) <= _MAX_TERMS_AT_ONCE:
        terms, shifts = np.full((len(short), len(result)), -np.inf), np.arange(len(short))[:, None]
        terms[shifts, shifts + np.arange(len(long))] = short[:, None] + long
        largest = terms.max(axis=0)
        result[:] = largest + np.log(np.exp(terms - largest).sum(axis=0))
        return result
    for shift, term in enumerate(short):
        window = result[shift : shift + len(long)]
        np.logaddexp(window, long + term, out=window)
    return result
