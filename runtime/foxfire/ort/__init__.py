"""ONNX Runtime's Python API, over `foxfire.Session`. See docs/migrating.md."""

import sys
import warnings
from types import ModuleType

from foxfire.ort import errors
from foxfire.ort.binding import IOBinding, OrtValue
from foxfire.ort.errors import (
    DeviceReset,
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    ModelLoaded,
    ModelRequiresCompilation,
    NoModel,
    NoSuchFile,
    NotFound,
    RuntimeException,
)
from foxfire.ort.errors import NotImplemented as NotImplemented  # Not in __all__, where it would hide Python's own.
from foxfire.ort.inference import InferenceSession
from foxfire.ort.metadata import ModelMetadata, NodeArg
from foxfire.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from foxfire.ort.providers import get_available_providers, get_device
from foxfire.stand_ins import stand_in

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelMetadata",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotFound",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

# The release whose API this follows. Libraries compare it with the least that they need.
__version__ = "1.32.0"

# Where libraries find the exceptions and classes. Each has part of the names that this module has.
_CAPI_MODULES = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
capi = ModuleType("onnxruntime.capi")
vars(capi).update(dict.fromkeys(_CAPI_MODULES, sys.modules[__name__]), __path__=[])


def install() -> None:
    """Make `import onnxruntime` give this module, in this process. Call it before importing what uses it."""
    this = sys.modules[__name__]
    modules = {"onnxruntime": this, capi.__name__: capi} | {f"{capi.__name__}.{name}": this for name in _CAPI_MODULES}
    if stand_in("onnxruntime", modules):
        message = "onnxruntime was imported before foxfire.ort.install(), and what imported it goes on using it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def get_version_string() -> str:
    return __version__


def set_seed(seed: int) -> None:
    raise errors.not_offered("set_seed", "give the model's random nodes a seed attribute")


def _ignore(*_: object, **__: object) -> None:
    """Foxfire has no telemetry, no log of its runs and no libraries to preload."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore
set_default_logger_severity = set_default_logger_verbosity = _ignore
