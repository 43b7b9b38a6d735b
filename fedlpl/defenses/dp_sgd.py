"""DP-SGD on each client, by record or by person, accounted by Opacus.

A model that can be stacked gets its clipped gradients from `contributions`, without forming them.
So do our models for text. Opacus takes the steps of our other models, and a user's other models
pass each record alone.

By person, it clips each person's mean gradient. Every person weighs the same: as much as `weight`
records, which is the mean that people have. So a step is as long as one by records. A person who is
only partly in a batch, as in a staged one, weighs that part.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedlpl.defenses.accounting import History, epsilon_spent, least_noise, noise_for, worst_off
from fedlpl.defenses.base import Delta, Epsilon, Gain, GradientDefense, Norm
from fedlpl.defenses.plan import Holding, Plan
from fedlpl.defenses.proofs import Footprint, Privacy, Proof, guarantee
from fedlpl.defenses.turn import GradientFunction, State, Step
from fedlpl.models.grad_samplers import contributed, contributed_by_rules
from fedlpl.models.network import Network, Records, flatten
from fedlpl.models.per_sample import Block, Contributions, Dense, Outer, PerSampleGradients
from fedlpl.models.stages import takes_tokens
from fedlpl.theory import gaussian
from fedlpl.theory.curves import Curve, Worst, sampled_gaussian

_ACCOUNTANT = "accountant"

SLOW_IMPORTS = ("opacus",)

# Sites within this ratio of sizes share one noise, since each band takes an accountant's search.
_BAND, _MAX_BANDS = 1.25, 8


class DpSgd(GradientDefense):
    """DP-SGD: each client clips every record's gradient, and adds noise to their sum.

    It covers training, and not activations that are sent afterwards. Split learning refuses it.

    Attributes:
        epsilon: The budget for the whole run, as Opacus counts it. Give it in place of `noise`.
        gain: The same budget in bits, about a yes-or-no secret of one person.
        noise: The noise multiplier. Under a budget, it is worked out for the smallest site.
        delta: The δ of the guarantee.
        clip: The norm to which each gradient is clipped.
        unit: `record`, or `person` to draw people and clip each one's mean gradient.
        records: How many records a person counts as. By default, the mean that one has at a client.
        larger_sites: Filled in under a budget. A larger site draws each record less often and needs
            less noise, so this lists the multiplier from each size on, in at most nine bands. Where
            a person is at several sites, all get the smallest site's.
    """

    usual_strengths = "epsilon=8/2/0.5"
    gaussian = True
    slow_imports = SLOW_IMPORTS

    epsilon: Epsilon | None = None
    gain: Gain | None = None
    noise: Annotated[float, Field(ge=1e-2, le=1e6)] = 1.0
    delta: Delta = 1e-5
    clip: Norm = 1.0
    unit: Literal["record", "person"] = "record"
    records: Annotated[float, Field(ge=1, le=1e6)] | None = None
    larger_sites: tuple[tuple[int, float], ...] = ()

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        ways = [name for name in ("epsilon", "gain") if getattr(self, name) is not None]
        if len(ways) + ("noise" in self.model_fields_set) > 1:
            raise ValueError(f"{ways[0]} decides the noise, so give only one of the two")
        if self.records is not None and not self.by_person:
            raise ValueError("records is the weight of a person, so it needs unit=person")
        return self

    @property
    def claimed_epsilon(self) -> float:
        if self.gain:  # that is for replacing a unit, which moves the sum twice as far
            return gaussian.epsilon_at(self.delta, gaussian.separation_for_gain(self.gain) / 2)
        return self.epsilon or gaussian.epsilon_at(self.delta, 1 / self.noise)

    @property
    def stacks(self) -> bool:
        return type(self).gradient_function is DpSgd.gradient_function

    @property
    def by_person(self) -> bool:
        return self.unit == "person"

    def problems(self, plan: Plan) -> Iterator[str]:
        if self.by_person and plan.records_a_person is None:
            yield "the data names no people; pass --group COLUMN, or --group none for one a row"
        if plan.sharing.split:
            yield (
                "in split learning the server gets every record's activation, which DP-SGD does "
                "not cover; use ldp or another local mechanism"
            )

    def calibrated(self, plan: Plan) -> Self:
        filled = {"records": self.records or plan.records_a_person} if self.by_person else {}
        if self.epsilon is None and self.gain is None:
            return self.model_copy(update=filled)
        # For the training that a user would deploy: staging must not change the defense.
        smallest, *larger = ((band.min_rows, self._needed(band)) for band in self._bands(plan))
        return self.model_copy(update=filled | {"noise": smallest[1], "larger_sites": (*larger,)})

    def noise_at(self, records: int | None) -> float:
        """Return the noise multiplier of a site with so many records; if unknown, the least."""
        if not self.larger_sites:
            return self.noise
        reached = (noise for rows, noise in self.larger_sites if records is None or records >= rows)
        return [self.noise, *reached][-1]

    def gradient_function(self, network: Network) -> GradientFunction:
        if self.by_person:
            return partial(self._summed, partial(self._of_people, network))
        if network.is_custom:  # Opacus's hooks miss what a user's `forward` may do with a layer
            return partial(self._summed, partial(contributed, network))
        if takes_tokens(network.module):  # Opacus would spell out an embedding for each record
            return partial(self._summed, partial(contributed_by_rules, network))
        from opacus import GradSampleModule

        # Torch remarks on Opacus's hook on the first layer, whose input needs no gradient.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        hooked = GradSampleModule(network.trainable, loss_reduction="sum")
        optimizer = private_optimizer(network.all_parameters, self.noise, self.clip)

        def gradient(batch: Records, step: Step) -> Tensor:
            hooked.zero_grad(set_to_none=True)
            optimizer.zero_grad(set_to_none=True)
            network.loss(batch).backward()
            optimizer.generator = step.generator
            optimizer.noise_multiplier = self.deviation(step) * step.expected_size / self.clip
            optimizer.pre_step()
            self.count(step)
            return flatten(parameter.grad for parameter in optimizer.params) / step.expected_size

        return gradient

    def _summed(
        self, total: Callable[[Records, Contributions], Tensor], batch: Records, step: Step
    ) -> Tensor:
        self.count(step)
        mean = total(batch, self.contributions) / step.expected_size
        return self.noised(mean[None], [step])[0]

    def contributions(self, gradients: PerSampleGradients) -> PerSampleGradients:
        return gradients.clipped(self.clip)

    def contributions_in(self, batch: Records, shares: Tensor) -> Contributions:
        if not self.by_person:
            return self.contributions
        people = _people_in(batch)
        return partial(_people_clipped_in_stack, people, shares, self.clip, self._weight)

    def _of_people(self, network: Network, batch: Records, _: Contributions) -> Tensor:
        named = replace(batch, people=_people_in(batch))
        return _people_clipped_sum(network, named, self.clip, self._weight)

    def deviation(self, step: Step) -> float:
        return self._on_a_sum(step.site_records) / (step.stands_for or step.expected_size)

    def count(self, step: Step) -> None:
        noise = self.noise_at(step.site_records)
        history = _one_step_later(_history(step.state), noise, step.sampling_rate)
        step.state[_ACCOUNTANT] = torch.from_numpy(np.array(history, dtype=np.float64))

    def message_noise(self, plan: Plan) -> float:
        per_step = self._on_a_sum(None) / plan.batch_size
        return math.sqrt(plan.steps) * (
            plan.optimizer.noise(per_step) if plan.optimizer else per_step
        )

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        """Epsilon is Opacus's. Sizes are public, so every bound replaces one unit by another."""
        bands = plan.in_bands([rows for rows, _ in self.larger_sites])
        noised = [(self.noise_at(band.min_rows), band) for band in bands]
        spent = max(self._spent(noise, band, self._exposures(band)) for noise, band in noised)
        guarantees = [guarantee(self.unit, spent, self.delta, neighbors="zero-out")]
        histories = [history[0] for history in map(_history, states) if history]
        if staged := [
            self._spent(noise, band, exposures)
            for noise, band in noised
            if (exposures := self._staged(band, [x[1:] for x in histories if x[0] == noise]))
        ]:
            guarantees.append(
                guarantees[0].model_copy(update={"staged": True, "epsilon": max(staged)})
            )

        def curve(footprint: Footprint) -> Curve:
            return Worst([self._curve(*each, footprint.holdings) for each in noised])

        return Privacy([Proof(guarantees, curve)])

    @property
    def _weight(self) -> float:
        return self.records or 1.0

    def _on_a_sum(self, site_records: int | None) -> float:
        """Return the deviation of the noise that a site adds to a step's sum."""
        return self.noise_at(site_records) * self.clip * self._weight

    def _bands(self, plan: Plan) -> list[Plan]:
        """Someone at several sites is only as hidden as at the worst, so then all are alike."""
        if (
            plan.alike_noise
            or not plan.sizes
            or any(holding.clients > 1 for holding in plan.holdings)
        ):
            return [plan]
        ratio, starts = max(_BAND, (plan.sizes[-1] / plan.min_rows) ** (1 / _MAX_BANDS)), []
        start = plan.min_rows
        for size in plan.sizes:
            if size > ratio * start:
                starts.append(start := size)
        return plan.in_bands(starts)

    def _needed(self, plan: Plan) -> float:
        """Return the least noise that keeps these sites within `gain` or `epsilon`."""
        if gain := self.gain:
            records, clients = map(max, zip(*plan.holdings, strict=True))
            reach = 2 * records * clients * max(steps for _, steps in plan.exposures) ** 0.5
            return least_noise(
                lambda noise: self._curve(noise, plan, plan.holdings).gain_bits(2) <= gain,
                ample=1.001 * reach / gaussian.separation_for_gain(gain),
            )
        assert self.epsilon is not None
        exposures = self._exposures(plan)
        worst, tried = exposures[0], {}
        while worst not in tried:
            tried[worst] = noise_for(self.epsilon, self.delta, *worst)
            worst = worst_off(max(tried.values()), self.delta, exposures)
        return max(tried.values()) * self._units_in_a_sum(plan)

    def _curve(self, noise: float, plan: Plan, holdings: Sequence[Holding]) -> Curve:
        """Return the curve of replacing a person whose records lie in any of these ways."""
        return Worst(
            [
                sampled_gaussian(noise, rate, steps, 1 if self.by_person else records)
                for records, clients in holdings
                for rate, steps in plan.exposures_at(clients)
            ]
        )

    def _exposures(self, plan: Plan) -> list[tuple[float, int]]:
        """Return its unit's. Every client that holds some of a person's records samples them."""
        return plan.exposures_at(max(x.clients for x in plan.holdings) if self.by_person else 1)

    def _units_in_a_sum(self, plan: Plan) -> int:
        """Return how many clipped gradients of one unit can meet under the same noise."""
        return 1

    def _staged(self, plan: Plan, taken: Sequence[tuple[float, int]]) -> list[tuple[float, int]]:
        """Return the exposures of the run as it was, if staging drew some records more often."""
        usual = self._exposures(replace(plan, holdings=(Holding(),)))
        if all(any(r <= rate and n <= steps for rate, steps in usual) for r, n in taken):
            return []
        if not self.by_person:
            return [(max(r for r, m in taken if m == n), n) for n in {n for _, n in taken}]
        # A staged batch is drawn by records, and any one of them brings its person in.
        records, clients = map(max, zip(*plan.holdings, strict=True))
        rate, steps = map(max, zip(*taken, strict=True))
        return [(min(1.0, records * rate), clients * steps)]

    def _spent(self, noise: float, plan: Plan, exposures: Sequence[tuple[float, int]]) -> float:
        noise /= self._units_in_a_sum(plan)
        return epsilon_spent(((noise, *worst_off(noise, self.delta, exposures)),), self.delta)


