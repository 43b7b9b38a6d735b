import dataclasses
import json
import re
import runpy

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.nn.functional import one_hot

from fedlpl import Study
from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.matching import GradientMatcher
from fedlpl.attacks.registry import ATTACKS, parse_attack
from fedlpl.commands.bench import attacked
from fedlpl.commands.bench_plan import question_for
from fedlpl.federation.base import Trained
from fedlpl.games import batches
from fedlpl.games.registry import GAMES
from fedlpl.measure import measure
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Frozen, Simulation, Snapshot

# Short searches, which suffice for so few records.
SETTINGS = {
    "dlg": "steps=50,restarts=2",
    "idlg": "steps=40,restarts=2",
    "inverting-gradients": "steps=80",
    "cosine": "steps=80",
    "tableak": "steps=80,restarts=3,rate=0.2",
    "tableak-plus": "steps=20,restarts=2",
    "sme": "steps=200,restarts=8",
    "decoder": "steps=400",
    "unmix": "steps=20",
}
# These follow a training. Few records at a time switch a unit on alone, and many passes overfit.
OF_THE_RUN = {
    "sratta": {"rounds": 40, "batch_size": 1, "clients": 20},
    "fedmia": {"rounds": 2, "clients": 60, "share": "updates", "local_epochs": 1},
}
OF_THE_RUN["person-member"] = OF_THE_RUN["fedmia"]
# These have their controls in test_people.py, on data that has rare values and unlike sites.
OF_PEOPLE = ("rare-holder", "person-label", "person-attribute", "label-rate", "absence")
# These solve for one image, each through a model of its own kind.
SOLVED_THROUGH = {"april": "vit", "r-gap": "lenet"}
DROWNED = "noise:scale=1000"
REGRESSION = {"task": "age", "objective": "regression", "batch_size": 8, "effort": 0.15}
IN_BENCH = [name for name, attack in ATTACKS.items() if attack.in_bench]


@pytest.fixture
def rows(samples):
    return samples["table"]


@pytest.fixture
def pictures(samples):
    return samples["image"]


def study(**settings):
    game = "record" if settings.get("share") == "activations" else "natural"
    usual = {"sensitive": "none", "game": game, "defense": "none", "device": "cpu", "clients": 4}
    return Study(**usual | settings)


def findings(dataset, spec, trials, **settings):
    prepared = prepare(study(**settings), dataset=dataset)
    system = Simulation(prepared)
    question = question_for(system, parse_attack(spec), trials)
    if question.game.follows_training:
        return attacked(system.source(*system.defenses), question, 0)
    return attacked(Frozen(prepared, question), question, 0)


def scores(dataset, spec, trials=3, **settings):
    found = findings(dataset, spec, range(trials), **settings)
    assert not (found.log and [trial.failure for trial in found.log.trials if trial.failure])
    return {score.metric: score for score in found.scores}


