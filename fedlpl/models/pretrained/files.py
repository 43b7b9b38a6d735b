"""Finds and opens the files that `--model hf:NAME` names. No code of theirs is ever run."""

import importlib.util
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from fedlpl.errors import InputError

PREFIX = "hf:"
_WEIGHTS, _INDEX = "model*.safetensors", "model.safetensors.index.json"
_NEEDED = [
    *("config.json", _WEIGHTS, _INDEX, "tokenizer*", "vocab.*"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "s*piece*.model"),
]
_AS_DATA: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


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


def config_in(folder: Path) -> Any:
    """Load a model's config, and refuse the kinds of model that cannot be used."""
    from transformers import AutoConfig

    with _opening(folder, "config.json"):
        config = AutoConfig.from_pretrained(folder, **_AS_DATA)
    unusual = ("is_encoder_decoder", "quantization_config")
    if any(getattr(config, x, None) for x in unusual) or not hasattr(config, "vocab_size"):
        raise InputError(
            f"--model: {config.model_type} in {folder} is an encoder-decoder, quantized, or not "
            "for text alone; choose a plain encoder or a causal model"
        )
    return config


def tokenizer_in(folder: Path) -> Any:
    """Load the tokenizer that was saved with a model."""
    from transformers import AutoTokenizer

    config = config_in(folder)
    with _opening(folder, "tokenizer"):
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


def backbone_in(folder: Path) -> tuple[Any, list[str]]:
    """Return the model without a head, and the weights that its files lack."""
    from transformers import AutoModel

    config = config_in(folder)
    _refuse_other_weights(folder, config)
    with _opening(folder, "weights"):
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
        with _opening(folder, source):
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
        if any(cached.glob(_WEIGHTS)) and any(cached.glob("tokenizer*")):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=_NEEDED))
    except Exception as error:
        raise InputError(
            f"--model hf:{name} is no folder, and could not be downloaded "
            f"({type(error).__name__}); check the name and the network, or give a folder"
        ) from error


@contextmanager
def _opening(folder: Path, what: str) -> Iterator[None]:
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
