"""Lets the thread that polls a port answer a request itself, and keeps the port polled if that takes long.

Waking another thread costs more than all the rest of a small request. So the polling thread does the work, with a
spare thread set aside. Work that knows that it will be long calls `step_aside`, and a watch notices any other. The
spare then takes over the polling, and the first thread stays with its request.
"""

import logging
import threading
import time
from collections.abc import Callable

from foxfire_server.door.logs import log
from foxfire_server.door.threads import RequestThreads, Work

WATCH_SECONDS = 0.005  # Work holds up the port for at most twice as long.


class _ThisThread(threading.local):
    polls: "Poller | None" = None


_THIS_THREAD = _ThisThread()


def step_aside() -> None:
    """Call it before a request waits or computes for long. It does nothing on a thread that polls no port."""
    if (poller := _THIS_THREAD.polls) is not None:
        poller.step_aside()


class Poller:
    """Calls `poll` again and again, on one thread at a time. It waits for an event and handles it."""

    def __init__(self, poll: Work, threads: RequestThreads) -> None:
        self._poll, self._threads = poll, threads
        self._lock = threading.Lock()
        self._leader: int | None = None  # The thread that polls.
        self._spare: Callable[[Work], None] | None = None
        self._on_relief: Work | None = None  # Set while the leader is at work.
        self._works_begun = 0
        self._has_work = threading.Event()
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._watch, name="foxfire-watch", daemon=True).start()
        self._threads.claim()(self._lead)

    def stop(self) -> None:
        """From within `poll`."""
        self._stopped = True
        self._has_work.set()
        if self._spare is not None:
            self._spare(lambda: None)

    def begin_work(self, on_relief: Work) -> None:
        """From within `poll`, and until that returns or calls `end_work`.

        It raises if no thread can be set aside. `on_relief` is called, on any thread, if the work turns out long.
        """
        self._spare = self._spare or self._threads.claim()
        self._works_begun += 1
        self._on_relief = on_relief
        if not self._has_work.is_set():
            self._has_work.set()

    def end_work(self) -> bool:
        """Whether this thread still polls. If so, it is not relieved before its next work."""
        with self._lock:
            if leads := self._leader == threading.get_ident():
                self._on_relief = None
        return leads

    def step_aside(self) -> None:
        if self._leader == threading.get_ident():
            self._relieve(self._works_begun)

    def _lead(self) -> None:
        self._leader = thread = threading.get_ident()
        _THIS_THREAD.polls = self
        while self._leader == thread and not self._stopped:
            try:
                self._poll()
            except Exception as error:
                log("server fault", logging.ERROR, exc_info=error)
            if self._on_relief is not None:
                self.end_work()
        _THIS_THREAD.polls = None

    def _relieve(self, work: int) -> None:
        """Unless the leader has finished the work of that number."""
        with self._lock:
            on_relief, spare = self._on_relief, self._spare
            if on_relief is None or spare is None or work != self._works_begun:
                return
            # In this order: a leader that finds no `_on_relief` takes no lock before it looks whether it still leads.
            self._leader = None
            self._on_relief = self._spare = None
        try:
            on_relief()
        finally:
            spare(self._lead)

    def _watch(self) -> None:
        """It looks at intervals, so that a request pays for no timer, and sleeps while no request comes."""
        while not self._stopped:
            work = self._works_begun
            time.sleep(WATCH_SECONDS)
            self._relieve(work)
            if work == self._works_begun:
                self._has_work.clear()
                if work == self._works_begun and self._on_relief is None and not self._stopped:
                    self._has_work.wait()
