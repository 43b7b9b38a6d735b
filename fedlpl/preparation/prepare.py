"""Checks a study against its data and this machine, and lays it out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fedlpl.config.optimizers import parse_optimizer, parse_strategy
from fedlpl.config.study import Study
from fedlpl.core import Game
from fedlpl.data.bins import parse_bins, with_public_cuts
from fedlpl.data.dataset import Dataset
from fedlpl.data.partition import parse_partition, partitioned, sites_in, with_implied
from fedlpl.data.people import labeled_by_person, units_of, with_enough_records
from fedlpl.data.properties import parse_secret
from fedlpl.data.split import Split, deal, equal_sizes, split_rows
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import joined, parse_defense
from fedlpl.errors import DefenseError, InputError
from fedlpl.federation.data import FederatedData
from fedlpl.games.whole_run import Probes
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.catalog import build_model, cut_after, cut_width, layer_names
from fedlpl.models.custom import RECORDS, Needs
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.pretrained import is_pretrained, pretrained
from fedlpl.models.pretrained_images import pretrained_for_images
from fedlpl.models.stages import freeze_batch_norm
from fedlpl.preparation import defaults, own_model
from fedlpl.preparation.conflicts import conflicts, parse_window
from fedlpl.preparation.local_layers import local_layers
from fedlpl.preparation.migration import as_encoded_then
from fedlpl.preparation.notices import data_notices, game_notices
from fedlpl.preparation.people import with_people
from fedlpl.preparation.prepared import PreparedStudy, of_clients, on_clients, read_column
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.reading import dataset_of
from fedlpl.preparation.secrets import kind_of, parse_game, read_secrets, with_game, with_probes
from fedlpl.preparation.task import labels_of, records_of, with_rules, with_target_bins
from fedlpl.runtime.devices import device_here
from fedlpl.runtime.hangs import watched
from fedlpl.runtime.randomness import integer_seed, numpy_rng
from fedlpl.storage.output import folder_problems
from fedlpl.training.recipe import LocalLayers


class StartingModel(NamedTuple):
    """A study's untrained model, as `PreparedStudy` holds it, and what the user should hear."""

    model: nn.Sequential
    cut: int
    local: LocalLayers | None
    notices: list[str]


def prepare(
    study: Study, known_problems: Sequence[str] = (), dataset: Dataset | None = None
) -> PreparedStudy:
    """Return the study laid out, or raise all its faults. `dataset` stands in for its own."""
    with watched(study.timeout, InputError):
        return _prepare(study, Problems(known_problems), dataset)


