"""Measures every figure in the manual, by the commands and scripts that exist for each.

    python experiments/measure_all.py [PART ...] [--list]

The gate writes its own tables into docs/measurements.md, and the pictures are drawn in place. Copy
any other figure from what is printed, or from the results in build/measured. Leave the machine idle
for `speed`. It ends with status 1 if a command fails, as it does when it lacks its data.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Commands run in OUT, where `cifar10` and the like lead into $FEDLPL_DATA_DIR.
OUT = ROOT / "build/measured"
LINKED = ("gusto", "cifar10", "worry")

GUSTO = "--data gusto --task day30"
SHARES = {
    "gusto": (f"{GUSTO} --defense none", range(21, 26)),
    "gusto-dp-sgd": (f"{GUSTO} --defense dp-sgd", [21]),
    "gusto-withheld": (f"{GUSTO} --defense none --drop sex", [21]),
    "adult": ("--rounds 100 --defense none --partition by:occupation --clients 12", range(21, 24)),
}
PAPERS = {
    folder.name: json.loads((folder / "result.json").read_text())["command"]
    for folder in sorted(ROOT.glob("experiments/papers/results/*"))
}
PARTS = {
    "screen": ["fedlpl simulate --out screen"],
    "gate": ["python ROOT/experiments/gate/run.py --write"],
    "speed": ["python ROOT/experiments/speed/run.py commands mlp-10 mlp-100 --turns 5"],
    "gusto": [
        f"fedlpl assess {GUSTO} --metric auroc --sensitive sex,dia --accept make-up --seed {seed} "
        f"--out gusto-{seed}"
        for seed in range(1, 6)
    ],
    "shares": [
        f"fedlpl simulate {flags} --sensitive sex --engine local --seed {seed} --verbose "
        f"--out shares-{name}-{seed}"
        for name, (flags, seeds) in SHARES.items()
        for seed in seeds
    ],
    "censoring": [
        "fedlpl compare --study ROOT/strategies/compare_adult_activations.toml --out censoring",
        "python ROOT/experiments/figures/censoring.py censoring sex "
        "ROOT/docs/figures/adult-activations.svg",
    ],
    "local-dp": [
        "fedlpl simulate --study ROOT/strategies/epsilon_sweep.toml --out local-dp",
        "python ROOT/experiments/figures/draw.py local-dp ROOT/docs/figures/epsilon-sweep.svg",
    ],
    "rows": [
        "fedlpl bench --attack tableak-plus --attack analytic --attack tableak "
        "--batch-size 1,8,32 --out rows"
    ],
    # breaching gets an environment of its own, without the requirements that it does not use here.
    "images": [
        "python -m venv breaching",
        "breaching/bin/pip install ROOT hydra-core",
        "breaching/bin/pip install --no-deps breaching==0.1.2",
        "breaching/bin/python ROOT/experiments/breaching/run.py ROOT/attacks/bench_images.toml",
    ],
    "lora": ["python ROOT/experiments/text/lora.py worry/worry.csv --rank 8 32"],
    "errors": [
        "python ROOT/experiments/calibration/people.py --first 100 --seeds 20",
        "python ROOT/experiments/calibration/app_kinds.py --seeds 2 --coins plain batchnorm three",
        "python ROOT/experiments/calibration/claims.py --seeds 8",
        "python ROOT/experiments/calibration/audit_power.py",
        "fedlpl audit --defense flower-ldp:epsilon=20",
    ],
    "papers": [f"{command} --out papers/{name}" for name, command in PAPERS.items()],
}


def words_of(command):
    """Return the command's words, for this interpreter and this copy of the repository."""
    first, *rest = (word.replace("ROOT", str(ROOT)) for word in shlex.split(command))
    programs = {"python": [sys.executable], "fedlpl": [sys.executable, "-m", "fedlpl"]}
    return [*programs.get(first, [first]), *rest, *["--force"] * ("--out" in rest)]


def succeeds(command):
    print(f"$ {command}", flush=True)
    status = subprocess.run(words_of(command), cwd=OUT).returncode
    return status == (3 if command.startswith("fedlpl audit") else 0)  # that claim is false


def link_data():
    if folder := os.environ.get("FEDLPL_DATA_DIR"):
        os.environ["FEDLPL_DATA_DIR"] = os.path.realpath(folder)
        for name in LINKED:
            (OUT / name).unlink(missing_ok=True)
            (OUT / name).symlink_to(Path(folder, name).resolve())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--list", action="store_true", help="show the commands, and run none")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}; see --help")
    chosen = given.parts or list(PARTS)
    if given.list:
        for name in chosen:
            print(
                name,
                *(x.replace("ROOT/", "").replace("ROOT", ".") for x in PARTS[name]),
                sep="\n    ",
            )
        return
    OUT.mkdir(parents=True, exist_ok=True)
    link_data()
    if failed := [name for name in chosen if not all(map(succeeds, PARTS[name]))]:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
