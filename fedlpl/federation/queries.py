"""What the server asks of clients once the last round is over."""

from collections.abc import Callable

import torch
from flwr.app import Message
from flwr.serverapp import Grid
from torch import Tensor

from fedlpl.defenses.eraser import fit_eraser
from fedlpl.defenses.turn import State
from fedlpl.federation.client import Clients
from fedlpl.federation.grid import WorkerGrid, client_of
from fedlpl.federation.strategy import in_client_order, record_view
from fedlpl.federation.wire import ERASER, MOMENTS, arrays_of, request, unpack
from fedlpl.sharing.view import View


def release(
    clients: Clients, grid: Grid, model: dict[str, Tensor], observe: Callable[[View], None]
) -> None:
    if (releases := clients.releases) is None:
        return
    if clients.protocol.erased:
        model = model | {ERASER: eraser(grid, model, clients.device)}
    for part in range(releases.parts):
        senders = [node for node in grid.get_node_ids() if len(releases.of(client_of(node), part))]
        queries = [request(node, "query.release", part, model) for node in senders]
        observe(record_view(part, model, _answers(grid, queries, clients.device)))


def eraser(grid: Grid, model: dict[str, Tensor], device: torch.device) -> Tensor:
    """Clients are asked one at a time, since a wide layer's moments are large."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for node in grid.get_node_ids():
        (answer,) = _answers(grid, [request(node, "query.moments", 0, model)], device)
        total = total + answer[MOMENTS]
    return fit_eraser(total)


def states(grid: Grid) -> list[State]:
    if isinstance(grid, WorkerGrid):  # it has them at hand, and there may be many thousands
        held = grid.states()
        return [held.get(client_of(node), {}) for node in grid.get_node_ids()]
    queries = [request(node, "query.state", 0, {}) for node in grid.get_node_ids()]
    return _answers(grid, queries, torch.device("cpu"))


def _answers(grid: Grid, queries: list[Message], device: torch.device) -> list[dict[str, Tensor]]:
    replies = in_client_order(grid.send_and_receive(queries), "after the last round")
    return [unpack(arrays_of(reply), device) for reply in replies]
