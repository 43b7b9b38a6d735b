"""Times the exact quantities of a 1,000 × 1,000 channel, in the library and as a command."""

import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from fedlpl.theory import analyze

SIZE = 1000
REPEATS = 5


def median_seconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=REPEATS))


def main() -> None:
    rng = np.random.default_rng(0)
    channel = rng.dirichlet(np.ones(SIZE), size=SIZE)
    print("labels  impossible pairs  analyze (s)  fedlpl bound (s)  file (MB)")
    # Impossible pairs give each label its own set of inputs, which is the slow case.
    for labels, impossible in [(2, 0.0), (10, 0.5), (1000, 0.0), (1000, 0.05)]:
        joint = rng.random((SIZE, labels)) * (rng.random((SIZE, labels)) >= impossible)
        joint /= joint.sum()
        library = median_seconds(partial(analyze, joint, channel))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "problem.json")
            path.write_text(json.dumps({"joint": joint.tolist(), "channel": channel.tolist()}))
            line = [sys.executable, "-m", "fedlpl", "bound", str(path), "--json"]
            command = median_seconds(partial(subprocess.run, line, check=True, capture_output=True))
            megabytes = path.stat().st_size / 1e6
        print(f"{labels:6}  {impossible:16.0%}  {library:11.3f}  {command:16.2f}  {megabytes:9.0f}")


if __name__ == "__main__":
    main()
