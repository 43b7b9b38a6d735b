"""Writes made-up patients for the tutorial, here: sites/, with a file for each hospital."""

from pathlib import Path

import numpy as np
import pandas as pd

# Each one's patients, their share of women and their mean age.
HOSPITALS = {
    "Harbor": (1900, 0.50, 58),
    "Hillside": (1400, 0.35, 66),
    "Lakeview": (900, 0.80, 44),
    "Northfield": (1100, 0.55, 61),
    "Oakwood": (800, 0.60, 73),
    "Parkside": (1300, 0.50, 52),
    "Riverside": (1700, 0.45, 71),
    "Southbank": (1000, 0.40, 63),
    "Valley": (700, 0.65, 49),
    "Westgate": (1200, 0.20, 55),
}
# Each says a little of the risk, so that no one hospital has enough patients to weigh them all.
LABS = 20


def patients(count, women, mean_age, rng):
    female, age = rng.random(count) < women, rng.normal(mean_age, 13, count).clip(18, 99).round()
    stays, labs = rng.poisson(1.2, count), rng.normal(size=(count, LABS)).round(2)
    risk = (age - 60) / 40 + 0.3 * (stays - 1.2) + 0.25 * labs.sum(axis=1)
    return pd.DataFrame(
        {
            "sex": np.where(female, "female", "male"),
            "age": age,
            "hemoglobin": rng.normal(15 - 1.8 * female, 1.1).round(1),
            "earlier_stays": stays,
            "ward": rng.choice(["medicine", "surgery", "cardiology"], count),
            **{f"lab_{number}": values for number, values in enumerate(labs.T, start=1)},
            "readmitted": np.where(risk + rng.logistic(size=count) > 2.5, "yes", "no"),
        }
    )


if __name__ == "__main__":
    rng, folder = np.random.default_rng(0), Path("sites")
    folder.mkdir()  # never over a folder of yours
    for name, kind in HOSPITALS.items():
        patients(*kind, rng).to_csv(folder / f"{name}.csv", index=False)
