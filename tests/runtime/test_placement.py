"""Who sits where, on clusters too large to start."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedlpl.runtime.cluster import Node, Seat, seats

HEAD, CPUS = Node("head", 0, 0), Node("cpus", 16, 0)


@pytest.mark.parametrize(
    ("nodes", "wanted", "expected"),
    [
        ([Node("large", 64, 1)], None, {Seat("large", 1, 0.25): 4}),
        ([Node("large", 64, 1)], 8, {Seat("large", 1, 0.125): 8}),
        ([HEAD, CPUS, Node("cards", 2, 4)], None, {Seat("cards", 1, 1): 2}),
        ([Node("head", 0, 1), CPUS], 2, {Seat("cpus", 1, 0): 2}),
        ([Node("a", 8, 1), Node("b", 8, 2)], 6, {Seat("a", 1, 0.5): 2, Seat("b", 1, 0.5): 4}),
        ([Node("a", 1, 0), Node("b", 2, 0)], 6, {Seat("a", 0.5, 0): 2, Seat("b", 0.5, 0): 4}),
        ([HEAD], 2, {}),
    ],
)
def test_known_clusters(nodes, wanted, expected):
    assert Counter(seats(nodes, wanted, most=100)) == expected


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 64), st.integers(0, 8)), min_size=1, max_size=5),
    st.none() | st.integers(1, 256),
    st.integers(1, 300),
)
def test_ray_can_grant_every_seat_at_once(sizes, wanted, most):
    nodes = [Node(str(place), *size) for place, size in enumerate(sizes)]
    found = seats(nodes, wanted, most)
    assert len(found) == min(wanted, most) if wanted else 1 <= len(found) <= most
    assert len({bool(seat.gpus) for seat in found}) == 1
    for seat, count in Counter(found).items():
        node = nodes[int(seat.node)]
        assert count <= node.cores * int(1 / seat.cores)
        assert not seat.gpus or count <= node.gpus * int(1 / seat.gpus)
        assert wanted or (seat.cores == 1 and (not seat.gpus or seat.gpus >= 0.25))
