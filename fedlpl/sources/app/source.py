"""Attacks the trace of a user's own Flower app."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
from torch import nn

from fedlpl.attacks.property.knowledge import Auxiliary, Population
from fedlpl.common.arrays import Floats, Ints
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.games import recorded_scores
from fedlpl.games.recorded import Answers, AppAttacker, Budget, budget, population_of
from fedlpl.games.recorded_scores import Update
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, majority_and_utility
from fedlpl.metrics.leakage import References, Secret
from fedlpl.models.network import Records
from fedlpl.models.random_layers import global_seed
from fedlpl.report.app import threat_model
from fedlpl.results.simulation import (
    AppAttack,
    CurvePoint,
    Data,
    Leakage,
    Result,
    Run,
    Sought,
    Unscored,
)
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.runtime.threads import single_threaded
from fedlpl.sources.app.data import OwnRows, Truth, own_rows, read_truth
from fedlpl.sources.app.model import AppModel, Fit, fit, open_model
from fedlpl.sources.app.rounds import AppRun, Round, choose_run
from fedlpl.workflows.simulate import Progress

_MIN_OF_A_KIND = 5  # auxiliary records with a property, and without, in each part
_SIZE_IF_UNKNOWN = 100
_CHECKPOINTS = 15
_MAX_EVALUATED = 10_000
_PASSING_AUC = 0.8
_MIXES = 64
_LABEL_CONCENTRATION = 20.0  # a quarter, say, give or take a tenth
_NO_TRUTH = "no --truth was given, so there is nothing to check the guesses against"


@dataclass(frozen=True)
class AppTrace:
    """A trace that has been checked against the model and data, and is ready to be attacked."""

    request: AttackSettings
    run: AppRun
    own: OwnRows
    truth: Truth | None
    model: AppModel
    population: Population
    parts: list[Ints]  # of the auxiliary rows: two folds, and the control's
    spend: Budget
    fit: Fit

    @property
    def steps(self) -> int:
        return len(self.run.numbers)

    @property
    def learning_rate(self) -> float:
        """The scale is fitted on stand-ins that use each of their records `stretch` times."""
        return self.fit.scale / self.spend.stretch

    def attack(self, progress: Progress) -> Result:
        with single_threaded(), global_seed(self.request.seed or 0):
            return self._attack(progress)

    def _attack(self, progress: Progress) -> Result:
        own, numbers = self.own, self.run.numbers
        attacker = AppAttacker(
            self.model.readable,
            self.fit,
            self.spend,
            Auxiliary(own.records, own.holds, np.arange(len(own.records)), self.parts[:2]),
            self.parts[2],
            self.population,
            self._label_mixes(),
            told_labels=self.truth is not None,
            rounds=len(numbers),
            most_senders=len(self.run.names),
            seed=self.request.seed or 0,
        )
        updates: list[Update] = []
        curve: dict[int, CurvePoint] = {}
        on_the_curve = set(numbers[:: math.ceil(len(numbers) / _CHECKPOINTS)])
        for sent in self.run.rounds(self.model.raw):
            progress("attacking the rounds", numbers.index(sent.number))
            counts = dict(self._label_counts(sent))
            attacker.observe(sent, counts)
            updates += [Update(node, sent.number, round(n.sum())) for node, n in counts.items()]
            if sent.number in on_the_curve or not curve:
                curve[sent.number] = self.model.checkpoint(sent, self._evaluated)
        curve[sent.number] = self.model.checkpoint(sent, self._evaluated)
        progress("scoring", self.steps)
        answers = [attacker.answers(index) for index in range(len(own.properties))]
        digest = hashlib.sha256(sent.weights.numpy().tobytes()).hexdigest()
        return self._result(updates, answers, list(curve.values()), digest)

    @cached_property
    def _evaluated(self) -> Records:
        """Drawn at random, since the user's rows may be sorted by label."""
        rows = numpy_rng(self.request.seed or 0, "evaluated").permutation(len(self.own.records))
        return self.own.records.subset(np.sort(rows[:_MAX_EVALUATED]))

    def _label_mixes(self) -> Floats:
        """Some real clients' shares of each label; without the truth, a guess at their spread."""
        rng, usual = numpy_rng(self.request.seed or 0, "mixes"), self._usual_labels
        if self.truth is None:
            return rng.dirichlet(_LABEL_CONCENTRATION * usual + 1e-3, _MIXES)
        every = list(self.truth.rows.values())
        some = (every[at] for at in rng.permutation(len(every))[:_MIXES])
        counts = [np.bincount(self.truth.labels[rows], minlength=len(usual)) for rows in some]
        return np.array([(own + usual) / (own.sum() + 1) for own in counts])

    @property
    def _usual_labels(self) -> Floats:
        shares: Floats = self.population.frequencies[0, 0].sum(axis=0)
        return shares

    def _label_counts(self, sent: Round) -> Iterator[tuple[int, Floats | Ints]]:
        """Without the truth they are only the usual mix, at the size that the client reported."""
        usual = self._usual_labels
        for node in sent.nodes:
            if self.truth is None:
                yield node, usual * _size(self.run, None, sent.number, node)
            elif (rows := self.truth.rows.get(self.truth.key(node, sent.number))) is not None:
                yield node, np.bincount(self.truth.labels[rows], minlength=len(usual))

    def _result(
        self, updates: list[Update], answers: list[Answers], curve: list[CurvePoint], digest: str
    ) -> Result:
        own, run, truth, request = self.own, self.run, self.truth, self.request
        labels = self._evaluated.labels.numpy()
        majority, utility = majority_and_utility(curve[-1].accuracy, labels)
        against = References(TESTS_PER_ATTRIBUTE * len(answers), utility, None)
        found = [self._judged(n, updates, answer, against) for n, answer in enumerate(answers)]
        attack = AppAttack(
            run=str(run.id),
            with_truth=truth is not None,
            by_round=bool(truth and truth.by_round),
            updates=len(updates),
            imitation=self.fit.description,
            agreement=self.fit.agreement,
            properties=[sought for sought, _ in found],
        )
        scored = Run(
            defense="as recorded",
            settings={},
            learning_rate=self.learning_rate,
            accuracy=curve[-1].accuracy,
            majority_accuracy=majority,
            utility_bits=utility,
            model_sha256=digest,
            updates_per_second=run.updates_per_second,
            guarantees=[],
            unprotected=[],
            bound_covers=None,
            leakage=[score for _, score in found if isinstance(score, Leakage)],
            unscored=[score for _, score in found if isinstance(score, Unscored)],
            learning_curve=curve,
            rankings=[
                recorded_scores.ranking(sought, run.names, truth, self.population, index)
                for index, sought in enumerate(attack.properties)
                if truth and not truth.by_round
            ],
        )
        sizes = {update.node: update.size for update in updates}
        data = Data(
            name=own.dataset.name,
            credit=own.dataset.credit,
            rows=len(own.records),
            attacker_rows=len(self.parts[0]) + len(self.parts[1]),
            held_out_rows=len(self.parts[2]),
            client_rows=[sizes[node] for node in sorted(sizes, key=run.names.__getitem__)],
            classes=list(map(str, range(self.population.frequencies.shape[-1]))),
            notices=run.notices,
        )
        study = {"share": "updates", "clients": len(run.names), "rounds": len(run.numbers)}
        study |= {"task": [request.task or "label"], "seed": request.seed or 0}
        return Result(
            version=version("fedlpl"),
            command=request.command(),
            study=study | {"model": request.model, "data": request.data},
            data=data,
            threat_model=threat_model(attack, data),
            runs=[scored],
            attack=attack,
        )

    def _judged(
        self, index: int, updates: list[Update], answer: Answers, against: References
    ) -> tuple[Sought, Leakage | Unscored]:
        about, truth, inputs = self.own.properties[index], self.truth, self.own.inputs
        trials = recorded_scores.trials_of(updates, answer.log_odds, bool(truth and truth.by_round))
        sought = Sought(
            property=about.rule,
            population_share=float(self.population.prevalence[index]),
            control_auc=answer.control_auc,
            control_updates=answer.control_updates,
            control_passed=answer.control_auc >= _PASSING_AUC,
            guesses=recorded_scores.guesses(trials, self.run.names, truth, index),
        )
        if truth is None:
            return sought, Unscored(
                attribute=about.attribute, property=about.rule, reason=_NO_TRUTH
            )
        secret = Secret(
            about.attribute,
            about.rule,
            model_input=inputs is None or any(name in inputs for name in about.columns),
            game="natural" if truth.by_round else "holders",
            observer="server",
            messages_per_trial=max(trial.updates for trial in trials),
        )
        learners, population = answer.learners, self.population
        return sought, recorded_scores.scored(
            secret, trials, learners, truth, population, index, against
        )


