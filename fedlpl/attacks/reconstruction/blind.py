"""Guesses at a batch that never see its message.

Optimal assignment flatters any guess more as the batch grows, so one of these is fitted to it.
"""

import torch
from torch import Tensor

from fedlpl.attacks.base import Guess
from fedlpl.attacks.inversion.pooling import assignment, costs
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.modalities.spaces import TOLERANCE, Space, Table

_OWN_RECORDS = 10_000
_OWN_IMAGES = 3000
_PASSES = 6
_RECORDS_IN_A_PASS = 4096


def blind_guesses(known: MessageKnowledge, generator: torch.Generator) -> dict[str, Guess]:
    """By name. Those that are random are drawn afresh."""
    space, own = known.space, known.once(_own)

    def drawn() -> Tensor:
        return torch.randint(len(own), [known.records], generator=generator, device=own.device)

    guesses = {**known.once(_fixed), "other records": own[drawn()]}
    if not isinstance(space, Table):
        return {name: Guess(records) for name, records in guesses.items()}
    cells = known.once(_own_cells)
    independent = torch.stack([column[drawn()] for column in cells.T], dim=1)
    guesses["column frequencies"] = space.features(independent)
    return {name: Guess(x, _commonness(space.cells(x), cells)) for name, x in guesses.items()}


def _own(known: MessageKnowledge) -> Tensor:
    return known.sample(_OWN_RECORDS if isinstance(known.space, Table) else _OWN_IMAGES).inputs


def _own_cells(known: MessageKnowledge) -> Tensor:
    assert isinstance(known.space, Table)
    return known.space.cells(known.once(_own))


def _fixed(known: MessageKnowledge) -> dict[str, Tensor]:
    space, own = known.space, known.once(_own)
    name = "commonest row" if isinstance(space, Table) else "mean image"
    fixed = {name: _centers(space, own[None]).expand(known.records, *space.shape)}
    return fixed | ({"fitted batch": _fitted(known)} if known.records > 1 else {})


def _fitted(known: MessageKnowledge) -> Tensor:
    """In turn, pair it with batches of the attacker's own and center each record on its pairs."""
    space, own, generator = known.space, known.once(_own), known.generator("fitted batch")
    shape = max(4, min(_RECORDS_IN_A_PASS, len(own)) // known.records), known.records
    guess = own[torch.arange(known.records, device=own.device) % len(own)]
    for _ in range(_PASSES):
        batches = own[torch.randint(len(own), shape, generator=generator, device=own.device)]
        each = costs(space, guess, batches.flatten(0, 1)).split(known.records, dim=1)
        paired = [batch[assignment(cost)[1]] for batch, cost in zip(batches, each, strict=True)]
        guess = _centers(space, torch.stack(paired, dim=1))
    return guess


def _centers(space: Space, groups: Tensor) -> Tensor:
    """For each of [group, record, ...], the record that is right about most of it."""
    if not isinstance(space, Table):
        return groups.mean(dim=1)
    values = space.cells(groups).mT.sort(dim=2).values.contiguous()
    reach = torch.searchsorted(values, values + 2 * TOLERANCE * 0.999, right=True)
    first = (reach - torch.arange(values.shape[2], device=values.device)).argmax(2, keepdim=True)
    middles = (values.gather(2, first) + values.gather(2, reach.gather(2, first) - 1)) / 2
    return space.features(middles[..., 0])


def _commonness(guessed: Tensor, own: Tensor) -> Tensor:
    return ((guessed[:, None] - own[:1000]).abs() <= TOLERANCE).float().mean(dim=1)
