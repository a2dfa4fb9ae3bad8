"""A request for a model, ready to be pasted into a shell."""

import json
import math
import shlex
from typing import Any
from urllib.parse import quote

from foxfire.errors import FoxfireError
from foxfire_server.repository.served import ServedModel
from foxfire_server.repository.signature import Tensor

_MAX_WRITTEN_OUT = 64
_FILLERS = {"BOOL": False, "BYTES": "text"}
# By the task, which is also the end of its route.
_TEXT_FIELDS: dict[str, dict[str, Any]] = {
    "completions": {"prompt": "Once upon a time"},
    "embeddings": {"input": "Hello"},
    "rerank": {"query": "What glows?", "documents": ["Some fungi", "A stone"]},
}
# Writes out the data of inputs that are too long to show.
_FILL = """import json, math
request = json.loads(%r)
for each in request["inputs"]: each["data"] *= math.prod(each["shape"])
print(json.dumps(request))"""


def example_request(model: ServedModel, origin: str) -> str:
    if model.text is None or isinstance(task := model.text.task, FoxfireError):
        return _tensor_request(model, origin)
    return _curl(shlex.quote(f"{origin}/v1/{task.task}"), {"model": model.name, **_TEXT_FIELDS[task.task]})


def _tensor_request(model: ServedModel, origin: str) -> str:
    """Every free dimension is 1, and every number 0."""
    inputs = [_example_input(each) for each in model.signature.inputs.values() if each.required and each.datatype]
    request: dict[str, Any] = {"inputs": inputs}
    if model.config.HasField("sequence_batching"):
        request["parameters"] = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    url = shlex.quote(f"{origin}/v2/models/{quote(model.name, safe='')}/versions/{model.version}/infer")
    if sum(math.prod(each["shape"]) for each in inputs) > _MAX_WRITTEN_OUT:
        program = _FILL % json.dumps(request)
        return f'python3 - <<"END" | curl {url} --data-binary @-\n{program}\nEND'
    for each in inputs:
        each["data"] *= math.prod(each["shape"])
    return _curl(url, request)


def _curl(url: str, request: dict[str, Any]) -> str:
    return f"curl {url} \\\n  --data-binary {shlex.quote(json.dumps(request))}"


def _example_input(tensor: Tensor) -> dict[str, Any]:
    shape = [1] if tensor.shape is None else [1 if dim < 0 else dim for dim in tensor.shape]
    filler = _FILLERS.get(str(tensor.datatype), 0)
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape, "data": [filler]}
