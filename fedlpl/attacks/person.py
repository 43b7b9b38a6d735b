"""One person's secret, given the rest of their record: which version of it was trained on?"""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Follower, Guess, RunAttack, Suspects, Withheld
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.presence import Presence
from fedlpl.common.arrays import Ints
from fedlpl.models.network import Records

_QUANTILES = (0.25, 0.75)  # of a secret's columns, at which a record is tried on either side
_MAX_LABELS = 8  # that are tried for one person, the likeliest first
_TRUST = 0.25  # in the cosines, which take a record's likeness to others for the record itself
_MAX_DISTINCT = 2048


class PersonAttribute(RunAttack):
    """The attack on one person's attribute, which is the question of Stadler et al. (2024).

    It fills the attribute in each way, and weighs over the whole run which record was trained on.
    """

    finds = "attributes of people"
    needs: ClassVar[tuple[str, ...]] = ("gradients", "table")

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        assert suspects is not None
        assert suspects.withheld is not None
        return _AttributeVersions(known, suspects, suspects.withheld)


class PersonLabel(RunAttack):
    """The attack on one person's label, given all their inputs.

    It fills the label in each way, and weighs over the whole run which record was trained on.
    """

    finds = "labels of people"

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        assert suspects is not None
        assert suspects.withheld is not None
        prior, places = suspects.withheld.prior, known.one_of_each_label
        likeliest = prior[:, known.own.labels[places]].topk(min(_MAX_LABELS, len(places))).indices
        # A record of the attacker's with that label brings the targets that go with it.
        models = known.own.subset(places[likeliest.cpu().numpy()].ravel())
        inputs = suspects.records.inputs.repeat_interleave(likeliest.shape[1], dim=0)
        versions = replace(models, inputs=inputs)
        return _Versions(known, suspects, versions, versions.labels.view(likeliest.shape))


class _Versions(Presence):
    """A follower of some versions of each suspect. It guesses [suspect, code], as log-chances.

    `codes` is [suspect, version]: the secret that each has.
    """

    def __init__(
        self, known: MessageKnowledge, suspects: Suspects, versions: Records, codes: Tensor
    ) -> None:
        assert suspects.withheld is not None
        super().__init__(known, Suspects(versions, suspects.clients.repeat(codes.shape[1])))
        self._prior, self._codes = suspects.withheld.prior, codes.to(known.device)

    def guess(self) -> Guess:
        evidence = super().guess().values
        if not (self._span and self._span.tells):
            # The same records in every round bring the same noise, which does not average out.
            repeats = self._turns.clamp(min=1) if self._known.sends_all else 1
            evidence = evidence * _TRUST / repeats**0.5
        evidence = evidence.view(self._codes.shape).double()
        odds = (evidence - evidence.amax(dim=1, keepdim=True)).exp()
        none = torch.zeros_like(self._prior, dtype=torch.float64)
        means = none.scatter_reduce(1, self._codes, odds, "mean", include_self=False)
        return Guess((self._prior + means.clamp(min=1e-300).log()).log_softmax(dim=1))


class _AttributeVersions(_Versions):
    """The versions have usual values of the attribute, until a message shows the exact one."""

    def __init__(self, known: MessageKnowledge, suspects: Suspects, withheld: Withheld) -> None:
        assert withheld.features is not None
        self._features = withheld.features
        own = known.own.inputs[:, self._features.cpu()].numpy()
        # Sorted, so that a quantile of the rows is one of the values.
        rows, counts = np.unique(np.column_stack([withheld.own, own]), axis=0, return_counts=True)
        sides = (np.flatnonzero(rows[:, 0] == code) for code in np.unique(withheld.own))
        tried = np.unique([_quantiles(side, counts[side]) for side in sides])
        distinct = torch.from_numpy(rows).float()
        people = len(suspects.clients)
        versions = suspects.records.subset(np.arange(people).repeat(len(tried)))
        versions.inputs[:, self._features.cpu()] = distinct[tried, 1:].repeat(people, 1)
        super().__init__(known, suspects, versions, distinct[tried, 0].long().expand(people, -1))
        self._distinct = distinct[:: 1 + len(distinct) // _MAX_DISTINCT].to(known.device)

    def _records(self, asked: Ints, rows: Tensor) -> Records:
        records = super()._records(asked, rows)
        if not (self._span and self._span.tells) or len(self._distinct) <= self._codes.shape[1]:
            return records
        inputs, found = self._span.completed(records.inputs, rows, self._features)
        if len(places := found.nonzero()[:, 0]):
            apart = torch.cdist(inputs[places][:, self._features], self._distinct[:, 1:])
            fits = self._distinct[apart.argmin(dim=1), 0] == self._codes.flatten()[asked][places]
            records.inputs[places[fits]] = inputs[places[fits]]
        return records


def _quantiles(places: Ints, counts: Ints) -> Ints:
    return places[[counts.cumsum().searchsorted(share * counts.sum()) for share in _QUANTILES]]
