"""Guesses at a batch that never see its message.

Optimal assignment flatters any guess more as the batch grows, so one of these is fitted to it.
"""

import torch
from torch import Tensor

from fedlpl.attacks.base import Guess
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.modalities.spaces import assignment

_PASSES = 6
_RECORDS_IN_A_PASS = 4096


def blind_guesses(known: MessageKnowledge, generator: torch.Generator) -> dict[str, Guess]:
    """Return guesses that see no message, by name. The random ones are drawn afresh."""
    space, auxiliary = known.space, known.once(_auxiliary)

    def drawn() -> Tensor:
        return torch.randint(
            len(auxiliary), [known.records], generator=generator, device=auxiliary.device
        )

    guesses = (
        known.once(_fixed)
        | {"other records": auxiliary[drawn()]}
        | space.recombined(auxiliary, drawn)
    )
    return {name: Guess(rows, space.commonness(rows, auxiliary)) for name, rows in guesses.items()}


def _auxiliary(known: MessageKnowledge) -> Tensor:
    return known.sample(known.space.blind_records).inputs


def _fixed(known: MessageKnowledge) -> dict[str, Tensor]:
    space, auxiliary = known.space, known.once(_auxiliary)
    fixed = {space.center_name: space.centers(auxiliary[None]).expand(known.records, *space.shape)}
    return fixed | ({"fitted batch": _fitted(known)} if known.records > 1 else {})


def _fitted(known: MessageKnowledge) -> Tensor:
    """In turn, pair it with batches of the attacker's own and center each record on its pairs."""
    space, auxiliary = known.space, known.once(_auxiliary)
    generator = known.generator("fitted batch")
    shape = max(4, min(_RECORDS_IN_A_PASS, len(auxiliary)) // known.records), known.records
    guess = auxiliary[torch.arange(known.records, device=auxiliary.device) % len(auxiliary)]
    for _ in range(_PASSES):
        batches = auxiliary[
            torch.randint(len(auxiliary), shape, generator=generator, device=auxiliary.device)
        ]
        costs = space.costs(guess, batches.flatten(0, 1)).split(known.records, dim=1)
        paired = [batch[assignment(cost)[1]] for batch, cost in zip(batches, costs, strict=True)]
        guess = space.centers(torch.stack(paired, dim=1))
    return guess
