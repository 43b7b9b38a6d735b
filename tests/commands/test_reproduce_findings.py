"""Made-up measurements must be judged as agreeing, as disagreeing, or as too few to tell."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedlpl.config.commands import EXPERIMENTS
from fedlpl.papers import evidence
from fedlpl.papers.experiment import experiment_called
from fedlpl.papers.run import judged
from fedlpl.results.reproduction import ArmRun, Reproduction, Scored, SecretScore


def scored(gains, utility=0.3, margin=0.05, auc=0.8, guessed=0.5, bound=None):
    scores = [
        SecretScore(
            attribute=name,
            property=name,
            trials=2000,
            auc=auc,
            label_only_auc=0.6,
            excess_auc_interval=(auc - 0.65, auc - 0.55),
            attack_accuracy=guessed,
            label_only_accuracy=0.2,
            gain_bits=gain,
            gain_interval=(gain - margin, gain + margin),
            gain_bound_bits=bound,
        )
        for name, gain in gains.items()
    ]
    return Scored(
        accuracy=0.5 * 2**utility,
        majority_accuracy=0.5,
        utility_bits=utility,
        utility_bound_bits=bound,
        held_out_rows=20_000,
        scores=scores,
        witness=scores[0],
        embedding=None,
    )


def made_up(name, outcome, **sizes):
    """`outcome` gives a trial's run, or None for one that diverged."""
    experiment = experiment_called(name)
    size = experiment.full.model_copy(update={"repeats": 3} | sizes)

    def measured(trials):
        return [
            ArmRun(
                arm=trial.arm,
                level=trial.level,
                task=",".join(trial.study.task),
                defense=trial.study.defense[0],
                command="",
                run=(run := outcome(trial)),
                failure=None if run else "diverged",
            )
            for trial in trials
        ]

    first = measured(experiment.trials(size))
    both = first + measured(experiment.follow_up(size, first))
    return Reproduction(
        version="", experiment=name, command="", size=size, measurements=both, tables={}
    )


def verdicts(name, outcome, **sizes):
    return [finding.agrees for finding in judged(made_up(name, outcome, **sizes)).findings]


def flat(gain, **rest):
    return lambda trial: scored(dict.fromkeys(trial.study.sensitive, gain), **rest)


def moles(trial):
    """The last secret leaks most. Censoring it, and nothing else, moves its gain to the first."""
    first, *_, last = secrets = trial.study.sensitive
    leaking = first if f"hide={last}," in f"{trial.study.defense[0]}," else last
    return scored(dict.fromkeys(secrets, 0.1) | {leaking: 0.6})


def test_whack_a_mole_censors_each_tasks_worst_attribute():
    assert verdicts("whack-a-mole", moles)[:8] == [True] * 8
    assert verdicts("whack-a-mole", moles, censored=("Male",))[:2] == [True, None]


def test_grad_gets_no_credit_for_what_its_narrow_code_hides():
    def outcome(trial):
        return flat(0.6 if trial.study.defense[0] == "none" else 0.1)(trial)

    found = verdicts("whack-a-mole", outcome)
    assert (found[3], found[6]) == (True, None)


def test_a_censored_model_that_learned_nothing_shows_no_trade():
    def outcome(trial):
        return flat(0.0, utility=0)(trial) if "grad" in trial.study.defense[0] else moles(trial)

    found = verdicts("whack-a-mole", outcome, tasks=("Male",), lengths=())
    assert [found[at] for at in (3, 4, 6, 7)] == [None] * 4


def test_one_survivor_does_not_save_a_weight_that_diverges():
    def outcome(trial):
        diverges = "weight=100" in trial.study.defense[0] and trial.study.task != ("Male",)
        return None if diverges else moles(trial)

    assert verdicts("whack-a-mole", outcome)[2] is False


def test_the_grid_gives_a_useless_model_no_delta():
    def outcome(trial):
        return flat(0.6, utility=-0.4 if trial.study.task == ("Attractive",) else 0.3)(trial)

    figure = experiment_called("resnet").figures(made_up("resnet", outcome))["figure"]
    gains, deltas = (axes.images[0].get_array()[:2, -1].tolist() for axes in figure.axes[1:3])
    assert (gains, deltas) == ([0.6, 0.6], [None, pytest.approx(0.3)])


