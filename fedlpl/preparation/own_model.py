"""The user's own model: builds it from `--model`, and tries it under the study before the run."""

import inspect
import math
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch import nn

from fedlpl.config.fields import Given
from fedlpl.config.plugins import Kind, module_in
from fedlpl.defenses.turn import Step
from fedlpl.errors import InputError
from fedlpl.models.catalog import NO_CUT
from fedlpl.models.custom import RECORDS, Needs, adopt, failure, tried
from fedlpl.models.network import Network, Records
from fedlpl.models.stages import has_hidden_layers, stages_of
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.runtime.cluster import has_ray
from fedlpl.runtime.memory import is_exhaustion
from fedlpl.training.step import Protocol, Trainer

_SPEC = re.compile(r"(.+\.py)\s*(?::\s*(\w*))?", re.DOTALL)
# What a builder's parameter is given, by its name.
_ROLES = {
    "tokens": re.compile(r"vocab(ulary)?(_?size)?|(n(um)?_?)?tokens|ntoken|num_embeddings"),
    "input_shape": re.compile(r"(in(put)?_)?shape"),
    "channels": re.compile(r"(in(put)?_|n(um)?_?)?(channels|chans)"),
    "features": re.compile(
        r"(n(um)?_?|in(put)?_)?features|(n(um)?_?)?inputs|(in(put)?|features?)_?(dim|size)"
        r"|(n|d|dim)_?in(put)?"
    ),
    "classes": re.compile(
        r"(n(um)?_?)?(classes|labels|outputs)|out(put)?_?(dim|size|features)|(n|d|dim)_?out(put)?"
    ),
}
_OF_THE_INSIDE = re.compile(r"hid|width|depth|layer|drop|unit|config|cfg|args")


def _builds(found: object) -> TypeGuard[Any]:
    is_class = isinstance(found, type) and issubclass(found, nn.Module)
    return is_class or inspect.isfunction(found) or isinstance(found, nn.Module | partial)


_MODEL = Kind(
    "a model", "a function that returns a torch.nn.Module", _builds, placeholder="function"
)


def is_own(spec: str) -> bool:
    """Say whether `--model` names the user's code, or is their object."""
    return isinstance(spec, Given) or bool(_SPEC.fullmatch(spec))


def raw_module(
    spec: str,
    input_shape: tuple[int, ...],
    classes: int,
    as_it_is: bool = False,
    tokens: int | None = None,
) -> nn.Module:
    """As the user's code makes it, from FILE.py:NAME or from an object passed in Python.

    With `as_it_is`, a parameter that has a default keeps it. `tokens` is a vocabulary's size.
    """
    if isinstance(spec, Given):
        found = spec.value
    elif match := _SPEC.fullmatch(spec):
        found = _MODEL.in_file(Path(match[1]).expanduser(), match[2] or "")
    else:
        raise InputError("it names no model of your own; write FILE.py:function")
    if not isinstance(found, nn.Module):
        build = _with_arguments(found, input_shape, classes, as_it_is, tokens)
        try:
            found = build()
        except (Exception, SystemExit) as error:
            if is_exhaustion(error):
                raise InputError("it does not fit in memory; use a smaller model") from error
            raise InputError(failure("building it", error)) from error
    if not isinstance(found, nn.Module):
        raise InputError(f"it returns a {type(found).__name__}; return a torch.nn.Module")
    return found


def own_model(
    spec: str, sample: Records, needs: Needs, tokens: int | None = None
) -> tuple[nn.Sequential, list[str]]:
    """Return the user's model, built and checked, and what they should hear of it."""
    try:
        raw = raw_module(spec, tuple(sample.inputs.shape[1:]), needs.classes, tokens=tokens)
        return adopt(raw, sample, needs)
    except InputError as error:
        raise InputError(f"--model {spec}: {fault}" for fault in error.problems) from error


def modules_of(spec: str) -> list[ModuleType]:
    """The Python modules that hold the code of a user's model."""
    if isinstance(spec, Given):
        homes = {type(layer).__module__ for layer in spec.value.modules()}
        return [
            sys.modules[n] for n in sorted(homes) if n in sys.modules and not n.startswith("torch.")
        ]
    match = _SPEC.fullmatch(spec)
    return [module_in(Path(match[1]).expanduser())] if match else []


def version_of(spec: str | None) -> str:
    """Changes when the file of a user's model does."""
    return "" if isinstance(spec, Given) else "".join(m.__name__ for m in modules_of(spec or ""))


def behavior(prepared: PreparedStudy) -> Iterator[str | bytes]:
    """The model's layers and tensors, and a gradient and a prediction of it."""
    network = Network(prepared.model, cpu := torch.device("cpu"))
    network.draw_from(torch.Generator().manual_seed(0))
    batch = prepared.data.records.take(prepared.data.split.attacker[:RECORDS], cpu)
    gradient = network.gradient(network.loss(batch))
    with network.predicting():
        prediction = network.module(batch.inputs)
    yield str(prepared.model)
    for tensor in (network.weights, *prepared.model.buffers(), gradient, prediction):
        yield tensor.numpy().tobytes()


