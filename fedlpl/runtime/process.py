"""Settings for the processes that are ours alone: the command's, and its workers."""

import ctypes
import gc
import platform

# glibc's mallopt: blocks up to this size come from the heap, which keeps this much when freed.
_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP = -3, 2**25
_M_TRIM_THRESHOLD, _KEPT_WHEN_FREED = -1, 2**28


def tune_process() -> None:
    """Trade some memory for speed, in the garbage collector and in glibc's allocator."""
    # Importing torch leaves so many objects that the usual pace spends seconds walking them.
    gc.set_threshold(100_000, 20, 20)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise every round's tensors get fresh pages, which cost more than their arithmetic.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_WHEN_FREED)
