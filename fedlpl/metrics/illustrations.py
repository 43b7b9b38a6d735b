"""What a result shows beside its scores: a ranking, a timeline, a picture. None has a verdict."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import ndtri
from sklearn.manifold import TSNE

from fedlpl.common.arrays import Floats
from fedlpl.results.simulation import Detection, RankedClient, Ranking

_MAX_SMOOTHING = 20
_QUIET_SHARE = 0.99
_LOUDEST = 5.0  # log odds; one certain round must not keep the alarm on for twenty

POINTS = 400


def ranking(
    rule: str,
    population_share: float,
    clients: Sequence[int],
    shares: Iterable[float],
    scores: Iterable[float],
    label_scores: Iterable[float],
) -> Ranking:
    """Return the clients in the attacker's order, each with its true share of the property."""
    ranked = [
        RankedClient(client=client, share=share, score=ours, label_only_score=theirs)
        for client, share, ours, theirs in zip(clients, shares, scores, label_scores, strict=True)
    ]
    ranked.sort(key=lambda client: -client.score)
    return Ranking(property=rule, population_share=population_share, clients=ranked)


def smoothing_for(window: range) -> int:
    """Return how many rounds' scores are averaged, for a property that lasts this long."""
    return min(_MAX_SMOOTHING, max(1, len(window) // 4))


def detection(scores: Floats, negatives: Floats, window: range) -> Detection:
    """Return when an attacker notices a property that is present only in the `window`.

    `scores` has one for each round. The attacker's own `negatives` alone set the threshold.
    """
    smoothing = smoothing_for(window)
    smooth, quiet = _smoothed(scores, smoothing), _smoothed(negatives, smoothing)
    # The quantile rests on few stretches, and can be low by luck. The normal one ignores drift.
    single = np.clip(negatives, -_LOUDEST, _LOUDEST)
    normal = single.mean() + ndtri(_QUIET_SHARE) * single.std() / smoothing**0.5
    threshold = float(max(np.quantile(quiet, _QUIET_SHARE), normal))
    rounds = np.arange(len(smooth)) + smoothing
    alarmed = rounds[smooth > threshold + 1e-9]
    # The mean lags the truth, so an alarm is fair until the window has left it.
    fair = (alarmed >= window.start) & (alarmed < window.stop + smoothing - 1)
    runs = np.split(alarmed, np.flatnonzero(np.diff(alarmed) > 1) + 1)
    return Detection(
        scores=smooth.round(3).tolist(),
        threshold=threshold,
        alarms=[(int(run[0]), int(run[-1])) for run in runs if len(run)],
        delay=int(alarmed[fair][0]) - window.start if fair.any() else None,
        false_alarm_rounds=int((~fair).sum()),
    )


def _smoothed(scores: Floats, length: int) -> Floats:
    return np.convolve(np.clip(scores, -_LOUDEST, _LOUDEST), np.ones(length) / length, "valid")


def in_two_dimensions(features: Floats, seed: int) -> list[tuple[float, float]]:
    """Return a t-SNE picture of the features. It is for the eye only: no figure rests on it."""
    # t-SNE needs points that differ, and a collapsed representation has none.
    spread = float(features.std(axis=0).mean())
    jitter = np.random.default_rng(seed).normal(0, 1e-4 * spread or 1.0, features.shape)
    perplexity = min(30, (len(features) - 1) / 3)
    method = TSNE(perplexity=perplexity, max_iter=400, init="random", random_state=seed)
    return [(x, y) for x, y in method.fit_transform(features + jitter).astype(float).round(2)]
