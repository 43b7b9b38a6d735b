import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn

import fedlpl
from fedlpl import InputError
from fedlpl.attacks.attribute import AttributeInference
from fedlpl.attacks.property.shadows import BatchShadows
from fedlpl.commands.cells import _changes_shadows
from fedlpl.commands.compare import expanded
from fedlpl.defenses.censoring import Bottleneck, Code, Narrow, divergence
from fedlpl.defenses.eraser import erase, fit_eraser, moments
from fedlpl.defenses.focal import SoftmaxForEach, focal_target, similar
from fedlpl.defenses.layout import Attribute, Hidden, Layout, SimilarValues
from fedlpl.defenses.turn import Step
from fedlpl.metrics.leakage import Trials, group_score
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Records, seeded
from fedlpl.report import tables
from fedlpl.training.step import Trainer

CPU = torch.device("cpu")
TWO_VALUES = [Hidden(0, torch.tensor([0.5, 0.5]), torch.tensor([[0.5, 0.5]]))]
ACTIVATIONS = {"share": "activations", "witness": "skip"}


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture
def client(scenario_of):
    """A trainer under one defense, its first weights, and some records."""

    def make(spec, records=32, **settings):
        scenario = scenario_of(rows=3000, defense=spec, sensitive="none", **settings)
        clients = scenario.federation(spec, 0.1).clients
        trainer = Trainer(clients.protocol, CPU)
        batch = clients.records.take(np.arange(records), CPU)
        return trainer, trainer.network.weights.clone(), batch

    return make


def gradient(trainer, weights, batch, state=None):
    return trainer.message(weights, [batch], Step(32, 0.1, generator(), state or {}))


def test_reversal_adds_minus_the_adversarys_gradient_and_ml_arl_rescales_it(client):
    plain = gradient(*client("narrow"))
    assert torch.equal(gradient(*client("grad:hide=sex,weight=0,warmup=0")), plain)
    trainer, weights, batch = client("grad:hide=sex,weight=3,warmup=0")
    reversed_, network = gradient(trainer, weights, batch), trainer.protocol.network(CPU)
    (logits,) = network.objective.adversary.frozen_logits(network.encode(batch)[0], batch.labels)
    loss = torch.nn.functional.cross_entropy(logits, batch.secrets[:, 0])
    first_layer = torch.autograd.grad(loss, network.parameters[0])[0].flatten()
    assert first_layer.abs().max() > 1e-6
    assert torch.allclose((reversed_ - plain)[: len(first_layer)], -3 * first_layer, atol=1e-8)
    rescaled = gradient(*client("ml-arl:hide=sex,weight=0.75,warmup=0"))
    assert torch.allclose(rescaled, reversed_ / 4, atol=1e-8)


def test_the_weight_rises_over_the_first_share_of_a_clients_steps(client):
    plain = gradient(*client("narrow", rounds=100))
    trainer, weights, batch = client("grad:hide=sex,weight=100,warmup=0.2", rounds=100)
    first, half, full, later = (
        gradient(trainer, weights, batch, {"adam-steps": torch.tensor([taken])}) - plain
        for taken in (0.0, 10.0, 20.0, 90.0)
    )
    assert not first.any()
    assert full.abs().max() > 1e-4
    assert torch.allclose(2 * half, full, atol=1e-6)
    assert torch.equal(later, full)


@pytest.mark.parametrize(
    ("spec", "task", "numbers"),
    [
        ("narrow", "income", 2),
        ("narrow", "race", 5),
        ("maxent:hide=sex,width=7", "income", 7),
        ("grad:hide=sex,width=8+maxent:hide=race,width=3", "income", 3),
    ],
)
def test_a_narrow_code_is_all_that_is_released(client, spec, task, numbers):
    trainer, weights, batch = client(spec, task=task, **ACTIVATIONS)
    rows = trainer.release(100 * weights, batch, Step(32, 0.1, generator(), {}))
    assert rows.any(dim=0).tolist() == [True] * numbers + [False] * (100 - numbers)
    assert rows.abs().max() == {"income": 3, "race": 12}[task] or "+" in spec


