"""gRPC's core, through the binding that `grpc.server` is built on. No other module knows that binding.

`grpc.server` gives each call to a second thread, which waits for the first at every message. Here nothing waits: an
operation is started from any thread, and what follows it is called by the thread that polls.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import grpc
from grpc._cython import cygrpc

from foxfire_server.door.polling import Poller
from foxfire_server.door.threads import RequestThreads, Work

_NO_FLAGS = 0


class CallStatus(NamedTuple):
    code: grpc.StatusCode = grpc.StatusCode.OK
    details: str = ""
    metadata: Sequence[tuple[str, str]] | None = None


OK = CallStatus()


class Call:
    """At most one `receive` and one `send` are under way at a time. Once the call is over, they complete at once.

    It must be ended or watched, or it never closes. `on_closed` is called when the status has been sent or the client
    has left, and no operation is under way. `deadline` is in the terms of `time.time`.
    """

    on_closed: Work | None = None
    is_cancelled = False
    _is_over = _is_watched = _has_headers = False
    _operations = 0

    def __init__(self, event: Any, forget: Callable[["Call"], None]) -> None:
        self.method: bytes = event.call_details.method
        self.deadline: float = event.call_details.deadline
        self.metadata: dict[str, str] = dict(event.invocation_metadata)
        self._core, self._forget = event.call, forget
        self._lock = threading.Lock()

    def watch(self) -> None:
        """Notice from now on if the client leaves. A call that ends at once saves an event by doing without."""
        with self._lock:
            if not self._is_watched:
                self._is_watched = True
                self._start((cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS),), self._after_watch)

    def receive(self, then: Callable[[bytes | None], object]) -> None:
        """`then` gets the next message, or None if there will be none."""
        with self._lock:
            if not self._is_over:
                done = functools.partial(self._after_receive, then)
                return self._start((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), done)
        then(None)

    def send(self, message: bytes, then: Work) -> None:
        """`then` is called when the client has had room for it, or has left."""
        with self._lock:
            if not self._is_over:
                return self._start(self._sending(message), functools.partial(self._after_send, then))
        then()

    def end(self, status: CallStatus, message: bytes | None = None) -> None:
        """Only the first status counts."""
        code, details = status.code.value[0], status.details.encode()
        with self._lock:
            if self._is_over:
                return
            operations = self._sending(message)
            operations.append(cygrpc.SendStatusFromServerOperation(status.metadata, code, details, _NO_FLAGS))
            if not self._is_watched:
                operations.append(cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS))
            self._is_over = self._is_watched = True
            self._start(operations, self._count_off)

    def cancel(self) -> None:
        if (core := self._core) is not None:
            core.cancel()

    def _sending(self, message: bytes | None) -> list[Any]:
        operations = [] if self._has_headers else [cygrpc.SendInitialMetadataOperation(None, _NO_FLAGS)]
        self._has_headers = True
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, _NO_FLAGS))
        return operations

    def _start(self, operations: Sequence[Any], done: Callable[[Any], None]) -> None:
        if error := self._core.start_server_batch(operations, done):
            raise RuntimeError(f"gRPC refused an operation with error {error}")
        self._operations += 1

    def _after_watch(self, event: Any) -> None:
        self.is_cancelled |= event.batch_operations[0].cancelled()
        self._is_over = True
        self._count_off()

    def _after_receive(self, then: Callable[[bytes | None], object], event: Any) -> None:
        message = event.batch_operations[0].message()
        with self._lock:
            # The end of the messages looks the same whether or not the client has left. Sending tells them apart.
            if is_unclear := message is None and not self._has_headers and not self._is_over:
                self._start(self._sending(None), functools.partial(self._after_send, lambda: then(None)))
        self._count_off()
        if not is_unclear:
            then(message)

    def _after_send(self, then: Work, event: Any) -> None:
        self.is_cancelled |= not event.success
        self._count_off()
        then()

    def _count_off(self, _: Any = None) -> None:
        with self._lock:
            self._operations -= 1
            if self._operations or not self._is_over:
                return
            self._core = None  # The core cannot stop while anything refers to a call.
            on_closed, self.on_closed = self.on_closed, None
        try:
            if on_closed is not None:
                on_closed()
        finally:
            self._forget(self)


class CoreServer:
    """`accept` is given each new call, on the thread that polls."""

    def __init__(self, options: Mapping[str, int], accept: Callable[[Call], None], threads: RequestThreads) -> None:
        self.poller = Poller(self._poll, threads)
        self._accept = accept
        self._queue = cygrpc.CompletionQueue()
        self._core = cygrpc.Server(tuple(options.items()), False)
        self._core.register_completion_queue(self._queue)
        self._lock = threading.Lock()
        self._calls: set[Call] = set()
        self._is_accepting = self._is_stopping = self._is_shut_down = False
        self._stopped = threading.Event()

    def add_insecure_port(self, address: str) -> int:
        return _bound(self._core.add_http2_port(address.encode()))

    def add_secure_port(self, address: str, credentials: grpc.ServerCredentials) -> int:
        return _bound(self._core.add_http2_port(address.encode(), credentials._credentials))

    def start(self) -> None:
        self._core.start()
        self._ask_for_call()
        self.poller.start()

    def stop(self, grace: float) -> Callable[[], object]:
        """Take no more calls, and cancel those that last longer than `grace`. The result waits for the end."""
        with self._lock:
            if not self._is_accepting:
                return self._stopped.wait if self._is_stopping else lambda: None
            self._is_stopping = True
            self._core.shutdown(self._queue, self._after_shutdown)
        threading.Thread(target=self._cancel_after, args=(grace,), name="foxfire-grace", daemon=True).start()
        return self._stopped.wait

    def _poll(self) -> None:
        event = self._queue.poll()
        event.tag(event)

    def _ask_for_call(self) -> None:
        with self._lock:
            self._is_accepting = not self._is_stopping
            if self._is_accepting:
                self._core.request_call(self._queue, self._queue, self._after_call)

    def _after_call(self, event: Any) -> None:
        self._ask_for_call()
        if not event.success:
            return self._finish_if_idle()
        call = Call(event, self._forget)
        self._calls.add(call)
        try:
            self._accept(call)
        except Exception:
            call.end(CallStatus(grpc.StatusCode.INTERNAL, "a fault in the server; its log has the cause"))
            raise

    def _forget(self, call: Call) -> None:
        self._calls.remove(call)
        if self._is_shut_down:
            self._finish_if_idle()

    def _cancel_after(self, grace: float) -> None:
        if not self._stopped.wait(grace):
            with self._lock:
                self._core.cancel_all_calls()

    def _after_shutdown(self, _: Any) -> None:
        self._is_shut_down = True
        self._finish_if_idle()

    def _finish_if_idle(self) -> None:
        if self._is_shut_down and not self._is_accepting and not self._calls:
            with self._lock:
                self._core.destroy()
            self.poller.stop()
            self._stopped.set()


def _bound(port: int) -> int:
    if not port:
        raise RuntimeError("the address cannot be bound")
    return port
