"""How well does `fedlpl attack` find the secret in each kind of app, and how often a coin?

python experiments/calibration/app_kinds.py --seeds 3
python experiments/calibration/app_kinds.py --seeds 4 --coins plain three batchnorm
"""

import argparse
import tempfile

import clinics
import pandas as pd

from fedlpl.commands.attack import open_trace
from fedlpl.config.attack import AttackSettings
from fedlpl.measure import measure
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE
from fedlpl.metrics.judge import judge
from fedlpl.metrics.leakage import References
from fedlpl.results.simulation import Leakage, Sought, WholeRun


def attacked(name, seed, secrets):
    """Each secret is judged as if it were the only one, so none hides behind the others' number."""
    with tempfile.TemporaryDirectory() as folder:
        clinics.record(clinics.KINDS[name], folder, seed)
        flags = clinics.flags(name, folder) | {"sensitive": ",".join(secrets), "seed": seed}
        app = open_trace(AttackSettings(**flags))
        (challenger,) = measure(app.source(*app.defenses), app.questions()).challengers
        found = challenger.answer(References(TESTS_PER_ATTRIBUTE))
    leaks = [judge(leak, *app.doubts) for leak in found.of(Leakage) or found.of(WholeRun)]
    for leak, sought in zip(leaks, found.of(Sought), strict=True):
        yield {
            "kind": name,
            "tests": 1,
            "leaks": leak.verdict == "leaks",
            "inconclusive": leak.verdict == "inconclusive",
            "auc": leak.auc,
            "control_auc": sought.control_auc,
            "share_error": pd.Series(x.estimated_share - x.share for x in sought.guesses)
            .abs()
            .mean(),
        }
    print(f"{name}, seed {seed}: {app.imitation.description}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=list(clinics.KINDS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--coins", action="store_true", help="look for secrets that cannot leak")
    given = parser.parse_args()
    secrets = [f"coin{n}" for n in range(clinics.COINS)] if given.coins else ["smoker"]
    rows = [
        x for k in given.kinds for seed in range(given.seeds) for x in attacked(k, seed, secrets)
    ]
    kinds = pd.DataFrame(rows).groupby("kind", sort=False)
    means = kinds[["auc", "control_auc", "share_error"]].mean().assign(lowest_auc=kinds.auc.min())
    print(kinds[["tests", "leaks", "inconclusive"]].sum().join(means.round(2)).to_string())


if __name__ == "__main__":
    main()
