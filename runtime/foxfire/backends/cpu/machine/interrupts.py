"""Lets Ctrl-C stop a native call.

Python handles a signal only on the main thread, and only while that is not inside a native call. So the main thread
makes a call itself only if it is known to be brief. It gives any other to a new thread, and waits.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from foxfire.context import RunContext
from foxfire.errors import FoxfireError, Status

_BRIEF_SECONDS = 0.1
# A signal that the system gave to another thread wakes no waiter.
_POLL_SECONDS = 0.05


class _Timing(NamedTuple):
    sizes: tuple[int, ...]
    seconds: float

    def longest_for(self, sizes: tuple[int, ...]) -> float:
        """No kernel's work grows faster than the cube of a size."""
        pairs = zip(sizes, self.sizes, strict=True)
        return self.seconds * math.prod((new / old) ** 3 if old else math.inf for new, old in pairs if new > old)


class Interruptible:
    """Makes the calls of one list of steps, and learns from their times for which sizes they are brief."""

    def __init__(self) -> None:
        # Whether a call is brief is judged by the last, and by the last that was larger than those before it.
        self._last: _Timing | None = None
        self._largest: _Timing | None = None

    def call(self, compute: Callable[[], None], sizes: tuple[int, ...], context: RunContext) -> None:
        """`compute` must return soon after the context is cancelled. `sizes` are all that its work depends on."""
        if threading.get_ident() != threading.main_thread().ident:
            return compute()
        last, start = self._last, time.monotonic()
        if last is not None and last.sizes == sizes:
            is_brief = last.seconds < _BRIEF_SECONDS
        else:
            is_brief = any(each and each.longest_for(sizes) < _BRIEF_SECONDS for each in (last, self._largest))
        if is_brief:
            compute()
        else:
            _wait_for(compute, context)
        if not context.cancel_flag.value:
            self._last = timing = _Timing(sizes, time.monotonic() - start)
            if not is_brief and timing.seconds < _BRIEF_SECONDS:
                self._largest = timing


def _wait_for(compute: Callable[[], None], context: RunContext) -> None:
    """Whatever happens, `compute` is over when this returns, or will never start: the caller frees its memory."""
    ticket, done = threading.Lock(), threading.Lock()
    done.acquire()
    finished: list[bool] = []

    def serve() -> None:
        if ticket.acquire(blocking=False):
            try:
                compute()
            finally:
                finished.append(True)
                done.release()

    try:
        try:
            threading.Thread(target=serve, name="foxfire-walk", daemon=True).start()
        except (RuntimeError, MemoryError):  # The system has no more threads.
            serve()
        while not finished:
            done.acquire(timeout=_POLL_SECONDS)
    except BaseException:
        context.cancel(FoxfireError(Status.CANCELLED, "the run was interrupted"))
        has_started = not ticket.acquire(blocking=False)
        while has_started and not finished:
            with contextlib.suppress(BaseException):  # Another Ctrl-C.
                done.acquire(timeout=_POLL_SECONDS)
        raise