def test_a_narrow_code_learns_a_rare_label_at_a_low_rate():
    """Unstretched, all of the code goes to saying that the label is rare."""
    inputs = np.random.default_rng(0).normal(size=(2000, 8))
    table = pd.DataFrame(inputs).add_prefix("x").assign(y=inputs[:, 0] > 0.8)
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 2)), 0)
    study = {"data": table, "task": "y", "sensitive": "none", "defense": "narrow"}
    study |= {"clients": 1, "rounds": 150, "engine": "local"}
    (usual,), (unstretched,) = (
        fedlpl.run(fedlpl.Study(**study, model=model, code_stretch=x)).runs for x in (None, 1)
    )
    assert unstretched.accuracy < usual.majority_accuracy + 0.01 < usual.accuracy - 0.04


def test_the_excess_of_a_code_is_its_squared_distance_past_two():
    code = Code(torch.eye(3, 2), bound=5.0)
    assert code.excess(torch.tensor([[1.9, -2, 9], [3, -5, 0]])) == 1 + 9


@pytest.mark.parametrize("spec", ["grad", "maxent", "focal", "grad+dropout", "ml-arl+ceb"])
def test_only_a_saturated_code_is_pulled_back(client, spec):
    first, plus, rest = spec.partition("+")
    spec = f"{first}:hide=sex,warmup=0{plus}{rest}"
    trainer, weights, batch = client(spec, code_restraint=1)
    free = client(spec, code_restraint=0)[0]
    assert torch.equal(gradient(trainer, weights, batch), gradient(free, weights, batch))
    stuck = 30 * weights
    pull = gradient(trainer, stuck, batch) - gradient(free, stuck, batch)
    assert pull @ stuck > 1  # so a step shrinks the weights


@pytest.mark.parametrize(("model", "restraint"), [("mlp", 0), ("tabnet", 3)])
def test_a_model_with_a_low_rate_is_restrained_as_hard_as_it_is_censored(client, model, restraint):
    trainer = client("grad:hide=sex,weight=3,warmup=0", model=model)[0]
    assert trainer.network.objective.restraint == restraint


@pytest.mark.parametrize(
    ("keys", "given", "weight"),
    [
        ("", {"rounds": 200}, 10 / 120),  # tabnet's stretch is 4
        ("", {"rounds": 40}, 10 / 40),
        ("", {"rounds": 1000}, 10 / 200),
        (",warmup=0.2", {}, 10 / 20),
        (",width=0", {}, 10 / 20),
        ("", {"code_restraint": 0}, 10 / 20),
        ("", {"model": "mlp"}, 10 / 20),
    ],
)
def test_a_restrained_code_warms_up_for_longer_by_default(client, keys, given, weight):
    trainer = client(f"grad:hide=sex{keys}", **{"model": "tabnet", "rounds": 100} | given)[0]
    trainer.network.objective.recall({"adam-steps": torch.tensor([10.0])})
    assert trainer.network.objective.weight == pytest.approx(weight)


def test_a_convolution_is_narrowed_only_on_request_and_by_channels():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten())
    label = Attribute("y", np.arange(2), 2)
    layout = Layout(model, 1, (3, 6, 6), True, np.arange(2), label, [label], {}, None, 1)
    assert Narrow().adapted(model, layout) is model
    features = Narrow(width=3).adapted(model, layout)[0](torch.ones(1, 3, 6, 6))
    assert features[0].flatten(1).any(dim=1).tolist() == [True] * 3 + [False] * 5


def test_an_adversary_that_sees_the_label_starts_from_what_the_label_says(client):
    trainer, _, batch = client("maxent:hide=sex", records=3000)
    (blind,) = trainer.network.objective.adversary.blind_logits(torch.tensor([0, 1]))
    shares = [float(batch.secrets[batch.labels == label].float().mean()) for label in (0, 1)]
    assert abs(shares[0] - shares[1]) > 0.15
    assert blind.softmax(dim=1)[:, 1].tolist() == pytest.approx(shares, abs=0.03)


