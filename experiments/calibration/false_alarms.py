"""How often is an attribute that cannot leak called `leaks`?

Two columns are added to Adult and withheld from the model: pure noise, and a noisy copy of the
label. Given the label, a message says nothing of either, so every `leaks` is a false alarm.

    python experiments/calibration/false_alarms.py --seeds 100

Finished seeds are kept in the cache folder, so an interrupted experiment carries on.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from fedlpl import Study
from fedlpl.data import adult
from fedlpl.preparation.prepare import prepare
from fedlpl.workflows.simulate import simulate

COLUMNS = ("noise", "noisy-label")
SETTINGS = {
    "1,000 rows, planted": {"rows": 1000},
    "all rows, planted": {"rows": None},
}


def with_null_columns(dataset, rows, seed):
    rng = np.random.default_rng([seed, 1])
    table = dataset.table
    if rows is not None:
        table = table.iloc[rng.choice(len(table), rows, replace=False)].reset_index(drop=True)
    noise = rng.random(len(table)) < 0.4
    noisy_label = (table["income"] == ">50K").to_numpy() ^ (rng.random(len(table)) < 0.3)
    added = [pd.Categorical(np.where(column, "yes", "no")) for column in (noise, noisy_label)]
    return dataclasses.replace(
        dataset, table=table.assign(**dict(zip(COLUMNS, added, strict=True)))
    )


def measure(dataset, seed, rows, **settings):
    """One undefended study of both columns: the smallest family, so the loosest intervals."""
    study = Study(
        sensitive=[f"{name}=yes" for name in COLUMNS],
        drop=COLUMNS,
        defense="none",
        engine="local",
        probes=0,
        seed=seed,
        **settings,
    )
    result = simulate(prepare(study, dataset=with_null_columns(dataset, rows, seed)))
    return result.runs[0].leakage


def summary(runs):
    alarms = sum(any(leak["verdict"] == "leaks" for leak in run) for run in runs)
    leaks = [leak for run in runs for leak in run]
    return {
        "runs": len(runs),
        "attributes_scored": len(leaks),
        "runs_with_a_false_alarm": alarms,
        "rate_at_most": binomtest(alarms, len(runs), alternative="less").proportion_ci().high,
        "clearly_below_baseline": sum(
            min(leak["gain_interval"][1], leak["excess_auc_interval"][1]) < 0 for leak in leaks
        ),
        "mean_gain_bits": float(np.mean([leak["gain_bits"] for leak in leaks])),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--cache", type=Path, default=Path("runs/false-alarms"))
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    dataset = adult.load(None)
    report = {}
    for position, (name, settings) in enumerate(SETTINGS.items()):
        files = [arguments.cache / f"{position}-{seed}.json" for seed in range(arguments.seeds)]
        for seed, file in enumerate(files):
            if not file.exists():
                leaks = measure(dataset, seed, **settings)
                file.write_text(json.dumps([leak.model_dump() for leak in leaks]))
        report[name] = summary([json.loads(file.read_text()) for file in files])
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
