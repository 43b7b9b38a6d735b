"""A user's module as a chain of named stages, which is what the rest of the package takes.

A stage runs in 32-bit floats even if the module asks for half precision. That keeps two or three
digits, too few for the checks of the fast paths and for the attacks that read a gradient exactly,
which would then understate what it leaks. The words of an error in a stage are withheld, since they
may hold values of the records.
"""

import copy
import random
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedlpl.errors import InputError, RunError
from fedlpl.models.random_layers import RandomLayer, global_seed

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]

_HALF = torch.float16, torch.bfloat16
_CASTS = Tensor.half, Tensor.bfloat16, Tensor.to, Tensor.type

_MIN_PROBABILITY = 1e-12
PREDICTION_KEYS = ("logits", "logit", "output", "out", "prediction", "pred")


class ModelError(RunError):
    """A user's model raised an error, which is this one's hidden `__context__`."""


def withheld(doing: str, error: BaseException) -> str:
    """Return the fault with the line that raised it, in place of the error's own words."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [x for x in frames if not any(map(Path(x.filename).is_relative_to, _LIBRARIES))]
    place = f" at line {theirs[-1].lineno} of {Path(theirs[-1].filename).name}" if theirs else ""
    return (
        f"{doing} raised {type(error).__name__}{place} (its words are left out, since they may "
        "hold values of the records); fix the model"
    )


@contextmanager
def withholding() -> Iterator[None]:
    """Turn an error in a user's forward pass into a ModelError."""
    try:
        yield
    except (InputError, RunError, MemoryError):
        raise
    except Exception as error:
        if "alloc" in str(error):  # out of memory, for which the run names its own remedy
            raise
        raise ModelError(withheld("--model", error)) from None


def unwrapped(error: BaseException) -> BaseException:
    """Return the user's own error behind a ModelError, and any other as it is."""
    return (error.__context__ or error) if isinstance(error, ModelError) else error


