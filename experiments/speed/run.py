"""The speed benchmark: fedlpl beside stock Flower, pfl-research, Opacus and a bare PyTorch loop.

    python experiments/speed/run.py [CASE ...]

Contenders take turns, each in a fresh process, and a ratio is the median over those turns. Leave
the machine otherwise idle. The first run installs pfl, in build/pfl.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
from command import measured

from fedlpl import InputError, Study
from fedlpl.models.network import flatten
from fedlpl.preparation.prepare import prepare
from fedlpl.runtime.cluster import usable_cores

CONTENDERS = Path(__file__).parent / "contenders"
OURS = "fedlpl"
SCRIPTS = {
    OURS: ["ours.py", "ray"],
    "fedlpl, local": ["ours.py", "local"],
    "stock Flower": ["stock_flower.py"],
    "pfl": ["pfl_research.py"],
    "bare loop": ["bare_loop.py"],
    "Opacus loop": ["opacus_loop.py"],
}
LOOPS = ["pfl", "bare loop", "Opacus loop"]
PLAIN = [OURS, "fedlpl, local", "stock Flower", "pfl", "bare loop"]
RACES = {
    "mlp-10": ({"clients": 10, "rounds": 100}, PLAIN),
    "mlp-100": ({"clients": 100, "rounds": 20}, PLAIN),
    "cnn256-10": ({"data": "lfwa", "clients": 10, "rounds": 10}, [OURS, "stock Flower"]),
    "dp-sgd-10": ({"defense": "dp-sgd", "rounds": 100}, [OURS, "Opacus loop"]),
}
# Batches of three, since 10,000 clients hold three of Adult's rows each.
SAMPLED = "--sensitive none --defense none --rounds 60 --clients-per-round 100 --batch-size 3"
THREE = "--defense none --defense dp-sgd:epsilon=1 --defense distributed-dp:gain=0.2"
TIMED = "simulate", "compare", f"assess {THREE}", "simulate --data lfwa --defense none"
COMMANDS = {
    "commands": {words: words for words in TIMED},
    "scale": {n: f"simulate {SAMPLED} --clients {n}" for n in ("100", "10000")},
    "help": {"--help": "--help", "a bad flag": "simulate --clients many"},
}
SAME_ACCURACY = {"none": 0.005, "dp-sgd": 0.015}  # the noise differs between contenders


def write_workload(settings, path):
    study = Study(**settings)
    federation = (scenario := prepare(study)).federation(settings["defense"])
    draws = [
        [federation.schedule.draw(client, number + 1).rows for client in range(study.clients)]
        for number in range(study.rounds)
    ]
    width = max(len(rows) for each in draws for rows in each)
    padded = [[np.pad(r, (0, width - len(r)), constant_values=-1) for r in each] for each in draws]
    np.savez(
        path,
        inputs=scenario.data.records.inputs.contiguous(),
        labels=scenario.data.records.labels,
        rows=np.array(padded),
        held_out=scenario.data.split.held_out,
        weights=flatten(scenario.model.parameters()).detach(),
        learning_rate=federation.protocol.learning_rate,
        batch_size=study.batch_size,
    )


def pfl_python():
    folder = Path(__file__).parents[2] / "build/pfl"
    python = folder / "bin" / "python"
    if not (done := folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for package in (f"torch=={version('torch').partition('+')[0]}", "pfl==0.6.0"):
            subprocess.run([python, "-m", "pip", "install", "-q", package], check=True)
        done.touch()
    return python


def best_turn(name, environment):
    """A loop in one process gets one thread or all of them, whichever suits it."""
    threads = {1, usable_cores()} if name in LOOPS else {1}
    turns = [one_turn(name, environment | {"OMP_NUM_THREADS": str(count)}) for count in threads]
    return max(turns, key=lambda turn: turn["updates_per_second"])


def one_turn(name, environment):
    python = pfl_python() if name == "pfl" else sys.executable
    paths = os.pathsep.join(filter(None, [str(CONTENDERS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | environment | {"PYTHONPATH": paths, "LAUNCHED": str(time.time())}
    script, *arguments = SCRIPTS[name]
    ended = subprocess.run(
        [python, CONTENDERS / script, *arguments], env=environment, capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(f"{name} failed:\n{ended.stderr}")
    return json.loads(ended.stdout.splitlines()[-1])


def race(case, turns, only):
    settings, names = RACES[case]
    names = [name for name in names if not only or name in (OURS, *only)]
    settings = {"defense": "none", "sensitive": "none", "device": "cpu"} | settings
    with tempfile.TemporaryDirectory() as folder:
        environment = {"WORKLOAD": f"{folder}/workload.npz", "STUDY": json.dumps(settings)}
        write_workload(settings, environment["WORKLOAD"])
        heats = [{name: best_turn(name, environment) for name in names} for _ in range(turns)]
    accuracies = [each["accuracy"] for heat in heats for each in heat.values()]
    if max(accuracies) - min(accuracies) > SAME_ACCURACY[settings["defense"]]:
        sys.exit(f"{case}: the contenders did not train the same model: {heats}")
    for name in names:
        ratios = [h[OURS]["updates_per_second"] / h[name]["updates_per_second"] for h in heats]
        found = medians([heat[name] for heat in heats])
        yield name, found | {"ratio": statistics.median(ratios), "ratios": sorted(ratios)}


def commands(case, turns, only):
    named = COMMANDS[case]
    heats = [{name: measured(words.split()) for name, words in named.items()} for _ in range(turns)]
    for name in named:
        seconds = sorted(heat[name]["seconds"] for heat in heats)
        yield name, medians([heat[name] for heat in heats]) | {"all_seconds": seconds}


def medians(figures):
    return {key: statistics.median(each[key] for each in figures) for key in figures[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join([*RACES, *COMMANDS]))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", action="append", choices=SCRIPTS, help="race just these")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {*RACES, *COMMANDS}:
        parser.error(f"no case is called {unknown.pop()}; see --help")
    for case in arguments.cases or [*RACES, *COMMANDS]:
        run = race if case in RACES else commands
        try:
            for name, figures in run(case, arguments.turns, arguments.only):
                rounded = {key: np.round(value, 3).tolist() for key, value in figures.items()}
                print(json.dumps({"case": case, "contender": name} | rounded), flush=True)
        except InputError as error:
            print(f"{case} is skipped: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
