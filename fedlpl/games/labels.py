"""The labels game: how many records of each class lie behind a message."""

import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, MessageAttack
from fedlpl.attacks.labels import rounded
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger
from fedlpl.games.messages import MessageChallenger, MessageGame, Sent
from fedlpl.metrics.means import Trial


class LabelCounts(MessageGame):
    name, asks = "labels", "labels"
    risk = "labels"

    def challenger(self, job: Job, attack: MessageAttack) -> Challenger:
        return _LabelChallenger(job, attack, self.trials)

    def headline(self, scenario: Scenario) -> str:
        return "label_accuracy"


class _LabelChallenger(MessageChallenger):
    def _shape(self) -> tuple[int, ...]:
        return (self._known.classes,)

    def _judge(self, sent: Sent, guess: Guess) -> None:
        known, labels = self._known, torch.from_numpy(self._scenario.labels.codes[sent.rows])
        true, own = (torch.bincount(x, minlength=known.classes) for x in (labels, known.own.labels))
        usual = rounded(own / own.sum(), known.records)
        ours, theirs = (
            {"label_accuracy": label_accuracy(true, x.cpu())} for x in (guess.values, usual)
        )
        self._scored.append(Trial(scores=ours, blind={"usual counts": theirs}))


def label_accuracy(true: Tensor, guessed: Tensor) -> float:
    """The share of a batch's labels that two sets of counts have in common.

    >>> label_accuracy(torch.tensor([3, 1]), torch.tensor([2, 2]))
    0.75
    """
    return float(torch.minimum(true, guessed).sum() / max(int(true.sum()), int(guessed.sum())))
