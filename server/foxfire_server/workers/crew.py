"""Starts the workers, and replaces each that ends."""

import contextlib
import logging
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.logs import log
from foxfire_server.workers.link import Handlers, Link, LinkLostError

MAX_FAILURES = 5  # In a row, after which the server is no longer ready.
STEADY_SECONDS = 60  # A worker that has served for so long ends the row.
MAX_PAUSE_SECONDS = 60
DEAF_SECONDS = 60  # One that reads nothing of what waits for it for so long is killed.

_STANDARD_ERROR = 2


class WorkerProcess:
    """It is killed by the system when the thread that made it ends."""

    def __init__(self, index: int, handlers: Handlers) -> None:
        self.index = index
        self.is_built = False  # Whether it has a server to stop.
        self.joined_at: float | None = None  # From then on it hears of every change.
        self.is_leaving = False  # It was told to stop, by itself.
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours).setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", DEAF_SECONDS, 0)
            )
            # In a group of its own, so that Ctrl-C reaches only the parent, which then stops it in good order.
            # Not a session: Linux may share the cores out by session, which starves a busy worker's polling thread.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
            undo.pop_all()
        self.link = Link(ours, handlers, f"worker {index} has ended")
        self.link.closed.add_done_callback(lambda _: self.process.kill())


def call_each(workers: Iterable[WorkerProcess], method: str, *arguments: Any, **descriptor: int) -> list[Any]:
    """Side by side. Those that end meanwhile are left out, since their replacements catch up."""
    outcomes = [worker.link.start(method, *arguments, **descriptor).outcome for worker in workers]
    return [each.result() for each in outcomes if not isinstance(each.exception(), LinkLostError)]


class Crew:
    """`enlist` brings a replacement into service or raises. `on_change` is called when one has ended or come back."""

    def __init__(
        self,
        count: int,
        handlers: Handlers,
        enlist: Callable[[WorkerProcess], None],
        on_change: Callable[[], None],
    ) -> None:
        self._count, self._handlers, self._enlist, self._on_change = count, handlers, enlist, on_change
        self._workers: dict[int, WorkerProcess] = {}
        self.troubles: dict[int, str] = {}  # Why a worker is out, once it has failed MAX_FAILURES times.
        self._lock = threading.Lock()
        self._may_replace, self._stopped = threading.Event(), threading.Event()

    def start(self) -> list[WorkerProcess]:
        firsts = [Future[WorkerProcess]() for _ in range(self._count)]
        for index, first in enumerate(firsts):
            threading.Thread(target=self._keep, args=(index, first), name="foxfire-keeper", daemon=True).start()
        return [first.result() for first in firsts]

    def begin_replacing(self) -> None:
        """Until then, the end of a worker is a start that failed."""
        self._may_replace.set()

    def stop_replacing(self) -> list[WorkerProcess]:
        """Gives all that there are."""
        with self._lock:
            self._stopped.set()
            self._may_replace.set()
            return list(self._workers.values())

    def joined(self) -> list[WorkerProcess]:
        """With those that are leaving."""
        workers = [worker for _, worker in sorted(self._workers.copy().items())]
        return [each for each in workers if each.joined_at and not each.link.closed.done()]

    def serving(self) -> list[WorkerProcess]:
        return [each for each in self.joined() if not each.is_leaving]

    def let_leave(self, index: int) -> None:
        self._workers[index].is_leaving = True

    def first(self) -> WorkerProcess:
        if not (workers := self.serving()):
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, "no worker is serving")
        return workers[0]

    def _spawn(self, index: int) -> WorkerProcess:
        with self._lock:
            if self._stopped.is_set():
                raise FoxfireError(Status.BACKEND_UNAVAILABLE, "the server is stopping")
            try:
                worker = self._workers[index] = WorkerProcess(index, self._handlers)
            except OSError as error:
                raise FoxfireError(Status.NO_SYSTEM_RESOURCES, f"cannot start a worker: {error.strerror}") from None
        return worker

    def _keep(self, index: int, first: Future[WorkerProcess]) -> None:
        try:
            worker = self._spawn(index)
        except FoxfireError as error:
            first.set_exception(error)
            return
        first.set_result(worker)
        failures = 0
        while True:
            cause = _describe_end(worker.process.wait())
            self._may_replace.wait()
            if self._stopped.is_set():
                return
            log("worker ended", logging.ERROR, worker=index, pid=worker.process.pid, cause=cause)
            if worker.joined_at is not None and time.monotonic() - worker.joined_at > STEADY_SECONDS:
                failures = 0
            while True:
                failures += 1
                if failures >= MAX_FAILURES:
                    self.troubles[index] = f"worker {index} has failed {failures} times in a row: {cause}"
                self._on_change()
                if self._stopped.wait(_pause(failures)):
                    return
                try:
                    worker = self._replace(index)
                    break
                except (FoxfireError, OSError) as error:
                    cause = str(error)
                    if not self._stopped.is_set():
                        log("worker not replaced", logging.ERROR, worker=index, error=cause)
            self.troubles.pop(index, None)
            self._on_change()
            log("worker replaced", worker=index, pid=worker.process.pid)

    def _replace(self, index: int) -> WorkerProcess:
        worker = self._spawn(index)
        try:
            self._enlist(worker)
        except BaseException:
            worker.process.kill()
            worker.process.wait()
            raise
        return worker


def _pause(failures: int) -> float:
    """None after the first, and then a quarter of a second, which doubles."""
    return 0 if failures == 1 else min(2 ** min(failures, 16) / 16, MAX_PAUSE_SECONDS)


def _describe_end(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
