"""The registry of sources. A trace's header names the one that opens it."""

from fedlpl.sources.app.source import RecordedApp
from fedlpl.sources.base import Source
from fedlpl.sources.frozen import Frozen
from fedlpl.sources.live import Hosted, Live
from fedlpl.sources.stored import StoredSimulation

SOURCES: dict[str, type[Source]] = {
    "live": Live,
    "hosted": Hosted,
    "frozen": Frozen,
    "simulation": StoredSimulation,
    "flower": RecordedApp,
}
