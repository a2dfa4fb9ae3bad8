"""An OpenAPI description of the routes that a port serves. Paths, methods and rights are read from the routes."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any, NamedTuple

from foxfire_server.door.access import Right
from foxfire_server.door.http.routes import Route
from foxfire_server.door.metrics import CONTENT_TYPE
from foxfire_server.status.schemas import OBJECT, SCHEMAS, Schema, listed, named

# A body's schema, by its media type.
Content = dict[str, Schema]


class _Meaning(NamedTuple):
    summary: str
    answer: Content
    body: Content | None = None


def _json(schema: str | Schema = OBJECT) -> Content:
    return {"application/json": named(schema) if isinstance(schema, str) else schema}


_BYTES: Content = {"application/octet-stream": {}}
_EVENTS: Content = {"text/event-stream": {}}
# A route that names a version or a region means what it does without that.
_OPTIONAL_PARTS = re.compile(r"/versions/\{version\}|/region/\{region\}|(?<=.)/$")
_MEANINGS = {
    "GET /": _Meaning("The status page", {"text/html": {}}),
    "GET /status/traces/{number}": _Meaning("The trace of a request on the status page, in Chrome's format", _json()),
    "GET /openapi.json": _Meaning("This description", _json()),
    "GET /metrics": _Meaning("Prometheus metrics", {CONTENT_TYPE.partition(";")[0]: {}}),
    "GET /v2": _Meaning("The server's name, version and extensions", _json("Server")),
    "GET /v2/health/live": _Meaning("Whether the server answers", _json("Live")),
    "GET /v2/health/ready": _Meaning("Whether its models are served; 503 if not", _json("Ready")),
    "GET /v2/models/stats": _Meaning("Every model's statistics", _json("Statistics")),
    "GET /v2/models/{model}": _Meaning("A model's inputs and outputs", _json("Model")),
    "GET /v2/models/{model}/ready": _Meaning("Whether a model is served; 503 if not", _json("Ready")),
    "GET /v2/models/{model}/config": _Meaning("A model's completed configuration", _json()),
    "GET /v2/models/{model}/stats": _Meaning("A model's statistics", _json("Statistics")),
    "POST /v2/models/{model}/infer": _Meaning(
        "Run a model. Binary tensors follow the JSON, whose length is then in Inference-Header-Content-Length",
        _json("InferenceResponse") | _BYTES,
        _json("InferenceRequest") | _BYTES,
    ),
    "POST /v2/repository/index": _Meaning("Each model's state", _json("Index"), _json("IndexRequest")),
    "POST /v2/repository/models/{model}/load": _Meaning("Load or reload a model", _json(), _json("Parameters")),
    "POST /v2/repository/models/{model}/unload": _Meaning("Unload a model", _json(), _json("Parameters")),
    "POST /v2/systemsharedmemory/register": _Meaning("Register shared memory", _json(), _json("Registration")),
    "GET /v2/systemsharedmemory/status": _Meaning("The registered shared memory", _json("Regions")),
    "POST /v2/systemsharedmemory/unregister": _Meaning("Unregister shared memory", _json()),
    "POST /v2/cudasharedmemory/register": _Meaning("Always refused", _json(), _json()),
    "GET /v2/cudasharedmemory/status": _Meaning("The registered CUDA memory, which is none", _json(listed(OBJECT))),
    "POST /v2/cudasharedmemory/unregister": _Meaning("Does nothing", _json()),
    "GET /v2/trace/setting": _Meaning("Which runs are traced", _json()),
    "POST /v2/trace/setting": _Meaning("Change which runs are traced", _json(), _json()),
    "GET /v2/models/{model}/trace/setting": _Meaning("Which of a model's runs are traced", _json()),
    "POST /v2/models/{model}/trace/setting": _Meaning("Change which of a model's runs are traced", _json(), _json()),
    "GET /v2/logging": _Meaning("What is logged", _json()),
    "POST /v2/logging": _Meaning("Change what is logged", _json(), _json()),
    "POST /v2/foxfire/check": _Meaning("How and where each node of an ONNX file would run", _json("Report"), _BYTES),
    "GET /v1/models": _Meaning("The text models", _json("TextModels")),
    "GET /v1/models/{model}": _Meaning("One text model", _json("TextModel")),
    "POST /v1/embeddings": _Meaning("Embed texts", _json("Embeddings"), _json("EmbeddingsRequest")),
    "POST /v1/rerank": _Meaning("Order documents by their relevance", _json("Ranking"), _json("RerankRequest")),
    "POST /v1/completions": _Meaning("Continue a text", _json("Completion") | _EVENTS, _json("CompletionRequest")),
    "POST /v1/chat/completions": _Meaning("Answer in a chat", _json("Completion") | _EVENTS, _json("ChatRequest")),
}


def describe(routes: Iterable[Route]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Foxfire", "version": version("foxfire")},
        "paths": paths,
        "components": {"schemas": SCHEMAS, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route) -> dict[str, Any]:
    meaning = _MEANINGS[f"{route.method} {_OPTIONAL_PARTS.sub('', route.path)}"]
    refusal = _json("TextError" if route.path.startswith("/v1/") else "Error")
    operation: dict[str, Any] = {
        "summary": meaning.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)\}", route.path)
        ],
        "responses": {"200": _described("Done", meaning.answer), "default": _described("Refused or failed", refusal)},
    }
    if meaning.answer == _json("Ready"):
        operation["responses"]["503"] = _described("Not ready", meaning.answer)
    if meaning.body is not None:
        operation["requestBody"] = _described("The request", meaning.body)
    if route.right is not Right.NONE:
        operation["description"] = f"Needs the right to {route.right.name.lower()}."
        operation["security"] = [{"token": []}, {}]  # Whether a token is asked for depends on the server's options.
    return operation


def _described(description: str, content: Content) -> dict[str, Any]:
    return {"description": description, "content": {media: {"schema": schema} for media, schema in content.items()}}