def open_app(folder: Path, request: AttackSettings) -> AppTrace:
    """Raises InputError, before any long work, for whatever does not fit the trace."""
    with single_threaded(), global_seed(request.seed or 0):
        return _opened(choose_run(folder, request.run), request)


def _opened(run: AppRun, request: AttackSettings) -> AppTrace:
    own, rng = own_rows(request), numpy_rng(request.seed or 0, "parts")
    parts = _parts(own, rng)
    model, first = open_model(str(request.model), own.records, run)
    truth = read_truth(request, own, run) if request.truth else None
    labels, holds = (
        (truth.labels, truth.holds) if truth else (own.records.labels.numpy(), own.holds)
    )
    if labels.max() >= model.classes:
        raise InputError(
            f"--truth has labels past the model's {model.classes} classes; check --task"
        )
    sizes = [size for key in run.replies if (size := _size(run, truth, *key))]
    spend = budget(sizes, own.records, len(run.numbers))
    known = own.records.subset(np.concatenate(parts[:2]))
    fitted = fit(model, request.train, first, known, spend.typical, spend.stretch, rng)
    run.notices.extend(_notices(run, truth, model.raw, first))
    population = population_of(labels, holds, model.classes)
    return AppTrace(request, run, own, truth, model, population, parts, spend, fitted)


def _size(run: AppRun, truth: Truth | None, number: int, node: int) -> int:
    if truth is not None:
        return len(truth.rows.get(truth.key(node, number), ()))
    return max(run.replies[number, node].examples or _SIZE_IF_UNKNOWN, 1)


def _parts(own: OwnRows, rng: np.random.Generator) -> list[Ints]:
    rows = len(own.records)
    parts: list[Ints] = [*np.split(rng.permutation(rows), [rows * 3 // 8, rows * 3 // 4])]
    scarce = [
        f"--sensitive {about.rule}: --data has {about.holds.sum():,} records with it and "
        f"{(~about.holds).sum():,} without, too few to learn from and to check on; bring more"
        for about in own.properties
        if any(np.bincount(about.holds[p], minlength=2).min() < _MIN_OF_A_KIND for p in parts)
    ]
    if scarce:
        raise InputError(scarce)
    return parts


def _notices(run: AppRun, truth: Truth | None, model: nn.Module, first: Round) -> Iterator[str]:
    if truth is None and not all(reply.examples for reply in run.replies.values()):
        yield f"replies without num-examples are taken to be of {_SIZE_IF_UNKNOWN} records"
    if any(b.is_floating_point() and name in first.state for name, b in model.named_buffers()):
        yield (
            "the clients also send buffers, such as BatchNorm's running means. This attacker does "
            "not read them, and a better one could learn more from them"
        )