@pytest.mark.parametrize(
    "name", [*(x for x in ATTACKS if x not in OF_PEOPLE), "attacks/plugin.py:Lookalikes"]
)
def test_every_attack_finds_a_real_leak_and_none_in_noise(
    name, rows, scored, root, monkeypatch, request
):
    monkeypatch.chdir(root)
    monkeypatch.setattr(batches, "_MIN_ROUNDS_HELD_STILL", 10)
    spec = f"{name}:{SETTINGS.get(name, '' if name in ATTACKS else 'pool=150')}"
    spec += "quick=true" * (name == "best")
    attack = parse_attack(spec) if name in IN_BENCH or ":" in name else ATTACKS[name]()
    settings = {"batch_size": 1 if attack.finds == "records" else 16}
    settings |= {"share": "activations"} if "activations" in attack.needs else {}
    settings |= {"game": "planted", "sensitive": "sex"} if attack.finds == "property" else {}
    settings |= {"effort": 0.15} if name in ("labels", "membership") else {}
    settings |= OF_THE_RUN.get(name, {})
    # The plug-in only picks a similar record, so three of them would be mostly luck.
    trials = 30 if ":" in name else 8 if attack.finds == "labels" else 3
    if "image" in attack.needs:
        rows, settings["model"] = request.getfixturevalue("pictures"), "mlp"
    if "text" in attack.needs:
        rows = request.getfixturevalue("samples")["text"]
        model = "dan" if name == "tokens" else request.getfixturevalue("tiny")("gpt2")
        settings |= {"model": model, "layer": "block2" if "share" in settings else None}
        settings |= {"text": "note", "max_tokens": 12}
    if name in SOLVED_THROUGH:
        rows = request.getfixturevalue("pictures")
        settings |= {"model": SOLVED_THROUGH[name], "effort": 0.1}

    def headline(defense):
        if attack.in_bench:
            return next(iter(scores(rows, spec, trials, defense=defense, **settings).values()))
        game = next(game for game in GAMES.values() if game.asks == attack.finds)
        live = {"share": "activations" if game.per_record else "gradients", "rounds": 20}
        own = study(game=game.name, sensitive="sex", defense=defense, probes=0, **live)
        system = Simulation(prepare(own, dataset=rows))
        return scored(system.source(defense), system.games[0], attack)["auc"]

    # Relative noise shows a row's length, and one record's length tells of its attributes.
    held_still = attack.in_bench and name not in OF_THE_RUN
    plain, drowned = headline("none"), headline(DROWNED if held_still else "ldp:epsilon=0.01")
    assert plain.score > plain.baseline + 0.04
    assert plain.score > (0.3 if name in OF_THE_RUN else 0.85 if name in ATTACKS else 0.6)
    assert drowned.verdict == "not shown"
    assert drowned.score < plain.score - 0.05


class Contrary(MessageAttack):
    """One record's label has the only negative entry in the last bias's gradient."""

    finds = "labels"

    lies: bool = False

    def guess(self, seen, known):
        return Guess(((seen.message[-2:] < 0) != self.lies).float())


def test_an_attack_from_outside_runs(fedlpl_command, monkeypatch):
    monkeypatch.setitem(ATTACKS, "contrary", Contrary)
    words = "bench --attack contrary --attack contrary:lies=true --batch-size 1 --engine local"
    results = json.loads(fedlpl_command(*words.split(), "--json").stdout)["results"]
    assert [(x["metric"], x["score"]) for x in results] == [("label_accuracy", n) for n in (1, 0)]


@pytest.mark.parametrize("name", [name for name in IN_BENCH if name != "property"])
def test_every_attack_keeps_to_its_device(name, pictures, root, monkeypatch, request):
    gpu = runpy.run_path(str(root / "tests/runtime/pretend_gpu.py"))
    monkeypatch.setattr("fedlpl.attacks.reconstruction.blind._PASSES", 1)
    monkeypatch.setattr("fedlpl.attacks.reconstruction.blind._RECORDS_IN_A_PASS", 8)
    spec = f"{name}:steps=2" if name in SETTINGS else name
    images = name in ("inverting-gradients", "idlg", "imprint", "unmix", *SOLVED_THROUGH)
    dataset = pictures if images else dataclasses.replace(pictures, images=None, modality="table")
    needs, settings = ATTACKS[name]().needs, {"batch_size": 2, "rounds": 2, "effort": 0.02}
    settings |= {"share": "activations" if "activations" in needs else "gradients"}
    settings |= {"model": "cnn256"} if name == "unmix" else {}
    settings |= {"sensitive": "sex", "data": "adult"} if name == "person-attribute" else {}
    if name in SOLVED_THROUGH:
        settings |= {"model": SOLVED_THROUGH[name], "batch_size": 1}
    if "text" in needs:
        dataset, model = request.getfixturevalue("samples")["text"], request.getfixturevalue("tiny")
        settings |= {"model": model("gpt2"), "layer": "block1", "text": "note", "max_tokens": 8}
    defenses = {"labels": ["noise"], "tokens": ["noise"], "tableak-plus": ["none", "sign"]}
    defenses = defenses.get(name, ["none"])
    for defense in defenses:
        with gpu["pretended"]():
            assert scores(dataset, spec, 1, defense=defense, device="cuda", **settings)


