"""Ends a call into the user's own code that outlasts `--timeout`, wherever it is made."""

import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from fedlpl.config import plugins
from fedlpl.errors import RunError

PATIENCE = 600.0  # seconds
_LOOKS = 8  # at least so many within the timeout
_NOT_THE_USERS = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))


class TimeIsUp(BaseException):
    """Ends a call that timed out. No `except Exception` in a user's code can swallow it."""


def can_interrupt() -> bool:
    """Say whether this is a POSIX main thread, whose program has set no alarm of its own."""
    main = threading.current_thread() is threading.main_thread()
    return main and hasattr(signal, "setitimer") and not signal.getitimer(signal.ITIMER_REAL)[0]


@contextmanager
def watched(timeout: float | None, kind: type[Exception] = RunError) -> Iterator[None]:
    """Raise `kind` if one call of the user's lasts that long. Our own work may take any time.

    Within another such block, the outer one decides.
    """
    if not can_interrupt() or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return
    watch = _Watch(timeout or PATIENCE)
    signal.signal(signal.SIGALRM, watch.ring)
    watch.start()
    try:
        yield
    except TimeIsUp as where:
        raise kind(
            f"{where} gave no answer in {watch.seconds:g} s; if it is only slow, raise --timeout"
        ) from None
    finally:
        watch.over.set()
        watch.join()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


class _Watch(threading.Thread):
    """Looks at the main thread's stack now and then, so that no call needs a guard of its own."""

    def __init__(self, seconds: float) -> None:
        super().__init__(daemon=True)
        self.seconds, self.over = seconds, threading.Event()
        self._main = threading.get_ident()
        self._callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        self._stuck: FrameType | None = None

    def run(self) -> None:
        call, since = None, 0.0
        while not self.over.wait(min(max(self.seconds / _LOOKS, 0.01), 1.0)):
            if (now := self._users_call(sys._current_frames()[self._main])) is not call:
                call, since = now, time.monotonic()
            elif call and time.monotonic() - since >= self.seconds:
                self._stuck = call
                signal.pthread_kill(self._main, signal.SIGALRM)

    def ring(self, _: int, frame: FrameType | None) -> None:
        if (call := self._stuck) and self._users_call(frame) is call:  # or it ended just now
            code = call.f_code
            what = "importing it" if code.co_name == "<module>" else code.co_qualname
            raise TimeIsUp(f"{code.co_filename}, line {call.f_lineno}: {what}")

    def _users_call(self, innermost: FrameType | None) -> FrameType | None:
        """Return the outermost frame of the user's code that began within the block."""
        found, frame = None, innermost
        while frame and frame not in self._callers:
            found, frame = frame if _is_the_users(frame) else found, frame.f_back
        return found


def _is_the_users(frame: FrameType) -> bool:
    module, file = (frame.f_globals.get(key) for key in ("__name__", "__file__"))
    if module == "__main__" or plugins.is_plug_in(str(module)):
        return True
    path = Path(str(file))
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return bool(file) and not installed and not any(map(path.is_relative_to, _NOT_THE_USERS))
