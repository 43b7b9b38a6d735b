import pytest
import torch
from torch.testing import assert_close

from fedlpl.models.mlp import mlp
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.record_gradients import record_gradients


@pytest.fixture
def case():
    generator = torch.Generator().manual_seed(0)
    network = Network(seeded(lambda: mlp((7,), 3), 0), torch.device("cpu"))
    records = Records(torch.randn(12, 7, generator=generator), torch.arange(12) % 3)
    singles = [Records(records.inputs[[i]], records.labels[[i]]) for i in range(12)]
    looped = torch.stack([network.gradient(network.loss(single)) for single in singles])
    return record_gradients(network, records), looped, generator


@pytest.mark.parametrize("density", [0.2, 1.0])
def test_mixing_equals_a_loop_over_records(case, density):
    gradients, looped, generator = case
    shares = torch.randn(5, 12, generator=generator)
    shares *= torch.rand(5, 12, generator=generator) < density
    assert_close(gradients.mix(shares), shares @ looped)


def test_norms_products_and_clipping_equal_the_loop(case):
    gradients, looped, generator = case
    vectors = torch.randn(3, looped.shape[1], generator=generator)
    assert_close(gradients.norms(), looped.norm(dim=1))
    assert_close(gradients.dot(vectors), looped @ vectors.T)
    assert_close(gradients.clipped(0.01).mix(torch.eye(12)).norm(dim=1), torch.full((12,), 0.01))
