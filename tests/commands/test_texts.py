"""Texts in the commands that are not about them."""

import copy
import json

import numpy as np
import pytest
import torch

import fedlpl
from fedlpl.models.network import seeded
from fedlpl_record import TraceWriter

SMALL = {"text": "note", "task": "tone>=7", "sensitive": "side", "max_tokens": 16, "clients": 4}
SMALL |= {"batch_size": 16, "rounds": 3, "probes": 40, "engine": "local", "device": "cpu"}
SMALL |= {"effort": 0.15}
APP = """
import zlib, pandas, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.hidden = nn.Embedding(1000, 16, padding_idx=0), nn.Linear(16, 16)
        self.out = nn.Linear(16, 2)

    def forward(self, ids):
        return self.out(self.hidden(self.words(ids).mean(dim=1)).tanh())

def tokenize(texts):
    rows = [[1 + zlib.crc32(word.encode()) % 999 for word in text.split()] for text in texts]
    return torch.tensor([row + [0] * (12 - len(row)) for row in rows])

def truth():
    table = pandas.read_csv("truth.csv")
    return tokenize(table["note"]), table["loud"], table[["side", "client"]]
"""


def test_assess_finds_the_make_up_and_the_tokens_and_shows_no_text(notes):
    result = fedlpl.assess(fedlpl.Assess(data=notes, defense="none", **SMALL))
    risks = {risk.risk: (risk.attack, risk.status) for risk in result.risks}
    assert risks["make-up"] == ("property", "leaks")
    assert risks["reconstruction"] == ("best", "leaks")
    assert not any(word in result.to_json() for word in notes["note"][0].split())


def test_adapters_give_the_writers_words_away_and_not_a_coin(notes, tiny):
    lora = {"model": tiny("gpt2"), "lora": 16, "sensitive": "side,coin", "rounds": 1}
    habits = [" ".join(text.split()[:3]) for text in notes["note"][:2]]
    wordy = notes.assign(note=notes["note"] + " " + np.where(notes["side"] == "l", *habits))
    study = fedlpl.Study(data=wordy, defense="none", game="natural", **SMALL | lora)
    side, coin = fedlpl.run(study).runs[0].whole_run
    assert side.auc > 0.9
    assert (side.verdict, coin.verdict) == ("leaks", "not shown")
    assert "spans of the adapters" in side.learners


def test_a_trace_is_attacked_again_and_opens_no_model_unasked(notes, tiny, fedlpl_command):
    notes.to_csv("notes.csv", index=False)
    few = {"sensitive": "none", "batch_size": 2, "model": (model := tiny("gpt2"))}
    kept = {"out": "run", "keep_trace": True, "defense": "none"}
    fedlpl.run(fedlpl.Study(data="notes.csv", **SMALL | few | kept))
    asked = ("attack", "run", "--attack", "tokens", "--attack", "dager", "--trials", 3, "--json")
    assert f"add --model {model}" in fedlpl_command(*asked).stderr
    found = json.loads(fedlpl_command(*asked, "--model", model).stdout)["results"]
    scores = {x["attack"]: x["score"] for x in found if x["headline"]}
    assert scores == pytest.approx({"tokens": 1, "dager": 1})


def test_a_recorded_app_is_read_through_its_own_tokenizer(notes, fedlpl_command, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    exec(APP, app := {})
    table = notes.assign(loud=1 * (notes["tone"] >= 7)).drop(columns="tone")
    table[:600].to_csv("own.csv", index=False)
    truth = table[600:].sort_values("side").assign(client=np.arange(400) // 16)
    truth.to_csv("truth.csv", index=False)
    model, trace = seeded(app["Net"], 0), TraceWriter("trace")
    for number in (1, 2):
        trace.sent(number, model)
        for client, rows in truth.groupby("client"):
            outputs = (own := copy.deepcopy(model))(app["tokenize"](rows["note"]))
            torch.nn.functional.cross_entropy(outputs, torch.tensor([*rows["loud"]])).backward()
            torch.optim.SGD(own.parameters(), 0.1).step()
            trace.received(client, own, len(rows))
        model = own
    flags = "attack trace --model app.py:Net --data own.csv --text note --task loud --json "
    flags += "--truth app.py:truth --optimizer sgd --local-epochs 1 --batch-size 16"
    assert "go together" in fedlpl_command(*flags.split(), "--sensitive", "side").stderr

    def found(*more):
        done = fedlpl_command(*flags.split(), "--tokenizer", "app.py:tokenize", *more)
        assert not done.exit_code, done.stderr
        return json.loads(done.stdout)

    assert found("--sensitive", "side")["runs"][0]["leakage"][0]["auc"] > 0.9
    assert found("--attack", "tokens")["results"][0]["score"] > 0.99
