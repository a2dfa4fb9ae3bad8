"""Puts the ONNXIFI calls on a gRPC server, expires what absent clients leave, and stops in order.

Handlers take and give bytes. gRPC would report a message that does not parse as a fault of the server.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager
from foxfire.onnxifi.graphs import RunEvent
from foxfire.onnxifi.handles import Bounds
from foxfire.onnxifi.library import Library
from foxfire.onnxifi.options import Options
from foxfire.tracing import TRACEPARENT
from foxfire_proto.messages import SERVICE, parse, pb
from foxfire_server.door.budgets import Budget
from foxfire_server.door.codes import abort
from foxfire_server.door.shared_memory import Regions
from foxfire_server.onnxifi.calls import Calls, Context, Served
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.onnxifi.uploads import Uploads

SERVICE_NAME: str = SERVICE.full_name
LOAD_METHODS = frozenset(f"/{SERVICE_NAME}/{name}" for name in ("InitGraph", "GetBackendCompatibility", "SetOption"))

_RUNS = frozenset(["Run", "SetIOAndRun", "RunGraph"])
_NEW_WORK = _RUNS | {"InitGraph", "InitEvent"}
_COLLECT_SECONDS = 1.0  # How long a stopping server gives clients to ask for results that are ready.


class OnnxifiService:
    """Make it before any model is loaded. `failure` counts and logs an error, and gives what the client is told."""

    def __init__(
        self,
        host: HostManager,
        settings: OnnxifiSettings,
        *,
        served: Served,
        regions: Regions,
        failure: Callable[[Exception, str], FoxfireError],
        request_bytes: Budget,
    ) -> None:
        bounds = Bounds(settings.max_graphs, settings.max_events, settings.max_held_bytes, settings.handle_seconds)
        self._settings = settings
        self._library = Library(Options(host), bounds, lends=True)
        self._calls = Calls(self._library, settings, served, regions)
        self._uploads = Uploads(settings.max_uploads)
        self._failure = failure
        self._request_bytes = request_bytes
        self._stopping = False
        self._closed = threading.Event()
        host.load_observers.append(self._library.note_served)
        threading.Thread(target=self._expire, name="foxfire-expiry", daemon=True).start()

    def add_to(self, server: grpc.Server) -> None:
        handlers = {
            each.name: self._stream(each) if each.client_streaming else self._unary(each) for each in SERVICE.methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    def drain(self, seconds: float) -> None:
        """Before gRPC stops: refuse new work, and let clients collect the runs that were accepted."""
        self._stopping, deadline = True, time.monotonic() + seconds
        events = self._library.events.values()
        for event in events:
            if not isinstance(event, RunEvent):
                event.cancel(_stopping())
        for event in events:
            event.wait(max(deadline - time.monotonic(), 0))
        deadline = min(deadline, time.monotonic() + _COLLECT_SECONDS)
        while time.monotonic() < deadline and any(
            isinstance(event, RunEvent) and not event.collected for event in self._library.events.values()
        ):
            time.sleep(0.01)

    def close(self) -> None:
        """After gRPC has stopped: cancel the runs whose results nobody can read any more."""
        self._closed.set()
        for table in self._library.tables:
            for resource in table.values():
                resource.abandon(_stopping())

    def _unary(self, method: Any) -> grpc.RpcMethodHandler:
        name, call, request_class = method.name, getattr(self._calls, method.name), getattr(pb, method.input_type.name)

        def handle(data: bytes, context: Context) -> bytes:
            with self._answering(name, context):
                self._request_bytes.take(len(data) if name in _RUNS else 0)
                try:
                    response = call(parse(request_class, data), context)
                    return b"" if response is None else response.SerializeToString()
                finally:
                    self._request_bytes.give_back(len(data) if name in _RUNS else 0)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _stream(self, method: Any) -> grpc.RpcMethodHandler:
        def handle(parts: Iterator[bytes], context: Context) -> bytes:
            with self._answering(method.name, context), self._uploads.receive(parts, context) as upload:
                return getattr(self._calls, method.name)(upload, context).SerializeToString()

        return grpc.stream_unary_rpc_method_handler(handle)

    @contextmanager
    def _answering(self, name: str, context: Context) -> Iterator[None]:
        token = TRACEPARENT.set(
            next((value for key, value in context.invocation_metadata() if key == "traceparent"), "")
        )
        try:
            if self._stopping and name in _NEW_WORK:
                raise _stopping()
            yield
        except Exception as error:
            abort(context, self._failure(error, name))
        finally:
            TRACEPARENT.reset(token)

    def _expire(self) -> None:
        settings = self._settings
        while not self._closed.wait(min(settings.handle_seconds, settings.max_wait_seconds, 20) / 4):
            for table in self._library.tables:
                table.expire()
            self._uploads.cancel_stalled(settings.max_wait_seconds)


def _stopping() -> FoxfireError:
    return FoxfireError(Status.BACKEND_UNAVAILABLE, "the server is stopping")