@pytest.mark.parametrize(
    ("kind", "settings", "chosen", "metric", "least"),
    [
        ("table", {"batch_size": 1}, "analytic", "exact_rows", 1),
        ("table", {"batch_size": 16}, "tableak-plus", "exact_rows", 0.9),
        ("image", {"batch_size": 1, "model": "mlp"}, "unmix", "exact_images", 1),
        ("text", {"batch_size": 2, "text": "note", "max_tokens": 12}, "dager", "exact_texts", 1),
    ],
)
def test_best_chooses_the_attack_that_wins(samples, tiny, kind, settings, chosen, metric, least):
    settings = settings | ({"model": tiny("gpt2")} if kind == "text" else {})
    found = findings(samples[kind], "best:quick=true", range(2), **settings)
    assert [x.rpartition(" ")[2] for x in found.notices] == [chosen]
    assert {score.metric: score.score for score in found.scores}[metric] >= least


@pytest.mark.parametrize(
    ("defense", "missed"), [("dropout", "dropout"), ("maxent:hide=sex", "private loss")]
)
def test_a_search_that_does_not_imitate_the_client_is_inconclusive(rows, defense, missed):
    found = findings(rows, "dlg:steps=2", range(3), defense=defense, batch_size=4).scores[0]
    assert found.verdict == "inconclusive"
    assert f"does not imitate the clients' {missed}" in found.inconclusive_reason


def test_best_reads_activations_where_those_are_sent(fedlpl_command):
    words = "bench --attack best --share activations --trials 3 --effort 0.2 --engine local --json"
    result = json.loads(fedlpl_command(*words.split()).stdout)
    assert result["notices"][0].endswith("best chose decoder")
    assert result["results"][0]["verdict"] == "leaks"


def test_peeling_frees_more_records_from_the_trap(rows, monkeypatch):
    peeled = scores(rows, "trap-weights", batch_size=32)["exact_rows"].score
    monkeypatch.delattr(ATTACKS["trap-weights"], "_mixtures")
    assert peeled > scores(rows, "trap-weights", batch_size=32)["exact_rows"].score + 0.1


def test_a_trial_is_the_same_whichever_job_it_falls_in(rows):
    spec, settings = "tableak:steps=5,restarts=2", {"batch_size": 3, "defense": "qsgd"}
    whole, last = (findings(rows, spec, span, **settings) for span in (range(2), range(1, 2)))
    assert whole.log.trials[1] == last.log.trials[0] != whole.log.trials[0]


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ("analytic", {"batch_size": 1}),
        ("tableak-plus", {"batch_size": 32, "seed": 1}),
        ("tableak-plus", {"batch_size": 4, "defense": "secagg"}),
        ("tableak-plus", {"batch_size": 8, "defense": "dropout"}),
        ("decoder:steps=200", {"batch_size": 8, "share": "activations"}),
    ],
)
def test_rows_come_back_exactly(rows, spec, settings):
    assert scores(rows, spec, trials=2, **settings)["exact_rows"].score == 1


@pytest.mark.parametrize("defense", ["dropout:rate=0.2", "topk:keep=0.2"])
def test_most_rows_come_back_exactly_from_the_activations_that_are_kept(rows, defense):
    found = scores(rows, "decoder:steps=200", 2, share="activations", defense=defense)
    assert found["exact_rows"].score > 0.9 > 0.1 > found["exact_rows"].baseline


