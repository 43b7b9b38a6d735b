"""Finds out how a user's module behaves by running it, and makes a chain of stages of it."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.errors import InputError
from fedlpl.models import own_cuts
from fedlpl.models.layer_gradients import by_rules
from fedlpl.models.network import Network, Records
from fedlpl.models.own import Ending, Stage, chain, settle, stages_of
from fedlpl.models.own_gradients import looped, vectorized
from fedlpl.models.random_layers import global_seed
from fedlpl.models.record_gradients import Omitted, RecordGradients

RECORDS = 12  # that the trials need
_SIZES = (5, 7)  # two, so that no other dimension is mistaken for the batch's
_TOLERANCE = 1e-3  # of a length; rounding is far below, and a wrong rule far above
_CPU = torch.device("cpu")
_MOST_NAMED = 4
# Steps of autograd after which probabilities are still probabilities.
_PASSING_ON = (
    *("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView", "Clone", "Alias", "ToCopy"),
    *("Select", "Slice", "Clamp"),
)
_BATCH_NORMS = (nn.modules.batchnorm._BatchNorm,)


@dataclass(frozen=True)
class Needs:
    """The flags, if any, under which no record's output may depend on its batch."""

    classes: int
    apart_in_training: str | None = None
    apart_in_prediction: str | None = None


@dataclass(frozen=True)
class _Trial:
    """One pass from a fixed seed. `changed` holds the new values of what the pass altered."""

    outputs: Tensor
    gradients: dict[str, Tensor]
    changed: dict[str, Tensor]
    replaced: list[str]
    draws: bool


def adopt(given: nn.Module, sample: Records, needs: Needs) -> tuple[nn.Sequential, list[str]]:
    """A checked copy, and what the user should hear of. Raises one InputError with every fault."""
    inputs = sample.inputs.contiguous()
    faults = list(_batch_norm_faults(given, needs))
    try:
        module, ending = _started(given, inputs, needs.classes)
        probe = _shaken(module)
        trained, predicted = _trial(probe, inputs), _trial(probe, inputs, training=False)
        mixes = _mixes(probe, inputs, training=True)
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
    settle(model, [x for name, x in source.named_buffers() if name in trained.changed])
    try:
        _mark(model, sample, mixes)
    except Exception as error:
        raise InputError(failure("a trial step", error)) from error
    notices = []
    if frozen:
        notices.append(f"the model's frozen parameters are not trained or sent: {_listed(frozen)}")
    if unused:
        notices.append(f"the model's output did not depend on {_listed(unused)} in a trial")
    if ending.probabilities:
        notices.append("the model gives probabilities, so the loss is taken on their logarithms")
    return model, notices


def in_one_piece(given: nn.Module, sample: Records, classes: int) -> tuple[nn.Sequential, Ending]:
    """A copy for reading another system's updates: it has all the parameters, in their order."""
    inputs = sample.inputs.contiguous()
    module, ending = _started(given, inputs, classes)
    probe = _shaken(module.requires_grad_())
    model = chain({"model": Stage(module)}, ending, _trial(probe, inputs).draws).train()
    _mark(model, sample, _mixes(probe, inputs, training=True))
    return model, ending


def failure(doing: str, error: BaseException) -> str:
    reason = " ".join(str(error).split())[:300]
    return f"{doing} raised {type(error).__name__} ({reason}); fix the model"


def _started(given: nn.Module, inputs: Tensor, classes: int) -> tuple[nn.Module, Ending]:
    """A copy in 32-bit floats, with lazy layers built, and how to read its output."""
    try:
        module = copy.deepcopy(given).to(_CPU).float().train()
    except Exception as error:
        raise InputError(failure("copying it, as each client must,", error)) from error
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
    lazy = any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values()))
    for batch in (inputs[: _SIZES[0]], inputs[:1]):
        try:
            with torch.set_grad_enabled(len(batch) > 1):
                outputs = (module if lazy else copy.deepcopy(module)).eval()(batch.clone())
        except Exception as error:
            doing = f"running it on a float32 batch of shape {list(batch.shape)}"
            raise InputError(failure(doing, error)) from error
        if len(batch) > 1:
            ending = _ending(outputs, len(batch), classes)
    with global_seed(0):
        outputs = copy.deepcopy(module).train()(inputs[: _SIZES[0]].clone())
    if _ending(outputs, _SIZES[0], classes) != ending:
        mode = "prediction" if ending.probabilities else "training"
        raise InputError(f"it gives probabilities only in {mode}; return logits in both modes")
    return module.train(), ending


