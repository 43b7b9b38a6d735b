"""A client's update agrees with a plain `torch.optim` loop, stacked or not."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedlpl.defenses.turn import Step
from fedlpl.errors import InputError
from fedlpl.training.step import Trainer

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "sgd:weight_decay=0.1": partial(torch.optim.SGD, weight_decay=0.1),
    "momentum:momentum=0.8,weight-decay=0.1": partial(
        torch.optim.SGD, momentum=0.8, weight_decay=0.1
    ),
    "adam": torch.optim.Adam,
    "adam:beta1=0.5,weight_decay=0.01": partial(
        torch.optim.Adam, betas=(0.5, 0.999), weight_decay=0.01
    ),
    "adamw:weight_decay=0.3": partial(torch.optim.AdamW, weight_decay=0.3),
}
SMALL = {"rows": 500, "clients": 3, "sensitive": "none", "rounds": 2}
EPOCHS = SMALL | {"share": "updates", "local_epochs": 2, "partition": "dirichlet:1"}


def cross_entropy(outputs, batch):
    return functional.cross_entropy(outputs, batch.labels)


def plainly(job, start, batches, optimizer=torch.optim.SGD, loss=cross_entropy, prox=0.0):
    """Return the weights after the loop that a user would write."""
    model = copy.deepcopy(job.protocol.model)
    vector_to_parameters(start.clone(), model.parameters())
    stepping = optimizer(model.parameters(), lr=job.protocol.learning_rate)
    for rows in batches:
        batch = job.clients.records.subset(rows)
        stepping.zero_grad()
        pull = (parameters_to_vector(model.parameters()) - start).square().sum()
        (loss(model(batch.inputs), batch) + prox / 2 * pull).backward()
        stepping.step()
    return parameters_to_vector(model.parameters()).detach()


def assert_close(ours, theirs):
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()


def assert_agrees(job, view, **loop):
    plain = Trainer(job.protocol, torch.device("cpu"), stacking=False)
    for client, message in zip(view.clients, view.messages, strict=True):
        batches = job.schedule.draw(client, view.number).batches
        expected = view.weights - plainly(job, view.weights, batches, **loop)
        assert_close(message, expected)
        taken = [job.clients.records.subset(rows) for rows in batches]
        alone = plain.message(view.weights, taken, Step(32, 1.0, torch.Generator(), {}))
        assert_close(alone * job.protocol.scale, expected)


@pytest.mark.parametrize("spec", OPTIMIZERS)
def test_each_optimizer_with_prox_over_epochs_of_unequal_clients(scenario_of, federate, spec):
    job, _, views = federate(scenario_of(**EPOCHS, optimizer=spec, prox=0.3))
    assert job.clients.cohort_size > 1
    assert len({len(job.schedule.draw(client, 1).batches) for client in range(3)}) > 1
    assert_agrees(job, views[1], optimizer=OPTIMIZERS[spec], prox=0.3)


@pytest.mark.parametrize("spec", ["momentum:momentum=0.8,weight-decay=0.1", "adam"])
def test_where_clients_send_gradients_the_server_runs_the_optimizer(scenario_of, federate, spec):
    job, trained, views = federate(
        scenario_of(**SMALL | {"rounds": 5, "clients": 1}, optimizer=spec)
    )
    batches = [job.schedule.draw(0, view.number).rows for view in views]
    start = views[0].weights
    assert_close(start - trained.weights, start - plainly(job, start, batches, OPTIMIZERS[spec]))


def test_an_epoch_passes_over_each_record_once(scenario_of):
    schedule = (scenario := scenario_of(**EPOCHS)).truth.schedule
    for client, rows in enumerate(scenario.data.partitions):
        first, second = np.split(schedule.draw(client, 1).rows, 2)
        assert sorted(first) == sorted(second) == sorted(rows)
        assert not np.array_equal(first, second)


def test_balanced_class_weights(scenario_of, federate):
    job, _, views = federate(scenario := scenario_of(**EPOCHS, class_weights="balanced"))
    counts = torch.from_numpy(scenario.data.labels.codes[scenario.data.split.attacker]).bincount()

    def loss(outputs, batch):
        weights = counts.sum() / (2 * counts)
        return functional.cross_entropy(outputs, batch.labels, weights, reduction="sum") / len(
            batch
        )

    assert_agrees(job, views[0], loss=loss)


def test_regression_is_on_the_target_and_its_label_is_the_quartile(scenario_of, federate):
    scenario = scenario_of(**EPOCHS, task="age", objective="regression", learning_rate=0.05)
    ages = scenario.data.dataset.table["age"].to_numpy()
    assert np.corrcoef(ages, scenario.data.records.targets[:, 0])[0, 1] == pytest.approx(1)
    public = scenario.data.labels.codes[scenario.data.split.attacker]
    assert np.bincount(public) / len(public) == pytest.approx([0.25] * 4, abs=0.04)
    assert torch.equal(
        scenario.data.records.loss.labels(scenario.data.records.targets),
        scenario.data.records.labels,
    )
    job, _, views = federate(scenario)
    assert_agrees(job, views[0], loss=lambda x, batch: functional.mse_loss(x, batch.targets) / 2)


def test_multilabel_has_an_output_for_each_tag_and_its_label_is_the_pattern(scenario_of, federate):
    scenario = scenario_of(**EPOCHS, task="income,sex", objective="multilabel")
    records, table = scenario.data.records, scenario.data.dataset.table
    assert np.array_equal(records.targets[:, 0], table["income"] == ">50K")
    assert torch.equal(records.loss.labels(2 * records.targets - 1), records.labels)
    job, _, views = federate(scenario)
    assert_agrees(
        job, views[0], loss=lambda x, b: functional.binary_cross_entropy_with_logits(x, b.targets)
    )


@pytest.mark.parametrize("defense", ["none", "ldp:epsilon=1000,clip=1000"])
def test_a_local_layer_is_trained_carried_over_and_never_sent(scenario_of, federate, defense):
    settings = {
        "keep_local": "output",
        "defense": defense,
        "learning_rate": 0.1,
        "rounds": 1 + (defense == "none"),
    }
    job, trained, views = federate(scenario_of(**EPOCHS | settings))
    head = sum(x.numel() for x in job.protocol.model.output.parameters())
    assert not any(view.messages[:, -head:].any() for view in views)
    for client, state in enumerate(trained.states):
        own = views[0].weights[-head:]
        for view in views:
            batches = job.schedule.draw(client, view.number).batches
            own = plainly(job, torch.cat([view.weights[:-head], own]), batches)[-head:]
        assert_close(state["local-weights"], own)


def test_personal_heads_are_scored_as_their_clients_use_them(simulate):
    skewed = EPOCHS | {"rows": 3000, "partition": "dirichlet:0.05", "clients": 6, "rounds": 1}
    shared, personal = (simulate(**skewed, keep_local=x).runs[0] for x in ((), "output"))
    assert personal.accuracy > 0.9 > shared.accuracy
    assert personal.accuracy == personal.learning_curve[-1].accuracy


def test_fedbn_keeps_batch_norms_statistics_on_the_clients(scenario_of, federate, simulate):
    settings = SMALL | {"model": "tabnet", "keep_local": "batchnorm", "share": "updates"}
    _, trained, views = federate(scenario_of(**settings))
    assert not any(view.moved_statistics.any() for view in views)
    assert len({float(state["local-statistics"].sum()) for state in trained.states}) == 3
    assert "BatchNorm statistics" not in simulate(**settings).runs[0].unprotected


@pytest.mark.parametrize(
    "settings",
    [
        {"share": "activations", "defense": "ldp", "keep_local": "fc1", "optimizer": "adam"},
        {"share": "activations", "setting": "split", "keep_local": "fc1", "strategy": "fedyogi"},
        {"share": "activations", "setting": "split", "task": "age", "objective": "regression"},
        {"game": "record", "task": "income,race", "class_weights": "balanced"},
        {"share": "activations", "defense": "rr", "task": "age", "objective": "regression"},
        {"defense": "dp-sgd+topk", "share": "updates", "local_epochs": 1, "optimizer": "adam"},
        {
            "defense": "central-dp",
            "strategy": "fedavgm",
            "task": "income,sex",
            "sensitive": "race",
            "objective": "multilabel",
        },
    ],
    ids=str,
)
def test_recipes_go_with_the_other_games_and_defenses(simulate, settings):
    usual = {"rows": 1500, "clients": 3, "rounds": 4, "sensitive": "sex", "witness": "skip"}
    (run,) = simulate(**usual | settings).runs
    assert run.metric in run.metrics
    assert len(run.client_metrics) == 3
    assert [x.attribute for x in (*run.leakage, *run.unscored)] == [
        settings.get("sensitive", "sex")
    ]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"local_epochs": 0}, "--local-epochs"),
        ({"local_epochs": 1}, "needs --share updates"),
        ({"share": "updates", "local_epochs": 1, "local_steps": 2}, "needs no --local-steps"),
        ({"prox": 0.1}, "needs --share updates"),
        ({"optimizer": "adam:beta=1"}, "did you mean"),
        ({"optimizer": "adam:lr=0.1"}, "pass --learning-rate"),
        ({"optimizer": "rmsprop"}, "adamw"),
        ({"strategy": "fedadam:rate=0"}, "rate"),
        ({"metric": "r2"}, "needs --objective regression"),
        ({"keep_local": "head"}, "choose from fc1, fc2, output"),
        ({"keep_local": "batchnorm"}, "no BatchNorm"),
        ({"keep_local": "fc1,fc2,output"}, "nothing to share"),
        ({"keep_local": "output", "share": "activations", "setting": "split"}, "name earlier"),
        ({"objective": "regression"}, "one column of numbers"),
        ({"objective": "multilabel", "task": "income,race"}, "race is no tag"),
        ({"objective": "regression", "task": "age", "class_weights": "balanced"}, "leave it out"),
        ({"weighting": "size", "defense": "central-dp"}, "--weighting equal"),
        ({"weighting": "size", "defense": "distributed-dp"}, "--weighting equal"),
    ],
    ids=str,
)
def test_nonsense_is_refused_with_a_remedy(scenario_of, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        scenario_of(**SMALL | settings)
