"""The results of Stadler et al. (ICML 2024), and what is left of them without their premises."""

import math

import numpy as np
import pytest

from fedlpl.theory import analyze, attribute_leakage, randomized_response, worst_attribute

SLACK = 1e-10


def test_unconditional_least_privilege_caps_utility_on_any_distribution(draw):
    for _ in range(200):
        found = analyze(*draw.problem(zeros=0.4))
        utility = max(found.utility_bits, found.shannon_utility_bits)
        assert utility <= found.maximal_leakage_bits + SLACK


def test_under_assumption_a_the_label_excuses_nothing_and_gamma_caps_utility(draw):
    for _ in range(200):
        found = analyze(*draw.problem())
        gamma = found.conditional_maximal_leakage_bits
        assert found.assumption_a
        assert gamma == pytest.approx(found.maximal_leakage_bits)
        assert max(found.utility_bits, found.shannon_utility_bits) <= gamma + SLACK


def test_under_assumption_a_some_attribute_gains_at_least_what_the_task_does(draw):
    for _ in range(40):
        problem = draw.problem()
        worst = worst_attribute(*problem).attribute
        assert attribute_leakage(*problem, worst).delta_adv_bits >= -SLACK


@pytest.mark.parametrize("by_label", [False, True])
def test_no_attribute_beats_the_maximal_leakages(draw, by_label):
    for _ in range(100):
        joint, channel = draw.problem(zeros=0.3, by_label=by_label)
        found = analyze(joint, channel)
        of_input = attribute_leakage(joint, channel, draw.rows(len(joint), 6, zeros=0.8))
        of_pair = attribute_leakage(joint, channel, draw.rows(*joint.shape, 6, zeros=0.8))
        gamma = found.conditional_maximal_leakage_bits
        assert max(of_input.gain_bits, of_pair.gain_bits) <= gamma + SLACK
        assert of_input.unconditional_bits <= found.maximal_leakage_bits + SLACK
        assert of_pair.unconditional_bits <= found.pair_maximal_leakage_bits + SLACK


@pytest.mark.parametrize("by_label", [False, True])
def test_local_dp_implies_least_privilege(draw, by_label):
    for _ in range(100):
        joint, channel = draw.problem(zeros=0.3, by_label=by_label)
        epsilon = draw.rng.uniform(0.01, 3)
        found = analyze(joint, channel @ randomized_response(channel.shape[-1], epsilon))
        assert found.ldp_epsilon_nats <= epsilon + SLACK
        assert found.conditional_maximal_leakage_bits <= found.ldp_epsilon_bits + SLACK
        assert found.pair_maximal_leakage_bits <= found.ldp_epsilon_bits + SLACK


def test_least_privilege_does_not_imply_local_dp():
    found = analyze([[0.5], [0.5]], [[1, 0], [0.99, 0.01]])
    assert found.conditional_maximal_leakage_bits < 0.015
    assert found.ldp_epsilon_nats == math.inf


def test_perfect_least_privilege_is_conditional_independence(draw):
    verdicts = []
    for _ in range(300):
        joint = draw.joint(zeros=0.6)
        channel = draw.rows(2, 3)[draw.rng.integers(2, size=len(joint))]
        found = analyze(joint, channel)
        independent = all(len(np.unique(channel[rows > 0], axis=0)) <= 1 for rows in joint.T)
        assert found.perfect_lpp == independent == (found.conditional_information_bits < SLACK)
        assert found.conditional_information_bits <= found.conditional_maximal_leakage_bits + SLACK
        verdicts.append(independent)
    assert 50 < sum(verdicts) < 250


def test_under_assumption_a_only_a_useless_channel_is_perfect(draw):
    for _ in range(50):
        joint = draw.joint()
        channel = np.tile(draw.rows(3), (len(joint), 1))
        constant = analyze(joint, channel)
        assert constant.perfect_lpp
        assert (constant.utility_bits, constant.shannon_utility_bits) == (0, 0)
        channel[draw.rng.integers(len(joint))] += [1e-6, -1e-6, 0]
        assert not analyze(joint, channel).perfect_lpp


def test_a_label_that_the_input_decides_can_be_sent_for_free(draw):
    for _ in range(50):
        send_label = np.eye(3)[[0, 1, 2, *draw.rng.integers(3, size=3)]]
        joint = draw.rows(6)[:, None] * send_label
        found = analyze(joint, send_label)
        assert not found.assumption_a
        assert found.perfect_lpp
        assert found.utility_bits == pytest.approx(-math.log2(joint.sum(axis=0).max()))
        assert found.maximal_leakage_bits == pytest.approx(math.log2(3))


def test_the_least_label_noise_brings_the_trade_off_back():
    found = analyze([[0.5 - 1e-9, 1e-9], [1e-9, 0.5 - 1e-9]], np.eye(2))
    assert found.conditional_maximal_leakage_bits == 1


def test_a_channel_that_sees_the_label_escapes_the_trade_off():
    found = analyze(np.full((3, 2), 1 / 6), np.tile(np.eye(2), (3, 1, 1)))
    assert (found.assumption_a, found.depends_on_label, found.perfect_lpp) == (True, True, True)
    assert found.utility_bits == pytest.approx(1)
