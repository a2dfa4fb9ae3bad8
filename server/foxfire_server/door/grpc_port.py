"""The gRPC port. Services add their methods, which take and give bytes, and the port sees to all that they share.

They parse messages themselves because gRPC would report one that does not parse as a fault of the server.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn, TypeAlias

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from grpc_reflection.v1alpha import reflection, reflection_pb2

from foxfire.errors import FoxfireError, Status
from foxfire.tracing import TRACEPARENT
from foxfire_proto import STATUS_KEY, STATUS_NAME_KEY
from foxfire_server.door import listening
from foxfire_server.door.access import Right
from foxfire_server.door.codes import grpc_code, shorten
from foxfire_server.door.entrance import Door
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

_VISIT = contextvars.ContextVar[Visit]("visit")  # gRPC runs a call's interceptor and its handler in one context.

_Handler: TypeAlias = grpc.RpcMethodHandler
_Send: TypeAlias = Callable[[bytes | None], None]  # None ends the call.


class Exchange:
    """One call's messages, in both directions. A client that stalls in either is cut off."""

    def __init__(self, door: Door, messages: Iterator[bytes], context: grpc.ServicerContext, send: _Send | None):
        self._door, self._messages, self._context, self._send = door, messages, context, send
        self._ending = threading.Lock()
        self.visit = visit = _VISIT.get()
        TRACEPARENT.set(visit.headers.get("traceparent", ""))
        if (seconds := context.time_remaining()) < _NO_DEADLINE_SECONDS:
            visit.timeout = seconds
        visit.retain()
        if not context.add_callback(self._on_closed):
            self._on_closed()

    def receive(self, seconds: float | None = None) -> bytes | None:
        """The next message, or None after the last. Without `seconds` the client may be silent for ever."""
        if seconds is not None:
            self._door.stalls.allow(seconds, self._context.cancel)
        try:
            return next(self._messages, None)
        except grpc.RpcError:
            raise FoxfireError(Status.CANCELLED, "the client has left, or its message was too large") from None
        finally:
            if seconds is not None:
                self._door.stalls.forget(self._context.cancel)

    def receive_only_message(self, *, is_probe: bool) -> bytes:
        largest = self._door.settings.max_message_bytes
        message = self.receive(_PROBE_SECONDS if is_probe else _transfer_seconds(self._door, largest))
        if message is None:
            raise FoxfireError(Status.INVALID_PROTOBUF, "the call has no message")
        if not is_probe:
            self.visit.hold_request(len(message))
        return message

    def send(self, message: bytes) -> None:
        """Blocks until the client has room for it, or has left."""
        assert self._send is not None
        self.await_reading(len(message))
        self._send(message)
        self._door.stalls.forget(self._context.cancel)

    def end(self, error: FoxfireError | None = None) -> None:
        """Only the first call counts: a second status would keep gRPC from ever finishing the call."""
        assert self._send is not None
        if not self._ending.acquire(blocking=False):
            return
        if error is not None:
            _set_status(self._context, error)
        self._send(None)

    def await_reading(self, size: int) -> None:
        self._door.stalls.allow(_transfer_seconds(self._door, size), self._context.cancel)
        if self.visit.left:  # It is too late for `_on_closed` to forget it.
            self._door.stalls.forget(self._context.cancel)

    def _on_closed(self) -> None:
        """gRPC has sent the status, and so the answer before it, or the client has left."""
        try:
            self.visit.leave()
        finally:
            self._door.stalls.forget(self._context.cancel)
            self.visit.release()


