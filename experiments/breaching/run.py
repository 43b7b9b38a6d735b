"""Prints the leaderboard for images, with breaching on the same batches for as much CPU time.

It takes the suite's path. `measure_all.py images` installs breaching and runs it.
"""

import sys
from pathlib import Path

import fedlpl
from fedlpl.commands.bench_plan import parts_of

PLUG_IN = f"{Path(__file__).with_name('plugin.py')}:Breaching"
LEAST_SECONDS = 10  # in less, a search has hardly begun
# The best of those that we tried at seed 100, by model and BatchNorm's mode. It has none for vit,
# since its APRIL takes only its own altered transformer.
SETTINGS = {
    ("cnn256", "none"): "config=invertinggradients,rate=0.5,tv=0.2",
    ("mlp", "none"): "config=invertinggradients,rate=1",
    ("lenet", "none"): "config=beyondinfering,tv=0,boxed=false",
    ("resnet20", "eval"): "config=invertinggradients,rate=0.3,tv=0.02",
    ("resnet20", "training"): "config=legacy,rate=0.1,bn=0.001",
}


def headlines(settings: dict) -> list:
    result = fedlpl.run_bench(fedlpl.Bench(**settings | {"engine": "local"}))
    return [entry for entry in result.results if entry.headline]


def cells(entry) -> list[str]:
    trials = ", ".join(f"{score:.1f}" for score in entry.by_trial)
    return [f"{entry.score:.1f} ({trials})", f"{entry.seconds:.1f} s", entry.verdict]


def main(suite: str) -> None:
    print("data | model | BatchNorm | batch | rounds | defense | blind | ours ... | breaching ...")
    for part in parts_of(fedlpl.Bench(suite=suite)):
        settings = part.given() | {"suite": None}
        for ours in headlines(settings):
            row = [ours.data, ours.model, ours.batch_norm, ours.batch_size, ours.rounds]
            row += [ours.defense, f"{ours.baseline:.1f}", *cells(ours)]
            if ours.defense == "none" and (tuned := SETTINGS.get((ours.model, ours.batch_norm))):
                seconds = max(ours.seconds, LEAST_SECONDS)
                attack = f"{PLUG_IN}:seconds={seconds:.0f},{tuned}"
                same = {"attack": attack, "batch_size": ours.batch_size, "defense": "none"}
                (theirs,) = headlines(settings | same)
                row += cells(theirs)
            print(*row, sep=" | ", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
