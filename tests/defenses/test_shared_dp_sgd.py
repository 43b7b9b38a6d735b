"""DP-SGD with shared noise, and each site's own: the noise that is there, and its account."""

import numpy as np
import pandas as pd
import pytest
import torch
from dp_accounting import NeighboringRelation
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.stats import norm

import fedlpl
from fedlpl import InputError, Study
from fedlpl.audit.auditor import audit
from fedlpl.config.commands import AuditSettings
from fedlpl.defenses.shared_dp_sgd import SharedDpSgd
from fedlpl.federation.bounds import Bounds
from fedlpl.preparation.prepare import prepare

SIZES = (100, 400, 1500, 3000)


def sites(**columns):
    rng, rows = np.random.default_rng(0), sum(SIZES)
    table = pd.DataFrame(rng.normal(size=(rows, 6))).add_prefix("x")
    site = np.repeat(list("abcd"), SIZES)
    return table.assign(y=np.where(table["x0"] > 0, "yes", "no"), site=site, **columns)


def laid_out(defense, data=None, **settings):
    plain = {"task": "y", "sensitive": "none", "partition": "by:site", "drop": "site", "rounds": 4}
    plain |= {"engine": "local", "device": "cpu", "batch_size": 40}
    return prepare(
        Study(data=sites() if data is None else data, defense=defense, **plain | settings)
    )


def federation(defense, data=None, **settings):
    return laid_out(defense, data, **settings).federation(defense)


@pytest.mark.parametrize(("more", "sharers"), [("", 3), (",curious=0", 4), (",honest=3", 2)])
def test_the_noise_is_whole_without_the_curious_sites(federate, more, sharers):
    views = federate(laid_out(f"shared-dp-sgd:noise=500,clip=2{more}"))[2]
    assert (40 * views[0].messages).std(dim=1).tolist() == pytest.approx(
        [500 * 2 / sharers**0.5] * 4, rel=0.03
    )


def test_a_small_sites_records_weigh_no_more_than_a_large_ones(federate):
    prepared = laid_out("shared-dp-sgd:noise=0.01,clip=100", model="linear", batch_size=4096)
    found, _, views = federate(prepared)
    network = found.protocol.network(torch.device("cpu"))
    pooled = found.data.records.subset(found.data.split.training)
    gradient = network.gradient(network.loss(pooled)) / len(pooled)
    torch.testing.assert_close(views[0].messages.mean(dim=0), gradient, atol=2e-3, rtol=0)


def test_all_sites_draw_at_one_rate():
    schedule = federation("shared-dp-sgd").schedule
    for site, rows in enumerate(schedule.partitions):
        drawn = np.mean([len(schedule.draw(site, number).rows) for number in range(400)])
        assert drawn / len(rows) == pytest.approx(4 * 40 / 3200, rel=0.08)


def test_its_account_is_that_of_dp_accounting():
    bounds = Bounds(federation("shared-dp-sgd:noise=1.5", rounds=50))

    def epsilon(neighbors):
        step = pld.from_gaussian_mechanism(1.5, sampling_prob=0.05, neighboring_relation=neighbors)
        return step.self_compose(50).get_epsilon_for_delta(1e-5)

    (proof,) = bounds.privacy.proofs
    assert proof.guarantees[0].epsilon == pytest.approx(
        epsilon(NeighboringRelation.ADD_OR_REMOVE_ONE), rel=0.01
    )
    assert proof.curve(bounds.site_footprint).epsilon(1e-5) == pytest.approx(
        epsilon(NeighboringRelation.REPLACE_ONE), rel=0.02
    )
    assert bounds.of_site() is None


