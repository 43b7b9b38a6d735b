"""The leak of a whole run, computed where Gaussian noise dominates the messages.

With D the difference between two kinds of client's mean message, and s the deviation of the noise
on each coordinate, each turn adds |D|² / s² to the squared separation d'² of the best linear
attacker. That leaves out the spread between batches, so it is a ceiling for such attackers, and no
proof.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import ndtr
from scipy.stats import t as student

from fedlpl.attacks.threat_model import Knowledge
from fedlpl.common.arrays import Bools, Ints
from fedlpl.common.state import Stateful
from fedlpl.core import Source
from fedlpl.defenses.chain import Chain
from fedlpl.metrics.gain import CONFIDENCE
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.theory import gaussian
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import VirtualClients

_EVERY = 5  # rounds at least; D changes slowly
_MIN_ROUNDS, _USUAL_ROUNDS = 3, 20


class ComputedLeak(Stateful):
    """One secret's probes, which answer some of the `rounds` with the noise left out.

    Probe i holds `rows[i]`, has the property if `secrets[i]`, and takes batches like those of a
    client with `sizes[i]` records. `holds` says which of all the rows have it.
    """

    STATE = ("_squares", "_dominated")

    def __init__(
        self,
        source: Source,
        holds: Bools,
        rows: Sequence[Ints],
        sizes: Sequence[int],
        secrets: Bools,
        rounds: Sequence[int],
    ) -> None:
        self._source, self._known, self._secrets = source, source.knowledge, secrets
        self._contrast = np.array([holds[own].mean() for own in rows])[secrets].mean()
        every = max(_EVERY, int(len(rounds) / _USUAL_ROUNDS / source.knowledge.effort))
        self._rounds = frozenset(rounds[every // 2 :: every])
        self._squares: list[float] = []  # |D|² / s², for each round so far
        self._dominated = len(self._rounds) >= _MIN_ROUNDS
        known, clipping = self._known, self._known.protocol.defense.on_gradient
        quiet = (
            Chain((clipping.model_copy(update={"noise": 0.0, "larger_sites": ()}),))
            if clipping
            else Chain()
        )
        trainer = Trainer(replace(known.protocol, defense=quiet), known.device)
        records = source.truth.data.records
        self._clients = VirtualClients(trainer, records, known.classes, known.batching, rows, sizes)

    def observe(self, view: RoundView) -> None:
        """Take one round's term, if it is one of those that are looked at."""
        if not self._dominated or view.number not in self._rounds:
            return
        observer, defense = self._known.observer, self._known.protocol.defense
        others = observer.other_clients(len(view.clients))
        variance = observer.seen_noise(defense.message_noise(self._known.plan), others) ** 2
        squared_gap, spread = self._gap_and_spread(view)
        # An attacker could read how batches vary, unless the noise on any one line hides all of it.
        self._dominated = spread <= variance
        if self._dominated:
            self._squares.append(squared_gap / variance)

    def fields(self) -> dict[str, float]:
        """Return what a result says of it, if anything."""
        if not self._dominated or len(self._squares) < _MIN_ROUNDS:
            return {}
        plan, squares = self._known.plan, np.array(self._squares)
        mean = max(squares.mean(), 0.0)
        separation = math.sqrt(plan.rounds * plan.senders / plan.clients * mean)
        # A limit is held to the worst case: the site with the most turns, the property in all its
        # records or in none, and an unlucky sample.
        site = self._source.bounds.site_footprint
        turns = site.overlap if self._known.observer.sees_sums else site.messages
        # The rounds are evenly apart, so a slow drift of D is no error of their mean.
        error = math.sqrt(np.square(np.diff(squares)).mean() / 2 / len(squares))
        most = mean + student.ppf(CONFIDENCE, len(squares) - 1) * error
        return {
            "computed_auc": float(ndtr(separation / math.sqrt(2))),
            "computed_gain_bits": gaussian.gain_bound_bits(
                math.sqrt(turns * most) / self._contrast
            ),
        }

    def _gap_and_spread(self, view: RoundView) -> tuple[float, float]:
        """Return |D|² without bias, and the larger total variance of one kind's messages."""
        known = self._known
        rng = numpy_rng(known.seed, "computed leak", view.number)
        kinds = torch.from_numpy(np.stack([self._secrets, ~self._secrets])).to(view.weights)
        sums, squares = view.weights.new_zeros((2, len(view.weights))), view.weights.new_zeros(2)
        for answers in self._clients.answers(view, np.arange(len(self._secrets)), rng):
            messages = known.observer.as_summed(known.protocol.defense.expected(answers.messages))
            own = kinds[:, answers.who.tolist()]
            sums += own @ messages
            squares += own @ messages.square().sum(dim=1)
        counts = kinds.sum(dim=1)
        means = sums / counts[:, None]
        spreads = (squares - counts * means.square().sum(dim=1)) / (counts - 1)
        gap = (means[0] - means[1]).square().sum() - (spreads / counts).sum()
        return float(gap), float(spreads.max())


def is_gaussian(known: Knowledge) -> bool:
    """Say whether the observer gets a plain message and known Gaussian noise, and nothing else."""
    protocol, plan = known.protocol, known.plan
    links = [*protocol.defense.on_message, *filter(None, [protocol.defense.on_gradient])]
    if len(links) + bool(known.observer.server_noise) != 1 or protocol.defense.on_loss:
        return False
    if plan.optimizer or plan.by_size or plan.sharing.activations or protocol.state_shapes_messages:
        return False
    return all(link.gaussian and link.is_built_in for link in links)
