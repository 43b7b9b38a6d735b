"""Other observers, and secrets that last."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fedlpl import InputError
from fedlpl.defenses.chain import Chain
from fedlpl.metrics.illustrations import detection
from fedlpl.sharing.view import RoundView
from fedlpl.sharing.ways import Gradients
from fedlpl.sources.live import Simulation
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol


@pytest.mark.parametrize(
    ("settings", "observer"),
    [
        ({"defense": "secagg", "clients": 2}, "aggregate"),
        ({"observer": "participant", "clients": 3}, "participant"),
        ({"observer": "participant", "clients": 2, "active": 0.7}, "participant"),
    ],
    ids=str,
)
def test_sums_leak_too(simulate, settings, observer):
    (run,) = simulate(sensitive="race,noise", rounds=120, **settings).runs
    assert [(leak.observer, leak.verdict) for leak in run.leakage] == [
        (observer, "leaks"),
        (observer, "not shown"),
    ]
    assert sum(leak.trials for leak in run.leakage) == 120


@pytest.mark.parametrize(
    ("settings", "own"),
    [({"group": "age"}, True), ({}, False), ({"group": "age", "game": "natural"}, False)],
    ids=str,
)
def test_a_baseline_knows_the_people_that_a_batch_is_planted_from(scenario_of, settings, own):
    scenario = scenario_of(sensitive="race", clients=2, observer="participant", **settings)
    told = scenario.game.knowledge(Simulation(scenario).source("none")).population
    rows = scenario.data.partitions[1] if own else scenario.data.split.training
    has, rich = scenario.game.secrets[0].holds[rows], scenario.data.labels.codes[rows] == 1
    table = told.frequencies[told.stratum_of_client[1], 0]
    assert table[1, 1] / table[1].sum() == pytest.approx(rich[has].mean())


def test_central_dp_stops_a_participant_but_not_the_server(simulate):
    settings = {"defense": "central-dp:epsilon=1", "sensitive": "race", "clients": 2, "rounds": 50}
    verdicts = [
        simulate(observer=observer, **settings).runs[0].leakage[0].verdict
        for observer in ("server", "participant")
    ]
    assert verdicts == ["leaks", "not shown"]


def test_a_participant_needs_only_the_global_models_and_its_own_message():
    weights, messages = torch.ones(4), torch.arange(12.0).reshape(3, 4)
    hidden = torch.where(torch.arange(3)[:, None] == 0, messages, torch.nan)
    view = RoundView(1, weights, (0, 1, 2), hidden, weights - 0.1 * messages.mean(dim=0))
    seen = Observer("participant", own_client=0).see(
        view, Protocol(None, Chain(), Gradients(), 0.1)
    )
    assert seen.clients == (1, 2)
    assert_close(seen.messages, messages[1:].sum(dim=0, keepdim=True))


def test_secure_aggregation_trains_the_same_model(simulate):
    plain, secure = simulate(defense=["none", "secagg"], sensitive="none", rounds=3).runs
    assert plain.model_sha256 == secure.model_sha256


def test_the_active_attacker_makes_a_property_easier_to_read(scenario_of, federate):
    def separation(active):
        """How far apart the last hidden layer puts the two groups, in their own spread."""
        settings = {"sensitive": "race", "clients": 2, "rounds": 60, "learning_rate": 0.4}
        job, trained, _ = federate(scenario := scenario_of(active=active, **settings))
        held_out = scenario.data.records.subset(rows := scenario.data.split.held_out)
        network = job.protocol.network(scenario.device)
        network.load(trained.weights)
        features = network.encode(held_out)[0].detach()
        holds = torch.from_numpy(scenario.game.secrets[0].holds[rows])
        return (features[holds].mean(0) - features[~holds].mean(0)).norm() / features.std(0).norm()

    assert separation(0.7) > 1.5 * separation(None)


def test_evidence_adds_up_over_rounds_and_so_does_the_bound(simulate):
    settings = {"defense": "ldp:epsilon=500", "sensitive": "race", "rounds": 60, "game": "planted"}
    single, five = (simulate(span=span, **settings).runs[0].leakage[0] for span in (1, 5))
    assert (five.trials, five.messages_per_trial, five.gain_bound_bits) == (120, 5, 1.0)
    assert five.auc > single.auc
    assert five.label_only_auc > single.label_only_auc + 0.1


def test_a_property_is_seen_to_start_and_stop_and_noise_is_not(simulate):
    (run,) = simulate(sensitive="race,noise", window="21-60", rounds=90, clients=4).runs
    race, noise = run.timelines
    assert race.attack.delay <= 2
    assert 60 <= race.attack.alarms[-1][1] <= 60 + race.smoothing
    assert race.attack.false_alarm_rounds == 0
    assert sum(last - first + 1 for first, last in noise.attack.alarms) < 15
    assert sum(leak.trials for leak in run.leakage) == 2 * 90  # the watched clients make none


def test_detection_by_hand():
    scores = np.array([0.0] * 10 + [4.0] * 8 + [0.0] * 6 + [4.0])
    found = detection(scores, np.full(100, 1.0), range(11, 19))
    assert (found.alarms, found.delay, found.false_alarm_rounds) == ([(11, 19), (25, 25)], 0, 1)


def test_the_clients_that_hold_a_property_rank_first(simulate):
    (run,) = simulate(game="holders", partition="by:age", sensitive="age,noise", clients=20).runs
    age, _ = run.rankings
    assert all(client.share > 0.5 for client in age.clients[:8])
    assert all(client.share == 0 for client in age.clients[-8:])
    assert [(leak.trials, leak.auc > 0.97) for leak in run.leakage] == [(20, True), (20, False)]
    assert run.leakage[1].verdict != "leaks"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"setting": "split"}, "needs --share activations"),
        ({"share": "activations", "game": "planted"}, "needs --game record"),
        ({"share": "activations", "defense": "secagg"}, "a sum cannot"),
        ({"share": "activations", "layer": "fc9"}, "no hidden layer 'fc9'; choose from fc1, fc2"),
        (
            {"share": "activations", "setting": "split", "model": "tabnet", "layer": "step1"},
            "share",
        ),
        ({"observer": "participant", "clients": 1}, "--clients 2"),
        ({"window": "20-99"}, "within rounds 1 to 30"),
        ({"window": "5-9", "defense": "secagg"}, "one property at a time"),
        ({"window": "5-9", "clients": 2}, "a client for each property"),
        ({"span": 5, "game": "natural"}, "needs --game planted"),
        ({"span": 31}, "more than the 30 rounds"),
        ({"split_by": "person"}, "names no people"),
        ({"model": "cnn256"}, "takes images"),
    ],
    ids=str,
)
def test_meaningless_combinations_are_refused(scenario_of, settings, words):
    with pytest.raises(InputError, match=words):
        scenario_of(**settings)
