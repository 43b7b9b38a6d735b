"""All that a study's runs share: its data, who holds which rows, and its model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fedlpl.common.arrays import Bools, Ints
from fedlpl.config.optimizers import Optimizer, parse_optimizer
from fedlpl.config.study import Study
from fedlpl.data.bins import binned, with_public_cuts
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Labels, encode_labels
from fedlpl.data.partition import owners_like, sites_in
from fedlpl.data.people import units_of
from fedlpl.data.properties import Property, parse_secret
from fedlpl.data.split import Split
from fedlpl.defenses.base import GradientDefense
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.layout import Attribute, Layout, SimilarValues
from fedlpl.defenses.plan import Plan
from fedlpl.federation.attendance import ClientSampler
from fedlpl.federation.schedule import Releases, Schedule
from fedlpl.modalities.base import AnyEncoding, Modality
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.catalog import stretch_of
from fedlpl.models.network import Records, seeded
from fedlpl.results.redaction import without_records
from fedlpl.results.simulation import Run, Unscored
from fedlpl.runtime.randomness import integer_seed, numpy_rng
from fedlpl.training.batching import Batching
from fedlpl.training.recipe import LocalLayers, Recipe
from fedlpl.training.step import Protocol

_FEWEST_IN_A_CROWD = 10  # people
_RELEASED_AT_ONCE = 2**24  # values, from all clients together
_MAX_RELEASED_BY_ONE = 256


@dataclass(frozen=True)
class Scenario:
    """`study` has every default filled in. Rows of one unit are not independent of each other.

    Of a recorded app's clients only labels and properties are known, so `records` ends early.
    """

    study: Study
    command: str
    dataset: Dataset
    records: Records
    labels: Labels
    inputs: tuple[str, ...]
    encoding: AnyEncoding
    units: Ints
    split: Split
    partitions: list[Ints]
    iid: bool
    attacker_folds: list[Ints]
    properties: list[Property]
    unscored: list[Unscored]
    window: range | None
    model: nn.Sequential
    cut: int
    defenses: dict[str, Chain]
    plan: Plan
    device: torch.device
    # The same as `properties` and `unscored`, for the whole-run game.
    probed: Sequence[Property] = ()
    unprobed: Sequence[Unscored] = ()
    local: LocalLayers | None = None
    strata: Ints | None = None  # what decides a row's client, besides its label
    fewest: int = 0  # honest clients that a round needs under the defense

    @property
    def by_person(self) -> bool:
        return len(np.unique(self.units)) < len(self.units)

    @cached_property
    def people(self) -> Ints | None:
        """Each row's person, however the rows are split; None if the data names no people."""
        return None if self.dataset.person is None else units_of(self.dataset, None, ())

    @property
    def site_codes(self) -> list[Ints]:
        """Each row's site: by the file that it came from, and by the partition's column."""
        return sites_in(self.dataset, self.study)

    @property
    def is_built_in(self) -> bool:
        """Whether its data is a public set of ours, and not the user's own."""
        return self.study.data == self.dataset.name and not self.dataset.readings

    @property
    def shows_records(self) -> bool:
        """Whether what is stored and printed may tell of single rows."""
        return self.study.examples or self.is_built_in

    def redacted(self, run: Run) -> Run:
        """Return the run as it may be passed around."""
        if self.shows_records:
            return run
        people = self.units if self.people is None else self.people
        held = (len(np.unique(people[rows])) for rows in self.partitions)
        return without_records(run, any(0 < count < _FEWEST_IN_A_CROWD for count in held))

    @property
    def modality(self) -> Modality[Any]:
        return MODALITIES[self.dataset.modality]

    @cached_property
    def holds(self) -> Bools:
        """[property, row]"""
        holds = np.array([about.holds for about in self.properties], dtype=bool)
        return holds.reshape(len(holds), len(self.units))

    def schedule(self, clipping: GradientDefense | None = None) -> Schedule:
        """Return the unstaged one. A defense that clips gets the Poisson batches of its proof."""
        plan = self.plan
        batching = Batching(plan.batch_size, plan.steps, bool(clipping), plan.epochs)
        attendance = replace(attendance_of(self.study), fewest=self.fewest)
        people = self.people if clipping and clipping.by_person else None
        return Schedule(self.study.seed, self.partitions, batching, attendance, people=people)

    def empty_rounds(self) -> list[int]:
        present = self.schedule().present
        return [number for number in range(1, self.plan.rounds + 1) if not present(number)]

    @cached_property
    def held_out_owners(self) -> Ints:
        """A client for each held-out row, so that each one's are like those it trains on."""
        rng = numpy_rng(self.study.seed, "held-out owners")
        return owners_like(self.split.held_out, self.partitions, self.kinds, rng)

    @property
    def kinds(self) -> Ints:
        """Rows of one kind are as likely as each other to be any one client's."""
        strata = 0 if self.strata is None else self.strata
        return self.labels.codes + len(self.labels.classes) * strata

    def with_optimizer_of(self, defense: Chain) -> "Scenario":
        """Return it with the optimizer that the defense asks for, unless the user named one."""
        if self.study.optimizer or not defense.optimizer:
            return self
        study = self.study.model_copy(update={"optimizer": defense.optimizer})
        return replace(self, study=study, plan=replace(self.plan, optimizer=on_clients(study)))

    def under(self, defense: Chain, learning_rate: float) -> tuple["Scenario", Protocol]:
        """How clients train under a defense, and the scenario with the secrets that it needs."""
        return self.with_optimizer_of(defense)._under(defense, learning_rate)

    def _under(self, defense: Chain, learning_rate: float) -> tuple["Scenario", Protocol]:
        task = {name: encode_labels([binned(self.dataset, name)]) for name in self.study.task or ()}
        # Whatever training takes from the data as a whole comes from the attacker's rows.
        public = self.split.training if self.study.is_earlier else self.split.attacker
        columns = partial(read_column, self._with_cuts_for(defense.hidden))
        layout = Layout(
            model=self.model,
            cut=self.cut,
            input_shape=tuple(self.records.inputs.shape[1:]),
            input_type=self.records.blank.dtype,
            sends_activations=self.plan.sharing.activations,
            public=public,
            label=Attribute(",".join(task), self.labels.codes, len(self.labels.classes)),
            task=[Attribute(name, own.codes, len(own.classes)) for name, own in task.items()],
            secrets={name: columns(name, "hide") for name in defense.hidden},
            columns=columns,
            stretch=self.study.code_stretch or stretch_of(str(self.study.model), self.study.lora),
            steps=self.plan.rounds * self.plan.senders / self.plan.clients * self.plan.steps,
        )
        plan, heads_seed = self.plan, integer_seed(self.study.seed, "heads")
        protocol = Protocol(
            model=defense.adapted(self.model, layout),
            defense=defense,
            sharing=self.plan.sharing,
            learning_rate=learning_rate,
            cut=self.cut,
            objective=seeded(partial(defense.objective, layout), heads_seed),
            erased=[layout.hidden(name) for name in defense.erased],
            recipe=Recipe(
                plan.optimizer,
                self.study.prox or 0.0,
                self.local,
                bool(plan.epochs),
                parse_optimizer(self.study.optimizer).step_scale,
            ),
        )
        own = replace(self, records=replace(self.records, secrets=layout.secret_codes()))
        if defense.on_gradient and defense.on_gradient.by_person and self.people is not None:
            own = replace(own, records=replace(own.records, people=self._holders(self.people)))
        if rules := defense.at_server.turn_rules():
            own = replace(own, fewest=rules.fewest)
            turns = own.schedule().attendance.turns(plan.rounds)
            senders, most = (
                int(turns.sum()) / plan.rounds,
                int(np.sort(turns)[::-1][plan.dishonest]),
            )
            own = replace(own, plan=replace(plan, mean_senders=senders, max_turns=most))
        return own, protocol

    def _with_cuts_for(self, hidden: Sequence[str]) -> Dataset:
        names = map(self.dataset.spelled, hidden)
        return with_public_cuts(self.dataset, names, self.study, self.split.attacker)

    def _holders(self, people: Ints) -> torch.Tensor:
        """[row, 2]: its person, and how many rows that person has where this one is kept."""
        kept_at = np.zeros_like(people)
        for place, rows in enumerate([self.split.attacker, *self.partitions], start=1):
            kept_at[rows] = place
        pairs = people * (len(self.partitions) + 2) + kept_at
        _, pair, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
        return torch.from_numpy(np.column_stack([people, sizes[pair]]))

    def unstaged(self) -> "Scenario":
        """Ordinary training, with nothing planted and nobody attacking."""
        study = self.study.model_copy(update={"active": None})
        return replace(
            self, study=study, properties=[], unscored=[], window=None, probed=(), unprobed=()
        )

    @cached_property
    def groupings(self) -> list[SimilarValues]:
        """Those of every defense, so that all runs are scored on the same."""
        columns = partial(read_column, self.dataset)
        found = (each for d in self.defenses.values() for each in d.groupings(columns))
        return list({(each.rule, each.name): each for each in found}.values())

    @cached_property
    def releases(self) -> Releases | None:
        """In the record game, clients send the held-out rows once the model is trained."""
        plan = self.plan
        if not plan.per_record or plan.sharing.split:
            return None
        size = _RELEASED_AT_ONCE // (plan.clients * plan.message_size)
        rows = np.array_split(self.at_most_records(self.split.held_out), plan.clients)
        return Releases(rows, min(max(size, 1), _MAX_RELEASED_BY_ONE))

    def at_most_records(self, rows: Ints) -> Ints:
        """The rows in a random order, and no more than the record game can hold in memory."""
        return numpy_rng(self.study.seed, "records").permutation(rows)[: self.plan.max_records]


def read_column(dataset: Dataset, name: str, asked_by: str) -> Attribute:
    secret = parse_secret(name, dataset, asked_by)
    return Attribute(secret.rule, secret.codes, secret.values)


def on_clients(study: Study) -> Optimizer | None:
    """Return the optimizer of the clients' local steps, unless it is plain SGD."""
    optimizer = parse_optimizer(study.optimizer)
    return optimizer if study.sharing.local_steps and optimizer != Optimizer() else None


def attendance_of(study: Study) -> ClientSampler:
    return ClientSampler(
        study.seed, study.clients, study.sampled, study.drop_out or 0.0, study.own_client
    )