def test_further_steps_teach_the_adversary_and_leave_the_message_alone(client):
    losses, first = {}, {}
    for steps in (1, 6):
        trainer, weights, batch = client(f"grad:hide=sex,steps={steps},memory=40,width=0,warmup=0")
        step = Step(32, 0.1, generator(), {})
        first[steps], *_ = (trainer.message(weights, [batch], step) for _ in range(4))
        network = trainer.network
        features = network.encode(batch)[0]
        losses[steps] = network.objective.adversary.own_loss(features, batch.labels, batch.secrets)
    assert torch.equal(first[1], first[6])
    assert losses[6] < losses[1] / 2
    assert len(step.state["replay rows 0"]) == 40


def test_under_dp_sgd_the_adversary_takes_no_step_that_is_not_clipped(client):
    trainer, weights, batch = client("grad:hide=sex+dp-sgd")
    assert trainer.protocol.defense.settings["links"][0]["steps"] == 1
    step = Step(32, 0.1, generator(), {})
    trainer.message(weights, [batch], step)
    assert not [key for key in step.state if key.startswith("replay")]
    with pytest.raises(InputError, match="void the guarantee of DP-SGD; leave out steps"):
        client("grad:hide=sex,steps=3+dp-sgd")


@pytest.mark.parametrize(
    ("given", "optimizers", "rates"),
    [
        ({}, ["sgd", Narrow.optimizer], [0.4, 0.004]),
        ({"learning_rate": 0.2}, ["sgd", Narrow.optimizer], [0.2, 0.002]),
        ({"optimizer": "sgd"}, ["sgd", "sgd"], [0.4, 0.4]),
        ({"optimizer": "adam", "learning_rate": 0.02}, ["adam", "adam"], [0.02, 0.02]),
    ],
)
def test_censoring_brings_adam_unless_the_user_chose(simulate, given, optimizers, rates):
    specs = ["none", "grad:hide=sex"]
    result = simulate(rows=1500, rounds=1, clients=2, defense=specs, sensitive="none", **given)
    assert [run.optimizer for run in result.runs] == optimizers
    assert [run.learning_rate for run in result.runs] == pytest.approx(rates)
    words = " ".join(result.threat_model)
    assert (Narrow.optimizer in words) == ("optimizer" not in given)
    assert "each client keeps an adversary of its own" in words


@pytest.mark.parametrize("share", ["gradients", "updates"])
def test_the_cosine_schedule_scales_each_rounds_step(small, federate, share):
    moves = {}
    for spec in ("sgd", "sgd:schedule=cosine"):
        first = federate(small(optimizer=spec, share=share, rounds=10, defense="none"))[2][0]
        moves[spec] = first.next_weights - first.weights
    assert moves["sgd"].abs().max() > 1e-3
    assert torch.allclose(moves["sgd:schedule=cosine"], moves["sgd"] / 2, atol=1e-6)


def test_divergence_from_uniform_is_the_entropy_that_is_missing():
    logits = torch.randn(1, 7, generator=generator())
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    assert float(divergence(logits)) == pytest.approx(math.log(7) - float(entropy), abs=1e-6)


def test_the_focal_target():
    def target(size):
        return focal_target(torch.arange(10)[None] < size)

    assert target(2)[0].tolist() == pytest.approx([0.4] * 2 + [0.025] * 8)
    assert float(divergence(torch.zeros(1, 10), target(2).log())) == pytest.approx(0.831777)
    for size in (1, 5, 6, 10):
        assert target(size)[0].tolist() == pytest.approx([0.1] * 10)


def test_similar_values_come_from_scores_or_from_groups():
    scores, truth = torch.tensor([[0.0, 3, 1, 2]]), torch.tensor([0])
    assert similar(SimilarValues("", "", size=2), scores, truth).tolist() == [[1, 1, 0, 0]]
    groups = SimilarValues("", "", groups=np.array([5, 2, 5, 2]))
    assert similar(groups, scores, truth).tolist() == [[1, 0, 1, 0]]


def test_several_targets_get_one_softmax_each(client):
    table = torch.cartesian_prod(torch.arange(2), torch.arange(3))
    joint = SoftmaxForEach(table)(torch.randn(1, 6, generator=generator())).softmax(1).view(2, 3)
    assert torch.allclose(joint, joint.sum(1, keepdim=True) * joint.sum(0), atol=1e-6)
    trainer, weights, batch = client("focal:hide=race", task="income,sex")
    assert trainer.network.objective.task_adversary.sizes == [2, 2]
    bias = gradient(trainer, weights, batch)[-4:]
    assert float(bias @ torch.tensor([1.0, -1, -1, 1])) == pytest.approx(0, abs=1e-6)


