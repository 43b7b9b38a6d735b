"""Apps whose targets are more than a label: survival times, quantiles, masks and texts."""

from dataclasses import replace

import pytest
import torch

from fedlpl import InputError
from fedlpl.commands.assess import assess_app
from fedlpl.commands.attack import open_trace
from fedlpl.commands.simulate import measure_system as attack
from fedlpl.config.attack import AttackSettings
from fedlpl.config.study import AssessApp
from fedlpl.report import screen, tables


@pytest.fixture
def flags(targets, tmp_path):
    """Records an app, and returns the settings that attack it."""

    def record(name, **changes):
        app, folder = targets.APPS[name], tmp_path / name
        if not folder.exists():
            app.record(folder)
        settings = {"folder": folder, "model": f"{targets.__file__}:{name}_model", "effort": 0.27}
        settings |= {"data": app.auxiliary(), "truth": app.clients(), "train": app.train}
        settings |= {"sensitive": "smoker,coin"} | changes
        return {key: value for key, value in settings.items() if value is not None}

    return record


@pytest.fixture
def opened(flags):
    return lambda name, **changes: open_trace(AttackSettings(**flags(name, **changes)))


@pytest.mark.parametrize(
    ("name", "label", "approximated"),
    [
        ("survival", "its targets, in bins", True),
        ("quantiles", "its targets, in bins", True),
        ("segmentation", "each class's share of its targets", False),
        ("outlines", "the mean of its targets", True),
        ("next_token", "a record has no label", False),
        ("last_word", "a record has no label", False),
        ("hub", "a record has no label", False),
    ],
)
def test_the_secret_leaks_and_a_coin_does_not(opened, name, label, approximated):
    result = attack(opened(name))
    secret, coin = result.runs[0].leakage
    assert (secret.verdict, coin.verdict) == ("leaks", "inconclusive")
    assert secret.auc >= 0.95
    assert abs(coin.auc - 0.5) < 3 * (1 / (3 * coin.trials)) ** 0.5  # chance's standard deviation
    assert label in screen.of_simulation(result).lead
    assert any("only approximates" in doubt for doubt in result.attack.doubts) == approximated
    assert not result.attack.whole_model


def test_what_the_label_tells_is_no_leak(opened, targets, tmp_path):
    targets.APPS["survival"].clients()[2].to_csv(truth := tmp_path / "truth.csv")
    result = attack(opened("survival", sensitive="smoker,echo", task="died", truth=truth))
    secret, echo = result.runs[0].leakage
    assert secret.verdict == "leaks"
    assert echo.label_only_auc > 0.8
    assert echo.verdict != "leaks"
    assert "taken to be its “died”" in result.attack.label


@pytest.mark.parametrize("name", ["segmentation", "next_token", "hub"])
def test_a_cross_entropy_at_each_position_is_the_apps_own(opened, targets, name):
    app, theirs = opened(name), targets.APPS[name]
    batch, model = app.own.records.subset(torch.arange(20).numpy()), app.model.raw
    ours = batch.loss.mean(app.model.outputs(model, batch.inputs), batch)
    rows = app.own.rows
    torch.testing.assert_close(
        ours, theirs.loss(model, rows.calling.unpacked(batch.inputs), rows.as_in_the_app(batch))
    )


def test_that_loss_needs_no_training_function(opened):
    imitation = opened("segmentation", train=None).imitation
    assert imitation.surrogate.training.rate == pytest.approx(0.1, rel=0.2)
    assert imitation.agreement > 0.9


@pytest.mark.parametrize(
    ("parted", "joined"),
    [
        (lambda x: (x[:, 0], x[:, 1].byte()), lambda x: torch.stack([x[0], x[1].long()], 1)),
        (lambda x: {"days": x[:, 0], "died": x[:, 1]}, lambda x: torch.stack([*x.values()], 1)),
    ],
    ids=["tuple", "dict"],
)
def test_targets_may_come_in_parts(opened, targets, parted, joined):
    app = targets.APPS["survival"]
    data, truth = ((x, parted(y), table) for x, y, table in (app.auxiliary(), app.clients()))

    def train(model, inputs, parts):
        assert type(parts) is type(data[1])
        app.train(model, inputs, joined(parts))

    in_parts = opened("survival", data=data, truth=truth, train=train)
    assert in_parts.imitation.agreement == opened("survival").imitation.agreement


def test_a_training_that_cannot_be_watched_leaves_a_doubt(opened, targets):
    def by_layer(model, inputs, lifetimes):
        return targets.cox(lambda x: model[1:](model[0](x)), inputs, lifetimes)

    app = opened("survival", train=replace(targets.APPS["survival"], loss=by_layer).train)
    assert "have --train call the whole model" in app.doubts[-1]
    assert attack(app).runs[0].leakage[0].verdict == "leaks"


def test_assess_finds_members_but_no_strangers(flags, targets, monkeypatch):
    app = replace(targets.APPS["next_token"], shares=(0.5, 0.5))  # as among the non-members
    monkeypatch.setitem(targets.APPS, "next_token", app)

    def risks(truth):
        found = assess_app(AssessApp(**flags("next_token", sensitive="smoker", truth=truth)))
        assert tables.training(found).rows[0][1:3] == ["-", "-"]
        return {risk.risk: risk for risk in found.risks}

    found = risks(app.clients())
    assert (found["membership"].status, found["labels"].status) == ("leaks", "inconclusive")
    assert "one for each pixel or token" in found["labels"].reason
    assert risks(app.clients(seed=1))["membership"].status != "leaks"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("survival", {"train": None}, r"targets of shape \[2\] and outputs .*\[1\].* with --train"),
        ("quantiles", {"train": None}, r"do not show the loss; .* with --train"),
        ("segmentation", {"metric": "auroc"}, "a model that predicts no label; leave it out"),
        ("segmentation", {"task": "organ"}, "--task.*organ"),
        ("survival", {"truth": "truth.csv"}, "--truth needs --task"),
    ],
)
def test_what_is_lacking_is_named(opened, targets, tmp_path, monkeypatch, name, changes, message):
    monkeypatch.chdir(tmp_path)
    targets.APPS[name].clients()[2].to_csv("truth.csv")
    with pytest.raises(InputError, match=message):
        opened(name, **changes)
