"""Calls in both directions between two processes of one server, over a pair of sockets that has no address."""

import contextlib
import itertools
import logging
import os
import pickle
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from enum import Enum, auto
from typing import Any, TypeAlias

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.logs import log
from foxfire_server.door.threads import RequestThreads

# Each takes a Caller and the call's arguments, and runs on a thread of its own.
Handlers: TypeAlias = Mapping[str, Callable[..., Any]]

_LENGTH = struct.Struct("Q")
_THREADS = RequestThreads()


class _Kind(Enum):
    CALL = auto()
    CANCEL = auto()
    QUESTION = auto()  # From the side that was called, while it works.
    ANSWER = auto()
    RETURN = auto()
    RAISE = auto()


class LinkLostError(FoxfireError):
    """The other process has ended."""


class Call:
    """The calling side of one call."""

    def __init__(self, send: Callable[[_Kind, Any], None]) -> None:
        self._send = send
        self.outcome: Future[Any] = Future()  # Its callbacks run on the thread that reads the link, and must not wait.
        questions: queue.SimpleQueue[tuple[Any] | None] = queue.SimpleQueue()
        self.questions = questions  # None follows the last.
        self.outcome.add_done_callback(lambda _: questions.put(None))

    def answer(self, value: Any) -> None:
        self._send(_Kind.ANSWER, value)

    def cancel(self) -> None:
        """The call still ends with an outcome."""
        if not self.outcome.done():
            self._send(_Kind.CANCEL, None)


class Caller:
    """The called side of one call. A `descriptor` that came with it is the handler's to close."""

    def __init__(self, send: Callable[[_Kind, Any], None], descriptor: int) -> None:
        self._send, self.descriptor = send, descriptor
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.gone: Future[None] = Future()  # Done when the call is cancelled, or its process has ended.
        self.answered = threading.Event()

    def tell(self, question: Any) -> None:
        self._send(_Kind.QUESTION, (question,))

    def ask(self, question: Any) -> Any:
        """An answer that is an error is raised."""
        if not self.gone.done():
            self.tell(question)
        if isinstance(answer := self.answers.get(), FoxfireError):
            raise answer
        return answer

    def leave(self) -> None:
        if not self.gone.done():
            self.answers.put(FoxfireError(Status.CANCELLED, "the client has left"))
            self.gone.set_result(None)


class Link:
    """Nothing that sends waits for the other side. What is unsent belongs to calls in progress, and so is bounded.

    `loss` is what calls fail with once the other process has ended. `closed` is done by then.
    """

    def __init__(self, connection: socket.socket, handlers: Handlers, loss: str) -> None:
        self._connection, self._handlers, self._loss = connection, handlers, loss
        self.closed: Future[None] = Future()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._is_open = True
        self._calls: dict[int, Call] = {}
        self._callers: dict[int, Caller] = {}
        self._outbox: queue.SimpleQueue[tuple[bytes, list[int]] | threading.Event | None] = queue.SimpleQueue()
        for work in (self._read, self._write):
            threading.Thread(target=work, name="foxfire-link", daemon=True).start()

    def start(self, method: str, *arguments: Any, descriptor: int | None = None) -> Call:
        """The other process gets a copy of `descriptor`."""
        number = next(self._numbers)
        call = Call(lambda kind, value: self._send(kind, number, value))
        with self._lock:
            if not self._is_open:
                call.outcome.set_exception(self._lost())
                return call
            self._calls[number] = call
        try:
            self._send(_Kind.CALL, number, (method, arguments), descriptor)
        except BaseException:
            self._calls.pop(number, None)
            raise
        return call

    def call(self, method: str, *arguments: Any, descriptor: int | None = None) -> Any:
        return self.start(method, *arguments, descriptor=descriptor).outcome.result()

    def finish_calls(self, deadline: float) -> None:
        """Wait until the calls that the other side has made so far are answered, and the answers have left."""
        for caller in self._callers.copy().values():
            caller.answered.wait(max(deadline - time.monotonic(), 0))
        with self._lock:
            if not self._is_open:
                return
            self._outbox.put(written := threading.Event())
        written.wait(max(deadline - time.monotonic(), 0))

    def _lost(self) -> LinkLostError:
        return LinkLostError(Status.BACKEND_UNAVAILABLE, self._loss)

    def _send(self, kind: _Kind, number: int, value: Any, descriptor: int | None = None) -> None:
        data = pickle.dumps((kind.value, number, value), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            if self._is_open:
                self._outbox.put((data, [] if descriptor is None else [os.dup(descriptor)]))

    def _write(self) -> None:
        while self._write_next():
            pass
        self._connection.close()

    def _write_next(self) -> bool:
        if (message := self._outbox.get()) is None:
            return False
        if isinstance(message, threading.Event):
            message.set()
            return True
        data, descriptors = message
        try:
            length = _LENGTH.pack(len(data))
            sent = socket.send_fds(self._connection, [length, data], descriptors)
            if sent < len(length) + len(data):
                self._connection.sendall(length[sent:])
                self._connection.sendall(memoryview(data)[max(sent - len(length), 0) :])
        except OSError:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)  # The reader sees the end.
        finally:
            for each in descriptors:
                os.close(each)
        return True

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    self._read_next()
        finally:
            with self._lock:
                self._is_open = False
                self._outbox.put(None)
            self.closed.set_result(None)
            for call in self._calls.copy().values():
                call.outcome.set_exception(self._lost())
            for caller in self._callers.copy().values():
                caller.leave()

    def _read_next(self) -> None:
        start, descriptors, *_ = socket.recv_fds(self._connection, _LENGTH.size, 1)
        (length,) = _LENGTH.unpack(start + self._receive(_LENGTH.size - len(start)))
        code, number, value = pickle.loads(self._receive(length))
        match _Kind(code):
            case _Kind.CALL:
                method, arguments = value
                self._dispatch(number, method, arguments, descriptors[0] if descriptors else -1)
            case _Kind.CANCEL if caller := self._callers.get(number):
                caller.leave()
            case _Kind.ANSWER if caller := self._callers.get(number):
                caller.answers.put(value)
            case _Kind.QUESTION:
                self._calls[number].questions.put(value)
            case _Kind.RETURN:
                self._calls.pop(number).outcome.set_result(value)
            case _Kind.RAISE:
                self._calls.pop(number).outcome.set_exception(value)

    def _receive(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._connection.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    def _dispatch(self, number: int, method: str, arguments: tuple[Any, ...], descriptor: int) -> None:
        def work() -> None:
            try:
                self._send(_Kind.RETURN, number, self._handlers[method](caller, *arguments))
            except Exception as error:
                self._send(_Kind.RAISE, number, _told(error, method))
            finally:
                self._callers.pop(number).answered.set()

        try:
            hand_over = _THREADS.claim()
        except FoxfireError as refusal:
            self._send(_Kind.RAISE, number, refusal)
            return
        caller = self._callers[number] = Caller(lambda kind, value: self._send(kind, number, value), descriptor)
        hand_over(work)


def _told(error: Exception, method: str) -> FoxfireError:
    if isinstance(error, FoxfireError):
        return error
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return FoxfireError(Status.NO_SYSTEM_RESOURCES, f"{error.filename}: {cause}" if error.filename else cause)
    log("server fault", logging.ERROR, exc_info=error, call=method)
    return FoxfireError(Status.INTERNAL_ERROR, f"{type(error).__name__} in the server; its log has the cause")
