"""Threads that start when there is work for them and end when there has been none for a while."""

import contextlib
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 10.0


class Workers:
    """Work never waits for a thread: the scheduler bounds how much of it there is."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle: list[None] = []  # A token for each idle thread; append and pop are atomic.
        self._closed = False

    def submit(self, work: Callable[[], None]) -> None:
        if not self._take_token():
            threading.Thread(target=self._serve, name="foxfire-run", daemon=True).start()
        self._work.put(work)

    def close(self) -> None:
        self._closed = True
        while self._take_token():
            self._work.put(None)

    def _take_token(self) -> bool:
        with contextlib.suppress(IndexError):
            self._idle.pop()
            return True
        return False

    def _serve(self) -> None:
        while self._do_next():
            self._idle.append(None)
            if self._closed and self._take_token():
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
