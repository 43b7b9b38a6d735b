"""Deals the clients' records to probe clients, in as few sets as the properties allow."""

from dataclasses import dataclass

import numpy as np

from fedlpl.attacks.property.clients import Design, Stock
from fedlpl.common.arrays import Bools, Ints
from fedlpl.federation.scenario import Scenario
from fedlpl.games.following import MAX_RECORDS
from fedlpl.metrics.leakage import MIN_TRIALS
from fedlpl.runtime.randomness import numpy_rng

MIN_PROBES = 2 * MIN_TRIALS
SHARE = 0.5  # of a probe's records that have the property, if any do

_MAX_TOGETHER = 4
_MIN_SHARE = 0.1


@dataclass(frozen=True)
class ProbeSet:
    """`secrets` is [probe, place in `properties`]. All probes have the same labels."""

    properties: tuple[int, ...]
    rows: list[Ints]
    secrets: Bools


def unstageable(scenario: Scenario, holds: Bools) -> str | None:
    """Say why no probes can differ in this property alone, if none can."""
    design = _design(scenario, holds[None], 0)
    if design.coverage and design.reached[0] >= _MIN_SHARE:
        return None
    return "the labels nearly decide it, so no probes with the same labels can differ in it"


def probe_sets(scenario: Scenario) -> list[ProbeSet]:
    """Stage properties together unless that makes their probes much smaller, or their shares."""
    batch, holds = scenario.plan.batch_size, scenario.holds
    most = min(MAX_RECORDS, int(np.median([len(rows) for rows in scenario.partitions])))
    alone = [_design(scenario, holds[[index]], index) for index in range(len(holds))]
    groups: list[tuple[list[int], Design]] = []
    for index, design in enumerate(alone):
        for place, (group, _) in enumerate(groups):
            members = [*group, index]
            if len(members) > _MAX_TOGETHER:
                continue
            joint, each = _design(scenario, holds[members], index), [alone[x] for x in members]
            enough = min(2 * batch, min(x.capacity(most) for x in each) / 2)
            if (
                joint.coverage >= 0.9 * min(x.coverage for x in each)
                and (joint.reached >= [0.9 * x.reached[0] for x in each]).all()
                and joint.capacity(most) >= enough
            ):
                groups[place] = members, joint
                break
        else:
            groups.append(([index], design))
    return [
        ProbeSet(
            tuple(group), [scenario.split.training[x] for x in design.clients(size)], design.secrets
        )
        for group, design in groups
        for size in [max(design.capacity(most), min(batch, most), 2)]
    ]


def _design(scenario: Scenario, holds: Bools, purpose: int) -> Design:
    rows, labels = scenario.split.training, scenario.labels
    stock = Stock(labels.codes[rows], holds[:, rows], scenario.units[rows], len(labels.classes))
    rng = numpy_rng(scenario.study.seed, "probes", purpose, len(holds))
    return Design(stock, scenario.study.probes, SHARE, rng)
