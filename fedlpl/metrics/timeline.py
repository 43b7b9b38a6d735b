"""When a property that starts and stops is noticed."""

import numpy as np
from scipy.special import ndtri

from fedlpl.common.arrays import Floats
from fedlpl.results.simulation import Detection

_MAX_SMOOTHING = 20
_QUIET_SHARE = 0.99
_LOUDEST = 5.0  # log odds; one certain round must not keep the alarm on for twenty


def smoothing_for(window: range) -> int:
    return min(_MAX_SMOOTHING, max(1, len(window) // 4))


def detection(scores: Floats, negatives: Floats, window: range) -> Detection:
    """`scores` has one for each round. The attacker's own `negatives` alone set the threshold."""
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
