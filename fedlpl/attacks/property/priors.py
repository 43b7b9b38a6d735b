"""The public rules of the games. Who drew which secret is in `trace.truth`."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.errors import InputError

_MIN_ATTACKER_RECORDS = 4


@dataclass(frozen=True)
class Batching:
    """How a client draws records for one message."""

    size: int
    steps: int = 1
    poisson: bool = False

    def sizes(self, expected: list[int], rng: np.random.Generator) -> Ints:
        """[step, pool]: how many records each step takes from pools of unlimited size."""
        sizes = np.array([expected] * self.steps)
        return rng.poisson(sizes) if self.poisson else sizes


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
class Planted:
    """A coin decides whether a batch holds `share` of records with the property, or none."""

    share: float = 0.5
    name = "planted"

    def planted(self, batch_size: int) -> int:
        return math.floor(self.share * batch_size + 1e-9)

    def fits(self, holders: int, others: int, batch_size: int) -> bool:
        """Whether a client with these records can stage both outcomes."""
        return holders >= self.planted(batch_size) and others >= batch_size

    def joint(self, records: int, batching: Batching, local: float, overall: float) -> Floats:
        """log P(secret, m of a message's `records` records have the property), as [secret, m]."""
        table: Floats = np.full((2, records + 1), -np.inf)
        table[0, 0] = 0.0
        planted = self.planted(batching.size)
        if batching.poisson:
            table[1] = _log_binomial(records, planted / batching.size)
        else:
            table[1, planted * batching.steps] = 0.0
        table -= math.log(2)
        return table

    def shadow(
        self, batching: Batching, local: float, overall: float, rng: np.random.Generator
    ) -> tuple[bool, Ints]:
        """Play once: the secret, and each step's records [without, with] the property."""
        secret = bool(rng.integers(2))
        planted = self.planted(batching.size) * secret
        return secret, batching.sizes([batching.size - planted, planted], rng)

    def worth(self, holders: int, others: int, batch_size: int) -> float:
        """How many independent trials these records are worth to a linear attacker."""
        return 4 / (self.share**2 * batch_size * (1 / holders + 1 / others))


@dataclass(frozen=True)
class Natural:
    """Nothing is staged: does an ordinary batch hold more of the property than the population?"""

    name = "natural"

    def joint(self, records: int, batching: Batching, local: float, overall: float) -> Floats:
        """As `Planted.joint`; the property's rate is `local` at the client, `overall` in all."""
        holders = np.arange(records + 1)
        above = holders > overall * records
        return np.where([~above, above], _log_binomial(records, local), -np.inf)

    def shadow(
        self, batching: Batching, local: float, overall: float, rng: np.random.Generator
    ) -> tuple[bool, Ints]:
        totals = batching.sizes([batching.size], rng)[:, 0]
        holders = rng.binomial(totals, min(local, 1.0))
        secret = bool(holders.sum() > overall * totals.sum())
        return secret, np.stack([totals - holders, holders], axis=1)

    def worth(self, holders: int, others: int, batch_size: int) -> float:
        return holders + others


@dataclass(frozen=True)
class Holders(Natural):
    """Nothing is staged: does a client's data hold more of the property than the population?"""

    name = "holders"


@dataclass(frozen=True)
class Record:
    """One record's attribute, from its own activation or gradient."""

    name = "record"


BatchGame = Planted | Natural
Game = BatchGame | Record


def parse_window(spec: str, rounds: int) -> range:
    """
    >>> parse_window("100-200", 300)
    range(100, 201)
    """
    match = re.fullmatch(r"\s*(\d{1,9})\s*-\s*(\d{1,9})\s*", spec)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= rounds:
        raise InputError(f"--window is {spec!r}; write FIRST-LAST, within rounds 1 to {rounds}")
    return range(int(match[1]), int(match[2]) + 1)


def parse_game(spec: str, batch_size: int) -> Game:
    kind, colon, argument = spec.partition(":")
    unstaged: tuple[Game, ...] = Natural(), Holders(), Record()
    if found := [game for game in unstaged if game.name == spec]:
        return found[0]
    if kind != "planted":
        raise InputError(
            f"--game is {spec!r}; choose planted, planted:SHARE, natural, holders or record"
        )
    try:
        game = Planted(float(argument)) if colon else Planted()
    except ValueError:
        game = Planted(math.nan)
    if not 0 < game.share <= 1:
        raise InputError(f"--game {spec}: the share must be above 0 and at most 1")
    if game.planted(batch_size) < 1:
        raise InputError(
            f"--game {spec} plants no whole record in a batch of {batch_size}; "
            "raise --batch-size or the share, as in planted:1.0"
        )
    return game


def shortage(
    holds: Bools, game: Game, batch_size: int, clients: list[Ints], attacker: list[Ints]
) -> str | None:
    """Why there are too few records to play for this property, if there are."""
    counts = [(int(holds[rows].sum()), int((~holds[rows]).sum())) for rows in clients]
    if isinstance(game, Planted) and not any(game.fits(*count, batch_size) for count in counts):
        return (
            f"no client has the {game.planted(batch_size)} records with it and {batch_size} "
            "without that planting needs; lower --batch-size or --clients, or use --game natural"
        )
    if not all(map(sum, zip(*counts, strict=True))):
        return "the clients' records are all alike in it; choose a property that varies"
    fewest = min(min(holds[rows].sum(), (~holds[rows]).sum()) for rows in attacker)
    if fewest < _MIN_ATTACKER_RECORDS:
        return (
            f"half of the attacker's records hold only {fewest} of the rarer kind, and it needs "
            f"{_MIN_ATTACKER_RECORDS} to learn from; choose a commoner property"
        )
    return None
