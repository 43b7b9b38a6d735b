import copy
import logging
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.server import strategy as older
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
    FedProx,
)

from fedlpl import InputError
from fedlpl.flower import Recording, RecordingMod
from fedlpl.sources.app.rounds import Rounds
from fedlpl.sources.app.run import choose_run
from fedlpl.storage import exchanges
from fedlpl_record import TraceWriter, files

Average = partial(FedAvg, fraction_evaluate=0.0)


def same(first, second):
    return list(first) == list(second) and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("kind", [FedAvg, partial(FedProx, proximal_mu=0.1), FedAdam])
def test_recording_changes_no_bit_and_both_sides_agree(run_app, task, tmp_path, kind):
    make = partial(kind, fraction_train=0.7, fraction_evaluate=0.0)
    # Flower's FedAdam cannot step an integer buffer.
    model = task.Net if kind is FedAdam else task.with_batch_norm
    run = partial(run_app, clients=6, rounds=3, model=model, broken=3)
    wrapped = Recording(make(), tmp_path / "server")
    assert same(run(wrapped, mods=[RecordingMod(tmp_path / "clients")]), run(make()))
    server, clients = (choose_run(tmp_path / side, None) for side in ("server", "clients"))
    assert sorted(server.nodes) == sorted(clients.nodes)
    assert len(server.replies) == len(clients.replies)
    failed = sum(len(file.about.failed) for file in server.files)
    assert 0 < failed == 3 * 4 - len(server.replies)
    assert set(clients.names) <= set("01245")
    for ours, theirs in zip(Rounds(server, model()), Rounds(clients, model()), strict=True):
        nodes = [clients.nodes[client] for client in theirs.clients]
        order = [nodes.index(server.nodes[client]) for client in ours.clients]
        assert torch.equal(ours.updates, theirs.updates[order])
        assert torch.equal(ours.beside, theirs.beside[order])
        assert torch.equal(ours.weights, theirs.weights)


def test_the_stored_updates_average_to_the_next_model(run_app, task, tmp_path):
    run_app(Recording(Average(), tmp_path), mods=[RecordingMod(tmp_path)])
    run = choose_run(tmp_path, None)
    first, second = Rounds(run, task.Net())
    assert [run.names[client] for client in first.clients] == list("0123")
    sizes = torch.tensor([run.replies[1, client].examples for client in first.clients]).float()
    torch.testing.assert_close(second.weights, first.weights - sizes @ first.updates / sizes.sum())


def test_a_wrapper_that_clips_in_place_is_recorded_before_it_does(run_app, task, tmp_path):
    clipping = DifferentialPrivacyServerSideFixedClipping(Average(), 0.0, 1e-4, 4)
    run_app(Recording(clipping, tmp_path), rounds=1)
    (sent,) = Rounds(choose_run(tmp_path, None), task.Net())
    assert sent.updates.norm(dim=1).min() > 1e-2


def test_a_strategy_keeps_its_own_loop_and_attributes(run_app, tmp_path):
    class Twice(FedAvg):
        def start(self, grid, arrays, num_rounds):
            self.halfway = super().start(grid, arrays, num_rounds).arrays
            return super().start(grid, self.halfway, num_rounds)

    wrapped = Recording(Twice(fraction_evaluate=0.0), tmp_path)
    assert same(run_app(wrapped), run_app(Twice(fraction_evaluate=0.0)))
    assert len(wrapped.halfway) == 4
    assert choose_run(tmp_path, None).numbers == [1, 2, 3, 4]


