"""Starts a private Ray, or checks and joins the user's cluster, and seats the workers on it."""

import heapq
import ipaddress
import logging
import math
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from fedlpl.errors import InputError, RunError
from fedlpl.runtime import cluster, memory, ray_internals
from fedlpl.runtime.devices import gpus_here
from fedlpl.runtime.ray_internals import UnfitRayError

WORKERS_A_GPU = 4  # by default; each takes some hundreds of megabytes of the card before any work
SECONDS_BETWEEN_LOOKS = 1  # at the nodes, while an answer is awaited

_MAX_DEFAULT_WORKERS = 8  # on one machine; each takes half a gigabyte
_MIN_OBJECT_STORE = 80 * 2**20  # Ray refuses under 75 MiB
_RAYS_ADDRESS_SPACE = 2**32  # with its libraries, threads and object store
_MAX_TEMP_DIR = 20  # Ray's sockets lie below it, and a socket's path is capped near 104 bytes

_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "OMP_NUM_THREADS": "1",
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on every system, despite its name
_PRIVATE_ENVIRONMENT = {
    "RAY_max_direct_call_object_size": str(2**21),  # small replies skip the slower object store
    "RAY_enable_metrics_collection": "0",  # nobody reads them, and the start waits for their agent
}

_OWN_NODE = "auto"  # Ray's word for the cluster that this machine is part of
_SECONDS_TO_CONNECT = 5
_SECONDS_TO_ANSWER = 120
# Ray speaks gRPC. Its server answers HTTP/2's greeting with a frame of settings (RFC 9113, 3.4).
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


class Node(NamedTuple):
    """One machine of a Ray cluster."""

    name: str
    cores: int
    gpus: int

    @property
    def capacity(self) -> int:
        """How many workers it takes by default."""
        return min(self.cores, WORKERS_A_GPU * self.gpus) if self.gpus else self.cores


class Seat(NamedTuple):
    """One worker's node, and what it asks of it. More workers than cores share the cores."""

    node: str
    cores: float
    gpus: float


def seats(nodes: Sequence[Node], wanted: int | None, most: int) -> list[Seat]:
    """Spread `wanted` workers, or as many as fit, in proportion to the nodes' capacities.

    If some nodes have a GPU, only those are used: a GPU draws other noise than a CPU, so a result
    would otherwise depend on which node got which client.
    """
    usable = [node for node in nodes if node.cores and node.gpus] or [x for x in nodes if x.cores]
    count, taken = min(most, wanted or sum(node.capacity for node in usable)), [0] * len(usable)
    fullness = [(0.0, -node.capacity, place) for place, node in enumerate(usable)]
    heapq.heapify(fullness)
    for _ in range(count if usable else 0):
        _, size, place = fullness[0]
        taken[place] += 1
        heapq.heapreplace(fullness, (taken[place] / -size, size, place))
    return [
        Seat(node.name, _share(workers, node.cores), _share(workers, node.gpus))
        for node, workers in zip(usable, taken, strict=True)
        for _ in range(workers)
    ]


def _share(workers: int, units: int) -> float:
    """The fraction of a core or a GPU for each worker. Ray never splits a fraction across two.

    >>> _share(3, 2), _share(3, 1), _share(1, 4), _share(2, 0)
    (0.5, 0.3333, 1.0, 0.0)
    """
    return 10_000 // math.ceil(workers / units) / 10_000 if units else 0.0


class WorkerLostError(RunError):
    """A worker's process died under a request."""


def options(seat: Seat) -> dict[str, Any]:
    """Return what a worker in this seat asks Ray for."""
    strategy = ray_internals.preferring(seat.node)
    return {"num_cpus": seat.cores, "num_gpus": seat.gpus, "scheduling_strategy": strategy}


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers(spare: int = 0) -> int:
    """Return one worker for each core but the `spare` ones, within a limit."""
    return max(1, min(usable_cores() - spare, _MAX_DEFAULT_WORKERS))


def has_ray() -> bool:
    """Say whether Ray is installed, without importing it."""
    return find_spec("ray") is not None


def has_joined() -> bool:
    """Say whether the calling program is already part of a Ray."""
    return bool((ray := sys.modules.get("ray")) and ray.is_initialized())


