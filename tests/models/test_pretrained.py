import importlib.util
import json
import shutil
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModel

from fedlpl import InputError, Study
from fedlpl.models.catalog import layer_names
from fedlpl.models.network import Network
from fedlpl.models.pretrained import pretrained
from fedlpl.preparation import fingerprints
from fedlpl.preparation.prepare import prepare

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_connection(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it called out"))


@pytest.fixture
def prepared(notes):
    usual = {"text": "note", "task": "tone>=7", "sensitive": "none", "defense": "none"}
    return lambda **own: prepare(Study(data=notes, engine="local", device="cpu", **usual | own))


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny("gpt2").removeprefix("hf:"), tmp_path / "model"))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "bert", "distilbert"])
def test_its_layers_compute_what_the_model_does_whatever_the_padding(kind, tiny):
    model, notices = pretrained(tiny(kind), 2, rank=2)
    assert layer_names(model) == ("embedding", "block1", "block2", "block3", "pool", "output")
    assert (notices, model[0].causal) == ([], not kind.endswith("bert"))
    texts, whole = [[1, 7, 9, 30, 4], [1, 12]], AutoModel.from_pretrained(tiny(kind)[3:]).eval()
    rows = torch.tensor([text + [model[0].padding] * (8 - len(text)) for text in texts])
    theirs = [whole(torch.tensor([text])).last_hidden_state[0].mean(dim=0) for text in texts]
    torch.testing.assert_close(model[:-1](rows), torch.stack(theirs), rtol=1e-3, atol=1e-4)


def test_lora_sends_adapters_and_the_output_layer_and_shares_the_rest(tiny):
    model = pretrained(tiny("llama"), 2, rank=4)[0]
    network = Network(model, CPU)
    assert len(network.weights) == 3 * 2 * (2 * 4 * 64) + 2 * 65  # queries and values
    assert not len(network.statistics)
    assert {x.data_ptr() for x in network.module.buffers()} == {
        x.data_ptr() for x in model.buffers()
    }


def test_a_text_is_cut_to_what_the_model_takes_and_a_special_token_in_it_stays_text(
    tiny, notes, prepared
):
    changed = notes.copy()
    changed.loc[:1, "note"] = [" ".join([notes["note"][0]] * 9), f"[END] {notes['note'][1]}"]
    settings = {"text": "note", "task": "tone>=7", "sensitive": "none", "model": tiny("gpt2")}
    scenario = prepare(Study(data=changed, **settings))
    assert scenario.data.records.inputs.shape == (1000, 16)
    assert scenario.data.records.inputs[1, 0] != scenario.data.encoding.vocabulary.padding
    assert any(
        "1 of the 1,000" in x and "takes no more" in x for x in scenario.data.dataset.notices
    )


def test_other_weights_in_the_folder_make_another_fingerprint(folder, prepared):
    before = fingerprints.of_model(prepared(model=f"hf:{folder}", lora=2))
    assert before == fingerprints.of_model(prepared(model=f"hf:{folder}", lora=2))
    weights = safetensors.torch.load_file(file := folder / "model.safetensors")
    safetensors.torch.save_file({name: x + 0.01 for name, x in weights.items()}, file)
    assert before != fingerprints.of_model(prepared(model=f"hf:{folder}", lora=2))


def test_pickled_weights_are_refused(folder, prepared):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        prepared(model=f"hf:{folder}")


@pytest.mark.parametrize("way", ["index", "config", "config's index", "adapter", "none"])
def test_no_file_of_the_model_can_name_pickled_weights(way, folder, prepared, monkeypatch):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(weights, folder / "adapter_model.bin")
    config = json.loads((folder / "config.json").read_text())
    shard = "model-1.safetensors" if way == "none" else "adapter_model.bin"
    index = json.dumps({"metadata": {}, "weight_map": dict.fromkeys(weights, shard)})
    if way in ("index", "none"):
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
        (folder / "model.safetensors.index.json").write_text(index)
    elif way == "adapter":
        adapter = {"peft_type": "LORA", "base_model_name_or_path": str(folder)}
        (folder / "adapter_config.json").write_text(json.dumps(adapter))
    else:
        (folder / "other.safetensors.index.json").write_text(index)
        named = shard if way == "config" else "other.safetensors.index.json"
        config["transformers_weights"] = named
    (folder / "config.json").write_text(json.dumps(config))
    unpickled = []
    monkeypatch.setattr(torch, "load", lambda file, **_: unpickled.append(file) or weights)
    if way == "none":
        assert "block1" in layer_names(prepared(model=f"hf:{folder}").model)
    else:
        with pytest.raises(InputError, match=r"holds an adapter|names 'adapter_model\.bin'"):
            prepared(model=f"hf:{folder}")
    assert not unpickled


@pytest.mark.parametrize("known", [False, True])
def test_a_repositorys_code_is_never_run(known, folder, prepared):
    (folder / "own.py").write_text(f"open({str(mark := folder / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    config["model_type"] = "gpt2" if known else "unheard-of"
    (folder / "config.json").write_text(json.dumps(config))
    if known:
        assert "block1" in layer_names(prepared(model=f"hf:{folder}").model)
    else:
        with pytest.raises(InputError, match="code from its repository, which fedlpl never runs"):
            prepared(model=f"hf:{folder}")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "hf:./nowhere"}, "no such folder"),
        ({"model": "hf:"}, "no such folder"),
        ({"lora": 4}, "--lora needs --model hf:NAME"),
        ({"model": "mlp"}, "the data is texts; use dan or hf:NAME"),
        ({"model": "dan", "text": None}, "takes texts; name their column with --text"),
        ({"model": "hf:gpt2", "text": None}, "takes texts or images; name the texts' column"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(settings, words, prepared):
    with pytest.raises(InputError, match=words):
        prepared(**settings)


def test_a_folder_that_lacks_a_part_and_a_rank_too_high_are_refused(folder, prepared):
    with pytest.raises(InputError, match="above the model's width of 64"):
        prepared(model=f"hf:{folder}", lora=65)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        prepared(model=f"hf:{folder}")


def test_without_the_extra_one_sentence_says_what_to_install(prepared, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x, *_: None if x == "peft" else find(x))
    with pytest.raises(InputError) as refusal:
        prepared(model="hf:gpt2")
    assert refusal.value.problems == [
        "--model hf:gpt2 needs transformers and peft; pip install 'fedlpl[text]'"
    ]
