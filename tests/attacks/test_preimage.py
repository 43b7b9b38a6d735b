import pytest
import torch

from fedlpl.attacks.reconstruction.preimage import Preimage
from fedlpl.modalities.spaces import Table


def solved(widths, units):
    """Return true rows, other rows to start from, and what the search makes of those."""
    generator = torch.Generator().manual_seed(0)
    features = sum(width or 1 for width in widths)
    table = Table(widths, torch.full([features], -4.0), torch.full([features], 4.0))
    own, true, starts = table.nearest(torch.randn(3, 20, features, generator=generator))
    weights = torch.randn(features, units, generator=generator)

    def encode(rows):
        return (rows @ weights).relu()

    search = Preimage(encode, table, own, encode(own))
    return true, starts, search.rows(starts, encode(true), generator)


@pytest.mark.parametrize("widths", [[None, 3, None, 4], [None, None], [3, 4, 2]])
def test_rows_of_numbers_or_categories_are_solved_from_afar(widths):
    true, _, found = solved(widths, units=40)
    assert torch.allclose(found, true, atol=1e-3)


def test_rows_are_left_alone_where_any_would_fit():
    _, starts, found = solved([None, None, None, 4], units=3)
    assert torch.equal(found, starts)
