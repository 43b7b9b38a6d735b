"""Record what a federated-learning server sees, for `fedlpl attack`.

It needs only NumPy and safetensors. It never imports Flower, so it fits whichever release is there.
"""

from fedlpl_record.mod import RecordingMod
from fedlpl_record.strategy import Recording
from fedlpl_record.writer import TraceWriter

__all__ = ["Recording", "RecordingMod", "TraceWriter"]
