"""The task's metrics agree with scikit-learn's."""

import pytest
import torch
from sklearn import metrics

from fedlpl.metrics.utility import by_guessing, utilities
from fedlpl.models.network import Records, SquaredLoss, TagLoss


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("classes", [2, 4])
def test_classes(classes):
    outputs = normal(300, classes) + torch.arange(classes) / 2
    labels, answers = (outputs + normal(300, classes, seed=1)).argmax(dim=1), outputs.argmax(dim=1)
    chances = outputs.softmax(dim=1)[:, 1] if classes == 2 else outputs.softmax(dim=1)
    assert utilities(outputs, Records(outputs, labels)) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, answers),
            "balanced-accuracy": metrics.balanced_accuracy_score(labels, answers),
            "auroc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
            "f1": metrics.f1_score(labels, answers, average="binary" if classes == 2 else "macro"),
        }
    )


def test_tags():
    outputs, patterns = normal(300, 2), torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    tags = (outputs + normal(300, 2, seed=1) > 0).float()
    labels = (2 * tags[:, 0] + tags[:, 1]).long()
    found = utilities(outputs, Records(outputs, labels, None, tags, TagLoss(patterns=patterns)))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(tags, outputs > 0))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(tags, outputs))
    assert found["f1"] == pytest.approx(metrics.f1_score(tags, outputs > 0, average="macro"))


def test_numbers():
    outputs, targets = normal(300, 1), normal(300, 1) + normal(300, 1, seed=1)
    loss = SquaredLoss(cuts=torch.zeros(1), means=torch.tensor([-1.0, 1.0]))
    found = utilities(outputs, Records(outputs, (targets[:, 0] > 0).long(), None, targets, loss))
    assert found["r2"] == pytest.approx(metrics.r2_score(targets, outputs))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(targets > 0, outputs > 0))


def test_a_client_with_one_class_has_no_auroc():
    assert "auroc" not in utilities(normal(5, 2), Records(normal(5, 2), torch.zeros(5).long()))


def test_guessing_gets_the_best_single_answer_for_each_metric():
    records = Records(normal(4, 1), torch.tensor([0, 0, 0, 1]))
    expected = {"accuracy": 0.75, "balanced-accuracy": 0.5, "auroc": 0.5, "f1": 0.4}
    assert by_guessing(records, 2) == pytest.approx(expected)
