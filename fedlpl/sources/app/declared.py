"""What an app claims to do: its defense, sized for the recording's rounds, sizes and attendance."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from fedlpl.common.words import counted
from fedlpl.config.attack import AttackSettings
from fedlpl.config.optimizers import Optimizer
from fedlpl.defenses.aggregation import DistributedDp, SharedNoise
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.ldp import GaussianLdp
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import DEFENSES, parse_defense
from fedlpl.errors import InputError
from fedlpl.sharing.ways import Updates
from fedlpl.sources.app.federation import Sizes
from fedlpl.sources.app.imitation import told_recipe
from fedlpl.sources.app.run import AppRun
from fedlpl.training.batching import Batching

Mechanism = DpSgd | GaussianLdp | DistributedDp

_TESTABLE = ("dp-sgd", "shared-dp-sgd", "ldp", "distributed-dp")
_RATE_KEYS = ("sample-rate", "sample_rate")  # as Opacus calls it


def mechanism_of(given: AttackSettings) -> Mechanism | None:
    """Return the defense that `--defense` claims for an app, if it claims any."""
    if not given.defense:
        return None
    if len(given.defense) > 1:
        raise InputError("a recorded app does one thing, so give one --defense")
    links = parse_defense(spec := given.defense[0]).links
    if len(links) > 1 or type(links[0]) not in (DEFENSES[name] for name in _TESTABLE):
        raise InputError(
            f"--defense {spec}: a recording can be tested only for the Gaussian noise of one of "
            f"{', '.join(_TESTABLE)}; name that alone, or leave --defense out"
        )
    mechanism = links[0]
    assert isinstance(mechanism, Mechanism)
    if isinstance(mechanism, DpSgd) and mechanism.by_person:
        raise InputError(
            f"--defense {spec}: fedlpl does not know whose an app's records are, so it cannot "
            "account by person; leave --defense out"
        )
    return mechanism


@dataclass(frozen=True)
class Declared:
    """A calibrated defense, and how the clients are said to train under it.

    Attributes:
        sizes: The records behind every reply.
        mean_size: The records at a client.
        rate: The clients' learning rate, if it was told.
    """

    spec: str
    mechanism: Mechanism
    plan: Plan
    sizes: Sizes
    mean_size: float
    batching: Batching
    optimizer: Optimizer
    prox: float
    rate: float | None

    @classmethod
    def of(cls, mechanism: Mechanism, given: AttackSettings, run: AppRun, sizes: Sizes) -> Self:
        """Size the noise for this run, or raise InputError if the claim is not complete."""
        spec, recipe = given.defense[0], told_recipe(given, run)
        held = {client: size for (_, client), size in sorted(sizes.items(), key=lambda x: -x[1])}
        turns = max(Counter(client for _, client in sizes).values())
        fewest = min(Counter(number for number, _ in sizes).values())
        batching, rows = Batching(max(sizes.values())), sum(held.values())
        if isinstance(mechanism, DpSgd):
            told = next((run.settings[key] for key in _RATE_KEYS if key in run.settings), 0)
            rate = told if mechanism.pools and 0 < told <= 1 and not given.batch_size else None
            size = math.ceil(rate * rows / len(held)) if rate else recipe.get("batch_size")
            if size is None:
                raise InputError(
                    f"--defense {spec}: the noise of DP-SGD goes by the batch; give the clients' "
                    "--batch-size, and their --local-epochs or --local-steps if they take several"
                )
            epochs = None if "steps" in recipe else recipe.get("epochs")
            batching = Batching(size, recipe.get("steps", 1), True, epochs)
            if rate:  # the plan's batch is a whole number, and this leaves its rate as it was told
                rows = round(size * len(held) / rate)
        steps = max(map(batching.steps_for, sizes.values()))
        plan = Plan(
            Updates(),
            clients=len(held),
            rounds=len(run.numbers),
            steps=steps,
            batch_size=batching.size,
            min_rows=min(held.values()),
            message_size=1,
            max_turns=turns,
            asked=fewest,
            epochs=batching.epochs if steps > 1 else None,
            sizes=tuple(sorted({*sizes.values()})),
            rows=rows,
        )
        if isinstance(mechanism, DpSgd) and mechanism.pools:
            batching = replace(batching, rate=plan.pooled_rate)
        if isinstance(mechanism, SharedNoise):
            rules = {"honest": mechanism.honest or fewest, "turns": mechanism.turns or turns}
            mechanism = mechanism.model_copy(update=rules)
        declared = cls(
            spec,
            mechanism,
            plan,
            sizes,
            sum(held.values()) / len(held),
            batching,
            recipe.get("optimizer", Optimizer()),
            recipe.get("prox", 0.0),
            recipe.get("rate"),
        )
        if faults := list(declared._problems()):
            raise InputError(f"--defense {spec}: {fault}" for fault in faults)
        return replace(declared, mechanism=mechanism.calibrated(plan))

    def in_words(self) -> str:
        """Say what it is accounted for."""
        plan, mechanism = self.plan, self.mechanism
        run = f"{counted(plan.rounds, 'round')} of {counted(plan.clients, 'site')}"
        if isinstance(mechanism, SharedNoise):
            run += f", at least {mechanism.turn_rules().fewest:,} in each sum"
        if not isinstance(mechanism, DpSgd):
            noise = mechanism.message_noise(plan)
            return f"{run}; each adds noise of deviation {noise:.3g} to its clipped message"
        rate = plan.pooled_rate if mechanism.pools else plan.sampling_rate
        return (
            f"{run}; up to {counted(plan.steps, 'step')} a round, each of which draws a record "
            f"with a chance of up to {rate:.3g}; and a noise multiplier of {mechanism.noise:.3g} "
            + ("on the sum" if mechanism.pools else "at the smallest site")
        )

    def _problems(self) -> Iterator[str]:
        mechanism, several = self.mechanism, self.plan.steps > 1
        if several and isinstance(mechanism, SharedNoise):
            yield "sites can share the noise of only one step a round; claim dp-sgd"
        elif several and not self.rate:
            yield "the noise of several steps goes by their size; give the clients' --learning-rate"
        if several and self.optimizer.adapts:
            yield "Adam rescales the noise, so a recording does not show it; leave --defense out"
        curious, honest = (getattr(mechanism, name, None) or 0 for name in ("curious", "honest"))
        if curious and curious >= honest:
            yield f"curious is {curious:,}, but a round may have {honest:,} sites; lower it"
