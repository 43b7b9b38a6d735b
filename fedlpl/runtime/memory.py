"""This process's memory: how much is left, how it is allocated, and what to say at its end."""

import ctypes
import gc
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from fedlpl.errors import RunError

EXHAUSTED = (
    "memory ran out; lower --clients-per-round, --batch-size or --workers, or use a smaller "
    "--model or less data"
)
# PyTorch and Python's threads say so in a RuntimeError.
_IN_OTHER_WORDS = ("DefaultCPUAllocator", "std::bad_alloc", "can't start new thread")
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1: the limit, the use, and the cache that would be given up.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}

# glibc's mallopt: blocks up to this size come from the heap, which keeps this much when freed.
_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP = -3, 2**25
_M_TRIM_THRESHOLD, _KEPT_WHEN_FREED = -1, 2**28
_M_MMAP_MAX, _COPIES_KEPT = -4, 16
_tuned: list[ctypes.CDLL] = []  # glibc, if this process is ours to tune


class Room(NamedTuple):
    """Bytes that are left: for all our processes `together`, and under `ulimit -v` for `each`."""

    together: float
    each: float


def room() -> Room:
    """Return the memory that is left, within any control group's limit."""
    process, each = psutil.Process(), math.inf
    if hasattr(psutil, "RLIMIT_AS"):
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        each = each if limit == psutil.RLIM_INFINITY else limit - process.memory_info().vms
    return Room(max(min([psutil.virtual_memory().available, *_left_in_groups()]), 0), max(each, 0))


def is_exhaustion(error: BaseException) -> bool:
    """Say whether an error means that memory ran out."""
    in_words = isinstance(error, RuntimeError) and any(x in str(error) for x in _IN_OTHER_WORDS)
    return isinstance(error, MemoryError) or in_words


@contextmanager
def exhaustion_named() -> Iterator[None]:
    """Turn a failed allocation into a RunError that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_exhaustion(error):
            raise
        raise RunError(EXHAUSTED) from None


def _left_in_groups() -> Iterator[int]:
    """Yield what each control group above this process has left, which psutil does not know."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, group_path = line.split(":", 2)
        if controller in _GROUP_FILES:
            limit, use, cache = _GROUP_FILES[controller]
            for group in (path := Path(group_path.lstrip("/")), *path.parents):
                folder = _GROUPS / controller / group
                with suppress(OSError, ValueError):  # it is hidden, or its limit is "max"
                    left = int((folder / limit).read_text()) - int((folder / use).read_text())
                    counts = (folder / "memory.stat").read_text().splitlines()
                    yield left + int(dict(map(str.split, counts)).get(cache, 0))


def tune_process() -> None:
    """Trade some memory for speed, in the garbage collector and in glibc's allocator."""
    # Importing torch leaves so many objects that the usual pace spends seconds walking them.
    gc.set_threshold(100_000, 20, 20)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise every round's tensors get fresh pages, which cost more than their arithmetic.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_WHEN_FREED)
        _tuned[:] = [libc]


def tune_for_copies(size: int) -> None:
    """Have a tuned process reuse blocks of so many bytes too, which glibc would map anew."""
    for libc in _tuned if size > _LARGEST_FROM_HEAP else ():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, min(_COPIES_KEPT * size, 2**31 - 1))
