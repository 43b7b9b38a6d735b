"""Every private name of Ray that we use, each for something that has no supported setting.

Any release of Ray may change them. So what keeps a private Ray private is checked by its effect
each time, and the rest is done without. tests/runtime/test_ray_internals.py fails on such a change.
"""

import inspect
import ipaddress
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import psutil

from fedlpl.errors import RunError

_SIDE_PROCESSES = ("start_api_server", "start_monitor", "start_log_monitor")
_NEEDED_PROCESSES = ("gcs_server", "raylet", "reaper")


class UnfitRayError(RunError):
    """This release of Ray cannot be kept to this machine and this user."""


@contextmanager
def private_node(folder: str, token: str) -> Iterator[dict[str, str]]:
    """Let a Ray start inside only if it stays on loopback, asks for `token` and calls nobody.

    Yields more arguments for `ray.init`. Call `check_listeners` once that has returned.

    Even with the dashboard and reporting off, the API server queries cloud metadata addresses.
    A HOME that holds a `ray_bootstrap_config.yaml` also stops that, but users' code in the workers
    would inherit that HOME, and `ray.init` would wait seconds for the server. One short-lived node
    needs neither the autoscaler's monitor nor the forwarding of logs.
    """
    import ray

    with ExitStack() as stack:
        try:
            from ray._private.node import Node
            from ray._raylet import (  # type: ignore[attr-defined]
                AuthenticationMode,
                get_authentication_mode,
            )

            skipped = dict.fromkeys(_SIDE_PROCESSES, mock.Mock())
            stack.enter_context(mock.patch.multiple(Node, **skipped))
            stack.enter_context(_only_needed_processes())
            stack.enter_context(with_token(token))
            asks_for_it = get_authentication_mode() == AuthenticationMode.TOKEN
        except (ImportError, AttributeError, TypeError) as error:
            raise UnfitRayError(f"it has changed inside: {error}") from None
        if not asks_for_it:
            raise UnfitRayError("it would ask for no token")
        if not _is_loopback(address := ray.util.get_node_ip_address()):
            raise UnfitRayError(f"it would listen on {address}")
        yield {"_temp_dir": folder}


@contextmanager
def _only_needed_processes() -> Iterator[None]:
    """Refuse any other before it starts, since nobody has looked at whom it calls."""
    from ray._private import services

    usual, started = services.start_ray_process, []

    def start(command: Any, process_type: str, *rest: Any, **named: Any) -> Any:
        if process_type not in _NEEDED_PROCESSES:
            raise UnfitRayError(f"it would start a process called {process_type}")
        started.append(usual(command, process_type, *rest, **named))
        return started[-1]

    try:
        with mock.patch.object(services, "start_ray_process", start):
            yield
    finally:
        for each in started:  # `ray.shutdown` knows nothing of a node that was refused halfway
            each.process.kill()
            each.process.wait()


def listeners() -> set[tuple[int, str]]:
    """Return the id and the address of this process and each below it, if it takes connections."""
    found = set()
    for process in (here := psutil.Process(), *here.children(recursive=True)):
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp")
            found |= {(process.pid, x.laddr.ip) for x in sockets if x.status == psutil.CONN_LISTEN}
    return found


def check_listeners(before: set[tuple[int, str]]) -> None:
    """Refuse a Ray that has just started, if other machines can reach it."""
    if wide := [address for _, address in listeners() - before if not _is_loopback(address)]:
        raise UnfitRayError(f"it listens on {min(wide)}")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@contextmanager
def with_token(token: str) -> Iterator[None]:
    """Have a Ray that is started inside answer only to this token, which it inherits.

    Ray reads both variables once and remembers them, so it is made to read them again at each end.
    """
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def read_again() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    try:
        with mock.patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token):
            read_again()
            yield
    finally:
        read_again()


def preferring(node: str) -> Any:
    """Return the strategy that places work on this node, or elsewhere if it is busy or gone."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as Strategy

    spills = {"_spill_on_unavailable"} & inspect.signature(Strategy).parameters.keys()
    return Strategy(node, soft=True, **dict.fromkeys(spills, True))


@contextmanager
def connection_settings(loopback: bool, retry: bool) -> Iterator[None]:
    """Set what Ray reads from the environment when imported, which a caller may have done first."""
    wanted = {"ENABLE_RAY_CLUSTER": not loopback} | ({} if retry else {"NUM_REDIS_GET_RETRIES": 1})
    with ExitStack() as stack:
        for name, value in wanted.items():
            with suppress(ImportError, AttributeError):
                stack.enter_context(mock.patch(f"ray._private.ray_constants.{name}", value))
        yield
