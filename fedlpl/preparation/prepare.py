"""Checks a study against its data and this machine, and lays out its scenario."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from fedlpl.attacks.property.priors import Game, Record, parse_game, parse_window, shortage
from fedlpl.common.arrays import Ints
from fedlpl.config.study import Study, flag
from fedlpl.data import catalog
from fedlpl.data.bins import binned, parse_bins, rules_for
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Category, Encoding, Labels, encode_labels
from fedlpl.data.partition import parse_partition
from fedlpl.data.people import units_of, with_enough_records
from fedlpl.data.properties import Property, parse_property, parse_secret
from fedlpl.data.restatement import restating
from fedlpl.data.split import MIN_UNITS, deal, equal_sizes, split_rows
from fedlpl.defenses.base import Defense, Plan
from fedlpl.defenses.registry import joined, parse_defense
from fedlpl.errors import InputError
from fedlpl.federation.scenario import Scenario, attendance_of, own_client, read_column
from fedlpl.models.catalog import build_model, cut_after, cut_width, layer_names
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.own.trials import RECORDS, Needs
from fedlpl.preparation import defaults, own_model
from fedlpl.results.simulation import Unscored
from fedlpl.runtime.randomness import integer_seed, numpy_rng
from fedlpl.storage.output import folder_problems

_VERY_FEW_ROWS = 300

T = TypeVar("T")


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

    def each(self, work: Callable[[str], T], specs: Sequence[str] | None) -> dict[str, T]:
        attempts = {spec: self.attempt(work, spec) for spec in dict.fromkeys(specs or ())}
        return {spec: value for spec, value in attempts.items() if value is not None}

    def error(self) -> InputError:
        return InputError(self.found)


def prepare(
    study: Study, known_problems: Sequence[str] = (), dataset: Dataset | None = None
) -> Scenario:
    """Raises one InputError with every fault. `dataset` stands in for the study's own."""
    problems = Problems(known_problems)
    problems.found += [*folder_problems(study.out, study.force), *defaults.conflicts(study)]
    device = problems.attempt(_device, study.device)
    game = problems.attempt(parse_game, defaults.game_of(study), study.batch_size)
    if dataset is None:
        dataset = problems.attempt(catalog.for_study, study)
    if dataset is not None:
        dataset = problems.attempt(with_enough_records, dataset, study.min_records)
    rounds = defaults.rounds_of(study, dataset)
    window = problems.attempt(parse_window, study.window, rounds) if study.window else None
    if study.span > rounds:
        problems.found.append(f"--span is more than the {rounds} rounds; lower it")
    filled = None if dataset is None else problems.attempt(defaults.with_defaults, study, dataset)
    if dataset is None or filled is None:
        problems.each(parse_defense, joined(study.defense or ()))
        raise problems.error()

    command, study = study.command(), filled
    in_play = (*(study.task or ()), *(study.sensitive or ()))
    dataset = replace(
        dataset, bins=problems.attempt(parse_bins, study.bins, dataset, in_play) or {}
    )
    study = study.model_copy(update={"defense": joined(study.defense or ())})
    defenses = problems.each(partial(_defense, study=study, dataset=dataset), study.defense)
    task = problems.each(partial(dataset.column, asked_by="--task"), study.task)
    labels = problems.attempt(_labels, dataset, list(task)) if task else None
    properties = _properties(study, dataset, game, problems)
    inputs = _inputs(study, dataset, problems)
    partition = problems.attempt(parse_partition, study.partition, dataset)
    named = [*task, *(column for about in properties for column in about.columns)]
    units = problems.attempt(units_of, dataset, study.split_by, named)
    split = None
    if units is not None:
        split = problems.attempt(split_rows, units, numpy_rng(study.seed, "split"))
    if units is None or split is None:
        raise problems.error()
    most = len(np.unique(units[split.training]))
    fitted = defaults.for_few_rows(study, len(split.training), most) if dataset.readings else {}
    study = study.model_copy(update=fitted)
    if game and fitted:
        game = problems.attempt(parse_game, defaults.game_of(study), study.batch_size)
    if study.clients > most:
        kind = "rows" if most == len(split.training) else "people"
        problems.found.append(
            f"--clients is {study.clients:,}, but there are only {most:,} training {kind} to "
            "share; lower it"
        )
    encoding = Encoding.fit(dataset.table[list(inputs)], split.training) if inputs else None
    features = _features(dataset, encoding)
    classes = len(labels.classes) if labels else 2
    records = Records(features, torch.from_numpy(labels.codes if labels else units * 0))
    sample = records.take(np.resize(split.attacker, RECORDS), torch.device("cpu"))
    built = problems.attempt(_model, study, sample, classes, defenses)
    model, of_the_model = built or (None, [])
    cut = problems.attempt(cut_after, model, study.layer, study.setting == "split") if model else 0
    if problems.found or not (device and game and labels and partition and model and cut):
        raise problems.error()

    partitions = partition.assign(
        split.training, labels.codes, units, study.clients, numpy_rng(study.seed, "partition")
    )
    folds = deal(
        units[split.attacker], equal_sizes(len(split.attacker), 2), numpy_rng(study.seed, "folds")
    )
    scenario = Scenario(
        study=study.model_copy(update={"layer": layer_names(model)[cut - 1]}),
        command=command,
        dataset=dataset,
        records=records,
        labels=labels,
        inputs=inputs,
        encoding=encoding,
        units=units,
        split=split,
        partitions=partitions,
        iid=partition.is_iid,
        attacker_folds=folds,
        properties=properties,
        unscored=[],
        game=game,
        window=window,
        model=model,
        cut=cut,
        defenses=defenses,
        plan=_plan(study, game, model, cut_width(model, cut, features.shape[1:]), partitions),
        device=device,
    )
    scenario = _with_message_norm(_without_scarce_properties(scenario, problems))
    for spec, defense in defenses.items():
        problems.found += [
            f"--defense {spec}: {fault}" for fault in defense.problems(scenario.plan)
        ]
    problems.found += _window_problems(scenario)
    if problems.found or (problems := Problems(list(own_model.run_problems(scenario)))).found:
        raise problems.error()
    notices = (
        *dataset.notices,
        *_notices(study, dataset, labels, encoding, fitted),
        *of_the_model,
        *own_model.weak_attack_notices(scenario),
    )
    return replace(scenario, dataset=replace(dataset, notices=tuple(dict.fromkeys(notices))))


