import math

import numpy as np
import pytest
import torch
from scipy import stats

from fedlpl.defenses.plan import Plan
from fedlpl.defenses.proofs import Footprint
from fedlpl.defenses.registry import parse_defense
from fedlpl.results.guarantees import PrivacyQuestion
from fedlpl.sharing.ways import Gradients
from fedlpl.theory import mechanisms

PURE = ["rr", "laplace", "duchi", "privunit"]


def plan(size):
    return Plan(Gradients(), 10, 300, 1, 32, 1000, size)


def released(spec, message, times, seed=0):
    rows = torch.as_tensor(message, dtype=torch.float32).repeat(times, 1)
    return parse_defense(spec).protect(rows, torch.Generator().manual_seed(seed)).double()


def axis(size):
    return torch.eye(size)[0]


@pytest.mark.parametrize("name", PURE)
@pytest.mark.parametrize("scale", [0.0, 1e-40, 0.1, 5.0, 1e37])
def test_the_mean_is_the_clipped_message(name, scale):
    direction = torch.tensor([3.0, -4.0, 0.0], dtype=torch.float64)
    norm = 7 if name in ("rr", "laplace") else 5
    sent = released(f"{name}:epsilon=3,clip=2", scale * direction, 60_000)
    errors = sent.mean(dim=0) - direction * min(scale, 2 / norm)
    assert (errors.abs() < 4.5 * sent.std(dim=0) / math.sqrt(len(sent))).all()


@pytest.mark.parametrize("name", PURE)
@pytest.mark.parametrize("size", [1, 2, 300])
def test_message_noise_is_the_real_deviation(name, size):
    spec = f"{name}:epsilon=1.5,clip=0.3"
    sent = released(spec, torch.zeros(size), 60_000 // min(size, 100))
    expected = parse_defense(spec).message_noise(plan(size))
    assert sent.square().mean().sqrt() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", PURE)
@pytest.mark.parametrize("epsilon", [1e-3, 1e3])
def test_extreme_inputs_come_out_finite_and_stay_untouched(name, epsilon):
    rows = torch.tensor([[0, 0], [3e38, -3e38], [math.inf, 1], [math.nan, 1], [1e-45, 0]])
    before = rows.clone()
    sent = parse_defense(f"{name}:epsilon={epsilon}").protect(rows, torch.Generator())
    assert sent.isfinite().all()
    assert (sent.shape, sent.dtype) == (rows.shape, rows.dtype)
    torch.testing.assert_close(rows, before, equal_nan=True)


@pytest.mark.parametrize("name", PURE)
def test_rows_of_a_long_message_get_their_own_noise_from_the_generator_alone(name):
    state = torch.get_rng_state()
    first, again = (released(name, torch.ones(600_000), 2) for _ in range(2))
    assert torch.equal(first, again)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", PURE)
def test_a_row_does_not_depend_on_the_others(name):
    rows = torch.randn(3, 8, generator=torch.Generator().manual_seed(1))
    sent = [
        parse_defense(name).protect(rows * scales, torch.Generator().manual_seed(0))
        for scales in (1, torch.tensor([[1], [-1e6], [0]]))
    ]
    assert torch.equal(sent[0][0], sent[1][0])


@pytest.mark.parametrize(("size", "kept"), [(1, 0.731059), (5, 0.231969)])
def test_rr_on_an_axis_is_plain_randomized_response(size, kept):
    sent = released("rr:epsilon=1,clip=1", -axis(size), 100_000)
    assert ((sent != 0).sum(dim=1) == 1).all()
    counts = torch.cat([(sent < 0).sum(dim=0), (sent > 0).sum(dim=0)]).numpy()
    chances = np.r_[kept, np.full(2 * size - 1, (1 - kept) / (2 * size - 1))]
    assert stats.chisquare(counts, chances * len(sent)).pvalue > 1e-3


def test_laplace_noise_is_scaled_to_the_diameter():
    sent = released("laplace:epsilon=0.5,clip=3", [100.0], 50_000)[:, 0]
    assert stats.kstest(sent, stats.laplace(3, 2 * 3 / 0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("size", "radius"), [(1, 2.163953), (8, 7.435597)])
def test_duchi_lands_on_its_sphere_and_favors_the_near_half(size, radius):
    sent = released("duchi:epsilon=1,clip=1", axis(size), 50_000)
    assert sent.norm(dim=1).numpy() == pytest.approx(radius, rel=1e-5)
    assert (sent[:, 0] > 0).double().mean() == pytest.approx(0.731059, abs=0.007)


@pytest.mark.parametrize(
    ("spec", "mse"),
    [
        ("duchi:epsilon=1", 1878.35),
        ("privunit:epsilon=1", 1620.5),
        ("privunit:epsilon=2", 413.9),
        ("privunit:epsilon=4", 111.4),
        ("privunit:epsilon=8", 34.0),
        ("laplace:epsilon=1", 2048),
    ],
)
def test_mean_squared_error_in_256_dimensions(spec, mse):
    errors = released(f"{spec},clip=1", axis(256), 4_000) - axis(256)
    assert errors.square().sum(dim=1).mean() == pytest.approx(mse, rel=0.01)


@pytest.mark.parametrize(("epsilon", "chance"), [(1, 0.590), (2, 0.671), (4, 0.792), (8, 0.902)])
def test_privunit_passes_its_threshold_as_often_as_it_should(epsilon, chance):
    tilt = mechanisms.privunit_parameters(epsilon, 256)
    along = released(f"privunit:epsilon={epsilon},clip=1", axis(256), 20_000)[:, 0] * tilt.mean
    assert (along >= tilt.threshold).double().mean() == pytest.approx(chance, abs=0.011)


@pytest.mark.parametrize(
    ("spec", "size", "bits"),
    [
        ("rr:epsilon=1", 1, 0.548059),
        ("rr:epsilon=1", 5, 1.213934),
        ("laplace:epsilon=1", 1, 0.584963),
        ("laplace:epsilon=1", 2, 0.700440),
        ("laplace:epsilon=1", 256, 0.721348),
        ("duchi:epsilon=1", 256, 0.548059),
        ("privunit:epsilon=1", 256, 0.770),
        ("privunit:epsilon=2", 256, 1.633),
        ("privunit:epsilon=4", 256, 3.603),
        ("privunit:epsilon=8", 256, 8.188),
    ],
)
def test_the_bound_is_the_maximal_leakage_whatever_the_secret(spec, size, bits):
    privacy = parse_defense(spec).privacy(plan(size), [])
    asked = PrivacyQuestion("message"), Footprint.of_messages(1)
    assert (
        privacy.gain_bits(*asked)
        == privacy.gain_bits(*asked, 1000)
        == pytest.approx(bits, abs=6e-4)
    )
    assert "every attribute" in privacy.proofs[0].secrets


@pytest.mark.parametrize("name", PURE)
def test_epsilon_adds_up_over_the_run_with_no_delta(name):
    privacy = parse_defense(f"{name}:epsilon=2").privacy(plan(10), [])
    spent = [(each.scope, each.epsilon, each.delta, each.against) for each in privacy.guarantees]
    assert spent == [("message", 2, 0, "server"), ("run", 600, 0, "server")]
    assert not privacy.unprotected
