"""All that touches the onnxruntime package."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from foxfire.context import RunContext
from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.stand_ins import import_real

# Later IR versions add only element types, and ONNX Runtime refuses any version that is newer than itself.
_IR_VERSION = 10
_FATAL_ONLY = 4
_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")


class Runtime:
    def __init__(self, provider: str, threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read when the package is imported.
        try:
            onnxruntime = import_real("onnxruntime")
        except ImportError:
            message = "the onnxruntime backend needs the package onnxruntime: pip install onnxruntime"
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, message) from None
        available = onnxruntime.get_available_providers()
        names = [
            each
            for each in available
            if provider.lower() in (each.lower(), each.lower().removesuffix("executionprovider"))
        ]
        if not names:
            message = f"ONNX Runtime has no provider {provider!r} here; it has {', '.join(available)}"
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, message)
        self._package = onnxruntime
        self._provider = names[0]
        self._threads = threads

    def open(self, model: onnx.ModelProto, *, probe: bool = False, as_written: bool = False) -> Any:
        """A session. One that is only a `probe` starts no threads."""
        options = self._package.SessionOptions()
        options.intra_op_num_threads = 1 if probe else self._threads
        if as_written:
            options.graph_optimization_level = self._package.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.enable_cpu_mem_arena = False  # An arena would keep memory that no account shows.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, 8-bit sums would saturate.
        model.ir_version = _IR_VERSION
        try:
            data = model.SerializeToString()
        except (EncodeError, ValueError):
            raise FoxfireError(Status.NO_DEVICE_MEMORY, "a partition for ONNX Runtime must be under 2 GiB") from None
        try:
            session = self._package.InferenceSession(data, options, [self._provider], enable_fallback=False)
        except Exception as error:  # Its errors have no common base.
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, _describe(error)) from None
        if self._provider not in session.get_providers():
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"ONNX Runtime could not start {self._provider}")
        return session

    def run(self, session: Any, feed: Mapping[str, Value], outputs: Sequence[str], context: RunContext) -> list[Value]:
        options = self._package.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        context.on_cancel = lambda: setattr(options, "terminate", True)
        context.raise_if_cancelled()
        try:
            results = session.run(list(outputs), {k: v for k, v in feed.items() if v is not None}, options)
        except Exception as error:
            context.raise_if_cancelled()
            message = _describe(error)
            about_shapes = re.search("shape|dimension|broadcast|rank", message, re.IGNORECASE)
            raise FoxfireError(Status.MISMATCHING_SHAPE if about_shapes else Status.INVALID_VALUE, message) from None
        # An array that does not own its data is a view of an input, of a weight or of the runtime's own buffer.
        return [each.copy() if isinstance(each, np.ndarray) and not each.flags.owndata else each for each in results]


def _describe(error: Exception) -> str:
    return f"ONNX Runtime: {' '.join(_PREFIX.sub('', str(error)).split())[:600]}"