def test_a_failure_to_record_does_not_stop_training(run_app, tmp_path, monkeypatch, caplog):
    plain = run_app(Average())
    (file := tmp_path / "file").touch()
    assert same(run_app(Recording(Average(), file), mods=[RecordingMod(file)]), plain)
    room = iter([10**9, 10**9, 0])  # for the estimate, round 1 and round 2
    monkeypatch.setattr(files, "free_bytes", lambda folder: next(room))
    with caplog.at_level(logging.INFO, "flwr"):
        assert same(run_app(Recording(Average(), tmp_path / "full")), plain)
    assert "about 12 kB in all" in caplog.text
    assert "round 2 was not recorded" in caplog.text
    (stored,) = exchanges.runs_in(tmp_path / "full").values()
    assert [(file.about.round, len(file.about.replies)) for file in stored] == [(1, 4), (2, 0)]
    assert choose_run(tmp_path / "full", None).gaps[0] == "the trace has no reply of round 2"


@pytest.mark.parametrize("kind", [FedAvg, older.FedAvg])
def test_the_wrapper_stands_for_its_strategy(kind, tmp_path):
    wrapped = Recording(inner := kind(), tmp_path)
    wrapped.fraction_evaluate = 0.25
    assert isinstance(wrapped, kind)
    assert (inner.fraction_evaluate, repr(wrapped)) == (0.25, repr(inner))
    assert hasattr(wrapped, "start") == hasattr(inner, "start")
    twin = copy.deepcopy(wrapped)
    twin.fraction_evaluate = 0.5
    assert (type(twin), inner.fraction_evaluate) == (Recording, 0.25)
    with pytest.raises(TypeError, match="takes a Flower strategy"):
        Recording(kind, tmp_path)


def through_the_mod(folder, sent, returned):
    message, context = Message(RecordDict(sent), 5, "train"), Context(1, 5, {}, RecordDict(), {})
    RecordingMod(folder)(message, context, lambda x, _: Message(RecordDict(returned), reply_to=x))


def test_every_record_is_kept_and_other_bytes_are_counted(plain_grid, tmp_path):
    one, two = (ArrayRecord([np.full(3, value)]) for value in (1.0, 2.0))
    note = ConfigRecord({"blob": bytes(40), "site-name": "Leeds"})
    through_the_mod(tmp_path, {"model": one}, {"model": two, "control": one, "note": note})
    run = choose_run(tmp_path, None)
    reply = run.files[0].read()[1][5]
    assert {name: x["0"][0] for name, x in reply.items()} == {"model": 2, "control": 1}
    assert (run.names, run.replies[1, 0].opaque) == (["Leeds"], 40)


@pytest.mark.parametrize(
    ("sent", "returned", "reason"),
    [
        (False, False, "no arrays, as under secure aggregation"),
        (True, False, "no arrays, as under secure aggregation"),
        (False, True, "the server sent no arrays"),
    ],
)
def test_a_trace_without_arrays_gets_the_reason(plain_grid, tmp_path, sent, returned, reason):
    arrays, blob = {"a": ArrayRecord([np.ones(3)])}, {"c": ConfigRecord({"blob": bytes(8)})}
    through_the_mod(tmp_path, arrays if sent else {}, arrays if returned else blob)
    with pytest.raises(InputError, match=reason):
        choose_run(tmp_path, None)


def test_the_writer_takes_models_lists_and_several_records(task, tmp_path):
    model, trace = task.Net(), TraceWriter(tmp_path)
    with pytest.raises(ValueError, match="call sent"):
        trace.received("Leeds", model)
    for number in (0, 1):
        trace.sent(number, model)
        moved = [x.detach().numpy() - 0.01 * (1 + number) for x in model.parameters()]
        trace.received("York", {"weights": moved, "extra": {"mean": torch.ones(2)}}, examples=30)
        trace.received("Leeds", {"weights": moved, "extra": {"mean": np.zeros(2)}})
    with pytest.raises(TypeError, match="no array of numbers"):
        trace.received("Leeds", {"note": "text"})
    rounds = Rounds(run := choose_run(tmp_path, None), model)
    assert (run.names, run.numbers) == (["Leeds", "York"], [0, 1])
    assert [reply.examples for _, reply in sorted(run.replies.items())] == [None, 30] * 2
    assert [float(x.updates.mean()) for x in rounds] == pytest.approx([0.01, 0.02])
    assert list(rounds.others) == ["extra/mean"]