def test_the_decoder_keeps_its_rows_where_solving_would_fit_the_noise(rows, monkeypatch):
    settings = {"batch_size": 8, "share": "activations", "defense": "ldp:epsilon=1"}
    found = scores(rows, "decoder:steps=100", **settings)
    assert {score.verdict for score in found.values()} == {"not shown"}
    monkeypatch.setattr("fedlpl.attacks.reconstruction.decoder._MAX_FEATURES_TO_SOLVE", 0)
    unsolved = scores(rows, "decoder:steps=100", **settings)
    assert found["cell_accuracy"].score == unsolved["cell_accuracy"].score


@pytest.mark.parametrize(
    ("spec", "defense", "least"),
    [("labels", "none", 0.99), ("tableak-plus:steps=200,restarts=6", "noise:scale=0.1", 0.8)],
)
def test_a_regression_leaks_beyond_its_bins_but_not_in_noise(rows, spec, defense, least):
    plain, drowned = (
        next(iter(scores(rows, spec, 4, defense=each, **REGRESSION).values()))
        for each in (defense, DROWNED)
    )
    assert plain.score > least > plain.baseline
    assert drowned.verdict == "not shown"
    assert drowned.score < drowned.baseline + 0.04


def test_a_row_that_occurs_twice_comes_back_twice(rows):
    few = dataclasses.replace(
        rows, table=rows.table.iloc[np.arange(600) % 9].reset_index(drop=True)
    )
    assert scores(few, "tableak-plus", trials=2, batch_size=12)["exact_rows"].score == 1


def test_the_imprint_isolates_as_many_as_theory_says_even_in_a_sum(rows):
    found = scores(rows, "imprint:bins=64", trials=8, batch_size=8, defense="secagg")
    assert found["exact_rows"].score == pytest.approx((1 - 1 / 64) ** 31, abs=0.1)


def test_trap_weights_isolate_what_honest_ones_do_not(rows):
    honest, trapped = (scores(rows, x, batch_size=32) for x in ("analytic", "trap-weights"))
    assert honest["exact_rows"].score < 0.35 < 0.5 < trapped["exact_rows"].score


def test_images_come_back(pictures):
    assert scores(pictures, "imprint", 1, batch_size=2, model="cnn256")["exact_images"].score == 1
    found = scores(pictures, "inverting-gradients:steps=120", 1, batch_size=1, model="cnn256")[
        "psnr"
    ]
    assert found.score > found.baseline + 2
    settings = {"share": "activations", "layer": "conv1", "model": "cnn256", "batch_size": 4}
    found = scores(pictures, "decoder:steps=25", 1, **settings)["psnr"]
    assert found.score > found.baseline + 2


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"defense": "topk"}, 1e-5),
        ({"defense": "sign"}, 0.25),
        ({"defense": "topk+sign"}, 0.01),
        ({"defense": "secagg"}, 1e-5),
        ({"share": "updates", "local_steps": 3}, 1e-5),
        ({"share": "updates", "local_steps": 2, "defense": "secagg"}, 1e-5),
        ({"defense": "dp-sgd:noise=0.01,clip=0.1"}, 0.35),
    ],
)
def test_the_true_batch_explains_what_the_flower_client_sent(rows, intercepted, settings, most):
    """Better than it would if the attacker ignored how the message was made."""
    scenario = prepare(study(batch_size=6, **settings), dataset=rows)
    (sent,), known = intercepted(scenario)
    dealt = sent.rows.reshape(known.senders, known.steps, -1).T.flatten()
    true = scenario.data.records.take(dealt, known.device)
    given = true.inputs[None], one_hot(true.labels, 2).float()[None]
    adapted, naive = (
        GradientMatcher(known.client, sent.message, recipe).cosine(*given).item()
        for recipe in (known.recipe, type(known.recipe)())
    )
    assert adapted < most
    assert adapted < naive or settings == {"defense": "secagg"}


def test_a_zero_in_the_probe_is_not_taken_for_a_dropped_coordinate(rows, intercepted, monkeypatch):
    _, known = intercepted(prepare(study(), dataset=rows))
    monkeypatch.setattr(torch, "randn", lambda _, size, **kw: torch.arange(size)[None].float())
    assert not known.recipe.kept


