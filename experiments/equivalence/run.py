"""Runs a spread of small seeded studies on two versions of fedlpl, and compares them bit for bit.

    python experiments/equivalence/run.py BASE [OTHER] [--only NAME_PART] [--fresh]

Each side is a folder or a git revision. OTHER defaults to the working tree that holds this file.
The exit status is 1 if anything differs, and 2 if a side could not be run.
"""

import argparse
import difflib
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from spread import CASES

SPREAD = Path(__file__).resolve().with_name("spread.py")
ROOT = SPREAD.parents[2]
SCRATCH = Path(tempfile.gettempdir()) / f"fedlpl-equivalence-{os.getuid()}"
ABSENT = "<absent>"

ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "COLUMNS": "100",
    "CUDA_VISIBLE_DEVICES": "",  # the same bits are promised only on a CPU
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def give_up(reason):
    print(f"error: {reason}", file=sys.stderr)
    sys.exit(2)


def git(*words):
    done = subprocess.run(["git", "-C", ROOT, *words], capture_output=True)
    if done.returncode:
        give_up(f"git {' '.join(words)}: {done.stderr.decode().strip()}")
    return done.stdout


def cache_of(commit):
    """Names the folder of a commit's outputs, by all else that they depend on too."""
    libraries = sorted({f"{each.name} {each.version}" for each in metadata.distributions()})
    libraries = [each for each in libraries if not each.startswith("fedlpl ")]
    key = repr([SPREAD.read_text(), ENVIRONMENT, libraries, sys.version, platform.node()])
    return SCRATCH / f"{commit[:12]}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def outputs(side, names, fresh):
    """Returns each case's outputs and seconds, and the names of those that came from the cache."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch:
        scratch, missing = Path(scratch), names
        if Path(side, "fedlpl").is_dir():
            tree, store = Path(side).resolve(), scratch / "outputs"
        else:
            commit = git("rev-parse", "--verify", f"{side}^{{commit}}").decode().strip()
            tree, store = scratch / "tree", cache_of(commit)
            missing = [name for name in names if fresh or not (store / f"{name}.json").exists()]
            tree.mkdir()
            subprocess.run(["tar", "-x", "-C", tree], input=git("archive", commit), check=True)
        store.mkdir(exist_ok=True)
        if missing:
            print(f"running {len(missing)} cases on {side}", file=sys.stderr)
            run_spread(tree, scratch, store, missing)
        found = {name: json.loads((store / f"{name}.json").read_text()) for name in names}
    return found, set(names) - set(missing)


def run_spread(tree, scratch, store, names):
    work, log, home = scratch / "work", scratch / "log", SCRATCH / "home"
    work.mkdir()
    home.mkdir(exist_ok=True)
    # With this file Ray queries no cloud metadata address, even if a side forgets to stop it.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(tree), "HOME": str(home)}
    with log.open("w") as stream:
        command = [sys.executable, SPREAD, tree, store, *names]
        done = subprocess.run(command, cwd=work, env=environment, stdout=stream, stderr=stream)
    if done.returncode:
        give_up(f"the spread stopped on {tree}:\n{log.read_text()[-4000:]}")


def differences(base, other, path=""):
    """Yields the path and both values wherever two JSON values differ."""
    if isinstance(base, dict) and isinstance(other, dict):
        for key in base | other:
            yield from differences(base.get(key, ABSENT), other.get(key, ABSENT), f"{path}.{key}")
        if base.keys() == other.keys() and list(base) != list(other):
            yield f"{path} (order of keys)", list(base), list(other)
    elif isinstance(base, list) and isinstance(other, list):
        if len(base) != len(other):
            yield f"{path} (length)", len(base), len(other)
        for index, pair in enumerate(zip(base, other, strict=False)):
            yield from differences(*pair, f"{path}[{index}]")
    elif isinstance(base, str) and isinstance(other, str) and "\n" in base + other:
        old, new = base.splitlines(keepends=True), other.splitlines(keepends=True)
        for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if kind != "equal":
                yield f"{path} (line {a + 1})", "".join(old[a:b]), "".join(new[c:d])
    elif repr(base) != repr(other):  # == would equate 1 with 1.0 and 0.0 with -0.0
        yield path, base, other


def excerpts(base, other):
    """Cuts two long values down to where they part."""
    texts = repr(base), repr(other)
    parting = (at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b)
    start = max(0, next(parting, min(map(len, texts))) - 80)
    return ["…" * (start > 0) + text[start : start + 240] for text in texts]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("base", help="a git revision or a folder")
    parser.add_argument("other", nargs="?", default=str(ROOT), help="default: this working tree")
    parser.add_argument("--only", action="append", metavar="NAME_PART", help="may be repeated")
    parser.add_argument("--fresh", action="store_true", help="ignore the cache, for timing")
    parser.add_argument("--most", type=int, default=8, help="differences to print for a case")
    given = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in given.only or [""])]
    if not names:
        give_up(f"no case matches; they are {', '.join(CASES)}")
    SCRATCH.mkdir(mode=0o700, exist_ok=True)
    sides = [outputs(side, names, given.fresh) for side in (given.base, given.other)]

    print(f"{'seconds (* cached)':<32}{'base':>7} {'other':>7}")
    failed = []
    for name in names:
        base, other = (found[name] for found, _ in sides)
        differing = list(differences(base["steps"], other["steps"]))
        # A case that goes wrong in the same way on both sides has compared nothing.
        faults = dict.fromkeys([*base["faults"], *other["faults"]])
        times = "".join(f"{f[name]['seconds']:7.1f}{' *'[name in cached]}" for f, cached in sides)
        verdict = f"{len(differing)} DIFFER" if differing else "BROKEN" if faults else "same"
        print(f"{name:<32}{times} {verdict}")
        for fault in faults:
            print(f"    {fault}")
        for path, *values in differing[: given.most]:
            print("    {}\n      base:  {}\n      other: {}".format(path[1:], *excerpts(*values)))
        if differing or faults:
            failed.append(name)
    totals = (sum(case["seconds"] for case in found.values()) for found, _ in sides)
    print(f"{'in all':<32}" + "".join(f"{total:7.1f} " for total in totals))
    print(f"{len(names) - len(failed)} of {len(names)} cases are the same")
    if failed:
        sys.exit(f"not the same: {', '.join(failed)}")


if __name__ == "__main__":
    main()
