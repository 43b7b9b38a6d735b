import pytest
import torch
from torch.testing import assert_close

from fedlpl import InputError
from fedlpl.defenses.accounting import epsilon_spent
from fedlpl.defenses.dp_sgd import private_optimizer
from fedlpl.defenses.registry import parse_defense
from fedlpl.defenses.turn import Step
from fedlpl.models.architectures import mlp
from fedlpl.models.network import Network, Records, seeded


@pytest.mark.parametrize(
    ("rate", "steps", "epsilon"), [(0.01, 100, 0.728), (0.01, 1000, 1.838), (1.0, 1, 4.377)]
)
def test_known_epsilons(rate, steps, epsilon):
    assert epsilon_spent(((1.0, rate, steps),), 1e-5) == pytest.approx(epsilon, abs=0.011)


def test_almost_no_noise_is_accounted_without_a_huge_grid():
    assert epsilon_spent(((0.01, 0.01, 300),), 1e-5) > 1e4


def test_an_empty_batch_is_noised_and_counted():
    network = Network(seeded(lambda: mlp((5,), 2), 0), torch.device("cpu"))
    gradient = parse_defense("dp-sgd:noise=2,clip=3").on_gradient.gradient_function(network)
    step = Step(8, 0.1, torch.Generator().manual_seed(0), {})
    empty = Records(torch.empty(0, 5), torch.empty(0, dtype=torch.long))
    first, second = gradient(empty, step), gradient(empty, step)
    assert float(first.std()) == pytest.approx(2 * 3 / 8, rel=0.03)
    assert not torch.equal(first, second)
    assert step.state["accountant"].tolist() == [[2, 0.1, 2]]


def test_epsilon_is_met_unstaged_and_planting_does_not_change_the_noise(simulate):
    settings = {"defense": "dp-sgd:epsilon=2", "clients": 2, "rounds": 5, "rows": 4000}
    settings |= {"share": "updates", "local_steps": 3}
    (plain,) = simulate(sensitive="none", **settings).runs
    (planted,) = simulate(sensitive="race", **settings).runs
    assert plain.settings["noise"] == planted.settings["noise"]
    # One guarantee only if the clients' own accountants saw all fifteen steps at the planned rate.
    (spent,) = plain.guarantees
    assert 1.95 < spent.epsilon <= 2
    assert planted.guarantees[0] == spent
    assert planted.guarantees[1].epsilon > 2


def test_ldp_clips_the_whole_message_and_noises_for_twice_the_norm():
    defense = parse_defense("ldp:epsilon=2,clip=0.5")
    messages = torch.stack([torch.zeros(40_000), torch.ones(40_000), torch.full((40_000,), 1e-4)])
    noise = defense.protect(torch.zeros_like(messages), torch.Generator().manual_seed(0))
    signal = defense.protect(messages, torch.Generator().manual_seed(0)) - noise
    assert_close(signal.norm(dim=1), torch.tensor([0, 0.5, 0.02]), atol=1e-4, rtol=0)
    assert float(noise.std()) == pytest.approx(3.987625 * 0.5, rel=0.01)


def test_many_rows_at_once_get_what_opacus_gives_each():
    defense, generator = parse_defense("ldp:epsilon=50,clip=2"), torch.Generator().manual_seed(0)
    # Torch draws normals in blocks of 16, so rows of 32 get the same noise either way.
    messages = torch.randn(3, 32, generator=generator) * torch.tensor([[0.0], [0.1], [9.0]])
    together = defense.protect(messages, generator.manual_seed(1))
    generator.manual_seed(1)
    for message, ours in zip(messages, together, strict=True):
        holder = torch.nn.Parameter(torch.empty(32))
        holder.grad_sample = message[None]
        opacus = private_optimizer([holder], defense.links[0].noise_multiplier, clip=2)
        opacus.generator = generator
        opacus.pre_step()
        assert_close(ours, holder.grad)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("ldp:epsilon=0", "greater than"),
        ("ldp:epsilon=inf", "finite"),
        ("ldp:2", "key=value"),
        ("ldp:epsilon=1,epsilon=2", "once"),
        ("dp-sgd:epsilon=1,noise=1", "only one"),
        ("none:epsilon=1", "takes none"),
    ],
)
def test_bad_specs(spec, words):
    with pytest.raises(InputError, match=words):
        parse_defense(spec)


@pytest.mark.filterwarnings("error:Full backward hook")
def test_torchs_remark_on_opacuss_hooks_stays_unsaid(simulate):
    settings = {"rows": 1000, "clients": 2, "rounds": 1, "sensitive": "none"}
    assert simulate(model="tabnet", defense="dp-sgd", **settings).runs[0].guarantees
