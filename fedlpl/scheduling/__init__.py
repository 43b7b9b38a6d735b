"""Where work runs: in this process, on a private Ray, or on a cluster. Only this imports Ray."""

from fedlpl.scheduling.session import default_workers, ray_session, usable_cores
from fedlpl.scheduling.tasks import Tasks, start_tasks
from fedlpl.scheduling.workers import LocalWorkers, Workers, load, start_workers

__all__ = [
    "LocalWorkers",
    "Tasks",
    "Workers",
    "default_workers",
    "load",
    "ray_session",
    "start_tasks",
    "start_workers",
    "usable_cores",
]
