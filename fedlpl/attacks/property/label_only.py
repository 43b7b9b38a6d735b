"""The best possible guess of a batch's secret from its label counts alone.

It is Bayes' rule on the true frequencies, not a fitted model: a weak baseline would overstate
every gain.
"""

import numpy as np

from fedlpl.attacks.property.knowledge import Population
from fedlpl.attacks.property.priors import Prior, log_binomials
from fedlpl.common.arrays import Floats, Ints
from fedlpl.training.batching import Batching

CERTAIN = 30.0  # the log odds that stand for certainty
_MAX_TERMS_AT_ONCE = 2**14
_NEVER = 1e-9  # stands for a frequency of zero


class LabelOnly:
    def __init__(self, prior: Prior, batching: Batching, population: Population) -> None:
        self._prior = prior
        self._batching = batching
        self._population = population
        self._known: dict[tuple[int, int, bytes], float] = {}

    def log_odds(self, stratum: int, index: int, label_counts: Ints) -> float:
        """For the secret of property `index` being yes."""
        key = stratum, index, label_counts.tobytes()
        if key not in self._known:
            self._known[key] = self._work_out(stratum, index, label_counts)
        return self._known[key]

    def _work_out(self, stratum: int, index: int, label_counts: Ints) -> float:
        table = self._population.frequencies[stratum, index]
        joint = self._prior.joint(
            int(label_counts.sum()),
            self._batching,
            float(table[1].sum()),
            float(self._population.prevalence[index]),
        )
        given = (table + _NEVER) / (table + _NEVER).sum(axis=1, keepdims=True)
        likelihood = _likelihood(label_counts, np.log(given[1] / given[0]))
        no, yes = np.logaddexp.reduce(joint + likelihood, axis=1)
        return round(float(np.clip(yes - no, -CERTAIN, CERTAIN)), 9)  # so that ties stay ties


def _likelihood(label_counts: Ints, log_ratios: Floats) -> Floats:
    """log P(labels | m records have the property) - log P(labels | none has), for each m.

    That is the mean, over the ways to pick the m records, of the product of their ratios.
    """
    total: Floats = np.zeros(1)
    for label in np.flatnonzero(label_counts):
        count = int(label_counts[label])
        total = _log_convolve(
            total, log_binomials(count) + log_ratios[label] * np.arange(count + 1)
        )
    return total - log_binomials(len(total) - 1)


def _log_convolve(first: Floats, second: Floats) -> Floats:
    short, long = sorted((first, second), key=len)
    result = np.full(len(short) + len(long) - 1, -np.inf)
    if len(short) * len(result) <= _MAX_TERMS_AT_ONCE:
        terms, shifts = np.full((len(short), len(result)), -np.inf), np.arange(len(short))[:, None]
        terms[shifts, shifts + np.arange(len(long))] = short[:, None] + long
        largest = terms.max(axis=0)
        result[:] = largest + np.log(np.exp(terms - largest).sum(axis=0))
        return result
    for shift, term in enumerate(short):
        window = result[shift : shift + len(long)]
        np.logaddexp(window, long + term, out=window)
    return result
