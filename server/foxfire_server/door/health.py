"""grpc.health.v1.Health. Unlike the stock servicer, it bounds its watchers and lets them go when the server stops."""

import threading
from collections.abc import Collection
from typing import TypeAlias

from grpc_health.v1 import health_pb2

from foxfire.errors import FoxfireError, Status
from foxfire_proto.messages import parse
from foxfire_server.door.access import Right
from foxfire_server.door.grpc_port import Exchange, GrpcPort, Streaming, Unary
from foxfire_server.door.visit import Visit

MAX_WATCHERS = 1024

_Response: TypeAlias = health_pb2.HealthCheckResponse


class HealthService:
    """The server as a whole, which is the empty name, and each of `services` share one state."""

    def __init__(self, services: Collection[str]) -> None:
        self._names = {"", *services}
        self._state = _Response.NOT_SERVING
        self._watchers: dict[Exchange, str] = {}
        self._lock = threading.Lock()

    def add_to(self, port: GrpcPort) -> None:
        service = health_pb2.DESCRIPTOR.services_by_name["Health"]
        port.add(service, {"Check": Unary(Right.NONE, self._check), "Watch": Streaming(Right.NONE, self._watch)})

    def set(self, serving: bool) -> None:
        state = _Response.SERVING if serving else _Response.NOT_SERVING
        with self._lock:
            changed, self._state = state != self._state, state
            for watcher, name in self._watchers.copy().items():
                if changed and name in self._names:
                    watcher.send(self._report(name))

    def close(self) -> None:
        with self._lock:
            for watcher in self._watchers.copy():
                watcher.end()
            self._watchers.clear()

    def _report(self, name: str) -> bytes:
        return _Response(status=self._state if name in self._names else _Response.SERVICE_UNKNOWN).SerializeToString()

    def _check(self, message: bytes, _: Visit) -> bytes:
        name = parse(health_pb2.HealthCheckRequest, message).service
        if name not in self._names:
            raise FoxfireError(Status.INVALID_ID, f"there is no service {name!r}")
        return self._report(name)

    def _watch(self, watcher: Exchange) -> None:
        def forget() -> None:  # Without the lock: `send` waits for the thread that calls this.
            self._watchers.pop(watcher, None)

        name = parse(health_pb2.HealthCheckRequest, watcher.receive_only_message(is_probe=True)).service
        watcher.visit.on_leave(forget)
        with self._lock:
            if len(self._watchers) >= MAX_WATCHERS:
                message = f"the limit of {MAX_WATCHERS} health watchers is reached"
                raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message)
            self._watchers[watcher] = name
            if watcher.visit.left:
                forget()
            watcher.send(self._report(name))
