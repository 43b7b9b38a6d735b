"""Who is looking: each observer cuts the server's view down to what it could see."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.defenses.base import ServerNoise, clipped
from fedlpl.defenses.projection import Projection
from fedlpl.sharing.view import RoundView
from fedlpl.training.step import Protocol
from fedlpl.training.virtual import Answers

ObserverName = Literal["server", "aggregate", "participant"]


@dataclass(frozen=True)
class Observer:
    """Who is looking: the server, one that gets only sums, or a participant.

    `own_client` is the attacker's, whose message it knows and takes out of a sum.
    """

    name: ObserverName = "server"
    own_client: int | None = None
    server_noise: ServerNoise | None = None  # only a participant looks after it is added
    shared_noise: float = 0.0  # of the other clients, as far as all made-up sums have the same

    @property
    def sees_sums(self) -> bool:
        """Whether it sees only the sum of a round's messages."""
        return self.name != "server"

    def other_clients(self, clients: int) -> int:
        """Return how many other clients' messages are summed with the victim's."""
        if not self.sees_sums:
            return 0
        return max(clients - (1 if self.own_client is None else 2), 0)

    def seen_noise(self, message_noise: float, other_clients: float) -> float:
        """Return the deviation on each coordinate of what it sees, from that on one message."""
        added = self.server_noise.deviation if self.server_noise else 0.0
        return math.hypot(message_noise * math.sqrt(1 + other_clients), added)

    def see(self, view: RoundView, protocol: Protocol) -> RoundView:
        """Return what it sees of a round, in units of a gradient whatever was shared."""
        messages = view.messages if protocol.scale == 1 else view.messages / protocol.scale
        if not self.sees_sums:
            return replace(view, messages=messages)
        if self.name == "participant":
            # It knows the server's optimizer, and is granted that it can undo its step.
            average = view.next_weights if view.average is None else view.average
            total = (view.weights - average) * (len(view.clients) / protocol.step_size)
        else:
            total = view.weighted(messages, list(range(len(messages)))).sum(dim=0)
        if self.own_client is not None:
            own_row = [view.clients.index(self.own_client)]
            total = total - view.weighted(self.as_summed(messages[own_row]), own_row)[0]
        others = tuple(client for client in view.clients if client != self.own_client)
        return replace(
            view, clients=others, messages=total[None], moved_statistics=None, shares=None
        )

    def in_sum(
        self,
        answers: Answers,
        view: RoundView,
        rng: np.random.Generator,
        in_place_of: Ints | None = None,
        scale: float = 1.0,
    ) -> Answers:
        """Return shadows' or probes' answers as it sees them: each in a round's sum, if need be.

        Args:
            answers: Each replaces one client's message, in a sum of its own.
            view: The round as this observer sees it; or, with `in_place_of`, as the server does.
            rng: For the noise of each sum.
            in_place_of: The client that each replaces. By default, an average one.
            scale: The size of the server's messages over that of the gradients in them.
        """
        if not self.sees_sums:
            return answers
        replacements = self.as_summed(answers.messages)
        if in_place_of is None:
            others = max(len(view.clients) - 1, 0)
            sums = replacements + answers.alike(view.messages[:1]) * (others / (others + 1))
        else:
            real = answers.alike(self.as_summed(view.messages / scale))
            rows = [row for row, client in enumerate(view.clients) if client != self.own_client]
            places = [view.clients.index(client) for client in in_place_of]
            total = view.weighted(real[rows], rows).sum(dim=0)
            sums = total + view.weighted(replacements - real[places], places)
        sums = self._renoised(sums, rng, answers.lens)
        return answers._replace(messages=sums, moved_statistics=None)

    def _renoised(
        self, sums: Tensor, rng: np.random.Generator, projection: Projection | None = None
    ) -> Tensor:
        """Give each made-up sum noise of its own. What they all share would hide nothing."""
        server = self.server_noise.deviation if self.server_noise else 0
        if not (deviation := math.hypot(server, self.shared_noise)):
            return sums
        generator = torch.Generator(sums.device).manual_seed(int(rng.integers(2**62)))
        if projection:
            return sums + projection.noise(len(sums), deviation, generator)
        return torch.empty_like(sums).normal_(0, deviation, generator=generator).add_(sums)

    def as_summed(self, messages: Tensor) -> Tensor:
        """Return what the server makes of messages before it adds them up."""
        return clipped(messages, self.server_noise.clip) if self.server_noise else messages
