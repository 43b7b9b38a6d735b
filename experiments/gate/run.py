"""The statistical gate: measures fedlpl over several seeds, and holds each figure to its limit.

    python experiments/gate/run.py [ROW ...] [--processes 2] [--write]

It measures the fedlpl that Python imports. Finished runs are kept in build/gate until that source
changes, so an interrupted gate goes on. It ends with status 1 if a figure misses its limit, a
command fails, or a row lacks its data.
"""

import argparse
import dataclasses
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed

import page
from measure import measure, package_folder
from rows import all_rows


def say(text):
    print(text, file=sys.stderr, flush=True)


def measure_all(runs, processes):
    """Measure these runs. One that fails is reported, and leaves no result for its checks."""
    # fedlpl's own cache starts empty, so that nothing which other code computed is taken from it.
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"FEDLPL_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
        pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
        try:
            started = {pool.submit(measure, run, run.file): (name, run) for run, name in runs}
            for count, future in enumerate(as_completed(started), start=1):
                name, run = started[future]
                error = future.exception()
                outcome = f"FAILED: {error!r}" if error else f"{future.result():.0f} CPU seconds"
                say(f"{count} of {len(runs)}: {name}, seed {run.seed}: {outcome}")
        finally:
            pool.shutdown(cancel_futures=True)


def parse(names):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(names))
    parser.add_argument("--processes", type=int, default=2, help="each takes a core and 2 GB")
    parser.add_argument("--seeds", type=int, help="more seeds tell chance from a real loss")
    parser.add_argument("--write", action="store_true", help=f"put the tables in {page.FILE.name}")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(names):
        parser.error(f"no row is called {unknown.pop()}; see --help")
    if given.processes < 1 or (given.seeds is not None and given.seeds < 1):
        parser.error("--processes and --seeds must be at least 1")
    if given.write and (given.rows or given.seeds):
        parser.error("--write takes the whole gate, so name no rows and no --seeds")
    return given


def main():
    rows = all_rows()
    given = parse(list(rows))
    chosen = [rows[name] for name in given.rows or rows]
    if given.seeds:
        chosen = [dataclasses.replace(row, seeds=given.seeds) for row in chosen]
    if folder := os.environ.get("FEDLPL_DATA_DIR"):
        os.environ["FEDLPL_DATA_DIR"] = os.path.realpath(folder)  # runs start in other folders
    lacking = [row for row in chosen if row.lacks_data]
    faults = [f"NOT RUN: {row.name} needs $FEDLPL_DATA_DIR/{row.needs}" for row in lacking]
    chosen = [row for row in chosen if row not in lacking]
    say("\n".join([f"measuring {package_folder('fedlpl')}", *faults]))
    left = [(run, row.name) for row in chosen for run in row.runs() if not run.file.exists()]
    measure_all(left, given.processes)

    checked = [(row, list(row.checks())) for row in chosen]
    print("\n".join(page.section(row, checks) for row, checks in checked))
    faults += [
        f"MISSED: {row.name}, {check.case}: {check.name}"
        for row, checks in checked
        for check in checks
        if not check.passed
    ]
    if faults:
        sys.exit("\n".join([*faults, "The gate failed."]))
    say(f"The gate passed: {sum(len(checks) for _, checks in checked)} figures.")
    if given.write:
        page.rewrite(checked)


if __name__ == "__main__":
    main()
