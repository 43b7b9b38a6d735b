"""A Ray cluster's nodes, and the checks made before any work is sent to a user's."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from fedlpl.errors import InputError, RunError
from fedlpl.runtime.placement import Node

_OWN_NODE = "auto"  # Ray's word for the cluster that this machine is part of
_SECONDS_TO_CONNECT = 5
_SECONDS_TO_ANSWER = 120
# Ray speaks gRPC. Its server answers HTTP/2's greeting with a frame of settings (RFC 9113, 3.4).
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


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
        f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}": ask.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }
    ours = software()
    for node, answer in answers.items():
        try:
            theirs = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
        except ray.exceptions.RayError as error:
            raise RunError(
                f"--ray-address: node {node} ran no task ({type(error).__name__}); restart it"
            ) from None
        if differing := [name for name in ours if theirs[name] != ours[name]]:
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
            from fedlpl.runtime.source import of_source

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
