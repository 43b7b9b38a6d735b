"""A study that was checked and laid out, and the federation that it makes under each defense."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from fedlpl.attacks.property.priors import PlantedPrior
from fedlpl.common.arrays import Ints
from fedlpl.config.optimizers import Optimizer, parse_optimizer, parse_strategy
from fedlpl.config.study import Study
from fedlpl.core import Game, Truth
from fedlpl.data.bins import binned, with_public_cuts
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import encode_labels
from fedlpl.data.properties import Property, parse_secret
from fedlpl.defenses.base import Role
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.layout import Attribute, Layout
from fedlpl.defenses.plan import Plan, steps_an_epoch
from fedlpl.errors import InputError
from fedlpl.federation.base import Clients, Federation
from fedlpl.federation.data import FederatedData
from fedlpl.federation.schedule import ClientSampler, Releases, Schedule, some_of
from fedlpl.games.batches import Matched, Natural
from fedlpl.games.whole_run import Probes
from fedlpl.models.catalog import (
    AVERAGED,
    device_choice,
    learning_rate_of,
    restraint_of,
    stretch_of,
)
from fedlpl.models.network import seeded
from fedlpl.preparation.selected import selected
from fedlpl.runtime.devices import device_here
from fedlpl.runtime.randomness import integer_seed, numpy_rng
from fedlpl.training.batching import Batching
from fedlpl.training.observers import Observer
from fedlpl.training.recipe import LocalLayers, Recipe
from fedlpl.training.step import Protocol

_RELEASED_AT_ONCE = 2**24  # values, from all clients together
_MAX_RELEASED_BY_ONE = 256
_TOLERATED_DRIFT = 0.15  # how far noise alone may move each weight over the whole run
_TOLERATED_RELATIVE_NOISE = 2.0  # its length in the clients' average, over the gradient's
_TOLERATED_INPUT_NOISE = 0.2  # the rate times its squared length in a round's mean activation
_RATE_TIMES_PIXELS = 100.0
# The size of a positive control.
_CONTROL_TRIALS, _CONTROL_ROUNDS, _CONTROL_PROBES, _CONTROL_ROWS = 120, 10, 40, 2000
_PLANTED = "a planted column"


@dataclass(frozen=True)
class PreparedStudy:
    """All that a study's runs share.

    Attributes:
        study: Its settings, with every default filled in.
        command: What repeats it, as the user gave it.
        cut: How many of the model's layers lie at or below `--layer`.
        local: The layers that clients keep to themselves.
        game: The one that `--game` names, with its secrets.
        probes: The game on the whole run that is played beside it.
        recorded_defenses: Those of a stored run, as they were calibrated when it ran.
    """

    study: Study
    command: str
    data: FederatedData
    model: nn.Sequential
    cut: int
    local: LocalLayers | None
    defenses: dict[str, Chain]
    plan: Plan
    game: Game
    probes: Probes = field(default_factory=Probes)
    recorded_defenses: dict[str, Chain] = field(default_factory=dict)
    control_aucs: dict[Any, float] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def device_choice(self) -> str:
        """The value of --device for this model, which is what workers are asked for."""
        data = self.data
        return device_choice(self.study.device, self.model, data.records, data.modality.heavy)

    @property
    def device(self) -> torch.device:
        """Where this process computes."""
        return device_here(self.device_choice, required=False)

    @property
    def truth(self) -> Truth:
        """Who draws which records, with nothing staged and no defense."""
        return Truth(self.data, self._schedule(Chain()), self.releases)

    @property
    def observer(self) -> Observer:
        """Who is looking, under the defense that shows the least."""
        return self._observer(
            any(x.at_server.hides_single_messages for x in self.defenses.values())
        )

    @cached_property
    def releases(self) -> Releases | None:
        """In the record game, clients send the held-out rows once the model is trained."""
        plan = self.plan
        if not plan.per_record or plan.sharing.split:
            return None
        size = _RELEASED_AT_ONCE // (plan.clients * plan.message_size)
        rows = some_of(self.data.split.held_out, plan.max_records, self.study.seed)
        return Releases(np.array_split(rows, plan.clients), min(max(size, 1), _MAX_RELEASED_BY_ONE))

    def calibrated(self, spec: str) -> Chain:
        """Return a defense with all that depends on the run worked out."""
        plan = replace(self.plan, alike_noise=self.study.is_earlier)
        return self.recorded_defenses.get(spec) or self.defenses[spec].calibrated(plan)

    def under(self, spec: str) -> Self:
        """Return the study of the clients and records that a defense lets train."""
        if self.defenses[spec].links[0].role != Role.SELECTING or self.data.before_selection:
            return self
        defense, study = self.calibrated(spec), self.study
        selection = defense.selection(layout := self._layout(defense))
        assert selection is not None
        data = replace(self.data, records=replace(self.data.records, secrets=layout.secret_codes()))
        data = selected(data, selection, study.seed, study.own_client)
        left = len(data.partitions)
        asked = study.clients_per_round and min(study.clients_per_round, left)
        study = study.model_copy(update={"clients": left, "clients_per_round": asked})
        plan = replace(self.plan, **of_clients(study, self.plan.rounds, data.partitions))
        return replace(self, study=study, data=data, plan=plan, recorded_defenses={spec: defense})

    def federation(self, spec: str, learning_rate: float | None = None) -> Federation:
        """Return the unstaged federation under a defense, by default at its usual rate."""
        if (narrowed := self.under(spec)) is not self:
            return narrowed.federation(spec, learning_rate)
        defense = self.calibrated(spec)
        optimizer = self.study.optimizer or defense.optimizer
        plan, schedule = self._plan(defense), self._schedule(defense)
        layout = self._layout(defense)
        protocol = self.protocol(defense, learning_rate or self.learning_rate(defense), layout)
        records = replace(self.data.records, secrets=layout.secret_codes())
        if schedule.people is not None:
            records = replace(records, people=self._holders(schedule.people))
        observer = self._observer(defense.at_server.hides_single_messages)
        if observer.name == "participant":
            observer = replace(observer, server_noise=defense.at_server.server_noise(plan))
        if observer.sees_sums and not observer.server_noise:
            # Two probes are in the same real sum as often as a client takes part.
            others = max(observer.other_clients(round(plan.senders)) - 1, 0)
            shared = others * plan.senders / plan.clients
            observer = replace(observer, shared_noise=defense.message_noise(plan) * shared**0.5)
        return Federation(
            replace(self.data, records=records),
            plan,
            Clients(protocol, records, schedule, self.device, self.releases),
            observer,
            parse_optimizer(optimizer),
            parse_strategy(self.study.strategy),
            self._average(optimizer),
        )

    def protocol(self, defense: Chain, rate: float, layout: Layout | None = None) -> Protocol:
        """Return how the clients train under a defense that was calibrated."""
        layout, plan = layout or self._layout(defense), self._plan(defense)
        step_scale = parse_optimizer(self.study.optimizer or defense.optimizer).step_scale
        heads_seed, prox = integer_seed(self.study.seed, "heads"), self.study.prox or 0.0
        return Protocol(
            model=defense.adapted(self.model, layout),
            defense=defense,
            sharing=plan.sharing,
            learning_rate=rate,
            cut=self.cut,
            objective=seeded(partial(defense.objective, layout), heads_seed),
            erased=[layout.hidden(name) for name in defense.erased],
            recipe=Recipe(plan.optimizer, prox, self.local, bool(plan.epochs), step_scale),
            selection=defense.selection(layout),
        )

    def learning_rate(self, defense: Chain) -> float:
        """Return the model's default rate, suited to the optimizer and to a defense's noise.

        The user's rate is for the study's optimizer, and is converted where a defense has its own.
        """
        study = self.study
        step_scale = parse_optimizer(study.optimizer or defense.optimizer).step_scale
        if study.learning_rate is not None:
            return study.learning_rate if study.optimizer else study.learning_rate / step_scale
        plan = replace(self.plan, optimizer=on_clients(study, defense.optimizer))
        usual = learning_rate_of(str(study.model), study.lora)
        if study.model in ("mlp", "linear") and self.data.records.inputs.dtype == torch.uint8:
            # Pixels move together, so a dense layer's curvature grows with their number.
            usual = min(usual, _RATE_TIMES_PIXELS / self.data.records.blank.numel())
        if not plan.sharing.activations:
            # Noise that grows with the gradient feeds on itself, and ends in divergence.
            relative = math.sqrt(defense.relative_variance(plan) / plan.senders)
            usual /= max(1.0, relative / _TOLERATED_RELATIVE_NOISE)
        elif plan.sharing.split and (deviation := defense.message_noise(plan)):
            # The server's layers train on the noise itself, and their loss grows with its energy.
            energy = deviation**2 * plan.message_size / (plan.senders * plan.batch_size)
            usual = min(usual, _TOLERATED_INPUT_NOISE / energy)
        drift = defense.gradient_noise(self._plan(defense)) * math.sqrt(plan.rounds / plan.senders)
        if noise := defense.at_server.server_noise(plan):
            drift += noise.deviation / plan.senders * math.sqrt(plan.rounds)
        rate = min(usual, _TOLERATED_DRIFT / drift) if drift else usual
        return rate if step_scale == 1 else float(f"{rate / step_scale:.3g}")

    def with_data(self, **changes: Any) -> Self:
        """Return a copy with these fields of `data` changed."""
        return replace(self, data=replace(self.data, **changes))

    def unstaged(self) -> Self:
        """Return it as an ordinary training, with nothing planted and nobody attacking."""
        study = self.study.model_copy(update={"active": None})
        game = replace(self.game, secrets=(), unscored=())
        return replace(self, study=study, game=game, probes=Probes())

    def on_the_whole_run(self) -> Self:
        """Return it with its secrets played for by the probes alone."""
        return replace(self, game=replace(self.game, secrets=(), unscored=()))

    def control(self, game: Game) -> Self:
        """Return a game's positive control: a short run with a planted input column as its secret.

        The defense is off, so that one which works does not fail it. What can fail it is an
        attacker that is blind to this model, this way of sharing or this observer.
        """
        study, plan, data, split = self.study, self.plan, self.data, self.data.split
        coins = numpy_rng(study.seed, "control").integers(2, size=len(data.units))
        inputs = data.modality.planted(data.records.inputs, torch.from_numpy(coins))
        secrets = [Property((_PLANTED,), _PLANTED, coins)]
        played: Game = Matched(PlantedPrior(0.5 if plan.batch_size > 1 else 1.0), secrets=secrets)
        a_round = plan.senders if study.observer == "server" else 1
        rounds = max(math.ceil(_CONTROL_TRIALS / a_round), _CONTROL_ROUNDS)
        if game.lasts:
            played = Probes(probes=_CONTROL_PROBES, secrets=secrets)
            rounds = min(_CONTROL_ROUNDS * math.ceil(plan.clients / plan.senders), plan.rounds)
        elif plan.per_record:
            played = type(game)(secrets=secrets)
            attacker, held_out = split.attacker[:_CONTROL_ROWS], split.held_out[:_CONTROL_ROWS]
            split = replace(split, attacker=attacker, held_out=held_out)
        elif played.shortage(self.truth, coins == 1):
            assert isinstance(game, Natural)
            played = type(game)(game.prior, secrets=secrets)
        plain = {"active": None, "reuse_model": False, "learning_rate": None}
        return replace(
            self.with_data(records=replace(data.records, inputs=inputs), split=split),
            study=study.model_copy(update=plain),
            defenses={"none": Chain()},
            plan=replace(plan, rounds=rounds, max_turns=None),
            game=played,
            probes=Probes(),
        )

    def _average(self, optimizer: str | None) -> float:
        """The model's own goes with its own recipe, and not with one that somebody chose."""
        study = self.study
        if study.average is not None:
            return study.average
        chosen = optimizer or study.learning_rate or study.strategy != "fedavg"
        return 0.0 if chosen else AVERAGED.get(str(study.model), 0.0)

    def _observer(self, hidden: bool) -> Observer:
        if self.study.observer == "participant":
            return Observer("participant", self.study.own_client)
        return Observer("aggregate" if hidden else "server", self.study.own_client)

    def _schedule(self, defense: Chain) -> Schedule:
        """A defense that clips gets the Poisson batches of its proof."""
        plan, clipping, rules = self.plan, defense.on_gradient, defense.at_server.turn_rules()
        batching = Batching(plan.batch_size, plan.steps, bool(clipping), plan.epochs)
        if clipping and clipping.pools:
            size = min(plan.batch_size, math.ceil(plan.rows / plan.clients))
            batching = replace(batching, size=size, rate=plan.pooled_rate)
        sampler = replace(sampler_of(self.study), fewest=rules.fewest if rules else 0)
        people = self.data.people if clipping and clipping.by_person else None
        return Schedule(self.study.seed, self.data.partitions, batching, sampler, people=people)

    def _plan(self, defense: Chain) -> Plan:
        """Return the plan with the defense's optimizer, and with the turns that it allows."""
        plan = replace(self.plan, optimizer=on_clients(self.study, defense.optimizer))
        if not defense.at_server.turn_rules():
            return plan
        schedule = self._schedule(defense)
        turns, plan = (
            schedule.attendance.turns(plan.rounds),
            replace(plan, batch_size=schedule.batching.size),
        )
        most = int(np.sort(turns)[::-1][plan.dishonest])
        return replace(plan, mean_senders=int(turns.sum()) / plan.rounds, max_turns=most)

    def _layout(self, defense: Chain) -> Layout:
        study, plan, data = self.study, self.plan, self.data
        task = {name: encode_labels([binned(data.dataset, name)]) for name in data.task}
        names = map(data.dataset.spelled, defense.hidden)
        columns = partial(read_column, with_public_cuts(data.dataset, names, study, data.public))
        usual = restraint_of(str(study.model), study.lora)
        return Layout(
            model=self.model,
            cut=self.cut,
            input_shape=tuple(data.records.inputs.shape[1:]),
            input_type=data.records.blank.dtype,
            sends_activations=plan.sharing.activations,
            public=data.public,
            label=Attribute(",".join(task), data.labels.codes, data.classes),
            task=[Attribute(name, own.codes, len(own.classes)) for name, own in task.items()],
            secrets={name: columns(name, "hide") for name in defense.hidden},
            columns=columns,
            stretch=study.code_stretch or stretch_of(str(study.model), study.lora),
            restraint=usual if study.code_restraint is None else study.code_restraint,
            steps=plan.rounds * plan.senders / plan.clients * plan.steps,
        )

    def _holders(self, people: Ints) -> torch.Tensor:
        """Return [row, 2]: its person, and how many rows that person has where this one is kept."""
        kept_at, partitions = np.zeros_like(people), self.data.partitions
        for place, rows in enumerate([self.data.split.attacker, *partitions], start=1):
            kept_at[rows] = place
        pairs = people * (len(partitions) + 2) + kept_at
        _, pair, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
        return torch.from_numpy(np.column_stack([people, sizes[pair]]))


