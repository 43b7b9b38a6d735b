"""Save a result's sweep of epsilon as an image.

python experiments/figures/sweep.py runs/sweep docs/figures/epsilon-sweep.svg
"""

import argparse
from pathlib import Path

from fedlpl import InputError, Result
from fedlpl.report.figure import styled
from fedlpl.report.sweep import sweeps
from fedlpl.report.sweep_figure import sweep_figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="result.json, or its folder")
    parser.add_argument("image", type=Path, help="a .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        result = Result.load(arguments.result)
    except InputError as error:
        parser.error(str(error))
    if not sweeps(result):
        parser.error("the result holds no sweep; attack one mechanism at two values of epsilon")
    with styled():
        sweep_figure(result).savefig(arguments.image, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
