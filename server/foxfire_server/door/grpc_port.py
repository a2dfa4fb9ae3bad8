"""The gRPC port. Services add their methods, which take and give bytes, and the port sees to all that they share.

They parse messages themselves because gRPC would report one that does not parse as a fault of the server.
"""

import functools
import queue
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.descriptor import FileDescriptor

from foxfire.errors import FoxfireError, Status
from foxfire.tracing import TRACEPARENT
from foxfire_proto import STATUS_KEY, STATUS_NAME_KEY
from foxfire_server.door import listening, reflection
from foxfire_server.door.access import Right
from foxfire_server.door.codes import grpc_code, shorten
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_core import OK, Call, CallStatus, CoreServer
from foxfire_server.door.polling import Poller, step_aside
from foxfire_server.door.threads import StandingThreads, Work
from foxfire_server.door.visit import Visit

_PROBE_THREADS = 8
_PROBE_SECONDS = 5.0  # For a probe's message to follow its headers.
_HANDSHAKE_SECONDS = 10
_MAX_METADATA_BYTES = 2 * listening.MAX_HEADER_BYTES
_PENDING_CALLS = 1 << 16  # gRPC cancels calls that it has received beyond this, before we can refuse them properly.
_NO_DEADLINE_SECONDS = 1e9  # gRPC reports the lack of a deadline as centuries.
# gRPC does not tell how far a message has got, so each so many bytes of it are given the time of one stall.
_BYTES_PER_STALL = 8 << 20
_QUICK_BYTES = 64 << 10  # A longer message takes longer to read than a thread does to wake.
_NO_SUCH_METHOD = CallStatus(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")


class Exchange:
    """One call's messages, in both directions. A client that stalls in either is cut off.

    It holds its visit until the call has closed. `receive` and `send` wait, which the thread that polls must not. The
    methods that take a `then` do not wait, and have that thread call it.
    """

    def __init__(self, door: Door, call: Call, visit: Visit, poller: Poller) -> None:
        self._door, self._call, self.visit, self._poller = door, call, visit, poller
        call.on_closed = self._on_closed

    def receive(self, seconds: float | None = None) -> bytes | None:
        """The next message, or None after the last. Without `seconds` the client may be silent for ever."""
        if seconds is not None:
            self.allow(seconds)
        arrival: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call.receive(arrival.put)
        message = arrival.get()
        if seconds is not None:
            self._door.stalls.forget(self._call.cancel)
        if message is None:
            self._check_not_cancelled()
        return message

    def receive_then(self, then: Callable[[bytes | None], object]) -> None:
        """`then` gets the next message, or None after the last or if the client has left."""
        self._call.receive(then)

    def receive_only_message(self, *, is_probe: bool) -> bytes:
        largest = self._door.settings.max_message_bytes
        message = self.receive(_PROBE_SECONDS if is_probe else _transfer_seconds(self._door, largest))
        return self.take_only_message(message, is_probe=is_probe)

    def take_only_message(self, message: bytes | None, *, is_probe: bool) -> bytes:
        self._door.stalls.forget(self._call.cancel)
        if message is None:
            self._check_not_cancelled()
            raise FoxfireError(Status.INVALID_PROTOBUF, "the call has no message")
        if not is_probe:
            self.visit.hold_request(len(message))
        return message

    def begin_work(self, message: bytes) -> None:
        """Answer a message from `receive_then` on this thread, which may `step_aside`. Raises if the server is busy."""
        self._poller.begin_work(on_relief=self._call.watch)
        self.enter()
        if len(message) > _QUICK_BYTES:
            step_aside()

    def enter(self) -> None:
        """This thread works for this call from now on."""
        TRACEPARENT.set(self.visit.headers.get("traceparent", ""))
        if (seconds := self._call.deadline - time.time()) < _NO_DEADLINE_SECONDS:
            self.visit.timeout = max(seconds, 0)

    def send(self, message: bytes) -> None:
        """Blocks until the client has room for it, or has left."""
        departure: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.send_then(message, lambda: departure.put(None))
        departure.get()

    def send_then(self, message: bytes, then: Work) -> None:
        def sent() -> None:
            self._door.stalls.forget(self._call.cancel)
            then()

        self.allow(_transfer_seconds(self._door, len(message)))
        self._call.send(message, sent)

    def end(self, error: FoxfireError | None = None) -> None:
        """Only the first end counts."""
        self._call.end(OK if error is None else _status(error))

    def end_with(self, message: bytes) -> None:
        """The call's only answer."""
        self.visit.hold_answer(len(message))
        self.visit.succeed()
        self.allow(_transfer_seconds(self._door, len(message)))
        self._call.end(OK, message)

    def allow(self, seconds: float) -> None:
        """The time that the client has for its next step."""
        self._door.stalls.allow(seconds, self._call.cancel)
        if self.visit.left:  # It is too late for `_on_closed` to forget it.
            self._door.stalls.forget(self._call.cancel)

    def _check_not_cancelled(self) -> None:
        if self._call.is_cancelled:
            raise FoxfireError(Status.CANCELLED, "the client has left, or its message was too large")

    def _on_closed(self) -> None:
        """gRPC has sent the status, and so the answer before it, or the client has left."""
        try:
            self.visit.leave()
        finally:
            self._door.stalls.forget(self._call.cancel)
            self.visit.release()


class Unary(NamedTuple):
    """One message each way. A method that needs no right is a probe, answered however busy the server is.

    A short message that `is_quick` is answered on the thread that polls, and any other on a thread of its own.
    """

    right: Right
    answer: Callable[[bytes, Visit], bytes]
    is_quick: Callable[[bytes], bool] = lambda _: False


class Receiving(NamedTuple):
    """It receives its messages itself, and gives one."""

    right: Right
    answer: Callable[[Exchange], bytes]


class Streaming(NamedTuple):
    """It receives, sends and ends the call itself. It may return first, and go on from other threads."""

    right: Right
    serve: Callable[[Exchange], None]


Method: TypeAlias = Unary | Receiving | Streaming


def _parse_option(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not name.startswith("grpc.") or not value.isdecimal() or int(value) >= 2**31:
        raise FoxfireError(Status.INVALID_PROPERTY, f"--grpc-option takes grpc.NAME=NUMBER, got {text!r}")
    return name, int(value)


class GrpcPort:
    """Add the services, and then `start`."""

    def __init__(self, door: Door) -> None:
        self._door = door
        self._methods: dict[bytes, tuple[str, Method]] = {}
        self._files: list[FileDescriptor] = []
        self._probes = StandingThreads("foxfire-probes", _PROBE_THREADS)
        self._message_seconds = _transfer_seconds(door, door.settings.max_message_bytes)
        options = {
            "grpc.max_receive_message_length": door.settings.max_message_bytes,
            "grpc.max_metadata_size": _MAX_METADATA_BYTES,
            "grpc.absolute_max_metadata_size": _MAX_METADATA_BYTES,
            "grpc.so_reuseport": 0,  # Or a second server on the same port would take part of the traffic.
            "grpc.server.max_pending_requests": _PENDING_CALLS,
            "grpc.server.max_pending_requests_hard_limit": _PENDING_CALLS,
            "grpc.max_allowed_incoming_connections": listening.connection_limit(door.settings),
            "grpc.server_handshake_timeout_ms": _HANDSHAKE_SECONDS * 1000,
            "grpc.max_connection_idle_ms": listening.IDLE_SECONDS * 1000,
            # Calls of a peer that vanished without closing its connection end within 80 s.
            "grpc.keepalive_time_ms": 60_000,
            "grpc.keepalive_timeout_ms": 20_000,
            # Clients that keep idle connections alive would otherwise be cut off for it.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 5_000,
        }
        options |= map(_parse_option, door.settings.grpc_option)
        self._server = CoreServer(options, self._accept, door.threads)

    def add(self, service: Any, methods: Mapping[str, Method]) -> None:
        """`service` is the protobuf descriptor."""
        self._methods |= {f"/{service.full_name}/{name}".encode(): (name, each) for name, each in methods.items()}
        self._files.append(service.file)

    def start(self) -> str:
        """Listen, and give the address."""
        reflect = functools.partial(_reflect, reflection.Reflection(self._files))
        self.add(reflection.SERVICE, {"ServerReflectionInfo": Streaming(Right.INFER, reflect)})
        port = listening.listen_grpc(self._server, self._door.settings)
        self._server.start()
        return listening.join(self._door.settings.host, port)

    def stop(self, grace: float) -> Callable[[], object]:
        """Begin to stop. The result waits for the end."""
        return self._server.stop(grace)

    def _accept(self, call: Call) -> None:
        if (found := self._methods.get(call.method)) is None:
            return call.end(_NO_SUCH_METHOD)
        name, method = found
        visit = self._door.open_visit(name, call.metadata)
        exchange = Exchange(self._door, call, visit, self._server.poller)
        try:
            if method.right is Right.NONE:
                hand_over: Callable[[Work], None] = self._probes.submit
            else:
                self._door.admit(visit, method.right)
                if isinstance(method, Unary):  # It needs no thread until its message has come.
                    exchange.allow(self._message_seconds)
                    return call.receive(functools.partial(self._on_message, method, call, exchange))
                hand_over = self._door.threads.claim()
        except FoxfireError as refusal:
            return exchange.end(visit.fail(refusal))
        call.watch()
        visit.retain()  # If the client leaves, its place stays taken until its thread is free.
        hand_over(functools.partial(_serve, method, exchange))

    def _on_message(self, method: Unary, call: Call, exchange: Exchange, received: bytes | None) -> None:
        """Nothing watches the call yet, so it cannot have closed."""
        hand_over = None
        try:
            message = exchange.take_only_message(received, is_probe=False)
            if len(message) <= _QUICK_BYTES and method.is_quick(message):
                self._server.poller.begin_work(on_relief=call.watch)
            else:
                hand_over = self._door.threads.claim()
        except Exception as error:
            return exchange.end(exchange.visit.fail(error))
        exchange.visit.retain()
        if hand_over is None:
            _serve(method, exchange, message)
        else:
            call.watch()
            hand_over(functools.partial(_serve, method, exchange, message))


def _serve(method: Method, exchange: Exchange, message: bytes | None = None) -> None:
    """It releases the visit once. A probe comes without its `message`."""
    visit = exchange.visit
    try:
        exchange.enter()
        if isinstance(method, Streaming):
            method.serve(exchange)
        elif isinstance(method, Receiving):
            exchange.end_with(method.answer(exchange))
        else:
            message = exchange.receive_only_message(is_probe=True) if message is None else message
            exchange.end_with(method.answer(message, visit))
    except Exception as error:
        exchange.end(visit.fail(error))
    finally:
        visit.release()


def _reflect(services: reflection.Reflection, exchange: Exchange) -> None:
    for answer in services.answers(iter(exchange.receive, None)):
        exchange.send(answer)
    exchange.end()


def _transfer_seconds(door: Door, size: int) -> float:
    return door.settings.max_stall_seconds * (1 + size // _BYTES_PER_STALL)


def _status(error: FoxfireError) -> CallStatus:
    metadata = ((STATUS_KEY, str(error.status.value)), (STATUS_NAME_KEY, error.status.name))
    return CallStatus(grpc_code(error), shorten(error.message), metadata)