def test_focal_sends_the_target_part_and_keeps_a_residual_of_equal_size(client):
    trainer, weights, batch = client("focal:hide=race", **ACTIVATIONS)
    step = Step(32, 0.1, generator(), {})
    plain = client("narrow", **ACTIVATIONS)[0].release(weights, batch, step)
    assert torch.equal(trainer.release(weights, batch, step), plain)
    assert trainer.network.objective.residual(torch.ones(32, 100)).shape == plain.shape


@pytest.mark.parametrize(("deviation", "nats"), [(1, 0.5), (0.5, 0.818147)])
def test_the_bottleneck_charges_the_divergence_but_for_a_constant(deviation, nats):
    samples = 1 + deviation * torch.randn(200_000, 1, generator=generator())
    labels = torch.zeros(len(samples), dtype=torch.long)
    charged = Bottleneck(1, 2, weight=1.0)(samples, samples, Records(samples, labels)).item()
    assert charged / len(samples) - math.log(deviation) == pytest.approx(nats, abs=0.01)


def test_leace_on_six_points_from_two_clients():
    points = torch.tensor([[0.0, 0], [2, 1], [1, 2], [3, 4], [2, 2], [4, 6]])
    secrets = torch.tensor([[0], [0], [0], [1], [1], [1]])
    total = sum(moments(points[part], secrets[part], TWO_VALUES) for part in ([0, 1], [2, 3, 4, 5]))
    erased = erase(points, fit_eraser(total))
    assert erased[0].tolist() == pytest.approx([1.875, 2.8125])
    assert erased.view(2, 3, 2).mean(dim=1).flatten().tolist() == pytest.approx([2, 2.5, 2, 2.5])


def test_leace_stops_only_a_linear_attacker():
    secrets = torch.arange(2000)[:, None] % 2
    points = secrets + (1 + 2 * secrets) * torch.randn(2000, 3, generator=generator())
    erased = erase(points, fit_eraser(moments(points, secrets, TWO_VALUES))).numpy()
    linear, forest = (
        model.fit(erased[:1000], secrets[:1000, 0]).score(erased[1000:], secrets[1000:, 0])
        for model in (LogisticRegression(), RandomForestClassifier(20, random_state=0))
    )
    assert linear < 0.56
    assert forest > 0.8


@pytest.mark.parametrize(
    ("spec", "low", "high"),
    [
        ("none", 0.45, 0.55),
        ("maxent:hide=noise,warmup=0,width=0", 0.45, 0.55),
        ("grad:hide=noise,warmup=0,width=0", 0.99, 1),
    ],
)
def test_reversal_writes_a_coin_into_the_gradient_and_entropy_does_not(
    client, adult, spec, low, high
):
    trainer, _, batch = client(spec, records=2000)
    coins = adult.table["noise"].sample(3000, random_state=0)[:2000] == "yes"
    biases = per_sample_gradients(trainer.network, batch).blocks[3].rows.numpy()
    forest = RandomForestClassifier(50, random_state=0).fit(biases[:1000], coins[:1000])
    assert low <= roc_auc_score(coins[1000:], forest.predict_proba(biases[1000:])[:, 1]) <= high


def test_heads_and_their_optimizer_last_across_rounds(client):
    trainer, weights, batch = client("maxent:hide=sex,warmup=0,width=0")
    step = Step(32, 0.1, generator(), {})
    first, *_, last = (trainer.message(weights, [batch], step) for _ in range(20))
    assert step.state["adam-steps"] == 20
    assert not torch.allclose(first, last, atol=1e-3)
    assert torch.equal(gradient(trainer, weights, batch), first)  # another client, starting afresh


def test_dp_sgd_clips_and_noises_the_heads_too(client):
    trainer, _, batch = client("focal:hide=race+dp-sgd:clip=0.5,noise=0.01", records=1)
    defense, network = trainer.protocol.defense, trainer.protocol.network(CPU)
    whole = defense.on_gradient.gradient_function(network)(batch, Step(1, 0.1, generator(), {}))
    raw = trainer.protocol.network(CPU)
    exact = raw.gradient(raw.loss(batch))
    noise = whole - exact * 0.5 / exact.norm()
    for part in noise.split([len(network.weights), len(network.private)]):
        assert float(part.std()) == pytest.approx(0.005, rel=0.02)


