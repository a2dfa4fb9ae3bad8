"""grpc.health.v1.Health. Unlike the stock servicer, it bounds its watchers and lets them go when the server stops."""

import contextlib
import threading
from collections.abc import Callable, Collection
from typing import TypeAlias

import grpc
from grpc_health.v1 import health_pb2

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.codes import abort

SERVICE_NAME: str = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
METHODS = frozenset(f"/{SERVICE_NAME}/{name}" for name in ("Check", "Watch"))
MAX_WATCHERS = 1024

_Response: TypeAlias = health_pb2.HealthCheckResponse
_Send = Callable[[_Response | None], None]  # None ends the call.


class HealthService:
    """The server as a whole, which is the empty name, and each of `services` share one state."""

    def __init__(self, services: Collection[str]) -> None:
        self._names = {"", *services}
        self._state = _Response.NOT_SERVING
        self._watchers: dict[_Send, str] = {}
        self._lock = threading.Lock()

    def add_to(self, server: grpc.Server) -> None:
        def watch(request: health_pb2.HealthCheckRequest, context: grpc.ServicerContext, send: _Send) -> None:
            self._watch(request.service, context, send)

        watch.experimental_non_blocking = True  # type: ignore[attr-defined]
        codec = (health_pb2.HealthCheckRequest.FromString, _Response.SerializeToString)
        handlers = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
            "Watch": grpc.unary_stream_rpc_method_handler(watch, *codec),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    def set(self, serving: bool) -> None:
        state = _Response.SERVING if serving else _Response.NOT_SERVING
        with self._lock:
            changed, self._state = state != self._state, state
            for send, name in self._watchers.copy().items():
                if changed and name in self._names:
                    send(_Response(status=state))

    def close(self) -> None:
        with self._lock:
            for send in self._watchers.copy():
                send(None)
            self._watchers.clear()

    def _check(self, request: health_pb2.HealthCheckRequest, context: grpc.ServicerContext) -> _Response:
        if request.service not in self._names:
            abort(context, FoxfireError(Status.INVALID_ID, f"there is no service {request.service!r}"))
        return _Response(status=self._state)

    def _watch(self, name: str, context: grpc.ServicerContext, send: _Send) -> None:
        def forget() -> None:  # Without the lock: `send` waits for the thread that calls this.
            with contextlib.suppress(KeyError):
                del self._watchers[send]

        with self._lock:
            if len(self._watchers) >= MAX_WATCHERS:
                message = f"the limit of {MAX_WATCHERS} health watchers is reached"
                abort(context, FoxfireError(Status.NO_SYSTEM_RESOURCES, message))
            self._watchers[send] = name
            if not context.add_callback(forget):
                forget()
            send(_Response(status=self._state if name in self._names else _Response.SERVICE_UNKNOWN))
