"""DP-SGD whose noise the sites share under secure aggregation.

All sites draw their records at one rate, and divide their clipped sums by one public number, the
mean batch. So the server's average is one step of DP-SGD on all their records, and a small site's
records weigh no more than a large one's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Self

from pydantic import Field

from fedlpl.defenses.aggregation import SharedNoise
from fedlpl.defenses.base import Role
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.plan import Holding, Plan
from fedlpl.theory.curves import Curve, Worst, sampled_gaussian


class SharedDpSgd(DpSgd, SharedNoise):
    """DP-SGD under secure aggregation, where each site adds only its part of the noise.

    `noise` is the multiplier of the sum. All sites draw at one rate and divide by `--batch-size`,
    the mean batch, so a small site's records weigh no more than a large one's. It holds for one
    plain step a round, since local steps are no sum of clipped gradients. It chains only with
    defenses that act in training.

    Attributes:
        curious: How many sites may tell the server their part. The noise is whole without theirs.
            By default it is one, unless the attacker already has a client.
    """

    role = Role.TRAINING
    pools = True
    usual_strengths = "epsilon=2/1/0.5"

    curious: Annotated[int, Field(ge=0)] | None = None

    @property
    def sharers(self) -> int:
        """How many sites' parts of the noise are counted on."""
        assert self.curious is not None, "it must be calibrated first"
        return self.turn_rules().fewest - self.curious

    def problems(self, plan: Plan) -> Iterator[str]:
        yield from SharedNoise.problems(self, plan)
        if plan.sharing.activations:
            return
        yield from DpSgd.problems(self, plan)
        if plan.steps > 1 or plan.epochs or plan.optimizer:
            yield (
                "local steps make a message more than a sum of clipped gradients, and then each "
                "site needs all of the noise; use --share gradients, or dp-sgd"
            )
        fewest = SharedNoise.calibrated(self, plan).turn_rules().fewest
        if self.curious and self.curious >= fewest:
            yield f"curious is {self.curious:,}, but a round may have {fewest:,} sites; lower it"

    def calibrated(self, plan: Plan) -> Self:
        ruled = SharedNoise.calibrated(self, plan)
        # An attacker among the clients is the curious site, and `honest` leaves it out already.
        usual = int(not plan.dishonest and ruled.turn_rules().fewest > 1)
        curious = usual if self.curious is None else self.curious
        return DpSgd.calibrated(ruled.model_copy(update={"curious": curious}), plan)

    def in_words(self) -> Iterator[str]:
        yield (
            "the sites draw their records at one rate, so a larger site has a larger batch, and "
            "each adds a part of the noise"
        )

    def _on_a_sum(self, site_records: int | None) -> float:
        return super()._on_a_sum(site_records) / math.sqrt(self.sharers)

    def _bands(self, plan: Plan) -> list[Plan]:
        return [plan]

    def _curve(self, noise: float, plan: Plan, holdings: Sequence[Holding]) -> Curve:
        """A person's gradients from several sites meet in one sum, and so add up in full."""
        return Worst(
            [
                sampled_gaussian(
                    noise,
                    plan.pooled_rate,
                    self._steps(plan, clients),
                    clients * (1 if self.by_person else records),
                )
                for records, clients in holdings
            ]
        )

    def _exposures(self, plan: Plan) -> list[tuple[float, int]]:
        clients = self._units_in_a_sum(plan)
        return [(min(1.0, clients * plan.pooled_rate), self._steps(plan, clients))]

    def _units_in_a_sum(self, plan: Plan) -> int:
        return max(holding.clients for holding in plan.holdings) if self.by_person else 1

    def _steps(self, plan: Plan, clients: int) -> int:
        return min(plan.rounds, clients * self.turn_rules().most)