class WithoutAutocast(TorchFunctionMode):
    """A mode in which autocast and casts to half precision leave floats at 32 bits."""

    met_autocast = False

    def __torch_function__(
        self, called: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.met_autocast |= any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        with torch._C._DisableAutocast():
            result = called(*args, **kwargs or {})
        if not (isinstance(result, Tensor) and result.dtype in _HALF):
            return result
        self.met_autocast = True
        return (args[0] if called in _CASTS else result).float()


def uses_autocast(module: nn.Module, inputs: Tensor) -> bool:
    """Say whether a pass in training or in prediction turns autocast on, or casts to half."""
    mode = WithoutAutocast()
    with mode, global_seed(0):
        for training in (True, False):
            with suppress(Exception):  # which the later trials report
                copy.deepcopy(module).train(training)(inputs.clone())
    return mode.met_autocast


def predictions_in(returned: Any) -> Any:
    """Return the predictions in what a model returned, or all of it if that does not name them.

    >>> predictions_in({"hidden": 1, "logits": 2}), predictions_in((3,)), predictions_in((4, 5))
    (2, 3, (4, 5))
    """
    if isinstance(returned, Tensor):
        return returned
    if isinstance(returned, Mapping):
        named, parts = returned, list(returned.values())
    else:
        named = {key: getattr(returned, key) for key in PREDICTION_KEYS if hasattr(returned, key)}
        parts = list(returned) if isinstance(returned, tuple | list) else []
    only = parts[0] if len(parts) == 1 else returned
    return next((named[key] for key in PREDICTION_KEYS if key in named), only)


class Seeder(RandomLayer):
    """Seeds torch's global generator, which its Dropout and the like draw from, for one call."""

    def __init__(self) -> None:
        super().__init__()
        self._seeds = random.Random(0)

    @property
    def generator(self) -> torch.Generator:
        """Write-only: setting it draws the seed of all later calls."""
        raise AttributeError("a seeder keeps only a seed")

    @generator.setter
    def generator(self, source: torch.Generator) -> None:
        # Drawn now and not in `forward`, where vmap would give each record a seed.
        self._seeds = random.Random(
            int(torch.randint(2**62, (), generator=source, device=source.device))
        )

    @contextmanager
    def seeded(self, device: torch.device) -> Iterator[None]:
        """Run the block under the next seed."""
        with global_seed(self._seeds.getrandbits(62), device):
            yield


@dataclass(frozen=True)
class Ending:
    """Turns a model's output into one logit a class, so that the loss is the one it expects."""

    # Whether it gives probabilities. Some models apply their softmax only to predict.
    in_training: bool = False
    in_prediction: bool = False
    of_classes: bool = True  # or else each output is a tag or a number of its own

    def __call__(self, outputs: Tensor, records: int, training: bool = True) -> Tensor:
        probabilities = self.in_training if training else self.in_prediction
        rows = outputs.reshape(records, -1)
        if not self.of_classes:
            return rows.logit(1e-7) if probabilities else rows
        if rows.shape[1] == 1:
            rows = torch.cat([1 - rows if probabilities else torch.zeros_like(rows), rows], 1)
        return rows.clamp(min=_MIN_PROBABILITY).log() if probabilities else rows


class TokenStage(nn.Module):
    """One of our own layers on a text's tokens. It draws nothing, and its buffers are constants."""

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever is asked."""
        return super().train(False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies share the constants, which may be most of a language model."""
        memo.update({id(buffer): buffer for buffer in self.buffers() if id(buffer) not in memo})
        clone = memo[id(self)] = type(self).__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


class PatchStage(nn.Module):
    """One of our own layers on an image's patches, whose weights meet each of them."""


class FrozenBatchNorm(nn.BatchNorm2d):
    """BatchNorm that always scales by its stored statistics, which are constants."""

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever is asked."""
        return super().train(False)


class Stage(nn.Module):
    """Some of the user's layers, with what trials showed of them.

    Attributes:
        aliases: The names of the user's modules that end where it does.
        statistics: The buffers that training changes. The others are constants, and are not sent.
        frozen: Those constants that were parameters.
        irregular: The parameters that the rules for per-sample gradients get wrong or do not cover.
        on_sequences: The parameters that are applied at each position of a record.
        mixes: Whether a record's output depends on its batch.
        vectorizes: Whether vmap can run it.
        autocasts: Whether the model asks for half precision, which it does not get.
    """

    def __init__(self, body: nn.Module, aliases: Sequence[str] = ()) -> None:
        super().__init__()
        self.body = body
        self.aliases = tuple(aliases)
        self.seeder: Seeder | None = None
        self.ending: Ending | None = None
        self.statistics: frozenset[str] = frozenset()
        self.frozen: frozenset[str] = frozenset()
        self.irregular: frozenset[str] = frozenset()
        self.on_sequences: frozenset[str] = frozenset()
        self.mixes = self.vectorizes = self.autocasts = False

    def forward(self, inputs: Tensor) -> Tensor:
        # An attacker's copy of the model may have its random layers taken out, this among them.
        with (
            self.seeder.seeded(inputs.device) if isinstance(self.seeder, Seeder) else nullcontext(),
            WithoutAutocast() if self.autocasts else nullcontext(),
            withholding(),
        ):
            # A copy, since the user's code may change it in place, or view it as laid out in rows.
            returned = self.body(inputs.clone(memory_format=torch.contiguous_format))
        outputs: Tensor = predictions_in(returned)
        return self.ending(outputs, len(inputs), self.training) if self.ending else outputs


def chain(stages: dict[str, Stage], ending: Ending, draws: bool, autocasts: bool) -> nn.Sequential:
    """Join the stages. A single one has no hidden layer, and gets an `output` that does nothing."""
    for stage in stages.values():
        stage.seeder = Seeder() if draws else None
        stage.autocasts = autocasts
    [*stages.values()][-1].ending = ending
    layers: OrderedDict[str, nn.Module] = OrderedDict(stages)
    return nn.Sequential(layers if len(layers) > 1 else layers | {"output": nn.Identity()})


def stages_of(model: nn.Module) -> list[Stage]:
    """Return a user's model's stages. One of our models has none."""
    return [layer for layer in model.modules() if isinstance(layer, Stage)]


def _token_stages(model: nn.Module) -> list[TokenStage]:
    return [layer for layer in model.modules() if isinstance(layer, TokenStage)]


def has_hidden_layers(model: nn.Sequential) -> bool:
    """Say whether the model can be cut, which one that runs in one piece cannot."""
    return not isinstance(model[-1], nn.Identity)


def irregular_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the parameters whose per-sample gradients have no sound rule."""
    return {id(stage.get_parameter(name)) for stage in stages_of(model) for name in stage.irregular}


def takes_tokens(model: nn.Module) -> bool:
    """Say whether it is one of our models for text."""
    return bool(_token_stages(model))


def sequence_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that are applied at each position of a record."""
    ours = (layer for layer in model.modules() if isinstance(layer, TokenStage | PatchStage))
    weights = [weight for stage in ours for weight in stage.parameters()]
    for stage in stages_of(model):
        weights += map(stage.get_parameter, stage.on_sequences)
    return set(map(id, weights))


def constant_buffers(model: nn.Module) -> set[int]:
    """Return the ids of the buffers that training does not change."""
    ours = (layer for layer in model.modules() if isinstance(layer, TokenStage | FrozenBatchNorm))
    buffers = [buffer for layer in ours for buffer in layer.buffers()]
    for stage in stages_of(model):
        buffers += [
            buffer for name, buffer in stage.named_buffers() if name not in stage.statistics
        ]
    return set(map(id, buffers))


def frozen_weights(model: nn.Module) -> list[Tensor]:
    """Return the tensors that nothing writes to. A constant may be a client's own statistics."""
    ours = (buffer for layer in _token_stages(model) for buffer in layer.buffers())
    stages = stages_of(model)
    return [*ours, *(x for own in stages for name, x in own.named_buffers() if name in own.frozen)]


def freeze_batch_norm(model: nn.Module) -> int:
    """Put an equal `FrozenBatchNorm` for each BatchNorm of images, and return how many."""
    norms = {name: x for name, x in model.named_modules() if isinstance(x, nn.BatchNorm2d)}
    for name, layer in norms.items():
        frozen = FrozenBatchNorm(layer.num_features, layer.eps, affine=layer.affine)
        frozen.load_state_dict(layer.state_dict())
        model.set_submodule(name, frozen.eval())
    return len(norms)


def freeze_constants(model: nn.Module, changing: Sequence[Tensor]) -> None:
    """Turn frozen parameters into buffers, and mark all but the `changing` buffers constant."""
    frozen = {
        id(tensor): tensor.detach() for tensor in model.parameters() if not tensor.requires_grad
    }
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if id(weight) in frozen:
                delattr(layer, name)
                layer.register_buffer(name, frozen[id(weight)])
    ids, weights = set(map(id, changing)), set(map(id, frozen.values()))
    for stage in stages_of(model):
        stage.statistics = frozenset(name for name, x in stage.named_buffers() if id(x) in ids)
        stage.frozen = frozenset(name for name, x in stage.named_buffers() if id(x) in weights)
