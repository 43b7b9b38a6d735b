"""Wall time and peak memory of a fedlpl command, Ray's processes included.

    python experiments/speed/command.py --clients 10

Memory is the sum of resident sizes, which counts shared libraries once for every process.
"""

import contextlib
import json
import sys
import tempfile
import time

import psutil


def resident_bytes(root):
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fedlpl.simulate", "--out", folder, *sys.argv[1:]]
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.5)
        print(json.dumps({"seconds": time.perf_counter() - started, "peak_gb": peak / 1e9}))
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
