"""How much of a model's score can be luck."""

import math
from statistics import stdev

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.metrics.dependence import RecordTrials
from fedlpl.metrics.utility import METRICS
from fedlpl.models.network import Records

_SHUFFLES, _FEWEST_SHUFFLES = 200, 10  # shared among the model's outputs


def chance_deviation(
    metric: str, outputs: Tensor, records: Records, units: Ints, rng: np.random.Generator
) -> float | None:
    """Return how far the metric strays where these outputs have nothing to do with the labels.

    That is far where a class is rare. The rows of one unit count as one.
    """
    count = max(_SHUFFLES // outputs.shape[1], _FEWEST_SHUFFLES)
    orders = (torch.from_numpy(rng.permutation(len(records))) for _ in range(count))
    scores = [x for order in orders if (x := METRICS[metric](outputs[order], records)) is not None]
    if len(scores) < 2:
        return None
    return stdev(scores) * math.sqrt(len(units) / RecordTrials(units).effective)
