"""Checks a study against its data and this machine, and lays out all that its runs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from fedlpl.arrays import Ints
from fedlpl.data import catalog
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Labels, encode_features, encode_labels
from fedlpl.data.games import BatchGame, Batching, parse_game, shortage
from fedlpl.data.partition import parse_partition
from fedlpl.data.properties import Property, parse_property
from fedlpl.data.split import Split, deal, equal_sizes, split_rows
from fedlpl.defenses.base import Defense, Plan
from fedlpl.defenses.registry import parse_defense
from fedlpl.errors import InputError
from fedlpl.models.mlp import mlp
from fedlpl.models.network import Records, seeded
from fedlpl.output import folder_problems
from fedlpl.randomness import integer_seed, numpy_rng
from fedlpl.result import Unscored
from fedlpl.study import Study
from fedlpl.trace.truth import Schedule

_DEFAULT_DEFENSES = ("none", "dp-sgd", "ldp:epsilon=2")
_DEFAULT_LOCAL_STEPS = 4

T = TypeVar("T")


@dataclass(frozen=True)
class Scenario:
    """`study` has every default filled in. Rows of one unit are not independent of each other."""

    study: Study
    command: str
    dataset: Dataset
    records: Records
    labels: Labels
    inputs: tuple[str, ...]
    units: Ints
    split: Split
    partitions: list[Ints]
    iid: bool
    attacker_folds: list[Ints]
    properties: list[Property]
    unscored: list[Unscored]
    game: BatchGame
    model: nn.Sequential
    defenses: dict[str, Defense]
    plan: Plan
    device: torch.device

    def schedule(self, poisson: bool) -> Schedule:
        holds = np.array([about.holds for about in self.properties], dtype=bool)
        return Schedule(
            self.study.seed,
            self.partitions,
            holds.reshape(len(self.properties), len(self.dataset)),
            self.game if self.properties else None,
            Batching(self.plan.batch_size, self.plan.steps, poisson),
        )


class Problems:
    """Gathers faults, so that the user hears of all of them at once."""

    def __init__(self, found: Sequence[str] = ()) -> None:
        self.found = list(found)

    def attempt(self, work: Callable[..., T], *arguments: object) -> T | None:
        try:
            return work(*arguments)
        except InputError as error:
            self.found += error.problems
            return None

    def each(self, work: Callable[[str], T], specs: Sequence[str]) -> dict[str, T]:
        attempts = {spec: self.attempt(work, spec) for spec in specs}
        return {spec: value for spec, value in attempts.items() if value is not None}

    def error(self) -> InputError:
        return InputError(self.found)


def prepare(
    study: Study, known_problems: Sequence[str] = (), dataset: Dataset | None = None
) -> Scenario:
    """Raises one InputError with every fault. `dataset` stands in for the study's own."""
    problems = Problems([*known_problems, *folder_problems(study.out, study.force)])
    device = problems.attempt(_device, study.device)
    game = problems.attempt(parse_game, study.game or "planted", study.batch_size)
    defenses = problems.each(parse_defense, study.defense or _DEFAULT_DEFENSES)
    if study.local_steps is not None and study.share != "updates":
        problems.found.append("--local-steps needs --share updates; add that, or leave it out")
    if dataset is None:
        dataset = problems.attempt(catalog.load, study.data, study.data_dir)
    if dataset is None:
        raise problems.error()

    command, study = study.command(), _with_defaults(study, dataset)
    task = problems.each(partial(dataset.column, asked_by="--task"), study.task or ())
    problems.each(partial(dataset.column, asked_by="--drop"), study.drop)
    labels = problems.attempt(encode_labels, list(task.values())) if task else None
    properties = _properties(study, dataset, problems)
    inputs = tuple(name for name in dataset.table.columns if name not in (*task, *study.drop))
    if not inputs:
        problems.found.append("--drop leaves the model no input; keep at least one column")
    partition = problems.attempt(parse_partition, study.partition, dataset)
    units = np.arange(len(dataset))
    split = problems.attempt(split_rows, units, numpy_rng(study.seed, "split"))
    if split and study.clients > (most := len(np.unique(units[split.training]))):
        problems.found.append(
            f"--clients is {study.clients:,}, but there are only {most:,} training rows to share; "
            "lower it"
        )
    if problems.found or not (device and game and labels and partition and split):
        raise problems.error()

    partitions = partition.assign(
        split.training, labels.codes, units, study.clients, numpy_rng(study.seed, "partition")
    )
    features = torch.from_numpy(encode_features(dataset.table[list(inputs)], split.training))
    build = partial(mlp, tuple(features.shape[1:]), len(labels.classes))
    model = seeded(build, integer_seed(study.seed, "model"))
    plan = Plan(
        share=study.share,
        clients=study.clients,
        rounds=study.rounds,
        steps=study.local_steps or 1,
        batch_size=study.batch_size,
        fewest_rows=min(map(len, partitions)),
        message_size=sum(parameter.numel() for parameter in model.parameters()),
    )
    folds = deal(
        units[split.attacker], equal_sizes(len(split.attacker), 2), numpy_rng(study.seed, "folds")
    )
    fold_rows = [split.attacker[fold] for fold in folds]
    unscored = [
        Unscored(attribute=about.attribute, property=about.rule, reason=reason)
        for about in properties
        if (reason := shortage(about.holds, game, study.batch_size, partitions, fold_rows))
    ]
    shortages = {entry.property: entry.reason for entry in unscored}
    if len(shortages) == len(properties):
        problems.found += [f"--sensitive {rule}: {reason}" for rule, reason in shortages.items()]
    for spec, defense in defenses.items():
        problems.found += [f"--defense {spec}: {fault}" for fault in defense.problems(plan)]
    if problems.found:
        raise problems.error()
    return Scenario(
        study=study,
        command=command,
        dataset=dataset,
        records=Records(features, torch.from_numpy(labels.codes)),
        labels=labels,
        inputs=inputs,
        units=units,
        split=split,
        partitions=partitions,
        iid=partition.is_iid,
        attacker_folds=folds,
        properties=[about for about in properties if about.rule not in shortages],
        unscored=unscored,
        game=game,
        model=model,
        defenses=defenses,
        plan=plan,
        device=device,
    )


def _with_defaults(study: Study, dataset: Dataset) -> Study:
    task = study.task or (dataset.task,)
    sensitive = study.sensitive
    if sensitive is None:
        sensitive = tuple(name for name in dataset.sensitive if name not in task)
    updates = study.share == "updates"
    return study.model_copy(
        update={
            "task": task,
            "sensitive": () if sensitive == ("none",) else sensitive,
            "game": study.game or "planted",
            "defense": tuple(dict.fromkeys(study.defense or _DEFAULT_DEFENSES)),
            "local_steps": (study.local_steps or _DEFAULT_LOCAL_STEPS) if updates else None,
        }
    )


def _properties(study: Study, dataset: Dataset, problems: Problems) -> list[Property]:
    parsed = problems.each(partial(parse_property, dataset=dataset), study.sensitive or ())
    for spec, secret in parsed.items():
        if secret.attribute in (study.task or ()):
            problems.found.append(
                f"--sensitive {spec} is the task's label, which leaks are measured beyond; "
                "choose another attribute"
            )
    return list({secret.rule: secret for secret in parsed.values()}.values())


def _device(choice: str) -> torch.device:
    available = choice != "cpu" and torch.cuda.is_available()
    if choice == "cuda" and not available:
        raise InputError("--device cuda: PyTorch finds no GPU here; use --device cpu")
    return torch.device("cuda" if available else "cpu")
