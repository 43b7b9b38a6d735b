import pandas as pd
import pytest

import fedlpl
from fedlpl import Bench, InputError
from fedlpl.models.pretrained import folder_of
from fedlpl.report import delivery


@pytest.fixture
def bench(notes):
    def run(attack, data=notes, **settings):
        usual = {"text": "note", "task": "tone>=7", "trials": 3, "max_tokens": 12, "clients": 4}
        where = {"data": data, "engine": "local", "device": "cpu", "examples": True}
        result = fedlpl.run_bench(Bench(attack=attack, **where, **usual | settings))
        assert not any(x.cause for x in result.results), result.results[0].cause
        return result, {x.metric: x for x in result.results}

    return run


@pytest.mark.parametrize(
    "settings", [{}, {"share": "updates", "rounds": 2}, {"defense": "secagg"}, {"model": "bert"}]
)
def test_tokens_names_them_all(settings, bench, tiny):
    model = {"model": tiny("bert")} if "model" in settings else {}
    result, found = bench("tokens", batch_size=4, **settings | model)
    assert list(found) == ["token_f1", "bag_f1", "exact_bags"]
    assert found["token_f1"].score > 0.99 > 0.8 > found["token_f1"].baseline
    assert "rarest tokens" in delivery.page(result)


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 8},
        {"batch_size": 2, "defense": "secagg"},
        {"batch_size": 4, "defense": "noise:scale=0.1"},
    ],
)
def test_tokens_tells_which_text_has_which(settings, bench):
    found = bench("tokens", **settings)[1]
    assert found["bag_f1"].score > 0.95 > 0.5 > found["bag_f1"].baseline
    assert found["exact_bags"].score > 0.8 > 0 == found["exact_bags"].baseline


def test_tokens_tells_no_texts_apart_under_ldp(bench):
    found = bench("tokens", batch_size=8, defense="ldp:epsilon=1")[1]
    assert found["bag_f1"].score < found["bag_f1"].baseline
    assert found["exact_bags"].score == 0


def test_a_wrong_split_loses_no_token(bench, monkeypatch):
    def every_text_has_all(rows, usual, texts, noise):
        return rows.new_ones(texts, len(rows))

    monkeypatch.setattr("fedlpl.attacks.text.token_shares", every_text_has_all)
    found = bench("tokens", batch_size=8, max_tokens=4, trials=4)[1]
    assert found["token_f1"].score == 1 > found["bag_f1"].score


def test_tokens_sees_through_light_noise(bench):
    found = bench("tokens", batch_size=4, defense="noise:scale=0.3")[1]["token_f1"]
    assert (found.verdict, found.score > 0.9) == ("leaks", True)


@pytest.mark.parametrize(
    ("kind", "rank"), [("gpt2", None), ("gpt2", 56), ("llama", None), ("llama", 56)]
)
def test_dager_recovers_every_text(kind, rank, bench, tiny):
    found = bench("dager", model=tiny(kind), lora=rank, batch_size=4)[1]
    assert (found["exact_texts"].score, found["exact_texts"].baseline) == (1, 0)


@pytest.mark.parametrize("settings", [{"lora": 8, "batch_size": 4}, {"batch_size": 16}])
def test_dager_says_when_tokens_outnumber_the_rank(settings, bench, tiny):
    found = bench("dager", model=tiny("gpt2"), **settings)[1]["rouge_l"]
    assert found.verdict == "inconclusive"
    assert "outnumber" in found.inconclusive_reason
    assert "no privacy" in found.inconclusive_reason


def test_dager_is_blind_under_ldp(bench, tiny):
    found = bench("dager", model=tiny("gpt2"), batch_size=4, defense="ldp:epsilon=2")[1]
    assert {x.verdict for x in found.values()} == {"not shown"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"setting": "split"}), ("gpt2", {"layer": "block3"}), ("bert", {})],
)
def test_hidden_states_give_the_texts_away(kind, settings, bench, tiny):
    found = bench("hidden-states", model=tiny(kind), batch_size=4, **{"layer": "block1"} | settings)
    assert found[1]["exact_texts"].score > 0.8


def test_a_text_is_a_member(bench):
    assert bench("membership", batch_size=8)[1]["auc"].score > 0.95


@pytest.mark.parametrize(
    ("attack", "kind", "words"),
    [
        *((name, None, "the data is texts") for name in ("dlg", "tableak", "analytic", "decoder")),
        *((name, None, "the data is texts") for name in ("imprint", "sme", "sratta")),
        ("dager", "bert", "needs a causal transformer"),
        ("tokens", "gpt2", "the embedding is not trained"),
        ("hidden-states", "gpt2", "--layer block1"),
    ],
)
def test_an_attack_that_does_not_fit_is_refused_by_name(attack, kind, words, bench, tiny):
    with pytest.raises(InputError, match=f"--attack {attack}: .*{words}"):
        bench(attack, **({"model": tiny(kind), "lora": 2} if kind else {}))


@pytest.mark.slow
def test_dager_on_the_real_distilgpt2(bench):
    try:
        folder_of(model := "hf:distilbert/distilgpt2")
    except InputError as error:
        pytest.skip(f"distilgpt2 cannot be had: {error}")
    texts = [f"Guest {number} <lost> keys" for number in range(200)]
    table = pd.DataFrame({"note": texts, "tone": [3, 8] * 100})
    result, found = bench(
        "dager", table, model=model, lora=32, batch_size=2, max_tokens=5, trials=1
    )
    assert found["exact_texts"].score == 1
    assert "&lt;lost" in delivery.page(result)
