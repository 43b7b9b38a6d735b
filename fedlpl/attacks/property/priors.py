"""The public rules by which a batch's secret is drawn. Who drew which is the game's to know."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from fedlpl.common.arrays import Floats, Ints
from fedlpl.training.batching import Batching

_CONCENTRATION = 6.0  # of a shadow's share: a third, say, give or take 0.18


@lru_cache(maxsize=256)
def log_binomials(count: int) -> Floats:
    """The ways to pick each number of things out of `count`."""
    picked = np.arange(count + 1)
    values: Floats = gammaln(count + 1) - gammaln(picked + 1) - gammaln(count - picked + 1)
    return values


def _log_binomial(trials: int, chance: float) -> Floats:
    """For each number of successes. `scipy.stats` would take every worker a second to import."""
    won, chance = np.arange(trials + 1), min(chance, 1.0)
    table: Floats = log_binomials(trials) + xlogy(won, chance) + xlog1py(trials - won, -chance)
    return table


@dataclass(frozen=True)
class Prior:
    """Nothing is staged: does an ordinary batch hold more of the property than the population?"""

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
class SkewedPrior(Prior):
    """Clients of these `sizes` differ widely in their shares, which teaches a learner the most."""

    sizes: tuple[int, ...] = ()

    def joint(self, records: int, batching: Batching, local: float, overall: float) -> Floats:
        from scipy.stats import betabinom

        holders = np.arange(records + 1)
        above = holders > overall * records
        return np.where([~above, above], betabinom.logpmf(holders, records, *_beta(local)), -np.inf)

    def shadow(
        self, batching: Batching, local: float, overall: float, rng: np.random.Generator
    ) -> tuple[bool, Ints]:
        size = int(rng.choice(self.sizes))
        holders = int(rng.binomial(size, rng.beta(*_beta(local))))
        return bool(holders > overall * size), np.array([[size - holders, holders]])


def _beta(share: float) -> tuple[float, float]:
    share = min(max(share, 1e-3), 1 - 1e-3)
    return _CONCENTRATION * share, _CONCENTRATION * (1 - share)


@dataclass(frozen=True)
class PlantedPrior(Prior):
    """A coin decides whether a batch holds `share` of records with the property, or none."""

    share: float = 0.5

    def planted(self, batch_size: int) -> int:
        return math.floor(self.share * batch_size + 1e-9)

    def fits(self, holders: int, others: int, batch_size: int) -> bool:
        """Whether a client with these records can stage both outcomes."""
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
        planted = self.planted(batching.size) * secret
        return secret, batching.sizes([batching.size - planted, planted], rng)

    def worth(self, holders: int, others: int, batch_size: int) -> float:
        return 4 / (self.share**2 * batch_size * (1 / holders + 1 / others))