def _labels(dataset: Dataset, task: Sequence[str]) -> Labels:
    labels = encode_labels([binned(dataset, name) for name in task])
    if len(labels.classes) > max(MIN_UNITS, len(dataset) / 2) and dataset.readings:
        raise InputError(
            f"--task: {','.join(task)} has {len(labels.classes):,} values in {len(dataset):,} "
            "rows, too few of each to learn from; choose a coarser column"
        )
    return labels


def _notices(
    study: Study,
    dataset: Dataset,
    labels: Labels,
    encoding: Encoding | None,
    fitted: dict[str, int],
) -> Iterator[str]:
    for name in study.task or ():
        if blank := int(dataset.table[name].isna().sum()):
            yield f"{name} is missing in {blank:,} rows, which are kept as a class of their own"
    columns = encoding.columns if encoding else ()
    for name in restating(dataset.table[[column.name for column in columns]], labels.codes):
        yield (
            f"{name} restates the task's label, so the model needs nothing else and the result "
            f"will not be that of a real task; if it is not a real input, pass --drop {name}"
        )
    for column in columns:
        if isinstance(column, Category) and column.pooled:
            yield (
                f"{column.name} has many categories; the model gets the commonest "
                f"{len(column.categories) - 1}, and the rest as one"
            )
    if fitted:
        flags = " ".join(f"{flag(name)} {value}" for name, value in fitted.items())
        yield (
            f"{len(dataset):,} rows are few, so this runs with {flags}; the attacker has few rows "
            'too, so "not shown" says little'
        )


def _defense(spec: str, study: Study, dataset: Dataset) -> Defense:
    """Read it, and check the columns that it names."""
    defense = parse_defense(spec)
    own = Problems()
    secrets = own.each(partial(parse_secret, dataset=dataset, asked_by="hide"), defense.hidden)
    if not own.found:
        own.attempt(defense.groupings, partial(read_column, dataset))
    own.found += [
        f"{name} is the task's label; hide another attribute"
        for name, secret in secrets.items()
        if set(secret.columns) <= set(study.task or ())
    ]
    if own.found:
        raise InputError(f"--defense {spec}: {fault}" for fault in own.found)
    return defense


def _properties(
    study: Study, dataset: Dataset, game: Game | None, problems: Problems
) -> list[Property]:
    parse = parse_secret if isinstance(game, Record) else parse_property
    specs = study.sensitive or ()
    if not isinstance(game, Record):  # a batch's secret is yes or no, so each bin is asked about
        bins = dataset.bins
        specs = tuple(rule for s in specs for rule in (rules_for(s, bins[s]) if s in bins else [s]))
    parsed = problems.each(partial(parse, dataset=dataset), specs)
    for spec, secret in parsed.items():
        if set(secret.columns) <= set(study.task or ()):
            problems.found.append(
                f"--sensitive {spec} is the task's label, which leaks are measured beyond; "
                "choose another attribute"
            )
    return list({secret.rule: secret for secret in parsed.values()}.values())


