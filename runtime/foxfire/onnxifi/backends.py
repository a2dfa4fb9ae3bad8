"""What ONNXIFI calls a backend: the properties that it was made with, and what it says about itself."""

import importlib.metadata
from collections.abc import Container, Mapping
from typing import Any

import onnx

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Batching, HostManager
from foxfire.limits import LIMITS
from foxfire.onnxifi.constants import BackendInfo, BackendProperty, GraphProperty, LogLevel, Optimization
from foxfire.onnxifi.handles import Resource

# The name that `get_extension_function_address` takes, and the call that it gives.
EXTENSIONS = {
    "onnxSetIOAndRunGraphFunction": "set_io_and_run",
    "onnxWaitEventForFunction": "wait_event_for",
    "onnxGetCurrentBatchSizeFunction": "get_current_batch_size",
    "onnxSetOptionFunction": "set_option",
    "onnxGetOptionFunction": "get_option",
}
_BACKEND_PROPERTIES = {BackendProperty.OPTIMIZATION: tuple(Optimization), BackendProperty.LOG_LEVEL: tuple(LogLevel)}
_GRAPH_PROPERTIES = {GraphProperty.AUTO_INSTRUMENT_NODES: (0, 1)}
_DEVICE_TYPE_CPU = 0x08
# Thread safe; symbolic batch size and tensor sizes; variable batch size and output sizes.
_CAPABILITIES = 0x01 | 0x02 | 0x04 | 0x08 | 0x10


class InitializedBackend(Resource):
    def __init__(self, properties: Mapping[int, int]) -> None:
        super().__init__()
        _check_properties("backend", properties, _BACKEND_PROPERTIES)
        target = properties.get(BackendProperty.OPTIMIZATION, Optimization.HIGH_THROUGHPUT)
        self.batching = None if target in (Optimization.LOW_LATENCY, Optimization.LOW_DELAY) else Batching()
        self.logs_loads = properties.get(BackendProperty.LOG_LEVEL, LogLevel.WARNING) <= LogLevel.INFO


def traces_every_run(graph_properties: Mapping[int, int]) -> bool:
    _check_properties("graph", graph_properties, _GRAPH_PROPERTIES)
    return bool(graph_properties.get(GraphProperty.AUTO_INSTRUMENT_NODES))


def _check_properties(kind: str, given: Mapping[int, int], known: Mapping[Any, Container[int]]) -> None:
    for key, value in given.items():
        if key not in known:
            names = ", ".join(f"{each.name} ({each.value})" for each in known)
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"there is no {kind} property {key!r}; there are {names}")
        if value not in known[key]:
            raise FoxfireError(Status.INVALID_PROPERTY, f"{value!r} is not a value of {kind} property {int(key)}")


def backend_info(host: HostManager, max_graphs: int) -> dict[int, int | str]:
    memory = sum(device.memory_bytes for device in host.devices)
    opsets = {
        "ai.onnx": onnx.defs.onnx_opset_version(),
        "ai.onnx.ml": onnx.defs.onnx_ml_opset_version(),
        "com.microsoft": 1,
        "ai.foxfire": 1,
    }
    return {
        BackendInfo.ONNXIFI_VERSION: 1 << 32,
        BackendInfo.NAME: "Foxfire",
        BackendInfo.VENDOR: "Foxfire",
        BackendInfo.VERSION: importlib.metadata.version("foxfire"),
        BackendInfo.EXTENSIONS: " ".join(["onnx_extension_function", *EXTENSIONS]),
        BackendInfo.DEVICE: " ".join(device.name for device in host.devices),
        BackendInfo.DEVICE_TYPE: _DEVICE_TYPE_CPU,
        BackendInfo.ONNX_IR_VERSION: " ".join(map(str, range(3, onnx.IR_VERSION + 1))),
        BackendInfo.OPSET_VERSION: " ".join(f"{domain}:{version}" for domain, version in opsets.items()),
        BackendInfo.CAPABILITIES: _CAPABILITIES,
        BackendInfo.INIT_PROPERTIES: sum(BackendProperty),
        BackendInfo.MEMORY_TYPES: 0,  # CPU memory and event fences are mandatory, and have no bit.
        BackendInfo.GRAPH_INIT_PROPERTIES: sum(GraphProperty),
        BackendInfo.SYNCHRONIZATION_TYPES: 0,
        BackendInfo.MEMORY_SIZE: memory,
        BackendInfo.MAX_GRAPH_SIZE: min(memory, LIMITS.max_model_bytes),
        BackendInfo.MAX_GRAPH_COUNT: max_graphs,
    }