def _prepare(study: Study, problems: Problems, dataset: Dataset | None) -> PreparedStudy:
    command = study.command()
    if dataset is None:
        dataset = problems.attempt(dataset_of, study)
    if dataset is not None:
        dataset = problems.attempt(with_enough_records, dataset, study.min_records)
    if dataset is not None and (dataset := problems.attempt(partitioned, dataset, study)):
        study = problems.attempt(with_implied, study, dataset) or study
    partition = None if dataset is None else problems.attempt(parse_partition, study, dataset)
    of_all_sites = study.model_copy(update=defaults.for_sites(study, partition, slice(None)))
    problems.add([*folder_problems(study.out, study.force), *conflicts(of_all_sites)])
    problems.attempt(device_here, study.device, not study.ray_address)
    game = problems.attempt(parse_game, study)
    problems.attempt(parse_optimizer, study.optimizer)
    problems.attempt(parse_strategy, study.strategy)
    rounds = defaults.rounds_of(study, dataset)
    window = problems.attempt(parse_window, study.window, rounds) if study.window else None
    if study.span > rounds:
        problems.add([f"--span is more than the {rounds} rounds; lower it"])
    filled = None if dataset is None else problems.attempt(defaults.with_defaults, study, dataset)
    if dataset is None or filled is None:
        problems.each(parse_defense, joined(study.defense or ()))
        raise problems.error()

    study = filled
    if (dataset := problems.attempt(with_rules, dataset, study.task or ())) is None:
        raise problems.error()
    in_play = (*(study.task or ()), *(study.sensitive or ()))
    dataset = replace(
        dataset, bins=problems.attempt(parse_bins, study.bins, dataset, in_play) or {}
    )
    study = study.model_copy(update={"defense": joined(study.defense or ())})
    defenses = problems.each(partial(_defense, study=study, dataset=dataset), study.defense)
    task = problems.each(partial(dataset.column, asked_by="--task"), study.task)
    if study.label_by == "person" and task:
        dataset = problems.attempt(labeled_by_person, dataset, list(task)) or dataset
    dataset = (checked := problems.attempt(with_target_bins, dataset, study, list(task))) or dataset
    properties = read_secrets(study, dataset, game or Game(), problems)
    inputs = _inputs(study, dataset, problems)
    named = [*task, *(column for about in properties for column in about.columns)]
    units = problems.attempt(units_of, dataset, study.split_by, named)
    split = None
    if units is not None:
        split = problems.attempt(split_rows, units, numpy_rng(study.seed, "split"))
        if split is not None:
            cut_task = problems.attempt(with_public_cuts, dataset, task, study, split.attacker)
            dataset = cut_task or dataset
    labels = None
    if task and checked:
        labels = problems.attempt(labels_of, dataset, list(task), study.examples)
    if units is None or split is None:
        raise problems.error()
    study = study.model_copy(update=defaults.for_sites(study, partition, split.training))
    if study.clients < of_all_sites.clients:  # some site's rows were all set aside
        problems.add(set(conflicts(study)) - set(conflicts(of_all_sites)))
    most = len(np.unique(units[split.training]))
    fitted = defaults.for_few_rows(study, len(split.training), most) if dataset.readings else {}
    study = study.model_copy(update=fitted)
    if game and fitted:
        game = problems.attempt(parse_game, study)
    if study.clients > most:
        kind = "rows" if most == len(split.training) else "people"
        problems.add(
            [
                f"--clients is {study.clients:,}, but there are only {most:,} training {kind} to "
                "share; lower it"
            ]
        )
    modality = MODALITIES[dataset.modality]
    if (encoded := problems.attempt(modality.encoded, dataset, inputs, split, study)) is None:
        raise problems.error()
    features, encoding = encoded
    records, classes = Records(features, torch.from_numpy(units * 0)), 2
    if labels and len(task) == len(study.task or ()):
        records = records_of(features, labels, dataset, study, split.attacker)
        classes = len(labels.classes)
    data = None
    if labels and partition and not problems.found:
        rng = numpy_rng(study.seed, "partition")
        sharing_out = split.training, labels.codes, units, study.clients, rng
        halves = equal_sizes(len(split.attacker), 2)
        data = FederatedData(
            dataset=dataset,
            records=records,
            labels=labels,
            inputs=inputs,
            encoding=encoding,
            units=units,
            split=split,
            partitions=problems.attempt(partition.assign, *sharing_out) or [],
            attacker_folds=deal(units[split.attacker], halves, numpy_rng(study.seed, "folds")),
            task=study.task or (),
            iid=partition.is_iid,
            shared_by=partition.column,
            strata=partition.strata,
            sites=sites_in(dataset, study),
            shows_records=shows_records(study, dataset),
        )
        data = as_encoded_then(data, study)
        records, classes = data.records, data.classes
    tokens = modality.vocabulary_size(encoding)
    built = starting_model(study, records, classes, split, tokens, defenses, problems)
    if problems.found or not (game and data and built):
        raise problems.error()

    dataset, partitions, (model, cut, local, of_the_model) = data.dataset, data.partitions, built
    plan = plan_of(study, game, model, cut, data)
    if data.people is not None or study.group == "none":
        plan = with_people(plan, units if data.people is None else data.people, partitions)
    study = study.model_copy(update={"layer": layer_names(model)[cut - 1]})
    prepared = PreparedStudy(study, command, data, model, cut, local, defenses, plan, game)
    prepared = with_game(prepared, properties, window, problems)
    of_the_run = read_secrets(study, dataset, Probes(), Problems()) if study.probes else []
    prepared = with_probes(prepared, of_the_run, problems)
    for spec, defense in defenses.items():
        faults = defense.problems(prepared.plan) or _selection_faults(prepared, spec)
        problems.add((f"--defense {spec}: {fault}" for fault in faults), DefenseError)
    if problems.found or (problems := Problems(own_model.run_problems(prepared))).found:
        raise problems.error()
    notices = (
        *dataset.notices,
        *modality.notices(dataset, data.encoding),
        *data_notices(study, dataset, data.labels, data.encoding, fitted),
        *of_the_model,
        *game_notices(prepared),
    )
    return prepared.with_data(dataset=replace(dataset, notices=tuple(dict.fromkeys(notices))))


