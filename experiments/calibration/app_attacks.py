"""How often does `fedlpl attack` find the example app's leak, and one that is not there?

The example is trained by FedAvg in this process. Besides `sex`, the attacker looks for pure noise
and for a noisy copy of the label. Given the label, an update says nothing of those two.

    python experiments/calibration/app_attacks.py --seeds 5
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedlpl.config.attack import AttackSettings
from fedlpl.workflows.attack import attack, open_trace
from fedlpl_record import TraceWriter

sys.path.append(str(Path(__file__).parents[2] / "strategies/flower_app"))
from income import task

CLIENTS, ROUNDS = 40, 4


def with_nulls(rows):
    rng = np.random.default_rng([int(os.environ["APP_SEED"]), len(rows)])
    echo = (rows["income"] == ">50K") ^ (rng.random(len(rows)) < 0.2)
    return rows.assign(noise=rng.random(len(rows)) < 0.4, echo=echo)


def auxiliary():
    inputs, labels, rows = task.auxiliary()
    return inputs, labels, with_nulls(rows)


def record(folder, seed):
    torch.manual_seed(seed)
    state, trace = task.Net().state_dict(), TraceWriter(folder)
    for number in range(1, ROUNDS + 1):
        returned = []
        trace.sent(number, state)
        for client in range(CLIENTS):
            (model := task.Net()).load_state_dict(state)
            task.train(model, *task.encode(task.rows_of(client)))
            trace.received(client, model)
            returned.append(model.state_dict())
        state = {key: torch.stack([own[key] for own in returned]).mean(dim=0) for key in state}


def attacked(folder, seed):
    os.environ["APP_SEED"] = str(seed)
    record(folder, seed)
    truth = pd.concat(task.rows_of(client).assign(client=client) for client in range(CLIENTS))
    with_nulls(truth).to_csv(folder / "truth.csv", index=False)
    request = AttackSettings(
        folder=folder,
        model=f"{task.__file__}:Net",
        data=f"{__file__}:auxiliary",
        sensitive="sex,noise=True,echo=True",
        task="income",
        truth=folder / "truth.csv",
        seed=seed,
    )
    result = attack(open_trace(request))
    for leak, sought in zip(result.runs[0].leakage, result.attack.properties, strict=True):
        yield {
            "secret": leak.attribute,
            "leaks": leak.verdict == "leaks",
            "auc": leak.auc,
            "label_only_auc": leak.label_only_auc,
            "control_auc": sought.control_auc,
            "control_passed": sought.control_passed,
            "agreement": result.attack.agreement,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    rows = []
    for seed in range(parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as folder:
            rows += attacked(Path(folder), seed)
        means = pd.DataFrame(rows).groupby("secret").mean().round(2)
        print(f"means over {seed + 1} seeds\n{means.to_string()}", flush=True)


if __name__ == "__main__":
    main()
