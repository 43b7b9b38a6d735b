"""The model of a user's app, checked against its trace, and the part of it that is never sent."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.common.words import listed
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.app_losses import PositionLoss
from fedlpl.models.catalog import device_choice
from fedlpl.models.custom import RECORDS, in_one_piece, return_self_from_train, tried
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.stages import Ending, stages_of
from fedlpl.preparation.own_model import raw_module
from fedlpl.results.simulation import CurvePoint
from fedlpl.runtime.devices import CPU, device_here
from fedlpl.runtime.memory import tune_for_copies
from fedlpl.sources.app.calling import Called, Calling
from fedlpl.sources.app.data import (
    OwnRows,
    Rows,
    blaming,
    own_rows,
    own_training,
    read_rows,
    with_remedy,
)
from fedlpl.sources.app.rounds import Round, Rounds
from fedlpl.sources.app.run import AppRun
from fedlpl.sources.app.task import class_numbers, classes_at_positions, objective_of
from fedlpl.sources.app.watching import as_trained, watched
from fedlpl.training.surrogate import SurrogateClient

_LARGEST_LOSS = 1e30  # also stands for one that is not a number
_MAX_DRAWS, _MAX_DRAWN_VALUES = 200, 2**26  # of models built, for their local layers
_RECORDS_FOR_A_GRADIENT, _OUTPUTS_FOR_A_GRADIENT = 256, 2**26
_WATCHED_ROUNDS = 6
_MAX_NAMED = 4

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class AppModel:
    """`raw` is as the app has it. In `readable`, only what the clients send is a parameter.

    `local` are some starts for what the clients train and keep. `unseen` is never trained or sent.
    `doubt` says why its loss may not be the clients', and `label` what a leak must go beyond.
    """

    raw: nn.Module
    readable: nn.Sequential
    calling: Calling
    ending: Ending
    labels: int
    local: Sequence[Tensors]
    unseen: Sequence[str]
    device: torch.device
    doubt: str | None = None
    label: str | None = None

    @property
    def centers_unseen(self) -> bool:
        """Whether clients keep BatchNorm's statistics, and so hide each batch's mean."""
        return any(name.endswith("running_mean") for name in self.local[0])

    @property
    def frozen(self) -> list[str]:
        """The parameters of `raw` that neither a step nor a pass changes."""
        (stage,) = stages_of(self.readable)
        still = (name for name, x in self.raw.named_parameters() if not x.requires_grad)
        return [name for name in still if f"body.model.{name}" in stage.frozen]

    def outputs(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Return what the loss is taken on, from a copy of `raw`."""
        return self.ending(self.calling(model, inputs), len(inputs))

    def network(self, sent: Round, device: torch.device = CPU) -> Network:
        network = Network(self.readable, device)
        network.load(sent.weights, sent.statistics)
        network.draw_from(torch.Generator(device).manual_seed(0))
        return network

    def gradient(self, sent: Round, records: Records) -> Tensor:
        """Return the mean over some of these records."""
        most = min(_RECORDS_FOR_A_GRADIENT, _OUTPUTS_FOR_A_GRADIENT // records.loss.outputs_held())
        network, step = self.network(sent), max(1, len(records) // max(most, 1))
        some = records.subset(np.arange(0, len(records), step))
        return network.gradient(network.loss(some)) / len(some)

    def curve_point(self, sent: Round, records: Records) -> CurvePoint:
        """Score the model as it was sent out, which is as the round before left it."""
        accuracy, loss = self.network(sent, self.device).evaluate(records)
        number = max(sent.number - 1, 0)
        return CurvePoint(round=number, accuracy=accuracy, loss=min(_LARGEST_LOSS, loss))

    def assumptions(self) -> Iterator[str]:
        """Say what the attacker takes for the tensors that the server does not get."""
        if names := _layers(self.local[0]):
            start = "a fresh draw of --model" if len(self.local) > 1 else "where --model has them"
            yield (
                f"The clients keep {names} to themselves. The attacker assumes that each one "
                f"starts them from {start}, and goes on training its own."
            )
        if names := _layers(self.unseen):
            yield (
                f"The trace does not hold {names}. The attacker assumes that they are frozen, "
                "with the values that --model gives them."
            )
        if self.label:
            yield self.label


def open_model(given: AttackSettings, run: AppRun) -> tuple[OwnRows, AppModel, Rounds]:
    """Build the app's model, match the trace's arrays to it, and find its loss on `--data`."""
    rows, spec, faults = read_rows(given), given.model or "", []
    trial = np.arange(RECORDS) % len(rows.inputs)
    unlabeled = Records(rows.inputs[trial], torch.zeros(RECORDS, dtype=torch.int64))
    wanted, fewest = _usual_outputs(given, rows)
    # Its own defaults are tried first, since --data may lack some of the app's classes.
    tries = [(wanted, True), (wanted, False), *((x, False) for x in _last_widths(run) - {wanted})]
    for classes, as_it_is in tries:
        build = partial(_built, spec, rows.calling, unlabeled, classes, fewest, as_it_is)
        try:
            raw, calling, shape = build()
            tune_for_copies(sum(weight.nbytes for weight in raw.parameters()))
            rounds = Rounds(run, raw, _kept(raw, given.keep_local), given.sends)
            break
        except InputError as error:
            faults.append(error)
    else:
        raise faults[0]
    records = (own := own_rows(given, rows, shape)).records
    sample, highest, outputs = records.subset(trial), int(records.labels.max()), math.prod(shape)
    if records.targets is not None:
        calling = replace(calling, padding=0)
    elif highest < max(outputs, 2):
        outputs = max(outputs, 2)
    elif given.train:  # its loss needs no labels
        calling, outputs = replace(calling, padding=highest + 1 - outputs), highest + 1
    else:
        raise InputError(
            f"--data has the label {highest}, but the model tells {max(outputs, 2)} classes; "
            "number them from 0, as the app does, or for amounts add --objective regression. If "
            "the app's loss takes no labels, pass its training with --train"
        )
    # A buffer may be a constant that the app drew or set.
    sent = {name: torch.from_numpy(np.array(x)) for name, x in rounds.first_sent.items()}
    raw.load_state_dict(sent, strict=False)
    local = _prepare(raw, rounds)
    with blaming(f"--model {spec}"):
        readable, ending = _readable(raw, calling, rounds, sample, outputs)
    unseen = [name for name, _ in raw.named_parameters() if name not in (*sent, *local)]
    labels = outputs if records.targets is None else highest + 1
    draws = _draws(raw, [name for name in local if name not in sent], local, lambda: build()[0])
    heavy = MODALITIES[rows.dataset.modality].heavy
    device = device_here(device_choice(given.device, raw, records, heavy))
    model = AppModel(raw, readable, calling, ending, labels, draws, unseen, device)
    records = _past_padding(model, rounds.first, records)
    if given.train and records.targets is not None:
        training = own_training(given, rows)
        client = SurrogateClient(raw, training, rounds.shared, rounds.statistics, draws)
        errors = watched(client, calling, ending, records, rounds.spread(_WATCHED_ROUNDS))
        records, doubt = as_trained(records, errors)
        model = replace(model, doubt=doubt)
    own = replace(own, records=records)
    model = replace(model, label=own.label_in_words())
    rounds.weigh(model.gradient(rounds.first, records).double())
    if rounds.guessed:
        run.note(
            f"the arrays have no names, and were taken for {_layers(rounds.shared)} by their "
            "shapes; if they are other layers, name those that are not sent in --keep-local"
        )
    return own, model, rounds


def _usual_outputs(given: AttackSettings, rows: Rows) -> tuple[int, int]:
    """Return the classes or outputs that the targets suggest, and all of a record's outputs."""
    targets, count = rows.targets, rows.targets.shape[1]
    classes = classes_at_positions(targets, rows.texts) * (given.objective != "regression")
    if classes > 2:
        return classes, classes * count
    if classes and len(rows.target_shape) > 1:
        return classes, count
    with blaming(f"--data {given.data}"):
        if objective_of(targets, given.objective) == "classification":
            count = int(class_numbers(targets).max()) + 1
    return count, count


def _past_padding(model: AppModel, first: Round, records: Records) -> Records:
    """Leave the class that most records end in out of the loss, if the first updates do."""
    loss, targets = records.loss, records.targets
    if not isinstance(loss, PositionLoss) or targets is None or not loss.takes_softmax:
        return records
    if not 0 <= (padding := int(targets[:, -1].mode().values)) < loss.logits:
        return records
    weights = torch.ones(loss.logits) if loss.weights is None else loss.weights.clone()
    weights[padding] = 0
    usual = max(float(replace(loss, weights=weights).counted(targets).sum(dim=1).mean()), 1.0)
    without = replace(records, loss=replace(loss, weights=weights, usual=usual))
    real = first.updates.mean(dim=0)  # whose sign is not yet known
    plain, other = (
        abs(float(torch.cosine_similarity(model.gradient(first, each), real, dim=0)))
        for each in (records, without)
    )
    return without if other > plain else records


def _last_widths(run: AppRun) -> set[int]:
    """Return the length of each record's last array, which is mostly the number of classes."""
    records = (list(record.values()) for record in run.files[0].read()[0].values())
    return {len(arrays[-1]) for arrays in records if arrays and arrays[-1].ndim}


def _built(
    spec: str, calling: Calling, sample: Records, wanted: int, fewest: int, as_it_is: bool
) -> tuple[nn.Module, Calling, tuple[int, ...]]:
    """Return a new model, how to call it, and the shape of its outputs for one record."""
    doing = f"running it on inputs of shape {list(sample.inputs.shape)}"

    def run(records: Records) -> tuple[nn.Module, Calling, tuple[int, ...]]:
        return_self_from_train(model := copy.deepcopy(raw).float().cpu())
        fitted = calling.fitted(model.eval(), records.inputs, fewest)  # which builds lazy layers
        outputs = fitted(model, records.inputs.clone())
        # Some models put the positions of all records along their first axis.
        positions, left = divmod(len(outputs), len(records))
        if left or (positions > 1 and outputs.dim() > 2):
            raise InputError(
                f"its output for {len(records)} records has shape {list(outputs.shape)}; return "
                "one whose first axis is the batch"
            )
        return model, fitted, (*[positions] * (positions > 1), *outputs.shape[1:]) or (1,)

    with blaming(f"--model {spec}"):
        raw = raw_module(spec, tuple(sample.inputs.shape[1:]), wanted, as_it_is)
        try:
            return tried(doing, run, sample)
        except InputError as error:
            remedy = "give the app's model, and encode --data as the app does"
            raise InputError(with_remedy(fault, remedy) for fault in error.problems) from None


def _kept(model: nn.Module, layers: Sequence[str]) -> list[str]:
    norms = [n for n, x in model.named_modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    kept = []
    for layer in layers:
        starts = tuple(f"{x}." for x in (norms if layer.lower() == "batchnorm" else [layer]))
        if not (found := [name for name in model.state_dict() if f"{name}.".startswith(starts)]):
            raise InputError(
                f"--keep-local: the model has no layer {layer!r} with weights; choose from "
                f"{_layers(list(model.state_dict()), None)}"
            )
        kept += found
    return kept


def _prepare(model: nn.Module, rounds: Rounds) -> list[str]:
    """Freeze what comes back unchanged, and return the names of what clients train and keep."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
    for name, weight in model.named_parameters():
        if name in rounds.returned:
            weight.requires_grad_(name in rounds.shared)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    norms = (name for name, _ in model.named_buffers() if name.endswith(("_mean", "_var")))
    return [name for name in (*trained, *norms) if name not in rounds.returned]


def _readable(
    raw: nn.Module, calling: Calling, rounds: Rounds, sample: Records, outputs: int
) -> tuple[nn.Sequential, Ending]:
    twin = copy.deepcopy(raw)
    for name, weight in twin.named_parameters():
        weight.requires_grad_(name in rounds.shared)
    statistics = [f"model.{name}" for name in rounds.statistics]
    return in_one_piece(Called(twin, calling), sample, outputs, statistics)


def _draws(
    raw: nn.Module, drawn: list[str], local: list[str], build: Callable[[], nn.Module]
) -> list[Tensors]:
    """Return starts for the `local` tensors. Those never sent may be `drawn` at random."""

    def of(model: nn.Module, names: list[str]) -> Tensors:
        state = model.state_dict()
        return {name: state[name].clone() for name in names if name in state}

    first, size = of(raw, local), sum(x.numel() for x in raw.parameters())
    found = [first]
    for seed in range(max(2, min(_MAX_DRAWS, _MAX_DRAWN_VALUES // size)) if drawn else 0):
        fresh = of(seeded(build, seed), drawn)
        if all(torch.equal(fresh[name], first[name]) for name in fresh) and seed:
            break
        found.append(first | fresh)
    return found if len(found) > 2 else [first]


def _layers(names: Sequence[str] | Tensors, most: int | None = _MAX_NAMED) -> str:
    layers = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
    return listed([f"layer {x}" if x.isdecimal() else x for x in layers], most)
