"""The choice of the strongest attack on a message, by rehearsing each on the attacker's records."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Attack, Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.analytic import Analytic
from fedlpl.attacks.reconstruction.april import April
from fedlpl.attacks.reconstruction.decoder import Decoder
from fedlpl.attacks.reconstruction.r_gap import RGap
from fedlpl.attacks.reconstruction.searches import Idlg, InvertingGradients
from fedlpl.attacks.reconstruction.sme import Sme
from fedlpl.attacks.reconstruction.tableak_plus import TabLeakPlus
from fedlpl.attacks.reconstruction.unmix import Unmix
from fedlpl.attacks.text import Dager, HiddenStates, TokenRecovery
from fedlpl.errors import RunError
from fedlpl.modalities.spaces import assignment

_REHEARSED_RECORDS, _MAX_REHEARSALS = 24, 3
_HELD_APART = 0.2  # of the attacker's records, which the rehearsed attacks do not have
_EFFORT_ON_IMAGES = 0.2  # in a rehearsal, since a search for an image is slow


class Best(MessageAttack):
    """The attack on records that the message certifies, or else that does best on shadow messages.

    It rehearses the attacks that fit on the attacker's own records, so the truth has no say. The
    quickest go first, and one that rebuilds every record whole ends the search.

    Attributes:
        quick: Shortens the search on a table. `assess` uses it.
    """

    searches = True
    told: ClassVar[tuple[str, ...]] = ("statistics",)

    quick: bool = False

    def reading(self, activations: bool) -> Attack:
        return _BestOnActivations(quick=self.quick) if activations else self

    def unmet(self, granted: frozenset[str]) -> Iterator[str]:
        complaints = [next(each.unmet(granted), None) for each in self._all(granted, 1).values()]
        if all(complaints):
            yield f"no attack on records fits, and of the likeliest {complaints[-1]}"

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        certain = (each for each in self._fitting(known) if each[1].is_certain(seen, known))
        name, attack = next(certain, None) or known.once(self._chosen)
        return replace(attack.guess(seen, known), by=name)

    def _all(self, granted: frozenset[str], steps: int) -> dict[str, MessageAttack]:
        """Return the candidates, the quickest first."""
        if "text" in granted:
            return {"dager": Dager(), "tokens": TokenRecovery()}
        if "predicted labels" not in granted:  # a search would have to find the targets too
            return {"analytic": Analytic(), "unmix": Unmix()}
        quick: dict[str, MessageAttack] = {"analytic": Analytic(), "unmix": Unmix()}
        if steps > 1:
            return quick | {"sme": Sme()}
        if "table" in granted:
            search = TabLeakPlus(steps=200, restarts=6) if self.quick else TabLeakPlus()
            return quick | {"tableak-plus": search}
        exact: dict[str, MessageAttack] = {"april": April(), "r-gap": RGap()}
        if "plain convolutions" in granted:  # L-BFGS is lost where a pool makes the gradient jump
            quick["idlg"] = Idlg()
        return exact | quick | {"inverting-gradients": InvertingGradients()}

    def _fitting(self, known: MessageKnowledge) -> list[tuple[str, MessageAttack]]:
        every = self._all(known.granted, known.local_steps).items()
        return [(name, each) for name, each in every if not any(each.unmet(known.granted))]

    def _chosen(self, known: MessageKnowledge) -> tuple[str, MessageAttack]:
        if len(fitting := self._fitting(known)) == 1:
            return fitting[0]
        kept = len(known.own) - math.ceil(_HELD_APART * len(known.own))
        most, effort = (1, _EFFORT_ON_IMAGES) if known.space.smooth else (_MAX_REHEARSALS, 1)
        count = min(most, math.ceil(_REHEARSED_RECORDS / known.records))
        cases = [_shadow(known, at, range(kept, len(known.own))) for at in range(count)]
        own, merits = known.own.subset(np.arange(kept)), []
        apart = replace(known, own=own, effort=effort * known.effort)
        for _, attack in fitting:
            merits.append(_merit(attack, apart, cases))
            if merits[-1][0] == 1:
                break
        return fitting[merits.index(max(merits))]


class _BestOnActivations(Best):
    """The same where records' activations are sent. One attack fits each kind of record."""

    needs: ClassVar[tuple[str, ...]] = ("activations",)
    searches, told = False, ()

    def _all(self, granted: frozenset[str], steps: int) -> dict[str, MessageAttack]:
        return {"hidden-states": HiddenStates()} if "text" in granted else {"decoder": Decoder()}


def _shadow(known: MessageKnowledge, number: int, rows: range) -> tuple[Intercept, Tensor]:
    """Return all that the server would see of a message about these rows, and its records."""
    message, records = known.shadow_sum(number, rows)
    moved = known.shadow_statistics(number, rows) if known.senders == 1 else None
    seen = Intercept(message, known.generator("rehearsal"), moved_statistics=moved)
    return seen, torch.cat([each.inputs for each in records])


def _merit(
    attack: MessageAttack, known: MessageKnowledge, cases: Sequence[tuple[Intercept, Tensor]]
) -> tuple[float, float]:
    """Return the share of these messages' records that it rebuilds whole, and how near it comes."""
    space, wholes, costs = known.space, [], []
    for seen, true in cases:
        try:
            guess = attack.guess(replace(seen, generator=known.generator("rehearsal")), known)
        except RunError:
            return -1.0, 0.0
        guessed = space.nearest(guess.values.detach().nan_to_num())
        wholes.append(float(space.same(guessed, true).any(dim=0).float().mean()))
        apart = space.costs(true, guessed)
        costs.append(float(apart[assignment(apart)].mean()))
    return float(np.mean(wholes)), -float(np.mean(costs))
