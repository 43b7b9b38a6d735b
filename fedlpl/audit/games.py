"""Pairs of neighboring inputs, and the real code that each kind of defense runs on them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.defenses.base import ServerNoise, TurnRules
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.custom import checked_protect
from fedlpl.defenses.shared_dp_sgd import SharedDpSgd
from fedlpl.defenses.turn import Step
from fedlpl.federation.flower_dp import noised_averages
from fedlpl.models.network import Network, Records, seeded
from fedlpl.runtime.devices import CPU
from fedlpl.runtime.randomness import integer_seed, torch_rng
from fedlpl.sharing.ways import Gradients
from fedlpl.training.step import Protocol, Trainer

_HUGE = 1e9  # far beyond any clipping norm, and its square still fits single precision
_SMALL = 1e-3
_ORDINARY_RECORDS = 3
_RECORDS_OF_A_PERSON = 5
_RECORD_WIDTH = 4

# Gives [trial, coordinate]: that many independent outputs for one fixed input.
Release = Callable[[int, np.random.Generator], Tensor]


@dataclass(frozen=True)
class CanaryGame:
    """Two neighboring inputs, each with a way to release it.

    `direction` is how the first input differs from the second.
    """

    canary: str
    sides: tuple[Release, Release]
    direction: Tensor


def message_games(defense: Chain, size: int, device: torch.device, alone: bool) -> list[CanaryGame]:
    """Return a game for each canary message, against a defense on one message.

    `alone` calls `protect` for one row at a time, as a client does with a gradient.

    That is slower, but only it shows noise that starts afresh from the same seed in every call.
    """

    def release(message: Tensor, trials: int, rng: np.random.Generator) -> Tensor:
        calls, rows = (trials, 1) if alone else (1, trials)
        return torch.cat(
            [
                checked_protect(defense, message.repeat(rows, 1), _fresh(rng, device))
                for _ in range(calls)
            ]
        )

    suffix = ", one message a call" if alone else ""
    return [
        CanaryGame(canary + suffix, (partial(release, one), partial(release, other)), one - other)
        for canary, one, other in _canaries(size, device)
    ]


def average_games(noise: ServerNoise, size: int) -> list[CanaryGame]:
    """Return the game against noise that the server adds.

    One client sends the canary and the others nothing; only the new model is seen.
    """

    def release(message: Tensor, trials: int, rng: np.random.Generator) -> Tensor:
        updates = torch.zeros(trials, noise.clients, size)
        updates[:, 0] = message
        return noised_averages(noise, updates, int(rng.integers(2**32)))

    canary, one, other = next(_canaries(size, CPU))  # Flower adds this noise, in NumPy
    return [CanaryGame(canary, (partial(release, one), partial(release, other)), one - other)]


def sum_games(
    defense: Chain, rules: TurnRules, size: int, device: torch.device
) -> list[CanaryGame]:
    """Return the games against noise that clients add under a secure sum.

    One client sends the canary in all its turns, and the fewest honest others send nothing.

    The attacker gets the total of those rounds' sums, which loses nothing if the noise is Gaussian.
    """

    def release(message: Tensor, trials: int, rng: np.random.Generator) -> Tensor:
        rows = message.new_zeros(rules.fewest, rules.most, size)
        rows[0] = message
        sent = (
            checked_protect(defense, rows.flatten(0, 1).clone(), _fresh(rng, device))
            for _ in range(trials)
        )
        return torch.stack([messages.sum(dim=0) for messages in sent])

    return [
        CanaryGame(canary, (partial(release, one), partial(release, other)), one - other)
        for canary, one, other in itertools.islice(_canaries(size, device), 2)
    ]


def record_games(defense: Chain, seed: int, device: torch.device) -> list[CanaryGame]:
    """Return the game against DP-SGD.

    One step of a small network on a few records, with and without one more record or person.
    Where sites share the noise, the attacker gets the sum of those whose noise is counted on.
    """
    model = seeded(_small_network, integer_seed(seed, "audit model"))
    network = Network(model, device)
    trainer = Trainer(Protocol(model, defense, Gradients(), learning_rate=1.0), device)
    inputs = torch.randn(
        1 + _ORDINARY_RECORDS, _RECORD_WIDTH, generator=torch_rng(seed, "audit records")
    )
    inputs[0] = _HUGE * inputs[0].abs()
    # The label that the network gets wrong, or else the canary's gradient would vanish.
    labels = model(inputs).argmin(dim=1)
    by_person = defense.on_gradient and defense.on_gradient.by_person
    copies = _RECORDS_OF_A_PERSON if by_person else 1
    people = torch.tensor([[0, copies], *([row, 1] for row in range(1, len(inputs)))])
    records = Records(inputs, labels, people=people).take(np.arange(len(inputs)), device)
    others = np.arange(1, len(inputs))

    def release(batch: Records, trials: int, rng: np.random.Generator) -> Tensor:
        def sent(held: Records) -> Tensor:
            step = Step(_ORDINARY_RECORDS, 1.0, _fresh(rng, device), {})
            return trainer.message(network.weights, [held], step)

        sites = [batch, *[absent] * (sharers - 1)]
        return torch.stack([torch.stack([*map(sent, sites)]).sum(dim=0) for _ in range(trials)])

    sharers = link.sharers if isinstance(link := defense.on_gradient, SharedDpSgd) else 1
    present, absent = records.subset(np.append([0] * copies, others)), records.subset(others)
    direction = network.gradient(network.loss(records.subset(np.array([0]))))
    canary = "a batch with a record whose gradient is huge, against the batch without it"
    if by_person:
        canary = f"a batch with a person who has {copies} huge gradients, against one without them"
    return [CanaryGame(canary, (partial(release, present), partial(release, absent)), direction)]


def _canaries(size: int, device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    # Spread over every coordinate, it outgrows any clipping of parts, or in the wrong norm.
    spread = (1 - 2 * (torch.arange(size, device=device) % 2)) / math.sqrt(size)
    # On one axis, it reaches the corner of an L1 ball.
    axis = (torch.arange(size, device=device) == 0).float()
    yield "a huge vector against its negative", _HUGE * spread, -_HUGE * spread
    yield "a huge first coordinate against its negative", _HUGE * axis, -_HUGE * axis
    yield "a huge vector against zero", _HUGE * spread, torch.zeros_like(spread)
    yield "a small vector against its negative", _SMALL * spread, -_SMALL * spread


def _small_network() -> nn.Sequential:
    # With no nonlinearity to saturate or die, every layer's gradient grows with the canary.
    return nn.Sequential(nn.Linear(_RECORD_WIDTH, _RECORD_WIDTH), nn.Linear(_RECORD_WIDTH, 2))


def _fresh(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """A client, too, gets a newly seeded generator for every message."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**32)))
