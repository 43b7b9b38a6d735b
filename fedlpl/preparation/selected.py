"""What is left of a federation once each client has kept only some of its records."""

from dataclasses import replace

import numpy as np

from fedlpl.defenses.selection import Selection
from fedlpl.errors import DefenseError
from fedlpl.federation.data import FederatedData
from fedlpl.runtime.randomness import numpy_rng


def selected(
    data: FederatedData, selection: Selection, seed: int, attacker: int | None
) -> FederatedData:
    """Return the data of the clients that fill their quotas. The attacker's joins in any case."""
    if len(np.unique(selection.labels(selection.places))) < 2:
        raise DefenseError("its quotas leave fewer than two labels to learn from; raise records")
    cells, kept = selection.cells(data.records), {}
    for client, rows in enumerate(data.partitions):
        if selection.is_filled_by(cells[rows]):
            kept[client] = selection.kept(rows, cells[rows], numpy_rng(seed, "quota", client))
        elif client == attacker:
            kept[client] = rows
    if not kept.keys() - {attacker}:
        raise DefenseError(
            f"no site has the records to fill its quota of {len(selection.places):,}; lower "
            "records, or hide fewer attributes"
        )
    return replace(
        data,
        partitions=list(kept.values()),
        before_selection=[data.partitions[client] for client in kept],
        stayed_out=tuple(client for client in range(len(data.partitions)) if client not in kept),
    )
