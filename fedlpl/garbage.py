"""A setting for the processes that are ours alone: the command's, and its workers."""

import gc


def collect_garbage_rarely() -> None:
    """Importing torch leaves so many objects that the usual pace spends seconds walking them."""
    gc.set_threshold(20_000, 20, 20)
