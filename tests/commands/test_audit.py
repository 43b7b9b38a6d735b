from pathlib import Path

import pytest

from fedlpl.audit.auditor import audit
from fedlpl.config.commands import AuditSettings

FAULTS = Path(__file__).with_name("faulty_defenses.py")


def audited(spec, size=32, **settings):
    return audit(spec, AuditSettings(size=size, **settings))


@pytest.mark.parametrize("name", ["laplace", "duchi", "privunit"])
def test_pure_mechanisms_are_bounded_closely_from_below(name):
    found = audited(f"{name}:epsilon=2", size=4, trials=4_000)
    assert 1.7 < found.epsilon_lower <= 2
    assert not found.violated
    assert not found.assumes_gaussian
    assert found.separation_claimed is None


@pytest.mark.parametrize(
    ("spec", "unit", "epsilon", "separation"),
    [
        ("ldp:epsilon=8", "message", 8, 2 / 1.200458),
        ("flower-ldp:epsilon=8", "message", 8, 2 / 1.200458),
        ("central-dp:epsilon=8", "client", 8, 2 / 1.200458),
        ("dp-sgd:epsilon=8", "record", 8, 2 / 1.200458),
        ("dp-sgd", "record", 4.377, 1),
    ],
)
def test_gaussian_mechanisms_keep_to_their_curve(spec, unit, epsilon, separation):
    found = audited(spec, trials=300)
    assert (found.unit, found.violated) == (unit, False)
    assert found.epsilon_claimed == pytest.approx(epsilon, abs=1e-3)
    assert found.separation_claimed == pytest.approx(separation, abs=1e-5)
    assert separation - 0.7 < found.separation_lower <= separation
    assert found.epsilon_lower_without_assumption < found.epsilon_lower <= epsilon


def test_central_dp_holds_only_against_others_than_the_server():
    found = audited("central-dp:epsilon=1", trials=200)
    assert found.against != "server"
    assert not found.violated
    assert found.server_epsilon_lower > 3.9  # all that 200 trials can show


def test_false_accusations_stay_within_the_error_rate():
    # At 50% they are common enough to count; choosing on the scored trials would make most false.
    spec = f"{FAULTS}:SoundCurve:epsilon=0.01"
    found = [audited(spec, size=8, trials=100, confidence=0.5, seed=seed) for seed in range(24)]
    assert sum(each.violated for each in found) <= 12


@pytest.mark.parametrize("name", ["Sound", "SoundCurve", "SeedsItsOwnGenerator"])
def test_a_sound_plugin_is_not_accused(name):
    found = audited(f"{FAULTS}:{name}", trials=10_000)
    assert not found.violated
    assert found.epsilon_lower > 0.1


def test_the_curve_shows_a_fault_too_mild_for_its_one_point():
    found = audited(f"{FAULTS}:SoundCurve:share=0.85", trials=100_000)
    assert found.violated
    assert found.separation_claimed < found.separation_lower <= found.separation_claimed / 0.85
    assert found.epsilon_lower < 1


def test_noise_that_may_not_be_gaussian_is_never_converted():
    found = audited(f"{FAULTS}:LdpThatIsNotGaussian:epsilon=1", size=1, trials=2_000)
    assert 0.7 < found.epsilon_lower <= 1  # converted, it would be above 4
    assert not found.assumes_gaussian


def test_repeated_noise_is_pursued_until_a_large_claim_falls():
    found = audited(f"{FAULTS}:SameNoise:epsilon=6", trials=40_000)
    assert found.violated
    assert max(found.evidence, key=lambda item: item.lower).trials == 4_000


@pytest.mark.parametrize("settings", ["epsilon=20", "epsilon=4,clip=1,sensitivity=1"])
@pytest.mark.slow
def test_flowers_mod_is_caught_where_its_formula_fails(settings):
    found = audited(f"flower-ldp:{settings}", size=4, trials=2_000)
    assert found.violated
    assert found.epsilon_lower > found.epsilon_claimed


def test_the_seed_decides_the_result():
    first, again, other = (audited("flower-ldp", trials=100, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert first.evidence != other.evidence