def shows_records(study: Study, dataset: Dataset) -> bool:
    """Say whether a result may tell of single rows. Our own public sets are nobody's secret."""
    return study.examples or (study.data == dataset.name and not dataset.readings)


def starting_model(
    study: Study,
    records: Records,
    classes: int,
    split: Split,
    tokens: int | None,
    defenses: dict[str, Chain],
    problems: Problems,
) -> StartingModel | None:
    """Build the study's model for these records, or add to the `problems`."""
    sample = records.take(np.resize(split.attacker, RECORDS), torch.device("cpu"))
    outputs = classes if records.targets is None else records.targets.shape[1]
    images = records.inputs.dtype == torch.uint8
    built = problems.attempt(_model, study, sample, outputs, defenses, tokens, images)
    if built is None:
        return None
    model, notices = built
    if not (cut := problems.attempt(cut_after, model, study.layer, study.sharing.split)):
        return None
    return StartingModel(model, cut, problems.attempt(local_layers, model, cut, study), notices)


def _defense(spec: str, study: Study, dataset: Dataset) -> Chain:
    """Read it, and check the columns that it names."""
    defense = parse_defense(spec)
    own = Problems()
    secrets = own.each(partial(parse_secret, dataset=dataset, asked_by="hide"), defense.hidden)
    if not own.found:
        own.attempt(defense.groupings, partial(read_column, dataset))
    own.add(
        f"{name} is the task's label; hide another attribute"
        for name, secret in secrets.items()
        if set(secret.columns) <= set(study.task or ())
    )
    if own.found:
        raise DefenseError(f"--defense {spec}: {fault}" for fault in own.found)
    return defense


def _selection_faults(prepared: PreparedStudy, spec: str) -> list[str]:
    """Say why the clients and records that a defense lets train do not suit the study."""
    try:
        if (left := prepared.under(spec)) is prepared:
            return []
    except InputError as error:
        return error.problems
    game, truth, out = left.game, left.truth, len(left.data.stayed_out)
    if faults := left.defenses[spec].problems(left.plan):
        return [f"with {out:,} of the sites short of their quota, {fault}" for fault in faults]
    return [
        f"the records that it keeps are too few for {about.rule}, so raise records; of those, {why}"
        for about in game.secrets
        if (why := game.shortage(truth, about.holds))
    ] or [*game.problems(truth, left.plan, left.observer)]


def _inputs(study: Study, dataset: Dataset, problems: Problems) -> tuple[str, ...]:
    """Return the columns that the model is fed."""
    kept = [name for name in study.drop if not dataset.was_dropped(name)]
    problems.each(partial(dataset.column, asked_by="--drop"), kept)
    never = dataset.person, dataset.site
    left_out = (*dataset.sources(study.task or ()), *dataset.rules, *study.drop, *never)
    if (inputs := MODALITIES[dataset.modality].inputs(dataset, left_out)) == ():
        cause = "--drop leaves the model no input; keep at least one column"
        if not study.drop:
            cause = (
                f"{dataset.name} has no column that the model can take as input; see how it is "
                "read with `fedlpl data show`, and pass --images FOLDER if it labels images, or "
                "--text COLUMN if it holds texts"
            )
        problems.add([cause])
        raise problems.error()
    return inputs or ()


