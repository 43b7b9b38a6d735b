"""The games about real clients' records over a whole training: who took part, and with what."""

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import RunAttack, Suspects
from fedlpl.attacks.membership import by_loss
from fedlpl.common.arrays import Bools, Ints
from fedlpl.data.partition import owners_like
from fedlpl.federation.bounds import Bounds
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings, Game
from fedlpl.games.messages import is_noised, knowledge_at, message_knowledge
from fedlpl.games.staging import PlantedSchedule
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Trial
from fedlpl.metrics.membership import CHANCE, membership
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

    def challenger(self, job: Job, attack: RunAttack) -> Challenger:
        return _RunMembershipChallenger(job, attack)

    def headline(self, scenario: Scenario) -> str:
        return _HEADLINE


class RunReconstruction(Game):
    """A trial is one client: the share of its records that are among those the attacker names."""

    name, asks = "reconstruction of the run", "records of the run"
    risk = "reconstruction"
    follows_training = True

    def challenger(self, job: Job, attack: RunAttack) -> Challenger:
        return _ReconstructionChallenger(job, attack)

    def headline(self, scenario: Scenario) -> str:
        return "rebuilt_rows"


class _Following(Challenger):
    def __init__(self, job: Job, attack: RunAttack, suspects: Suspects | None = None) -> None:
        self._job, self._follower = job, attack.prepare(message_knowledge(job), suspects)
        self._weights = job.protocol.network(job.clients.device).weights

    def wants(self, view: View) -> bool:
        return isinstance(view, RoundView)

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        self._follower.observe(self._job.observer.see(view, self._job.protocol))
        self._weights = view.next_weights


class _RunMembershipChallenger(_Following):
    def __init__(self, job: Job, attack: RunAttack) -> None:
        self._rows, self._clients, self._members = suspects_of(job.scenario)
        records = job.scenario.records.subset(self._rows)
        super().__init__(job, attack, Suspects(records, self._clients))

    def score(self, against: References) -> Findings:
        job = self._job
        suspects = job.scenario.records.take(self._rows, job.clients.device)
        both = self._follower.guess().values, by_loss(suspects, knowledge_at(job, self._weights))
        # A person's records, and a record's questions, stay in one fold.
        folds = np.unique(job.scenario.units[self._rows], return_inverse=True)[1] % _FOLDS
        parts = [folds == x for x in range(_FOLDS) if len(set(self._members[folds == x])) == 2]
        truth = [self._members[part] for part in parts]
        ours, theirs = (
            membership([each.cpu().numpy()[x] for x in parts], truth, _MIN_FALSE_POSITIVES)
            for each in both
        )
        trials = [
            Trial(scores=own, blind={"chance": CHANCE, "the model's loss": blind})
            for own, blind in zip(ours, theirs, strict=True)
        ]
        bounds = Bounds(job)
        # A proof that rests on sampling is for unstaged batches.
        staged = isinstance(job.schedule, PlantedSchedule) and job.schedule.batching.poisson
        if staged or (bound := bounds.membership()) is None:
            return Findings(trials=trials)
        if trials and _HEADLINE in ours[0]:
            units = job.scenario.units[self._rows]
            asked = np.column_stack([units, self._clients])[~self._members]
            check_membership(
                np.mean([each[_HEADLINE] for each in ours]).item(),
                len(np.unique(units[self._members])),
                CHANCE[_HEADLINE],
                len(np.unique(asked, axis=0)),
                bounds.membership,
            )
        return Findings(trials=trials, bounds={_HEADLINE: bound})


class _ReconstructionChallenger(_Following):
    def score(self, against: References) -> Findings:
        scenario, named = self._job.scenario, self._follower.guess().values.cpu()
        blind = scenario.records.inputs[scenario.split.attacker[: len(named)]]
        trials, real = [], torch.zeros(len(named), dtype=torch.bool)
        for rows in filter(len, scenario.partitions):
            ours, theirs = (_same(scenario.records.inputs[rows], x) for x in (named, blind))
            real |= ours.any(dim=0)
            found = [{"rebuilt_rows": float(x.any(dim=1).double().mean())} for x in (ours, theirs)]
            trials.append(Trial(scores=found[0], blind={"the attacker's own rows": found[1]}))
        notice = (
            f"over the run under {self._job.spec}, the attacker named {len(named):,} records, and "
            f"{int(real.sum()):,} of them are the clients'"
        )
        return Findings(trials=trials, notices=[notice], noiseless=not is_noised(self._job, False))


def suspects_of(scenario: Scenario) -> tuple[Ints, Ints, Bools]:
    """Return rows, the client that each is asked about, and whether it holds it, shuffled."""
    rng, partitions = numpy_rng(scenario.study.seed, "suspects of the run"), scenario.partitions
    held = np.vstack([np.column_stack([rows, 0 * rows + c]) for c, rows in enumerate(partitions)])
    members = rng.permutation(held)[:_MEMBERS]
    # Where few rows are held out, each is asked about several clients that might have held it.
    unseen = np.resize(rng.permutation(scenario.split.held_out), _OUTSIDERS)
    owners = owners_like(unseen, partitions, scenario.kinds, rng)
    pairs = np.vstack([members, np.unique(np.column_stack([unseen, owners]), axis=0)])
    order = rng.permutation(len(pairs))
    return pairs[order, 0], pairs[order, 1], order < len(members)


def _same(some: Tensor, others: Tensor) -> Tensor:
    return torch.cdist(some, others, p=float("inf")) < _SAME
