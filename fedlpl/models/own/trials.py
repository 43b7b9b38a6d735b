"""Checks a user's module by running it, and makes a chain of stages of it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedlpl.common.words import listed
from fedlpl.errors import InputError
from fedlpl.models.network import Records
from fedlpl.models.own import cuts
from fedlpl.models.own.marks import mark
from fedlpl.models.own.passes import SIZES, Pass, mixes_records, one_pass, perturbed, same
from fedlpl.models.random_layers import global_seed
from fedlpl.models.recurrence import keep_weights_in_place
from fedlpl.models.stages import Ending, Stage, chain, freeze_constants
from fedlpl.runtime.precision import full_precision

RECORDS = 12  # that the trials need
_listed = partial(listed, most=4)
# Steps of autograd after which probabilities are still probabilities.
_PASSING_ON = (
    *("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView", "Clone", "Alias", "ToCopy"),
    *("Select", "Slice", "Clamp"),
)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm


@dataclass(frozen=True)
class Needs:
    """How many outputs it must have, and the flags, if any, that keep records apart."""

    classes: int
    apart_in_training: str | None = None
    apart_in_prediction: str | None = None


@full_precision()
def adopt(given: nn.Module, sample: Records, needs: Needs) -> tuple[nn.Sequential, list[str]]:
    """A checked copy, and what the user should hear of. Raises one InputError with every fault."""
    inputs = sample.inputs.contiguous()
    faults = list(_batch_norm_faults(given, needs))
    try:
        module, ending = _started(given, inputs, needs.classes, sample.loss.of_classes)
        probe = perturbed(module)
        trained, predicted = one_pass(probe, inputs), one_pass(probe, inputs, training=False)
        mixes = mixes_records(probe, inputs, training=True)
        faults += _state_faults(probe, inputs, trained, needs, known=bool(faults))
        faults += _mixing_faults(probe, inputs, mixes and not faults, needs)
    except InputError as error:
        raise InputError([*error.problems, *faults]) from None
    except Exception as error:
        raise InputError([failure("a trial step", error), *faults]) from error
    if faults:
        raise InputError(faults)

    source, stages = _cut(module, inputs)
    named = dict(source.named_parameters())
    frozen = [name for name, weight in named.items() if not weight.requires_grad]
    unused = [name for name in named if name not in (*frozen, *trained.gradients)]
    model = chain(stages, ending, trained.draws or predicted.draws).train()
    freeze_constants(model, [x for name, x in source.named_buffers() if name in trained.changed])
    try:
        mark(model, sample, mixes)
    except Exception as error:
        raise InputError(failure("a trial step", error)) from error
    notices = []
    if frozen:
        notices.append(f"the model's frozen parameters are not trained or sent: {_listed(frozen)}")
    if unused:
        notices.append(f"the model's output did not depend on {_listed(unused)} in a trial")
    if ending.in_training:
        notices.append("the model gives probabilities, so the loss is taken on their logarithms")
    return model, notices


@full_precision()
def in_one_piece(
    given: nn.Module, sample: Records, classes: int, statistics: Sequence[str]
) -> tuple[nn.Sequential, Ending]:
    """A copy for reading another system's updates, with its tensors in their order."""
    inputs = sample.inputs.contiguous()
    module, ending = _started(given, inputs, classes, sample.loss.of_classes)
    probe = perturbed(module)
    model = chain({"model": Stage(module)}, ending, one_pass(probe, inputs).draws).train()
    freeze_constants(model, [module.get_buffer(name) for name in statistics])
    mark(model, sample, mixes_records(probe, inputs, training=True))
    return model, ending


def failure(doing: str, error: BaseException) -> str:
    reason = " ".join(str(error).split())[:300]
    return f"{doing} raised {type(error).__name__} ({reason}); fix the model"


def _started(
    given: nn.Module, inputs: Tensor, classes: int, of_classes: bool
) -> tuple[nn.Module, Ending]:
    """A copy in 32-bit floats, with lazy layers built, and how to read its output."""
    try:
        module = copy.deepcopy(given).cpu().float().train()
    except Exception as error:
        raise InputError(failure("copying it, as each client must,", error)) from error
    keep_weights_in_place(module)
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
    lazy = any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values()))
    for batch in (inputs[: SIZES[0]], inputs[:1]):
        try:
            with torch.set_grad_enabled(len(batch) > 1):
                outputs = (module if lazy else copy.deepcopy(module)).eval()(batch.clone())
        except Exception as error:
            doing = f"running it on a float32 batch of shape {list(batch.shape)}"
            raise InputError(failure(doing, error)) from error
        if len(batch) > 1:
            predicted = _gives_probabilities(outputs, len(batch), classes, of_classes)
    with global_seed(0):
        outputs = copy.deepcopy(module).train()(inputs[: SIZES[0]].clone())
    trained = _gives_probabilities(outputs, SIZES[0], classes, of_classes)
    return module.train(), Ending(trained, predicted, of_classes)


def _gives_probabilities(outputs: object, records: int, classes: int, of_classes: bool) -> bool:
    """Say whether the outputs are probabilities. Raises InputError if not the task's."""
    each = "logit for each of the task's classes" if of_classes else "for each column of --task"
    wanted = f"[batch, {classes}], one {each}"
    if not isinstance(outputs, Tensor):
        raise InputError(f"it returns a {type(outputs).__name__}; return one tensor of {wanted}")
    shape = [size for size in outputs.shape[1:] if size != 1]
    if outputs.shape[:1] != (records,) or shape not in (
        [classes],
        *[[]] * (classes == 1 + of_classes),
    ):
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
    try:
        layers = list(copy.deepcopy(module).train().named_modules())
    except Exception:  # which is reported by itself
        layers = list(module.named_modules())
    names = [name for name, x in layers if isinstance(x, _BATCH_NORM) and x.training]
    if names and needs.apart_in_training:
        yield (
            f"BatchNorm ({_listed(names)}) ties each record to its batch, and its statistics are "
            f"sent unprotected; use GroupNorm or LayerNorm, or avoid {needs.apart_in_training}"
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


def _cut(module: nn.Module, inputs: Tensor) -> tuple[nn.Module, dict[str, Stage]]:
    """The finest stages that do just what the module does, and the copy whose layers they hold."""
    probe, batch = perturbed(module), inputs[: SIZES[1]]
    passes = ((True, 0), (True, 1), (False, 0))
    expected = [one_pass(probe, inputs, *each) for each in passes]
    for twin, stages in cuts.tracings(module, batch):
        both = perturbed(nn.ModuleList([twin, nn.Sequential(*stages.values())]))
        assert isinstance(both, nn.ModuleList)
        found = (one_pass(both[0], inputs, *each, runs=both[1]) for each in passes)
        try:
            if all(map(same, found, expected)):
                return twin, stages
        except Exception:  # the trace fixed something that varies, such as the batch's size
            continue
    return module, {"model": Stage(module)}
