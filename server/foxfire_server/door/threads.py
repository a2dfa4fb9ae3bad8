"""The threads on which requests are answered. The lack of one is a refusal, and never leaves a port deaf."""

import logging
import mmap
import queue
import threading
from collections.abc import Callable
from typing import TypeAlias

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.logs import log

Work: TypeAlias = Callable[[], object]
_Inbox: TypeAlias = "queue.SimpleQueue[Work]"

_IDLE_SECONDS = 10.0
_HEADROOM_BYTES = 64 << 20


class RequestThreads:
    """One for each request in progress. Idle ones end, so that a burst does not keep the process at its limit."""

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []  # Each operation on it is atomic. The last is the warmest.

    def claim(self) -> Callable[[Work], None]:
        """Set a thread aside, or raise. The result must be called once, with the thread's work."""
        try:
            return self._idle.pop().put
        except IndexError:
            inbox: _Inbox = queue.SimpleQueue()
        try:
            # Stacks must not take the last of a limited address space: gRPC aborts if it cannot allocate.
            mmap.mmap(-1, _HEADROOM_BYTES, flags=mmap.MAP_PRIVATE).close()
            threading.Thread(target=self._serve, args=(inbox,), name="foxfire-request", daemon=True).start()
        except (RuntimeError, MemoryError, OSError):
            message = "the server is busy: the system gives it no more threads; try again later"
            raise FoxfireError(Status.NO_DEVICE_RESOURCES, message) from None
        return inbox.put

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            try:
                _do(inbox.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._retire(inbox):
                    return
            else:
                self._idle.append(inbox)

    def _retire(self, inbox: _Inbox) -> bool:
        """The last one stays, in case no other can ever start."""
        if len(self._idle) < 2:
            return False
        try:
            self._idle.remove(inbox)
        except ValueError:  # It has just been claimed.
            return False
        return True


class StandingThreads:
    """A few that start with the server, for what must be answered however busy it is."""

    def __init__(self, name: str, count: int) -> None:
        self._inbox: _Inbox = queue.SimpleQueue()
        self.submit = self._inbox.put
        for _ in range(count):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        while True:
            _do(self._inbox.get())


def _do(work: Work) -> None:
    try:
        work()
    except Exception as error:
        log("server fault", logging.ERROR, exc_info=error)
