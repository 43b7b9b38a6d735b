"""Each strategy, and weighting by size, gives the model that Flower's own does."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedYogi

from fedlpl.federation.grid import flower_contained, server_identity

FLOWERS = {
    "fedavg": FedAvg,
    "fedavgm:rate=0.8,momentum=0.6": lambda: FedAvgM(server_learning_rate=0.8, server_momentum=0.6),
    "fedadam:rate=0.03": lambda: FedAdam(eta=0.03),
    "fedyogi:rate=0.01,beta2=0.9": lambda: FedYogi(eta=0.01, beta_2=0.9),
}


class ThreeNodes:
    def get_node_ids(self):
        return range(2, 5)


@pytest.mark.parametrize("weighting", ["equal", "size"])
@pytest.mark.parametrize("spec", FLOWERS)
def test_it_agrees_with_flowers(scenario_of, federate, spec, weighting):
    settings = {"rows": 600, "clients": 3, "rounds": 4, "partition": "dirichlet:1"}
    scenario = scenario_of(
        **settings, sensitive="none", share="updates", strategy=spec, weighting=weighting
    )
    flowers = FLOWERS[spec]()
    with server_identity(), flower_contained():
        for view in federate(scenario)[2]:
            sent = ArrayRecord({"w": view.weights})
            asks = list(flowers.configure_train(view.number, sent, ConfigRecord(), ThreeNodes()))
            replies = [
                Message(
                    RecordDict(
                        {
                            "arrays": ArrayRecord({"w": view.weights - message}),
                            "metrics": MetricRecord(
                                {"num-examples": len(rows) if weighting == "size" else 1}
                            ),
                        }
                    ),
                    reply_to=ask,
                )
                for ask, message, rows in zip(
                    asks, view.messages, scenario.data.partitions, strict=True
                )
            ]
            theirs = flowers.aggregate_train(view.number, replies)[0].to_torch_state_dict()["w"]
            moved = view.weights - theirs.float()
            assert torch.dist(view.weights - view.next_weights, moved) < 1e-3 * moved.norm()
