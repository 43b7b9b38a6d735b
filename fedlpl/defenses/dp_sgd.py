"""Record-level DP-SGD, on each client, accounted by Opacus.

A model that can be stacked gets its clipped gradients from `contributions`, without forming them.
So do our models for text. Opacus takes the steps of our other models, and a user's other models
pass each record alone.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedlpl.defenses import opacus_tools
from fedlpl.defenses.base import FALSE_POSITIVES, Delta, Epsilon, GradientDefense, Norm, Privacy
from fedlpl.defenses.lens import Lens
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import GradientFunction, State, Step
from fedlpl.models.layer_gradients import contributed_by_rules
from fedlpl.models.network import Network, Records, flatten
from fedlpl.models.own_gradients import contributed
from fedlpl.models.per_sample import Contributions, PerSampleGradients
from fedlpl.models.stages import takes_tokens
from fedlpl.results.simulation import Guarantee
from fedlpl.theory import gaussian

_ACCOUNTANT = "accountant"


class DpSgd(GradientDefense):
    """Clip each record's gradient and noise their sum; `epsilon` is for the whole run."""

    usual_strengths = "epsilon=8/2/0.5"
    gaussian = True
    slow_imports = opacus_tools.SLOW_IMPORTS

    epsilon: Epsilon | None = None
    noise: Annotated[float, Field(ge=1e-2, le=1e6)] = 1.0
    delta: Delta = 1e-5
    clip: Norm = 1.0

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        if self.epsilon is not None and "noise" in self.model_fields_set:
            raise ValueError("epsilon decides the noise, so give only one of the two")
        return self

    @property
    def claimed_epsilon(self) -> float:
        return self.epsilon or gaussian.epsilon_at(self.delta, 1 / self.noise)

    @property
    def stacks(self) -> bool:
        return type(self).gradient_function is DpSgd.gradient_function

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.sharing.split:
            yield (
                "in split learning the server gets every record's activation, which DP-SGD does "
                "not cover; use ldp or another local mechanism"
            )

    def calibrated(self, plan: Plan) -> Self:
        if self.epsilon is None:
            return self
        # For the training that a user would deploy: staging must not change the defense.
        worst, tried = plan.exposures[0], {}
        while worst not in tried:
            tried[worst] = opacus_tools.noise_for(self.epsilon, self.delta, *worst)
            worst = opacus_tools.worst_off(max(tried.values()), self.delta, plan.exposures)
        return self.model_copy(update={"noise": max(tried.values())})

    def gradient_function(self, network: Network) -> GradientFunction:
        if network.is_own:  # Opacus's hooks miss what a user's `forward` may do with a layer
            return partial(self._summed, partial(contributed, network))
        if takes_tokens(network.module):  # Opacus would spell out an embedding for each record
            return partial(self._summed, partial(contributed_by_rules, network))
        from opacus import GradSampleModule

        # Torch remarks on Opacus's hook on the first layer, whose input needs no gradient.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        hooked = GradSampleModule(network.trainable, loss_reduction="sum")
        optimizer = opacus_tools.private_optimizer(network.all_parameters, self.noise, self.clip)

        def gradient(batch: Records, step: Step) -> Tensor:
            hooked.zero_grad(set_to_none=True)
            optimizer.zero_grad(set_to_none=True)
            network.loss(batch).backward()
            optimizer.generator = step.generator
            optimizer.pre_step()
            self.count(step)
            return flatten(parameter.grad for parameter in optimizer.params) / step.expected_size

        return gradient

    def _summed(
        self, total: Callable[[Records, Contributions], Tensor], batch: Records, step: Step
    ) -> Tensor:
        self.count(step)
        mean = total(batch, self.contributions) / step.expected_size
        return self.noised(mean, step.expected_size, step.generator)

    def contributions(self, gradients: PerSampleGradients) -> PerSampleGradients:
        return gradients.clipped(self.clip)

    def noised(self, means: Tensor, batch_size: int, generator: torch.Generator) -> Tensor:
        deviation = self.noise * self.clip / batch_size
        return torch.empty_like(means).normal_(0, deviation, generator=generator).add_(means)

    def noised_through(
        self, lens: Lens, means: Tensor, batch_size: int, generator: torch.Generator
    ) -> Tensor:
        return lens(means) + lens.noise(len(means), self.noise * self.clip / batch_size, generator)

    def count(self, step: Step) -> None:
        history = opacus_tools.counted(_history(step.state), self.noise, step.sampling_rate)
        step.state[_ACCOUNTANT] = torch.tensor(history, dtype=torch.float64)

    def message_noise(self, plan: Plan) -> float:
        each = self.noise * self.clip / plan.batch_size
        return math.sqrt(plan.steps) * (plan.optimizer.noise(each) if plan.optimizer else each)

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        planned = opacus_tools.worst_off(self.noise, self.delta, plan.exposures)
        taken = [history[0][1:] for history in map(_history, states) if history]
        as_run = planned
        # Staging draws some records more often. No client spends more than at the highest rate.
        if any(
            not any(r <= rate and n <= steps for rate, steps in plan.exposures) for r, n in taken
        ):
            highest = {n: max(r for r, m in taken if m == n) for _, n in taken}
            as_run = opacus_tools.worst_off(
                self.noise, self.delta, [(r, n) for n, r in highest.items()]
            )

        def spent(exposure: tuple[float, int], delta: float = self.delta) -> float:
            return opacus_tools.epsilon_spent(((self.noise, *exposure),), delta)

        guarantee = partial(
            Guarantee, unit="record", scope="run", neighbors="add-remove", delta=self.delta
        )
        guarantees = [guarantee(epsilon=spent(planned))]
        if as_run != planned:
            guarantees.append(guarantee(epsilon=spent(as_run), staged=True))
        # Any point of the accountant's curve is a bound. A Gaussian one's says which is tightest.
        alike = gaussian.separation_for(max(spent(planned), 1e-3), self.delta)
        delta = min(max(gaussian.touching_delta(FALSE_POSITIVES, alike), self.delta), 0.3)
        epsilon = spent(opacus_tools.worst_off(self.noise, delta, plan.exposures), delta)
        return Privacy(guarantees, membership=gaussian.power_at(FALSE_POSITIVES, epsilon, delta))


def _history(state: State) -> opacus_tools.History:
    rows = state[_ACCOUNTANT].tolist() if _ACCOUNTANT in state else []
    return tuple((noise, rate, int(steps)) for noise, rate, steps in rows)
