"""The calls of the Open Inference Protocol, whichever way they arrive.

Apart from inference, each returns the fields of its response as a dict, which serves for JSON and protobuf alike.
"""

import dataclasses
import re
import time
from collections.abc import Callable
from importlib.metadata import version as package_version
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.graph.loader import load
from foxfire.host.manager import HostManager, Run
from foxfire.tracing import TRACEPARENT
from foxfire_server.door.access import Policy
from foxfire_server.door.budgets import Budget, stopping
from foxfire_server.door.shared_memory import Regions
from foxfire_server.metrics import Metrics
from foxfire_server.open_inference import tensors
from foxfire_server.open_inference.tensors import Output, Parameters, Request
from foxfire_server.repository import layout
from foxfire_server.repository.config import Config
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.model import ServedModel
from foxfire_server.settings import ServerSettings

# Given the way to cancel a run, arranges for it to be called if the client leaves; False if it has left already.
OnLeave = Callable[[Callable[[], None]], bool]

_EXTENSIONS = (
    *("classification", "model_repository", "model_repository(unload_dependents)", "schedule_policy"),
    *("model_configuration", "binary_tensor_data", "parameters", "statistics"),
)
_UPLOAD = re.compile(rf"file:({layout.VERSION.pattern})/{re.escape(layout.MODEL_FILE)}")
_QUICK_NS = 1_000_000


class Call:
    """One inference, from its request until `finish`."""

    __slots__ = ("_batched", "_bound_ns", "_model", "_rows", "_started_ns", "_wanted", "run", "version")

    def __init__(self, model: ServedModel, request: Request, regions: Regions, timeout: float | None) -> None:
        self._model, self.version, self._started_ns = model, model.version, time.monotonic_ns()
        signature = model.signature.for_request((each.name, each.shape) for each in request.inputs)
        self._batched, queue_options = signature.batched, model.queueing.default_options
        if parameters := request.parameters:
            if parameters.get("sequence_id"):
                raise FoxfireError(Status.UNSUPPORTED_PROPERTY, "parameter 'sequence_id': models here keep no state")
            priority, timeout_us = (tensors.whole_number(parameters, key) for key in ("priority", "timeout"))
            queue_options = model.queueing.options(priority, timeout_us)
        self._wanted = tensors.select_outputs(request.outputs, signature, regions)
        inputs = tensors.read_inputs(request.inputs, signature, regions)
        shape = request.inputs[0].shape if signature.batched and request.inputs else ()
        self._rows = shape[0] if shape else 1
        self.run: Run = model.network.prepare(
            inputs, [each.tensor.name for each in self._wanted], timeout=timeout, **queue_options
        )
        self._bound_ns = time.monotonic_ns()

    def finish(self) -> list[Output]:
        """Wait for the run and give its outputs."""
        statistics, batched = self._model.statistics, self._batched
        try:
            values = self.run.result()
            computed_ns = time.monotonic_ns()
            outputs = [tensors.write_output(each, values[each.tensor.name], batched) for each in self._wanted]
        except FoxfireError as error:
            statistics.add_failure(time.monotonic_ns() - self._started_ns)
            raise _as_triton_reports(error, self.run) from None
        now = time.monotonic_ns()
        statistics.add_success(
            self.run, self._rows, now - self._started_ns, self._bound_ns - self._started_ns, now - computed_ns
        )
        return outputs


def _as_triton_reports(error: FoxfireError, run: Run) -> FoxfireError:
    """Clients retry, and some match the text, when a request never left the queue."""
    if run.started_ns:
        return error
    if error.status is Status.NO_DEVICE_RESOURCES:
        return error.within("Exceeds maximum queue size")
    if error.status is Status.DEADLINE_EXCEEDED and "queue timeout" in error.message:
        return FoxfireError(Status.NO_DEVICE_RESOURCES, f"Request timeout expired: {error.message}")
    return error


