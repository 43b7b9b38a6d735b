"""Breaks the scoring, the noise, the clipping and the accounting, and sees that a test fails.

    python experiments/mutations/run.py [KIND ...]

Each fault of table.py is planted alone, in a scratch copy. It ends with status 1 if one is missed,
or if an old text is no longer there exactly once.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from table import MUTATIONS

ROOT = Path(__file__).parents[2]
COPIED = ("fedlpl", "tests", "strategies")
SLOW_IMPORTS = ["torch", "opacus", "pandas", "scipy.stats", "sklearn.ensemble", "matplotlib"]


def _test(copy, files):
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    sys.dont_write_bytecode = True  # a fault of the same length could pass for the cached file
    os.environ["PYTHONPATH"] = str(copy)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stdout.fileno())
    sys.exit(pytest.main(["-x", "-m", "not slow", *(f"tests/{file}" for file in files)]))


def status(copy, *files):
    """Return pytest's, from a fresh process that has the libraries loaded already."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(SLOW_IMPORTS)
    process = processes.Process(target=_test, args=(copy, files))
    process.start()
    process.join()
    return process.exitcode


def is_caught(copy, file, old, new, test):
    path = copy / "fedlpl" / file
    sound = path.read_text()
    path.write_text(sound.replace(old, new))
    caught = status(copy, test) == pytest.ExitCode.TESTS_FAILED
    path.write_text(sound)
    print("caught" if caught else "MISSED", f"{file}: {old!r} -> {new!r}", flush=True)
    return caught


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(MUTATIONS))
    kinds = parser.parse_args().kinds or MUTATIONS
    if unknown := set(kinds) - set(MUTATIONS):
        parser.error(f"no kind is called {unknown.pop()}; see --help")
    faults = [fault for kind in kinds for fault in MUTATIONS[kind]]
    for file, old, _, _ in faults:
        if (found := (ROOT / "fedlpl" / file).read_text().count(old)) != 1:
            sys.exit(f"fedlpl/{file} has {old!r} {found} times; bring table.py up to date")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in COPIED:
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if status(copy, *sorted({test for *_, test in faults})):
            sys.exit(f"{(copy / 'log').read_text()}\nThe tests fail with no fault planted.")
        caught = [is_caught(copy, *fault) for fault in faults]
    print(f"{sum(caught)} of {len(caught)} faults were caught")
    sys.exit(not all(caught))


if __name__ == "__main__":
    main()
