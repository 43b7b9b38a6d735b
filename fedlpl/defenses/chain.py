"""Several defenses in a row, and which of their guarantees still hold."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor, nn

from fedlpl.defenses.base import (
    Defense,
    GradientDefense,
    Hiding,
    LossDefense,
    MessageDefense,
    NoDefense,
    Role,
    ServerDefense,
    StepDefense,
    probed_noise,
)
from fedlpl.defenses.layout import Columns, Layout, SimilarValues
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.proofs import Privacy
from fedlpl.defenses.selection import Selection
from fedlpl.defenses.turn import State
from fedlpl.models.network import Objective, Records

_ACTS = {
    Role.SELECTING: "before the training",
    Role.TRAINING: "in training",
    Role.ERASING: "on the model's own activations",
    Role.MESSAGE: "on the finished message",
    Role.SERVER: "after the message has left the client",
}


@dataclass(frozen=True)
class Chain:
    """All that one `--defense` names, by role. `chain_problems` says which orders are sound."""

    links: tuple[Defense, ...] = (NoDefense(),)

    @cached_property
    def on_loss(self) -> list[LossDefense]:
        """The links that change the model or its loss."""
        return [link for link in self.links if isinstance(link, LossDefense)]

    @cached_property
    def on_step(self) -> list[StepDefense]:
        """Those of them that change a step's batch or its gradient."""
        return [link for link in self.links if isinstance(link, StepDefense)]

    @cached_property
    def on_gradient(self) -> GradientDefense | None:
        """The link that clips per-sample gradients, if there is one."""
        return next((link for link in self.links if isinstance(link, GradientDefense)), None)

    @cached_property
    def on_message(self) -> list[MessageDefense]:
        """The links that change a finished message."""
        links = [link for link in self.links if isinstance(link, MessageDefense)]
        return [x for x in links if type(x).protect is not MessageDefense.protect or _remembers(x)]

    @property
    def is_built_in(self) -> bool:
        """Whether no link is a user's own."""
        return all(link.is_built_in for link in self.links)

    @cached_property
    def is_stateful(self) -> bool:
        """Whether a message depends on the same client's earlier ones."""
        return any(map(_remembers, self.on_message))

    @cached_property
    def at_server(self) -> ServerDefense:
        """The link at the server, or else plain averaging."""
        links = (link for link in self.links if isinstance(link, ServerDefense))
        return next(links, ServerDefense())

    @property
    def settings(self) -> dict[str, Any]:
        """Its links' settings, as a result stores them."""
        by_link = [link.model_dump(mode="json") for link in self.links]
        return {"links": by_link} if len(by_link) > 1 else by_link[0]

    @property
    def slow_imports(self) -> list[str]:
        """The modules to load before the first round."""
        return [name for link in self.links for name in link.slow_imports]

    @property
    def optimizer(self) -> str | None:
        """The first optimizer that a link asks for, if any."""
        return next((link.optimizer for link in self.links if link.optimizer), None)

    @property
    def hidden(self) -> tuple[str, ...]:
        """The attributes that its links need in `Records.secrets`."""
        return tuple(dict.fromkeys(name for link in self.on_loss for name in link.hidden))

    @property
    def erased(self) -> list[str]:
        """The attributes that an eraser, fitted after training, takes out of the activations."""
        return [name for link in self.on_loss if link.role == Role.ERASING for name in link.hidden]

    @property
    def assumptions(self) -> list[str]:
        """What its links' effects rest on."""
        return [words for link in self.links for words in link.assumptions()]

    def problems(self, plan: Plan) -> list[str]:
        """Say why any link has no meaning in this run."""
        return [fault for link in self.links for fault in link.problems(plan)]

    def calibrated(self, plan: Plan) -> "Chain":
        """Return a copy with every link calibrated for this run."""
        return Chain(tuple(link.calibrated(plan) for link in self.links))

    def groupings(self, columns: Columns) -> list[SimilarValues]:
        """Return the values of secrets that any link treats as alike."""
        return [grouping for link in self.on_loss for grouping in link.groupings(columns)]

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        """Return the model that clients train, after every link's changes."""
        return reduce(lambda model, link: link.adapted(model, layout), self.on_loss, model)

    def objective(self, layout: Layout) -> Objective | None:
        """Return the sum of what its links add to the task's loss, if anything."""
        terms = [term for link in self.on_loss if (term := link.objective(layout))]
        return _Sum(terms) if len(terms) > 1 else next(iter(terms), None)

    def selection(self, layout: Layout) -> Selection | None:
        """Return how a client chooses its records for the run, unless it keeps them all."""
        return next(filter(None, (link.selection(layout) for link in self.on_loss)), None)

    def protect(
        self, messages: Tensor, generator: torch.Generator, state: State | None = None
    ) -> Tensor:
        """Return what is sent, after every link that acts on messages.

        Without a `state`, the rows are those of a client that has sent nothing yet.
        """
        state = {} if state is None else state
        for place, link in enumerate(self.on_message):
            if not _remembers(link):
                messages = link.protect(messages, generator)
                continue
            # Copies, since shadows start from one state and a plug-in may work in place.
            prefix = f"link {place}: "
            names = [name for name in state if name.startswith(prefix)]
            link_state = {name.removeprefix(prefix): state.pop(name).clone() for name in names}
            messages = link.protect_with_state(messages, generator, link_state)
            if odd := [name for name, value in link_state.items() if not isinstance(value, Tensor)]:
                raise TypeError(f"state[{odd[0]!r}] is no tensor, and a state holds only tensors")
            state |= {prefix + name: tensor.detach().clone() for name, tensor in link_state.items()}
        return messages

    def protect_projected(
        self, projection: Projection, messages: Tensor, generator: torch.Generator, draws: int = 1
    ) -> Tensor:
        """Return the projection of `protect`. A plug-in's own `protect` is always run.

        The last link's noise is the mean of so many `draws`, if that link is built in.
        """
        if self.is_stateful or not self.on_message or not self.on_message[-1].is_built_in:
            return projection(self.protect(messages, generator))
        for link in self.on_message[:-1]:
            messages = link.protect(messages, generator)
        return self.on_message[-1].protect_projected(projection, messages, generator, draws)

    def expected(self, messages: Tensor) -> Tensor:
        """Return the messages after each link's mean effect, differentiably."""
        return reduce(lambda rows, link: link.expected(rows), self.on_message, messages)

    def message_noise(self, plan: Plan) -> float:
        """Return the standard deviation on each coordinate of what leaves a client."""
        if len(self.on_message) + bool(self.on_gradient) > 1:
            # A later link may clip, thin out or rescale the noise of an earlier one.
            return probed_noise(self.protect, plan, self._step_noise(plan))
        return self._step_noise(plan) + sum(link.message_noise(plan) for link in self.on_message)

    def gradient_noise(self, plan: Plan) -> float:
        """Return the same for what the weights are trained on, which activations are not."""
        return self._step_noise(plan) if plan.sharing.activations else self.message_noise(plan)

    def relative_variance(self, plan: Plan) -> float:
        """Return, of noise that grows with the message, its squared length over the message's."""
        by_link = [link.relative_variance(plan) for link in self.on_message]
        return math.prod(1 + one for one in by_link) - 1 if len(self.links) > 1 else sum(by_link)

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        """Return what the finished run guarantees.

        Each guarantee holds whatever went into its link, and later links only post-process.
        """
        accounts = [x.privacy(plan, states) if x.is_built_in else Privacy() for x in self.links]
        unprotected = [what for account in accounts for what in account.unprotected]
        proved_earlier = any(account.guarantees for account in accounts[:-1])
        if self.at_server.server_noise(plan) and proved_earlier:
            unprotected = [what for what in unprotected if what not in accounts[-1].unprotected]
        return Privacy([proof for account in accounts for proof in account.proofs], unprotected)

    def _step_noise(self, plan: Plan) -> float:
        return self.on_gradient.message_noise(plan) if self.on_gradient else 0.0


