"""What a model.py imports as `triton_python_backend_utils`. Its names and their meanings are Triton's."""

import asyncio
import enum
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 1

# In the order of Triton's numbers for them, which start at 1.
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    **{"TYPE_BOOL": bool, "TYPE_UINT8": np.uint8, "TYPE_UINT16": np.uint16, "TYPE_UINT32": np.uint32},
    **{"TYPE_UINT64": np.uint64, "TYPE_INT8": np.int8, "TYPE_INT16": np.int16, "TYPE_INT32": np.int32},
    **{"TYPE_INT64": np.int64, "TYPE_FP16": np.float16, "TYPE_FP32": np.float32, "TYPE_FP64": np.float64},
    "TYPE_STRING": np.object_,
}
_NUMBERED_TYPES = dict(enumerate(TRITON_STRING_TO_NUMPY.values(), 1))


class Server(Protocol):
    """The way out of this process."""

    model_dir: str
    cancelled: set[int]

    def log(self, level: str, message: str) -> None: ...

    def ask(self, question: str, **arguments: Any) -> Any: ...


server = cast(Server, None)  # The worker sets it before the model is imported.


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = "UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG"
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS", "CANCELLED"

    def __init__(self, message: str, code: str = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> str:
        return self._code


def _text(name: object) -> str:
    """A name is often read from a tensor, and so is bytes."""
    return name.decode() if isinstance(name, bytes) else str(name)


def as_bytes(array: Any) -> Any:
    """An array in which each string, and any other object, has become bytes. One of numbers stays as it is."""
    if array.dtype.kind not in "OSUT":
        return array
    items = [bytes(item) if isinstance(item, bytes) else str(item).encode() for item in array.ravel().tolist()]
    return np.array(items, object).reshape(array.shape)


class _Capsule:
    """NumPy takes a DLPack capsule only from an object that offers it."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule


class Tensor:
    def __init__(self, name: str, array: Any) -> None:
        if not isinstance(array, np.ndarray | np.generic):
            raise TritonModelException(f"tensor {name!r} needs a NumPy array, got {type(array).__name__}")
        self._name = _text(name)
        self._array: Any = np.asarray(array)

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        source: Any = tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor)
        return Tensor(name, np.from_dlpack(source))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Any:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


def arrays_of(tensors: Iterable[Tensor]) -> dict[str, Any]:
    return {tensor.name(): as_bytes(tensor.as_numpy()) for tensor in tensors}


def tensors_of(arrays: Mapping[str, Any]) -> list[Tensor]:
    """A model may write to what it is given."""
    return [Tensor(name, np.require(as_bytes(array), requirements="W")) for name, array in arrays.items()]


class InferenceResponse:
    def __init__(self, output_tensors: Iterable[Tensor] | None = None, error: TritonError | str | None = None) -> None:
        self._tensors = list(output_tensors or ())
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class InferenceResponseSender:
    """For an `execute` that returns None. No model is decoupled, so it takes one response."""

    def __init__(self, request: "InferenceRequest") -> None:
        self.response: InferenceResponse | None = None
        self.finished = threading.Event()
        self.is_cancelled = request.is_cancelled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if response is not None:
            if self.response is not None:
                raise TritonModelException("a request has one response, since decoupled models are not supported")
            self.response = response
        if flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL:
            self.finished.set()


class PreferredMemory:
    """Every tensor is in the host's memory, whatever is preferred."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None: ...


class InferenceRequest:
    """A request that the model is given, which has a `key`, or one that it makes of another model."""

    key = 0
    sender: InferenceResponseSender | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: object = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._id, self._correlation_id, self._flags, self._timeout = request_id, correlation_id, flags, timeout
        self._inputs, self._outputs = list(inputs), list(map(_text, requested_output_names))
        self._model, self._version = _text(model_name), int(model_version)
        self._parameters = dict(parameters or {})

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def trace(self) -> None:
        """A request that the model makes joins the trace by itself."""

    def is_cancelled(self) -> bool:
        return self.key in server.cancelled

    def get_response_sender(self) -> InferenceResponseSender:
        self.sender = self.sender or InferenceResponseSender(self)
        return self.sender

    def exec(self, decoupled: bool = False) -> InferenceResponse:
        if decoupled:
            raise TritonModelException("decoupled models are not supported")
        id = self._correlation_id
        outputs, error = server.ask(
            "infer",
            model=self._model,
            version="" if self._version < 0 else str(self._version),
            inputs=arrays_of(self._inputs),
            outputs=self._outputs,
            request_id=_text(self._id),
            correlation_id=_text(id) if isinstance(id, str | bytes) else int(id),
            flags=int(self._flags),
            timeout=int(self._timeout),
            parameters=self._parameters,
        )
        return InferenceResponse(tensors_of(outputs), error and TritonError(*error))

    async def async_exec(self, decoupled: bool = False) -> InferenceResponse:
        return await asyncio.to_thread(self.exec, decoupled)


class LogLevel(enum.Enum):
    INFO, WARNING, ERROR, VERBOSE = "INFO", "WARNING", "ERROR", "DEBUG"


class Logger:
    INFO, WARNING, ERROR, VERBOSE = LogLevel.INFO, LogLevel.WARNING, LogLevel.ERROR, LogLevel.VERBOSE

    @staticmethod
    def log(message: str, level: LogLevel = LogLevel.INFO) -> None:
        server.log(level.value, str(message))

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, LogLevel.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, LogLevel.VERBOSE)


class ModelConfig:
    """What `auto_complete_config` is given. It may add to config.pbtxt, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        stated = self._config.get("max_batch_size", 0)
        if stated > max_batch_size:
            raise ValueError(f"max_batch_size is {stated} in the configuration, and the model allows {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("the configuration has sequence_batching, so it cannot have dynamic_batching")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        self._config["model_transaction_policy"] = dict(transaction_policy_dict)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output)

    def _add(self, side: str, tensor: Mapping[str, Any]) -> None:
        stated = _entry(self._config, side, tensor["name"])
        if stated is None:
            self._config[side].append(dict(tensor))
            return
        for key in ("data_type", "dims"):
            if stated[key] not in ("TYPE_INVALID", [], tensor[key]):
                raise ValueError(f"{side} {tensor['name']!r} has another {key} in the configuration: {stated[key]}")
        stated.update(tensor)


def _entry(config: Mapping[str, Any], side: str, name: str) -> dict[str, Any] | None:
    return next((entry for entry in config.get(side, ()) if entry["name"] == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _entry(model_config, "input", name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _entry(model_config, "output", name)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((each for each in inference_request.inputs() if each.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _NUMBERED_TYPES.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(object) if np.dtype(data_type).kind in "SU" else np.dtype(data_type)
    return next((number for number, each in _NUMBERED_TYPES.items() if dtype == each), None)


def get_model_dir() -> str:
    return server.model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(server.ask("ready", model=_text(model_name), version=_text(model_version)))


def __getattr__(name: str) -> Any:
    raise AttributeError(f"Foxfire's triton_python_backend_utils has no {name!r}")
