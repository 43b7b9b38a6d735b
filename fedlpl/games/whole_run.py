"""The whole-run game: probe clients hold a secret throughout, and the attacker sees every round."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedlpl.attacks.property.clients import StagedClients
from fedlpl.attacks.property.inference import Estimates, PropertyAttack
from fedlpl.attacks.property.priors import Prior
from fedlpl.attacks.property.shadows import Family
from fedlpl.common.arrays import Bools, Ints
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.computed import ComputedLeak
from fedlpl.games.following import (
    following,
    graded_family,
    other_counts,
    real_answers,
    settled_shares,
    with_rounds_read,
)
from fedlpl.games.knowledge import pooled_population, property_knowledge
from fedlpl.games.probes import probe_sets, unstageable
from fedlpl.metrics.gain import BatchTrials, Drawn
from fedlpl.metrics.leakage import References, Trials, leakage, round_score, yes_or_no
from fedlpl.results.simulation import WholeRun
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView, View
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import Answers, VirtualClients

_STAGED_SHADOWS, _GRADED_SHADOWS = 32, 32
_ENOUGH_TO_SETTLE = 40  # probes, which no luck sorts without fault
_POINTS = 8  # on the curve of the leak against the rounds


@dataclass(frozen=True)
class WholeRunGame(Game):
    """It rides along with another game, since probes change nothing in the training.

    If that one is `staged_beside`, real messages are not ordinary, so each client gets a twin.
    """

    name, asks = "whole run", "property"
    whole_run = True

    staged_beside: bool = False

    def shortage(self, scenario: Scenario, holds: Bools) -> str | None:
        return super().shortage(scenario, holds) or unstageable(scenario, holds)

    def challenger(self, job: Job, attack: PropertyAttack) -> Challenger:
        scenario = job.scenario
        if not scenario.probed:
            return Challenger(Findings(whole_run_unscored=list(scenario.unprobed)))
        own = replace(scenario, properties=list(scenario.probed))
        return _WholeRunChallenger(replace(job, scenario=own), self, attack)

    def threat_model(self, scenario: Scenario) -> Iterator[str]:
        if scenario.probed:
            sent = "gradients of the training" if scenario.plan.per_record else "messages"
            yield (
                f"For the whole run, {scenario.study.probes:,} probe clients with the same labels "
                "each stand in for a real client. Half of them have the property in half their "
                f"records, and the rest in none. The attacker adds up their {sent} over the rounds."
            )


class _WholeRunChallenger(Challenger):
    STATE = ("_attacker", "_probes", "_twins", "_answered", "_settled", "_computed")

    def __init__(self, job: Job, game: WholeRunGame, attack: PropertyAttack) -> None:
        super().__init__()
        scenario, seed = job.scenario, job.scenario.study.seed
        self._job, self._sets = job, probe_sets(scenario)
        self._following = following(job, scenario.study.probes * len(self._sets))
        steps = np.geomspace(1, len(self._following.rounds), _POINTS).round().astype(int)
        self._ends = np.array([*self._following.rounds])[np.unique(steps) - 1]
        trainer, batching = Trainer(job.protocol, scenario.device), job.schedule.batching
        virtual = partial(
            VirtualClients, trainer, scenario.records, len(scenario.labels.classes), batching
        )
        sizes = [
            len(scenario.partitions[c]) for c in self._following.clients(scenario.study.probes)
        ]
        self._probes = [virtual(each.rows, sizes) for each in self._sets]
        rounds = list(self._following.rounds)
        self._computed = [ComputedLeak(job, each, sizes, rounds) for each in self._sets]
        self._twins = [virtual(scenario.partitions)] * game.staged_beside
        families = [
            Family(StagedClients(len(x.rows[0]), properties=x.properties), _STAGED_SHADOWS)
            for x in self._sets
        ]
        families.append(graded_family(scenario, _GRADED_SHADOWS))
        knowledge = property_knowledge(job, Prior(), pooled_population(scenario))
        self._attacker = attack.prepare(knowledge, families)
        self._seed = seed
        # A set of probes whose secrets are all told apart without fault has no more to show.
        self._answered, self._settled = [0] * len(self._sets), [False] * len(self._sets)

    def wants(self, view: View) -> bool:
        return isinstance(view, RoundView) and view.number in self._following.rounds

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        job, attacker, rng = (
            self._job,
            self._attacker,
            numpy_rng(self._seed, "probe turns", view.number),
        )
        seen, attend = job.observer.see(view, job.protocol), partial(self._following.attend, view)
        if not (honest := [client for client in view.clients if client != job.schedule.attacker]):
            return
        for computed in self._computed:
            computed.observe(view)
        period = int(np.searchsorted(self._ends, view.number))
        resting = np.flatnonzero(self._settled).tolist()
        attacker.begin(seen, period, view.number in self._following.detailed, attend, resting)
        places = self._following.clients(job.scenario.study.probes)
        for family, probes in enumerate(self._probes):
            if family in resting:
                continue
            self._answered[family] += 1
            present = np.flatnonzero(attend(len(places)))
            for answers in probes.answers(view, present, rng, attacker.lens(family)):
                attacker.observe(family, self._in_place_of(places[answers.who], answers, view, rng))
            if view.number in self._ends:
                self._settled[family] = self._is_flawless(family, period)
        for twins in self._twins:
            for answers in twins.answers(
                view, np.array(honest), rng, attacker.lens(len(self._sets))
            ):
                attacker.observe(
                    len(self._sets), self._in_place_of(answers.who, answers, view, rng)
                )
        if not self._twins:
            attacker.observe(len(self._sets), real_answers(job, seen, honest), together=True)

    def score(self, against: References) -> Findings:
        against = replace(against, gain_bound=against.run_bound)
        found = {
            index: self._score(family, place, against)
            for family, each in enumerate(self._sets)
            for place, index in enumerate(each.properties)
        }
        unscored = list(self._job.scenario.unprobed)
        return Findings(whole_run=[found[x] for x in sorted(found)], whole_run_unscored=unscored)

    def _in_place_of(
        self, clients: Ints, answers: Answers, view: RoundView, rng: np.random.Generator
    ) -> Answers:
        """Where the observer sees sums, put each message in the sum in place of its client's."""
        observer = self._job.observer
        if not observer.sees_sums:
            return answers
        rows = [row for row, client in enumerate(view.clients) if client != observer.own_client]
        real = answers.alike(observer.as_summed(view.messages / self._job.protocol.scale))
        places = [view.clients.index(client) for client in clients]
        changes = observer.as_summed(answers.messages) - real[places]
        sums = view.weighted(real[rows], rows).sum(dim=0) + view.weighted(changes, places)
        return answers._replace(
            messages=observer.renoised(sums, rng, answers.lens),
            moved_statistics=None,
            other_counts=other_counts(self._job, view, clients),
        )

    def _estimates(self, family: int, index: int, period: int) -> Estimates:
        periods = range(period + 1)
        episodes = [(probe, periods) for probe in range(len(self._sets[family].rows))]
        return self._attacker.estimate(family, index, episodes, [periods])

    def _is_flawless(self, family: int, period: int) -> bool:
        probes = self._sets[family]
        guesses = (self._estimates(family, index, period).shares for index in probes.properties)
        return len(probes.rows) >= _ENOUGH_TO_SETTLE and all(
            each[truth].min() > each[~truth].max()
            for each, truth in zip(guesses, probes.secrets.T, strict=True)
        )

    def _score(self, family: int, place: int, against: References) -> WholeRun:
        job, scenario, probes = self._job, self._job.scenario, self._sets[family]
        index, truth = probes.properties[place], probes.secrets[:, place].astype(np.int64)
        about = scenario.properties[index]
        # Probes that share records share their chance differences, however many rounds there are.
        drawn = BatchTrials(truth, [Drawn(scenario.units[x], about.holds[x]) for x in probes.rows])
        secret = secret_of(job, about, WholeRunGame.name, job.plan.turns)
        remedy = "raise --probes" if drawn.effective > len(truth) / 2 else "use more data"

        def after(period: int) -> Trials:
            found, blind = self._estimates(family, index, period), np.zeros((len(truth), 2))
            # The attacker knows that half of the probes have the property.
            ours = yes_or_no(found.shares - np.median(found.shares))
            return Trials(truth, ours, blind, found.learners, drawn, remedy)

        trials = [after(period) for period in range(len(self._ends))]
        leak = leakage(secret, trials[-1], against)
        leak = with_rounds_read(leak, len(self._following.rounds), job.plan.rounds)
        return WholeRun(
            **dict(leak),
            rounds_answered=self._answered[family],
            probe_records=len(probes.rows[0]),
            by_round=[
                round_score(number, each) for number, each in zip(self._ends, trials, strict=True)
            ],
            **self._shares(index),
            **self._computed[family].fields(place),
        )

    def _shares(self, index: int) -> dict[str, Any]:
        scenario, every = self._job.scenario, range(len(self._ends))
        episodes = [(client, every) for client in range(len(scenario.partitions))]
        found = self._attacker.estimate(len(self._sets), index, episodes, [every])
        true = np.array([scenario.holds[index, rows].mean() for rows in scenario.partitions])
        sizes = [len(rows) for rows in scenario.partitions]
        shares = settled_shares(found, sizes, np.average(true, weights=sizes))
        honest = np.arange(len(true)) != self._job.schedule.attacker
        return {
            "shares": np.where(honest, shares, true).round(4).tolist(),
            "share_error": abs(shares - true)[honest].mean(),
            "label_only_share_error": abs(found.label_only_shares - true)[honest].mean(),
        }
