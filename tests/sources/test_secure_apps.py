"""An app under Flower's own SecAgg+ workflow, attacked from the server and from inside the mod."""

import random
from pathlib import Path

import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedlpl.commands.attack import open_trace
from fedlpl.commands.simulate import measure_system as attack
from fedlpl.config.attack import AttackSettings
from fedlpl.flower import Recording, RecordingMod
from fedlpl.models.network import seeded
from fedlpl.report import app as report
from fedlpl_record.exchanges import Exchange, Sender

TASK = Path(__file__).with_name("their_task.py")
CLIENTS = 24


@pytest.fixture
def attacked(task, plain_grid, tmp_path, monkeypatch):
    """Trains, and returns a function that attacks the server's trace or the clients'."""

    def arrays(model):
        return [x.detach().numpy() for x in model.parameters()]

    class Site(NumPyClient):
        def __init__(self, context):
            self.number = context.node_config["partition-id"]

        def fit(self, parameters, config):
            model, (inputs, labels, _) = task.Net(), task.records_of(self.number)
            model.load_state_dict(
                dict(zip(model.state_dict(), map(torch.tensor, parameters), strict=True))
            )
            task.train(model, inputs, labels)
            return arrays(model), len(labels), {"partition-id": self.number}

    def train(sampled, rounds):
        strategy = FedAvg(
            fraction_fit=sampled / CLIENTS,
            fraction_evaluate=0.0,
            min_available_clients=CLIENTS,
            initial_parameters=ndarrays_to_parameters(arrays(task.Net())),
        )
        mods = [secaggplus_mod, RecordingMod(tmp_path / "clients")]
        grid = plain_grid(
            ClientApp(lambda context: Site(context).to_client(), mods), CLIENTS, copies=True
        )
        recording = Recording(strategy, tmp_path / "server")
        context = LegacyContext(
            Context(1, 0, {}, RecordDict(), {}), ServerConfig(rounds), recording
        )
        DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=100))(grid, context)

    def record(sampled, rounds):
        state = random.getstate()
        random.seed(0)
        seeded(lambda: train(sampled, rounds), 0)
        random.setstate(state)
        task.truth(CLIENTS).to_csv(tmp_path / "truth.csv", index=False)
        flags = {"model": f"{TASK}:Net", "data": f"{TASK}:auxiliary", "train": f"{TASK}:train"}
        flags |= {"sensitive": "shown", "task": "outcome", "truth": tmp_path / "truth.csv"}
        return lambda side: attack(
            open_trace(AttackSettings(folder=tmp_path / side, effort=0.15, **flags))
        )

    return record


def test_the_result_says_whose_view_it_is(attacked):
    server, inside = map(attacked(CLIENTS, rounds=2), ("server", "clients"))
    (sums,), (plain,) = server.runs[0].leakage, inside.runs[0].leakage
    assert (server.attack.view, sums.observer, sums.verdict) == (
        "sums",
        "aggregate",
        "inconclusive",
    )
    assert "sums may hide single clients" in sums.inconclusive_reason
    assert (inside.attack.view, plain.auc > 0.95) == ("before masking", True)
    assert report.sentences(inside)[0].startswith("This is NOT the server's view")
    assert "The server learns" not in " ".join(report.sentences(inside))


@pytest.mark.slow
def test_sums_give_clients_away_where_who_takes_part_varies(attacked):
    (leak,) = attacked(3, rounds=80)("server").runs[0].leakage
    assert (leak.learners, leak.auc > 0.85) == (["regression on who took part"], True)


def test_statistics_in_a_sum_are_not_read_and_the_result_says_so(task, tmp_path):
    model = seeded(task.with_batch_norm, 0)
    sent = {k: x.numpy().copy() for k, x in model.state_dict().items()}
    seeded(lambda: task.train(model, *task.auxiliary()[:2]), 0)
    replies = [(Sender(node, examples=60), {}) for node in range(4)]
    mean = {"arrays": {k: x.numpy() for k, x in model.state_dict().items()}}
    Exchange(1, 1, "server0", {"arrays": sent}, replies, secure="mean", mean=mean).write(tmp_path)
    flags = {"model": f"{TASK}:with_batch_norm", "data": f"{TASK}:auxiliary", "sensitive": "shown"}
    result = attack(open_trace(AttackSettings(folder=tmp_path, train=f"{TASK}:train", **flags)))
    assert "not BatchNorm's statistics" in result.attack.doubts[-1]