def test_the_grid_has_no_row_for_a_task_that_was_not_censored():
    record = made_up("whack-a-mole", moles, censored=("Male", "Smiling"))
    figure = experiment_called("whack-a-mole").figures(record)["figure"]
    assert [len(axes.images[0].get_array()) for axes in figure.axes[1::3]] == [12, 2, 2, 2]


def test_each_length_of_training_is_drawn():
    record = made_up("whack-a-mole", moles, tasks=("Smiling",))
    (axes,) = experiment_called("whack-a-mole").figures(record)["length"].axes
    assert axes.lines[0].get_xydata().tolist() == [[x, 0.6] for x in (53, 263, 1315, 3945)]


def test_a_witness_against_a_useless_model_does_not_count():
    assert verdicts("whack-a-mole", flat(0.6))[-1] is True
    assert verdicts("whack-a-mole", flat(0.6, utility=-0.4))[-1] is None


@pytest.mark.parametrize(
    ("outcome", "sizes", "agrees"),
    [
        (flat(0.6), {}, True),
        (flat(0.1), {}, False),
        (flat(0.3), {}, None),
        (flat(0.6, utility=0.0), {}, None),
        (flat(0.6), {"tasks": ("Male",)}, None),
        (flat(0.1), {"tasks": ("Male",)}, False),
        (flat(0.1), {"sensitive": ("Male", "White")}, None),
        (flat(0.6), {"rounds": 100}, None),
        (flat(0.6), {"min_records": 10}, None),
        (lambda trial: None if trial.study.task == ("Male",) else flat(0.6)(trial), {}, None),
        (lambda trial: None if trial.study.seed else flat(0.6)(trial), {"repeats": 2}, None),
    ],
)
def test_a_claim_about_every_task_needs_every_task(outcome, sizes, agrees):
    assert verdicts("resnet", outcome, **sizes)[1] is agrees


@pytest.mark.parametrize(("lower", "agrees"), [(0.5, True), (0.32, None), (0.1, False)])
def test_one_arm_leaks_more_only_beyond_the_intervals(lower, agrees):
    found = verdicts("layers", lambda trial: flat(lower if trial.study.layer else 0.3)(trial))
    assert found == [agrees, agrees]
    found = verdicts(
        "gradients-vs-activations", lambda trial: flat(0.3 if trial.study.game else lower)(trial)
    )
    assert found == [True, True, agrees]


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ((0.6, 0.6, 0.1, 0.1), [True, True]),
        ((0.6, 0.6, 0.6, 0.3), [True, False]),
        ((0.6, 0.6, 0.3, 0.1), [True, None]),
        ((0.1, 0.1, 0.1, 0.1), [False, False]),
    ],
)
def test_two_of_four(gains, expected):
    def outcome(trial):
        return scored(dict(zip(trial.study.sensitive, gains, strict=True)))

    assert verdicts("maxent-adult", outcome)[:2] == expected


def test_a_rise_on_adult_is_measured_from_the_same_code_without_an_adversary():
    def outcome(trial):
        race = {"plain": 0.3, "MaxEnt": 0.3, "narrow code alone": 0.0}.get(trial.arm, 0.2)
        return scored({"race": race, "sex": 0.6 * ("MaxEnt" in trial.arm)})

    assert verdicts("maxent-adult", outcome)[2::2] == [None, True]


def test_on_one_seed_melis_is_no_surer_of_an_auc_than_the_game_is():
    def outcome(trial):
        run = flat(0.1, auc=0.95)(trial)
        wide = run.scores[0].model_copy(update={"excess_auc_interval": (0.2, 0.4)})
        return run.model_copy(update={"scores": [wide]})

    assert verdicts("melis", outcome, data="adult", repeats=1)[0] is None
    assert verdicts("melis", flat(0.1, auc=0.97), data="adult", repeats=1)[0] is True


@pytest.mark.parametrize(
    ("aucs", "agrees"),
    [((0.95, 0.96, 0.97), True), ((0.91, 0.95, 0.99), None), ((0.8, 0.81, 0.82), False)],
)
def test_melis_judges_an_auc_by_how_its_seeds_differ(aucs, agrees):
    assert verdicts("melis", lambda x: flat(0.1, auc=aucs[x.study.seed])(x))[0] is agrees


