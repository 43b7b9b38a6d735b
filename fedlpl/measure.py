"""The one measurement: a source's rounds go past each question's attacker, which is then scored."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.core import Answer, Challenger, Question, Source
from fedlpl.errors import DivergenceError
from fedlpl.federation.evaluation import HeldOut
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, majority_and_utility
from fedlpl.metrics.judge import CONTROL_AUC, judge
from fedlpl.metrics.leakage import References
from fedlpl.metrics.refutation import check_gains
from fedlpl.metrics.utility import utilities
from fedlpl.models.network import Records
from fedlpl.results.finding import Finding
from fedlpl.results.simulation import Leakage, Unscored
from fedlpl.runtime.gauges import stepwise
from fedlpl.sharing.view import RoundView
from fedlpl.storage.checkpoints import Checkpoint

_BEFORE_SCORING = 0.9  # of the work


def measure(
    source: Source,
    questions: Sequence[Question],
    progress: Callable[[int], None] = lambda number: None,
    checkpoint: Checkpoint | None = None,
) -> "Measurement":
    """Put the questions to one pass over the source's rounds. `progress` hears of each round."""
    challengers = [game.start(source, attack) for game, attack in questions]
    start = checkpoint.restore(challengers, source.knowledge.device) if checkpoint else None
    with closing(source.rounds(start)) as views:
        for view in stepwise(
            views, source.knowledge.plan.rounds, _BEFORE_SCORING, attrgetter("number")
        ):
            for challenger in stepwise(challengers, len(challengers), 1):
                challenger.observe(view)
            if isinstance(view, RoundView):
                if checkpoint:
                    checkpoint.keep(source.state, challengers)
                progress(view.number)
    return Measurement(source, questions, challengers)


@dataclass(frozen=True)
class Measurement:
    """A source whose rounds are over, and the challengers that saw them."""

    source: Source
    questions: Sequence[Question]
    challengers: Sequence[Challenger]

    @cached_property
    def answers(self) -> list[Answer]:
        """One for each question, with every finding bounded and judged."""
        answers = []
        for question, challenger in zip(self.questions, self.challengers, strict=True):
            answer = challenger.answer(self._references)
            left_out = [self._bounded(question, entry) for entry in question.game.unscored]
            sighted = any(map(_passes_for_a_control, answer.findings))
            findings = [*left_out, *(self._judged(question, x, sighted) for x in answer.findings)]
            check_gains(each for each in findings if isinstance(each, Leakage))
            answers.append(replace(answer, findings=findings))
        return answers

    @cached_property
    def predictions(self) -> tuple[Tensor, Records, Ints]:
        """The best that the server can do on the task: its outputs, the records, and their rows."""
        source, data = self.source, self.source.truth.data
        if refitted := next(filter(None, (each.predictions() for each in self.challengers)), None):
            chances, rows = refitted
            records = data.records.subset(rows)
            return records.loss.outputs(torch.from_numpy(chances)), records, rows
        return *predicted(source, data.split.held_out), data.split.held_out

    @cached_property
    def metrics(self) -> dict[str, float]:
        """How good those predictions are, by each metric of the task."""
        return utilities(*self.predictions[:2])

    @property
    def majority_and_utility(self) -> tuple[float, float]:
        """The accuracy of guessing, and the bits that the model gains over it."""
        data = self.source.truth.data
        return majority_and_utility(
            self.metrics["accuracy"], data.labels.codes[data.split.held_out]
        )

    @cached_property
    def _references(self) -> References:
        """A second attacker on the same game adds no test, and so changes no verdict of ours."""
        played = zip(self.questions, self.challengers, strict=True)
        tests = sum({question.game: challenger.tests for question, challenger in played}.values())
        return References(
            TESTS_PER_ATTRIBUTE * max(tests, 1),
            self.majority_and_utility[1] if tests else 0.0,
            lambda values, messages: self.source.bounds.of_messages(values, messages),
            lambda values: self.source.bounds.of_site(values),
        )

    def _bounded(self, question: Question, entry: Unscored) -> Unscored:
        """A proof holds for a secret that could not be scored, too."""
        game = question.game
        values = next((about.values for about in game.secrets if about.rule == entry.about), 2)
        bound = self._references.bound(game.risk, values, game.span)
        return entry.model_copy(update={"gain_bound_bits": bound})

    def _judged(self, question: Question, finding: Finding, sighted: bool) -> Finding:
        """Whatever was not shown is inconclusive under a caveat, or if the control fails.

        An attacker that is `sighted` has shown on another secret what the control would.
        """
        if isinstance(finding, Unscored):
            return self._bounded(question, finding)
        finding = judge(finding, *self.source.caveats)
        if isinstance(finding, Leakage) and finding.verdict == "not shown" and not sighted:
            return judge(finding, self._failed_control(question))
        return finding

    def _failed_control(self, question: Question) -> str | None:
        """It is run when first needed, and serves every defense of the study."""
        aucs, key = self.source.control_aucs, (question.game.lasts, type(question.attack))
        if key not in aucs:
            if (control := self.source.control(question.game)) is None:
                return None
            aucs[key] = _auc_of(control[0], Question(control[1], question.attack))
        if aucs[key] >= CONTROL_AUC:
            return None
        return (
            f"with the defense off, the attacker reached only AUC {aucs[key]:.2f} on a planted "
            "input column, so it may be blind here; try --observer server, fewer --local-steps, or "
            "another --model"
        )


def predicted(source: Source, rows: Ints) -> tuple[Tensor, Records]:
    """Return the trained model's outputs on rows that it was not trained on, and their records."""
    federation, trained, data = source.federation, source.trained, source.federation.data
    network = federation.protocol.network(source.knowledge.device)
    network.load(trained.weights, trained.statistics)
    unseen = HeldOut(
        replace(federation, data=replace(data, split=replace(data.split, held_out=rows)))
    )
    number = trained.curve[-1].round if trained.curve else 0
    return unseen.outputs(network, number, trained.states), unseen.records


def _passes_for_a_control(finding: Finding) -> bool:
    """Say whether a leak closes as much of the labels' gap to certainty as a control must."""
    if not (isinstance(finding, Leakage) and finding.verdict == "leaks"):
        return False
    return 1 - finding.auc <= 2 * (1 - CONTROL_AUC) * (1 - finding.label_only_auc)


def _auc_of(source: Source, question: Question) -> float:
    with suppress(DivergenceError):
        (challenger,) = measure(source, [question]).challengers
        findings = challenger.answer(References()).findings
        return next((each.auc for each in findings if isinstance(each, Leakage)), 0.5)
    return 0.5