def test_the_attacker_holds_no_record_of_a_client_and_knows_its_needs(rows, pictures, intercepted):
    scenario = prepare(study(defense="secagg"), dataset=rows)
    (sent,), known = intercepted(scenario)
    own = known.own.inputs
    assert len(sent.rows) == 4 * 32
    assert torch.cdist(own.double(), scenario.data.records.inputs[sent.rows].double()).min() > 1e-3
    assert Simulation(scenario).source(*scenario.defenses).knowledge.granted == {
        "gradients",
        "table",
        "numbers",
        "dense input",
        "dense layer",
        "few labels",
        "predicted labels",
    }
    faces = prepare(study(model="cnn256", batch_size=2), dataset=pictures)
    assert Simulation(faces).source(*faces.defenses).knowledge.granted == {
        "gradients",
        "image",
        "numbers",
        "single messages",
        "dense layer",
        "few labels",
        "predicted labels",
    }


def test_a_trained_client_keeps_its_private_head(rows, intercepted):
    own = study(defense="maxent:hide=sex", rounds=5)
    scenario = prepare(own, dataset=rows)
    trained = measure(
        Simulation(prepare(own, dataset=rows)).source(*own.defense), []
    ).source.trained
    stored = Snapshot.model_validate_json(Snapshot.of(trained).model_dump_json())
    (first, again), known = intercepted(scenario, trials=(0, 0), snapshot=stored)
    assert not torch.equal(known.model[-1].weight, scenario.model[-1].weight)
    assert all(Trained.of(safetensors.numpy.load(stored.arrays), 4, [], 0.0).states)
    assert torch.equal(first.message, again.message)
    assert np.array_equal(first.rows, again.rows)


@pytest.mark.parametrize("defense", ["dropout", "ceb"])
def test_membership_adds_no_draws_of_its_own_to_the_clients(rows, intercepted, defense):
    attack = parse_attack("membership")
    (sent,), known = intercepted(prepare(study(defense=defense, effort=0.03), dataset=rows))
    seen = Intercept(sent.message, torch.Generator(), known.sample(8))
    assert torch.equal(*(attack.guess(seen, known).values for _ in range(2)))


def test_a_rare_secret_has_its_column_scored_too(rows):
    settings = {"sensitive": "sex,age>=85", "batch_size": 1}
    assert prepare(study(**settings), dataset=rows).game.unscored
    (trial,) = findings(rows, "analytic", range(1), **settings).log.trials
    assert trial.scores["column_accuracy:age"] == 1


@pytest.mark.slow
def test_sme_rebuilds_records_from_many_small_steps(rows):
    settings = {"share": "updates", "local_steps": 10, "batch_size": 1, "learning_rate": 0.01}
    found = scores(rows, "sme:steps=120,restarts=6", effort=0.12, **settings)["cell_accuracy"]
    assert found.score > found.baseline + 0.1


def test_sratta_reads_records_from_sums_and_names_no_false_ones(rows):
    settings = {"share": "updates", "local_steps": 2, "batch_size": 1, "clients": 3, "rounds": 10}
    (notice,) = findings(rows, "sratta", range(1), defense="secagg", **settings).notices
    named, true = map(int, re.findall(r"(\d+) (?:records|of them)", notice))
    assert true >= 0.95 * named > 30


def test_membership_under_dp_stays_within_its_bound(rows):
    settings = OF_THE_RUN["fedmia"] | {"defense": "dp-sgd:epsilon=1"}
    found = findings(rows, "fedmia", range(1), **settings)
    (caught, *_) = found.scores
    assert (
        caught.interval[0] <= caught.bound == pytest.approx(0.0367, abs=5e-4)
    )  # to replace a record


def test_a_split_clients_gradients_give_away_what_its_activations_hide(rows):
    settings = {"share": "activations", "setting": "split", "defense": "ldp", "batch_size": 1}
    assert scores(rows, "analytic", **settings)["exact_rows"].score == 1