def run_problems(prepared: PreparedStudy) -> Iterator[str]:
    """What would stop the run: a client takes one step under each kind of defense."""
    if stages_of(prepared.model):
        faults = dict.fromkeys((*_travel_faults(prepared), *_step_faults(prepared)))
        yield from (f"--model {prepared.study.model}: {fault}" for fault in faults)


def weak_attack_notices(prepared: PreparedStudy) -> Iterator[str]:
    """Say where the user's model leaves our attacker less to read than usual."""
    reads_gradients = prepared.probes.secrets or (
        prepared.game.secrets and not prepared.plan.sharing.activations
    )
    if reads_gradients and stages_of(prepared.model):
        network = Network(prepared.model, torch.device("cpu"))
        if not prepared.data.records.inputs.is_floating_point() and network.embedding() is not None:
            return
        matrices = [at for at, weight in enumerate(network.parameters) if weight.dim() > 1]
        readable = [layer.position for layer in network.dense_layers()]
        if not readable or (prepared.data.encoding and readable[0] != matrices[0]):
            yield (
                "the attacker's sharpest reader needs an nn.Linear with a bias that is applied "
                "once to each record, and the first layer is not one; leaks may be understated"
            )


def _with_arguments(
    build: Callable[..., object],
    input_shape: tuple[int, ...],
    classes: int,
    as_it_is: bool,
    tokens: int | None,
) -> Callable[[], object]:
    """By their names; or else two unknown ones are the number of features and of classes."""
    values = {"input_shape": input_shape, "features": math.prod(input_shape), "classes": classes}
    values["tokens"] = tokens
    values["channels"] = input_shape[0] if len(input_shape) > 1 else None
    parameters = [
        each
        for each in inspect.signature(build).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    known = {role: name for role, name in _ROLES.items() if tokens or role != "tokens"}
    roles = {
        each.name: next((r for r, name in known.items() if name.fullmatch(each.name.lower())), "")
        for each in parameters
    }
    given = {}
    for place, each in enumerate(parameters):
        role, required = roles[each.name], each.default is each.empty
        if as_it_is and not required:
            continue
        if role == "channels" and not (required or each.name.startswith("in")):
            continue  # probably the width of its convolutions
        if not role and required and place < 2 and not _OF_THE_INSIDE.search(each.name):
            role = ("tokens" if tokens else "features", "classes")[place]
            role = "" if role in roles.values() else role
        if values.get(role) is not None:
            given[each.name] = values[role]
        elif required:
            raise InputError(
                f"we have no value for its parameter {each.name!r}; give it a default, and take "
                f"only {'vocab_size' if tokens else 'input_shape or features'}, and classes"
            )
    return partial(build, **given)


def _travel_faults(prepared: PreparedStudy) -> Iterator[str]:
    if prepared.study.engine == "ray" and has_ray():
        import cloudpickle

        try:
            arrived = pickle.loads(cloudpickle.dumps(prepared.model))
            if list(dict(arrived.named_parameters())) != list(
                dict(prepared.model.named_parameters())
            ):
                raise pickle.PicklingError("its parameters arrive in another order")
        except Exception as error:
            yield f"{failure('sending it to a worker', error)}, or use --engine local"


def _step_faults(prepared: PreparedStudy) -> Iterator[str]:
    study, plan, cpu = prepared.study, prepared.plan, torch.device("cpu")
    uncut = not has_hidden_layers(prepared.model)
    if uncut and (plan.sharing.activations or study.active is not None):
        yield f"{'--active' if study.active else '--share activations'} needs a layer, but {NO_CUT}"
        return
    kinds = {re.sub(r":[^+]*", "", spec): spec for spec in prepared.defenses}
    for spec in kinds.values():
        doing = f"a trial step under --defense {spec}"
        try:
            clients = prepared.federation(spec, learning_rate=1.0).clients
            protocol = clients.protocol
            if uncut and (protocol.objective is not None or protocol.model is not prepared.model):
                yield f"--defense {spec} needs a layer, but {NO_CUT}"
                continue
            batch = clients.records.take(prepared.data.split.attacker[: plan.batch_size], cpu)
            tried(doing, partial(_one_step, protocol), batch)
        except InputError as error:
            yield from error.problems
        except Exception as error:
            yield failure(doing, error)


def _one_step(protocol: Protocol, batch: Records) -> None:
    trainer = Trainer(protocol, torch.device("cpu"))
    step = Step(len(batch), 1.0, torch.Generator().manual_seed(0), {})
    weights = trainer.network.weights.clone()
    if protocol.sharing.split:
        trainer.backward(weights, batch, trainer.forward(weights, batch, step), step)
    else:
        trainer.message(weights, [batch], step)
