"""The scheduler's threads. They start when there is work for them, and end when there has been none for a while."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from foxfire.errors import FoxfireError, Status

_IDLE_SECONDS = 10.0

Work = Callable[[], None]


class Workers:
    """Work never waits for a thread: the scheduler bounds how much of it there is."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._idle: list[None] = []  # A token for each idle thread; append and pop are atomic.
        self._closed = False

    def submit(self, work: Work) -> None:
        """Raises if the system has no thread for it."""
        if self._take_token():
            self._work.put(work)
        else:
            first = [work]  # In a list that the thread empties, or the work would live as long as the thread.
            _start_thread("foxfire-run", lambda: self._serve(first))

    def close(self) -> None:
        self._closed = True
        while self._take_token():
            self._work.put(None)

    def _take_token(self) -> bool:
        with contextlib.suppress(IndexError):
            self._idle.pop()
            return True
        return False

    def _serve(self, first: list[Work]) -> None:
        first.pop()()
        while True:
            self._idle.append(None)
            if (self._closed and self._take_token()) or not self._do_next():
                return

    def _do_next(self) -> bool:
        while True:
            try:
                work = self._work.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._take_token():
                    return False
            else:
                if work is not None:
                    work()
                return work is not None


class Alarm:
    """Calls `ring`, without `lock`, at the earliest time that was set. Its methods are called with `lock`.

    Its thread lives for as long as a time is set or `is_needed` says that one may be.
    """

    def __init__(
        self, lock: "threading.RLock", ring: Work, is_needed: Callable[[], bool], name: str = "foxfire-deadlines"
    ) -> None:
        self.is_running = False
        self._name = name
        self._changed = threading.Condition(lock)
        self._ring = ring
        self._is_needed = is_needed
        self._when_ns = math.inf
        self._closed = False

    def start(self) -> None:
        """Raises if the system has no thread for it."""
        _start_thread(self._name, self._watch)
        self.is_running = True

    def set(self, when_ns: float) -> None:
        """Most runs need nothing here: the time that an earlier one set is sooner, and `ring` sets the next."""
        if when_ns < self._when_ns:
            self._changed.notify()
            self._when_ns = when_ns

    def close(self) -> None:
        self._closed = True
        self._changed.notify_all()

    def _watch(self) -> None:
        try:
            while self._sleep():
                self._ring()
        except BaseException:
            self.is_running = False  # The next run starts another.
            raise

    def _sleep(self) -> bool:
        """Whether the time has come, or else the thread is to end."""
        with self._changed:
            while not self._closed:
                remaining = (self._when_ns - time.monotonic_ns()) / 1e9
                if remaining <= 0:
                    self._when_ns = math.inf
                    return True
                was_set = self._changed.wait(min(remaining, _IDLE_SECONDS))
                if not was_set and self._when_ns == math.inf and not self._is_needed():
                    break
            self.is_running = False
            return False


def _start_thread(name: str, target: Work) -> None:
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except (RuntimeError, MemoryError) as error:
        message = "the system cannot start a thread for the run, try again later"
        raise FoxfireError(Status.NO_DEVICE_RESOURCES, message) from error
