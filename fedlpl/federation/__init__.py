"""The Flower side: the ClientApp, the recording Strategy and the Grid. Only this imports Flower."""

import os

# Flower reads these as it is imported, and would otherwise call home.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
