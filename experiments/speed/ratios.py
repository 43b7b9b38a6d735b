"""This checkout's speed over that of an earlier commit, and over a plain PyTorch loop.

    python experiments/speed/ratios.py [ROW ...] [--turns 5] [--base 56c69de]

The two sides of a row take turns, each in a fresh process with an empty cache, and a ratio is the
median over the turns. Leave the machine otherwise idle. Where it cannot be, `--cpu` compares the
CPU seconds of the local engine, which load changes far less, and which hide what two cores gain.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TRAINING = "simulate --sensitive none --defense none"
EPOCH = {"clients": 100, "rounds": 10, "share": "updates", "local_epochs": 1, "optimizer": "adam"}
EPOCH |= {"sensitive": "none", "defense": "none", "device": "cpu"}


class Row(NamedTuple):
    """`ours` and `theirs` take the base's checkout, and whether to count CPU seconds."""

    what: str
    target: str
    ours: Callable[[Path, bool], float]
    theirs: Callable[[Path, bool], float]


def run(checkout, words, folder):
    settings = {"PYTHONPATH": str(checkout), "FEDLPL_CACHE_DIR": f"{folder}/cache"}
    ended = subprocess.run(
        [sys.executable, *words], cwd=folder, env=os.environ | settings, capture_output=True
    )
    if ended.returncode:
        sys.exit(f"{' '.join(words)} failed in {checkout}:\n{ended.stderr.decode()}")
    return ended.stdout


def seconds(command, base, cpu, earlier=False):
    def clock():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime if cpu else time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        started, words = clock(), ["-m", "fedlpl", *command.split(), *["--engine=local"] * cpu]
        run(base if earlier else ROOT, words, folder)
        return clock() - started


def rate(command, base, cpu, earlier=False):
    """Return the command's own count of updates a second, by a CPU clock if need be."""
    clock = "import time; time.perf_counter = time.process_time; " * cpu
    start = ["-c", f"{clock}from fedlpl.cli import main; main()"]
    with tempfile.TemporaryDirectory() as folder:
        words = [*start, *command.split(), "--out", "out", *["--engine=local"] * cpu]
        run(base if earlier else ROOT, words, folder)
        result = json.loads(Path(folder, "out/result.json").read_text())
    return result["runs"][0]["updates_per_second"]


def plain_rate(base, cpu):
    """Return the plain loop's rate, on one thread or all of them, whichever suits it."""
    script = Path(__file__).parent / "contenders/epoch_loop.py"
    with tempfile.TemporaryDirectory() as folder:
        words = [str(script), json.dumps(EPOCH), "process_time" if cpu else "perf_counter"]
        return float(run(ROOT, words, folder))


def against_base(what, target, measure, ours, theirs=None):
    return Row(what, target, partial(measure, ours), partial(measure, theirs or ours, earlier=True))


FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in EPOCH.items())
ROWS = {
    "default": against_base("time of the default command", "at most 1", seconds, "simulate"),
    "no-probes": against_base(
        "the same with --probes 0", "at most 0.6", seconds, "simulate --probes 0", "simulate"
    ),
    "compare": against_base("time of compare", "at most 1.25", seconds, "compare"),
    "10": against_base("updates a second, 10 clients", "at least 1.3", rate, TRAINING),
    "100": against_base(
        "updates a second, 100 clients",
        "at least 1.5",
        rate,
        f"{TRAINING} --clients 100 --rounds 100",
    ),
    "adam": Row(
        "an epoch of Adam, 100 clients, over a plain loop",
        "at least 2",
        partial(rate, f"simulate {FLAGS}"),
        plain_rate,
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--base", default="56c69de")
    parser.add_argument("--cpu", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"no row is called {unknown.pop()}; see --help")
    with tempfile.TemporaryDirectory() as base:
        archive = subprocess.check_output(["git", "archive", given.base], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", base], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", f"{base}/fedlpl"], check=True)
        print("| | ours | theirs | ratio | its range | target |\n|---|---|---|---|---|---|")
        for row in map(ROWS.get, given.rows or ROWS):
            sides = row.ours, row.theirs
            turns = [[side(Path(base), given.cpu) for side in sides] for _ in range(given.turns)]
            ratios = [ours / theirs for ours, theirs in turns]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            print(
                f"| {row.what} | {ours:,.0f} | {theirs:,.0f} | {statistics.median(ratios):.2f} "
                f"| {min(ratios):.2f} to {max(ratios):.2f} | {row.target} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
