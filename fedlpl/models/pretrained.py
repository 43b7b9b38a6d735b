"""Pretrained transformers, for `--model hf:NAME`. They need the extra `text`.

Their files are opened as data, and no code of theirs is ever run. A transformer then becomes a
chain of layers, each of which passes on one tensor: [record, position, feature], and zero where a
text is padded. A model prepares its blocks' other arguments, such as masks, in its own way. So its
`Frame`, which is the model with gaps where the blocks were, is run to see what it would give them.
"""

import importlib.util
import json
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedlpl.common.words import listed
from fedlpl.errors import InputError
from fedlpl.models.stages import TokenStage, freeze_constants

PREFIX = "hf:"
_WEIGHTS, _INDEX = "model*.safetensors", "model.safetensors.index.json"
PROCESSOR = "preprocessor_config.json"  # which an image model has in place of a tokenizer
_NEEDED = [
    *("config.json", PROCESSOR, _WEIGHTS, _INDEX, "tokenizer*", "vocab.*"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "s*piece*.model"),
]
_AS_DATA: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}

_TOKENS_AT_ONCE = 4096  # where no gradient is taken

_KEYS = ("k", "key", "k_proj", "k_lin")  # LoRA adapts queries and values (Hu et al., 2022)
_TOLERANCE = 1e-3


def is_pretrained(spec: str | None) -> bool:
    """Say whether `--model` names a pretrained one, as `hf:NAME` does."""
    return str(spec).startswith(PREFIX)


def folder_of(spec: str) -> Path:
    """Return the folder itself, or a name's folder in the Hub's cache, downloaded if need be."""
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        raise InputError(f"--model {spec} needs transformers and peft; pip install 'fedlpl[text]'")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    name = spec.removeprefix(PREFIX).strip()
    folder = Path(name).expanduser()
    if not (name and folder.is_dir()):
        if not name or folder.is_absolute() or name.startswith(".") or folder.exists():
            raise InputError(
                f"--model {spec}: there is no such folder; write hf:FOLDER, or a name such as "
                "hf:distilbert/distilgpt2"
            )
        folder = _fetched(name)
    if not (folder / "config.json").is_file():
        raise InputError(f"--model {spec} has no config.json; name what `save_pretrained` wrote")
    if not any(folder.glob(_WEIGHTS)):
        raise InputError(
            f"--model {spec} has no model.safetensors, and other formats can run code when they "
            "are loaded; save it again with `save_pretrained`, or choose another"
        )
    return folder


def config_in(folder: Path, images: bool = False) -> Any:
    """Load a model's config, and refuse the kinds that cannot be used on texts, or on `images`."""
    from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, AutoConfig

    with opening(folder, "config.json"):
        config = AutoConfig.from_pretrained(folder, **_AS_DATA)
    unusual = ("is_encoder_decoder", "quantization_config")
    plain = not any(getattr(config, name, None) for name in unusual)
    if images:
        # A wrapper hands its config to another library, and a model of two parts needs texts too.
        whole = config.model_type != "timm_wrapper" and not hasattr(config, "text_config")
        if not (plain and whole and type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING):
            raise InputError(
                f"--model: {config.model_type} in {folder} is none of transformers' own image "
                "classifiers, and the data is images; choose one like hf:microsoft/resnet-50"
            )
    elif not (plain and hasattr(config, "vocab_size")):
        raise InputError(
            f"--model: {config.model_type} in {folder} is an encoder-decoder, quantized, or not "
            "for text alone; choose a plain encoder or a causal model"
        )
    return config


def tokenizer_in(folder: Path) -> Any:
    """Load the tokenizer that was saved with a model."""
    from transformers import AutoTokenizer

    config = config_in(folder)
    with opening(folder, "tokenizer"):
        # A text that spells out a special token must stay a text.
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, config=config, split_special_tokens=True, truncation_side="right", **_AS_DATA
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"--model: {folder} has no tokenizer; save it there with `save_pretrained`"
        )
    return tokenizer


