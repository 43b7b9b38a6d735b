"""The guess at a person's secret from the rest of their record, which sees no message."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.common.arrays import Floats, Ints
from fedlpl.modalities.spaces import Table
from fedlpl.models.network import Records

_WIDTH = 256  # of the sketch of a record that is no row of a small table
_TREES, _TREE_RATE = 60, 0.15
_MIN_FOR_TREES, _MAX_CODES_FOR_TREES = 200, 8
_NEVER = 1e-6
_DEPTH, _RESTATED = 3, 0.995  # of a tree that reads a secret off the inputs, and its accuracy


def imputed(known: MessageKnowledge, own: Ints, asked: Records, hidden: Tensor | None) -> Tensor:
    """Return [record, code]: the log-chance of each code, if all were equally common.

    It is the mean of a linear model and boosted trees, which learn from the attacker's records and
    their `own` codes. They get the label and all but the `hidden` features, or else every feature.
    """
    learners = known.once(_label_learners) if hidden is None else _learners(known, own, hidden)
    chances = np.full((len(asked), known.classes if hidden is None else 2), _NEVER)
    for learner in learners:
        chances[:, learner.classes_] += learner.predict_proba(features_of(known, asked, hidden))
    shares = torch.from_numpy(chances / chances.sum(axis=1, keepdims=True))
    return shares.log().to(known.device, torch.float32)


def _label_learners(known: MessageKnowledge) -> list[Any]:
    return _learners(known, known.own.labels.numpy(), None)


def _learners(known: MessageKnowledge, own: Ints, hidden: Tensor | None) -> list[Any]:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    taught = known.sample(known.space.blind_records)
    codes, features = own[: len(taught)], features_of(known, taught, hidden)
    if (count := len(np.unique(codes))) < 2:
        return []
    solver = "newton-cholesky" if count == 2 else "lbfgs"
    learners = [LogisticRegression(class_weight="balanced", solver=solver)]
    if len(taught) >= _MIN_FOR_TREES and count <= _MAX_CODES_FOR_TREES:
        how = {"max_iter": _TREES, "learning_rate": _TREE_RATE, "early_stopping": False}
        learners.append(HistGradientBoostingClassifier(class_weight="balanced", **how))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a search stopped early
        return [learner.fit(features, codes) for learner in learners]


def features_of(known: MessageKnowledge, records: Records, hidden: Tensor | None = None) -> Floats:
    """Return a row of numbers for each record. Its label stands in for any `hidden` features."""
    inputs = records.inputs.to(known.device)
    if not inputs.is_floating_point():
        bags = torch.zeros(len(inputs), _WIDTH, device=known.device)
        rows = bags.scatter_(1, inputs.flatten(1) % _WIDTH, 1.0)
    else:
        rows = known.space.standardized(inputs).flatten(1)
    if hidden is not None:
        labels = torch.nn.functional.one_hot(records.labels.to(known.device), known.classes)
        rows = torch.cat([rows.index_fill(1, hidden, 0.0), labels.to(rows)], dim=1)
    elif rows.shape[1] > _WIDTH and not isinstance(known.space, Table):
        generator, size = known.generator("sketch"), (rows.shape[1], _WIDTH)
        sketch = torch.randn(size, generator=generator, device=known.device)
        rows = rows @ sketch / math.sqrt(len(sketch))
    return rows.cpu().numpy()


def restating(known: MessageKnowledge, own: Ints) -> list[int]:
    """Return the columns of a table off which a secret can be read exactly, if there are any."""
    from sklearn.tree import DecisionTreeClassifier

    assert isinstance(known.space, Table)
    inputs = known.sample(known.space.blind_records).inputs.cpu().numpy()
    tree = DecisionTreeClassifier(max_depth=_DEPTH, class_weight="balanced", random_state=0)
    codes, column_of, found = own[: len(inputs)], known.space.column_of.cpu().numpy(), list[int]()
    while True:  # a category's two flags each restate it
        right = tree.fit(inputs * ~np.isin(column_of, found), codes).predict(inputs) == codes
        if min(right[codes == code].mean() for code in np.unique(codes)) < _RESTATED:
            return sorted(set(found))
        found += column_of[tree.feature_importances_ > 0].tolist()
