"""The holders game on a user's own app, with a positive control among its updates."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from fedlpl.attacks.property.client_inference import Family
from fedlpl.attacks.property.control import planted_pair
from fedlpl.attacks.property.features import FOLDS
from fedlpl.attacks.property.inference import PropertyAttack
from fedlpl.attacks.property.knowledge import Population
from fedlpl.attacks.property.makeup import GradedClients
from fedlpl.attacks.property.priors import SkewedPrior
from fedlpl.common.arrays import Floats, Ints
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.following import above_average, following
from fedlpl.games.knowledge import pooled_population, property_knowledge
from fedlpl.games.recorded_budget import Budget
from fedlpl.games.recorded_scores import ClientTrial, guesses, label_only_odds, scored
from fedlpl.metrics.leakage import References
from fedlpl.metrics.ranking import ranking
from fedlpl.metrics.verdict import CONTROL_AUC, inconclusive
from fedlpl.models.network import Records
from fedlpl.results.simulation import Leakage, Sought, Unscored
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import Question, RoundView, View
from fedlpl.training.virtual import Answers

_CONTROL_PAIRS = 20
_SHADOW_CLIENTS = 60
_AS_GOOD = 0.02  # in AUC
_CONTROL_REMEDY = "noise may hide single updates; otherwise check --data, and --train"
_MIXES = 64
_LABEL_CONCENTRATION = 20.0  # a quarter, say, give or take a tenth
_NO_TRUTH = "no --truth was given, so there is nothing to check the guesses against"


@dataclass(frozen=True)
class RecordedHolders(Game):
    """`sizes` count the records behind each update, by round and client.

    With `by_round`, a client trains on other records in each round, and each update is a trial.
    """

    name, asks = "recorded", "property"

    sizes: Mapping[tuple[int, int], int]
    budget: Budget
    with_truth: bool
    by_round: bool

    def challenger(self, job: Job, attack: PropertyAttack) -> Challenger:
        return _RecordedChallenger(job, self, attack)

    def threat_model(self, scenario: Scenario) -> Iterator[str]:
        holder = "a client's records in one round hold" if self.by_round else "a client holds"
        yield (
            "The attacker is the server, which follows the protocol but studies the weights that "
            "each client returns."
        )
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


class _RecordedChallenger(Challenger):
    """The control's clients are made of the last fold, which the attacker never learns from."""

    def __init__(self, job: Job, game: RecordedHolders, attack: PropertyAttack) -> None:
        scenario = job.scenario
        self._job, self._game, self._scenario = job, game, scenario
        self._seed, self._rounds, self._number = scenario.study.seed, job.plan.rounds, 0
        self._population = pooled_population(scenario)
        joint = self._population.frequencies[0]
        self._usual: Floats = joint[0].sum(axis=0)
        self._mixes = self._label_mixes()
        most_rows = job.plan.clients + 2 * _CONTROL_PAIRS * len(joint)
        strata = np.tile(np.arange(len(self._mixes)), most_rows)  # as `_client` numbers them
        mixed = replace(with_label_mixes(self._population, self._mixes), stratum_of_client=strata)
        known = property_knowledge(job, SkewedPrior(game.budget.sizes), mixed, game.budget.effort)
        self._attacker = attack.prepare(replace(known, told_labels=game.with_truth))
        self._following, self._adding = following(job, 0), None
        self._owners: dict[int, int] = {}
        if not game.by_round:
            sizes = np.resize(game.budget.sizes, len(self._mixes)).tolist()
            pooled = replace(known, population=self._population, told_labels=game.with_truth)
            family = Family(GradedClients(sizes, self._mixes), _SHADOW_CLIENTS)
            self._adding = attack.prepare_for_clients(pooled, [family])
        self._updates: list[tuple[int, int]] = []  # by round and client
        # For each property and question: a control's secret, or None for a real update.
        self._asked: list[list[bool | None]] = [[] for _ in joint]

    def wants(self, view: View) -> bool:
        return True

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        self._number += 1
        protocol, questions, clients = self._job.protocol, [], list[int]()
        for client in view.clients:
            counts = self._game.budget.shrunk(self._label_counts(view.number, client))
            clients.append(self._client(len(clients), counts))
            self._updates.append((view.number, client))
            for index, asked in enumerate(self._asked):
                questions.append(Question(clients[-1], index, counts))
                asked.append(None)
        self._add_up(view, [question.label_counts for question in questions[:: len(self._asked)]])
        messages, rng = [view.messages], numpy_rng(self._seed, "control", self._number)
        assert protocol.surrogate is not None
        for index in [*range(len(self._asked))] * self._control_pairs():
            for secret, records in enumerate(self._pair(index, rng)):
                counts = np.bincount(records.labels.numpy(), minlength=len(self._usual))
                clients.append(self._client(len(clients), counts))
                questions.append(Question(clients[-1], index, counts))
                self._asked[index].append(bool(secret))
                seed = int(rng.integers(2**31))
                messages.append(protocol.surrogate.update(view.weights, records, seed)[None])
        every = replace(
            view, number=self._number, clients=tuple(clients), messages=torch.cat(messages)
        )
        self._attacker.observe(self._job.observer.see(every, protocol), questions)

    def score(self, against: References) -> Findings:
        found = Findings()
        for index in range(len(self._asked)):
            self._score(index, against, found)
        return found

    def _score(self, index: int, against: References, found: Findings) -> None:
        scenario, game, about = self._scenario, self._game, self._scenario.properties[index]
        answers, asked = self._attacker.guess(index), self._asked[index]
        real = np.array([secret is None for secret in asked])
        controls = [secret for secret in asked if secret is not None]
        auc = float(roc_auc_score(controls, answers.log_odds[~real]))
        trials, usual = (
            self._trials(answers.log_odds[real]),
            float(self._population.prevalence[index]),
        )
        trials, learners = self._added_up(index, trials, auc) or (trials, answers.learners)
        sought = Sought(
            property=about.rule,
            population_share=usual,
            control_auc=auc,
            control_updates=len(controls),
            control_passed=auc >= CONTROL_AUC,
            guesses=guesses(trials, about.holds),
        )
        found.sought.append(sought)
        if not game.with_truth:
            found.unscored.append(
                Unscored(attribute=about.attribute, property=about.rule, reason=_NO_TRUTH)
            )
            return
        shares = np.array([about.holds[trial.rows].mean() for trial in trials])
        labels = (scenario.labels.codes[trial.rows] for trial in trials)
        odds = np.array([label_only_odds(self._population, index, own) for own in labels])
        name, messages = "natural" if game.by_round else "holders", max(x.updates for x in trials)
        secret = secret_of(self._job, about, name, messages)
        score = scored(secret, trials, shares > usual, odds, learners, against)
        if isinstance(score, Leakage):
            failed = f"the positive control reached only AUC {auc:.2f}; {_CONTROL_REMEDY}"
            found.leakage.append(score if sought.control_passed else inconclusive(score, failed))
        else:
            found.unscored.append(score)
        if not game.by_round:
            clients = [trial.client for trial in trials], shares, [x.score for x in trials], odds
            found.rankings.append(ranking(about.rule, usual, *clients))

    def _add_up(self, view: RoundView, counts: list[Ints]) -> None:
        following, number = self._following, min(self._number, self._rounds)
        if self._adding and counts and number in following.real_rounds:
            seen = self._job.observer.see(replace(view, number=self._number), self._job.protocol)
            answering = partial(np.full, fill_value=number in following.rounds)
            self._adding.begin(seen, 0, number in following.detailed, answering)
            owners = np.array([self._owners.setdefault(c, len(self._owners)) for c in view.clients])
            self._adding.observe(0, Answers(owners, seen.messages, np.stack(counts), None))

    def _added_up(
        self, index: int, trials: list[ClientTrial], control: float
    ) -> tuple[list[ClientTrial], list[str]] | None:
        """Score whole clients, unless their shadows fare worse than the control's updates."""
        if not self._adding:
            return None
        episodes = [(self._owners.get(trial.client, -1), [0]) for trial in trials]
        found = self._adding.estimate(0, index, episodes, [[0]])
        # The control sets none against half, so the shadows' thirds at each end are compared.
        low, high = np.quantile(found.shadow_shares, [1 / 3, 2 / 3])
        ends = (found.shadow_shares <= low) | (found.shadow_shares > high)
        if (
            high == found.shadow_shares.max()
            or roc_auc_score(found.shadow_shares[ends] > high, found.shadow_estimates[ends])
            < control - _AS_GOOD
        ):
            return None
        last = {client: self._game.sizes[number, client] for number, client in self._updates}
        scores, _ = above_average(found, [last[trial.client] for trial in trials])
        return [
            replace(x, score=score) for x, score in zip(trials, scores, strict=True)
        ], found.learners

    def _trials(self, log_odds: Floats) -> list[ClientTrial]:
        """The population is the clients together, so "more than it" is "above their average".

        Centering also takes out whatever the shadows get wrong about all clients alike.
        """
        mean = np.average(log_odds, weights=[self._game.sizes[key] for key in self._updates])
        by_trial: dict[tuple[int, int], tuple[int, list[float]]] = {}
        for (number, client), score in zip(self._updates, log_odds - mean, strict=True):
            key = client, number * self._game.by_round
            by_trial.setdefault(key, (number, []))[1].append(score)
        return [
            ClientTrial(
                client, self._job.schedule.draw(client, number).rows, len(own), float(np.mean(own))
            )
            for (client, _), (number, own) in by_trial.items()
        ]

    def _label_counts(self, number: int, client: int) -> Floats | Ints:
        """Without the truth they are only the usual mix, at the size that the client reported."""
        if not self._game.with_truth:
            return self._usual * self._game.sizes[number, client]
        return self._counted(self._job.schedule.draw(client, number).rows)

    def _counted(self, rows: Ints) -> Ints:
        return np.bincount(self._scenario.labels.codes[rows], minlength=len(self._usual))

    def _label_mixes(self) -> Floats:
        """Some real clients' shares of each label; without the truth, a guess at their spread."""
        rng, every = numpy_rng(self._seed, "mixes"), self._scenario.partitions
        if not self._game.with_truth:
            return rng.dirichlet(_LABEL_CONCENTRATION * self._usual + 1e-3, _MIXES)
        counts = [self._counted(every[at]) for at in rng.permutation(len(every))[:_MIXES]]
        return np.array([(own + self._usual) / (own.sum() + 1) for own in counts])

    def _client(self, row: int, counts: Ints) -> int:
        """A number of its own for this row, which also names the nearest mix of labels."""
        apart = np.abs(self._mixes - counts / max(counts.sum(), 1)).sum(axis=1)
        return row * len(self._mixes) + int(apart.argmin())

    def _control_pairs(self) -> int:
        """This round's part of them, so that they spread evenly over the run."""
        before, after = (min(n, self._rounds) for n in (self._number - 1, self._number))
        return math.ceil(_CONTROL_PAIRS * after / self._rounds) - math.ceil(
            _CONTROL_PAIRS * before / self._rounds
        )

    def _pair(self, index: int, rng: np.random.Generator) -> list[Records]:
        scenario, size = self._scenario, self._game.budget.typical
        spare = scenario.attacker_folds[FOLDS]
        pair = planted_pair(scenario.labels.codes, scenario.holds[index], spare, size, rng)
        return [scenario.records.subset(rows) for rows in pair]


def with_label_mixes(population: Population, mixes: Floats) -> Population:
    """A stratum for each mix of labels, in which a label's records are as in the population.

    Real clients differ in their labels for reasons of their own. Shadows that did not would teach
    the attacker to take such a difference for the property.
    """
    joint = population.frequencies[0]
    by_label = joint.sum(axis=1, keepdims=True)
    given = np.divide(joint, by_label, out=np.full(joint.shape, 0.5), where=by_label > 0)
    strata = np.arange(len(mixes))
    frequencies = given * mixes[:, None, None]
    return Population(frequencies, strata, population.prevalence, [strata for _ in joint])