def padding_of(tokenizer: Any) -> int:
    """Return the id to pad with: the padding token's, or else that of a text's end."""
    for token in (tokenizer.pad_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise InputError("--model: its tokenizer has no token to pad texts with; set its pad_token")


def backbone_in(folder: Path, images: bool = False) -> tuple[Any, list[str]]:
    """Return the model without a head, and the weights that its files lack."""
    from transformers import AutoModel

    config = config_in(folder, images)
    _refuse_other_weights(folder, config)
    with opening(folder, "weights"):
        backbone, report = AutoModel.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="eager",  # a config may name a kernel, which is code from the Hub
            output_loading_info=True,
            **_AS_DATA,
        )
    backbone.config.use_cache = False
    return backbone.eval(), sorted(report["missing_keys"])


def _refuse_other_weights(folder: Path, config: Any) -> None:
    """Refuse the ways in which transformers unpickles a file even when asked for safetensors."""
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"--model: {folder} holds an adapter, whose files fedlpl does not load; merge it with "
            "`merge_and_unload`, and `save_pretrained` to a new folder"
        )
    named = getattr(config, "transformers_weights", None) or _INDEX
    source, names = "config.json", [str(named)]
    if names[0].endswith(".safetensors.index.json"):
        source, names = names[0], []
        with opening(folder, source):
            if (index := folder / source).exists():
                names = [*map(str, json.loads(index.read_bytes())["weight_map"].values())]
    if others := [name for name in names if not name.endswith(".safetensors")]:
        raise InputError(
            f"--model: {source} in {folder} names {others[0]!r} for weights, and formats other "
            "than safetensors can run code when they are loaded; save the model again with "
            "`save_pretrained`, or choose another"
        )


def _fetched(name: str) -> Path:
    from huggingface_hub import snapshot_download

    with suppress(Exception):
        cached = Path(snapshot_download(name, allow_patterns=_NEEDED, local_files_only=True))
        if any(cached.glob(_WEIGHTS)) and any(
            [*cached.glob("tokenizer*"), *cached.glob(PROCESSOR)]
        ):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=_NEEDED))
    except Exception as error:
        raise InputError(
            f"--model hf:{name} is no folder, and could not be downloaded "
            f"({type(error).__name__}); check the name and the network, or give a folder"
        ) from error


