import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedlpl.cli import app
from fedlpl.common import files
from fedlpl.config.commands import BoundSettings
from fedlpl.report.bound import build_report
from fedlpl.report.charts import frontier_figure
from fedlpl.theory import tables

EXAMPLE = Path(__file__).parents[2] / "strategies" / "channel.json"
LABEL_IS_INPUT = {"joint": [[0.5, 0], [0, 0.5]], "channel": [[1, 0], [0, 1]]}
UNEQUAL_LABELS = {"joint": [[0.25, 0.5], [0.25, 0]], "channel": [[1, 0], [0, 1]]}
SENDS_LABEL = {"joint": [[0.25, 0.25], [0.25, 0.25]], "channel": [[[1, 0], [0, 1]]] * 2}


def bound(*arguments):
    return CliRunner().invoke(app, ["bound", *map(str, arguments)], catch_exceptions=False)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "problem.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return write


def test_json_of_the_example():
    result = bound(EXAMPLE, "--json")
    found = strict(result.stdout)
    assert (result.exit_code, found["format"], found["refused"]) == (0, 1, [])
    assert found["maximal_leakage_bits"] == pytest.approx(0.765535, abs=1e-6)
    assert found["conditional_maximal_leakage_bits"] == pytest.approx(0.765535, abs=1e-6)
    assert found["utility_bits"] == pytest.approx(0.225881, abs=1e-6)
    assert found["attribute"]["gain_bits"] == pytest.approx(0.118644, abs=1e-6)


def test_infinite_epsilon_is_null(write):
    found = strict(bound(write(LABEL_IS_INPUT), "--json").stdout)
    assert (found["ldp_epsilon_nats"], found["perfect_lpp"]) == (None, True)


def test_reported_tables_can_be_read_back(write):
    found = strict(bound(EXAMPLE, "--json", "--worst-attribute", "--gamma", 0.5).stdout)
    problem = json.loads(EXAMPLE.read_text())
    worst = problem | {"attribute": found["worst_conditional_attribute"]["attribute"]}
    gain = strict(bound(write(worst), "--json").stdout)["attribute"]["gain_bits"]
    assert gain == pytest.approx(found["conditional_maximal_leakage_bits"])
    best = problem | {"channel": found["best_channel"]["channel"]}
    again = strict(bound(write(best), "--json").stdout)
    assert again["conditional_maximal_leakage_bits"] == pytest.approx(0.5)
    assert again["utility_bits"] == pytest.approx(found["best_channel"]["utility_bits"])


@pytest.mark.parametrize(
    ("problem", "phrases"),
    [
        (json.loads(EXAMPLE.read_text()), ["2.079442 nats", "attains the bound of 0.765535 bits"]),
        (UNEQUAL_LABELS, ["infinite", "Assumption A fails", "approaches the bound of 1.000000"]),
        (SENDS_LABEL, ["computed from the label too", "maximal leakage of the pair"]),
    ],
)
def test_text_fits_the_terminal(write, problem, phrases):
    text = bound(write(problem), "--worst-attribute", "--gamma", 0.5, "--order", 1).stdout
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert max(map(len, text.splitlines())) <= 100


def test_refused_parts_leave_the_rest(write, tmp_path):
    problem = {"joint": [[1e-12]] + [[1 / 16]] * 16, "channel": [[1, 0]] + [[0, 1]] * 16}
    flags = ["--worst-attribute", "--gamma", 1, "--order", 1, "--figure", tmp_path / "f.svg"]
    result = bound(write(problem), "--json", *flags)
    found = strict(result.stdout)
    assert (result.exit_code, found["maximal_leakage_bits"], len(found["refused"])) == (2, 1, 4)
    assert found["worst_conditional_attribute"] is found["best_channel"] is None
    assert "too large to build" in result.stderr
    assert not (tmp_path / "f.svg").exists()


@pytest.mark.parametrize(
    ("name", "start"), [("f.svg", b"<?xml"), ("f.PNG", b"\x89PNG"), ("f.pdf", b"%PDF")]
)
def test_a_figure_is_overwritten_only_by_force(write, tmp_path, name, start):
    path, figure = write(LABEL_IS_INPUT), tmp_path / name
    figure.write_text("mine")
    refused = bound(path, "--figure", figure)
    assert (refused.exit_code, figure.read_text()) == (2, "mine")
    assert "--force" in refused.stderr
    found = strict(bound(path, "--figure", figure, "--force", "--json").stdout)
    assert found["frontier"]["best_bits"][0] == pytest.approx(1)
    assert figure.read_bytes().startswith(start)


@pytest.mark.parametrize(("problem", "height_at_zero"), [(SENDS_LABEL, 0), (LABEL_IS_INPUT, 1)])
def test_figure_places_the_channel_and_the_region(write, problem, height_at_zero):
    settings = BoundSettings(order="1", figure=write(problem).with_suffix(".svg"))
    report = build_report(tables.parse_problem(write(problem).read_text()), settings)
    axes = frontier_figure(report, report.frontier).axes[0]
    (point,) = (line for line in axes.lines if line.get_label().startswith("your channel"))
    assert point.get_xydata().tolist() == [[0, 1]]
    region = axes.collections[0].get_paths()[0].vertices
    assert region[region[:, 0] == 0, 1].max() == height_at_zero


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_windows_files_read_the_same(write, encoding):
    path = write(EXAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert strict(bound(path, "--json").stdout) == strict(bound(EXAMPLE, "--json").stdout)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b'{"joint": [[1]],}', "is not JSON"),
        (b"\x93NUMPY\x01\xff", "is not JSON"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b"[[1]]", "JSON object"),
        (b'{"joint": [[1]], "joint": [[1]]}', "'joint' 2 times"),
        (b'{"joint": [[1]]}', "has no 'channel'"),
        (b'{"joint": [[1]], "chanel\\u001b[31m": 1}', r"unknown key 'chanel\x1b[31m'"),
        (b'{"joint": [[1]], "channel": [[NaN]]}', "channel[0][0] is nan"),
        pytest.param(b'{"joint": [[1]], "channel": [[%s]]}' % (b"9" * 5000), "is inf", id="long"),
        (b'{"joint": [[1]], "channel": [[0.5, 0.4]]}', "channel[0] sums to 0.9, not 1"),
        (b'{"joint": [[true]], "channel": [[1]]}', "joint[0][0] is True"),
    ],
)
def test_a_bad_file_gets_one_message(write, content, message):
    result = bound(write(content), "--json")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_unreadable_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_BYTES", 100)
    for path, message in [
        (tmp_path, "cannot read"),
        (tmp_path / "missing.json", "cannot read"),
        (EXAMPLE, "is over"),
    ]:
        result = bound(path)
        assert result.exit_code == 2
        assert message in result.stderr


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--gamma", "-1", "--gamma is '-1', but should be greater than or equal to 0"),
        ("--gamma", "nan", "--gamma is 'nan'"),
        ("--gamma", "inf", "finite"),
        ("--tolerance", "0", "--tolerance is '0', but should be greater than 0"),
        ("--figure", "f.txt", ".svg, .png or .pdf"),
        ("--figure", "missing/f.svg", "does not exist"),
        ("--figure", ".", "is a folder"),
    ],
)
def test_bad_flags(tmp_path, monkeypatch, flag, value, message):
    monkeypatch.chdir(tmp_path)
    result = bound(EXAMPLE, flag, value)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(("module", "heavy"), [("fedlpl.cli", "numpy"), ("fedlpl.theory", "scipy")])
def test_heavy_imports_wait_until_needed(module, heavy):
    script = f"import sys, {module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
