"""Each quantity against a known value, its definition, and the `qif` library."""

import math
from dataclasses import asdict

import numpy as np
import pytest
import qif

from fedlpl.theory import analyze, attribute_leakage, leakage, randomized_response


def with_label_axis(table, labels):
    return table if table.ndim == 3 else np.repeat(table[:, None], labels, axis=1)


def test_worked_example(example):
    found = analyze(*example)
    assert found.maximal_leakage_bits == pytest.approx(0.765535, abs=1e-6)
    assert found.conditional_maximal_leakage_bits == pytest.approx(0.765535, abs=1e-6)
    assert found.utility_bits == pytest.approx(0.225881, abs=1e-6)
    assert found.shannon_utility_bits == pytest.approx(0.102322, abs=1e-6)
    assert (found.ldp_epsilon_nats, found.ldp_epsilon_bits) == pytest.approx((math.log(8), 3))
    assert (found.assumption_a, found.perfect_lpp, found.depends_on_label) == (True, False, False)
    the_input = attribute_leakage(*example, [0, 1, 2])
    assert the_input.fundamental_bits == pytest.approx(0.333424, abs=1e-6)
    assert the_input.gain_bits == pytest.approx(0.118644, abs=1e-6)
    assert the_input.delta_adv_bits == pytest.approx(0.118644 - 0.225881, abs=2e-6)


def test_agrees_with_qif(draw):
    bayes, shannon = qif.measure.bayes_vuln, qif.measure.shannon
    for _ in range(100):
        joint, channel = draw.problem(zeros=0.3)
        joint = joint[:, joint.any(axis=0)]
        found, prior = analyze(joint, channel), joint.sum(axis=0)
        from_label = joint.T @ channel / prior[:, None]
        by_label = max(bayes.mult_capacity(channel[column > 0]) for column in joint.T)
        assert 2**found.maximal_leakage_bits == pytest.approx(
            bayes.mult_capacity(channel[joint.any(axis=1)])
        )
        assert 2**found.conditional_maximal_leakage_bits == pytest.approx(by_label)
        assert 2**found.utility_bits == pytest.approx(bayes.mult_leakage(prior, from_label))
        assert found.shannon_utility_bits == pytest.approx(shannon.add_leakage(prior, from_label))


@pytest.mark.parametrize("by_label", [False, True])
def test_conditional_information_is_the_mean_over_labels(draw, by_label):
    for _ in range(50):
        joint, channel = draw.problem(zeros=0.3, by_label=by_label)
        full = with_label_axis(channel, joint.shape[1])
        expected = sum(
            column.sum() * qif.measure.shannon.add_leakage(column / column.sum(), full[:, y].copy())
            for y, column in enumerate(joint.T)
            if column.any()
        )
        assert analyze(joint, channel).conditional_information_bits == pytest.approx(
            expected, abs=1e-9
        )


@pytest.mark.parametrize("by_label", [False, True])
@pytest.mark.parametrize("attribute_by_label", [False, True])
def test_accuracies_match_the_full_table(draw, monkeypatch, by_label, attribute_by_label):
    monkeypatch.setattr(leakage, "_CELLS_AT_ONCE", 8)
    for _ in range(25):
        joint, channel = draw.problem(zeros=0.3, by_label=by_label)
        attribute = draw.rows(*joint.shape[: 1 + attribute_by_label], 4, zeros=0.5)
        tables = (with_label_axis(table, joint.shape[1]) for table in (channel, attribute))
        mass = np.einsum("xy,xyz,xys->syz", joint, *tables)
        found = attribute_leakage(joint, channel, attribute)
        assert found.blind_accuracy == pytest.approx(mass.sum(axis=(1, 2)).max())
        assert found.label_accuracy == pytest.approx(mass.sum(axis=2).max(axis=0).sum())
        assert found.output_accuracy == pytest.approx(mass.sum(axis=1).max(axis=0).sum())
        assert found.label_and_output_accuracy == pytest.approx(mass.max(axis=0).sum())


def test_repeating_a_channel_for_each_label_changes_nothing(draw):
    for _ in range(30):
        joint, channel = draw.problem(zeros=0.3)
        repeated = analyze(joint, with_label_axis(channel, joint.shape[1]))
        assert asdict(repeated) == pytest.approx(asdict(analyze(joint, channel)), abs=1e-12)


def test_what_never_occurs_counts_only_for_local_dp(example):
    joint, channel = example
    padded = analyze(np.pad(joint, (1, 0)), np.vstack([[1, 0], channel]))
    unbounded = {"ldp_epsilon_nats": math.inf, "ldp_epsilon_bits": math.inf}
    assert asdict(padded) == pytest.approx(asdict(analyze(joint, channel)) | unbounded)


def test_an_output_that_is_never_sent_leaves_epsilon_finite(example):
    joint, channel = example
    assert analyze(joint, np.pad(channel, [(0, 0), (0, 1)])).ldp_epsilon_bits == pytest.approx(3)


def test_the_rarest_input_counts_in_full():
    assert analyze([[1.0], [5e-324]], np.eye(2)).conditional_maximal_leakage_bits == 1


def test_a_tiny_leak_is_not_rounded_to_none():
    found = analyze([[0.5], [0.5]], [[1, 0], [1 - 1e-10, 1e-10]])
    assert found.maximal_leakage_bits == pytest.approx(1e-10 / math.log(2), rel=1e-6, abs=0)
    assert not found.perfect_lpp


def test_a_pad_hides_input_and_label_but_not_the_pair():
    exclusive_or = np.eye(2)[[[0, 1], [1, 0]]]
    found = analyze(np.full((2, 2), 0.25), exclusive_or)
    assert (found.utility_bits, found.maximal_leakage_bits) == (0, 0)
    assert (found.conditional_maximal_leakage_bits, found.pair_maximal_leakage_bits) == (1, 1)


@pytest.mark.parametrize("epsilon", [0, 0.5, 30, math.inf])
def test_randomized_response_has_its_epsilon(epsilon):
    found = analyze(np.full((4, 1), 0.25), randomized_response(4, epsilon))
    assert found.ldp_epsilon_nats == pytest.approx(epsilon)
