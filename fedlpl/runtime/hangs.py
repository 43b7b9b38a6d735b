"""Ends what outlasts `--timeout`: any call into the user's own code, or a worker's request."""

import math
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


class StuckError(RunError):
    """A worker's request outlasted the timeout."""

    def __init__(self, seconds: float) -> None:
        super().__init__(_no_answer("it", seconds))


class _TimeIsUp(BaseException):
    """Ends a call that timed out. No `except Exception` in a user's code can swallow it."""


@contextmanager
def watched(timeout: float | None, kind: type[Exception] = RunError) -> Iterator[None]:
    """Raise `kind` if one call of the user's lasts that long. Our own work may take any time.

    Within another such block, the outer one decides.
    """
    if not _can_interrupt():
        yield
        return
    seconds = timeout or PATIENCE
    try:
        with _Watchdog(seconds):
            yield
    except _TimeIsUp as where:
        raise kind(_no_answer(str(where), seconds)) from None


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise StuckError if the block as a whole lasts that long, whoever's code it runs."""
    with watched(seconds):
        watchdog = signal.getsignal(signal.SIGALRM) if _on_main_thread() else None
        if not isinstance(watchdog, _Watchdog):
            yield
            return
        try:
            watchdog.deadline = time.monotonic() + seconds
            yield
        except _TimeIsUp:
            raise StuckError(seconds) from None
        finally:
            watchdog.deadline = math.inf


def _no_answer(who: str, seconds: float) -> str:
    return f"{who} gave no answer in {seconds:g} s; if it is only slow, raise --timeout"


def _on_main_thread() -> bool:
    """Say whether this is a POSIX main thread, which alone a signal can interrupt."""
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")


def _can_interrupt() -> bool:
    """Say whether the alarm signal is free: neither the program nor an outer watch uses it."""
    return (
        _on_main_thread()
        and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        and not signal.getitimer(signal.ITIMER_REAL)[0]
    )


class _Watchdog(threading.Thread):
    """A thread that alarms the main one past a deadline, or when one call of the user's lasts.

    It looks at the main thread's stack now and then, so that no call needs a guard of its own.
    While it is entered it is also the alarm's handler.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__(daemon=True)
        self.deadline = math.inf  # on the clock of `time.monotonic`
        self._seconds, self._over = seconds, threading.Event()
        self._main = threading.get_ident()
        self._callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        self._stuck: FrameType | None = None

    def __enter__(self) -> None:
        signal.signal(signal.SIGALRM, self)
        self.start()

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self.join()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def run(self) -> None:
        call, since = None, 0.0
        while not self._over.wait(min(max(self._seconds / _LOOKS, 0.01), 1.0)):
            if (now := self._users_call(sys._current_frames()[self._main])) is not call:
                call, since = now, time.monotonic()
            stuck = call is not None and time.monotonic() - since >= self._seconds
            self._stuck = call if stuck else None
            if stuck or time.monotonic() >= self.deadline:
                signal.pthread_kill(self._main, signal.SIGALRM)

    def __call__(self, _: int, frame: FrameType | None) -> None:
        """Handle the alarm, on the main thread. What was late may have ended just now."""
        if time.monotonic() >= self.deadline:
            self.deadline = math.inf
            raise _TimeIsUp("it")
        if (call := self._stuck) and self._users_call(frame) is call:
            code = call.f_code
            what = "importing it" if code.co_name == "<module>" else code.co_qualname
            raise _TimeIsUp(f"{code.co_filename}, line {call.f_lineno}: {what}")

    def _users_call(self, innermost: FrameType | None) -> FrameType | None:
        """Return the outermost frame of the user's code that began within the block."""
        outermost, frame = None, innermost
        while frame and frame not in self._callers:
            if _is_the_users(frame):
                outermost = frame
            frame = frame.f_back
        return outermost


def _is_the_users(frame: FrameType) -> bool:
    module, file = (frame.f_globals.get(key) for key in ("__name__", "__file__"))
    if module == "__main__" or plugins.is_plug_in(str(module)):
        return True
    path = Path(str(file))
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return bool(file) and not installed and not any(map(path.is_relative_to, _NOT_THE_USERS))