def _shares_noise(link: Defense) -> bool:
    return isinstance(link, GradientDefense) and link.pools


def _remembers(link: MessageDefense) -> bool:
    return type(link).protect_with_state is not MessageDefense.protect_with_state


class _Sum(Objective):
    """Several links' objectives as one."""

    def __init__(self, terms: Sequence[Objective]) -> None:
        super().__init__()
        self.terms = nn.ModuleList(terms)
        self.task_weight = math.prod(term.task_weight for term in terms)
        self.by_record = all(term.by_record for term in terms)

    def step_size(self, parameter: nn.Parameter) -> float:
        (owner,) = (term for term in self.terms if parameter in set(term.parameters()))
        assert isinstance(owner, Objective)
        return owner.step_size(parameter)

    def recall(self, state: State) -> None:
        for term in self.terms:
            assert isinstance(term, Objective)
            term.recall(state)
        self.restraint = sum(term.restraint for term in self.terms if isinstance(term, Objective))

    def replay(self, features: Tensor, batch: Records, state: State, name: str) -> None:
        for place, term in enumerate(self.terms):
            assert isinstance(term, Objective)
            term.replay(features, batch, state, f"{name} {place}")

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        return torch.stack([term(below, features, batch) for term in self.terms]).sum()


def chain_problems(named: Sequence[tuple[str, Defense]]) -> Iterator[str]:
    """Say why these links, each with its spec, cannot be chained in this order."""
    if any(isinstance(link, NoDefense) for _, link in named):
        yield "none adds nothing to a chain; leave it out"
        return
    for (first, one), (second, other) in itertools.combinations(named, 2):
        if (sharing := _shares_noise(one)) or _shares_noise(other):
            shared, beside = (first, second) if sharing else (second, first)
            if (other if sharing else one).role != Role.TRAINING:
                yield (
                    f"{shared} needs each site's noisy sum to reach its own secure sum unchanged; "
                    f"leave out {beside}"
                )
                continue
        if one.role > other.role:
            yield (
                f"{second} acts {_ACTS[other.role]}, so it cannot follow {first}, which acts "
                f"{_ACTS[one.role]}; put {second} first"
            )
        elif type(one) is type(other) and one.role != Role.MESSAGE:
            remedy = (
                "list the attributes, as in hide=sex/race"
                if isinstance(one, Hiding)
                else "keep one"
            )
            yield f"{first} and {second} are the same defense; {remedy}"
        elif one.role == Role.SELECTING and other.is_private:
            yield (
                f"under {first}, one record can decide whether its site takes part and which "
                f"others are kept, which voids the guarantee of {second}; use one of the two"
            )
        elif one.role == other.role == Role.SERVER:
            yield f"{first} and {second} each decide what the server does with a round; keep one"
        elif one.role == other.role and one.is_private and other.is_private:
            yield (
                f"{second} would only add noise to what {first} has made private, and no tighter "
                "bound is proved for the two; keep one, and lower its epsilon"
            )
        elif any(isinstance(link, GradientDefense) for link in (one, other)) and any(
            isinstance(link, LossDefense) and link.may_tie_records for link in (one, other)
        ):
            yield (
                f"{second if isinstance(one, GradientDefense) else first} may tie a batch's "
                "records together, which voids the clipping of single "
                f"records; use {first} or {second}, and not both"
            )
        elif isinstance(one, GradientDefense) and other.role == Role.ERASING:
            yield (
                f"{second} sends exact moments of the training records, which voids the "
                f"guarantee of {first}; censor with maxent instead"
            )