def _people_in(batch: Records) -> Tensor:
    """Records that name nobody, such as those an attacker makes up, are each a person."""
    if batch.people is not None:
        return batch.people
    ids = torch.arange(len(batch), device=batch.labels.device)
    return torch.stack([ids, torch.ones_like(ids)], dim=1)


def _history(state: State) -> History:
    rows = state[_ACCOUNTANT].tolist() if _ACCOUNTANT in state else []
    return tuple((noise, rate, int(steps)) for noise, rate, steps in rows)


def _people_clipped_sum(network: Network, batch: Records, clip: float, weight: float) -> Tensor:
    """Return the sum of what the people of a batch contribute, from one pass for each."""
    assert batch.people is not None
    total = network.weights.new_zeros(len(network.weights) + len(network.private))
    for person in batch.people[:, 0].unique():
        theirs = batch.subset((batch.people[:, 0] == person).nonzero()[:, 0].cpu().numpy())
        assert theirs.people is not None
        summed = network.gradient(network.loss(theirs))
        drawn = summed.new_tensor(len(theirs))
        total += summed * _person_factors(summed.norm(), drawn, theirs.people[0, 1], clip, weight)
    return total


def _people_clipped_in_stack(
    people: Tensor, shares: Tensor, clip: float, weight: float, gradients: PerSampleGradients
) -> PerSampleGradients:
    """Return the same contributions for many clients' batches, without forming a gradient.

    `shares` is [client, record], and is 0 for the records that only pad a batch.
    """
    rows = shares.flatten().nonzero()[:, 0]
    keys = people[rows, 0] * len(shares) + rows // shares.shape[1]
    rows = rows[keys.argsort(stable=True)]
    sizes = keys.unique(return_counts=True)[1]
    starts, scale = sizes.cumsum(0) - sizes, torch.zeros_like(gradients.scale)
    for size in sizes.unique().tolist():
        members = rows[starts[sizes == size][:, None] + torch.arange(size, device=rows.device)]
        squares = torch.stack([_squared_norms(block, members) for block in gradients.blocks])
        norms = squares.sum(dim=0).clamp(min=0).sqrt()
        factors = _person_factors(
            norms, norms.new_tensor(size), people[members[:, 0], 1], clip, weight
        )
        scale[members] = factors[:, None].to(scale)
    return replace(gradients, scale=scale)


