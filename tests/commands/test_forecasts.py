"""`compare` forecasts every configuration, and measures those that may be worth shipping."""

import pytest

import fedlpl
from fedlpl.metrics.shortlist import beaten, may_pass
from fedlpl.report import delivery
from fedlpl.results.simulation import Forecast

STRONG, STRONGER = "ldp:epsilon=0.04", "ldp:epsilon=0.02"
SPECS = ["none", "clip:norm=1000", "dp-sgd:noise=1", STRONG, STRONGER]


def forecast(defense, merit, *gains, **fields):
    unknown = dict.fromkeys(("run_gain_bits", "gain_bound_bits", "run_gain_bound_bits"))
    by_secret = dict(zip("ab", gains, strict=True))
    return Forecast(defense=defense, merit=merit, gain_bits=by_secret, **unknown | fields)


def test_one_is_beaten_only_by_a_model_as_good_that_leaks_no_more_of_any_secret():
    every = [
        forecast("lucky", 0.855, 0.6, 0.6),
        forecast("none", 0.85, 0.6, 0.6),
        forecast("hides a", 0.84, 0.1, 0.6),
        forecast("noisy", 0.82, 0.02, 0.02),
        forecast("noisier", 0.78, 0.0, 0.0),
        forecast("proved", 0.77, 0.0, 0.0, run_gain_bound_bits=0.3),
        forecast("better", 0.9, 0.6, 0.6),
    ]
    losers = beaten({each.defense: each for each in every}, chance=0.01)
    assert losers == {"lucky": "none", "noisier": "noisy"}


def test_forecasts_that_see_no_leak_anywhere_rule_nothing_out():
    every = [forecast("none", 0.85, 0.04, 0.1), forecast("noisy", 0.8, 0.0, 0.08)]
    assert beaten({each.defense: each for each in every}, chance=0.01) == {}


@pytest.mark.parametrize(
    ("fields", "limits", "passes"),
    [
        ({}, (0.25, None), True),
        ({}, (0.15, None), False),
        ({"gain_bound_bits": 0.1}, (0.15, None), True),
        ({}, (None, 0.5), False),
        ({}, (None, 1.0), True),
        ({"run_gain_bits": 0.4}, (None, 0.5), True),
        ({"run_gain_bits": 0.4}, (0.15, 0.5), False),
        ({"run_gain_bits": 0.6, "run_gain_bound_bits": 0.9}, (None, 0.5), False),
        ({"run_gain_bound_bits": 0.5}, (None, 0.5), True),
    ],
)
def test_which_may_pass(fields, limits, passes):
    assert may_pass(forecast("x", 0.8, 0.3, 0.1, **fields), *limits) is passes


@pytest.fixture(scope="module")
def compare(adult, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    table = adult.table.sample(10_000, random_state=0).reset_index(drop=True)
    usual = {"data": table, "task": "income", "drop": "noise", "sensitive": "sex,noise"}
    usual |= {"defense": SPECS, "rounds": 60, "seeds": 1, "probes": 20, "engine": "local"}
    usual |= {"model": "linear", "clients": 5}

    def run(**changes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FEDLPL_CACHE_DIR", str(cache))
            return fedlpl.compare(fedlpl.Sweep(**usual | changes))

    return run


@pytest.mark.slow
def test_forecasts_are_near_what_is_measured_and_are_marked(compare):
    result = compare()
    assert [x.defense for x in result.forecasts] == SPECS
    left = {x.defense: x.beaten_by for x in result.unmeasured()}
    assert left == {"clip:norm=1000": "none", STRONGER: STRONG}
    assert [run.defense for run in result.runs] == [x for x in SPECS if x not in left]
    assert not set(result.frontier) & set(left)
    forecasts = {x.defense: x for x in result.forecasts}
    for run in result.runs:
        for leak in run.leakage:
            low, high = leak.gain_interval
            assert low - 0.1 < forecasts[run.defense].gain_bits[leak.property] < high + 0.1
    plain, noisy = forecasts["none"], forecasts[STRONG]
    sex, coin = plain.gain_bits.values()
    assert coin < 0.1 < 0.25 < sex
    assert plain.run_gain_bits is None
    assert forecasts[STRONGER].run_gain_bits < noisy.run_gain_bits
    page = delivery.page(result)
    assert "Forecast only, and not measured" in page
    assert f"Not measured, and so in no verdict above: clip:norm=1000; {STRONGER}" in page


@pytest.mark.slow
def test_one_that_alone_may_meet_a_limit_is_measured_before_it_is_recommended(compare):
    bound = compare().forecasts[-1].run_gain_bound_bits
    result = compare(max_run_gain=bound + 0.001)
    assert result.recommended == result.runs[-1].defense == STRONGER
    assert [x.defense for x in result.unmeasured()] == ["clip:norm=1000"]


@pytest.mark.slow
def test_other_secrets_reuse_the_trainings_and_none_is_made_twice(compare):
    two = {"defense": SPECS[:2], "probes": 0, "rounds": 10, "seeds": 2}
    first, other = compare(**two), compare(**two, sensitive="race")
    # Each has three rates, one of which serves the first seed; a second seed; and two attacks.
    assert (first.cells_computed, first.forecasts) == (2 * (3 + 1 + 2), [])
    assert (other.cells_reused, other.cells_computed) == (2 * (3 + 1), 2 * 2)
    assert [x.model_sha256 for x in other.runs] == [x.model_sha256 for x in first.runs]


def test_all_are_measured_on_request(compare):
    result = compare(measure="all", rounds=2, probes=0, learning_rate=0.1, sensitive="sex")
    assert ([run.defense for run in result.runs], result.forecasts) == (SPECS, [])
