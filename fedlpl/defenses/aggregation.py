"""Defenses of a round's sum: secure aggregation, central DP and distributed DP.

The secure sum is ideal and the noise is real-valued. A deployment needs cryptography and discrete
noise.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from scipy.special import bdtr
from torch import Tensor

from fedlpl.defenses.base import (
    Delta,
    Epsilon,
    Gain,
    MessageDefense,
    Norm,
    ServerDefense,
    ServerNoise,
    TurnRules,
    clipped,
    clipped_projected,
    unequal_weights,
)
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.proofs import Privacy, guarantee, proof_of_sums
from fedlpl.defenses.turn import State
from fedlpl.theory import gaussian

_DEFAULT_EPSILON = 1.0
_ABANDONED = 0.01  # the share of rounds that the default `honest` gives up


class SecureAggregation(ServerDefense):
    """Secure aggregation: the server sees only the sum of the messages. No cryptography is run."""

    hides_single_messages = True

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.per_record:
            yield (
                f"--game {plan.game} needs to tell one sender's message from another's, which a "
                "sum cannot; share gradients or updates, with --game planted or natural"
            )
        elif plan.by_sender and plan.senders == plan.clients:
            yield (
                f"--game {plan.game} needs to tell one sender's message from another's, which sums "
                "of the same clients cannot; add --clients-per-round, or use --game planted"
            )
        if plan.senders < 2:
            flag = "--clients" if plan.clients < 2 else "--clients-per-round"
            yield f"the sum of one client is its message; raise {flag}"


class CentralDp(ServerDefense):
    """The server clips and noises messages that it has already seen, so it is not itself bound.

    This runs Flower's `DifferentialPrivacyServerSideFixedClipping`.

    Attributes:
        epsilon: The budget for replacing all of one client's data, over the whole run.
        clip: The L2 norm of a message. Flower is given this times the learning rate.
    """

    usual_strengths = "epsilon=32/8/2"
    gaussian = True

    epsilon: Epsilon = 8.0
    delta: Delta = 1e-5
    clip: Norm = 0.1

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.sharing.activations:
            yield "it noises an average, and activations are not averaged; use ldp instead"
        yield from unequal_weights(plan)

    def server_noise(self, plan: Plan) -> ServerNoise:
        # Who takes part is public, so a neighbor has other data in one client's place. That moves
        # the sum by up to twice the clipping norm, in each of that client's rounds.
        each_round = gaussian.separation_for(self.epsilon, self.delta) / math.sqrt(plan.turns)
        return ServerNoise(self.clip, multiplier=2 / each_round, clients=plan.clients)

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        stated = guarantee("client", self.epsilon, self.delta, binds_server=False)
        proof = proof_of_sums(stated, each_round=2 / self.server_noise(plan).multiplier)
        return Privacy([proof], [f"each client's raw {plan.sharing.share}"])


class SharedNoise(SecureAggregation):
    """A secure sum to which each client adds a part of the noise.

    Attributes:
        honest: The number of clients whose noise together keeps the guarantee. A round with fewer
            is abandoned. By default it is all who are asked, less the attacker's own; with
            `--drop-out`, as many as stay in 99% of rounds.
        turns: The most rounds that one client takes part in. Clients are asked in shuffled passes,
            so by default it is rounds × clients a round / clients, rounded up.
    """

    honest: Annotated[int, Field(ge=1)] | None = None
    turns: Annotated[int, Field(ge=1)] | None = None

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.sharing.activations:
            yield "it noises a sum, and activations are not summed; use ldp instead"
            return
        yield from super().problems(plan)
        yield from unequal_weights(plan)
        if self.honest and self.honest > (most := _honest_asked(plan)):
            yield (
                f"honest is {self.honest:,}, but a round has at most {most:,} honest clients; "
                "lower it, or raise --clients-per-round"
            )
        elif self.honest and _too_few(self.honest, plan) ** plan.rounds > _ABANDONED:
            yield (
                f"under --drop-out {plan.drop_out:g}, hardly a round keeps {self.honest:,} honest "
                "clients, and the others are abandoned; lower honest, or leave it out"
            )
        if self.turns and self.turns < (needed := _turns_needed(plan)):
            yield (
                f"turns is {self.turns:,}, but each client needs {needed:,} to fill the rounds; "
                "raise it, or lower --rounds"
            )

    def calibrated(self, plan: Plan) -> Self:
        likely = (h for h in range(_honest_asked(plan), 1, -1) if _too_few(h, plan) <= _ABANDONED)
        filled = {
            "honest": self.honest or next(likely, 1),
            "turns": self.turns or _turns_needed(plan),
        }
        return self.model_copy(update=filled)

    def turn_rules(self) -> TurnRules:
        assert self.turns and self.honest, "it must be calibrated first"  # noqa: PT018
        return TurnRules(self.turns, self.honest)


class DistributedDp(SharedNoise, MessageDefense):
    """Each client clips its message and adds a part of the noise, under secure aggregation.

    Attributes:
        epsilon: The budget for all of one client's data over the whole run. By default, 1.
        gain: The same budget in bits, about any yes-or-no secret of a client.
        clip: The L2 norm to which a message is clipped.
    """

    usual_strengths = "epsilon=8/2/1"
    gaussian = True

    epsilon: Epsilon | None = None
    gain: Gain | None = None
    delta: Delta = 1e-5
    clip: Norm = 0.1

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        if self.epsilon is not None and self.gain is not None:
            raise ValueError("gain decides epsilon, so give only one of the two")
        return self

    @property
    def claimed_epsilon(self) -> float:
        if self.gain is None:
            return self.epsilon or _DEFAULT_EPSILON
        return gaussian.epsilon_at(self.delta, gaussian.separation_for_gain(self.gain))

    @property
    def separation(self) -> float:
        """Gaussian DP's μ over the run. The server picks the clients, so sampling earns nothing."""
        if self.gain is None:
            return gaussian.separation_for(self.claimed_epsilon, self.delta)
        return gaussian.separation_for_gain(self.gain) * (1 - 1e-9)  # or rounding could pass it

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        noise = messages.new_empty(messages.shape).normal_(0, self._deviation, generator=generator)
        return noise.add_(self.expected(messages))

    def protect_projected(
        self, projection: Projection, messages: Tensor, generator: torch.Generator, draws: int = 1
    ) -> Tensor:
        noise = projection.noise(len(messages), self._deviation / math.sqrt(draws), generator)
        return noise + clipped_projected(projection, messages, self.clip)

    def expected(self, messages: Tensor) -> Tensor:
        return clipped(messages, self.clip)

    def message_noise(self, plan: Plan) -> float:
        return self._deviation

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        stated = guarantee("client", self.claimed_epsilon, self.delta)
        return Privacy([proof_of_sums(stated, self._each_turn)])

    @property
    def _each_turn(self) -> float:
        return self.separation / math.sqrt(self.turn_rules().most)

    @property
    def _deviation(self) -> float:
        # Other data in one client's place moves the sum by up to twice the clipping norm.
        return 2 * self.clip / (self._each_turn * math.sqrt(self.turn_rules().fewest))


def _honest_asked(plan: Plan) -> int:
    return (plan.asked or plan.clients) - plan.dishonest


def _too_few(honest: int, plan: Plan) -> float:
    """Return the chance that fewer stay in a round."""
    return float(bdtr(honest - 1, _honest_asked(plan), 1 - plan.drop_out))


def _turns_needed(plan: Plan) -> int:
    return math.ceil(plan.rounds * _honest_asked(plan) / max(plan.clients - plan.dishonest, 1))
