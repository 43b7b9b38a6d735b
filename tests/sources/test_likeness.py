"""Updates are compared a block at a time, to the same end as all at once."""

import pytest
import torch

from fedlpl.sources.app import likeness
from fedlpl.sources.app.rounds import Round


@pytest.mark.parametrize("clients", [3, 9])
@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_a_large_models_updates_are_judged_as_a_small_ones(clients, noise, monkeypatch):
    draws = torch.Generator().manual_seed(100)
    parameters = [torch.empty(shape) for shape in [(100, 50), (100,), (9, 100)]]
    weights, common = torch.randn(2, 6000, generator=draws)
    common *= torch.rand(6000, generator=draws) ** 4
    real, ours = (common * (1 + torch.randn(n, 6000, generator=draws) / 3) for n in (clients, 6))
    real += noise * torch.randn(real.shape, generator=draws)

    def judged():
        sent = Round(1, weights, weights[:0], tuple(range(clients)), real, real[:, :0])
        like = likeness.Likeness(sent, parameters, summed=False)
        return like.added_noise(ours), like.scatter(ours), like.factor(ours), like.misfit(ours)

    whole = judged()
    assert whole[:2] == pytest.approx(
        (noise, float(ours.var(0).sum() / real.var(0).sum())), rel=0.1
    )
    monkeypatch.setattr(likeness, "_AT_ONCE", 700)
    assert judged() == pytest.approx(whole, rel=1e-3)
    monkeypatch.setattr(likeness, "_MAX_FOR_NOISE", 4000)
    assert judged()[0] == pytest.approx(noise, rel=0.1)
