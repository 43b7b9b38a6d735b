"""The quota: what a site keeps, who stays out, what is said of it, and what it does not hide."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedlpl
from fedlpl import InputError, Study
from fedlpl.commands.simulate import simulate as run_scenario
from fedlpl.defenses.base import StepDefense
from fedlpl.defenses.quota import Quota
from fedlpl.defenses.registry import DEFENSES
from fedlpl.defenses.selection import Selection
from fedlpl.preparation.prepare import prepare
from fedlpl.report import delivery
from fedlpl.report.simulation import sentences

ASSUMED = "hidden only if its people of each kind are like those at any other site"
SPEC = "quota:hide=smoker,records=40"
QUICK = {"task": "ill", "sensitive": "smoker", "engine": "local", "device": "cpu", "rounds": 4}
QUICK |= {"partition": "by:site", "drop": "site", "group": "none", "batch_size": 16}


def clinics(shares=(0.3, 0.0, 0.5, 0.7), rows=400, telling=0.0):
    """Sites with these shares of smokers. `telling` shifts an input by the site's share."""
    sizes = np.linspace(1.4 * rows, 0.6 * rows, len(shares)).astype(int)  # the largest comes first
    rng, share = np.random.default_rng(0), np.repeat(shares, sizes)
    table = pd.DataFrame(rng.normal(size=(len(share), 4))).add_prefix("x")
    smokes = rng.random(len(share)) < share
    return table.assign(
        x1=table["x1"] + telling * share,
        smoker=np.where(smokes, "yes", "no"),
        ill=np.where(table["x0"] + rng.normal(size=len(share)) > 0, "yes", "no"),
        site=np.repeat([f"s{site:02}" for site in range(len(shares))], sizes),
    )


def study_of(**settings):
    return Study(**{"data": clinics(), "defense": SPEC} | QUICK | settings)


