"""inference.GRPCInferenceService.

Handlers take and give bytes. gRPC would report a message that does not parse as a fault of the server.
"""

from collections.abc import Callable, Iterator
from typing import Any

import grpc

from foxfire.errors import FoxfireError
from foxfire_proto.open_inference import SERVICE, messages
from foxfire_server.door.budgets import stopping
from foxfire_server.door.codes import abort
from foxfire_server.open_inference import grpc_codec
from foxfire_server.open_inference.core import Core
from foxfire_server.open_inference.grpc_stream import Send, Stream

SERVICE_NAME: str = SERVICE.full_name
HEALTH_METHODS = frozenset(f"/{SERVICE_NAME}/{name}" for name in ("ServerLive", "ServerReady", "ModelReady"))
LOAD_METHODS = frozenset(f"/{SERVICE_NAME}/{name}" for name in ("RepositoryModelLoad", "RepositoryModelUnload"))

_NO_DEADLINE_SECONDS = 1e9  # gRPC reports the lack of a deadline as centuries.


class InferenceService:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._streams: set[Stream] = set()

    def add_to(self, server: grpc.Server) -> None:
        def stream(requests: Iterator[bytes], context: grpc.ServicerContext, send: Send) -> None:
            self._stream(requests, context, send)

        stream.experimental_non_blocking = True  # type: ignore[attr-defined]
        handlers = {name: self._unary(name, call) for name, call in _simple_calls(self._core).items()}
        handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(self._infer)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(stream)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    def close_streams(self) -> None:
        """An idle stream would otherwise hold a stopping server for all of its grace."""
        for stream in self._streams.copy():
            stream.close(stopping())

    def _unary(self, name: str, call: Callable[[Any], dict[str, Any] | None]) -> grpc.RpcMethodHandler:
        request_class, response_class = getattr(messages, f"{name}Request"), getattr(messages, f"{name}Response")

        def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                return response_class(**call(grpc_codec.parse(request_class, data)) or {}).SerializeToString()
            except Exception as error:
                abort(context, self._core.metrics.failure(error, name))

        return grpc.unary_unary_rpc_method_handler(handle)

    def _infer(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        core = self._core
        try:
            core.bytes.take(len(data))
            try:
                request = grpc_codec.read_request(grpc_codec.parse(messages.ModelInferRequest, data))
                seconds, parent = context.time_remaining(), dict(context.invocation_metadata()).get("traceparent", "")
                timeout = seconds if seconds < _NO_DEADLINE_SECONDS else None
                call = core.start(request, timeout, context.add_callback, parent, wait=True)
                response = messages.ModelInferResponse()
                grpc_codec.write_response(response, request, call.version, call.finish())
                return response.SerializeToString()
            finally:
                core.bytes.give_back(len(data))
        except Exception as error:
            abort(context, core.metrics.failure(error, "ModelInfer"))

    def _stream(self, requests: Iterator[bytes], context: grpc.ServicerContext, send: Send) -> None:
        try:
            self._core.streams.take()
        except FoxfireError as error:
            abort(context, self._core.metrics.failure(error, "ModelStreamInfer"))
        stream = Stream(self._core, context, send)
        self._streams.add(stream)
        try:
            if self._core.stopping:
                stream.close(stopping())
            stream.serve(requests)
        finally:
            self._streams.discard(stream)
            self._core.streams.give_back()


def _simple_calls(core: Core) -> dict[str, Callable[[Any], dict[str, Any] | None]]:
    """From each method's request to the fields of its response."""
    return {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": core.ready},
        "ModelReady": lambda ask: {"ready": core.model_ready(ask.name, ask.version)},
        "ServerMetadata": lambda _: core.server_metadata(),
        "ModelMetadata": lambda ask: core.model_metadata(ask.name, ask.version),
        "ModelConfig": lambda ask: {"config": core.model_config(ask.name, ask.version)},
        "ModelStatistics": lambda ask: core.statistics(ask.name, ask.version),
        "RepositoryIndex": lambda ask: {"models": core.index(ask.ready)},
        "RepositoryModelLoad": lambda ask: core.load(ask.model_name, grpc_codec.read_parameters(ask.parameters)),
        "RepositoryModelUnload": lambda ask: core.repository.unload(ask.model_name),
        "SystemSharedMemoryStatus": lambda ask: {
            "regions": {each["name"]: each for each in core.region_status(ask.name)}
        },
        "SystemSharedMemoryRegister": lambda ask: core.regions.register(ask.name, ask.key, ask.offset, ask.byte_size),
        "SystemSharedMemoryUnregister": lambda ask: core.regions.unregister(ask.name),
    }
