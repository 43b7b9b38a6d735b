import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedlpl.cli import app

FAULTS = Path(__file__).parents[1] / "commands" / "faulty_defenses.py"
EXAMPLE = Path(__file__).parents[2] / "strategies" / "plugin.py"
QUICK = ("--trials", 1000, "--size", 32)


def audit(spec, *flags):
    arguments = ["audit", "--defense", spec, *map(str, flags)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def words(result):
    return " ".join(result.stdout.split())


def test_the_default_audit_of_one_nat_of_randomized_response():
    result = audit("rr:epsilon=1", "--json")
    found = strict(result.stdout)
    assert result.exit_code == 0
    assert (found["format"], found["epsilon_claimed"], found["violated"]) == (2, 1, False)
    assert found["confidence"] == 0.95
    assert 0.85 <= found["epsilon_lower"] <= 1


@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        ("Sound:share=0.25", ("--trials", 10_000, "--size", 32)),
        ("HalfSensitivity", ("--size", 32)),
        ("ClipsByLayer", ("--size", 32)),
        ("NoClipping", QUICK),
        ("BareCoordinate", QUICK),
        ("BareTail", ("--trials", 1000)),
        ("SameNoise", QUICK),
        ("OneNoiseForAllCoordinates", QUICK),
        ("NanAtZero", QUICK),
        ("LaplaceAfterL2Clipping:epsilon=1", ("--trials", 10_000, "--size", 32)),
    ],
)
def test_a_planted_fault_exits_with_3(fault, flags):
    result = audit(f"{FAULTS}:{fault}", "--json", *flags)
    found = strict(result.stdout)
    assert (result.exit_code, found["violated"]) == (3, True)
    assert found["epsilon_lower"] > found["epsilon_claimed"] == 1


def test_dp_sgd_with_half_its_noise_exits_with_3():
    result = audit(f"{FAULTS}:QuietDpSgd", "--trials", 300)
    assert result.exit_code == 3
    assert "VIOLATED" in result.stdout
    assert "one record in one step" in words(result)


@pytest.mark.parametrize(("name", "status"), [("BoxLaplace", 0), ("BoxLaplaceByCoordinate", 3)])
def test_the_example_and_the_caveat(name, status):
    result = audit(f"{EXAMPLE}:{name}", *QUICK)
    assert result.exit_code == status
    assert "95% confidence" in words(result)
    assert "can show a violation, never compliance" in words(result)


@pytest.mark.parametrize(("claim", "status"), [(1, 3), (3, 0)])
def test_claim_replaces_the_configured_epsilon(claim, status):
    result = audit("duchi:epsilon=2", "--claim", claim, "--json", *QUICK)
    assert (result.exit_code, strict(result.stdout)["epsilon_claimed"]) == (status, claim)


def test_claim_alone_is_enough_and_a_plugins_prints_stay_out_of_the_json(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("import fedlpl\nprint('hello')\nclass Mine(fedlpl.CustomDefense): pass")
    result = audit(f"{path}:Mine", "--claim", 2, "--json", *QUICK)
    assert (result.exit_code, strict(result.stdout)["delta"]) == (3, 1e-5)


def test_a_claim_beyond_the_trials_reach_is_said_to_be_untested():
    result = audit("none", "--claim", 50, *QUICK)
    assert result.exit_code == 0
    assert "says nothing about the claimed ε" in words(result)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["none"], "add --claim"),
        (["flower-lpd"], "did you mean 'flower-ldp'"),
        (["rr:epsilon=0"], "epsilon is '0'"),
        (["rr", "--claim", "nan"], "--claim is 'nan'"),
        (["rr", "--claim", "-1"], "--claim is '-1'"),
        (["rr", "--trials", "5"], "--trials is '5'"),
        (["rr", "--confidence", "95"], "--confidence is '95'"),
        (["rr", "--defense", "ldp"], "one --defense"),
        ([f"{FAULTS}:BareCoordinate", "--size", "2"], "protect raised"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, remedy):
    result = audit(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert remedy in line
