"""Checks a user's module by running it, and makes a chain of stages of it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedlpl.common.words import listed
from fedlpl.errors import InputError
from fedlpl.models.network import Records
from fedlpl.models.random_layers import global_seed
from fedlpl.models.recurrence import keep_weights_in_place
from fedlpl.models.stages import (
    Ending,
    Stage,
    WithoutAutocast,
    chain,
    freeze_constants,
    predictions_in,
    unwrapped,
    uses_autocast,
    withheld,
)
from fedlpl.models.tracing import tracings
from fedlpl.models.trial_passes import SIZES, Pass, mark, mixes_records, one_pass, perturbed, same
from fedlpl.runtime.devices import full_precision

RECORDS = 12  # that the trials need
_listed = partial(listed, most=4)
# Steps of autograd after which probabilities are still probabilities.
_PASSING_ON = (
    *("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView", "Clone", "Alias", "ToCopy"),
    *("Select", "Slice", "Clamp"),
)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm

# Those of torch's layers that do something else in training.
_NORMS = nn.modules.batchnorm._NormBase
_DRAWING = nn.modules.dropout._DropoutNd, nn.RReLU
_WITH_DROPOUT = nn.MultiheadAttention, nn.RNNBase

T = TypeVar("T")


@dataclass(frozen=True)
class Needs:
    """What a study asks of a user's model.

    Attributes:
        classes: How many outputs it must have.
        apart_in_training: The flags, if any, under which no record may depend on its batch.
        apart_in_prediction: The same, for the trained model.
        every_layer_training: Whether frozen layers train too, as in a run of an earlier release.
    """

    classes: int
    apart_in_training: str | None = None
    apart_in_prediction: str | None = None
    every_layer_training: bool = False


@full_precision()
def adopt(given: nn.Module, sample: Records, needs: Needs) -> tuple[nn.Sequential, list[str]]:
    """Return a checked copy as a chain of stages, and what the user should hear of it.

    Raises one InputError with every fault.
    """
    module, inputs = _copy_of(given), sample.inputs[: SIZES[0]].contiguous()
    try:
        if needs.every_layer_training:
            module.train()
        woken = [] if needs.every_layer_training else keep_frozen(module, inputs)
    except Exception as error:
        raise InputError(failure("its train()", error)) from error
    autocasts = uses_autocast(module, inputs)
    faults = list(_batch_norm_faults(module, needs))
    with WithoutAutocast() if autocasts else nullcontext():
        try:
            ending = _ending_of(module, sample, needs.classes)
            check = partial(_checked, module, needs, bool(faults))
            trained, draws, mixes = tried("a trial step", check, sample)
        except InputError as error:
            raise InputError([*error.problems, *faults]) from None
        if faults:
            raise InputError(faults)
        source, stages = tried("a trial step", partial(_cut, module), sample)

    named = dict(source.named_parameters())
    frozen = [name for name, weight in named.items() if not weight.requires_grad]
    unused = [name for name in named if name not in (*frozen, *trained.gradients)]
    model = chain(stages, ending, draws, autocasts).train()
    freeze_constants(model, [x for name, x in source.named_buffers() if name in trained.changed])
    tried("a trial step", partial(mark, model, mixes=mixes), sample)
    notices = []
    if frozen:
        notices.append(f"the model's frozen parameters are not trained or sent: {_listed(frozen)}")
    if resting := kept_in_eval(module):
        notices.append(
            f"the model has {_listed(resting)} in eval mode, which is kept while clients train; "
            "call train() on any layer that should not be frozen"
        )
    if woken:
        notices.append(
            f"the whole model came in eval mode, and clients train with {_listed(woken)} in "
            "training mode; to freeze a layer, call train() on the model and then eval() on it"
        )
    if autocasts:
        notices.append(
            "the model asks for autocast or half precision, and is trained and attacked in 32-bit "
            "floats"
        )
    if unused:
        notices.append(f"the model's output did not depend on {_listed(unused)} in a trial")
    if ending.in_training:
        notices.append("the model gives probabilities, so the loss is taken on their logarithms")
    return model, notices


@full_precision()
def in_one_piece(
    given: nn.Module, sample: Records, classes: int, statistics: Sequence[str]
) -> tuple[nn.Sequential, Ending]:
    """Return a copy for reading an app's updates, with its tensors in their order."""
    module = _copy_of(given).train()
    autocasts = uses_autocast(module, sample.inputs[: SIZES[0]].contiguous())

    def habits(records: Records) -> tuple[Pass, bool]:
        probe, inputs = perturbed(module), records.inputs.contiguous()
        return one_pass(probe, inputs), mixes_records(probe, inputs, training=True)

    with WithoutAutocast() if autocasts else nullcontext():
        ending = _ending_of(module, sample, classes)
        trial, mixes = tried("a trial step", habits, sample)
    model = chain({"model": (stage := Stage(module))}, ending, trial.draws, autocasts).train()
    freeze_constants(model, [module.get_buffer(name) for name in statistics])
    stage.frozen -= {f"body.{name}" for name in trial.changed}  # as an averaged teacher's are
    tried("a trial step", partial(mark, model, mixes=mixes), sample)
    return model, ending


