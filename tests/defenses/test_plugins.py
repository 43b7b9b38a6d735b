import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fedlpl
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import parse_defense
from fedlpl.runtime.shipping import Shipped
from fedlpl.sharing.ways import Gradients

EXAMPLE = Path(__file__).parents[2] / "strategies" / "plugin.py"
PLAN = Plan(Gradients(), 10, 100, 1, 32, 1000, 500)
HEADER = "import enum, torch\nfrom fedlpl import CustomDefense\n"
MODES = """
class Mode(enum.Enum):
    LOUD = "loud"
    QUIET = "quiet"

class Mine(CustomDefense):
    mode: Mode = Mode.QUIET
"""


@pytest.fixture
def write(tmp_path):
    def write(body):
        path = tmp_path / "my plug:in.py"
        path.write_text(HEADER + body)
        return path

    return write


def test_settings_reach_the_class_and_its_noise_is_measured():
    defense = parse_defense(f"{EXAMPLE}:BoxLaplace:epsilon=4, limit=0.5")
    assert not list(defense.problems(PLAN))
    assert defense.message_noise(PLAN) == pytest.approx(2**0.5 * 500 / 4, rel=0.05)


def test_an_instance_unpickles_in_a_process_that_lacks_the_file(write):
    path = write(MODES)
    pickled = pickle.dumps(Shipped(parse_defense(f"{path}:Mine:mode=loud")))
    path.unlink()
    code = "import pickle, sys; print(*pickle.load(sys.stdin.buffer).links)"
    child = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True)
    assert child.stdout.strip() == b"mode=<Mode.LOUD: 'loud'>", child.stderr


@pytest.mark.slow
def test_ray_workers_train_through_it_as_this_process_does():
    spec = f"{EXAMPLE}:BoxLaplace:epsilon=1000"
    settings = {"sensitive": "none", "rounds": 2, "clients": 2, "learning_rate": 0.01}
    plain, local = fedlpl.run(fedlpl.Study(defense=["none", spec], engine="local", **settings)).runs
    (remote,) = fedlpl.run(fedlpl.Study(defense=spec, workers=1, **settings)).runs
    assert remote.model_sha256 == local.model_sha256 != plain.model_sha256
    assert not remote.guarantees  # a claim is not a proof


def test_an_installed_package_offers_its_classes_by_name(tmp_path, monkeypatch):
    (tmp_path / "offered.py").write_text(HEADER + MODES)
    info = tmp_path / "offered-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: offered\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[fedlpl.defenses]\nmine = offered:Mine\nldp = offered:Mine\n"
        "lost = offered:Lost\nmode = offered:Mode\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert parse_defense("mine:mode=loud").links[0].mode.value == "loud"
    assert type(parse_defense("ldp").links[0]).__name__ == "GaussianLdp"
    for spec, words in [("mien", "'mine'"), ("lost", "AttributeError"), ("mode", "not a defense")]:
        with pytest.raises(fedlpl.InputError, match=words):
            parse_defense(spec)


@pytest.mark.parametrize(
    ("body", "rest", "words"),
    [
        (MODES, "", "name a class.*choose from Mine"),
        (MODES, ":Mien", "did you mean 'Mine'"),
        (MODES, ":Mode", "not a defense"),
        (MODES, ":Mine:mood=loud", "did you mean 'mode'"),
        ("", ":Mine", "define a subclass"),
        ("def (", ":Mine", "SyntaxError.*line 3"),
        ("raise SystemExit(0)", ":Mine", "SystemExit"),
        (MODES + "    def model_post_init(self, _): 1 / 0", ":Mine", "ZeroDivisionError"),
    ],
)
def test_a_bad_file_gets_one_message(write, body, rest, words):
    with pytest.raises(fedlpl.InputError, match=words) as caught:
        parse_defense(f"{write(body)}{rest}")
    assert len(caught.value.problems) == 1


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(fedlpl.InputError, match=r"cannot read .*gone\.py"):
        parse_defense(f"{tmp_path / 'gone.py'}:Mine")


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("messages[0]", r"shape \[500\]"),
        ("messages.double()", "float64"),
        ("messages.numpy()", "ndarray"),
        ("messages / 0", "NaN or infinity"),
        ("undefined", "NameError"),
    ],
)
def test_a_broken_protect_is_found_before_any_training(write, returned, words):
    path = write(f"class Mine(CustomDefense):\n def protect(self, messages, _): return {returned}")
    with pytest.raises(fedlpl.InputError, match=words):
        raise fedlpl.InputError(parse_defense(f"{path}:Mine").problems(PLAN))
