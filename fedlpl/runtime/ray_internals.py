"""Every private name of Ray that we use, each for something that has no supported setting.

tests/runtime/test_ray_internals.py fails when a release of Ray changes one of them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def bare_node(folder: str) -> Iterator[dict[str, str]]:
    """Keep a local Ray from starting its side processes. Yields more arguments for `ray.init`.

    Even with the dashboard and reporting off, the API server queries cloud metadata addresses.
    A HOME that holds a `ray_bootstrap_config.yaml` also stops that, but users' code in the workers
    would inherit that HOME, and `ray.init` would wait seconds for the server. One short-lived node
    needs neither the autoscaler's monitor nor the forwarding of logs.
    """
    from ray._private.node import Node

    skipped = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.Mock())
    with mock.patch.multiple(Node, **skipped):
        yield {"_temp_dir": folder}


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
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


@contextmanager
def connection_settings(loopback: bool, retry: bool) -> Iterator[None]:
    """Set what Ray reads from the environment when imported, which a caller may have done first."""
    from ray._private import ray_constants

    tries = ray_constants.NUM_REDIS_GET_RETRIES if retry else 1
    with mock.patch.multiple(
        ray_constants, ENABLE_RAY_CLUSTER=not loopback, NUM_REDIS_GET_RETRIES=tries
    ):
        yield
