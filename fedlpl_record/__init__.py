"""Record what a federated-learning server sees, for `fedlpl attack`.

It needs only NumPy and safetensors. It never imports Flower, so it fits whichever release is there.
"""

from fedlpl_record.exchanges import TraceWriter
from fedlpl_record.flower import Recording, RecordingMod

__all__ = ["Recording", "RecordingMod", "TraceWriter"]
