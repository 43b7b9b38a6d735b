import numpy as np
import pytest

from fedlpl.theory import analyze, attribute_leakage, worst_attribute


def test_the_unconditional_worst_is_not_the_conditional_worst(example):
    unconditional = worst_attribute(*example, conditional=False)
    assert unconditional.leakage_bits == pytest.approx(0.765535, abs=1e-6)
    gain = attribute_leakage(*example, unconditional.attribute).gain_bits
    assert gain == pytest.approx(0.159199, abs=1e-6)
    assert worst_attribute(*example).leakage_bits == pytest.approx(0.765535, abs=1e-6)


@pytest.mark.parametrize("by_label", [False, True])
def test_unconditional_bound_is_attained(draw, by_label):
    for _ in range(40):
        problem = draw.problem(zeros=0.4, by_label=by_label)
        worst = worst_attribute(*problem, conditional=False)
        assert worst.leakage_bits == pytest.approx(analyze(*problem).maximal_leakage_bits, abs=1e-9)


def test_conditional_bound_is_attained_under_assumption_a(draw):
    for _ in range(40):
        worst = worst_attribute(*draw.problem())
        assert worst.attains_bound
        assert worst.leakage_bits == pytest.approx(worst.bound_bits, abs=1e-9)


@pytest.mark.parametrize("by_label", [False, True])
def test_conditional_bound_is_approached_when_labels_leak_unequally(draw, by_label):
    gaps = []
    for _ in range(40):
        worst = worst_attribute(*draw.problem(zeros=0.4, by_label=by_label), tolerance=0.01)
        gaps.append(worst.bound_bits - worst.leakage_bits)
        assert -1e-9 <= gaps[-1] <= 0.01 + 1e-9
        assert worst.attains_bound == (gaps[-1] < 1e-9)
    assert max(gaps) > 0.005


@pytest.mark.parametrize("tolerance", [0.1, 1e-3, 1e-5])
def test_a_smaller_tolerance_comes_closer(tolerance):
    worst = worst_attribute([[0.25, 0.5], [0.25, 0]], np.eye(2), tolerance=tolerance)
    assert (worst.bound_bits, worst.attains_bound) == (1, False)
    assert tolerance / 2 < 1 - worst.leakage_bits <= tolerance


@pytest.mark.parametrize("weights", [(1, 2, 7), (1, 3, 6), (1, 7, 92), (3, 21, 27), (1, 1, 1)])
def test_rounding_adds_no_sliver_of_a_piece(weights):
    joint = np.array(weights)[:, None] / sum(weights)
    worst = worst_attribute(joint, np.eye(3), conditional=False)
    assert worst.attribute.shape == (3, sum(weights) // min(weights))


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("rare", [1e-9, 5e-324])
def test_a_very_rare_input_is_refused(conditional, rare):
    with pytest.raises(ValueError, match=r"too large to build.*rarest inputs"):
        worst_attribute([[1 - rare], [rare]], np.eye(2), conditional=conditional)


def test_too_fine_a_tolerance_is_named_as_the_cause():
    with pytest.raises(ValueError, match="raise the tolerance"):
        worst_attribute([[0.25, 0.5], [0.25, 0]], np.eye(2), tolerance=1e-12)