@pytest.mark.parametrize("unit", ["record", "person"])
def test_a_person_at_several_sites_moves_the_sum_that_much_further(unit):
    # The rows of each of the last sites' people lie at two sites, two at each.
    people = np.concatenate([np.arange(2000), 500 + np.arange(3000)]) // 2
    data = sites(patient=[f"P{x}" for x in people])
    found = federation(
        f"shared-dp-sgd:noise=40,unit={unit}", data, batch_size=4096, group="patient"
    )
    separation = 2 * {"record": 4, "person": 2}[unit] * 4**0.5 / 40
    assert Bounds(found).membership() == pytest.approx(norm.cdf(norm.ppf(0.01) + separation))


@pytest.mark.parametrize("name", ["dp-sgd", "shared-dp-sgd"])
@pytest.mark.parametrize("batch_size", [40, 4096])
def test_gain_is_what_is_proved_of_a_person(name, batch_size):
    bounds = Bounds(federation(f"{name}:gain=0.15", batch_size=batch_size))
    assert 0.147 < bounds.of_person() <= 0.15


def test_a_round_with_too_few_sites_is_abandoned():
    found = federation("shared-dp-sgd:honest=4", drop_out=0.2, rounds=30)
    assert {len(found.schedule.present(number)) for number in range(1, 31)} == {0, 4}


def test_each_site_gets_the_noise_that_its_size_needs(federate):
    found, _, views = federate(laid_out("dp-sgd:gain=0.02", rounds=30))
    link, sizes = found.protocol.defense.on_gradient, [*map(len, found.data.partitions)]
    noises = [link.noise_at(size) for size in sizes]
    assert (40 * views[0].messages).std(dim=1).tolist() == pytest.approx(noises, rel=0.05)
    for size, noise in zip(sizes, noises, strict=True):
        relation = NeighboringRelation.REPLACE_ONE
        step = pld.from_gaussian_mechanism(
            noise, sampling_prob=40 / size, neighboring_relation=relation
        )
        advantage = step.self_compose(30).get_delta_for_epsilon(0)
        assert np.log2(1 + advantage) == pytest.approx(0.02, rel=0.03)


@pytest.mark.parametrize(
    ("defense", "settings", "fault"),
    [
        ("shared-dp-sgd", {"share": "updates"}, "local steps"),
        ("shared-dp-sgd", {"weighting": "size"}, "--weighting equal"),
        ("shared-dp-sgd:curious=4", {}, "curious is 4"),
        ("shared-dp-sgd+topk", {}, "leave out topk"),
        ("shared-dp-sgd:gain=0.2,noise=3", {}, "only one of the two"),
    ],
)
def test_what_would_void_the_proof_is_refused(defense, settings, fault):
    with pytest.raises(InputError, match=fault):
        laid_out(defense, **settings)


@pytest.mark.slow
def test_an_audit_passes_it_and_catches_too_small_a_part(monkeypatch):
    def violated():
        return audit("shared-dp-sgd:epsilon=4,honest=5", AuditSettings(trials=600)).violated

    assert not violated()
    monkeypatch.setattr(SharedDpSgd, "_on_a_sum", lambda self, _: self.noise / self.sharers)
    assert violated()


@pytest.mark.slow
@pytest.mark.parametrize("defense", ["dp-sgd:gain=0.05", "shared-dp-sgd:gain=0.05"])
def test_a_trace_replays_with_each_sites_noise(defense, tmp_path):
    sites(sex=np.resize(list("FMM"), sum(SIZES))).to_csv(tmp_path / "t.csv", index=False)
    data = {"data": tmp_path / "t.csv", "task": "y", "sensitive": "sex", "partition": "by:site"}
    quick = {"rounds": 4, "game": "natural", "probes": 20, "engine": "local", "model": "linear"}
    study = Study(**data | quick, defense=defense, average=0.5, keep_trace=True, out=tmp_path / "o")
    (then,), (now,) = fedlpl.run(study).runs, fedlpl.attack(tmp_path / "o").runs
    assert (now.settings, now.model_sha256) == (then.settings, then.model_sha256)
    assert now.membership_bound == then.membership_bound
