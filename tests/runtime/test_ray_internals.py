"""What fedlpl assumes of Ray's private names. None of these tests starts Ray."""

import inspect
from contextlib import contextmanager
from unittest import mock

import pytest
import ray
from ray._private import ray_constants, services
from ray._private.node import Node

from fedlpl.runtime import ray_internals
from fedlpl.runtime.tasks import start_tasks
from fedlpl.runtime.workers import LocalWorkers, start_workers


@contextmanager
def private_node():
    with (
        ray_internals.connection_settings(loopback=True, retry=True),
        ray_internals.private_node("folder", "token") as arguments,
    ):
        yield arguments


def processes_of_a_head():
    """Those that Ray's own start-up code asks for, with every process replaced by a mock."""
    node = mock.MagicMock(_gcs_address=None, _gcs_client=None)
    node._ray_params.configure_mock(no_monitor=False, ray_client_server_port=None)
    Node.start_head_processes(node)
    return {name for name, *_ in node.method_calls if name.startswith("start_")}


def test_a_head_starts_no_process_that_we_do_not_know():
    assert processes_of_a_head() == {"start_gcs_server", "start_monitor", "start_api_server"}
    assert "self.start_log_monitor()" in inspect.getsource(Node.start_ray_processes)


@pytest.mark.parametrize("name", ["start_api_server", "start_monitor", "start_log_monitor"])
def test_a_side_process_is_skipped_only_inside(name):
    usual = getattr(Node, name)
    with private_node():
        assert isinstance(getattr(Node, name), mock.Mock)
    assert getattr(Node, name) is usual


def test_init_takes_the_folder():
    with private_node() as arguments:
        (name,) = arguments
    assert f'"{name}"' in inspect.getsource(ray.init)


def test_a_ray_that_was_imported_first_still_stays_on_loopback(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "outside")
    with ray_internals.connection_settings(loopback=True, retry=True):
        assert services.get_node_ip_address() == "127.0.0.1"
    assert services.get_node_ip_address() == "outside"


def test_ray_reads_the_number_of_tries_as_it_connects():
    with ray_internals.connection_settings(loopback=True, retry=False):
        assert ray_constants.NUM_REDIS_GET_RETRIES == 1
    assert "ray_constants.NUM_REDIS_GET_RETRIES" in inspect.getsource(Node._init_gcs_client)


@pytest.mark.parametrize(
    ("name", "changed", "why"),
    [
        ("ray._private.node.Node.start_api_server", None, "changed inside"),
        ("ray._private.services.start_ray_process", None, "changed inside"),
        ("ray._raylet.AuthenticationTokenLoader", None, "changed inside"),
        ("ray._raylet.get_authentication_mode", lambda: "another", "would ask for no token"),
        ("ray.util.get_node_ip_address", lambda: "192.0.2.1", "would listen on 192.0.2.1"),
        ("ray.init", lambda **_: services.start_ray_process([], "herald"), "called herald"),
    ],
)
def test_a_ray_that_cannot_be_kept_private_is_not_used(monkeypatch, caplog, name, changed, why):
    monkeypatch.setattr(ray, "init", None)
    monkeypatch.setattr(name, changed) if changed else monkeypatch.delattr(name)
    with start_tasks("ray", 1, "cpu", 3) as tasks:
        assert [*tasks.map(pow, {0: 2}), *tasks.map(pow, {1: 3})] == [(0, 9), (1, 27)]
    with start_workers("ray", 1, 1, "cpu") as workers:
        assert isinstance(workers, LocalWorkers)
    assert [why in note and "--engine local" in note for note in caplog.messages] == [True] * 2


def test_what_only_helps_is_done_without(monkeypatch):
    monkeypatch.delattr(ray_constants, "NUM_REDIS_GET_RETRIES")
    strategy = "ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy"
    monkeypatch.setattr(strategy, lambda node, soft: (node, soft))
    with ray_internals.connection_settings(loopback=True, retry=False):
        assert ray_internals.preferring("node") == ("node", True)
