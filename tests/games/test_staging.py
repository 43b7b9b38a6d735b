from functools import partial

import numpy as np
import pytest

from fedlpl.attacks.property.priors import PlantedPrior
from fedlpl.federation.schedule import ClientSampler, Schedule
from fedlpl.games.staging import NaturalSchedule, PlantedSchedule
from fedlpl.training.batching import Batching

HOLDS = np.array([np.arange(400) % 5 == 0, np.arange(400) % 2 == 0])


def planting(share):
    return partial(
        PlantedSchedule, holds=HOLDS, prior=PlantedPrior(share), labels=np.arange(400) % 3
    )


def draws(kind, count=400, **batching):
    partitions, everyone = [np.arange(200), np.arange(200, 400)], ClientSampler(0, 2, 2, 0.0)
    schedule = kind(0, partitions, Batching(**batching), everyone)
    return schedule, [schedule.draw(1, number) for number in range(count)]


@pytest.mark.parametrize(("share", "planted"), [(0.5, 10), (1.0, 20), (0.12, 2)])
def test_planted_batches_hold_exactly_the_share_or_none(share, planted):
    _, drawn = draws(planting(share), size=20, steps=2)
    for draw in drawn:
        ((index, secret),) = draw.secrets.items()
        for rows in draw.batches:
            assert (len(set(rows)), HOLDS[index, rows].sum()) == (20, planted * secret)
            assert rows.min() >= 200
    assert np.mean([any(draw.secrets.values()) for draw in drawn]) == pytest.approx(0.5, abs=0.08)


def test_natural_batches_are_the_unstaged_ones():
    kinds = partial(NaturalSchedule, holds=HOLDS), Schedule
    for natural, plain in zip(*(draws(kind, size=20)[1] for kind in kinds), strict=True):
        assert np.array_equal(natural.rows, plain.rows)
        assert natural.secrets == {
            0: HOLDS[0, plain.rows].sum() > 4,
            1: HOLDS[1, plain.rows].sum() > 10,
        }


def test_poisson_sampling_never_exceeds_the_rate_that_is_accounted():
    schedule, drawn = draws(planting(0.5), count=4000, size=20, poisson=True)
    assert schedule.highest_rate(1) == 10 / 40
    staged = [draw.rows for draw in drawn if draw.secrets == {0: True}]
    rates = np.bincount(np.concatenate(staged), minlength=400)[200:] / len(staged)
    assert rates[HOLDS[0, 200:]].mean() == pytest.approx(0.25, abs=0.01)
    assert np.var([HOLDS[0, rows].sum() for rows in staged]) == pytest.approx(7.5, rel=0.15)
