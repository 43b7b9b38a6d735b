"""Each kind of app gives its secret away, and a coin is no secret of any."""

from dataclasses import replace

import pytest
import torch

from fedlpl import InputError
from fedlpl.commands.attack import open_trace
from fedlpl.commands.simulate import measure_system as attack
from fedlpl.config.attack import AttackSettings
from fedlpl.report import app as report

RECIPE = {"optimizer": "sgd", "local_epochs": 1, "batch_size": 32}  # which spares the search


@pytest.fixture
def opened(clinics, tmp_path):
    def record(name, changes=None, **flags):
        folder = tmp_path / str(len([*tmp_path.iterdir()]))
        clinics.record(replace(clinics.KINDS[name], **changes or {}), folder)
        settings = clinics.flags(name, folder) | {"sensitive": "smoker", "effort": 0.27} | flags
        return open_trace(AttackSettings(**{k: v for k, v in settings.items() if v is not None}))

    return record


@pytest.mark.parametrize(
    ("name", "assumed"),
    [
        ("body", "keep layer 2 to themselves. The attacker assumes that each one starts them from"),
        ("head", "does not hold layer 0. The attacker assumes that they are frozen"),
        ("adapter", "does not hold first, last"),
        ("differences", "taken for new weights minus old"),
        ("scaffold", "several records of the model's shape (model, control)"),
        *((name, "") for name in ("batchnorm", "regression", "multilabel", "embedding", "dicts")),
    ],
)
def test_the_secret_is_found_and_a_coin_is_not(opened, name, assumed):
    result = attack(opened(name, sensitive="smoker,coin0", **RECIPE))
    secret, coin = result.runs[0].leakage
    assert secret.auc >= 0.95
    assert secret.verdict != "not shown"
    assert coin.verdict == "inconclusive"
    assert abs(coin.auc - 0.5) < 3 * (1 / (3 * coin.trials)) ** 0.5  # chance's standard deviation
    assert assumed in " ".join(report.sentences(result))
    if name == "batchnorm":
        assert "ridge on BatchNorm's statistics" in secret.learners


def test_fedbn_hides_the_statistics_and_gives_no_comfort(opened):
    result = attack(opened("fedbn", **RECIPE))
    assert result.runs[0].leakage[0].verdict != "not shown"
    assert "keep layer 1 to themselves" in result.attack.assumptions[1]
    assert not result.attack.whole_model


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", {"epochs": 1, "batch_size": 32, "sampler": None, "rate": 0.08}),
        ("epochs", {"epochs": 5, "rate": 0.08}),
        ("gradients", {"batch_size": None, "rate": 1.0}),
        ("adam", {"epochs": 1, "rate": 0.01}),
        ("sampler", {"sampler": (1, 4), "rate": 0.08}),
    ],
)
def test_the_recipe_is_inferred(opened, name, expected):
    imitation = opened(name).imitation
    found = {key: getattr(imitation.surrogate.training, key) for key in expected}
    assert found == {key: x and pytest.approx(x, rel=0.2) for key, x in expected.items()}
    assert ("Adam" in imitation.description) == (name == "adam")
    assert imitation.agreement > 0.9


def test_three_sites_get_a_verdict_from_probes_and_their_shares(opened):
    result = attack(opened("three", **RECIPE))
    (probes,), guesses = result.runs[0].whole_run, result.attack.properties[0].guesses
    assert (probes.verdict, probes.auc >= 0.95, result.runs[0].leakage) == ("leaks", True, [])
    by_name = {guess.client: guess for guess in guesses}
    assert probes.shares == [by_name[f"clinic 0{n}"].estimated_share for n in range(3)]
    assert probes.share_intervals == [by_name[f"clinic 0{n}"].interval for n in range(3)]
    assert all(x.interval[0] <= x.share <= x.interval[1] for x in guesses)
    assert probes.share_error < 0.1 < probes.label_only_share_error
    assert "That rests on the imitation" in report.sentences(result)[0]
    coin = attack(opened("three", sensitive="coin0", **RECIPE)).runs[0].whole_run[0]
    assert coin.verdict == "inconclusive"


def test_the_advice_fits_what_was_given(opened, clinics):
    (noisy,) = attack(opened("noisy", **RECIPE)).runs[0].leakage
    assert "noise may hide" in noisy.inconclusive_reason
    assert "--train" not in noisy.inconclusive_reason
    flagged = opened("plain", **RECIPE, learning_rate=0.8).doubts[0]
    assert "times as long" in flagged
    assert "check --optimizer, --learning-rate" in flagged
    own = opened("adam", train=f"{clinics.__file__}:plain_training").doubts[0]
    assert "check that --train does all" in own
    assert not opened("plain", train=f"{clinics.__file__}:plain_training").doubts


def test_other_arrays_are_a_doubt_until_train_returns_them(opened, clinics):
    def with_means(new, old, inputs):
        return {"model": clinics.noised(new), "prototype": {"mean": inputs.mean(dim=0)}}

    (blind,) = attack(source := opened("plain", {"reply": with_means}, **RECIPE)).runs[0].leakage
    assert blind.verdict == "inconclusive"
    assert "also hold prototype/mean" in source.doubts[-1]
    train = f"{clinics.__file__}:training_with_means"
    assert attack(opened("plain", {"reply": with_means}, train=train)).runs[0].leakage[0].auc > 0.95


def test_what_cannot_be_attacked_is_refused_with_the_reason(opened, clinics):
    with pytest.raises(InputError, match="nothing was trained"):
        opened("plain", {"reply": lambda new, old, inputs: old})

    def narrower(new, old, inputs):
        return new | {"0.bias": new["0.bias"][:20]}

    with pytest.raises(InputError, match=r"0.bias is \[20\] there .* same size for every client"):
        opened("plain", {"reply": narrower})

    def with_a_decoder(new, old, inputs):
        return new | {"decoder": new["decoder"] + torch.rand(3)}

    changes = {"model": clinics.Decoding, "reply": with_a_decoder}
    with pytest.raises(InputError, match=r"clients train decoder, .* with --train"):
        opened("plain", changes, model=f"{clinics.__file__}:Decoding", **RECIPE)
