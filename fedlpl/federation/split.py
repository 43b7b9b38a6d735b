"""Split learning: clients run the layers up to the cut, and the server the rest.

A round is two exchanges. Clients send activations and labels; the server returns the gradient at
the cut; clients send their layers' gradient, which is averaged so that they keep one encoder.
"""

from collections.abc import Callable, Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedlpl.federation.strategy import Aggregate, Wrapper, in_client_order, record_view
from fedlpl.federation.wire import (
    ERROR,
    LABELS,
    ROWS,
    TARGETS,
    WEIGHTS,
    arrays_of,
    request,
    to_array,
    unpack,
    vector,
)
from fedlpl.models.network import Loss, Network, Records
from fedlpl.runtime.randomness import torch_rng
from fedlpl.sharing.view import RecordView
from fedlpl.training.step import at_the_server


class SplitServer(Wrapper):
    """The server of split learning, which runs the layers past the cut.

    `inner` gets, for each client, the gradient of the whole model.
    """

    def __init__(
        self,
        inner: Strategy,
        network: Network,
        observe: Callable[[RecordView], None],
        loss: Loss,
        seed: int,
    ) -> None:
        super().__init__(inner)
        self._network = network
        self._observe = observe
        self._loss = loss
        self._seed = seed
        self._top_gradients: dict[int, Tensor] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        network = self._network
        chosen = super().configure_train(server_round, arrays, config, grid)
        if not (chosen := list(chosen)):  # all dropped out
            return []
        weights = vector(arrays, network.device)
        network.load(weights)
        network.draw_from(torch_rng(self._seed, "server", server_round, device=network.device))
        bottom = weights[: sum(parameter.numel() for parameter in network.bottom_parameters)]
        asks = [
            request(message.metadata.dst_node_id, "train.forward", server_round, {WEIGHTS: bottom})
            for message in chosen
        ]
        replies = in_client_order(grid.send_and_receive(asks), f"in round {server_round}")
        sent = {r.metadata.src_node_id: unpack(arrays_of(r), network.device) for r in replies}
        self._observe(record_view(server_round, {WEIGHTS: weights}, sent))
        return [
            request(
                node,
                "train.backward",
                server_round,
                {WEIGHTS: bottom, ERROR: self._error(node, batch)},
            )
            for node, batch in sent.items()
        ]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies = in_client_order(replies, f"in round {server_round}")
        for reply in replies:
            record = arrays_of(reply)
            bottom = vector(record, self._network.device)
            top = self._top_gradients.pop(reply.metadata.src_node_id)
            record[WEIGHTS] = to_array(torch.cat([bottom, top]))
        return self.inner.aggregate_train(server_round, replies)

    def _error(self, node: int, sent: dict[str, Tensor]) -> Tensor:
        batch = Records(sent[ROWS], sent[LABELS], None, sent.get(TARGETS), self._loss)
        error, self._top_gradients[node] = at_the_server(self._network, batch.inputs, batch)
        return error
