"""Lets Ctrl-C stop a native call.

Python handles a signal only on the main thread, and only while that is not inside a native call. So the main thread
makes a call itself only if it is known to be brief. It gives any other to a new thread, and waits.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from foxfire.context import RunContext
from foxfire.errors import FoxfireError, Status

T = TypeVar("T")

_BRIEF_SECONDS = 0.1
# A signal that the system gave to another thread wakes no waiter.
_POLL_SECONDS = 0.05


class _Timing(NamedTuple):
    sizes: tuple[int, ...]
    seconds: float


def _foretells_brief(timing: _Timing | None, sizes: tuple[int, ...]) -> bool:
    """No kernel's work grows faster than the cube of a size."""
    if timing is None:
        return False
    seconds = timing.seconds
    for new, old in zip(sizes, timing.sizes, strict=True):
        if new > old:
            seconds *= (new / old) ** 3 if old else math.inf
    return seconds < _BRIEF_SECONDS


class Interruptible:
    """Makes the calls of one list of steps, and learns from their times for which sizes they are brief."""

    def __init__(self) -> None:
        # A call is judged by the last one, and by the last that turned out brief when that could not be foreseen.
        self._last: _Timing | None = None
        self._largest: _Timing | None = None

    def call(self, compute: Callable[[], T], sizes: tuple[int, ...], context: RunContext) -> T:
        """`sizes` are what the work depends on. `compute` must return soon after the context is cancelled.

        It must also keep alive the memory that it uses, since a second Ctrl-C does not wait for it.
        """
        if threading.get_ident() != threading.main_thread().ident:
            return compute()
        last, start = self._last, time.monotonic()
        if last is not None and last.sizes == sizes:
            is_brief = last.seconds < _BRIEF_SECONDS
        else:
            is_brief = _foretells_brief(last, sizes) or _foretells_brief(self._largest, sizes)
        result = compute() if is_brief else _wait_for(compute, context)
        if not context.cancel_flag.value:
            self._last = timing = _Timing(sizes, time.monotonic() - start)
            if not is_brief and timing.seconds < _BRIEF_SECONDS:
                self._largest = timing
        return result


def _wait_for(compute: Callable[[], T], context: RunContext) -> T:
    future: Future[T] = Future()

    def serve() -> None:
        try:
            future.set_result(compute())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=serve, name="foxfire-launch", daemon=True)
    try:
        try:
            thread.start()
        except (RuntimeError, MemoryError):  # The system has no more threads.
            return compute()
        while not future.done():
            wait([future], _POLL_SECONDS)
    except BaseException:
        context.cancel(FoxfireError(Status.CANCELLED, "the run was interrupted"))
        if thread.ident is not None:
            wait([future])
        raise
    return future.result()
