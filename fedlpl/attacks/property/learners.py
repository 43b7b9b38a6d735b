"""Learners that are fitted once, after the last round, on pooled magnitudes."""

from collections.abc import Callable

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from fedlpl.common.arrays import Floats

Predictor = Callable[[Floats], Floats]


def _forest(features: Floats, shares: Floats, seed: int) -> Predictor:
    forest = RandomForestRegressor(50, min_samples_leaf=5, max_features="sqrt", random_state=seed)
    return forest.fit(features, shares).predict  # type: ignore[no-any-return]


def _ridge(features: Floats, shares: Floats, seed: int) -> Predictor:
    floor = 0.02 / np.sqrt(features.shape[1])  # a fiftieth of a typical magnitude
    logarithm = FunctionTransformer(lambda values: np.log(values.astype(np.float32) + floor))
    ridge = RidgeCV(alphas=features.shape[1] * np.array([0.1, 1.0, 10.0]))
    model = make_pipeline(logarithm, StandardScaler(), ridge)
    return model.fit(features, shares).predict  # type: ignore[no-any-return]


# Each predicts the share of a batch that has the property, which says more than yes or no.
_LEARNERS = {"forest on magnitudes": _forest, "ridge on log magnitudes": _ridge}
_ALL_BUT_NOISE = 0.99  # of a message's energy


def learners_for(noise_share: float) -> dict[str, Callable[[Floats, Floats, int], Predictor]]:
    """The forest is the costly one, and it splits on single features, which such noise drowns."""
    drowned = noise_share > _ALL_BUT_NOISE
    return {name: fit for name, fit in _LEARNERS.items() if not (drowned and fit is _forest)}
