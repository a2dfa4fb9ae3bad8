"""Lets Ctrl-C stop a native call.

Python handles a signal only on the main thread, and only while that is not inside a native call. So the main thread
makes a call itself only if it is known to be brief. It gives any other to a new thread, and waits.
"""

import functools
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
        self._brief_sizes: tuple[int, ...] | None = None  # Those of the last call, if it was brief.

    def call(
        self,
        compute: Callable[..., T],
        arguments: tuple[object, ...],
        sizes: tuple[int, ...],
        context: RunContext,
        memory: object,
    ) -> T:
        """`sizes` are what the work depends on. `compute` must return soon after the context is cancelled.

        Its `memory` is kept alive until it has, since a second Ctrl-C does not wait for it.
        """
        start, is_foreseen = time.monotonic(), True
        if sizes == self._brief_sizes:
            result = compute(*arguments)
            if time.monotonic() - start < _BRIEF_SECONDS:
                return result
        elif threading.get_ident() != threading.main_thread().ident:
            return compute(*arguments)
        else:
            last = self._last
            is_repeated = last is not None and last.sizes == sizes
            is_foreseen = not is_repeated and (_foretells_brief(last, sizes) or _foretells_brief(self._largest, sizes))
            launch = functools.partial(compute, *arguments)
            result = launch() if is_foreseen else _wait_for(launch, context, memory)
        if not context.cancel_flag.value:
            self._last = timing = _Timing(sizes, time.monotonic() - start)
            self._brief_sizes = sizes if timing.seconds < _BRIEF_SECONDS else None
            if not is_foreseen and timing.seconds < _BRIEF_SECONDS:
                self._largest = timing
        return result


def _wait_for(compute: Callable[[], T], context: RunContext, memory: object) -> T:
    future: Future[T] = Future()

    def serve(_: object) -> None:
        try:
            future.set_result(compute())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=serve, args=[memory], name="foxfire-launch", daemon=True)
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
