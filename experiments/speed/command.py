"""Wall time and peak memory of a fedlpl command, Ray's processes included.

    python experiments/speed/command.py simulate --clients 10

Memory is the sum of resident sizes, which counts shared libraries once for every process.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def resident_bytes(root):
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def measured(words, output=subprocess.DEVNULL):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        saves = words[0] in ("simulate", "compare", "assess")
        out = ["--out", folder] if saves else []
        cold = os.environ | {"FEDLPL_CACHE_DIR": cache}  # or a second turn would compute nothing
        started, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", "fedlpl", *words, *out]
        process = psutil.Popen(command, stdout=output, stderr=output, env=cold)
        while process.poll() is None:
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
            peak = max(peak, resident_bytes(process))
        figures = {"seconds": time.perf_counter() - started, "status": process.returncode}
        if (result := Path(folder, "result.json")).exists():
            run = json.loads(result.read_text())["runs"][0]
            figures |= {name: run[name] for name in ("updates_per_second", "accuracy")}
            figures |= {"peak_gb": peak / 1e9}
        return figures


if __name__ == "__main__":
    print(json.dumps(measured(sys.argv[1:], output=None)))
