from functools import partial

import numpy as np
import pytest
import torch

from fedlpl.models.catalog import build_model
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Network, Records, seeded

assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)
CPU = torch.device("cpu")
SHAPES = {"mlp": (7,), "tabnet": (7,), "cnn256": (3, 24, 22)}


def made(name, shape, per_record=True):
    generator = torch.Generator().manual_seed(0)
    network = Network(seeded(lambda: build_model(name, shape, 3, per_record), 0), CPU)
    return network, Records(torch.randn(12, *shape, generator=generator), torch.arange(12) % 3)


def one_at_a_time(network, records):
    singles = [Records(records.inputs[[i]], records.labels[[i]]) for i in range(len(records))]
    return torch.stack([network.gradient(network.loss(single)) for single in singles])


@pytest.fixture(params=SHAPES)
def case(request):
    network, records = made(request.param, SHAPES[request.param])
    gradients = per_sample_gradients(network, records)
    assert gradients.complete
    return gradients, one_at_a_time(network, records), torch.Generator().manual_seed(1)


def test_what_is_too_large_or_tied_to_the_batch_is_left_out_and_the_rest_is_right():
    assert not per_sample_gradients(*made("tabnet", (7,), per_record=False)).complete
    network, records = made("resnet18", (3, 33, 33))
    gradients = per_sample_gradients(network, records)
    assert not gradients.complete
    first = gradients.mix(torch.eye(12)[:1])[0]
    looped = one_at_a_time(network, records.subset(np.arange(1)))[0]
    assert (first != 0).sum() > 100_000
    assert_close(first[first != 0], looped[first != 0])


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
    assert_close(gradients.clipped(0.01).mix(torch.eye(12)).norm(dim=1) * 100, torch.ones(12))