@pytest.mark.parametrize(
    ("rises", "agrees", "measured"),
    [
        ((0.02, 0.03, 0.04), True, "0.030 (0.005 to 0.055)"),  # t is 4.303
        ((-0.02, 0.03, 0.08), None, "0.030 (−0.094 to 0.154)"),
    ],
)
def test_melis_pairs_the_runs_of_a_seed(rises, agrees, measured):
    def outcome(trial):
        seed = trial.study.seed
        return flat(0.1, auc=(0.6, 0.9, 0.75)[seed] + rises[seed] * bool(trial.study.active))(trial)

    active = judged(made_up("melis", outcome)).findings[-1]
    assert active.agrees is agrees
    assert measured in active.measured


def test_melis_is_sure_of_an_auc_that_holds_while_the_labels_vary():
    def outcome(trial):
        run, labels = flat(0.1, auc=0.99)(trial), (0.5, 0.7, 0.9)[trial.study.seed]
        known = {"label_only_auc": labels, "excess_auc_interval": (0.98 - labels, 1 - labels)}
        return run.model_copy(update={"scores": [run.scores[0].model_copy(update=known)]})

    assert verdicts("melis", outcome)[0] is True


def test_melis_tells_a_rise_from_a_fall():
    def outcome(trial):
        study, share = trial.study, float(trial.study.game.partition(":")[2])
        auc = 0.7 + 0.28 * share - 0.01 * (study.clients - 2) - 0.2 * (study.active or 0)
        return flat(0.1, auc=auc)(trial)

    assert verdicts("melis", outcome) == [True, True, True, True, False]


def test_focal_entropy_is_set_against_no_defense_and_against_its_rivals():
    gains = {"none": 0.6, "focal": 0.4, "maxent": 0.2, "grad": 0.6, "narrow": 0.42}
    found = verdicts("focal-entropy", lambda x: flat(gains[x.study.defense[0].split(":")[0]])(x))
    assert found == [True, True, False, True, None, True]
    idle = verdicts("focal-entropy", lambda x: flat(0.6 * (x.arm == "no defense"), utility=0)(x))
    assert idle == [None] * 6


@pytest.mark.parametrize(
    ("gain", "bound", "expected"),
    [(0.0, 0.1, [True, True]), (0.3, 0.1, [True, False]), (0.0, 5, [False, None])],
)
def test_a_bound_is_borne_out_only_where_it_could_have_been_broken(gain, bound, expected):
    def outcome(trial):
        return (flat(gain, utility=0.1, bound=bound) if trial.level else flat(0.5))(trial)

    assert verdicts("ldp-implies-lpp", outcome)[:2] == expected


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if EXPERIMENTS[name] != "exact"])
def test_failed_runs_bear_nothing_out(name):
    found = verdicts(name, lambda trial: None)
    assert found
    assert True not in found


@pytest.mark.parametrize(
    ("name", "repeats", "agrees"), [("resnet", 2, None), ("resnet", 3, True), ("tabnet", 1, True)]
)
def test_a_claim_on_faces_needs_three_seeds(name, repeats, agrees):
    assert verdicts(name, flat(0.6), repeats=repeats) == [agrees] * 2


@pytest.mark.parametrize(("gains", "agrees"), [((0.6, 0.6, 0.6), True), ((0.2, 0.6, 1.0), None)])
def test_seeds_that_disagree_settle_nothing(gains, agrees):
    assert verdicts("resnet", lambda x: flat(gains[x.study.seed])(x)) == [agrees] * 2


def test_figures_4_and_7_to_9_share_their_plain_runs():
    names = ("whack-a-mole", "gradients-vs-activations", "layers", "resnet")
    studies = [{x.study for x in e.trials(e.full)} for e in map(experiment_called, names)]
    assert len(set.intersection(*studies)) == 12 * 5


def test_the_interval_of_an_auc_covers_the_truth():
    rng, truth = np.random.default_rng(0), np.arange(200) % 2
    areas = [roc_auc_score(truth, rng.normal(truth * 2**0.5)) for _ in range(200)]
    covered = [(x := evidence.auc(area, 200)).low <= 0.8413 <= x.high for area in areas]
    assert 0.9 < np.mean(covered) < 0.995