def _ending(outputs: object, records: int, classes: int) -> Ending:
    wanted = f"[batch, {classes}], one logit for each of the task's classes"
    if not isinstance(outputs, Tensor):
        raise InputError(f"it returns a {type(outputs).__name__}; return one tensor of {wanted}")
    shape = [size for size in outputs.shape[1:] if size != 1]
    if outputs.shape[:1] != (records,) or shape not in ([classes], *[[]] * (classes == 2)):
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
    return Ending(probabilities=last.name().startswith(("Softmax", "Sigmoid")))


def _shaken(module: nn.Module) -> nn.Module:
    """A copy with other weights, since one that starts at zero would hide what lies behind it."""
    probe, generator = copy.deepcopy(module), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in probe.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.02)
    return probe


def _trial(
    module: nn.Module,
    inputs: Tensor,
    training: bool = True,
    seed: int = 0,
    runs: nn.Module | None = None,
) -> _Trial:
    """Leaves the module's floats as they were. `runs` stands in for it, with the same layers."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    weights = {name: x for name, x in module.named_parameters() if x.requires_grad}
    with global_seed(seed):
        state = torch.get_rng_state()
        running = (module if runs is None else runs).eval().train(training)
        outputs = running(inputs[: _SIZES[0]].clone())
        draws = not torch.get_rng_state().equal(state)
        loss = (outputs * torch.arange(outputs.numel()).view(outputs.shape).cos()).sum()
        found = (
            torch.autograd.grad(loss, list(weights.values()), allow_unused=True) if training else ()
        )
    gradients = {name: x for name, x in zip(weights, found, strict=False) if x is not None}
    changed = {n: x.detach().clone() for n, x in tensors.items() if not x.equal(before[n])}
    replaced = [n for n, x in module.named_buffers() if x is not tensors.get(n)]
    with torch.no_grad():
        for name in changed:
            if tensors[name].is_floating_point():
                tensors[name].copy_(before[name])
    module.train()
    return _Trial(outputs.detach(), gradients, changed, replaced, draws)


def _alike(one: Tensor, other: Tensor, floor: float = 0.0) -> bool:
    apart = (one.double() - other.double()).norm() if one.shape == other.shape else np.inf
    return bool(apart <= _TOLERANCE * max(float(other.double().norm()), floor))


def _all_alike(ones: Sequence[Tensor], others: Sequence[Tensor]) -> list[bool]:
    """A gradient that should be zero is rounding alone, so the largest sets a floor."""
    floor = _TOLERANCE * max((float(other.double().norm()) for other in others), default=0.0)
    return [_alike(one, other, floor) for one, other in zip(ones, others, strict=True)]


def _same(one: _Trial, other: _Trial) -> bool:
    ours, theirs = (
        {"": trial.outputs}
        | {f"gradient {name}": x for name, x in trial.gradients.items()}
        | {name: x for name, x in trial.changed.items() if x.is_floating_point()}
        for trial in (one, other)
    )
    return ours.keys() == theirs.keys() and all(
        _all_alike([ours[name] for name in theirs], list(theirs.values()))
    )


def _mixes(probe: nn.Module, inputs: Tensor, training: bool) -> bool:
    """Whether a record's output, from the same draws, changes with the others in its batch."""
    size = _SIZES[0]
    usual = _trial(probe, inputs, training).outputs
    for kept in (0, size - 1):
        others = inputs[size : 2 * size].clone()
        others[kept] = inputs[kept]
        if not torch.allclose(
            _trial(probe, others, training).outputs[kept], usual[kept], 1e-5, 1e-6
        ):
            return True
    return False