class Unary(NamedTuple):
    """One message each way. A method that needs no right is a probe, answered however busy the server is."""

    right: Right
    answer: Callable[[bytes, Visit], bytes]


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
        self._rights: dict[str, Right] = {}
        self._files: list[FileDescriptor] = []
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
        gate = _Gate(door, self._rights)
        self._server = grpc.server(gate, interceptors=[gate], options=list(options.items()))

    def add(self, service: Any, methods: Mapping[str, Method]) -> None:
        """`service` is the protobuf descriptor."""
        handlers = {name: self._handler(method) for name, method in methods.items()}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
        self._rights.update({f"/{service.full_name}/{name}": method.right for name, method in methods.items()})
        self._files.append(service.file)

    def start(self) -> str:
        """Listen, and give the address."""
        _add_reflection(self._server, self._files)
        port = listening.listen_grpc(self._server, self._door.settings)
        self._server.start()
        return listening.join(self._door.settings.host, port)

    def stop(self, grace: float) -> Callable[[], object]:
        """Begin to stop. The result waits for the end."""
        return self._server.stop(grace).wait

    def _handler(self, method: Method) -> _Handler:
        """To gRPC every request is a stream, so that the wait for its message is ours to bound."""
        if isinstance(method, Streaming):
            serve = functools.partial(self._serve_stream, method.serve)
            serve.experimental_non_blocking = True  # type: ignore[attr-defined]
            return grpc.stream_stream_rpc_method_handler(serve)
        answer = method.answer if isinstance(method, Receiving) else functools.partial(_answer_unary, method)
        return grpc.stream_unary_rpc_method_handler(functools.partial(self._answer, answer))

    def _answer(
        self, answer: Callable[[Exchange], bytes], messages: Iterator[bytes], context: grpc.ServicerContext
    ) -> bytes:
        exchange = Exchange(self._door, messages, context, None)
        try:
            message = answer(exchange)
            exchange.visit.hold_answer(len(message))
        except Exception as error:
            _abort(context, exchange.visit.fail(error))
        exchange.visit.succeed()
        exchange.await_reading(len(message))
        return message

    def _serve_stream(
        self, serve: Callable[[Exchange], None], messages: Iterator[bytes], context: grpc.ServicerContext, send: _Send
    ) -> None:
        exchange = Exchange(self._door, messages, context, send)
        try:
            serve(exchange)
        except Exception as error:
            exchange.end(exchange.visit.fail(error))


class _Gate(grpc.ServerInterceptor):
    """gRPC's interceptor and its executor. Its one serving thread calls first the one and then the other for each call.

    An exception from `submit` would end that thread, so the call's thread is found while it can still be refused.
    """

    def __init__(self, door: Door, rights: Mapping[str, Right]) -> None:
        self._door, self._rights = door, rights
        self._probes = StandingThreads("foxfire-probes", _PROBE_THREADS)
        self._refusals = StandingThreads("foxfire-refusals", 1)
        self._next: tuple[Callable[[Work], None], Visit]
        self._submitted: Future[None] = Future()  # gRPC wants one only to count calls, for a limit that is not set.
        self._submitted.set_result(None)

    def intercept_service(self, continuation: Callable[[Any], _Handler | None], details: Any) -> _Handler | None:
        if (handler := continuation(details)) is None:
            return None
        visit = self._door.open_visit(details.method.rpartition("/")[2], dict(details.invocation_metadata))
        _VISIT.set(visit)
        right = self._rights.get(details.method, Right.INFER)
        if right is Right.NONE:
            self._next = (self._probes.submit, visit)
            return handler
        try:
            self._door.admit(visit, right)
            self._next = (self._door.threads.claim(), visit)
        except FoxfireError as error:
            refusal = error.with_traceback(None)
            self._next = (self._refusals.submit, visit)
            return grpc.stream_unary_rpc_method_handler(lambda _, context: _abort(context, visit.fail(refusal)))
        return handler

    def submit(self, call: Callable[..., object], /, *arguments: object) -> Future[None]:
        hand_over, visit = self._next

        def work() -> None:
            try:
                call(*arguments)
            finally:
                visit.release()

        hand_over(work)
        return self._submitted


def _answer_unary(method: Unary, exchange: Exchange) -> bytes:
    return method.answer(exchange.receive_only_message(is_probe=method.right is Right.NONE), exchange.visit)


def _transfer_seconds(door: Door, size: int) -> float:
    return door.settings.max_stall_seconds * (1 + size // _BYTES_PER_STALL)


def _set_status(context: grpc.ServicerContext, error: FoxfireError) -> None:
    context.set_trailing_metadata(((STATUS_KEY, str(error.status.value)), (STATUS_NAME_KEY, error.status.name)))
    context.set_code(grpc_code(error))
    context.set_details(shorten(error.message))


def _abort(context: grpc.ServicerContext, error: FoxfireError) -> NoReturn:
    _set_status(context, error)
    context.abort(context.code(), context.details())
    raise AssertionError("abort() always raises")


def _add_reflection(server: grpc.Server, files: Iterable[FileDescriptor]) -> None:
    """Describe the services of `files`, which come from different descriptor pools."""
    pool, services = descriptor_pool.DescriptorPool(), []

    def add(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add(dependency)
        pool.AddSerializedFile(file.serialized_pb)

    for file in (*files, reflection_pb2.DESCRIPTOR):
        add(file)
        services += [service.full_name for service in file.services_by_name.values()]
    reflection.enable_server_reflection(services, server, pool)