def _copy_of(given: nn.Module) -> nn.Module:
    """Return a copy in 32-bit floats on the CPU."""
    try:
        module = copy.deepcopy(given).cpu().float()
    except Exception as error:
        raise InputError(failure("copying it, as each client must,", error)) from error
    keep_weights_in_place(module)
    return_self_from_train(module)
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
    return module


def _ending_of(module: nn.Module, sample: Records, classes: int) -> Ending:
    """Return how to read its output. This also builds its lazy layers."""
    of_classes = sample.loss.takes_softmax

    def outputs(size: int, training: bool, in_place: bool = False) -> object:
        def run(records: Records) -> object:
            running = (module if in_place else copy.deepcopy(module)).train(training)
            with torch.set_grad_enabled(size > 1), global_seed(0) if training else nullcontext():
                inputs = records.inputs[:size].clone(memory_format=torch.contiguous_format)
                return predictions_in(running(inputs))

        shape = [size, *sample.inputs.shape[1:]]
        return tried(f"running it on a float32 batch of shape {shape}", run, sample)

    lazy = any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values()))
    predicted = _gives_probabilities(outputs(SIZES[0], False, lazy), SIZES[0], classes, of_classes)
    outputs(1, False)
    trained = _gives_probabilities(outputs(SIZES[0], True), SIZES[0], classes, of_classes)
    module.train()
    return Ending(trained, predicted, of_classes)


def _checked(
    module: nn.Module, needs: Needs, known: bool, sample: Records
) -> tuple[Pass, bool, bool]:
    """Return a pass in training, whether the module draws, and whether it mixes records.

    Raises InputError with its faults, but for BatchNorm's if those are `known`.
    """
    probe, inputs = perturbed(module), sample.inputs.contiguous()
    trained, predicted = one_pass(probe, inputs), one_pass(probe, inputs, training=False)
    mixes = mixes_records(probe, inputs, training=True)
    faults = list(_state_faults(probe, inputs, trained, needs, known))
    faults += _mixing_faults(probe, inputs, mixes and not (known or faults), needs)
    if faults:
        raise InputError(faults)
    return trained, trained.draws or predicted.draws, mixes


def _gives_probabilities(outputs: object, records: int, classes: int, of_classes: bool) -> bool:
    """Say whether the outputs are probabilities. Raises InputError if not the task's."""
    output = "logit for each of the task's classes" if of_classes else "for each column of --task"
    wanted = f"[batch, {classes}], one {output}"
    if not isinstance(outputs, Tensor):
        raise InputError(
            f"it returns a {type(outputs).__name__} with no `logits`; return one tensor of {wanted}"
        )
    shape = [size for size in outputs.shape[1:] if size != 1]
    one_will_do = classes == (2 if of_classes else 1)  # one logit can serve two classes
    fits = shape == [classes] or (one_will_do and not shape)
    if outputs.shape[:1] != (records,) or not fits:
        raise InputError(
            f"its output for {records} records has shape {list(outputs.shape)}; make it {wanted}"
        )
    if not outputs.isfinite().all():
        raise InputError("its output is not finite on the first records; fix the model")
    if (last := outputs.grad_fn) is None:
        raise InputError(
            "its output depends on no trainable parameter; unfreeze some, and return logits that "
            "are not detached or rounded"
        )
    while last.name().startswith(_PASSING_ON) and (before := last.next_functions[0][0]):
        last = before
    return last.name().startswith(("Softmax", "Sigmoid"))


def _batch_norm_faults(module: nn.Module, needs: Needs) -> Iterator[str]:
    names = [
        name for name, x in module.named_modules() if isinstance(x, _BATCH_NORM) and x.training
    ]
    if names and needs.apart_in_training:
        yield (
            f"BatchNorm ({_listed(names)}) ties each record to its batch, and its statistics are "
            f"sent unprotected; use GroupNorm or LayerNorm, freeze it with eval(), or avoid "
            f"{needs.apart_in_training}"
        )


def _state_faults(
    probe: nn.Module, inputs: Tensor, trial: Pass, needs: Needs, known: bool
) -> Iterator[str]:
    weights = dict(probe.named_parameters())
    if altered := [name for name in trial.changed if name in weights]:
        yield f"its forward pass alters {_listed(altered)}, as max_norm does; remove that"
    if replaced := [name for name in trial.replaced if probe.get_buffer(name).is_floating_point()]:
        yield f"its forward pass replaces the buffer {_listed(replaced)}; update it in place"
    elif not same(trial, one_pass(probe, inputs)):
        yield (
            "two passes from the same weights and seed differ, so clients could not repeat it; "
            "draw random numbers from torch alone, and keep state only in floating-point buffers "
            "(for BatchNorm, set a momentum)"
        )
    sent = [
        name
        for name, value in trial.changed.items()
        if value.is_floating_point()
        and name not in weights
        and not (known and isinstance(probe.get_submodule(name.rpartition(".")[0]), _BATCH_NORM))
    ]
    if sent and needs.apart_in_training:
        yield (
            f"training updates the buffer {_listed(sent)}, which is sent unprotected; remove it, "
            f"or avoid {needs.apart_in_training}"
        )


