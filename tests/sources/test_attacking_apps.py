import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.serverapp.strategy import FedAvg

from fedlpl import InputError, Result
from fedlpl.attacks.property.priors import Population
from fedlpl.commands.attack import open_trace
from fedlpl.commands.simulate import measure_system as attack
from fedlpl.config.attack import AttackSettings
from fedlpl.config.optimizers import Adam
from fedlpl.flower import Recording, RecordingMod
from fedlpl.games import whole_run
from fedlpl.metrics.gain import Drawn
from fedlpl.metrics.judge import GOOD_AGREEMENT
from fedlpl.metrics.leakage import References, Secret
from fedlpl.modalities.registry import MODALITIES
from fedlpl.report import delivery
from fedlpl.sources.app.rounds import Rounds
from fedlpl.sources.app.run import choose_run
from fedlpl.sources.budget import ImitationBudget
from fedlpl_record import TraceWriter, exchanges

TASK = Path(__file__).with_name("their_task.py")
CLIENTS = 40
FLAGS = {"model": f"{TASK}:Net", "data": f"{TASK}:auxiliary", "sensitive": "shown"}
HOLDERS = Secret("a", "a=1", True, "holders", "server")
FLAGS |= {"effort": 0.15}


@pytest.fixture(scope="module")
def trace(run_app, task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    run_app(FedAvg(fraction_evaluate=0.0), CLIENTS, rounds=3, mods=[RecordingMod(folder)])
    task.truth(CLIENTS).to_csv(folder / "truth.csv", index=False)
    return folder


@pytest.fixture
def opened(trace):
    return lambda folder=trace, **flags: open_trace(AttackSettings(folder=folder, **FLAGS | flags))


def population_of(labels, holds, classes):
    counts = np.bincount(holds * classes + labels, minlength=2 * classes)
    one = np.zeros(1, dtype=np.int64)
    return Population(counts.reshape(1, 1, 2, -1) / len(labels), one, holds.mean()[None], [one])


def words(**flags):
    return [word for name, value in (FLAGS | flags).items() for word in (f"--{name}", value)]


def test_with_the_truth_it_finds_a_leak_and_no_echo_of_the_label(trace, fedlpl_command):
    flags = words(sensitive="shown,echo", task="outcome", truth=trace / "truth.csv", out="found")
    outcome = fedlpl_command("attack", trace, *flags)
    assert "The server learns more than the labels tell about shown=yes" in outcome.stdout
    result = Result.load("found")
    shown, echo = result.runs[0].leakage
    assert (shown.verdict, shown.trials, echo.verdict) == ("leaks", CLIENTS, "inconclusive")
    assert shown.auc > 0.9
    assert echo.label_only_auc > 0.6
    # With the labels matched, nothing is left of `echo` for the control to find either.
    assert [sought.control_passed for sought in result.attack.properties] == [True, False]
    assert result.attack.imitation.startswith("one epoch of SGD")
    assert result.attack.agreement > 0.9
    assert "FAILED" in Path("found/report.html").read_text()


def test_without_the_truth_it_guesses_and_scores_nothing(trace, task, fedlpl_command):
    outcome = fedlpl_command("attack", trace, *words(train=f"{TASK}:train", out="guess"), "--json")
    result = json.loads(outcome.stdout)
    assert result["runs"][0]["leakage"] == []
    (sought,) = result["attack"]["properties"]
    shares = task.truth(CLIENTS).groupby("client")["shown"].agg(lambda own: (own == "yes").mean())
    pairs = [(guess["score"], shares[int(guess["client"])]) for guess in sought["guesses"]]
    assert np.corrcoef(np.transpose(pairs))[0, 1] > 0.8
    assert {guess["share"] for guess in sought["guesses"]} == {None}
    assert sought["control_passed"]
    assert "It cannot show that a guess is right" in Path("guess/report.html").read_text()


def test_the_truth_may_change_by_round_and_text_stays_text(opened, task, tmp_path):
    name = "<script>[bold]"
    truth = task.truth(12).rename(columns={"shown": name, "client": "Client"})
    by_round = pd.concat(truth.assign(round=number) for number in (1, 3))
    inputs, labels, table = task.auxiliary()
    encoded = pd.DataFrame(inputs.numpy()).add_prefix("x")
    encoded.assign(**{name: table["shown"], "y": labels.numpy()}).to_csv(
        tmp_path / "a.csv", index=False
    )
    flags = {"data": str(tmp_path / "a.csv"), "sensitive": name, "drop": name, "task": "y"}
    by_round.assign(y=(by_round["outcome"] == "Good") * 1).to_csv(tmp_path / "t.csv", sep=";")
    result = attack(opened(**flags, truth=tmp_path / "t.csv"))
    (leak,) = result.runs[0].leakage
    assert (leak.game, leak.trials, leak.model_input) == ("natural", 24, False)
    assert leak.effective_trials == pytest.approx(12)
    assert leak.auc > 0.8
    assert "96 updates have no rows" in result.data.notices[0]
    assert "<script>" not in delivery.page(result)


def test_another_encoding_shows_as_poor_agreement(opened):
    flags = {"data": f"{TASK}:otherwise_encoded", "train": f"{TASK}:train"}
    assert opened(**flags).imitation.agreement < GOOD_AGREEMENT


def test_the_fit_finds_the_optimizer_and_added_noise(run_app, task, opened, tmp_path):
    def noisy_adam(model, inputs, labels):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for batch in torch.randperm(len(labels)).tensor_split(2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)

    strategy = Recording(FedAvg(fraction_evaluate=0.0), tmp_path)
    run_app(strategy, 30, rounds=1, train=noisy_adam)
    imitation = opened(tmp_path).imitation.surrogate
    assert imitation.training.optimizer == Adam()
    assert imitation.training.rate == pytest.approx(0.01, rel=0.5)
    assert imitation.noise == pytest.approx(0.03, rel=0.3)


def test_shadows_take_the_buffers_that_were_sent(run_app, task, opened, tmp_path):
    run_app(Recording(FedAvg(fraction_evaluate=0.0), tmp_path), 10, rounds=1, model=task.Projected)
    flags = {"model": f"{TASK}:Projected", "train": f"{TASK}:train", "seed": 1}
    assert opened(tmp_path, **flags).imitation.agreement > GOOD_AGREEMENT


def test_accuracy_does_not_depend_on_the_order_of_the_rows(opened):
    data = opened(data=f"{TASK}:sorted_by_label", train=f"{TASK}:train").data
    labels = data.records.labels[data.split.held_out[:500]]
    assert float(labels.float().mean()) == pytest.approx(0.3, abs=0.06)


def test_label_counts_keep_their_sum_when_they_shrink():
    spend = ImitationBudget.of([3000], MODALITIES["table"], weights=1)
    assert spend.shrunk(np.array([2400, 0, 600])).tolist() == [800, 0, 200]
    assert spend.shrunk(np.ones(900)).sum() == 300


def test_the_rate_is_the_apps_though_shadows_are_smaller(opened, monkeypatch):
    monkeypatch.setattr(type(MODALITIES["table"]), "surrogate_records", 20)
    found = opened(train=f"{TASK}:train")
    assert found.budget.stretch > 2.5
    assert attack(found).runs[0].learning_rate == pytest.approx(0.05, rel=0.3)


def test_the_speed_counts_from_the_end_of_the_first_round(tmp_path, monkeypatch):
    for second, (number, node) in enumerate((n, node) for n in (1, 2) for node in range(4)):
        with monkeypatch.context() as patch:
            patch.setattr(exchanges.time, "time", lambda now=second: now)
            arrays = {"a": {"0": np.ones(1)}}
            replies = [(exchanges.Sender(node), arrays)]
            exchanges.Exchange(1, number, str(node), arrays, replies).write(tmp_path)
    assert choose_run(tmp_path, None).updates_per_second == 1


def test_a_stray_cell_gets_a_remedy_that_this_command_has(opened, task, tmp_path):
    truth = task.truth(3)
    truth.assign(age=["old", *range(1, len(truth))]).to_csv(tmp_path / "t.csv", index=False)
    flags = {"truth": tmp_path / "t.csv", "task": "outcome", "train": f"{TASK}:train"}
    with pytest.raises(InputError, match=r"age is 'old'.* with --read missing=old$"):
        opened(**flags, examples=True)
    with pytest.raises(InputError, match=r"with --read missing=TEXT$") as caught:
        opened(**flags)
    assert "'old'" not in str(caught.value)
    assert len(opened(**flags, read="missing=old").data.split.training) == len(truth)


@pytest.mark.parametrize(
    ("chosen", "shared"),
    [
        (lambda names: names, "0 1 3"),
        (lambda names: [x for x in names if x.endswith(("weight", "bias"))], "0 1 3"),
        (lambda names: [x for x in names if not x.startswith("1.")], "0 3"),
        (lambda names: names[-2:], "3"),
    ],
)
def test_arrays_without_names_are_matched_by_shape(task, tmp_path, chosen, shared):
    model, trace = task.with_batch_norm(), TraceWriter(tmp_path)
    sent = [model.state_dict()[name] for name in chosen(list(model.state_dict()))]
    trace.sent(1, sent)
    trace.received(5, [x - 0.01 * x.is_floating_point() for x in sent])
    rounds = Rounds(choose_run(tmp_path, None), model)
    assert rounds.shared == [f"{layer}.{x}" for layer in shared.split() for x in ("weight", "bias")]
    torch.testing.assert_close(rounds.first.updates, torch.full_like(rounds.first.updates, 0.01))


def test_a_model_keeps_its_own_number_of_classes(run_app, task, opened, tmp_path):
    run_app(Recording(FedAvg(fraction_evaluate=0.0), tmp_path), rounds=1, model=task.of_ten)
    found = opened(tmp_path, model=f"{TASK}:of_ten", train=f"{TASK}:train")
    assert len(found.data.labels.classes) == 10


def test_one_flat_vector_is_split_and_the_latest_run_is_taken(task, tmp_path):
    flat = torch.nn.utils.parameters_to_vector((model := task.Net()).parameters())
    for step in (0.01, 0.02):
        (trace := TraceWriter(tmp_path)).sent(1, flat)
        trace.received(5, flat - step)
    run = choose_run(tmp_path, None)
    assert "latest of the runs" in run.notices[0]
    assert float(Rounds(run, model).first.updates.mean()) == pytest.approx(0.02)


def test_layers_of_the_same_shape_are_told_apart_by_keep_local(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(2)))
    (trace := TraceWriter(tmp_path)).sent(1, sent := list(model[1].parameters()))
    trace.received(5, [x + 0.01 for x in sent])
    run = choose_run(tmp_path, None)
    assert Rounds(run, model).guessed
    told = Rounds(run, model, local=["0.weight", "0.bias"])
    assert (told.shared, told.guessed) == (["1.weight", "1.bias"], False)


