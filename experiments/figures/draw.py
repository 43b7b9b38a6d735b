"""Save a comparison's frontier, or a simulation's sweep of epsilon, as an image.

python experiments/figures/draw.py runs/sweep docs/figures/epsilon-sweep.svg
"""

import argparse
from pathlib import Path

from fedlpl import InputError, Result
from fedlpl.report.charts import frontier, styled
from fedlpl.report.sweep import sweep_figure, sweeps
from fedlpl.results.simulation import Comparison


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="result.json, or its folder")
    parser.add_argument("image", type=Path, help="a .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        result = Result.load(arguments.result)
    except InputError as error:
        parser.error(str(error))
    if not isinstance(result, Comparison) and not sweeps(result):
        parser.error("the result holds no sweep; attack one mechanism at two values of epsilon")
    with styled():
        figure = frontier(result) if isinstance(result, Comparison) else sweep_figure(result)
        figure.savefig(arguments.image, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
