"""Recurrent layers written out step by step, where torch's fused kernels will not do.

`vmap` has no rule for those kernels, and cuDNN's have no second derivative.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_State = Sequence[Tensor]  # the hidden values, and an LSTM's cells
_Cell = Callable[[Tensor, Tensor, _State], _State]


def keep_weights_in_place(model: nn.Module) -> None:
    """Keep its recurrent layers from moving their weights into a block of cuDNN's.

    They would leave the flat vector that a network loads, and training would pass them by without
    a sign. cuDNN then copies them at each call.
    """
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters = _stay  # type: ignore[method-assign]


def _stay() -> None:
    """Unpickling a model imports this module, which silences cuDNN's remark on that copy."""


warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class WrittenOut(TorchFunctionMode):
    """A mode in which torch's recurrent layers and cells use only plain operations."""

    def __torch_function__(
        self, called: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return RECURRENT.get(called, called)(*args, **kwargs or {})


def _tanh(given: Tensor, recurring: Tensor, state: _State) -> _State:
    return [(given + recurring).tanh()]


def _relu(given: Tensor, recurring: Tensor, state: _State) -> _State:
    return [(given + recurring).relu()]


def _gru(given: Tensor, recurring: Tensor, state: _State) -> _State:
    ours, theirs = given.chunk(3, dim=1), recurring.chunk(3, dim=1)
    reset, update = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return [new + update * (state[0] - new)]


def _lstm(given: Tensor, recurring: Tensor, state: _State) -> _State:
    admit, forget, new, show = (given + recurring).chunk(4, dim=1)
    cells = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return [show.sigmoid() * cells.tanh(), cells]


def _one_step(cell: _Cell, inputs: Tensor, start: Tensor | _State, *weights: Any) -> Any:
    """Stand in for `torch.lstm_cell` and its kin."""
    state = [start] if isinstance(start, Tensor) else start
    given = functional.linear(inputs, *weights[0::2])
    state = cell(given, functional.linear(state[0], *weights[1::2]), state)
    return state[0] if isinstance(start, Tensor) else tuple(state)


def _layers(cell: _Cell, inputs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Stand in for `torch.lstm` and its kin, on a padded batch or a packed one."""
    if packed := not isinstance(rest[2], bool):
        sizes, rows, rest, batch_first = rest[0].tolist(), inputs, rest[1:], False
    else:
        *rest, batch_first = rest  # type: ignore[assignment]
        inputs = inputs.transpose(0, 1) if batch_first else inputs
        sizes, rows = [inputs.shape[1]] * len(inputs), inputs.flatten(0, 1)
    start, weights, biased, layers, dropout, training, both_ways = rest
    starts = [start] if isinstance(start, Tensor) else start
    ways = 2 if both_ways else 1
    per_sweep, ends = len(weights) // (layers * ways), []
    for layer in range(layers):
        rows = functional.dropout(rows, dropout, training) if layer and dropout else rows
        outputs = []
        for place in range(layer * ways, (layer + 1) * ways):
            its_weights, state = (
                weights[place * per_sweep :][:per_sweep],
                [part[place] for part in starts],
            )
            output, end = _sweep(cell, rows, sizes, state, its_weights, biased, place % ways == 1)
            outputs.append(output)
            ends.append(end)
        rows = torch.cat(outputs, dim=1)
    if not packed:
        rows = rows.unflatten(0, inputs.shape[:2])
        rows = rows.transpose(0, 1) if batch_first else rows
    return rows, *(torch.stack(part) for part in zip(*ends, strict=True))


def _sweep(
    cell: _Cell,
    rows: Tensor,
    sizes: list[int],
    state: _State,
    weights: Sequence[Tensor],
    biased: bool,
    backwards: bool,
) -> tuple[Tensor, _State]:
    """Run one layer one way. Step t has the first `sizes[t]` sequences, and the others wait."""
    biases = weights[2:4] if biased else (None, None)
    steps, outputs = functional.linear(rows, weights[0], biases[0]).split(sizes), []
    for given in steps[:: -1 if backwards else 1]:
        waiting = len(given) < len(state[0])
        now = [part[: len(given)] for part in state] if waiting else state
        hidden, *cells = cell(given, functional.linear(now[0], weights[1], biases[1]), now)
        if len(weights) % 2:  # an LSTM's projection
            hidden = functional.linear(hidden, weights[-1])
        outputs.append(hidden)
        pairs = zip([hidden, *cells], state, strict=True)
        state = [torch.cat([new, old[len(new) :]]) if waiting else new for new, old in pairs]
    return torch.cat(outputs[:: -1 if backwards else 1]), state


_CELLS = {"rnn_tanh": _tanh, "rnn_relu": _relu, "gru": _gru, "lstm": _lstm}
RECURRENT: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(torch, name + ending): partial(work, cell)
    for name, cell in _CELLS.items()
    for ending, work in (("", _layers), ("_cell", _one_step))
}