def _model(
    study: Study,
    sample: Records,
    classes: int,
    defenses: dict[str, Chain],
    tokens: int | None,
    images: bool,
) -> tuple[nn.Sequential, list[str]]:
    """All defenses get the same model, so one that cannot have BatchNorm decides for all."""
    sharing = study.sharing
    private = [
        spec
        for spec, each in defenses.items()
        if each.on_gradient or (any(x.is_private for x in each.links) and not sharing.activations)
    ]
    apart = [f"--defense {' and '.join(private)}"] if private else []
    if sharing.split:
        apart.append(f"--setting {study.setting}")
    elif kind_of(study).per_record and not sharing.activations:
        apart.append(f"--game {study.game}")
    assert study.model is not None
    frozen, seed = study.batch_norm == "eval", integer_seed(study.seed, "model")
    released = f"--share {study.share}" if sharing.activations else None
    needs = Needs(
        classes, ", and ".join(apart) or None, released, every_layer_training=study.is_earlier
    )
    if is_pretrained(study.model) and images:
        if study.lora:
            raise InputError("--lora is for texts, and the data is images; leave the flag out")
        return seeded(partial(pretrained_for_images, study.model, sample, needs, frozen), seed)
    if is_pretrained(study.model):
        if tokens is None:
            raise InputError(
                f"--model {study.model} takes texts or images; name the texts' column with --text"
            )
        if frozen:
            raise InputError("--batch-norm eval is for images, not texts; leave the flag out")
        return seeded(partial(pretrained, study.model, classes, study.lora), seed)
    if own_model.is_own(study.model):
        if frozen:
            raise InputError(
                "--batch-norm eval is not for a model of your own; call eval() on its BatchNorm"
            )
        return seeded(partial(own_model.own_model, study.model, sample, needs, tokens), seed)
    shape = tuple(sample.inputs.shape[1:])
    model = seeded(partial(build_model, study.model, shape, classes, bool(apart), tokens), seed)
    if frozen and not freeze_batch_norm(model):
        under = f" under {apart[0]}" if apart else ""
        raise InputError(
            f"--batch-norm eval needs an image model with BatchNorm, and {study.model} has none"
            f"{under}; leave the flag out"
        )
    return model, []


def plan_of(study: Study, game: Game, model: nn.Sequential, cut: int, data: FederatedData) -> Plan:
    """Return the public facts of a study's run, but for how its people's records lie."""
    width, partitions = cut_width(model, cut, data.records.blank), data.partitions
    weights = sum(parameter.numel() for parameter in model.parameters())
    rounds = defaults.rounds_of(study, None)
    plan = Plan(
        **of_clients(study, rounds, partitions),
        sharing=study.sharing,
        rounds=rounds,
        batch_size=study.batch_size,
        message_size=width if study.sharing.activations else weights,
        width=width,
        weights=weights,
        tensors=tuple(parameter.numel() for parameter in model.parameters()),
        game=game.name,
        per_record=game.per_record,
        by_sender=game.per_record or game.whole_run,
        epochs=study.local_epochs,
        optimizer=on_clients(study),
        by_size=study.weighting == "size",
        drop_out=study.drop_out or 0.0,
        dishonest=int(study.own_client is not None),
    )
    return _with_message_norm(plan, model, data)


def _with_message_norm(plan: Plan, model: nn.Sequential, data: FederatedData) -> Plan:
    """Measured on the attacker's rows, and rounded so that no machine's last bits matter."""
    if plan.sharing.activations:  # nothing is sized by their noise
        return plan
    network = Network(model, cpu := torch.device("cpu"))
    network.draw_from(torch.Generator().manual_seed(0))
    batch = data.records.take(data.split.attacker[: plan.batch_size], cpu)
    norm = float(network.gradient(network.loss(batch) / len(batch)).norm()) * plan.steps**0.5
    return replace(plan, message_norm=float(f"{norm:.2g}"))
