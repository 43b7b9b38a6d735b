"""A picture of the representation, for the eye only: no figure in a result rests on it."""

import numpy as np
from sklearn.manifold import TSNE

from fedlpl.common.arrays import Floats

POINTS = 400


def in_two_dimensions(features: Floats, seed: int) -> list[tuple[float, float]]:
    # t-SNE needs points that differ, and a collapsed representation has none.
    spread = float(features.std(axis=0).mean())
    jitter = np.random.default_rng(seed).normal(0, 1e-4 * spread or 1.0, features.shape)
    perplexity = min(30, (len(features) - 1) / 3)
    method = TSNE(perplexity=perplexity, max_iter=400, init="random", random_state=seed)
    return [(x, y) for x, y in method.fit_transform(features + jitter).astype(float).round(2)]