@contextmanager
def opening(folder: Path, what: str) -> Iterator[None]:
    """Run a block that opens one of a model's files quietly, and word its error for the user."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        reason, remedy = " ".join(str(error).split())[:200], "save the model again"
        if "trust_remote_code" in str(error):
            reason = "it needs code from its repository, which fedlpl never runs"
            remedy = "choose a model that transformers itself supports"
        raise InputError(
            f"--model: cannot open the {what} in {folder} ({reason}); {remedy}"
        ) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


class _Enough(Exception):
    """Ends a pass that has shown what was wanted."""


class Call(NamedTuple):
    """The arguments that a model gave to one of its blocks."""

    states: Tensor
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Gap(nn.Module):
    """Notes a block's arguments. Some models' blocks return their states `in_a_tuple`."""

    def __init__(self, calls: list[Call], in_a_tuple: bool, last: bool) -> None:
        super().__init__()
        self._calls, self._in_a_tuple, self._last = calls, in_a_tuple, last

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        self._calls.append(Call(hidden_states, arguments, keywords))
        if self._last:
            raise _Enough
        return (hidden_states,) if self._in_a_tuple else hidden_states


class Frame(TokenStage):
    """The first layer: it embeds the tokens. In a `causal` model no state sees a later token."""

    def __init__(self, backbone: nn.Module, calls: list[Call], padding: int, causal: bool) -> None:
        super().__init__()
        self.backbone, self._calls, self.padding, self.causal = backbone, calls, padding, causal

    def forward(self, tokens: Tensor) -> Tensor:
        present = _from_the_start(tokens != self.padding)
        return self.calls(tokens, present.long())[0].states * present[..., None]

    def at(self, position: int, tokens: Tensor) -> Tensor:
        """Return [token, 1, feature]: each of the tokens, embedded at this position."""
        alone, places = tokens[:, None], tokens.new_full((1, 1), position)
        return self.calls(alone, torch.ones_like(alone), position_ids=places)[0].states

    def calls(self, tokens: Tensor, mask: Tensor, **keywords: Tensor) -> list[Call]:
        """Run the model on these tokens, and return what it would give each block."""
        with suppress(_Enough):
            self.backbone(input_ids=tokens, attention_mask=mask, **keywords)
        calls, self._calls[:] = [*self._calls], []
        return calls


class TransformerBlock(TokenStage):
    """One block of a transformer, as a layer from states to states.

    `projections` name its layers that make the attention's queries, keys and values.
    """

    def __init__(self, layer: nn.Module, frame: Frame, place: int, projections: list[str]) -> None:
        super().__init__()
        self.layer, self.projections = layer, projections
        self._of = frame, place  # in a tuple, since the frame's weights are not this layer's

    def forward(self, states: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and len(states) > (most := _records_at_once(states)):
            return torch.cat([self.forward(some) for some in states.split(most)])
        present = present_in(states)
        length = int(present.any(dim=0).nonzero().max()) + 1
        outputs = self._run(states[:, :length], present[:, :length]) * present[:, :length, None]
        return nn.functional.pad(outputs, (0, 0, 0, states.shape[1] - length))

    def attended(self, states: Tensor) -> Tensor:
        """Return what its `projections` are given, for states with no padding."""
        given: list[Tensor] = []

        def stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            given.append(inputs[0])
            raise _Enough

        first = self.layer.get_submodule(self.projections[0])
        with first.register_forward_pre_hook(stop), suppress(_Enough):
            self._run(states, present_in(states[:1]))
        return given[0]

    def continued(self, prefix: Tensor, tokens: Tensor) -> Tensor:
        """Return, for a first block, [token, 1, feature]: each token's state after the prefix.

        They go as one sequence, in which each sees the prefix and itself.
        """
        start, every = len(prefix), torch.arange(len(prefix) + len(tokens), device=tokens.device)
        sees = (every[:, None] == every) | ((every < start) & (every < every[:, None]))
        mask = torch.zeros_like(sees, dtype=torch.float32).masked_fill_(~sees, -torch.inf)
        given, places = torch.cat([prefix, tokens])[None], every.clamp(max=start)[None]
        call = self._of[0].calls(given, mask[None, None], position_ids=places)[0]
        return self._called(call.states, call)[0, start:, None]

    def _run(self, states: Tensor, present: Tensor) -> Tensor:
        frame, place = self._of
        with torch.no_grad():
            call = frame.calls(torch.zeros_like(present, dtype=torch.long), present.long())[place]
        return self._called(states, call)

    def _called(self, states: Tensor, call: Call) -> Tensor:
        returned = self.layer(states, *call.arguments, **call.keywords)
        first: Tensor = returned[0] if isinstance(returned, tuple) else returned
        return first


class MeanState(TokenStage):
    """The mean over a text's positions, after the model's last `norms`."""

    def __init__(self, norms: list[nn.Module]) -> None:
        super().__init__()
        self.norms = nn.Sequential(*norms)

    def forward(self, states: Tensor) -> Tensor:
        present = present_in(states)[..., None]
        mean: Tensor = (self.norms(states) * present).sum(dim=1) / present.sum(dim=1)
        return mean


def present_in(states: Tensor) -> Tensor:
    """Mark the positions of [record, position, feature] that are not padding."""
    return _from_the_start(states.detach().any(dim=2))


def _from_the_start(present: Tensor) -> Tensor:
    """An empty text is read as one token of padding, since attention needs something."""
    present[:, 0] = True
    return present


def _records_at_once(states: Tensor) -> int:
    return max(1, _TOKENS_AT_ONCE // states.shape[1])


def parts_of(model: nn.Module) -> tuple[Frame | None, list[TransformerBlock]]:
    """Return its frame and its blocks, which only a pretrained transformer has."""
    frame = next((layer for layer in model.modules() if isinstance(layer, Frame)), None)
    return frame, [layer for layer in model.modules() if isinstance(layer, TransformerBlock)]


class _Use(NamedTuple):
    """One call of a layer, with its first argument and its answer."""

    name: str
    layer: nn.Module
    given: Any
    returned: Any


def pretrained(spec: str, classes: int, rank: int | None) -> tuple[nn.Sequential, list[str]]:
    """Return the model, and what the user should hear of it."""
    folder = folder_of(spec)
    padding = padding_of(tokenizer_in(folder))
    backbone, missing = backbone_in(folder)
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
    return model, drawn_notices(spec, missing)


def drawn_notices(spec: str, missing: list[str]) -> list[str]:
    """Say which of the weights that are used the model's files lack, if any."""
    drawn = [name for name in missing if not name.startswith("pooler.")]
    notice = f"{spec} has no values for {listed(drawn, 4)}, so they are drawn at random"
    return [notice] if drawn else []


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