def test_an_attacker_that_is_well_ahead_on_too_few_clients_is_inconclusive():
    above = np.arange(20) % 2 == 1
    scores = above + np.linspace(-0.8, 0.8, 20)
    drawn = [Drawn(np.array([client]), above[[client]]) for client in range(20)]
    odds = np.random.default_rng(0).normal(size=20)
    leak = whole_run.ranked(HOLDERS, range(20), drawn, above, scores, odds, [], References(12))
    assert leak.auc > 0.9
    assert "too few to rule out luck" in leak.inconclusive_reason


def test_the_normal_law_carries_on_from_the_exact_baseline(monkeypatch):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=5000)
    population = population_of(labels, rng.random(5000) < 0.2 + labels / 5, 3)
    own = np.repeat([0, 1, 2], [150, 160, 190])
    exact = whole_run.label_only_odds(population, 0, own)
    monkeypatch.setattr(whole_run, "_MAX_EXACT", 0)
    assert whole_run.label_only_odds(population, 0, own) == pytest.approx(exact, rel=0.02)
    assert exact > 0.5


def test_labels_that_mislead_do_not_make_a_blind_attacker_a_leak():
    """Within a client the property goes with label 1, and between clients with label 0."""
    rng, lean = np.random.default_rng(0), np.repeat(np.linspace(0, 1, 60), 100)
    labels = (rng.random(6000) < 0.65 - 0.3 * lean).astype(np.int64)
    holds = rng.random(6000) < 0.05 + 0.4 * lean + 0.4 * labels
    rows, population = np.arange(6000).reshape(60, -1), population_of(labels, holds, 2)
    leak = whole_run.ranked(
        HOLDERS,
        range(60),
        [Drawn(own, holds[own]) for own in rows],
        holds[rows].mean(axis=1) > holds.mean(),
        rng.normal(size=60),
        np.array([whole_run.label_only_odds(population, 0, labels[own]) for own in rows]),
        [],
        References(2),
    )
    assert leak.label_only_auc > 0.8
    assert leak.verdict == "not shown"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"model": f"{TASK}:with_batch_norm"}, "--model does not match what was sent in .*0000001"),
        ({"data": "adult"}, "cannot know how your app encodes it"),
        ({"data": f"{TASK}:train"}, "raised TypeError .* no argument"),
        ({"data": f"{TASK}:Net"}, "must return inputs, labels, table"),
        ({"train": f"{TASK}:auxiliary"}, "must take a model, inputs and labels"),
        ({"sensitive": "shwon"}, "did you mean 'shown'"),
        ({"train": f"{TASK}:train", "local_epochs": 2}, "--local-epochs is part of the recipe"),
        ({"optimizer": "adm"}, "did you mean 'adam'"),
        ({"keep_local": "tail"}, "no layer 'tail'.*body.0, head"),
        ({"objective": "multilabel", "data": f"{TASK}:per_token"}, "needs targets of 0 and 1"),
        ({"data": f"{TASK}:per_token"}, "do not show the loss; .* with --train"),
        ({"trials": 3}, "--trials is for --attack"),
        ({"run": 3}, "holds no run 3"),
    ],
)
def test_what_does_not_fit_is_refused_first(opened, flags, complaint):
    with pytest.raises(InputError, match=complaint):
        opened(**flags)


