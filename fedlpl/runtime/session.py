"""Starts a private Ray, or joins the user's cluster, and says what room it has."""

import logging
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from fedlpl.errors import InputError, RunError
from fedlpl.runtime import cluster, memory, ray_internals

_MAX_DEFAULT_WORKERS = 8  # on one machine; each takes half a gigabyte
_OBJECT_STORE_BYTES = 2**31  # address space only: a page counts once it is used
_RAYS_ADDRESS_SPACE = 2 * _OBJECT_STORE_BYTES  # with its libraries and threads
_MAX_TEMP_DIR = 20  # Ray's sockets lie below it, and a socket's path is capped near 104 bytes

_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "OMP_NUM_THREADS": "1",
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on every system, despite its name
_PRIVATE_ENVIRONMENT = {
    "RAY_max_direct_call_object_size": str(2**21),  # small replies skip the slower object store
}


class WorkerLostError(RunError):
    """A worker's process died under a request."""


@dataclass(frozen=True)
class Resources:
    """How many workers to use, and the cores and GPUs that Ray has for them."""

    workers: int
    cpus: float
    gpus: int

    def options(self) -> dict[str, Any]:
        """What each worker asks Ray for. More workers than cores share the cores."""
        return {
            "num_cpus": min(_share(self.workers, int(self.cpus)), 1.0),
            "num_gpus": _share(self.workers, self.gpus),
            "scheduling_strategy": "SPREAD",
        }


def _share(workers: int, units: int) -> float:
    """The fraction of a core or a GPU for each worker. Ray never splits a fraction across two.

    >>> _share(3, 2), _share(3, 1), _share(1, 4), _share(2, 0)
    (0.5, 0.3333, 1.0, 0.0)
    """
    return 10_000 // math.ceil(workers / units) / 10_000 if units else 0.0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers(spare: int = 0) -> int:
    return max(1, min(usable_cores() - spare, _MAX_DEFAULT_WORKERS))


def runs_here(engine: str, address: str | None) -> bool:
    """Say whether all is done in this process. Under a low `ulimit -v`, starting Ray aborts it."""
    joined = address or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    if engine == "ray" and not joined and memory.room().each < _RAYS_ADDRESS_SPACE:
        logging.getLogger("fedlpl").warning(
            "note: ulimit -v leaves Ray no room, so this runs with --engine local"
        )
        return True
    return engine == "local"


def answer_to(request: Any, seconds: float | None = None) -> Any:
    """Wait for the result of a Ray call. Raises TimeoutError after that many seconds."""
    import ray

    try:
        return ray.get(request, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise TimeoutError from None
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise WorkerLostError(
            f"its Ray worker died ({type(error).__name__}), and so did those that replaced it; "
            "if memory ran out, lower --workers"
        ) from None


@contextmanager
def ray_session(
    workers: int | None,
    gpus: int,
    address: str | None = None,
    most: int = sys.maxsize,
    spare: int = 0,
) -> Iterator[Resources]:
    """The cluster at `address`, or a private Ray on loopback that is gone afterwards.

    A Ray that the caller has joined already is used and left.
    """
    here = min(most, workers or default_workers(spare))
    local = address is None or cluster.is_loopback(address)
    settings = _RAY_ENVIRONMENT | (_LOOPBACK_ONLY if local else {})
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(os.environ, settings | ({} if address else _PRIVATE_ENVIRONMENT))
        )
        import ray

        private = address is None and not ray.is_initialized()
        if not ray.is_initialized():
            # Something that is not Ray may answer at an address, so it gets one try.
            stack.enter_context(ray_internals.connection_settings(local, retry=not address))
            _init(stack, {"address": address} if address else _private(stack, here, gpus))
        if private:
            yield Resources(here, here, gpus)
            return
        room = ray.cluster_resources()
        if gpus and not room.get("GPU"):
            raise RunError("the running Ray has no GPU; use --device cpu")
        if address:
            cluster.check_software()
        cpus = room.get("CPU", 0)
        count = min(most, workers or max(1, int(cpus))) if address else here
        yield Resources(count, cpus, int(room["GPU"]) if gpus else 0)


def _private(stack: ExitStack, cpus: int, gpus: int) -> dict[str, Any]:
    """Return the arguments of `ray.init` for a private Ray, whose files go with `stack`."""
    short = len(tempfile.gettempdir()) <= _MAX_TEMP_DIR or not Path("/tmp").is_dir()
    folder = tempfile.mkdtemp(prefix="lpl", dir=None if short else "/tmp")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return {
        "address": "local",  # never the cluster that $RAY_ADDRESS may name
        "num_cpus": cpus,
        "num_gpus": gpus,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
        **stack.enter_context(ray_internals.bare_node(folder)),
    }


def _init(stack: ExitStack, settings: dict[str, Any]) -> None:
    import ray

    private = settings["address"] == "local"
    if not private:
        cluster.check_reachable(settings["address"])
    stack.callback(ray.shutdown)
    with warnings.catch_warnings(), _signals_kept():
        warnings.simplefilter("ignore")
        try:
            ray.init(log_to_driver=False, logging_level=logging.ERROR, **settings)
        except Exception as error:
            if private:
                raise RunError(f"Ray did not start ({error}); try --engine local") from error
            cause = (str(error).strip() or type(error).__name__).splitlines()[-1][:200]
            raise InputError(
                f"--ray-address {settings['address']}: Ray could not join it ({cause}); give the "
                "head's port as `ray start` printed it, and run fedlpl on one of the cluster's "
                "nodes"
            ) from error


@contextmanager
def _signals_kept() -> Iterator[None]:
    """Hold Ctrl-C until Ray is up, since a half-started Ray cannot be shut down.

    Ray also takes SIGTERM for itself; this gives it back.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda received, _: caught.append(received))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
