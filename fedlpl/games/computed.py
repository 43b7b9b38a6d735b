"""The leak of a whole run, computed where Gaussian noise dominates the messages.

With D the difference between two kinds of client's mean message, and s the deviation of the noise
on each coordinate, each turn adds |D|² / s² to the squared separation d'² of the best linear
attacker. That leaves out the spread between batches, so it is a ceiling for such attackers, and no
proof.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtr
from scipy.stats import t as student

from fedlpl.common.arrays import Floats
from fedlpl.common.state import Stateful
from fedlpl.defenses.chain import Chain
from fedlpl.federation.bounds import Bounds
from fedlpl.federation.job import Job
from fedlpl.games.probes import ProbeSet
from fedlpl.metrics.gain import CONFIDENCE
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.theory import gaussian
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import VirtualClients

_EVERY = 5  # rounds; D changes slowly
_MIN_ROUNDS = 3


class ComputedLeak(Stateful):
    """One set of probes, which answer some of the `rounds` with the noise left out.

    Probe i takes batches like those of a client with `sizes[i]` records.
    """

    STATE = ("_squares", "_dominated")

    def __init__(
        self, job: Job, probes: ProbeSet, sizes: Sequence[int], rounds: Sequence[int]
    ) -> None:
        self._job, self._probes = job, probes
        self._rounds = rounds[_EVERY // 2 :: _EVERY]
        self._squares: list[Floats] = []  # |D|² / s² of each secret, for each round so far
        self._dominated = _is_gaussian(job) and len(self._rounds) >= _MIN_ROUNDS
        if self._dominated:
            scenario, clipping = job.scenario, job.protocol.defense.on_gradient
            quiet = Chain((clipping.model_copy(update={"noise": 0.0}),)) if clipping else Chain()
            self._clients = VirtualClients(
                Trainer(replace(job.protocol, defense=quiet), scenario.device),
                scenario.records,
                len(scenario.labels.classes),
                job.schedule.batching,
                probes.rows,
                sizes,
            )

    def observe(self, view: RoundView) -> None:
        if not self._dominated or view.number not in self._rounds:
            return
        squared_gaps, spreads = self._gaps_and_spreads(view)
        variance = self._noise_variance(view)
        # An attacker could read how batches vary, unless the noise on any one line hides all of it.
        self._dominated = bool(spreads.max() <= variance)
        if self._dominated:
            self._squares.append(squared_gaps / variance)

    def fields(self, place: int) -> dict[str, float]:
        """Return what a result says of the secret at this place in the set, if anything."""
        if not self._dominated or len(self._squares) < _MIN_ROUNDS:
            return {}
        job, probes = self._job, self._probes
        squares = np.array(self._squares)[:, place]
        turns = job.plan.rounds * job.plan.senders / job.plan.clients
        separation = math.sqrt(turns * max(squares.mean(), 0.0))

        # A limit is held to the worst case: all of a site's records or none, and an unlucky sample.
        holds = job.scenario.holds[probes.properties[place]]
        shares = np.array([holds[rows].mean() for rows in probes.rows])
        contrast = shares[probes.secrets[:, place]].mean()
        error = squares.std(ddof=1) / math.sqrt(len(squares))
        most = max(squares.mean(), 0.0) + student.ppf(CONFIDENCE, len(squares) - 1) * error
        worst = math.sqrt(self._site_turns * most) / contrast
        return {
            "computed_auc": float(ndtr(separation / math.sqrt(2))),
            "computed_gain_bits": gaussian.gain_bound_bits(worst),
        }

    @cached_property
    def _site_turns(self) -> int:
        """How many turns of one client the largest site's messages are worth."""
        site = Bounds(self._job).site_footprint
        return site.overlap if self._job.observer.sees_sums else site.messages

    def _gaps_and_spreads(self, view: RoundView) -> tuple[Floats, Floats]:
        """Return each secret's |D|² without bias, and the total variance of one kind's messages."""
        job, secrets = self._job, self._probes.secrets
        rng = numpy_rng(job.scenario.study.seed, "computed leak", view.number)
        kinds = torch.from_numpy(np.stack([secrets.T, ~secrets.T])).to(view.weights)
        sums = view.weights.new_zeros((*kinds.shape[:2], len(view.weights)))
        squares = view.weights.new_zeros(kinds.shape[:2])
        for answers in self._clients.answers(view, np.arange(len(secrets)), rng):
            messages = job.observer.as_summed(job.protocol.defense.expected(answers.messages))
            own = kinds[:, :, answers.who.tolist()]
            sums += own @ messages
            squares += own @ messages.square().sum(dim=1)
        counts = kinds.sum(dim=2)
        means = sums / counts[:, :, None]
        spreads = (squares - counts * means.square().sum(dim=2)) / (counts - 1)
        gaps = (means[0] - means[1]).square().sum(dim=1) - (spreads / counts).sum(dim=0)
        return gaps.double().cpu().numpy(), spreads.double().cpu().numpy()

    def _noise_variance(self, view: RoundView) -> float:
        """On each coordinate of what the observer sees in this round."""
        observer, defense = self._job.observer, self._job.protocol.defense
        others = observer.other_clients(len(view.clients))
        return observer.seen_noise(defense.message_noise(self._job.plan), others) ** 2


def _is_gaussian(job: Job) -> bool:
    """Say whether the observer gets a plain message and known Gaussian noise, and nothing else."""
    protocol, plan = job.protocol, job.plan
    links = [*protocol.defense.on_message, *filter(None, [protocol.defense.on_gradient])]
    if len(links) + bool(job.observer.server_noise) != 1 or protocol.defense.on_loss:
        return False
    if plan.optimizer or plan.by_size or plan.sharing.activations or protocol.state_shapes_messages:
        return False
    return all(link.gaussian and link.is_built_in for link in links)
