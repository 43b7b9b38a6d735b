"""A positive control: made-up clients with a planted leak, which a sound attacker tells apart."""

import numpy as np

from fedlpl.common.arrays import Bools, Ints


def planted_pair(
    labels: Ints, holds: Bools, rows: Ints, size: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Two clients' rows, without the property and with it in half, and with the very same labels.

    >>> labels, holds = np.arange(40) % 2, np.arange(40) < 12
    >>> no, yes = planted_pair(labels, holds, np.arange(40), 10, np.random.default_rng(0))
    >>> int(holds[no].sum()), int(holds[yes].sum()), bool((labels[no] == labels[yes]).all())
    (0, 5, True)
    """

    def drawn(pool: Ints, count: int) -> Ints:
        return rng.choice(pool, count, replace=count > len(pool))

    holders, others = rows[holds[rows]], rows[~holds[rows]]
    planted = (size + 1) // 2
    yes = np.concatenate([drawn(holders, planted), drawn(others, size - planted)])
    no = yes.copy()
    for label in np.unique(labels[yes]):
        if len(alike := others[labels[others] == label]):
            places = np.flatnonzero(labels[yes] == label)
            no[places] = drawn(alike, len(places))
    return no, yes
