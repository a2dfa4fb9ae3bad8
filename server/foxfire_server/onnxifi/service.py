"""Puts the ONNXIFI calls on the gRPC port, expires what absent clients leave, and stops in order."""

import threading
import time
from typing import Any

from foxfire.host.manager import HostManager
from foxfire.onnxifi.graphs import RunEvent
from foxfire.onnxifi.handles import HandleLimits
from foxfire.onnxifi.library import Library
from foxfire.onnxifi.options import Options
from foxfire_proto.messages import SERVICE, parse, pb
from foxfire_server.door.access import Right
from foxfire_server.door.budgets import stopping
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_port import Exchange, GrpcPort, Method, Receiving, Unary
from foxfire_server.door.visit import Visit
from foxfire_server.onnxifi.calls import OnnxifiCalls
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.onnxifi.uploads import Uploads
from foxfire_server.repository.manager import Repository

SERVICE_NAME: str = SERVICE.full_name

_LOADING = frozenset(["InitGraph", "GetBackendCompatibility", "SetOption"])
_NEW_WORK = frozenset(["Run", "SetIOAndRun", "RunGraph", "InitGraph", "InitSequence", "InitEvent"])
_COLLECT_SECONDS = 1.0  # How long a stopping server gives clients to ask for results that are ready.


def is_stateless(method: str, message: bytes) -> bool:
    """Whether the call needs no handle and no option, but only a served model."""
    if method not in ("Run", "GetGraphInfo"):
        return False
    request = parse(getattr(pb, f"{method}Request"), message)
    has_state = method == "Run" and (request.options.sequence or request.options.trace)
    return request.WhichOneof("target") == "model" and not has_state


class OnnxifiService:
    """Make it before any model is loaded."""

    def __init__(self, door: Door, host: HostManager, repository: Repository, settings: OnnxifiSettings) -> None:
        bounds = HandleLimits(
            settings.max_graphs, settings.max_events, settings.max_held_bytes, settings.handle_seconds
        )
        self._settings = settings
        self._library = Library(Options(host), bounds, lends=True)
        self._door = door
        self._calls = OnnxifiCalls(self._library, settings, repository, door.regions)
        self._uploads = Uploads(settings)
        self._closed = threading.Event()
        host.load_observers.append(self._library.note_served)
        threading.Thread(target=self._expire, name="foxfire-expiry", daemon=True).start()

    def add_to(self, port: GrpcPort) -> None:
        port.add(SERVICE, {each.name: self._method(each) for each in SERVICE.methods})

    def drain(self, seconds: float) -> None:
        """Once the door is stopping, and before gRPC stops: let clients collect the runs that were accepted."""
        deadline = time.monotonic() + seconds
        events = self._library.events.values()
        for event in events:
            if not isinstance(event, RunEvent):
                event.cancel(stopping())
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
                resource.abandon(stopping())

    def _method(self, descriptor: Any) -> Method:
        name = descriptor.name
        call, request_class = getattr(self._calls, name), getattr(pb, descriptor.input_type.name)

        def answer(message: bytes, visit: Visit) -> bytes:
            if name in _NEW_WORK:
                self._door.refuse_if_stopping()
            response = call(parse(request_class, message), visit)
            return b"" if response is None else response.SerializeToString()

        def answer_upload(exchange: Exchange) -> bytes:
            if name in _NEW_WORK:
                self._door.refuse_if_stopping()
            with self._uploads.receive(exchange) as upload:
                return call(upload, exchange.visit).SerializeToString()

        right = Right.LOAD if name in _LOADING else Right.INFER
        return Receiving(right, answer_upload) if descriptor.client_streaming else Unary(right, answer)

    def _expire(self) -> None:
        while not self._closed.wait(min(self._settings.handle_seconds, 20) / 4):
            for table in self._library.tables:
                table.expire()