def runs_here(engine: str, address: str | None) -> bool:
    """Say whether all is done in this process, with a note if Ray was meant to do it."""
    if engine == "local":
        return True
    if not has_ray():
        if address:
            raise InputError(
                "--ray-address: Ray is not installed here; run fedlpl on one of the cluster's nodes"
            )
        why = "Ray is not installed (it has no build for some systems)"
    elif address or has_joined():
        return False
    elif memory.room().each < _RAYS_ADDRESS_SPACE:  # starting it would abort this process
        why = "ulimit -v leaves Ray no room"
    else:
        return False
    _note_local(why)
    return True


def _note_local(why: str) -> None:
    logging.getLogger("fedlpl").warning("note: %s, so this runs with --engine local", why)


def seats_in(stack: ExitStack, session: AbstractContextManager[list[Seat]]) -> list[Seat]:
    """Enter a `ray_session`. One that could not be kept private has no seats, and leaves a note."""
    try:
        return stack.enter_context(session)
    except UnfitRayError as error:
        _note_local(f"fedlpl cannot keep Ray {version('ray')} private ({error})")
        return []


def lost_nodes(placed: Sequence[Seat]) -> set[str]:
    """Return those of the seats' nodes that have left the cluster, with a note. Raise if all have.

    Ray itself fails a call to a node that went silent only when its connection does, minutes later.
    """
    living = {node.name for node in cluster.nodes(with_gpus=False)}
    if living.isdisjoint(used := {seat.node for seat in placed}):
        raise RunError(
            "the cluster has lost every node that worked for this command; bring one back with "
            "`ray start`, and repeat the command with --resume"
        )
    if lost := used - living:
        logging.getLogger("fedlpl").warning(
            "note: a node of the cluster is lost; the others take over its work"
        )
    return lost


def object_store_bytes(held: float) -> int:
    """Size a private Ray's object store for so many bytes at once. Past it, Ray uses the disk."""
    return int(max(min(2 * held, *(left / 3 for left in memory.room())), _MIN_OBJECT_STORE))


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
    device: str,
    address: str | None = None,
    most: int = sys.maxsize,
    spare: int = 0,
    held: float = 0,
) -> Iterator[list[Seat]]:
    """Yield seats on the cluster at `address`, or on a private Ray that is gone afterwards.

    `device` is the value of --device, and `held` the bytes that travel at once. A Ray that the
    caller has joined already is used and left.
    """
    most = min(most, workers or (most if address else default_workers(spare)))
    local = address is None or cluster.is_loopback(address)
    settings = _RAY_ENVIRONMENT | (_LOOPBACK_ONLY if local else {})
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(os.environ, settings | ({} if address else _PRIVATE_ENVIRONMENT))
        )
        import ray

        if not ray.is_initialized():
            # Something that is not Ray may answer at an address, so it gets one try.
            stack.enter_context(ray_internals.connection_settings(local, retry=not address))
            _init(stack, {"address": address} if address else _private(stack, most, device, held))
        if address:
            cluster.check_software()
        nodes = cluster.nodes(with_gpus=device != "cpu")
        if not (placed := seats(nodes, workers, most)):
            raise InputError("the running Ray has no node with a core; add one with `ray start`")
        if device == "cuda" and not placed[0].gpus:
            raise InputError("--device cuda: the running Ray has no GPU; use --device cpu")
        yield placed


def _private(stack: ExitStack, cpus: int, device: str, held: float) -> dict[str, Any]:
    """Return the arguments of `ray.init` for a private Ray, whose files go with `stack`."""
    short = len(tempfile.gettempdir()) <= _MAX_TEMP_DIR or not Path("/tmp").is_dir()
    folder = tempfile.mkdtemp(prefix="lpl", dir=None if short else "/tmp")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    # Every user of the machine can reach its ports, and whoever Ray answers can run code in it.
    token = secrets.token_hex(32)
    return {
        "address": "local",  # never the cluster that $RAY_ADDRESS may name
        "num_cpus": cpus,
        "num_gpus": gpus_here(device),
        "object_store_memory": object_store_bytes(held),
        "include_dashboard": False,
        # Ray opens the folder that it is given to everyone, so it gets one inside ours.
        **stack.enter_context(ray_internals.private_node(str(Path(folder, "r")), token)),
    }


