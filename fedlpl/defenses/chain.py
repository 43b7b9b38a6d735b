"""Several defenses in a row, and which of their guarantees still hold."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from pydantic import SerializeAsAny
from torch import Tensor, nn

from fedlpl.defenses.base import Defense, NoDefense, Plan, Privacy, Role, ServerNoise, probed_noise
from fedlpl.defenses.layout import Columns, Grouping, Layout
from fedlpl.defenses.turn import GradientFunction, State, Step
from fedlpl.models.network import Network, Objective, Records
from fedlpl.models.per_sample import PerSampleGradients

_ACTS = {
    Role.TRAINING: "in training",
    Role.ERASING: "on the model's own activations",
    Role.MESSAGE: "on the finished message",
    Role.SERVER: "after the message has left the client",
}


class Chain(Defense):
    """The links act in order. `chain_problems` says which orders are sound."""

    links: tuple[SerializeAsAny[Defense], ...]

    @property
    def poisson_batches(self) -> bool:  # type: ignore[override]
        return self._stepper.poisson_batches

    @property
    def slow_imports(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for link in self.links for name in link.slow_imports)

    @property
    def alters_rows(self) -> bool:
        return any(link.alters_rows for link in self.links)

    @property
    def is_private(self) -> bool:
        return any(link.is_private for link in self.links)

    @property
    def sums_records(self) -> bool:
        return self._stepper.sums_records

    @property
    def hides_single_messages(self) -> bool:
        return self.links[-1].hides_single_messages

    @property
    def hidden(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for link in self.links for name in link.hidden))

    @property
    def erased(self) -> tuple[str, ...]:
        return tuple(name for link in self.links for name in link.erased)

    @property
    def _stepper(self) -> Defense:
        """The link that works out the gradient."""
        return next((link for link in self.links if link.poisson_batches), NoDefense())

    def problems(self, plan: Plan) -> Iterator[str]:
        for link in self.links:
            yield from link.problems(plan)

    def calibrated(self, plan: Plan) -> Self:
        return self.model_copy(update={"links": tuple(x.calibrated(plan) for x in self.links)})

    def groupings(self, columns: Columns) -> list[Grouping]:
        return [grouping for link in self.links for grouping in link.groupings(columns)]

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        for link in self.links:
            model = link.adapted(model, layout)
        return model

    def objective(self, layout: Layout) -> Objective | None:
        terms = [term for link in self.links if (term := link.objective(layout))]
        return _Sum(terms) if len(terms) > 1 else next(iter(terms), None)

    def gradient_function(self, network: Network) -> GradientFunction:
        return self._stepper.gradient_function(network)

    def contributions(self, gradients: PerSampleGradients) -> PerSampleGradients:
        return self._stepper.contributions(gradients)

    def noised(self, means: Tensor, batch_size: int, generator: torch.Generator) -> Tensor:
        return self._stepper.noised(means, batch_size, generator)

    def count(self, step: Step) -> None:
        self._stepper.count(step)

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        for link in self.links:
            messages = link.protect(messages, generator)
        return messages

    def expected(self, messages: Tensor) -> Tensor:
        for link in self.links:
            messages = link.expected(messages)
        return messages

    def message_noise(self, plan: Plan) -> float:
        acting = [link for link in self.links if link.alters_rows or link.poisson_batches]
        if len(acting) < 2:
            return sum(link.message_noise(plan) for link in acting)
        # A later link may clip, thin out or rescale the noise of an earlier one.
        return probed_noise(self, plan, self._stepper.message_noise(plan))

    def gradient_noise(self, plan: Plan) -> float:
        if plan.share == "activations":
            return self._stepper.gradient_noise(plan)
        return self.message_noise(plan)

    def relative_variance(self, plan: Plan) -> float:
        return math.prod(1 + link.relative_variance(plan) for link in self.links) - 1

    def server_noise(self, plan: Plan) -> ServerNoise | None:
        return self.links[-1].server_noise(plan)

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        """Each guarantee holds whatever went into its link, and later links only post-process."""
        accounts = [link.privacy(plan, states) for link in self.links]
        guarantees = [guarantee for account in accounts for guarantee in account.guarantees]
        unprotected = [what for account in accounts for what in account.unprotected]
        if self.server_noise(plan) and any(account.guarantees for account in accounts[:-1]):
            unprotected = [what for what in unprotected if what not in accounts[-1].unprotected]
        bounded = next((account for account in accounts if account.gain_bound), Privacy())
        return replace(bounded, guarantees=guarantees, unprotected=unprotected)


class _Sum(Objective):
    def __init__(self, terms: Sequence[Objective]) -> None:
        super().__init__()
        self.terms = nn.ModuleList(terms)
        self.task_weight = math.prod(term.task_weight for term in terms)

    def step_size(self, parameter: nn.Parameter) -> float:
        (owner,) = (t for t in self.terms if any(parameter is own for own in t.parameters()))
        assert isinstance(owner, Objective)
        return owner.step_size(parameter)

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        return torch.stack([term(below, features, batch) for term in self.terms]).sum()


def links_of(defense: Defense) -> tuple[Defense, ...]:
    return defense.links if isinstance(defense, Chain) else (defense,)


def chain_problems(named: Sequence[tuple[str, Defense]]) -> Iterator[str]:
    if any(isinstance(link, NoDefense) for _, link in named):
        yield "none adds nothing to a chain; leave it out"
        return
    for (first, one), (second, other) in itertools.combinations(named, 2):
        if one.stage > other.stage:
            yield (
                f"{second} acts {_ACTS[other.stage]}, so it cannot follow {first}, which acts "
                f"{_ACTS[one.stage]}; put {second} first"
            )
        elif type(one) is type(other) and one.stage != Role.MESSAGE:
            remedy = "list the attributes, as in hide=sex/race" if one.hidden else "keep one"
            yield f"{first} and {second} are the same defense; {remedy}"
        elif one.stage == other.stage == Role.SERVER:
            yield "central-dp clips single messages, which secagg hides from the server; keep one"
        elif one.stage == other.stage and one.is_private and other.is_private:
            yield (
                f"{second} would only add noise to what {first} has made private, and no tighter "
                "bound is proved for the two; keep one, and lower its epsilon"
            )
        elif one.poisson_batches and other.erased:
            yield (
                f"{second} sends exact moments of the training records, which voids the "
                f"guarantee of {first}; censor with maxent instead"
            )