def _person_factors(
    norms: Tensor, drawn: Tensor, held: Tensor, clip: float, weight: float
) -> Tensor:
    """Return what multiplies each record's gradient, given the norm of the sum of those `drawn`."""
    return (clip / (norms / drawn + 1e-6)).clamp(max=1.0) * weight / torch.maximum(drawn, held)


def _squared_norms(block: Block, members: Tensor) -> Tensor:
    """Of the sum over each row of `members`. In doubles, since large gradients may cancel."""

    def products(vectors: Tensor) -> Tensor:
        by_person = vectors[members].double()
        return by_person @ by_person.mT

    if isinstance(block, Outer):
        return (products(block.errors) * products(block.inputs)).sum(dim=(1, 2))
    assert isinstance(block, Dense), "a stack has only dense layers"
    return products(block.rows).sum(dim=(1, 2))


def private_optimizer(parameters: Sequence[torch.Tensor], noise: float, clip: float) -> Any:
    """Return an optimizer of Opacus that clips and noises, and never steps.

    Its `pre_step()` leaves the noised sum of the clipped samples in each `.grad`.
    """
    from opacus.optimizers import DPOptimizer

    # It never steps, and making one of torch's optimizers takes seconds of imports.
    idle = SimpleNamespace(param_groups=[{"params": list(parameters)}], defaults={}, state={})
    idle.zero_grad = lambda set_to_none: None
    return DPOptimizer(
        idle,
        noise_multiplier=noise,
        max_grad_norm=clip,
        expected_batch_size=None,
        loss_reduction="sum",
    )


def _one_step_later(history: History, noise: float, rate: float) -> History:
    """Return the history after one more step."""
    if history and history[-1][:2] == (noise, rate):
        return (*history[:-1], (noise, rate, history[-1][2] + 1))
    return (*history, (noise, rate, 1))
