import itertools

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

from fedlpl.attacks.property.features import pooled_magnitudes
from fedlpl.attacks.property.learners import fit_likelihood_ratio, stack
from fedlpl.attacks.property.priors import LabelOnly, PlantedPrior, Population, Prior
from fedlpl.training.batching import Batching

TABLE = np.array([[0.4, 0.2, 0.1], [0.05, 0.05, 0.2]])  # [has the property, label]


@pytest.mark.parametrize("prior", [PlantedPrior(0.5), PlantedPrior(1.0), Prior()], ids=str)
def test_the_label_only_guess_is_bayes_rule_by_enumeration(prior):
    labels, mass = [0, 2, 2, 1], [0.0, 0.0]
    given = TABLE / TABLE.sum(axis=1, keepdims=True)
    patterns = list(itertools.product((0, 1), repeat=4))
    for has in patterns:
        if prior == Prior():
            mass[sum(has) > 0.3 * 4] += TABLE[has, labels].prod()
        elif sum(has) in (0, prior.planted(4)):
            alike = sum(sum(other) == sum(has) for other in patterns)
            mass[sum(has) > 0] += given[has, labels].prod() / alike
    population = Population(TABLE[None, None], np.zeros(1, int), np.array([0.3]), [])
    odds = LabelOnly(prior, Batching(4), population).log_odds(0, 0, np.bincount(labels))
    assert expit(odds) == pytest.approx(mass[1] / sum(mass))


def test_magnitudes_have_the_papers_size_and_ignore_sign_and_scale():
    shapes = [(32, 3, 3, 3), (32,), (64, 32, 3, 3), (128, 64, 3, 3), (256, 3072), (2, 256)]
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(1, *shape, generator=generator) for shape in shapes]
    features = pooled_magnitudes(tensors)
    assert features.shape == (1, 5728)
    assert_close(pooled_magnitudes(-3 * tensor for tensor in tensors), features)


def test_the_stack_takes_a_useful_learner_and_leaves_the_useless():
    rng = np.random.default_rng(0)
    secrets = rng.random(4000) < 0.5
    label_odds = rng.normal(secrets - 0.5)
    scores = np.column_stack([-rng.normal(secrets), rng.normal(2 * secrets), np.zeros(4000)])

    def played(learners):
        columns = np.column_stack([label_odds, scores[:, learners]])
        stacked = stack(columns, secrets / 2, columns, worth=1000)
        known = stacked.shadows, np.zeros(4000), label_odds
        return stacked.chosen, fit_likelihood_ratio(*known, secrets, worth=1000).log_odds(*known)

    chosen, odds = played([0, 1, 2])
    assert chosen == [2]
    best = 0.943  # two independent Gaussians: Phi(sqrt((1 + 4) / 2))
    assert roc_auc_score(secrets, odds) == pytest.approx(best, abs=0.01)
    assert odds == pytest.approx(label_odds + 2 * (scores[:, 1] - 1), abs=0.4)  # Bayes' rule
    assert played([0, 2])[1] == pytest.approx(label_odds, abs=1e-4)
