import dataclasses

import numpy as np
import pytest
import torch

import fedlpl
from fedlpl.defenses.base import ServerNoise
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import parse_defense
from fedlpl.federation.flower_dp import noised_averages
from fedlpl.sharing.ways import Gradients, Inference

PLAN = Plan(Gradients(), 10, 100, 1, 32, 1000, 50)


def run(*defenses, **settings):
    return fedlpl.run(fedlpl.Study(defense=defenses, engine="local", **settings)).runs


def test_noise_covers_replacing_a_client_in_every_round():
    defense = parse_defense("central-dp:epsilon=2")
    assert defense.at_server.server_noise(PLAN).multiplier == pytest.approx(3.987625 * 100**0.5)
    assert defense.message_noise(PLAN) == 0


def test_flower_clips_each_client_and_noises_the_average():
    updates = torch.zeros(40, 4, 100)  # three of the four send zero, which Flower divides by
    updates[:, 0] = 1e3
    models = noised_averages(ServerNoise(clip=2.0, multiplier=0.05, clients=4), updates, seed=0)
    assert models.mean() == pytest.approx(2.0 / 100**0.5 / 4, rel=0.03)
    assert models.std(dim=0).mean() == pytest.approx(0.05 * 2.0 / 4, rel=0.05)


@pytest.mark.parametrize(
    ("change", "remedy"),
    [({"sharing": Inference()}, "use ldp")],
)
def test_it_refuses_where_its_guarantee_would_be_false(change, remedy):
    (problem,) = parse_defense("central-dp").problems(dataclasses.replace(PLAN, **change))
    assert remedy in problem


@pytest.mark.parametrize("share", ["gradients", "updates"])
def test_runs_repeat_to_the_bit_and_leave_numpys_state_alone(share):
    settings = {"sensitive": "none", "rounds": 2, "clients": 2, "learning_rate": 0.1}
    hashes = []
    for callers_seed in (1, 2):
        np.random.seed(callers_seed)  # noqa: NPY002
        runs = run("central-dp", "central-dp:epsilon=9", share=share, **settings)
        hashes.append([each.model_sha256 for each in runs])
        assert np.random.rand() == np.random.RandomState(callers_seed).rand()  # noqa: NPY002
    assert hashes[0] == hashes[1]
    assert hashes[0][0] != hashes[0][1]


def test_the_server_learns_as_much_as_with_no_defense():
    plain, central = run("none", "central-dp:epsilon=1", sensitive="race", rounds=20)
    (undefended,), (defended,) = plain.leakage, central.leakage
    assert defended.verdict == undefended.verdict == "leaks"
    assert defended.auc > undefended.auc - 0.02
    assert defended.gain_bound_bits is None
    (guarantee,) = central.guarantees
    assert (guarantee.unit, guarantee.scope, guarantee.epsilon) == ("client", "run", 1)
    assert guarantee.against != "server"
    assert central.unprotected == ["each client's raw gradients"]
