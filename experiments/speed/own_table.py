"""Time and peak memory to read and encode a table of 50 columns, each size in a fresh process.

python experiments/speed/own_table.py [csv|parquet] [ROWS ...]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write(path, rows):
    """An identifier, a label, a date, 20 decimals, 7 integers, and 20 columns of 20 categories."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    rng = np.random.default_rng(0)
    words = pa.array([f"value {number}" for number in range(20)])
    table = pa.table(
        {
            "id": np.arange(rows),
            "label": rng.integers(2, size=rows),
            "date": np.datetime64("2000-01-01") + rng.integers(9000, size=rows),
            **{f"x{n}": rng.normal(size=rows).round(6) for n in range(20)},
            **{f"n{n}": rng.integers(1000, size=rows) for n in range(7)},
            **{f"c{n}": words.take(rng.integers(20, size=rows)) for n in range(20)},
        }
    )
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(table, path)


def load(path):
    """All that `fedlpl simulate` does before it trains."""
    from fedlpl import Study
    from fedlpl.preparation.prepare import prepare

    started = time.process_time()
    scenario = prepare(Study(data=path, task="label", sensitive="c0", defense="none"))
    seconds = time.process_time() - started
    rows, features = scenario.data.records.inputs.shape
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    size = path.stat().st_size
    print(
        f"{rows:>9,} rows, {size / 1e6:4.0f} MB, {features} features: "
        f"{seconds:5.1f} CPU-seconds, {peak / 1e9:.2f} GB at the peak"
    )


def main(kind="csv", *sizes):
    if kind == "--write":
        return write(Path(sizes[0]), int(sizes[1]))
    if kind == "--load":
        return load(Path(sizes[0]))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"table.{kind}"
        for rows in sizes or ("250000", "500000", "1000000"):
            subprocess.run([sys.executable, __file__, "--write", path, rows], check=True)
            subprocess.run([sys.executable, __file__, "--load", path], check=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
