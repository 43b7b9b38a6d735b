"""fedlpl under stock `flwr run`. docs/own-flower-app.md is the guide.

Recording needs neither torch nor a study, so those are imported only when our own apps run.
"""

from importlib import import_module

from fedlpl.federation.apps import Recording, StudyClient, study_server
from fedlpl_record import RecordingMod

__all__ = ["Recording", "RecordingMod", "client_app", "server_app"]

server_app = study_server(lambda *given: import_module("fedlpl.commands.hosted").serve(*given))
client_app = StudyClient(lambda *given: import_module("fedlpl.commands.hosted").client_for(*given))