def test_split_learning_drops_the_same_units_forwards_and_backwards(client):
    trainer, weights, batch = client("dropout", records=1, setting="split", **ACTIVATIONS)
    rows = trainer.forward(weights, batch, Step(1, 0.1, generator(), {}))
    sent = trainer.backward(weights, batch, torch.ones_like(rows), Step(1, 0.1, generator(), {}))
    assert torch.equal(sent[-100:] != 0, rows[0] != 0)


def test_random_layers_ignore_torchs_global_generator(simulate):
    def run():
        settings = {"rows": 2000, "rounds": 4, "clients": 2, "sensitive": "sex"}
        (found,) = simulate(defense="dropout+ceb", **settings, **ACTIVATIONS).runs
        return found.model_sha256, found.accuracy, found.leakage

    before = torch.get_rng_state()
    first = run()
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert run() == first


@pytest.mark.parametrize(
    ("attacker", "method", "game"),
    [(BatchShadows, "keep_up", "planted"), (AttributeInference, "train_heads", "record")],
)
def test_the_attacker_trains_heads_of_its_own_every_round(
    simulate, monkeypatch, attacker, method, game
):
    seen, train = [], getattr(attacker, method)
    monkeypatch.setattr(attacker, method, lambda *args: (seen.append(args[0]), train(*args)))
    simulate(rows=1500, rounds=3, clients=2, defense="grad:hide=sex", sensitive="sex", game=game)
    assert seen[-1]._state["adam-steps"] == 3


@pytest.mark.parametrize(
    ("spec", "share", "differs"),
    [
        ("maxent:hide=sex", "gradients", True),
        ("maxent:hide=sex", "activations", False),
        ("dropout", "gradients", True),
        ("ceb", "activations", True),
        ("leace:hide=sex", "activations", True),
        ("secagg", "gradients", False),
    ],
)
def test_when_knowing_the_defense_matters(client, spec, share, differs):
    assert _changes_shadows(client(spec, share=share)[0].protocol) == differs


def test_bad_names_are_reported_with_every_other_fault(scenario_of):
    specs = [
        "grad:hide=sx/income",
        "maxent",
        "focal:hide=race,similar=3",
        "focal:hide=race,group=x",
    ]
    with pytest.raises(InputError) as caught:
        scenario_of(rows=2000, defense=specs, layer="fc9")
    expected = ["'sex'?", "task's label", "hide=VALUE", "at most 2", "no column 'x'", "fc9"]
    assert all(words in fault for words, fault in zip(expected, caught.value.problems, strict=True))


def test_leace_lists_the_moments_and_needs_a_finished_model(simulate, scenario_of):
    (run,) = simulate(
        rows=2000, rounds=3, defense="leace:hide=sex", sensitive="none", **ACTIVATIONS
    ).runs
    assert "each client's moments of its activations, by sex" in run.unprotected
    with pytest.raises(InputError, match="fitted after training"):
        scenario_of(rows=2000, defense="leace:hide=sex")


def test_a_group_is_guessed_by_its_total_chance():
    scores = np.log([[0.4, 0.3, 0.3], [0.1, 0.2, 0.7]])
    trials = Trials(np.array([1, 1]), scores, np.log([[0.8, 0.05, 0.15]] * 2), [], None)
    by_group = group_score("", trials, 0, np.array([0, 1, 1]))
    assert (by_group.attack_accuracy, by_group.label_only_accuracy) == (1, 0)
    assert group_score("", trials, 1, None).attack_accuracy == 0
    assert group_score("", trials, 2, None).attack_accuracy == 1


def test_a_group_may_join_several_columns(scenario_of):
    def groups(by):
        defense = f"focal:hide=occupation,group={by}"
        scenario = scenario_of(rows=3000, defense=defense, game="record")
        return len(set(scenario.game.groupings[0].groups))

    assert groups("sex") == 2 < groups("sex/education")


