"""Writes made-up patients for the cross-silo guide, here: sites/, with a file for each hospital."""

from pathlib import Path

import numpy as np
import pandas as pd

# Each one's patients, their share of women and their mean age.
HOSPITALS = {
    "Harbor": (5000, 0.50, 58),
    "Hillside": (4000, 0.35, 66),
    "Lakeview": (3000, 0.80, 44),
    "Riverside": (4500, 0.45, 71),
    "Westgate": (3500, 0.20, 55),
}


def patients(count, women, mean_age, rng):
    female, age = rng.random(count) < women, rng.normal(mean_age, 13, count).clip(18, 99).round()
    stays, glucose = rng.poisson(1.2, count), rng.lognormal(4.7, 0.25, count).round()
    risk = (age - 60) / 15 + 0.9 * (stays - 1.2) + (glucose - 113) / 25
    return pd.DataFrame(
        {
            "sex": np.where(female, "female", "male"),
            "age": age,
            "hemoglobin": rng.normal(15 - 1.8 * female, 1.1).round(1),
            "glucose": glucose,
            "earlier_stays": stays,
            "ward": rng.choice(["medicine", "surgery", "cardiology"], count),
            "readmitted": np.where(risk + rng.logistic(size=count) > 0.4, "yes", "no"),
        }
    )


if __name__ == "__main__":
    rng, folder = np.random.default_rng(0), Path("sites")
    folder.mkdir()  # never over a folder of yours
    for name, kind in HOSPITALS.items():
        patients(*kind, rng).to_csv(folder / f"{name}.csv", index=False)
