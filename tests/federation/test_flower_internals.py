"""What fedlpl assumes of Flower's private names, and what crosses its messages."""

import typing
from dataclasses import astuple

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedlpl.errors import DivergenceError, RunError
from fedlpl.federation import flower_internals, wire
from fedlpl.federation.grid import DIVERGED, WorkerGrid, node_of, server_identity
from fedlpl.runtime.workers import LocalWorkers


def test_a_message_takes_the_identity_and_cannot_be_made_without():
    with flower_internals.task_identity(run=7, node=8):
        about = Message(RecordDict(), 9, "train").metadata
    assert (about.run_id, about.src_node_id, about.dst_node_id) == (7, 8, 9)
    with pytest.raises(RuntimeError, match="TaskIdentity"):
        Message(RecordDict(), 9, "train")


def test_a_messages_source_can_be_changed():
    with server_identity():
        message = Message(RecordDict(), 9, "train")
    flower_internals.set_source_node(message, 5)
    assert message.metadata.src_node_id == 5


def test_an_unchecked_array_is_the_one_that_flower_makes():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    ours, theirs = wire.to_array(torch.from_numpy(values)), Array(values)
    assert vars(ours) | {"_is_dirty": ours.is_dirty} == vars(theirs)  # Flower fills it in on use
    assert ours.object_id == theirs.object_id


def test_a_grid_holds_this_kind_of_run():
    assert typing.get_type_hints(Grid.run.fget)["return"] is flower_internals.Run


class Failing:
    """Stands in for a cohort's app, and raises the error of its first node."""

    errors = {node_of(0): RunError("diverged, in words only"), node_of(1): DivergenceError("NaN")}

    def __init__(self, device):
        pass

    def train_together(self, message, contexts):
        raise self.errors[contexts[0].node_id]


@pytest.mark.parametrize("cohort_size", [1, 2])
def test_a_divergence_crosses_the_grid_by_its_type(cohort_size):
    grid, content = WorkerGrid(LocalWorkers(), 2, Failing, cohort_size), RecordDict()
    with server_identity():
        replies = grid.send_and_receive([Message(content, n, "train") for n in Failing.errors])
    found = [(reply.error.code, reply.error.reason) for reply in replies]
    assert found == [(0, "diverged, in words only"), (DIVERGED, "NaN")]


def _whole(message):
    about = {key: x for key, x in vars(message.metadata).items() if key not in _CLOCKED}
    return vars(message).keys(), about, message.content


_CLOCKED = ("_created_at", "_ttl")


def test_a_cohorts_messages_and_replies_are_those_that_flower_makes():
    rows, nodes = np.arange(6, dtype=np.float32).reshape(2, 3), [4, 7]
    content = RecordDict({"config": ConfigRecord({"server-round": 1})})
    with server_identity():
        theirs = [Message(content, node, "train") for node in nodes]
        asked = flower_internals.to_each(Message(content, 2, "train"), nodes)
    assert [*map(_whole, asked)] == [*map(_whole, theirs)]
    replies = wire.Replies({wire.WEIGHTS: rows}, 32).to(asked)
    for row, message, reply in zip(rows, theirs, replies, strict=True):
        array = wire.arrays_of(reply)[wire.WEIGHTS]
        assert astuple(array) == astuple(Array(row))
        assert array.object_id == Array(row).object_id
        wire.arrays_of(reply)[wire.WEIGHTS] = Array(row)
        records = {"arrays": ArrayRecord({wire.WEIGHTS: Array(row)})}
        records["metrics"] = MetricRecord({"num-examples": 32})
        assert _whole(reply) == _whole(Message(RecordDict(records), reply_to=message))
