"""inference.GRPCInferenceService."""

from collections.abc import Callable
from typing import Any

from foxfire.errors import FoxfireError
from foxfire_proto.messages import parse
from foxfire_proto.open_inference import SERVICE, messages
from foxfire_server.door.access import Right
from foxfire_server.door.budgets import stopping
from foxfire_server.door.grpc_port import Exchange, GrpcPort, Method, Streaming, Unary
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference import grpc_codec
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.grpc_stream import InferenceStream

SERVICE_NAME: str = SERVICE.full_name

_RIGHTS = {
    **dict.fromkeys(("ServerLive", "ServerReady", "ModelReady"), Right.NONE),
    **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload", "TraceSetting", "LogSettings"), Right.LOAD),
}

# From a method's request to the fields of its response.
_SimpleCall = Callable[[Any], dict[str, Any] | None]


class InferenceService:
    def __init__(self, calls: OpenInferenceCalls) -> None:
        self._calls = calls
        self._streams: set[InferenceStream] = set()

    def add_to(self, port: GrpcPort) -> None:
        methods: dict[str, Method] = {name: _unary(name, call) for name, call in _simple_calls(self._calls).items()}
        methods["ModelInfer"] = Unary(Right.INFER, self._infer, is_quick=self._is_quick)
        methods["ModelStreamInfer"] = Streaming(Right.INFER, self._stream)
        port.add(SERVICE, methods)

    def close_streams(self) -> None:
        """An idle stream would otherwise hold a stopping server for all of its grace."""
        for stream in self._streams.copy():
            stream.close(stopping())

    def _is_quick(self, message: bytes) -> bool:
        request = parse(messages.ModelInferRequest, message)
        return self._calls.is_quick(request.model_name, request.model_version)

    def _infer(self, message: bytes, visit: Visit) -> bytes:
        request = grpc_codec.read_request(parse(messages.ModelInferRequest, message), visit)
        inference, response = self._calls.start(request, visit, wait=True), messages.ModelInferResponse()
        grpc_codec.write_response(response, request, inference.version, inference.outputs())
        return response.SerializeToString()

    def _stream(self, exchange: Exchange) -> None:
        door = self._calls.door
        exchange.visit.take_place(door.budgets.streams)
        stream = InferenceStream(self._calls, exchange, on_finished=self._streams.discard)
        self._streams.add(stream)
        try:
            if door.stopping:
                stream.close(stopping())
            stream.serve()
        except FoxfireError:
            self._streams.discard(stream)
            raise


def _unary(name: str, call: _SimpleCall) -> Unary:
    request_class, response_class = getattr(messages, f"{name}Request"), getattr(messages, f"{name}Response")

    def answer(message: bytes, visit: Visit) -> bytes:
        request = parse(request_class, message)
        if name.startswith("Model"):
            visit.model, visit.version = request.name, request.version
        else:
            visit.model = getattr(request, "model_name", "")
        return response_class(**call(request) or {}).SerializeToString()

    return Unary(_RIGHTS.get(name, Right.INFER), answer)


def _simple_calls(calls: OpenInferenceCalls) -> dict[str, _SimpleCall]:
    regions = calls.door.regions
    return {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": calls.door.ready},
        "ModelReady": lambda ask: {"ready": calls.model_ready(ask.name, ask.version)},
        "ServerMetadata": lambda _: calls.server_metadata(),
        "ModelMetadata": lambda ask: calls.model_metadata(ask.name, ask.version),
        "ModelConfig": lambda ask: {"config": calls.model_config(ask.name, ask.version)},
        "ModelStatistics": lambda ask: calls.statistics(ask.name, ask.version),
        "RepositoryIndex": lambda ask: {"models": calls.index(ask.ready)},
        "RepositoryModelLoad": lambda ask: calls.load(ask.model_name, grpc_codec.read_parameters(ask.parameters)),
        "RepositoryModelUnload": lambda ask: calls.unload(ask.model_name, grpc_codec.read_parameters(ask.parameters)),
        "SystemSharedMemoryStatus": lambda ask: {
            "regions": {each["name"]: each for each in calls.region_status(ask.name)}
        },
        "SystemSharedMemoryRegister": lambda ask: regions.register(ask.name, ask.key, ask.offset, ask.byte_size),
        "SystemSharedMemoryUnregister": lambda ask: regions.unregister(ask.name),
        "CudaSharedMemoryStatus": lambda ask: calls.check_cuda_region(ask.name),
        "CudaSharedMemoryRegister": lambda _: calls.register_cuda_region(),
        "CudaSharedMemoryUnregister": lambda _: None,
        "TraceSetting": lambda ask: _trace_settings(calls, ask),
        "LogSettings": lambda ask: _log_settings(calls, ask),
    }


def _trace_settings(calls: OpenInferenceCalls, ask: Any) -> dict[str, Any]:
    settings = calls.trace_settings(ask.model_name, {key: list(each.value) for key, each in ask.settings.items()})
    return {"settings": {key: {"value": values} for key, values in settings.items()}}


def _log_settings(calls: OpenInferenceCalls, ask: Any) -> dict[str, Any]:
    fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
    settings = calls.log_settings.exchange(grpc_codec.read_parameters(ask.settings))
    return {"settings": {key: {fields[type(value)]: value} for key, value in settings.items()}}
