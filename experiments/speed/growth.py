"""How the CPU time and peak memory of `fedlpl simulate` grow at ten times each size.

    python experiments/speed/growth.py

Each study is attacked in both games, under DP-SGD, so that the probes never stop early. It runs in
a fresh process on the local engine. What a study of two rounds takes is shown as the fixed cost.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

BASE = {"clients": 10, "rounds": 60, "rows": 20_000, "weights": 20_000}
FEATURES = 50
MODEL = """from torch import nn

def net(features, classes):
    hidden = nn.Linear(features, {0}), nn.ReLU(), nn.Linear({0}, {0}), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear({0}, classes))
"""


def cost(clients, rounds, rows, weights):
    inputs = np.random.default_rng(0).normal(size=(rows, FEATURES)).astype(np.float32)
    table = pd.DataFrame(inputs).add_prefix("x").assign(y=inputs[:, 0] > 0)
    words = "-m fedlpl simulate --data rows.parquet --model model.py:net --task y --sensitive x1 "
    words += f"--defense dp-sgd --engine local --device cpu --clients {clients} --rounds {rounds}"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        table.to_parquet(Path(folder, "rows.parquet"))
        width = round(max(np.roots([1, FEATURES + 4, -weights])))
        Path(folder, "model.py").write_text(MODEL.format(width))
        command = [sys.executable, *words.split()]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
        if status:
            sys.exit(Path(log.name).read_text())
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def main():
    studies = {"the fixed cost": BASE | {"rounds": 2}, "the base": BASE}
    studies |= {f"10 times the {name}": BASE | {name: 10 * size} for name, size in BASE.items()}
    print("| study | CPU seconds | peak MiB |\n|---|---|---|")
    for name, sizes in studies.items():
        print("| {} | {:.0f} | {:,.0f} |".format(name, *cost(**sizes)), flush=True)


if __name__ == "__main__":
    main()
