"""The recorder, which imports no Flower, as a subclass of Flower's `Strategy`."""

from operator import methodcaller

from flwr.serverapp.strategy import Strategy

import fedlpl_record
from fedlpl_record import RecordingMod

__all__ = ["Recording", "RecordingMod"]

# `Strategy`'s own methods would otherwise hide those of the strategy that is wrapped.
_Delegating = type(
    "_Delegating",
    (fedlpl_record.Recording, Strategy),
    {
        name: property(methodcaller("__getattr__", name))
        for name in vars(Strategy)
        if not name.startswith("_")
    },
)


class Recording(_Delegating):  # type: ignore[misc, valid-type]
    """A Flower `strategy`, with each round of training stored in `folder` for `fedlpl attack`."""
