"""The holders game on a user's own app, with a positive control and probes beside its clients."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

from fedlpl.attacks.property.clients import GradedClients
from fedlpl.attacks.property.features import Trial
from fedlpl.attacks.property.inference import Estimates, PropertyAttack
from fedlpl.attacks.property.knowledge import FOLDS
from fedlpl.attacks.property.priors import Prior
from fedlpl.attacks.property.shadows import Family
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.following import above_average
from fedlpl.games.knowledge import pooled_population, property_knowledge
from fedlpl.games.recorded_budget import Budget, FollowedRounds
from fedlpl.games.recorded_probes import MadeUpClients, Staged, in_a_sum
from fedlpl.games.recorded_scores import ClientTrial, guesses, label_only_odds, on_probes, scored
from fedlpl.games.whole_run import WholeRunGame
from fedlpl.metrics.illustrations import ranking
from fedlpl.metrics.judge import CONTROL_AUC, F, judge
from fedlpl.metrics.leakage import MIN_TRIALS, References
from fedlpl.results.simulation import Leakage, RoundScore, Sought, Unscored, WholeRun
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView, View
from fedlpl.training.virtual import Answers

_MIXES = 64
_LABEL_CONCENTRATION = 20.0  # a quarter, say, give or take a tenth
_NO_TRUTH = "no --truth was given, so there is nothing to check the guesses against"
_OWN_WEIGHTS = (
    "clients were sent different weights in one round, and the shadows answer only the first "
    "client's; record a run in which all get the same"
)


@dataclass(frozen=True)
class RecordedHolders(Game):
    """`sizes` count the records behind each update, by round and client.

    With `by_round`, a client trains on other records in each round, and each update is a trial.
    `doubts` are reasons why finding nothing would settle nothing, and `advice` what might help.
    """

    name, asks = "recorded", "property"

    sizes: Mapping[tuple[int, int], int]
    budget: Budget
    following: FollowedRounds
    with_truth: bool
    by_round: bool
    ids: Sequence[int]
    names: Sequence[str]
    probes: int
    doubts: Sequence[str]
    advice: str

    def challenger(self, job: Job, attack: PropertyAttack) -> Challenger:
        return _RecordedChallenger(job, self, attack)

    def threat_model(self, scenario: Scenario) -> Iterator[str]:
        holder = "a client's records in one round hold" if self.by_round else "a client holds"
        yield f"The secret is whether {holder} more of the property than the clients do together."
        yield (
            "The attacker knows the model and the encoding of its inputs. It trains shadow clients "
            f"on {sum(map(len, scenario.attacker_folds[:FOLDS])):,} records of its own, which are "
            "taken to be no client's."
        )
        yield (
            "It is also told each client's task labels, and how labels and secrets go together at "
            "all clients. The label-only attacker makes the best guess from that alone; a leak is "
            "only what the updates add."
            if self.with_truth
            else "It is told nothing of the clients' labels, so its guesses may rest on them."
        )
        if self.probes:
            yield (
                f"{self.probes:,} probe clients with the same labels answer the recorded weights, "
                "and train as the shadows do. Half of them have the property in half their "
                "records, and the rest in none."
            )


class _RecordedChallenger(Challenger):
    """A period is a round that the shadows answer, and those that follow until the next."""

    def __init__(self, job: Job, game: RecordedHolders, attack: PropertyAttack) -> None:
        scenario = job.scenario
        self._job, self._game, self._scenario = job, game, scenario
        self._population = pooled_population(scenario)
        self._usual: Floats = self._population.frequencies[0, 0].sum(axis=0)
        known = property_knowledge(job, Prior(), self._population)
        # Sums are undone for a whole family at once, so made-up ones need their own.
        self._sums = job.observer.sees_sums
        families = [Family(self._prior(), game.following.shadows, not self._sums)] * (
            1 + self._sums
        )
        self._attacker = attack.prepare(replace(known, told_labels=game.with_truth), families)
        self._made_up = MadeUpClients(job, game.budget.typical, game.probes, job.plan.clients)
        self._periods = range(len(game.following.rounds))
        self._read: dict[tuple[int, int], int] = {}  # each update's period, by round and client
        self._doubts, self._number = list(game.doubts), -1

    def wants(self, view: View) -> bool:
        return bool(view.clients) and view.number in self._game.following.real_rounds

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        job, rounds, attacker = self._job, self._game.following.rounds, self._attacker
        seen = job.observer.see(view, job.protocol)
        period = int(np.searchsorted(rounds, view.number, side="right")) - 1
        if view.number == self._number:
            self._doubts.append(_OWN_WEIGHTS)
        else:
            self._number = view.number
            attacker.begin(seen, period, view.number in rounds, partial(self._attend, view))
            if view.number in rounds:
                made_up, by_round = self._made_up, self._game.by_round
                for answers in (
                    made_up.sums(view) if self._sums else made_up.answers(view, by_round)
                ):
                    attacker.observe(int(self._sums), answers, together=True)
        who = np.array(view.clients)
        counts = np.stack([self._label_counts(view.number, client) for client in view.clients])
        if self._sums:
            attacker.observe(0, in_a_sum(who, seen.messages.expand(len(who), -1), counts), True)
        else:
            attacker.observe(0, Answers(who, seen.messages, counts, seen.moved_statistics))
        self._read |= {(view.number, client): period for client in view.clients}

    def score(self, against: References) -> Findings:
        found, read = Findings(), len(self._game.following.real_rounds)
        if read < (rounds := self._job.plan.rounds):
            self._doubts.append(
                f"the attacker could afford only {read:,} of the {rounds:,} rounds; record fewer"
            )
        game = self._game
        trials = len(self._read if game.by_round else {client for _, client in self._read})
        if game.probes and game.with_truth and trials >= 2 * MIN_TRIALS:  # two chances of an alarm
            against = replace(against, family=2 * against.family)
        for index in range(len(self._scenario.properties)):
            self._score(index, against, found)
        return found

    def _score(self, index: int, against: References, found: Findings) -> None:
        scenario, game, about = self._scenario, self._game, self._scenario.properties[index]
        control, usual = self._made_up.controls[index], float(self._population.prevalence[index])
        auc = float(roc_auc_score(control.secrets, self._on(control, index).shares))
        failed = f"the positive control reached only AUC {auc:.2f}; {game.advice}"

        def checked(leak: F) -> F:
            return judge(leak, *self._doubts, failed if auc < CONTROL_AUC else None)

        trials, estimates = self._trials(index)
        sought = Sought(
            property=about.rule,
            population_share=usual,
            control_auc=auc,
            control_updates=len(control.rows),
            control_passed=auc >= CONTROL_AUC,
            guesses=guesses(trials, about.holds, game.names),
        )
        found.sought.append(sought)
        score: Leakage | Unscored
        score = Unscored(attribute=about.attribute, about=about.rule, inconclusive_reason=_NO_TRUTH)
        if game.with_truth:
            shares = np.array([about.holds[trial.rows].mean() for trial in trials])
            labels = (scenario.labels.codes[trial.rows] for trial in trials)
            odds = np.array([label_only_odds(self._population, index, own) for own in labels])
            name = "natural" if game.by_round else "holders"
            secret = secret_of(self._job, about, name, max(x.updates for x in trials))
            score = scored(secret, trials, shares > usual, odds, estimates.learners, against)
            if not game.by_round:
                ids, scores = [game.ids[x.client] for x in trials], [x.score for x in trials]
                found.rankings.append(ranking(about.rule, usual, ids, shares, scores, odds))
        if isinstance(score, Leakage):
            found.leakage.append(checked(score))
        else:
            found.unscored.append(score)
        if probes := self._made_up.probes[index]:
            found.whole_run.append(checked(self._probed(probes, index, trials, estimates, against)))
        elif game.probes:
            why = "the labels decide it, so no probes with the same labels can differ in it"
            found.whole_run_unscored.append(
                Unscored(attribute=about.attribute, about=about.rule, inconclusive_reason=why)
            )

    def _estimate(
        self, family: int, index: int, episodes: Sequence[Trial], last: int | None = None
    ) -> Estimates:
        periods = self._periods[: None if last is None else last + 1]
        lasting = [[x] for x in periods] if self._game.by_round else [periods]
        return self._attacker.estimate(family, index, episodes, lasting, relative=True)

    def _on(self, staged: Staged, index: int, last: int | None = None) -> Estimates:
        """With `by_round` each is judged on one update, and both sides of a pair on the same."""
        periods = self._periods[: None if last is None else last + 1]
        episodes: list[Trial] = [
            (owner, [periods[at // 2 % len(periods)]] if self._game.by_round else periods)
            for at, owner in enumerate(staged.owners)
        ]
        return self._estimate(int(self._sums), index, episodes, last)

    def _trials(self, index: int) -> tuple[list[ClientTrial], Estimates]:
        game, by_trial = self._game, dict[tuple[int, int], list[tuple[int, int]]]()
        for (number, client), period in self._read.items():
            by_trial.setdefault((client, number * game.by_round), []).append((number, period))
        turns = [(client, by_trial[client, key]) for client, key in sorted(by_trial)]
        episodes = [(client, sorted({period for _, period in own})) for client, own in turns]
        estimates = self._estimate(0, index, episodes)
        sizes = [game.sizes[own[-1][0], client] for client, own in turns]
        rows = [self._job.schedule.draw(client, own[0][0]).rows for client, own in turns]
        # The imitation's faults shift all estimates alike, so their level comes from elsewhere.
        known = np.concatenate(rows) if game.with_truth else self._scenario.split.attacker
        together = float(self._scenario.holds[index, known].mean())
        trials = [
            ClientTrial(client, own, len(updates), score, np.clip(together + score, 0, 1))
            for (client, updates), own, score in zip(
                turns, rows, above_average(estimates, sizes)[0], strict=True
            )
        ]
        return trials, estimates

    def _probed(
        self,
        probes: Staged,
        index: int,
        trials: list[ClientTrial],
        estimates: Estimates,
        against: References,
    ) -> WholeRun:
        about, rounds = self._scenario.properties[index], self._game.following.rounds
        secret = secret_of(
            self._job, about, WholeRunGame.name, 1 if self._game.by_round else len(rounds)
        )
        ends = self._periods[-1:] if self._game.by_round else sorted({0, self._periods[-1]})
        curve = [
            on_probes(secret, probes, about.holds, self._on(probes, index, end), against)
            for end in ends
        ]
        ours = np.array([trial.share for trial in trials])
        errors: list[float | None] = [None, None]
        if self._game.with_truth:
            true = np.array([about.holds[trial.rows].mean() for trial in trials])
            errors = [abs(x - true).mean() for x in (ours, estimates.label_only_shares)]
        clients = np.array([trial.client for trial in trials])
        return WholeRun(
            **dict(curve[-1]),
            rounds_answered=len(rounds),
            probe_records=len(probes.rows[0]),
            by_round=[
                RoundScore(round=rounds[end], auc=each.auc, gain_bits=each.gain_bits)
                for end, each in zip(ends, curve, strict=True)
            ],
            shares=[ours[clients == client].mean().round(4) for client in np.unique(clients)],
            share_error=errors[0],
            label_only_share_error=errors[1],
        )

    def _attend(self, view: RoundView, count: int) -> Bools:
        """Shadows take the real clients' turns, unless each turn is a trial of its own."""
        theirs = np.isin(np.arange(count) % self._job.plan.clients, view.clients)
        return (theirs | self._game.by_round) & (view.number in self._game.following.rounds)

    def _label_counts(self, number: int, client: int) -> Ints:
        """Without the truth they are only the usual mix, at the size that the client reported."""
        game = self._game
        if not game.with_truth:
            return game.budget.shrunk(self._usual * game.sizes[number, client])
        return game.budget.shrunk(self._counted(self._job.schedule.draw(client, number).rows))

    def _counted(self, rows: Ints) -> Ints:
        return np.bincount(self._scenario.labels.codes[rows], minlength=len(self._usual))

    def _prior(self) -> GradedClients:
        """Shadows that did not differ in labels as real clients do would teach it to read those."""
        game, rng = self._game, numpy_rng(self._scenario.study.seed, "mixes")
        if not game.with_truth:
            mixes = rng.dirichlet(_LABEL_CONCENTRATION * self._usual + 1e-3, _MIXES)
            return GradedClients(rng.choice(game.budget.sizes, _MIXES).tolist(), mixes, True)
        updates, some = list(game.sizes), rng.permutation(len(game.sizes))[:_MIXES]
        counts = [self._counted(self._job.schedule.draw(*updates[at][::-1]).rows) for at in some]
        mixes = np.array([(own + self._usual) / (own.sum() + 1) for own in counts])
        return GradedClients([game.budget.sizes[at] for at in some], mixes, True)
