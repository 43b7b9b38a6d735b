"""What the server asks of clients outside the rounds of training."""

from collections.abc import Callable, Mapping, Sequence

import torch
from flwr.app import Message
from flwr.serverapp import Grid
from torch import Tensor

from fedlpl.defenses.eraser import fit_eraser
from fedlpl.defenses.turn import State
from fedlpl.federation.grid import WorkerGrid, client_of, node_of
from fedlpl.federation.job import Clients
from fedlpl.federation.strategy import in_client_order, record_view
from fedlpl.federation.wire import ERASER, MOMENTS, arrays_of, request, unpack
from fedlpl.sharing.view import RecordView, View


def release(
    clients: Clients, grid: Grid, model: dict[str, Tensor], observe: Callable[[View], None]
) -> None:
    """Ask for the records that clients send after training, if any, and show each part."""
    if (releases := clients.releases) is None:
        return
    if clients.protocol.erased:
        model = model | {ERASER: eraser(grid, model, clients.device)}
    for part in range(releases.parts):
        observe(records(grid, "query.release", part, releases.senders(part), model, clients.device))


def records(
    grid: Grid,
    kind: str,
    number: int,
    senders: Sequence[int],
    model: Mapping[str, Tensor],
    device: torch.device,
) -> RecordView:
    """Ask these clients for a row about each of their records."""
    nodes = [node_of(client) for client in senders]
    sent = answers(grid, [request(node, kind, number, model) for node in nodes], device)
    return record_view(number, model, dict(zip(nodes, sent, strict=True)))


def eraser(grid: Grid, model: dict[str, Tensor], device: torch.device) -> Tensor:
    """Fit LEACE's eraser to all the clients' moments.

    Clients are asked one at a time, since a wide layer's moments are large.
    """
    total = torch.zeros((), dtype=torch.float64, device=device)
    for node in grid.get_node_ids():
        (answer,) = answers(grid, [request(node, "query.moments", 0, model)], device)
        total = total + answer[MOMENTS]
    return fit_eraser(total)


def states(grid: Grid) -> list[State]:
    """Return every client's state, on the CPU."""
    if isinstance(grid, WorkerGrid):  # it has them at hand, and there may be many thousands
        held = grid.states()
        return [held.get(client_of(node), {}) for node in grid.get_node_ids()]
    queries = [request(node, "query.state", 0, {}) for node in grid.get_node_ids()]
    return answers(grid, queries, torch.device("cpu"))


def answers(
    grid: Grid, queries: list[Message], device: torch.device, when: str = "after the last round"
) -> list[dict[str, Tensor]]:
    """Send queries, and return the replies' tensors in client order. `when` dates a failure."""
    replies = in_client_order(grid.send_and_receive(queries), when)
    return [unpack(arrays_of(reply), device) for reply in replies]