def _init(stack: ExitStack, settings: dict[str, Any]) -> None:
    import ray

    private = settings["address"] == "local"
    if not private:
        cluster.check_reachable(settings["address"])
    stack.callback(ray.shutdown)
    listening = ray_internals.listeners()
    with warnings.catch_warnings(), _signals_kept():
        warnings.simplefilter("ignore")
        try:
            ray.init(log_to_driver=False, logging_level=logging.ERROR, **settings)
        except UnfitRayError:
            raise
        except Exception as error:
            if private:
                raise RunError(f"Ray did not start ({error}); try --engine local") from error
            if _is_about_the_token(error):
                raise InputError(
                    f"--ray-address {settings['address']}: the cluster's token is missing or "
                    "wrong; set RAY_AUTH_MODE and RAY_AUTH_TOKEN as they were for `ray start`"
                ) from None
            cause = (str(error).strip() or type(error).__name__).splitlines()[-1][:200]
            raise InputError(
                f"--ray-address {settings['address']}: Ray could not join it ({cause}); give the "
                "head's port as `ray start` printed it, and run fedlpl on one of the cluster's "
                "nodes"
            ) from error
    if private:
        ray_internals.check_listeners(listening)


def _is_about_the_token(error: BaseException | None) -> bool:
    """Some releases of Ray say so only in the words of an error that led to this one."""
    while error and "authentication" not in repr(error).lower():
        error = error.__context__
    return error is not None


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


def is_loopback(address: str) -> bool:
    """Say whether a Ray address can be reached from this machine alone."""
    if address == _OWN_NODE:
        return False
    host, _ = _host_and_port(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_reachable(address: str) -> None:
    """Fail at once if nothing like Ray listens at the address, where Ray would try for minutes."""
    if address == _OWN_NODE:
        return
    try:
        connection = socket.create_connection(_host_and_port(address), _SECONDS_TO_CONNECT)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--ray-address {address}: nothing answers there ({error}); start the cluster with "
            "`ray start --head`, or leave the flag out"
        ) from None
    with connection, suppress(OSError):
        connection.sendall(_GREETING)
        if connection.recv(9)[3:9] == _GREETING[-6:]:
            return
    raise InputError(
        f"--ray-address {address}: what answers there is not Ray's head; give the port that "
        "`ray start --head` printed, usually 6379, and not the dashboard's"
    )


def nodes(with_gpus: bool) -> list[Node]:
    """Return the living nodes of the Ray that is joined, counting GPUs only `with_gpus`."""
    import ray

    living = ((node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"])
    return [
        Node(name, int(has.get("CPU", 0)), int(has.get("GPU", 0)) if with_gpus else 0)
        for name, has in living
    ]


def check_software() -> None:
    """Refuse a cluster in which a node has other releases than this machine.

    Other code on one node would change some clients' messages, and nothing would show it.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    software = _software_probe()
    ask = ray.remote(num_cpus=0)(software)
    answers = {
        (node["NodeID"], f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}"): ask.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }
    ours = software()
    for (name, node), answer in answers.items():
        try:
            theirs = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
        except ray.exceptions.RayError as error:
            if all(living.name != name for living in nodes(with_gpus=False)):
                continue  # it was lost a moment ago, and gets no work
            raise RunError(
                f"--ray-address: node {node} ran no task ({type(error).__name__}); restart it"
            ) from None
        if differing := [each for each in ours if theirs[each] != ours[each]]:
            raise InputError(
                f"--ray-address: node {node} lacks this machine's release of "
                f"{' and '.join(differing)}; install the same on every node"
            )


def _software_probe() -> Callable[[], dict[str, str | None]]:
    """Return a function that lists the releases of the node that runs it.

    Ray sends a nested function whole, so this one runs on a node that lacks fedlpl too.
    """

    def software() -> dict[str, str | None]:
        from importlib import metadata

        releases: dict[str, str | None] = dict.fromkeys(["fedlpl", "flwr", "opacus", "torch"])
        with suppress(ImportError):
            from fedlpl.runtime.shipping import of_source

            releases["fedlpl"] = of_source()
        for name in ("flwr", "opacus", "torch"):
            with suppress(metadata.PackageNotFoundError):
                releases[name] = metadata.version(name).partition("+")[0]  # any build of it
        return releases

    return software


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(
        f"--ray-address {address}: write HOST:PORT as `ray start` printed it, or {_OWN_NODE}"
    )
