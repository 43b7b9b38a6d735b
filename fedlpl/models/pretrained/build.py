"""Makes a classifier of a pretrained transformer, with all its weights trained or with LoRA."""

import warnings
from collections import OrderedDict
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedlpl.common.words import listed
from fedlpl.errors import InputError
from fedlpl.models.pretrained import files
from fedlpl.models.pretrained.layers import Call, Frame, Gap, MeanState, TransformerBlock
from fedlpl.models.stages import freeze_constants

_KEYS = ("k", "key", "k_proj", "k_lin")  # LoRA adapts queries and values (Hu et al., 2022)
_TOLERANCE = 1e-3


class _Use(NamedTuple):
    """One call of a layer, with its first argument and its answer."""

    name: str
    layer: nn.Module
    given: Any
    returned: Any


def pretrained(spec: str, classes: int, rank: int | None) -> tuple[nn.Sequential, list[str]]:
    """Return the model, and what the user should hear of it."""
    folder = files.folder_of(spec)
    padding = files.padding_of(files.tokenizer_in(folder))
    backbone, missing = files.backbone_in(folder)
    kind = backbone.config.model_type
    try:
        model = classifier(backbone, padding, classes, rank)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"--model {spec}: fedlpl cannot take a {kind} model apart into its blocks; choose one "
            "like GPT-2, Llama or BERT, or wrap it in FILE.py:function"
        ) from error
    drawn = [name for name in missing if not name.startswith("pooler.")]
    notice = f"{spec} has no values for {listed(drawn, 4)}, so they are drawn at random"
    return model, [notice] if drawn else []


def classifier(backbone: Any, padding: int, classes: int, rank: int | None) -> nn.Sequential:
    """Take the backbone apart, and check that the parts together compute what it did."""
    tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 4, 3]])
    if 0 < padding < 5:  # none of them may be the padding
        tokens += 5
    with torch.no_grad():
        expected = backbone(input_ids=tokens).last_hidden_state
    _with_plain_layers(backbone)
    path, blocks = next(
        (name, layer)
        for name, layer in backbone.named_modules()
        if isinstance(layer, nn.ModuleList) and len(layer) == backbone.config.num_hidden_layers
    )
    uses = _uses(backbone, tokens)
    end = next(at for at, use in enumerate(uses) if use.layer is blocks[-1])
    later = [use for use in uses[end + 1 :] if not use.name.startswith(path) and use.name]
    norms = [use.layer for use in later if type(use.layer).__name__.endswith("Norm")]
    projections = _projections(uses, f"{path}.0.")
    if rank:
        _adapt(backbone, [x for x in projections if x.rpartition(".")[2] not in _KEYS], rank)

    layers, calls = [*blocks], list[Call]()
    for use in later:
        if not path.startswith(f"{use.name}."):
            backbone.set_submodule(use.name, nn.Identity())
    for place in range(len(blocks)):
        blocks[place] = Gap(calls, isinstance(uses[end].returned, tuple), place == len(blocks) - 1)
    frame = Frame(backbone, calls, padding, torch.equal(expected[0, :2], expected[1, :2]))
    stages: OrderedDict[str, nn.Module] = OrderedDict(embedding=frame)
    for place, layer in enumerate(layers):
        stages[f"block{place + 1}"] = TransformerBlock(layer, frame, place, projections)
    stages |= {"pool": MeanState(norms), "output": nn.Linear(expected.shape[2], classes)}
    model = nn.Sequential(stages).train()
    freeze_constants(model, [])
    with torch.no_grad():
        pooled = model[:-1](nn.functional.pad(tokens, (0, 2), value=padding))
    if (pooled - expected.mean(dim=1)).norm() > _TOLERANCE * pooled.norm():
        raise ValueError("its blocks alone compute something else")
    return model


def _with_plain_layers(backbone: nn.Module) -> None:
    """Put torch's own layers, which have rules for per-sample gradients, for their equals."""
    for name, layer in list(backbone.named_modules()):
        plain: nn.Module
        if type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, with its weight transposed
            plain = nn.Linear(layer.nx, layer.nf, device="meta")
            plain.weight, plain.bias = (
                nn.Parameter(layer.weight.detach().T.contiguous()),
                layer.bias,
            )
        elif type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon"):
            plain = nn.RMSNorm(layer.weight.shape, layer.variance_epsilon, device="meta")
            plain.weight = layer.weight
        else:
            continue
        backbone.set_submodule(name, plain)


def _uses(backbone: nn.Module, tokens: Tensor) -> list[_Use]:
    """Return the calls of its layers, in the order that they end."""
    uses, names = [], {layer: name for name, layer in backbone.named_modules()}

    def note(layer: nn.Module, given: tuple[Any, ...], returned: Any) -> None:
        uses.append(_Use(names[layer], layer, given[0] if given else None, returned))

    with ExitStack() as hooks, torch.no_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(note))
        backbone(input_ids=tokens)
    return uses


def _projections(uses: list[_Use], block: str) -> list[str]:
    """Name a block's first linear layer, and those that are given the same."""
    linear = [x for x in uses if x.name.startswith(block) and isinstance(x.layer, nn.Linear)]
    return [use.name.removeprefix(block) for use in linear if use.given is linear[0].given]


def _adapt(backbone: Any, targets: list[str], rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    if rank > (width := backbone.config.hidden_size):
        raise InputError(f"--lora is {rank}, above the model's width of {width}; lower it")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
        inject_adapter_in_model(config, backbone)
