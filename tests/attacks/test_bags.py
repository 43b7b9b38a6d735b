import pytest
import torch

from fedlpl.attacks.bags import token_shares

TEXTS, WIDTH, NOISE = 6, 32, 0.02


def batch(noise):
    """Return which text has which token, and the tokens' rows. No text has the last five."""
    generator = torch.Generator().manual_seed(0)
    shared = (torch.rand(TEXTS, 40, generator=generator) < 0.5).float()
    has = torch.cat([torch.eye(TEXTS).repeat(1, 8), shared, torch.zeros(TEXTS, 5)], dim=1)
    rows = has.T @ torch.randn(TEXTS, WIDTH, generator=generator)
    return has, rows + noise * torch.randn(rows.shape, generator=generator)


def texts_found(noise):
    has, rows = batch(noise)
    shares = token_shares(rows, has.mean(dim=0).clamp(0.01, 0.9), TEXTS, noise * WIDTH**0.5)
    return sum(text in shares.round().tolist() for text in has.tolist())


@pytest.mark.parametrize(("noise", "found"), [(0, TEXTS), (NOISE, TEXTS), (10, 0)])
def test_texts_are_told_apart_among_rows_of_noise_until_it_drowns_them(noise, found):
    assert texts_found(noise) == found


@pytest.mark.parametrize("rows", [torch.zeros(0, 4), torch.zeros(3, 4), torch.eye(4)])
def test_rows_with_nothing_in_common_show_no_text(rows):
    assert len(token_shares(rows, torch.full([len(rows)], 0.1), 2, 0.0)) == 0
