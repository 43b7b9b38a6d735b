"""What the server makes of a round: how it weighs the clients, and how it steps from their mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedlpl.config.optimizers import Optimizer, Strategy, parse_optimizer, parse_strategy
from fedlpl.federation.job import Job

_PREFIX = "server/"
_STEPS = "steps"


class Server:
    """The server's step from the clients' average to the next model.

    Where clients send gradients, it runs the `--optimizer`. Its `--strategy` comes next.
    """

    def __init__(self, job: Job, kept: dict[str, Tensor]) -> None:
        study, protocol = job.scenario.study, job.protocol
        self._strategy, self._step_size = parse_strategy(study.strategy), protocol.step_size
        self._chosen, self._rounds = parse_optimizer(study.optimizer), job.plan.rounds
        self._optimizer = Optimizer() if protocol.sharing.local_steps else self._chosen
        self._sizes = [len(rows) for rows in job.schedule.partitions] if job.plan.by_size else None
        self._device, self._local = job.clients.device, protocol.recipe.local
        self._memory = {
            name.removeprefix(_PREFIX): tensor.to(self._device, copy=True)
            for name, tensor in kept.items()
            if name.startswith(_PREFIX)
        }

    @property
    def steps(self) -> bool:
        """Whether the new model is more than the clients' average."""
        scheduled = self._chosen.schedule != "constant"
        return scheduled or (self._optimizer, self._strategy) != (Optimizer(), Strategy())

    def state(self) -> dict[str, Tensor]:
        """Return a copy of its optimizers' memory, for a checkpoint."""
        return {
            _PREFIX + name: tensor.to("cpu", copy=True) for name, tensor in self._memory.items()
        }

    def shares(self, clients: Sequence[int]) -> Tensor | None:
        """Return the clients' weights, whose mean is one, unless all are equal."""
        if self._sizes is None:
            return None
        sizes = torch.tensor([float(self._sizes[client]) for client in clients])
        return sizes / sizes.mean()

    def stepped(self, weights: Tensor, average: Tensor, round_number: int) -> Tensor:
        """Return the next weights, given those sent out and the clients' average."""
        memory, change = self._memory, weights - average
        if (optimizer := self._optimizer) != Optimizer():
            memory[_STEPS] = memory.get(_STEPS, torch.zeros(1)) + 1
            direction = optimizer.direction(
                change / self._step_size, weights, memory, int(memory[_STEPS])
            )
            change = direction * (self._step_size / optimizer.step_scale)
        change = self._strategy.step(change, memory, round_number)
        change = change * self._chosen.rate_factor(round_number, self._rounds)
        return weights - (self._local.withheld(change) if self._local else change)