def test_every_run_is_scored_on_focals_groups(simulate):
    specs = ["none", "focal:hide=relationship,group=sex"]
    result = simulate(rows=2000, rounds=3, defense=specs, sensitive="relationship", **ACTIVATIONS)
    rows = tables.near_guesses(result).rows
    assert [(row[0], row[2]) for row in rows] == [
        (spec, what) for spec in specs for what in ("exactly", "its group by sex")
    ]
    assert float(rows[1][3]) > float(rows[1][4]) + 0.1


@pytest.mark.slow
def test_censoring_halves_the_gain_on_withheld_sex_for_two_points(simulate):
    settings = {"drop": ("sex",), "sensitive": "sex", "rounds": 300}
    plain, censored = simulate(defense=["none", "ceb"], **settings, **ACTIVATIONS).runs
    assert plain.leakage[0].gain_bits > 0.2
    assert censored.leakage[0].gain_bits < plain.leakage[0].gain_bits / 2
    assert censored.accuracy > plain.accuracy - 0.02


@pytest.mark.slow
def test_the_adversary_hides_what_a_narrow_code_alone_does_not(simulate):
    settings = {"sensitive": "sex", "clients": 2, "batch_size": 128, "rounds": 300, "seed": 100}
    specs = ["narrow", "grad:hide=sex,weight=3"]
    control, censored = simulate(defense=specs, **settings, **ACTIVATIONS).runs
    assert censored.leakage[0].auc < control.leakage[0].auc - 0.04
    assert censored.leakage[0].gain_bits < control.leakage[0].gain_bits
    assert censored.accuracy > control.accuracy - 0.02


@pytest.mark.slow
def test_the_defaults_hide_withheld_sex_and_keep_the_accuracy(simulate):
    settings = {"drop": ("sex",), "sensitive": "sex", "rounds": 300}
    (run,) = simulate(defense="grad:hide=sex", **settings, **ACTIVATIONS).runs
    assert run.leakage[0].gain_bits <= 0.05
    assert run.accuracy >= 0.83


@pytest.mark.slow
def test_reversal_at_the_published_weight_stays_finite(simulate):
    settings = {"rows": 4000, "rounds": 100, "clients": 2, "sensitive": "none"}
    (run,) = simulate(defense="grad:hide=sex,weight=100", **settings, **ACTIVATIONS).runs
    assert max(point.loss for point in run.learning_curve) < 1


@pytest.mark.slow
def test_a_ray_worker_keeps_heads_and_draws_as_this_process_does(simulate):
    settings = {"rows": 2000, "rounds": 3, "clients": 2, "sensitive": "none"}
    local, remote = (
        simulate(defense="focal:hide=race+ceb", engine=engine, workers=1, **settings).runs[0]
        for engine in ("local", "ray")
    )
    assert local.model_sha256 == remote.model_sha256


def test_focal_forks_a_layer_without_weights_and_survives_an_empty_batch(client):
    trainer, weights, batch = client("focal:hide=race+dp-sgd", model="tabnet")
    assert trainer.network.objective.residual[1].out_features == 32
    for records in (batch, batch.subset(np.arange(0))):
        assert gradient(trainer, weights, records).isfinite().all()


@pytest.mark.slow
def test_no_default_diverges_on_activations(simulate):
    specs = [f"{name}:hide=sex" for name in ("grad", "ml-arl", "maxent", "focal")]
    settings = {"rows": 6000, "rounds": 200, "clients": 2, "drop": ("sex",), "sensitive": "none"}
    for run in simulate(defense=specs, **settings, **ACTIVATIONS).runs:
        # Single rounds spike, when the encoder lurches away from its adversary.
        late = sorted(point.loss for point in run.learning_curve[-5:])
        assert late[2] < 0.5, run.defense  # the prior alone costs 0.55


def test_the_usual_strengths_of_ceb_run_from_a_useful_model_to_guessing():
    weakest, *_, strongest = expanded(["ceb"])
    small = {"clients": 1, "rounds": 150, "batch_size": 128, "sensitive": "none", "probes": 0}
    study = fedlpl.Study(defense=[weakest, strongest], engine="local", **small, **ACTIVATIONS)
    runs = fedlpl.run(study).runs
    useful, useless = (run.accuracy - run.majority_accuracy for run in runs)
    assert useful > 0.05
    assert useless < 0.03
