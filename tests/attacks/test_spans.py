from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import normalize

from fedlpl.attacks.property.layer_readers import InputSpan

BATCH = 16


@pytest.mark.parametrize(("units", "width"), [(64, 40), (40, 64), (3000, 40), (700, 600)])
def test_a_layer_of_any_shape_reads_as_the_inputs_themselves_would(units, width):
    draws = torch.Generator().manual_seed(0)
    # Orthogonal columns of one length, which whitening only rescales.
    noise = torch.randn(2000, width, generator=draws)
    inputs = torch.linalg.qr(noise - noise.mean(0)).Q * 2000**0.5
    contrast = inputs[:, 0]
    sample = SimpleNamespace(dense_inputs={0: inputs}, contrasts=contrast[None])
    (span := InputSpan("layer", 0, BATCH)).learn([sample, sample])

    for rows in contrast.argsort()[:BATCH], contrast.argsort()[-BATCH:]:
        errors = torch.randn(BATCH, units, generator=draws)
        read = span.read([(errors.T @ inputs[rows])[None], errors.sum(0)[None]])
        exact = normalize(torch.linalg.pinv(inputs[rows]).sum(1), dim=0)[0]
        assert abs(exact) > 0.3
        assert float(read[0, 0, 0]) == pytest.approx(float(exact), abs=0.01)
