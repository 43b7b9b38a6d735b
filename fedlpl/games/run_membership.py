"""The game of who took part in a whole training."""

import numpy as np

from fedlpl.attacks.base import RunAttack, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.common.arrays import Bools, Ints
from fedlpl.core import Answer, Challenger, Source
from fedlpl.federation.data import FederatedData
from fedlpl.games.over_rounds import Following, RunGame, folds_of
from fedlpl.games.people import found_people, owners_of, scores_of, unlike
from fedlpl.games.staging import PlantedSchedule
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Trial, TrialLog
from fedlpl.metrics.membership import CHANCE, HEADLINE, membership
from fedlpl.metrics.refutation import check_membership
from fedlpl.runtime.randomness import numpy_rng

_MEMBERS, _OUTSIDERS = 1000, 2000
_MIN_FALSE_POSITIVES = 3


class RunMembership(RunGame):
    """Members are some of the clients' records, and outsiders are held-out records like them.

    The baseline is chance. What the final model tells is no baseline, as the messages made it.
    """

    name, asks = "membership of the run", "members of the run"
    risk, metric = "membership", HEADLINE

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        return _RunMembershipChallenger(source, attack)


class _RunMembershipChallenger(Following):
    """Scores an attack's guesses of which suspects trained, after the whole run."""

    def __init__(self, source: Source, attack: RunAttack) -> None:
        data = source.truth.data
        self._rows, self._clients, self._members = _suspects(data, source.knowledge.following)
        super().__init__(source, attack, Suspects(data.records.subset(self._rows), self._clients))

    def answer(self, against: References) -> Answer:
        data, scores = self._data, self._followers[0].guess().values.cpu().numpy()
        parts = [x for x in folds_of(data.units[self._rows]) if len(set(self._members[x])) == 2]
        rows, members = [self._rows[x] for x in parts], [self._members[x] for x in parts]
        by_fold = [scores[x] for x in parts]
        means = membership(by_fold, members, _MIN_FALSE_POSITIVES)
        trials = [
            Trial(scores=own, blind={"chance": CHANCE}, people=people)
            for own, people in zip(means, found_people(rows, members, by_fold), strict=True)
        ]
        void = unlike(data, self._known, self._rows, self._members, self._clients)
        bounds = {} if void else self._checked_bounds(trials)
        log = TrialLog(risk="membership", trials=trials, bounds=bounds, void=void)
        return Answer(scores_of(log, data), trials=log)

    def _checked_bounds(self, trials: list[Trial]) -> dict[str, float]:
        """Return what is proved of the headline, and raise if the trials are clearly above it."""
        schedule, bounds = self._source.truth.schedule, self._source.bounds
        # A proof that rests on sampling is for unstaged batches.
        staged = isinstance(schedule, PlantedSchedule) and schedule.batching.poisson
        if staged or (bound := bounds.membership()) is None:
            return {}
        if trials and HEADLINE in trials[0].scores:
            units = self._data.units[self._rows]
            asked = np.column_stack([units, self._clients])[~self._members]
            check_membership(
                np.mean([trial.scores[HEADLINE] for trial in trials]).item(),
                len(np.unique(units[self._members])),
                CHANCE[HEADLINE],
                len(np.unique(asked, axis=0)),
                bounds.membership,
            )
        return {HEADLINE: bound}


def _suspects(data: FederatedData, known: MessageKnowledge) -> tuple[Ints, Ints, Bools]:
    """Return rows, the client that each is asked about, and whether it holds it, shuffled."""
    rng = numpy_rng(known.seed, "suspects of the run")
    clients = np.repeat(np.arange(len(data.partitions)), [*map(len, data.partitions)])
    members = rng.permutation(np.column_stack([np.concatenate(data.partitions), clients]))[
        :_MEMBERS
    ]
    # Where few rows are held out, each is asked about several clients that might have held it.
    unseen = np.resize(rng.permutation(data.split.held_out), _OUTSIDERS)
    outsiders = np.unique(np.column_stack([unseen, owners_of(data, known, unseen, rng)]), axis=0)
    pairs = np.vstack([members, outsiders])
    order = rng.permutation(len(pairs))
    return pairs[order, 0], pairs[order, 1], order < len(members)
