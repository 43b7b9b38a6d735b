"""How common each label is at a site, added up over the rounds, under noise too."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Follower, Guess, RunAttack, Suspects
from fedlpl.attacks.client_model import clipping
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.modalities.spaces import Table
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView

_RECORDS = 256  # for the labels' mean gradients
_FEWEST_OF_A_LABEL = 4
_REFIT = 1.25  # times as many rounds as at the last fit, where a fit is dear
_TILT = 0.75  # the share of a shadow's records that are made to have one label
_POOL = 2048
_MODEL_ERROR = 0.05  # in a label's share, by which any one message may mislead
_PRIOR = 2.0  # the deviation of a site's log-odds from the usual
_STEPS = 60
_LONG = 1e6


class LabelRate(RunAttack):
    """The attack on a site's label rates: those under which all its messages are likeliest.

    A message is about the mean of each label's usual message, weighted by those rates, and then
    clipped. Its noise averages out over the rounds. It takes at most 64 labels, and guesses a rate
    for each client and label.
    """

    finds = "label rates"
    needs: ClassVar[tuple[str, ...]] = ("gradients", "few labels")

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        return _RateFollower(known)


@dataclass(frozen=True)
class _Fit:
    """Each label's usual message, as a `basis`, and how single records scatter about theirs.

    Attributes:
        within: Their mean squared distance, for each label.
        along: The covariance of their products with the basis.
    """

    basis: Tensor
    within: Tensor
    along: Tensor


@dataclass(frozen=True)
class _Round:
    """One round's evidence: the log-likelihood of a message's mix q is q·pull − q·precision·q / 2.

    Attributes:
        pulls: [message, label].
        gram: Of the labels' usual messages.
        scatter: What the luck of a batch adds to a message's squared length.
    """

    clients: tuple[int, ...]
    pulls: Tensor
    precision: Tensor
    gram: Tensor
    scatter: float


class _RateFollower(Follower):
    """A follower that keeps each round's evidence, and fits all the clients' rates at the end."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known, self._fitted_at, self._rounds = known, 0, list[_Round]()
        counts = known.own.labels.bincount(minlength=known.classes).to(known.device) + 0.5
        self._usual = (counts / counts.sum()).double()
        recipe, protocol = known.recipe, known.protocol
        bent = recipe.kept or recipe.signs or protocol.recipe.optimizer or protocol.surrogate
        self._is_a_mean = known.steps == 1 and not bent  # of the records' gradients
        self._clip = _LONG
        if self._is_a_mean and recipe.message_clip:
            ones = torch.ones_like(known.network.weights)[None]
            self._clip = float(recipe.message_clip(ones * _LONG).norm())
        labels = known.own.labels.numpy()
        self._by_label = [np.flatnonzero(labels == code) for code in range(known.classes)]
        self._each = max(_RECORDS // known.classes, _FEWEST_OF_A_LABEL)
        self._counts = (counts - 1.5).clamp(1, self._each - 1)

    def observe(self, view: RoundView) -> None:
        known, messages = self._known, view.messages / self._known.steps
        if not view.clients or not messages.isfinite().all():
            return
        known.network.load(view.weights)
        is_cheap = self._is_a_mean and isinstance(known.space, Table)
        if is_cheap or view.number > _REFIT * self._fitted_at:
            self._fitted_at = view.number
            self._fit = self._means(view) if self._is_a_mean else self._tilts(view)
        if not self._is_a_mean:  # shadows show only how a site differs from the others
            messages = messages - messages.mean(dim=0)
        usual, summed = self._usual, len(view.senders(0))
        fit, noise = self._fit, float(messages.square().mean()) + 1e-30
        seen_gram = (fit.basis @ fit.basis.T).double()
        # Our own records' luck lengthens the means, which would pull every rate towards a half.
        gram = seen_gram - torch.diag(fit.within / self._counts)
        scatter = float(usual @ fit.within) / known.batch_size
        shrunk = min(1.0, self._clip**2 / max(float(usual @ gram @ usual) + scatter, 1e-30))
        mixed = 0.25 / (known.batch_size * known.steps) + _MODEL_ERROR**2
        luck = mixed * gram @ gram + fit.along / known.batch_size
        weights = torch.linalg.pinv(noise * seen_gram + shrunk * summed * luck, hermitian=True)
        pulls = (messages @ fit.basis.T).double() @ weights @ gram
        self._rounds.append(_Round(view.clients, pulls, gram @ weights @ gram, gram, scatter))

    def guess(self) -> Guess:
        shape = len(self._known.client_sizes), self._known.classes
        shifts = self._usual.new_zeros(shape, requires_grad=True)
        if self._rounds:
            likelihood = _Likelihood(self._rounds, self._clip)
            search = torch.optim.LBFGS([shifts], max_iter=_STEPS, line_search_fn="strong_wolfe")

            def loss() -> Tensor:
                search.zero_grad()
                prior = shifts.square().sum() / _PRIOR**2
                (total := prior - likelihood(self._rates(shifts))).backward()
                return total

            search.step(loss)
        return Guess(self._rates(shifts.detach()))

    def _rates(self, shifts: Tensor) -> Tensor:
        return (self._usual.log() + shifts).softmax(dim=1)

    def _means(self, view: RoundView) -> _Fit:
        """Return each label's mean gradient. Each round takes other records for it."""
        known, rng = self._known, numpy_rng(self._known.seed, "label means", view.number)
        rows = np.concatenate([rng.permutation(own)[: self._each] for own in self._by_label])
        records = known.own.take(rows, known.device)
        gradients = per_sample_gradients(known.network, records)
        squares = gradients.norms().square()
        scales = torch.ones_like(squares)
        if known.recipe.record_clip:
            scales = clipping(squares, known.recipe.record_clip)
        shares = known.targets(records.labels)[0].T
        shares = shares / shares.sum(dim=1, keepdim=True).clamp(min=1)
        means = gradients.mix(shares * scales)
        within = shares @ (squares * scales.square()) - means.square().sum(dim=1)
        apart = gradients.dot(means) * scales[:, None] - (means @ means.T)[records.labels]
        along = apart.T @ (apart * (self._usual.float() @ shares)[:, None])
        return _Fit(means, within.double(), along.double())

    def _tilts(self, view: RoundView) -> _Fit:
        """Return what more of each label adds to a shadow. Their noise is the same, and cancels."""
        known, rng = self._known, numpy_rng(self._known.seed, "tilts", view.number)
        usual = rng.choice(len(known.own), round(_POOL * (1 - _TILT)))
        tilted = []
        for own in self._by_label:
            added = rng.choice(own if len(own) else usual, round(_POOL * _TILT))
            tilted.append(known.shadow(view.number, np.concatenate([usual, added]))[0])
        shadows = torch.stack(tilted)
        none = torch.zeros_like(self._usual)
        return _Fit((shadows - self._usual.float() @ shadows) / _TILT, none, none.diag())


class _Likelihood:
    """The log-likelihood of all the rounds, as a function of [client, label]."""

    def __init__(self, rounds: list[_Round], clip: float) -> None:
        self._clip = clip
        self._precisions = torch.stack([each.precision for each in rounds])
        self._grams = torch.stack([each.gram for each in rounds])
        self._scatters = self._grams.new_tensor([each.scatter for each in rounds])
        # Rounds are padded to the most senders, who count for nothing.
        pad = torch.nn.utils.rnn.pad_sequence
        clients = [torch.tensor(each.clients, device=self._grams.device) for each in rounds]
        self._clients = pad(clients, batch_first=True, padding_value=-1)
        self._pulls = pad([each.pulls for each in rounds], batch_first=True)

    def __call__(self, rates: Tensor) -> Tensor:
        mixes = rates[self._clients] * (self._clients >= 0)[..., None]
        squares = ((mixes @ self._grams) * mixes).sum(dim=2) + self._scatters[:, None]
        mixes = mixes * clipping(squares, self._clip)[..., None]
        if self._pulls.shape[1] < mixes.shape[1]:
            mixes = mixes.sum(dim=1, keepdim=True)
        return (mixes * (self._pulls - mixes @ self._precisions / 2)).sum()
