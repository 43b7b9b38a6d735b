import logging
from functools import partial

import pytest
import torch
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
    FedProx,
)

from fedlpl.flower import Recording, RecordingMod
from fedlpl.sources.app.rounds import choose_run
from fedlpl.storage import container, exchanges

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
    assert set(server.replies) == set(clients.replies)
    failed = sum(len(file.about.failed) for file in server.files)
    assert 0 < failed == 3 * 4 - len(server.replies)
    assert set(clients.names.values()) <= {0, 1, 2, 4, 5}
    for ours, theirs in zip(server.rounds(model()), clients.rounds(model()), strict=True):
        order = [theirs.nodes.index(node) for node in ours.nodes]
        assert torch.equal(ours.updates, theirs.updates[order])
        assert same(ours.state, theirs.state)


def test_the_stored_updates_average_to_the_next_model(run_app, task, tmp_path):
    run_app(Recording(Average(), tmp_path), mods=[RecordingMod(tmp_path)])
    run = choose_run(tmp_path, None)
    first, second = run.rounds(task.Net())
    assert [run.names[node] for node in first.nodes] == [0, 1, 2, 3]
    sizes = torch.tensor([run.replies[1, node].examples for node in first.nodes]).float()
    torch.testing.assert_close(second.weights, first.weights - sizes @ first.updates / sizes.sum())


def test_a_wrapper_that_clips_in_place_is_recorded_before_it_does(run_app, task, tmp_path):
    clipping = DifferentialPrivacyServerSideFixedClipping(Average(), 0.0, 1e-4, 4)
    run_app(Recording(clipping, tmp_path), rounds=1)
    (sent,) = choose_run(tmp_path, None).rounds(task.Net())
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
    monkeypatch.setattr(container, "free_bytes", lambda folder: next(room))
    with caplog.at_level(logging.INFO, "flwr"):
        assert same(run_app(Recording(Average(), tmp_path / "full")), plain)
    assert "about 7.1 kB in all" in caplog.text
    assert "round 2 was not recorded" in caplog.text
    (files,) = exchanges.runs_in(tmp_path / "full").values()
    assert [file.about.round for file in files] == [1]
