"""The model that Triton's Python backend runs in benchmarks/serving.py: ONNX Runtime on the file beside it."""

import json
from pathlib import Path

import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry(
            "session.intra_op.allow_spinning", config["parameters"]["spin"]["string_value"]
        )
        self._session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"), options)
        self._outputs = [each["name"] for each in config["output"]]

    def execute(self, requests: list) -> list:
        responses = []
        for request in requests:
            values = self._session.run(self._outputs, {each.name(): each.as_numpy() for each in request.inputs()})
            responses.append(backend.InferenceResponse(list(map(backend.Tensor, self._outputs, values))))
        return responses
