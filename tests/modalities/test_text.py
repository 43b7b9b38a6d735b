import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedlpl
from fedlpl import InputError, Study
from fedlpl.data.catalog import for_study
from fedlpl.data.vocabulary import BytePairs
from fedlpl.modalities.base import Paired
from fedlpl.modalities.registry import MODALITIES
from fedlpl.modalities.spaces import Tokens, rouge_l
from fedlpl.preparation.prepare import prepare

ODD = [
    "",
    "null",
    "你好。世界",
    "مرحبا بالعالم",
    "हिन्दी में",
    "👩‍👩‍👧 🎉",
    "<b>x</b>",
    "ab " * 50_000,
]
USUAL = {"text": "note", "task": "tone>=7", "sensitive": "side", "defense": "none"}


def study(data, **settings):
    return Study(data=data, engine="local", device="cpu", **USUAL | settings)


def test_any_script_and_length_is_read_and_what_is_cut_gets_a_notice(notes, tmp_path):
    odd = notes.copy()
    odd.loc[: len(ODD) - 1, "note"] = ODD
    odd.to_csv(file := tmp_path / "odd.csv", index=False)
    scenario = prepare(study(file, max_tokens=64))
    rows, vocabulary = scenario.data.records.inputs, scenario.data.encoding.vocabulary
    assert [vocabulary.text(row.tolist()) for row in rows[: len(ODD) - 1]] == ODD[:-1]
    assert scenario.model(rows[: len(ODD)]).isfinite().all()
    said = "\n".join(scenario.data.dataset.notices)
    assert "1 of the 1,000 texts are cut to their first 64 tokens" in said
    assert "1 of the 1,000 texts are empty" in said


def test_paragraphs_with_commas_are_no_rows(tmp_path):
    texts = ["Cafe\u0301.", "One, two, three.\nFour, five, six.", "So, so.\r\n\r\nNo, no, no."]
    pd.DataFrame({"note": texts, "a": [1, 2, 3], "b": list("xyz")}).to_csv(
        tmp_path / "t.csv", index=False
    )
    read = for_study(Study(data=tmp_path / "t.csv", text="NOTE")).texts
    assert read.tolist() == ["Caf\xe9.", texts[1], texts[2].replace("\r", "")]


def test_the_vocabulary_owes_nothing_to_the_clients_rows(notes):
    first = prepare(study(notes))
    changed = notes.copy()
    changed.loc[first.data.split.training, "note"] = "confidential " * 3
    second = prepare(study(changed))
    assert torch.equal(*(x.data.records.inputs[first.data.split.attacker] for x in (first, second)))
    assert len(second.data.encoding.vocabulary.tokens(["confidential"], 99)[0]) > 3


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text("ab é猫,", max_size=40), min_size=1, max_size=5))
def test_byte_pairs_lose_only_case_and_spacing(texts):
    pairs = BytePairs(texts[1:] * 2)
    assert pairs.text(pairs.tokens(texts, 999)[0]) == " ".join(texts[0].split())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(*[st.lists(st.integers(1, 4), min_size=1, max_size=12)] * 2)
def test_rouge_l_is_the_f1_of_the_longest_common_subsequence(true, guessed):
    table = np.zeros((len(true) + 1, len(guessed) + 1))
    for i, j in np.ndindex(len(true), len(guessed)):
        match = table[i, j] + (true[i] == guessed[j])
        table[i + 1, j + 1] = max(match, table[i, j + 1], table[i + 1, j])
    assert rouge_l(true, guessed) == pytest.approx(2 * table[-1, -1] / (len(true) + len(guessed)))


def test_scores_leave_out_padding_and_marks():
    space = Tokens(5, 20, 0, (0, 1), torch.device("cpu"))
    true, guessed = space.rows([[1, 2, 3, 4, 5], [1, 6]]), space.rows([[1, 2, 3, 9], [6]])
    found = MODALITIES["text"].recovery(space, Paired(true, guessed, None), {})
    assert {name: float(x.double().mean()) for name, x in found.items()} == pytest.approx(
        {
            "rouge_l": 11 / 14,
            "exact_texts": 0.5,
            "rouge_1": 11 / 14,
            "rouge_2": 0.7,
            "token_f1": 2 / 3,
        }
    )


def test_bags_are_paired_and_scored_in_any_order():
    space = Tokens(4, 20, 0, (0,), torch.device("cpu"))
    true, guessed = space.rows([[2, 3, 2, 4], [5, 6]]), space.rows([[6, 9], [4, 3, 2]])
    found = MODALITIES["text"].recovery(space, Paired(true, guessed, None, pooled=True), {})
    assert found["bag_f1"].tolist() == pytest.approx([1, 0.5])
    assert found["exact_bags"].tolist() == [True, False]


def test_a_rule_makes_the_label_and_its_columns_are_no_inputs(notes):
    table = notes.drop(columns="note").assign(tone=notes["tone"].mask(notes.index < 5))
    scenario = prepare(study(table, text=None, task="TONE >= 7 | coin=heads"))
    holds = (table["tone"] >= 7) | (table["coin"] == "heads")
    expected = np.where(holds, "yes", "no")[holds | table["tone"].notna()]
    assert (np.array(scenario.data.labels.classes)[scenario.data.labels.codes] == expected).all()
    assert scenario.data.inputs == ("side",)
    assert prepare(scenario.study, dataset=scenario.data.dataset).data.inputs == ("side",)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "tone>=70"}, "only one value"),
        ({"task": "tune>=7"}, "no column 'tune'"),
        ({"task": "side>3"}, "holds categories"),
        ({"sensitive": "tone>=7"}, "is the task's label"),
        ({"text": "nope"}, "--text: the DataFrame has no column 'nope'"),
        ({"sensitive": "note"}, "note is the model's input"),
        ({"text": None, "max_tokens": 9}, "--max-tokens needs --text"),
    ],
)
def test_mistakes_are_named(settings, words, notes):
    with pytest.raises(InputError, match=words):
        prepare(study(notes, **settings))


def test_a_dropped_text_is_pointed_out(notes):
    assert "--text COLUMN" in for_study(Study(data=notes)).notices[0]


def test_the_writers_words_leak_over_the_run_and_a_coin_does_not(notes):
    sizes = {"rounds": 3, "clients": 4, "batch_size": 16, "probes": 40, "max_tokens": 24}
    (run,) = fedlpl.run(study(notes, sensitive="side,coin", **sizes)).runs
    side, coin = run.whole_run
    assert (side.verdict, coin.verdict) == ("leaks", "not shown")
    assert side.auc > 0.95
    assert "token counts in the embedding" in side.learners