def _inputs(study: Study, dataset: Dataset, problems: Problems) -> tuple[str, ...]:
    """The columns that the model is fed. Of images it gets the pixels, and no column."""
    kept = [name for name in study.drop if not dataset.was_dropped(name)]
    problems.each(partial(dataset.column, asked_by="--drop"), kept)
    if dataset.images is not None:
        return ()
    left_out = (*(study.task or ()), *study.drop, dataset.person)
    inputs = tuple(name for name in dataset.table.columns if name not in left_out)
    if not inputs:
        cause = "--drop leaves the model no input; keep at least one column"
        if not study.drop:
            cause = (
                f"{dataset.name} has no column that the model can take as input; see how it is "
                "read with `fedlpl data show`, and pass --images FOLDER if it labels images"
            )
        problems.found.append(cause)
        raise problems.error()
    return inputs


def _features(dataset: Dataset, encoding: Encoding | None) -> torch.Tensor:
    if encoding is None:
        return torch.from_numpy(np.require(dataset.images, requirements="W"))
    return torch.from_numpy(encoding.encode(dataset.table))


def _model(
    study: Study, sample: Records, classes: int, defenses: dict[str, Defense]
) -> tuple[nn.Sequential, list[str]]:
    """All defenses get the same model, so one that cannot have BatchNorm decides for all."""
    sent_alone = "--setting split" if study.setting == "split" else "--game record"
    private = [
        spec
        for spec, each in defenses.items()
        if each.poisson_batches or (each.is_private and study.share != "activations")
    ]
    apart = [f"--defense {' and '.join(private)}"] if private else []
    apart += [sent_alone] * (study.game == "record" and study.setting != "inference")
    assert study.model is not None
    seed = integer_seed(study.seed, "model")
    if own_model.is_own(study.model):
        released = "--share activations" if study.share == "activations" else None
        needs = Needs(classes, ", and ".join(apart) or None, released)
        return seeded(partial(own_model.own_model, study.model, sample, needs), seed)
    shape = tuple(sample.inputs.shape[1:])
    return seeded(partial(build_model, study.model, shape, classes, bool(apart)), seed), []


def _plan(
    study: Study, game: Game, model: nn.Sequential, width: int, partitions: list[Ints]
) -> Plan:
    weights = sum(parameter.numel() for parameter in model.parameters())
    rounds = defaults.rounds_of(study, None)
    turns = attendance_of(study).turns(rounds)
    if not turns.any():
        raise InputError("--drop-out leaves no client in any round; lower it, or raise --rounds")
    return Plan(
        share=study.share,
        clients=study.clients,
        rounds=rounds,
        mean_senders=int(turns.sum()) / rounds,
        most_turns=int(turns.max()),
        steps=study.local_steps or 1,
        batch_size=study.batch_size,
        fewest_rows=min(map(len, partitions)),
        message_size=width if study.share == "activations" else weights,
        game=game.name,
        split=study.setting == "split",
    )


def _with_message_norm(scenario: Scenario) -> Scenario:
    """Measured on the attacker's rows, and rounded so that no machine's last bits matter."""
    plan, cpu = scenario.plan, torch.device("cpu")
    if plan.share == "activations":  # nothing is sized by their noise
        return scenario
    network = Network(scenario.model, cpu)
    batch = scenario.records.take(scenario.split.attacker[: plan.batch_size], cpu)
    norm = float(network.gradient(network.loss(batch) / len(batch)).norm()) * plan.steps**0.5
    return replace(scenario, plan=replace(plan, message_norm=float(f"{norm:.2g}")))


def _without_scarce_properties(scenario: Scenario, problems: Problems) -> Scenario:
    study = scenario.study
    victims = [rows for c, rows in enumerate(scenario.partitions) if c != own_client(study)]
    folds = [scenario.split.attacker[fold] for fold in scenario.attacker_folds]
    unscored = [
        Unscored(attribute=about.attribute, property=about.rule, reason=reason)
        for about in scenario.properties
        if about.values == 2
        and (reason := shortage(about.holds, scenario.game, study.batch_size, victims, folds))
    ]
    scarce = {entry.property: entry.reason for entry in unscored}
    enough = [about for about in scenario.properties if about.rule not in scarce]
    if not enough:
        rows = len(scenario.dataset)
        few = f", or add rows: {rows} are very few" * (rows < _VERY_FEW_ROWS)
        problems.found += [f"--sensitive {rule}: {reason}{few}" for rule, reason in scarce.items()]
    return replace(scenario, properties=enough, unscored=unscored)


def _window_problems(scenario: Scenario) -> list[str]:
    if scenario.window is None:
        return []
    defenses, wanted = scenario.defenses.values(), len(scenario.properties)
    sums = scenario.study.observer != "server" or any(d.hides_single_messages for d in defenses)
    if sums and wanted > 1:
        return ["--window follows one property at a time in a sum; name one in --sensitive"]
    if len(scenario.schedule(poisson=False).watched) < max(wanted, 1):
        return ["--window needs a client for each property; change --clients or --sensitive"]
    return []


def _device(choice: str) -> torch.device:
    available = choice != "cpu" and torch.cuda.is_available()
    if choice == "cuda" and not available:
        raise InputError("--device cuda: PyTorch finds no GPU here; use --device cpu")
    return torch.device("cuda" if available else "cpu")