def test_a_truth_that_does_not_fit_is_refused(opened, task, tmp_path):
    truth, file = task.truth(3), tmp_path / "truth.csv"
    truth.replace({"client": {2: "two"}}).to_csv(file, index=False)
    shown = opened(truth=file, task="outcome", examples=True)
    assert "never met, such as 'two'" in " ".join(shown.data_summary().notices)
    for table, complaint in (
        (truth.assign(client=truth["client"] + 100)[1:], "no client of .* is in the trace"),
        (truth.assign(outcome="Fair"), "values have no one class"),
        (truth.assign(round=0), "count rounds from 1"),
        (truth.drop(columns="client"), "no column 'client'"),
    ):
        table.to_csv(file, index=False)
        with pytest.raises(InputError, match=complaint):
            opened(truth=file, task="outcome")


def test_missing_flags_and_a_damaged_file_are_named(trace, fedlpl_command):
    outcome = fedlpl_command("attack", trace, "--truth", "t.csv", "--defense", "none")
    assert outcome.exit_code == 2
    assert [line.split()[1] for line in outcome.stderr.splitlines()] == [
        *("--defense", "--model", "--data", "--sensitive", "--truth")
    ]
    file = max(shutil.copytree(trace, Path("copy")).glob("server/*/*"))
    os.truncate(file, 900)
    assert f"{file} is damaged" in fedlpl_command("attack", "copy", *words()).stderr
