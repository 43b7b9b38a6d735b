"""Runs fedlpl's commands for the gate, and keeps each result until the source changes."""

import contextlib
import hashlib
import io
import json
import os
import runpy
import shlex
import sys
import tempfile
import time
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "build/gate"
LIBRARIES = ("torch", "numpy", "pandas", "scipy", "scikit-learn", "opacus")
MAKERS = (
    "experiments/gate/inputs.py",
    "experiments/calibration/clinics.py",
    "experiments/calibration/targets.py",
    "strategies/flower_app/income/task.py",
)


class CommandError(Exception):
    """A command ended with no result. The text is the end of what it printed."""


class Run(NamedTuple):
    """One command at one seed. `makes` is a function of inputs.py and its arguments, or empty."""

    command: str
    makes: str
    seed: int

    @property
    def file(self):
        makers = [(ROOT / name).read_text() for name in MAKERS] if self.makes else []
        key = json.dumps([*self, makers, source_digest()])
        return CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def package_folder(name):
    return Path(find_spec(name).origin).parent


@cache
def source_digest():
    """Return a digest of the fedlpl that Python would import, and of its libraries' releases."""
    digest = hashlib.sha256(json.dumps([version(name) for name in LIBRARIES]).encode())
    for folder in map(package_folder, ("fedlpl", "fedlpl_record")):
        for file in sorted(folder.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(f"{file.relative_to(folder)}\0".encode() + file.read_bytes())
    return digest.hexdigest()


def measure(run, file):
    """Make the run's inputs in a scratch folder, run it there, and store its JSON in `file`.

    Returns the CPU seconds that it took.
    """
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("experiments", "strategies"):
            Path(name).symlink_to(ROOT / name)
        if run.makes:
            import inputs  # only a worker needs torch

            maker, *arguments = run.makes.split()
            getattr(inputs, maker)(run.seed, *arguments)
        words = [os.path.expandvars(word) for word in shlex.split(run.command)]
        if words[0] in ("simulate", "bench"):
            words += ["--engine", "local", "--device", "cpu"]
        printed = _fedlpl([*words, "--seed", str(run.seed), "--json"])
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_text(printed)
    draft.replace(file)
    return time.process_time() - started


def _fedlpl(words):
    """Run `python -m fedlpl` in this process, which saves importing it for every run."""
    sys.argv, output, errors = ["fedlpl", *words], io.StringIO(), io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            runpy.run_module("fedlpl", run_name="__main__")
    except SystemExit as end:
        if end.code not in (0, 3):  # with 3, an audit has found a violation, and prints its result
            raise CommandError(errors.getvalue()[-1000:].strip()) from None
    return output.getvalue()