class Core:
    """`ready` and `stopping` are set by whoever loads the models and stops the server."""

    def __init__(self, host: HostManager, repository: Repository, settings: ServerSettings) -> None:
        self.settings, self.repository, self._host = settings, repository, host
        self.policy = Policy(settings.host, settings.infer_token, settings.load_token, settings.allow_open_loading)
        self.regions = Regions(settings.allow_shared_memory)
        self.requests = Budget("max_requests", settings.max_requests)
        self.streams = Budget("max_streams", settings.max_streams)
        self.bytes = Budget("max_request_bytes", max(settings.max_request_bytes, settings.max_message_bytes))
        self.metrics = Metrics(host, repository, (self.requests, self.streams, self.bytes))
        self.ready = self.stopping = False

    def start(
        self, request: Request, timeout: float | None, on_leave: OnLeave, traceparent: str, *, wait: bool
    ) -> Call:
        """Start an inference. With `wait`, or if the model is quick, it is computed before this returns."""
        if self.stopping:
            raise stopping()
        model = self.repository.acquire(request.model, request.version)
        started_ns, outer = time.monotonic_ns(), TRACEPARENT.set(traceparent)
        try:
            call = Call(model, request, self.regions, timeout)
            if not on_leave(call.run.cancel):
                raise FoxfireError(Status.CANCELLED, "the client has left")
            try:
                if wait or (0 < model.statistics.last_compute_ns < _QUICK_NS and not model.queueing.max_delay):
                    model.network.execute(call.run)
                else:
                    model.network.start(call.run)
            except FoxfireError:
                if call.run.error is None:  # Otherwise `finish` reports it.
                    raise
            return call
        except FoxfireError:
            model.statistics.add_failure(time.monotonic_ns() - started_ns)
            raise
        finally:
            TRACEPARENT.reset(outer)
            self.repository.release(model)

    def server_metadata(self) -> dict[str, Any]:
        extensions = [*_EXTENSIONS, *["system_shared_memory"] * self.regions.enabled]
        return {"name": "foxfire", "version": package_version("foxfire"), "extensions": extensions}

    def model_ready(self, name: str, version: str) -> bool:
        return any(version in ("", model.version) for model in self.repository.serving(name))

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        signature = self.repository.find(name, version).signature
        inputs, outputs = (
            [
                {
                    "name": each.name,
                    "datatype": each.datatype,
                    "shape": [-1] if each.shape is None else list(each.shape),
                }
                for each in side.values()
                if each.datatype is not None
            ]
            for side in (signature.inputs, signature.outputs)
        )
        versions = [model.version for model in self.repository.serving(name) if version in ("", model.version)]
        return {
            "name": name,
            "versions": versions,
            "platform": "onnxruntime_onnx",
            "inputs": inputs,
            "outputs": outputs,
        }

    def model_config(self, name: str, version: str) -> Config:
        return self.repository.find(name, version).config

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        if name:
            self.repository.find(name, version)
        models = [model for model in self.repository.serving(name or None) if version in ("", model.version)]
        return {"model_stats": [_model_statistics(model) for model in models]}

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        return [entry for entry in self.repository.index() if entry["state"] == "READY" or not only_ready]

    def load(self, name: str, parameters: Parameters) -> None:
        config, files = parameters.get("config"), {}
        if not isinstance(config, str | None):
            raise FoxfireError(Status.INVALID_VALUE, "parameter 'config' must be a string that holds JSON")
        for key, contents in parameters.items():
            if not key.startswith("file:"):
                continue
            if not self.settings.allow_uploads:
                raise FoxfireError(Status.PERMISSION_DENIED, "uploads are off; start the server with --allow-uploads")
            if not (match := _UPLOAD.fullmatch(key)) or not isinstance(contents, bytes):
                message = f"an upload is bytes under the name 'file:VERSION/{layout.MODEL_FILE}', got {key!r}"
                raise FoxfireError(Status.INVALID_NAME, message)
            files[int(match[1])] = contents
        self.repository.load(name, config, files)

    def region_status(self, name: str) -> list[dict[str, Any]]:
        fields = ("name", "key", "offset", "byte_size")
        return [{field: getattr(region, field) for field in fields} for region in self.regions.status(name)]

    def check(self, model: bytes) -> dict[str, Any]:
        """The compatibility report, with statuses by name."""
        report = self._host.check(load(model, weights=False))
        return dataclasses.asdict(
            report,
            dict_factory=lambda items: {key: each.name if isinstance(each, Status) else each for key, each in items},
        )


def _model_statistics(model: ServedModel) -> dict[str, Any]:
    memory = [{"type": "CPU", "id": 0, "byte_size": model.network.report.memory_bytes}]
    return {"name": model.name, "version": model.version, **model.statistics.describe(), "memory_usage": memory}
