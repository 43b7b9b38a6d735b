"""Sends weights of the server's choice to chosen clients, and returns what they answer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from fedlpl.defenses.turn import State
from fedlpl.federation import queries
from fedlpl.federation.client import Clients, client_app
from fedlpl.federation.grid import WorkerGrid, flower_contained, node_of, server_identity
from fedlpl.federation.strategy import in_client_order
from fedlpl.federation.wire import ERASER, ROWS, STATISTICS, WEIGHTS, arrays_of, request, unpack
from fedlpl.runtime.workers import LocalWorkers


class Probe:
    """The model never moves, and each client answers every time from the same state."""

    def __init__(self, clients: Clients, states: Sequence[State], timeout: float | None) -> None:
        self._clients, self._states = clients, states
        count, network = len(clients.schedule.partitions), clients.protocol.network(clients.device)
        self._grid = WorkerGrid(LocalWorkers(timeout), count, partial(client_app, clients))
        self._model = {WEIGHTS: network.weights}
        if len(network.statistics):
            self._model[STATISTICS] = network.statistics
        self.eraser = None
        if clients.protocol.erased:
            self.eraser = queries.eraser(self._grid, self._model, clients.device)
            self._model[ERASER] = self.eraser

    @property
    def weights(self) -> Tensor:
        return self._model[WEIGHTS]

    def training(self, senders: Sequence[int], number: int) -> list[Tensor]:
        """Each one's gradient in this round, or the old weights minus its new ones."""
        sent = [each[WEIGHTS] for each in self._ask("train", senders, number)]
        updates = self._clients.protocol.share == "updates"
        return [self.weights - each for each in sent] if updates else sent

    def activations(self, sender: int, number: int) -> Tensor:
        kind = "train.forward" if self._clients.protocol.split else "query.release"
        return self._ask(kind, [sender], number)[0][ROWS].flatten(1)

    def _ask(self, kind: str, senders: Sequence[int], number: int) -> list[Mapping[str, Tensor]]:
        for client in senders:
            self._grid.restore(client, self._states[client] if self._states else {})
        asks = [request(node_of(client), kind, number, self._model) for client in senders]
        replies = in_client_order(self._grid.send_and_receive(asks), f"in round {number}")
        return [unpack(arrays_of(reply), self._clients.device) for reply in replies]


@contextmanager
def probing(clients: Clients, states: Sequence[State], timeout: float | None) -> Iterator[Probe]:
    """The weights sent are those of `clients.protocol.model`. `states` are what training left."""
    with flower_contained(), server_identity():
        yield Probe(clients, states, timeout)
