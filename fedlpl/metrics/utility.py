"""How well a model does its task, by each `--metric`, and how much of that can be luck."""

import math
from collections.abc import Callable
from statistics import stdev

import numpy as np
import torch
from sklearn.metrics import f1_score, r2_score, recall_score, roc_auc_score
from torch import Tensor
from torch.nn.functional import one_hot

from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.metrics.gain import RecordTrials
from fedlpl.models.network import Records

_Score = Callable[[Tensor, Records], float | None]

_SHUFFLES, _FEWEST_SHUFFLES = 200, 10  # shared among the model's outputs


def utilities(outputs: Tensor, records: Records) -> dict[str, float]:
    """Return those of the task's metrics that these records define."""
    names = records.loss.metrics if len(records) else ()
    return {n: value for n in names if (value := METRICS[n](outputs, records)) is not None}


def by_guessing(records: Records, classes: int) -> dict[str, float]:
    """Return, by metric, the most that a model scores which gives every record the same answer."""
    shares = records.labels.bincount(minlength=classes) / len(records)
    sure = one_hot(shares.topk(min(2, classes)).indices, classes).to(shares)
    answers = records.loss.outputs(torch.cat([shares[None], sure]))
    tried = [utilities(answer.expand(len(records), -1), records) for answer in answers]
    return {name: max(scores[name] for scores in tried if name in scores) for name in tried[0]}


def _accuracy(outputs: Tensor, records: Records) -> float:
    return int((records.loss.labels(outputs) == records.labels).sum()) / len(records)


def _balanced_accuracy(outputs: Tensor, records: Records) -> float:
    truth, answers = records.labels.numpy(), records.loss.labels(outputs).numpy()
    return float(recall_score(truth, answers, labels=np.unique(truth), average="macro"))


def _questions(outputs: Tensor, records: Records) -> list[tuple[Bools, Floats, Bools]]:
    """Return the truth, the scores and the answers for each tag or class; of two, the second."""
    if records.targets is not None:
        truth, scores, answers = records.targets > 0, outputs, outputs > 0
    else:
        truth = one_hot(records.labels, outputs.shape[1]).bool()
        answers = one_hot(outputs.argmax(dim=1), outputs.shape[1]).bool()
        scores = outputs.double().log_softmax(dim=1)
    questions = list(zip(truth.T.numpy(), scores.T.numpy(), answers.T.numpy(), strict=True))
    return questions[1:] if records.targets is None and len(questions) == 2 else questions


def _auroc(outputs: Tensor, records: Records) -> float | None:
    aucs = [
        roc_auc_score(truth, scores)
        for truth, scores, _ in _questions(outputs, records)
        if truth.any() and not truth.all()
    ]
    return float(np.mean(aucs)) if aucs else None


def _f1(outputs: Tensor, records: Records) -> float | None:
    scores = [
        f1_score(truth, answers)
        for truth, _, answers in _questions(outputs, records)
        if (truth | answers).any()
    ]
    return float(np.mean(scores)) if scores else None


def _r2(outputs: Tensor, records: Records) -> float | None:
    assert records.targets is not None
    targets = records.targets.double().numpy()
    return float(r2_score(targets, outputs.double().numpy())) if np.ptp(targets) > 1e-6 else None


METRICS: dict[str, _Score] = {
    "accuracy": _accuracy,
    "balanced-accuracy": _balanced_accuracy,
    "auroc": _auroc,
    "f1": _f1,
    "r2": _r2,
}


def chance_deviation(
    metric: str, outputs: Tensor, records: Records, units: Ints, rng: np.random.Generator
) -> float | None:
    """Return how far the metric strays where these outputs have nothing to do with the labels.

    That is far where a class is rare. The rows of one unit count as one.
    """
    count = max(_SHUFFLES // outputs.shape[1], _FEWEST_SHUFFLES)
    orders = (torch.from_numpy(rng.permutation(len(records))) for _ in range(count))
    shuffled = (METRICS[metric](outputs[order], records) for order in orders)
    scores = [score for score in shuffled if score is not None]
    if len(scores) < 2:
        return None
    return stdev(scores) * math.sqrt(len(units) / RecordTrials(units).effective)
