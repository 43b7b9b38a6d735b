import hashlib
import json
import subprocess
import sys
import tarfile

import pytest
from PIL import Image
from typer.testing import CliRunner

from fedlpl.cli import app
from fedlpl.data import adult, lfwa
from fedlpl.data.known import Archive

IMAGE = "lfw_funneled/Ann_Aa/Ann_Aa_0001.jpg"
LABELS = "#\tperson\timagenum\tSmiling\nAnn Aa\t1\t0.5\n"


def data(*arguments):
    return CliRunner().invoke(app, ["data", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """A local archive of one blank image stands in for LFW's, so no test can reach the real one."""
    monkeypatch.delenv("FEDLPL_DATA_DIR", raising=False)
    monkeypatch.setenv("FEDLPL_CACHE_DIR", str(tmp_path / "cache"))
    Image.new("RGB", (250, 250)).save(tmp_path / "blank.jpg")
    path = tmp_path / "faces.tgz"
    with tarfile.open(path, "w:gz") as tar:
        tar.add(tmp_path / "blank.jpg", IMAGE)
    archive = Archive(path.as_uri(), hashlib.sha256(path.read_bytes()).hexdigest(), "lfw_funneled")
    monkeypatch.setattr(lfwa, "FUNNELED", archive)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "data"
    (root / "lfw").mkdir(parents=True)
    (root / "lfw" / "lfw_attributes.txt").write_text(LABELS)
    assert data("fetch", "lfwa", "--data-dir", root).exit_code == 0
    return root


def test_list_is_the_default_and_says_what_is_where(root, monkeypatch):
    monkeypatch.setenv("FEDLPL_DATA_DIR", str(root))
    assert data().stdout == data("list").stdout
    assert f"lfwa   present  {root / 'lfw'}" in data().stdout
    listed = json.loads(data("--json").stdout)["datasets"]
    assert [(each["name"], each["present"], each["folder"]) for each in listed] == [
        ("adult", True, None),
        ("lfwa", True, str(root / "lfw")),
        ("texas", False, str(root / "texas")),
    ]


def test_listing_downloads_nothing(tmp_path):
    assert "fedlpl data fetch lfwa" in data("--data-dir", tmp_path).stdout
    assert not (tmp_path / "lfw").exists()


def test_fetch_gets_the_images_and_says_what_is_left(tmp_path):
    result = data("fetch", "lfwa", "--data-dir", tmp_path / "new", "--json")
    assert json.loads(result.stdout)["fetched"] == [str(tmp_path / "new/lfw/lfw_funneled")]
    assert (tmp_path / "new/lfw" / IMAGE).is_file()
    assert result.exit_code == 2
    assert "attributes are missing" in result.stderr


def test_fetch_leaves_what_is_there(root):
    for name in ("lfwa", "adult"):
        result = data("fetch", name, "--data-dir", root)
        assert (result.exit_code, result.stdout) == (0, f"{name} is already there.\n")


def test_verify_passes_sound_data(root):
    assert "lfwa passes with 1 rows" in data("verify", "lfwa", "--data-dir", root).stdout
    found = json.loads(data("verify", "adult", "--json").stdout)
    assert (found["ok"], found["rows"], found["faults"]) == (True, 48_842, [])


def test_verify_names_each_fault_as_plain_text(root):
    (root / "lfw" / IMAGE).write_bytes(b"")
    (root / "lfw" / "lfw_attributes.txt").write_text(LABELS + "Bo\x1b[2J\t1\t0.5\n")
    result = data("verify", "lfwa", "--data-dir", root, "--json")
    assert result.exit_code == 2
    assert len(json.loads(result.stdout)["faults"]) == 2
    assert IMAGE in result.stderr
    assert r"Bo\x1b[2J_0001.jpg" in result.stderr


def test_verify_finds_a_change_that_still_parses(tmp_path):
    (tmp_path / "adult").mkdir()
    (tmp_path / "adult/adult.data").write_bytes(adult.packaged("adult.data").replace(b"39", b"40"))
    (tmp_path / "adult/adult.test").write_bytes(adult.packaged("adult.test"))
    found = json.loads(data("verify", "adult", "--data-dir", tmp_path, "--json").stdout)
    (fault,) = found["faults"]
    assert "adult.data has SHA-256" in fault


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify"], "needs a data set's name"),
        (["fetch", "lfw"], "did you mean 'lfwa'?"),
        (["fetch", "lfwa"], "pass --data-dir"),
        (["fetch", "texas"], "data use agreement"),
        (["verify", "texas"], "rows are missing"),
        (["--data-dir", "no/such/folder"], "is not a folder"),
    ],
)
def test_bad_requests_are_explained(arguments, message):
    result = data(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_command_imports_nothing_heavy_until_it_runs():
    code = "import sys, fedlpl.cli.data; print({'pandas', 'PIL', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
