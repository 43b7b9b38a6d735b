"""Decides how many workers a study gets, on which nodes, and with what share of each."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

WORKERS_A_GPU = 4  # by default; each takes some hundreds of megabytes of the card before any work


class Node(NamedTuple):
    """One machine of a Ray cluster."""

    name: str
    cores: int
    gpus: int

    @property
    def capacity(self) -> int:
        """How many workers it takes by default."""
        return min(self.cores, WORKERS_A_GPU * self.gpus) if self.gpus else self.cores


class Seat(NamedTuple):
    """One worker's node, and what it asks of it. More workers than cores share the cores."""

    node: str
    cores: float
    gpus: float


def seats(nodes: Sequence[Node], wanted: int | None, most: int) -> list[Seat]:
    """Spread `wanted` workers, or as many as fit, in proportion to the nodes' capacities.

    If some nodes have a GPU, only those are used: a GPU draws other noise than a CPU, so a result
    would otherwise depend on which node got which client.
    """
    usable = [node for node in nodes if node.cores and node.gpus] or [x for x in nodes if x.cores]
    count, taken = min(most, wanted or sum(node.capacity for node in usable)), [0] * len(usable)
    fullness = [(0.0, -node.capacity, place) for place, node in enumerate(usable)]
    heapq.heapify(fullness)
    for _ in range(count if usable else 0):
        _, size, place = fullness[0]
        taken[place] += 1
        heapq.heapreplace(fullness, (taken[place] / -size, size, place))
    return [
        Seat(node.name, _share(own, node.cores), _share(own, node.gpus))
        for node, own in zip(usable, taken, strict=True)
        for _ in range(own)
    ]


def _share(workers: int, units: int) -> float:
    """The fraction of a core or a GPU for each worker. Ray never splits a fraction across two.

    >>> _share(3, 2), _share(3, 1), _share(1, 4), _share(2, 0)
    (0.5, 0.3333, 1.0, 0.0)
    """
    return 10_000 // math.ceil(workers / units) / 10_000 if units else 0.0
