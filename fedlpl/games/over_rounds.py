"""The games about real clients' records over a whole training: who took part, and with what."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import RunAttack, Suspects
from fedlpl.attacks.membership import by_loss
from fedlpl.common.arrays import Bools, Ints
from fedlpl.core import Answer, Challenger, Game, Source
from fedlpl.federation.data import FederatedData
from fedlpl.games.messages import membership_trials
from fedlpl.games.staging import PlantedSchedule
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Trial, TrialLog
from fedlpl.metrics.membership import CHANCE
from fedlpl.metrics.refutation import check_membership
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView, View

_MEMBERS, _OUTSIDERS = 1000, 2000
_FOLDS = 10  # of the suspects; each is a trial
_MIN_FALSE_POSITIVES = 3
_HEADLINE = "tpr_at_1%_fpr"
_SAME = 0.02  # standard deviations


class RunMembership(Game):
    """Members are some of the clients' records, and outsiders are held-out records like them."""

    name, asks = "membership of the run", "members of the run"
    risk = "membership"
    follows_training = True

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        return _RunMembershipChallenger(source, attack)

    def headline(self, data: FederatedData) -> str:
        return _HEADLINE


class RunReconstruction(Game):
    """A trial is one client: the share of its records that are among those the attacker names."""

    name, asks = "reconstruction of the run", "records of the run"
    risk = "reconstruction"
    follows_training = True

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        return _RunReconstructionChallenger(source, attack)

    def headline(self, data: FederatedData) -> str:
        return "rebuilt_rows"


class _Following(Challenger):
    """Shows an attacker every round, as its observer sees it."""

    def __init__(self, source: Source, attack: RunAttack, suspects: Suspects | None = None) -> None:
        self._source, self._known, self._data = source, source.knowledge, source.truth.data
        # A copy, since it moves its own network from round to round.
        self._follower = attack.prepare(replace(self._known.before_training), suspects)
        self._weights = self._known.protocol.network(self._known.device).weights

    def observe(self, view: View) -> None:
        if isinstance(view, RoundView):
            self._follower.observe(self._known.observer.see(view, self._known.protocol))
            self._weights = view.next_weights


class _RunMembershipChallenger(_Following):
    """Scores an attack's guesses of which suspects trained, after the whole run."""

    def __init__(self, source: Source, attack: RunAttack) -> None:
        data = source.truth.data
        self._rows, self._clients, self._members = suspects_of(data, source.knowledge.seed)
        super().__init__(source, attack, Suspects(data.records.subset(self._rows), self._clients))

    def answer(self, against: References) -> Answer:
        suspects = self._data.records.take(self._rows, self._known.device)
        scores = self._follower.guess().values.cpu().numpy()
        losses = by_loss(suspects, self._known.at(self._weights)).cpu().numpy()
        # A person's records, and a record's questions, stay in one fold.
        folds = np.unique(self._data.units[self._rows], return_inverse=True)[1] % _FOLDS
        parts = [folds == x for x in range(_FOLDS) if len(set(self._members[folds == x])) == 2]
        by_fold = ([values[part] for part in parts] for values in (self._members, scores, losses))
        trials = membership_trials(*by_fold, least=_MIN_FALSE_POSITIVES)
        log = TrialLog(risk="membership", trials=trials, bounds=self._checked_bounds(trials))
        return Answer(log.scores(), trials=log)

    def _checked_bounds(self, trials: list[Trial]) -> dict[str, float]:
        """Return what is proved of the headline, and raise if the trials are clearly above it."""
        schedule, bounds = self._source.truth.schedule, self._source.bounds
        # A proof that rests on sampling is for unstaged batches.
        staged = isinstance(schedule, PlantedSchedule) and schedule.batching.poisson
        if staged or (bound := bounds.membership()) is None:
            return {}
        if trials and _HEADLINE in trials[0].scores:
            units = self._data.units[self._rows]
            asked = np.column_stack([units, self._clients])[~self._members]
            check_membership(
                np.mean([trial.scores[_HEADLINE] for trial in trials]).item(),
                len(np.unique(units[self._members])),
                CHANCE[_HEADLINE],
                len(np.unique(asked, axis=0)),
                bounds.membership,
            )
        return {_HEADLINE: bound}


class _RunReconstructionChallenger(_Following):
    """Counts the clients' records among those that an attack names after the whole run."""

    def answer(self, against: References) -> Answer:
        data, named = self._data, self._follower.guess().values.cpu()
        blind = data.records.inputs[data.split.attacker[: len(named)]]
        trials, real = [], torch.zeros(len(named), dtype=torch.bool)
        for rows in filter(len, data.partitions):
            ours, theirs = (_same(data.records.inputs[rows], guess) for guess in (named, blind))
            real |= ours.any(dim=0)
            found = [{"rebuilt_rows": float(x.any(dim=1).double().mean())} for x in (ours, theirs)]
            trials.append(Trial(scores=found[0], blind={"the attacker's own rows": found[1]}))
        notice = (
            f"over the run under {self._source.defense}, the attacker named {len(named):,} "
            f"records, and {int(real.sum()):,} of them are the clients'"
        )
        noiseless = not self._known.is_noised(activations=False)
        log = TrialLog(risk="reconstruction", trials=trials, noiseless=noiseless)
        return Answer(log.scores(), notices=[notice], trials=log)


def suspects_of(data: FederatedData, seed: int) -> tuple[Ints, Ints, Bools]:
    """Return rows, the client that each is asked about, and whether it holds it, shuffled."""
    rng = numpy_rng(seed, "suspects of the run")
    clients = np.repeat(np.arange(len(data.partitions)), [*map(len, data.partitions)])
    members = rng.permutation(np.column_stack([np.concatenate(data.partitions), clients]))[
        :_MEMBERS
    ]
    # Where few rows are held out, each is asked about several clients that might have held it.
    unseen = np.resize(rng.permutation(data.split.held_out), _OUTSIDERS)
    outsiders = np.unique(np.column_stack([unseen, data.likely_owners(unseen, rng)]), axis=0)
    pairs = np.vstack([members, outsiders])
    order = rng.permutation(len(pairs))
    return pairs[order, 0], pairs[order, 1], order < len(members)


def _same(some: Tensor, others: Tensor) -> Tensor:
    return torch.cdist(some, others, p=float("inf")) < _SAME
