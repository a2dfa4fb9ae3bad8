"""The server's side of one worker process."""

import contextlib
import logging
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS
from foxfire_server.door.logs import log

# Takes a question from the model with its arguments, and what to call with the answer.
Answerer: TypeAlias = Callable[[str, dict[str, Any], Callable[[Any], None]], None]

_WORKER = f"{__package__}.worker"
_STANDARD_ERROR = 2
_FINALIZE_SECONDS = 30
_EXIT_SECONDS = 2


class ModelProcess:
    """One thread at a time may `call`. What the model prints goes to the server's standard error."""

    def __init__(self, name: str, file: Path, answer: Answerer) -> None:
        self._name, self._file, self._answer = name, file, answer
        self._sending = threading.Lock()
        self._returns: queue.SimpleQueue[tuple[Any, tuple[str, str] | None] | None] = queue.SimpleQueue()
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", _WORKER, str(theirs.fileno()), str(file.absolute())]
            try:
                # In a session of its own, so that Ctrl-C reaches only the server, which then stops it in good order.
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=_STANDARD_ERROR,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                message = f"cannot start a process for {file.name}: {error.strerror}"
                raise FoxfireError(Status.NO_DEVICE_RESOURCES, message) from None
        threading.Thread(target=self._read, name="foxfire-python-reader", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, argument: Any = None, seconds: float | None = None) -> Any:
        """Raises what the model raised. The process is killed if it takes longer than `seconds`, or than a run may."""
        seconds = seconds or LIMITS.max_run_seconds or None
        self.send("call", method, argument)
        try:
            returned = self._returns.get(timeout=seconds)
        except queue.Empty:
            self.kill()
            message = f"{self._file.name} was stopped after {seconds} s in {method}"
            raise FoxfireError(Status.DEADLINE_EXCEEDED, message) from None
        if returned is None:
            self._returns.put(None)
            self._await_exit()
            message = f"the process of {self._file.name} ended in {method}, with status {self._process.returncode}"
            raise FoxfireError(Status.INTERNAL_ERROR, message)
        value, failure = returned
        if failure is not None:
            log("exception in a Python step", logging.ERROR, model=self._name, method=method, traceback=failure[1])
            raise FoxfireError(Status.INTERNAL_ERROR, f"{self._file.name}, in {method}: {' '.join(failure[0].split())}")
        return value

    def send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # The reader tells of a process that has ended.
            self._connection.send(message)

    def stop(self) -> None:
        if self.is_alive:
            with contextlib.suppress(FoxfireError):  # It has been logged, and nobody is left to tell.
                self.call("finalize", seconds=_FINALIZE_SECONDS)
            self.send("exit")
        self._await_exit()

    def kill(self) -> None:
        """With the programs that the model has started."""
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _await_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._take(self._connection.recv())
        finally:
            self._returns.put(None)
            with self._sending:
                self._connection.close()

    def _take(self, message: tuple[Any, ...]) -> None:
        match message:
            case "return", value, failure:
                self._returns.put((value, failure))
            case "log", level, text:
                log("message from a Python step", getattr(logging, level), model=self._name, message=text)
            case "ask", number, question, arguments:
                self._answer(question, arguments, lambda value: self.send("answer", number, value))