def _mixing_faults(probe: nn.Module, inputs: Tensor, mixes: bool, needs: Needs) -> Iterator[str]:
    fault = "a record's output depends on the others in its batch; keep records apart, or avoid"
    if mixes and needs.apart_in_training:
        yield f"{fault} {needs.apart_in_training}"
    elif needs.apart_in_prediction and mixes_records(probe, inputs, training=False):
        yield f"{fault} {needs.apart_in_prediction}"


def _cut(module: nn.Module, sample: Records) -> tuple[nn.Module, dict[str, Stage]]:
    """The finest stages that do just what the module does, and the copy whose layers they hold."""
    inputs = sample.inputs.contiguous()
    probe, batch = perturbed(module), inputs[: SIZES[1]]
    passes = ((True, 0), (True, 1), (False, 0))
    expected = [one_pass(probe, inputs, training, seed) for training, seed in passes]
    for clone, stages in tracings(module, batch):
        both = perturbed(nn.ModuleList([clone, nn.Sequential(*stages.values())]))
        assert isinstance(both, nn.ModuleList)
        staged = (one_pass(both[0], inputs, mode, seed, both[1]) for mode, seed in passes)
        try:
            if all(map(same, staged, expected)):
                return clone, stages
        except Exception:  # the trace fixed something that varies, such as the batch's size
            continue
    return module, {"model": Stage(module)}


def return_self_from_train(module: nn.Module) -> None:
    """Have its `train` and `eval` return it, which many who override `train` forget."""
    if type(module).train is not nn.Module.train:
        module.train = partial(_train, module)  # type: ignore[method-assign]


def keep_frozen(module: nn.Module, inputs: Tensor) -> list[str]:
    """Put it in training mode but for its frozen layers, and keep those in eval mode from now on.

    A layer is frozen if it was handed over in eval mode, or the model's own `train` or `forward`
    puts it so. Return the names of the layers that were in eval mode and now train, where that
    changes what they do.
    """
    layers = dict(module.named_modules())
    resting = {name for name, layer in layers.items() if not layer.training}
    frozen = resting if module.training else _inside_frozen_blocks(module) & resting
    trial = copy.deepcopy(module).train()
    with suppress(Exception), global_seed(0):  # which the later trials report
        trial(inputs.clone())
    frozen = frozen | {name for name, layer in trial.named_modules() if not layer.training}
    for name in frozen & layers.keys():
        layers[name].train = partial(_train, layers[name], frozen=True)
    module.train()
    return [n for n, layer in layers.items() if n in resting - frozen and _follows_mode(layer)]


def kept_in_eval(module: nn.Module) -> list[str]:
    """Name the layers of a model in training mode that would act otherwise if they followed it."""
    return [name for name, x in module.named_modules() if not x.training and _follows_mode(x)]


def _inside_frozen_blocks(module: nn.Module) -> set[str]:
    """Name what lies in any block that has weights, and none that train.

    In a model that is all in eval mode, as `from_pretrained` leaves it, only that shows freezing.
    """
    return {
        name
        for path, block in module.named_modules()
        if {weight.requires_grad for weight in block.parameters()} == {False}
        for name, _ in block.named_modules(prefix=path)
    }


def _train(layer: nn.Module, mode: bool = True, frozen: bool = False) -> nn.Module:
    type(layer).train(layer, mode)
    if frozen:
        layer.training = False
    return layer


def _follows_mode(layer: nn.Module) -> bool:
    if isinstance(layer, _NORMS):
        return layer.track_running_stats
    if isinstance(layer, _WITH_DROPOUT):
        return layer.dropout > 0
    return isinstance(layer, _DRAWING) and getattr(layer, "p", 1) > 0


def failure(doing: str, error: BaseException) -> str:
    """Return the fault, for an error from code that was given no records."""
    reason = " ".join(str(error).split())[:300]
    return f"{doing} raised {type(error).__name__} ({reason}); fix the model"


def tried(doing: str, step: Callable[[Records], T], records: Records) -> T:
    """Return `step(records)`, or raise an InputError.

    That quotes the step's error only if made-up records give the very same words.
    """
    try:
        return step(records)
    except InputError:
        raise
    except Exception as raised:
        error = unwrapped(raised)
        if _complaint(step, _made_up(records)) == str(error):
            raise InputError(failure(doing, error)) from None
        raise InputError(withheld(doing, error)) from None


def _complaint(step: Callable[[Records], object], records: Records) -> str | None:
    try:
        step(records)
    except Exception as error:
        return str(unwrapped(error))
    return None


def _made_up(records: Records) -> Records:
    generator = torch.Generator().manual_seed(0)
    blank = {name: torch.zeros_like(tensor) for name, tensor in records.tensors().items()}
    if records.inputs.is_floating_point():
        blank["inputs"].normal_(generator=generator)
    else:
        blank["inputs"] += 1  # a token, where 0 is mostly padding
    return replace(records, **blank)  # type: ignore[arg-type]
