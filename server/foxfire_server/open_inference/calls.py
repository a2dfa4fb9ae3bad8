"""The calls of the Open Inference Protocol, whichever way they arrive.

Apart from inference, each returns the fields of its response as a dict, which serves for JSON and protobuf alike.
"""

import dataclasses
import re
from collections.abc import Mapping
from importlib.metadata import version as package_version
from typing import Any, NoReturn

from foxfire.errors import FoxfireError, Status
from foxfire.graph.loader import load
from foxfire.host.manager import HostManager
from foxfire_server.door.codes import AnsweredAsInternalError
from foxfire_server.door.entrance import Door
from foxfire_server.door.polling import step_aside
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference.diagnostics import LogSettings, TraceSettings, TraceValues
from foxfire_server.open_inference.inference import Inference
from foxfire_server.open_inference.tensors import Parameters, Request
from foxfire_server.repository import layout
from foxfire_server.repository.config import Config
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.served import ServedModel

_EXTENSIONS = (
    *("classification", "model_repository", "model_repository(unload_dependents)", "schedule_policy"),
    *("model_configuration", "binary_tensor_data", "parameters", "statistics", "sequence", "sequence(string_id)"),
    *("trace", "logging"),
)
_UPLOAD = re.compile(rf"file:({layout.VERSION.pattern})/{re.escape(layout.MODEL_FILE)}")
_MAX_FILE_NAME = 255
_SHORT_RUN_NS = 1_000_000


class OpenInferenceCalls:
    def __init__(self, door: Door, host: HostManager, repository: Repository, traces: TraceSettings) -> None:
        self.door, self.repository, self._host = door, repository, host
        self._traces, self.log_settings = traces, LogSettings()

    def start(self, request: Request, visit: Visit, *, wait: bool) -> Inference:
        """Start an inference. With `wait`, or if the model is quick, it may be computed before this returns."""
        self.door.refuse_if_stopping()
        model = self.repository.acquire(request.model, request.version)
        try:
            visit.count_in(model.statistics, model.version)
            ends_soon = self._ends_soon(model)
            if wait and not ends_soon and model.executor.is_full:
                # A thread for each refusal would leave a flooded port no time for its probes.
                inference = Inference(model, request, self.door.regions, visit, wait=False)
                if inference.run.error is None:
                    step_aside()
                return inference
            if wait and not ends_soon:  # It may have seemed quick when it was admitted, with many others.
                step_aside()
            return Inference(model, request, self.door.regions, visit, wait or ends_soon)
        finally:
            self.repository.release(model)

    def is_quick(self, name: str, version: str) -> bool:
        """Whether an inference would probably end, or be refused, before another thread could have taken it."""
        try:
            model = self.repository.find(name, version)
        except FoxfireError:
            return False
        return self._ends_soon(model) or model.executor.is_full

    def server_metadata(self) -> dict[str, Any]:
        extensions = [*_EXTENSIONS, *["system_shared_memory"] * self.door.regions.enabled]
        return {"name": "foxfire", "version": package_version("foxfire"), "extensions": extensions}

    def model_ready(self, name: str, version: str) -> bool:
        return any(version in ("", model.version) for model in self.repository.serving(name))

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        found = self.repository.find(name, version)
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
            for side in (found.signature.inputs, found.signature.outputs)
        )
        versions = [model.version for model in self.repository.serving(name) if version in ("", model.version)]
        return {
            "name": name,
            "versions": versions,
            "platform": found.config.platform or found.config.backend,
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
        self._check_control_mode()
        config, files = parameters.get("config"), {}
        if not isinstance(config, str | None):
            raise FoxfireError(Status.INVALID_VALUE, "parameter 'config' must be a string that holds JSON")
        for key, contents in parameters.items():
            if not key.startswith("file:"):
                continue
            if len(key.removeprefix("file:")) > _MAX_FILE_NAME:  # Triton's status and words, which its clients match.
                cause = f"the name of an uploaded file has more than {_MAX_FILE_NAME} characters"
                raise AnsweredAsInternalError(Status.INVALID_NAME, f"failed to poll from model repository: {cause}")
            if not self.door.settings.allow_uploads:
                raise FoxfireError(Status.PERMISSION_DENIED, "uploads are off; start the server with --allow-uploads")
            if not (match := _UPLOAD.fullmatch(key)) or not isinstance(contents, bytes):
                message = f"an upload is bytes under the name 'file:VERSION/{layout.MODEL_FILE}', got {key!r}"
                raise FoxfireError(Status.INVALID_NAME, message)
            files[int(match[1])] = contents
        try:
            self._load(name, config, files)
        except FoxfireError as error:
            raise error.within("failed to load") from None  # Triton's words, which its clients match.

    def unload(self, name: str, parameters: Parameters) -> None:
        self._check_control_mode()
        self._unload(name, with_members=parameters.get("unload_dependents") is True)

    def region_status(self, name: str) -> list[dict[str, Any]]:
        fields = ("name", "key", "offset", "byte_size")
        return [{field: getattr(region, field) for field in fields} for region in self.door.regions.status(name)]

    def check_cuda_region(self, name: str) -> None:
        """There are none, so only the status of all of them can be given."""
        if name:
            raise FoxfireError(Status.INVALID_ID, f"there is no CUDA shared memory region {name!r}")

    def register_cuda_region(self) -> NoReturn:
        raise FoxfireError(Status.UNSUPPORTED_MEMORY_TYPE, "CUDA shared memory is not supported; use the system's")

    def trace_settings(self, model: str, changes: TraceValues) -> TraceValues:
        if model:
            self.repository.find(model)
        return self._traces.exchange(model, changes)

    def check(self, model: bytes) -> dict[str, Any]:
        """The compatibility report, with statuses by name."""
        report = self._host.check(load(model, weights=False))
        return dataclasses.asdict(
            report,
            dict_factory=lambda items: {key: each.name if isinstance(each, Status) else each for key, each in items},
        )

    def _load(self, name: str, config: str | None, files: Mapping[int, bytes]) -> None:
        self.repository.load(name, config, files)

    def _unload(self, name: str, with_members: bool) -> None:
        self.repository.unload(name, with_members=with_members)

    def _ends_soon(self, model: ServedModel) -> bool:
        """Even behind other short runs.

        Were a request to take a thread because of those, the next would because of this one, and one hiccup would give
        every request a thread for as long as they come.
        """
        return model.is_quick and not self._host.scheduler.has_work_older_than(_SHORT_RUN_NS)

    def _check_control_mode(self) -> None:
        if (mode := self.door.settings.model_control_mode) in ("none", "poll"):
            message = f"explicit model load / unload is not allowed with --model-control-mode={mode}"
            raise FoxfireError(Status.PERMISSION_DENIED, message)


def _model_statistics(model: ServedModel) -> dict[str, Any]:
    memory = [{"type": "CPU", "id": 0, "byte_size": model.executor.memory_bytes}]
    return {"name": model.name, "version": model.version, **model.statistics.describe(), "memory_usage": memory}
