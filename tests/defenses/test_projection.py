"""The projection of a defended message must be distributed as if all of it had been drawn."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from fedlpl.defenses.chain import Chain
from fedlpl.defenses.ldp import GaussianLdp
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.registry import parse_defense
from fedlpl.sharing.view import RoundView
from fedlpl.training.batching import Batching
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import VirtualClients


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def awkward(size):
    """Directions that overlap, with a repeated one, a very short one and an empty one."""
    first, second, third = torch.randn(3, size, generator=seeded(0))
    return Projection(
        torch.stack([first, first + 0.3 * second, 2 * first, 1e-5 * third, 0 * first])
    )


def assert_alike(ours, theirs):
    assert not ours[:, 4].any()
    assert torch.allclose(ours[:, 2], 2 * ours[:, 0], atol=1e-3 * float(ours[:, 0].std()))
    for mixture in ([1.0, 0, 0, 0, 0], [1.0, -1, 0, 0, 0], [0, 0, 0, 1.0, 0], [0, 1, 0, 1e5, 0]):
        assert ks_2samp(*(x @ torch.tensor(mixture) for x in (ours, theirs))).pvalue > 1e-4


@pytest.mark.parametrize("length", [0.0, 0.05, 3.0])
@pytest.mark.parametrize(
    "spec", ["ldp:epsilon=30", "privunit:epsilon=8", "topk:keep=0.5+ldp:epsilon=30", "duchi"]
)
def test_a_message_defense(spec, length):
    defense, projection = (
        parse_defense(spec),
        awkward(6),
    )  # so small that the projection shows much of it
    message = length * torch.nn.functional.normalize(projection.directions[1] + 1, dim=0)
    messages = message.expand(20_000, -1).clone()
    ours = defense.protect_projected(projection, messages, seeded(1))
    theirs = projection(defense.protect(messages, seeded(2)))
    if length or "privunit" not in spec:  # whose pole for an empty message is arbitrary
        assert_alike(ours, theirs)
    assert torch.allclose(ours.std(dim=0), theirs.std(dim=0), rtol=0.05 if length else 0.5)


@pytest.mark.parametrize("spec", ["ldp:epsilon=30", "privunit:epsilon=8", "duchi"])
def test_the_mean_of_several_draws(spec):
    defense, projection = parse_defense(spec), awkward(6)
    messages = (0.02 * (projection.directions[1] + 1)).expand(10_000, -1).clone()
    ours = defense.protect_projected(projection, messages, seeded(1), draws=3)
    theirs = sum(projection(defense.protect(messages, seeded(seed))) for seed in (2, 3, 4)) / 3
    assert_alike(ours, theirs)


def test_a_subclass_that_protects_in_its_own_way_is_run():
    class Silent(GaussianLdp):
        def protect(self, messages, generator):
            return 0 * messages

    assert not Chain((Silent(),)).protect_projected(awkward(6), torch.ones(3, 6), seeded(0)).any()


@pytest.mark.parametrize(
    "settings",
    [
        {"defense": "none"},
        {"defense": "dp-sgd:noise=0.3"},
        {"defense": "dp-sgd:noise=0.3+sign"},
        {"defense": "distributed-dp:epsilon=100"},
        {"defense": "dp-sgd:noise=0.3", "share": "updates", "local_steps": 2},
    ],
    ids=str,
)
def test_made_up_clients(scenario_of, settings):
    small = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    scenario = scenario_of(rows=1000, sensitive="none", batch_size=8, model=small, **settings)
    job = scenario.federation(settings["defense"])
    trainer = Trainer(job.protocol, scenario.device)
    rows, who = [np.arange(30), np.arange(50, 70)] * 600, np.arange(1200)
    clients = VirtualClients(trainer, scenario.data.records, 2, job.schedule.batching, rows)
    weights = trainer.network.weights.clone()
    view, projection = RoundView(1, weights, (), weights[None], weights), awkward(len(weights))
    (ours,) = clients.answers(view, who, np.random.default_rng(0), projection)
    whole = list(clients.answers(view, who, np.random.default_rng(0)))
    theirs, order = projection(torch.cat([each.messages for each in whole])), ours.who.argsort()
    assert (ours.label_counts[order] == np.vstack([each.label_counts for each in whole])).all()
    assert_alike(ours.messages, theirs)
    if settings["defense"] == "none":
        torch.testing.assert_close(ours.messages[order], theirs)


@pytest.mark.parametrize("poisson", [False, True])
def test_clients_that_draw_together_each_draw_their_own_rows_evenly(poisson):
    rows, rng = [np.arange(10), np.arange(10, 14)], np.random.default_rng(0)
    drawn = Batching(3, poisson=poisson).for_each(rows, [3, 2], [4000, 2000], rng)
    for own, batches, rate in zip(rows, drawn, (0.3, 0.5), strict=True):
        assert all(len(set(batch)) == len(batch) and set(batch) <= set(own) for batch in batches)
        uses = np.bincount(np.concatenate(batches))[own] / len(batches)
        assert uses == pytest.approx(rate, abs=0.045)
        spread = len(own) * rate * (1 - rate) * poisson
        assert np.var([*map(len, batches)]) == pytest.approx(spread, rel=0.15)
    assert [*map(len, drawn)] == [4000, 2000]