def test_every_site_keeps_the_same_public_counts_for_the_whole_run():
    prepared = prepare(study_of())
    job, table = prepared.federation(SPEC), prepared.data.dataset.table
    public = table.iloc[prepared.data.split.attacker].value_counts(["ill", "smoker"])
    assert (job.data.stayed_out, job.data.ids, job.plan.clients) == ((1,), [0, 2, 3], 3)
    for client, (site, kept) in enumerate(zip(job.data.ids, job.data.partitions, strict=True)):
        counts = table.iloc[kept].value_counts(["ill", "smoker"])
        assert counts.to_dict() == (40 * public // public.sum()).to_dict()
        assert len(set(kept)) == len(kept)
        assert set(kept) < set(prepared.data.partitions[site]) == set(job.data.held[client])
        assert {row for n in range(40) for row in job.schedule.draw(client, n).rows} == set(kept)


def test_what_is_kept_is_uniform_within_a_cell_whatever_its_count():
    selection, rng = Selection((0,), (1, 2), np.array([0, 1, 1])), np.random.default_rng(0)
    for holders in (2, 8):
        cells = (np.arange(10) < holders).astype(int)
        kept = np.concatenate([selection.kept(np.arange(10), cells, rng) for _ in range(2000)])
        expected = np.where(cells, 2 / holders, 1 / (10 - holders))
        assert np.bincount(kept) / 2000 == pytest.approx(expected, abs=0.04)
    assert not selection.is_filled_by(np.array([0, 0, 1]))


def test_a_made_up_client_trades_records_of_the_same_label_to_fill_its_quota():
    job = prepare(study_of()).federation(SPEC)
    selection, records, pool = job.protocol.selection, job.data.records, job.data.split.training
    cells, rng = selection.cells(records), np.random.default_rng(0)
    clients = [pool[cells[pool] % 2 == smokes][:60] for smokes in (0, 1)]
    held, kept = selection.of_made_up(clients, records, pool, rng)
    for before, after in zip(clients, held, strict=True):
        assert sorted(records.labels[before]) == sorted(records.labels[after])
        assert len(set(after)) == 60
    assert sorted(cells[kept[0]]) == sorted(cells[kept[1]])
    assert len(kept[0]) == 30


def test_the_result_says_who_stayed_out_and_what_is_assumed_and_proves_nothing():
    result = fedlpl.run(study_of(game="natural", probes=40, max_run_gain=0.9))
    (run,), said = result.runs, " ".join(sentences(result))
    assert (run.stayed_out, run.guarantees, run.membership_bound) == ([1], [], None)
    assert "1 of the 4 sites (s01) could not fill the quota" in said
    assert all(ASSUMED in x for x in (said, " ".join(result.threat_model), delivery.page(result)))
    assert any("s01 cannot fill the quota" in notice for notice in result.data.notices)
    (leak,) = run.whole_run
    assert (leak.verdict, leak.gain_bound_bits, len(leak.shares)) == ("inconclusive", None, 3)
    assert "as the quota assumes" in leak.inconclusive_reason
    assert leak.share_error > 0.1  # of all that each holds
    assert (len(run.client_metrics), result.gate.passed) == (4, False)


def test_a_trace_replays_with_the_same_sites_and_records(tmp_path):
    settings = {"game": "natural", "probes": 0, "rounds": 20, "drop_out": 0.6}
    live = fedlpl.run(study_of(**settings, keep_trace=True, out=tmp_path)).runs[0]
    again = fedlpl.attack(tmp_path).runs[0]
    assert (again.stayed_out, again.leakage, again.unscored) == ([1], live.leakage, live.unscored)
    assert any(ASSUMED in x for x in fedlpl.attack(tmp_path, attack="labels", trials=2).notices)


@pytest.mark.slow
def test_assess_calls_nothing_bounded_and_recommends_nothing():
    found = fedlpl.assess(study_of(probes=40))
    assert (found.recommended, found.runs[0].stayed_out) == (None, [1])
    assert not [risk for risk in found.risks if risk.status == "bounded" or risk.bound]
    assert next(x.status for x in found.risks if x.risk == "make-up") == "inconclusive"
    assert all(words in delivery.page(found) for words in (ASSUMED, "(s01) could not fill"))


@pytest.mark.slow
def test_compare_states_the_assumption_once_for_all_its_quotas():
    settings = {"defense": "quota:hide=smoker,records=30/40", "game": "natural", "probes": 0}
    found = fedlpl.compare(
        fedlpl.Sweep(data=clinics(), **QUICK | settings, learning_rate=0.1, seeds=2)
    )
    assert [run.stayed_out for run in found.runs] == [[1], [1]]
    assert "records=40, a site's mix of smoker" in delivery.page(found).replace("&#39;", "'")


@pytest.mark.parametrize(
    "settings",
    [
        {"defense": f"{SPEC}+maxent:hide=smoker+topk+secagg"},
        {"share": "updates", "local_epochs": 1, "weighting": "size", "clients_per_round": 4},
        {"data": clinics(shares=(0.0, 0.4, 0.5, 0.6)), "observer": "participant"},
    ],
)
def test_it_goes_with_other_links_and_settings(settings):
    (run,) = fedlpl.run(study_of(game="natural", probes=20, **settings)).runs
    assert len(run.stayed_out) == ("observer" not in settings)
    assert run.whole_run


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(
            ({"defense": f"{SPEC}+{link}"}, "voids the guarantee")
            for link in ("dp-sgd", "ldp", "privunit", "central-dp", "distributed-dp")
        ),
        ({"defense": f"dropout+{SPEC}"}, f"put {SPEC} first"),
        ({"defense": "quota:hide=ill"}, "is the task's label"),
        ({"defense": "quota:hide=smoker,records=900"}, "no site has the records"),
        ({"defense": "quota:hide=smoker,records=2"}, "fewer than two labels"),
        ({"defense": "quota:hide=smoker,records=12"}, "too few for smoker=yes, so raise records"),
        ({"defense": f"{SPEC}+secagg", "data": clinics((0, 0.6))}, "1 of the sites short"),
        ({"share": "activations"}, "nothing of a record that is sent alone"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        prepare(study_of(**settings))


@pytest.mark.parametrize(("telling", "leaks"), [(0.0, False), (8.0, True)])
def test_real_sites_leak_just_where_the_assumption_fails(telling, leaks):
    table = clinics(np.linspace(0.25, 0.75, 40), 250, telling)
    settings = {"game": "holders", "probes": 0, "rounds": 12, "clients": 40}
    (leak,) = fedlpl.run(study_of(data=table, **settings)).runs[0].leakage
    assert (leak.verdict == "leaks", leak.auc > 0.75) == (leaks, leaks)


class KeepsAll(Quota):
    """Only has the probes made as for a quota, so that none lacks a kind of record."""

    class Kept(Selection):
        def kept(self, rows, cells, rng):
            return rows

    def selection(self, layout):
        sound = super().selection(layout)
        return self.Kept(sound.columns, sound.shape, sound.places)


class Resamples(KeepsAll):
    """Lists all of a cell's records so often that every batch has about the quota's mix."""

    class Kept(Selection):
        def kept(self, rows, cells, rng):
            quotas = zip(*np.unique(self.places, return_counts=True), strict=True)
            lists = ((rows[cells == cell], 30 * count) for cell, count in quotas)
            return np.concatenate([np.resize(own, length) for own, length in lists if len(own)])


def weighted_gradient(network, batch, weights):
    """Return the sum of some cells' mean gradients. The cells are those of income and sex."""
    cells = (2 * batch.labels + batch.secrets[:, 0]).numpy()
    parts = [(weight, np.flatnonzero(cells == cell)) for cell, weight in weights.items()]
    losses = (w * network.loss(batch.subset(rows)) / len(rows) for w, rows in parts if len(rows))
    return network.gradient(sum(losses))


class Reweights(StepDefense):
    """Gives each cell the weight that it has in the population."""

    def gradient(self, network, batch, gradient):
        return weighted_gradient(network, batch, {0: 0.29, 1: 0.47, 2: 0.04, 3: 0.2})


class ProjectsOut(StepDefense):
    """Takes out each label's direction from men to women, as the `PUBLIC` records give it."""

    def gradient(self, network, batch, gradient):
        if (at := float(network.weights.sum())) not in PUBLIC:
            records = PUBLIC["records"]
            shifts = [weighted_gradient(network, records, {x: 1, x + 1: -1}) for x in (0, 2)]
            PUBLIC[at] = torch.linalg.qr(torch.stack(shifts).T).Q
        return gradient - PUBLIC[at] @ (gradient @ PUBLIC[at])


PUBLIC = {}
BROKEN = {"all": KeepsAll, "resample": Resamples, "reweight": Reweights, "project": ProjectsOut}


@pytest.fixture
def probed(scenario_of, monkeypatch):
    """Returns the whole run's finding on sex, under a sound or a broken way to balance it."""
    for name, kind in BROKEN.items():
        monkeypatch.setitem(DEFENSES, name, kind)

    def finding(spec):
        scenario = scenario_of(defense=spec, sensitive="sex", probes=100, rounds=12, game="natural")
        data = scenario.federation(spec).data
        PUBLIC["records"] = data.records.subset(data.split.attacker[:2000])
        unstaged = replace(scenario, game=replace(scenario.game, secrets=()))
        return run_scenario(unstaged).runs[0].whole_run[0]

    yield finding
    PUBLIC.clear()


@pytest.mark.parametrize(
    ("spec", "learner"),
    [
        ("all:hide=sex+project", "column length over its sibling's"),
        ("all:hide=sex+reweight", None),
        ("resample:hide=sex", "persistence of a column"),
    ],
)
def test_the_broken_ways_to_balance_a_secret_are_caught(probed, spec, learner):
    leak = probed(spec)
    assert (leak.verdict, leak.auc > 0.85) == ("leaks", True)
    assert learner is None or learner in leak.learners


def test_the_quota_passes_the_same_attacker(probed):
    leak = probed("quota:hide=sex")
    assert leak.probe_shares == pytest.approx((0.17, 0.5), abs=0.01)
    assert (leak.verdict, leak.auc < 0.65) == ("not shown", True)