def _batch_norm_faults(module: nn.Module, needs: Needs) -> Iterator[str]:
    try:
        layers = list(copy.deepcopy(module).train().named_modules())
    except Exception:  # which is reported by itself
        layers = list(module.named_modules())
    names = [name for name, x in layers if isinstance(x, _BATCH_NORMS) and x.training]
    if names and needs.apart_in_training:
        yield (
            f"BatchNorm ({_listed(names)}) ties each record to its batch, and its statistics are "
            f"sent unprotected; use GroupNorm or LayerNorm, or avoid {needs.apart_in_training}"
        )


def _state_faults(
    probe: nn.Module, inputs: Tensor, trial: _Trial, needs: Needs, known: bool
) -> Iterator[str]:
    weights = dict(probe.named_parameters())
    if altered := [name for name in trial.changed if name in weights]:
        yield f"its forward pass alters {_listed(altered)}, as max_norm does; remove that"
    if replaced := [name for name in trial.replaced if probe.get_buffer(name).is_floating_point()]:
        yield f"its forward pass replaces the buffer {_listed(replaced)}; update it in place"
    elif not _same(trial, _trial(probe, inputs)):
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
        and not (known and isinstance(probe.get_submodule(name.rpartition(".")[0]), _BATCH_NORMS))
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
    elif needs.apart_in_prediction and _mixes(probe, inputs, training=False):
        yield f"{fault} {needs.apart_in_prediction}"


def _cut(module: nn.Module, inputs: Tensor) -> tuple[nn.Module, dict[str, Stage]]:
    """The finest stages that do just what the module does, and the copy whose layers they hold."""
    probe, batch = _shaken(module), inputs[: _SIZES[1]]
    passes = ((True, 0), (True, 1), (False, 0))
    expected = [_trial(probe, inputs, *each) for each in passes]
    for twin, stages in own_cuts.tracings(module, batch):
        shaken = _shaken(nn.ModuleList([twin, nn.Sequential(*stages.values())]))
        assert isinstance(shaken, nn.ModuleList)
        found = (_trial(shaken[0], inputs, *each, runs=shaken[1]) for each in passes)
        try:
            if all(map(_same, found, expected)):
                return twin, stages
        except Exception:  # the trace fixed something that varies, such as the batch's size
            continue
    return module, {"model": Stage(module)}


def _mark(model: nn.Sequential, sample: Records, mixes: bool) -> None:
    """Try each quick way to single records' gradients against plain autograd."""
    probe = _shaken(model)
    assert isinstance(probe, nn.Sequential)
    network = Network(probe, _CPU)
    network.module.train(not mixes)
    wrong = {
        place for size in _SIZES for place in _misruled(network, sample.subset(np.arange(size)))
    }
    irregular = {id(weight) for place, weight in enumerate(model.parameters()) if place in wrong}
    vectorizes = not mixes and _vectorizes(network, sample.subset(np.arange(3)))
    for stage in stages_of(model):
        stage.irregular = frozenset(n for n, x in stage.named_parameters() if id(x) in irregular)
        stage.mixes, stage.vectorizes = mixes, vectorizes


def _misruled(network: Network, records: Records) -> Iterator[int]:
    """Each record has a share of its own, so that a rule that mixes records up fails too."""
    shares = torch.arange(1.0, len(records) + 1).cos()
    network.draw_from(torch.Generator().manual_seed(0))
    losses = nn.functional.cross_entropy(
        network.module(records.inputs), records.labels, reduction="none"
    )
    expected = [piece.flatten() for piece in network.unflatten(network.gradient(losses @ shares))]
    network.draw_from(torch.Generator().manual_seed(0))
    uses = by_rules(network, records)
    blocks = [
        found[0] if len(found := uses[id(x)]) == 1 else Omitted(x.numel(), shares * 0)
        for x in network.parameters
    ]
    ruled = [RecordGradients([b], [], shares * 0 + 1).mix(shares[None])[0] for b in blocks]
    for place, (block, alike) in enumerate(zip(blocks, _all_alike(ruled, expected), strict=True)):
        if isinstance(block, Omitted) or not alike:
            yield place


def _vectorizes(network: Network, records: Records) -> bool:
    weights = network.parameters
    try:
        vectorized(network, records, weights)
        network.module.eval()  # without draws, so that the two ways can be compared
        return all(
            _all_alike(vectorized(network, records, weights), looped(network, records, weights))
        )
    except Exception:  # vmap refuses much that is sound
        return False


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
