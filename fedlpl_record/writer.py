"""Records the rounds of any framework, or of a plain loop."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedlpl_record.exchanges import Content, Exchange, harmless, new_run, sender_called, whole_path

_RECORD = "arrays"


class TraceWriter:
    """Stores what a server sends and receives in `folder`, for `fedlpl attack`.

    Arrays are NumPy's or PyTorch's: a `state_dict`, a list, or a dict of several of those. Each
    call writes at once, so there is nothing to close.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, self._run = whole_path(folder), new_run()
        self._number = self._sends = 0
        self._stored = False

    def sent(self, server_round: int, arrays: Any) -> None:
        """Store what goes out in this round, counted from 0 or 1.

        Where clients get different arrays, call it again before each one's reply.
        """
        content = _content(arrays)
        if int(server_round) < 0:
            raise ValueError(f"the round is {server_round}; count rounds from 0 or 1")
        self._number, self._sends, self._stored = int(server_round), self._sends + 1, False
        with harmless(f"round {server_round}", self._folder):
            Exchange(self._run, self._number, f"sent{self._sends}", content).write(self._folder)
            self._stored = True

    def received(self, client: int | str, arrays: Any, examples: int | None = None) -> None:
        """Store a client's reply to what was last sent, and how many records it trained on."""
        if not self._sends:
            raise ValueError("call sent(round, arrays) before received(client, arrays)")
        sender, content = sender_called(client), _content(arrays)
        sender.examples = None if examples is None else int(examples)
        exchange = Exchange(self._run, self._number, str(sender.node), {}, [(sender, content)])
        exchange.sent_in = f"sent{self._sends}"
        if self._stored:
            with harmless(f"the reply of {client}", self._folder):
                exchange.write(self._folder)


def _content(arrays: Any) -> Content:
    several = isinstance(arrays, Mapping) and all(
        isinstance(each, (Mapping, list, tuple)) for each in arrays.values()
    )
    records = arrays if several else {_RECORD: arrays}
    return {str(name): _record(record) for name, record in records.items()}


def _record(arrays: Any) -> dict[str, NDArray[Any]]:
    if hasattr(arrays, "state_dict"):
        arrays = arrays.state_dict()
    elif hasattr(arrays, "shape"):
        arrays = [arrays]
    named = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
    return {str(key): _array(key, value) for key, value in named}


def _array(key: object, value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value  # NumPy has none
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{key} is no array of numbers; pass a state_dict, or a list of arrays")
    return array
