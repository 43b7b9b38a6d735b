"""Faults to plant, as (file in fedlpl/, old text, new text, the file in tests/ that must fail)."""
# ruff: noqa: E501

GAIN, LEAKAGE, SCORES = "metrics/test_gain.py", "metrics/test_leakage.py", "metrics/test_scores.py"
CHOICE, SCORING = "commands/test_compare_choice.py", "commands/test_scoring.py"
OPACUS, CENTRAL = "defenses/test_opacus.py", "defenses/test_central_dp.py"
PURE, STACK = "defenses/test_pure_ldp.py", "models/test_stack.py"
ACCOUNTS, ATTENDANCE = "defenses/test_accounting.py", "federation/test_attendance.py"
DISTRIBUTED, CURVES = "defenses/test_distributed_dp.py", "theory/test_curves.py"

MUTATIONS = {
    "scoring": [
        ("metrics/gain.py", " bits=math.log2(accuracy / baseline)", " bits=math.log(accuracy / baseline)", GAIN),
        ("metrics/gain.py", "blind, key=np.sum)", "blind, key=lambda _: 0)", GAIN),
        ("metrics/gain.py", "ceiling_bits=math.log2(1 / baseline)", "ceiling_bits=1.0", GAIN),
        ("metrics/gain.py", "result, 1 - result)", "1 - result, result)", GAIN),
        ("metrics/gain.py", "excess = auc - label_auc", "excess = auc - 0.5", GAIN),
        ("metrics/gain.py", "CONFIDENCE = 0.95", "CONFIDENCE = 0.9", GAIN),
        ("metrics/gain.py", "chances = (1 - CONFIDENCE) / family", "chances = (1 - CONFIDENCE) / 2", GAIN),
        ("metrics/gain.py", "chances, dependence.degrees_of_freedom", "chances, 1e9", GAIN),
        ("metrics/gain.py", "/ len(labels)) / majority)", "/ len(labels)) / 0.5)", LEAKAGE),
        ("metrics/gain.py", "** 2 * repeated", "** 2 * 0", GAIN),
        ("metrics/gain.py", "total + one_trial**2", "total + 0 * one_trial", GAIN),
        ("metrics/gain.py", "spread + one_trial**2", "spread + 0 * one_trial", GAIN),
        ("metrics/gain.py", "gain_bits - max(", "gain_bits + max(", LEAKAGE),
        ("results/simulation.py", "[self.excess_interval, self.gain_interval]", "[self.gain_interval]", LEAKAGE),
        ("results/simulation.py", "[self.excess_interval, self.gain_interval]", "[self.excess_interval]", LEAKAGE),
        ("metrics/leakage.py", "(contests, trials.dependence, family)", "(contests, trials.dependence, 1)", LEAKAGE),
        ("metrics/judge.py", "interval[0] > _ROUNDING", "interval[1] > _ROUNDING", SCORES),
        ("metrics/means.py", "best = max(blind", "best = min(blind", SCORES),
        ("metrics/membership.py", "trial[inside] > limit", "trial[inside] >= limit", SCORES),
        ("metrics/gate.py", "leak.highest_gain()", "leak.gain_bits", CHOICE),
        ("metrics/gate.py", "passed := all(", "passed := any(", CHOICE),
        ("metrics/gate.py", "max(ceiling, leak.gain_ceiling_bits) <= limit", "False", CHOICE),
        ("measure.py", "TESTS_PER_ATTRIBUTE * max(tests, 1)", "TESTS_PER_ATTRIBUTE", SCORING),
        ("measure.py", "TESTS_PER_ATTRIBUTE * max(tests, 1)", "1", SCORING),
    ],
    "noise": [
        ("defenses/dp_sgd.py", "(site_records) * self.clip * ", "(site_records) * ", STACK),
        ("defenses/dp_sgd.py", "step.expected_size / self.clip", "step.expected_size / self.clip / 2", OPACUS),
        ("defenses/dp_sgd.py", "math.sqrt(plan.steps) * (", "(", ACCOUNTS),
        ("defenses/ldp.py", "return 2 / self.separation", "return 1 / self.separation", OPACUS),
        ("training/step.py", "row.copy_(defense.protect(row, step.generator, step.state))", "pass", STACK),
        ("defenses/aggregation.py", "multiplier=2 / each_round", "multiplier=1 / each_round", CENTRAL),
        ("federation/flower_dp.py", "clients = len(replies)", "clients = 10", ATTENDANCE),
        ("defenses/ldp.py", "noise * (2 / self.epsilon)", "noise * (1 / self.epsilon)", PURE),
        ("defenses/ldp.py", "expit(-self.epsilon)", "expit(-2 * self.epsilon)", PURE),
    ],
    "clipping": [
        ("defenses/dp_sgd.py", "gradients.clipped(self.clip)", "gradients", STACK),
        ("models/per_sample.py", "+ 1e-6)).clamp(max=1.0)", "+ 1e-6))", STACK),
        ("defenses/ldp.py", "addcmul_(messages, factors)", "add_(messages)", OPACUS),
        ("defenses/ldp.py", "(norms / self.clip).clamp(max=1)", "(norms / self.clip)", PURE),
        ("defenses/base.py", "rows * norm / lengths.clamp(min=norm)", "rows * norm / lengths.clamp(min=1e-9)", ACCOUNTS),
        ("federation/flower_dp.py", "learning_rate * noise.clip", "noise.clip", ATTENDANCE),
    ],
    "accounting": [
        ("defenses/dp_sgd.py", "history[-1][2] + 1", "history[-1][2]", OPACUS),
        ("defenses/accounting.py", "steps / noise**2", "steps / noise", ACCOUNTS),
        ("defenses/plan.py", "self.turns * self.steps", "self.turns", OPACUS),
        ("defenses/dp_sgd.py", "for history in map(_history, states) if history]", "for history in ()]", OPACUS),
        ("defenses/accounting.py", "for x in exposures), reverse=True", "for x in exposures[:1]), reverse=True", ACCOUNTS),
        ("defenses/plan.py", "self.turns * self.epochs * steps", "self.turns * self.epochs", DISTRIBUTED),
        ("defenses/aggregation.py", "2 * self.clip / (", "self.clip / (", DISTRIBUTED),
        ("defenses/aggregation.py", " / math.sqrt(self.turn_rules().most)", "", DISTRIBUTED),
        ("federation/schedule.py", "len(stayed) >= self.fewest", "True", DISTRIBUTED),
        ("defenses/ldp.py", " * math.sqrt(messages)", "", ACCOUNTS),
        ("theory/curves.py", "self.each_epsilon * self.releases", "self.each_epsilon", PURE),
        ("theory/curves.py", "(1 - right) / (values - 1)", "(1 - right) / values", CURVES),
        ("theory/curves.py", "blind, self.separation / 2", "blind, self.separation / 3", CURVES),
        ("theory/curves.py", "expit(-self.each_epsilon)", "expit(-self.each_epsilon / 2)", CURVES),
        ("defenses/aggregation.py", " / math.sqrt(plan.turns)", "", CENTRAL),
        ("preparation/prepared.py", "plan.steps, bool(clipping), ", "plan.steps, False, ", ACCOUNTS),
        ("federation/bounds.py", "plan.turns + max(map(len, releases.rows))", "plan.turns", SCORING),
    ],
}  # fmt: skip