def read_column(dataset: Dataset, name: str, asked_by: str) -> Attribute:
    """Return a column, or a rule, in the form that a defense takes."""
    secret = parse_secret(name, dataset, asked_by)
    return Attribute(secret.rule, secret.codes, secret.values)


def on_clients(study: Study, default: str | None = None) -> Optimizer | None:
    """Return the optimizer of the clients' local steps, unless it is plain SGD."""
    optimizer = parse_optimizer(study.optimizer or default)
    return optimizer if study.sharing.local_steps and optimizer != Optimizer() else None


def sampler_of(study: Study) -> ClientSampler:
    """Return what chooses the study's clients for each round."""
    drop_out = study.drop_out or 0.0
    return ClientSampler(study.seed, study.clients, study.sampled, drop_out, study.own_client)


def of_clients(study: Study, rounds: int, partitions: list[Ints]) -> dict[str, Any]:
    """Return the fields of a `Plan` that follow from who the clients are."""
    turns, own = sampler_of(study).turns(rounds), study.own_client
    if not turns.any():
        raise InputError("--drop-out leaves no client in any round; lower it, or raise --rounds")
    sizes = sorted(map(len, partitions))
    typical = steps_an_epoch(sizes[len(sizes) // 2], study.batch_size)
    return {
        "clients": study.clients,
        "asked": study.sampled,
        "mean_senders": int(turns.sum()) / rounds,
        "max_turns": int(np.delete(turns, [] if own is None else own).max()),
        "steps": study.local_epochs * typical if study.local_epochs else study.local_steps or 1,
        "min_rows": sizes[0],
        "rows": sum(sizes),
        "sizes": tuple(dict.fromkeys(sizes)),
    }
