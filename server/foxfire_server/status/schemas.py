"""The JSON bodies of the REST routes, as JSON Schema."""

from typing import Any

from foxfire_server.repository.signature import CODES

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
WHOLE: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
FLAG: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def listed(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _either(*forms: Schema) -> Schema:
    return {"anyOf": list(forms)}


def _fields(required: dict[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | optional}


_DATATYPE: Schema = {"enum": list(CODES)}
_DESCRIBED_TENSOR = _fields({"name": TEXT, "datatype": _DATATYPE, "shape": listed(WHOLE)})
_TENSOR = _fields(
    {"name": TEXT, "datatype": _DATATYPE, "shape": listed(WHOLE)},
    data={"type": "array", "description": "Flat or nested. Left out where the parameters say binary or shared memory."},
    parameters=OBJECT,
)
_USAGE = _fields({"prompt_tokens": WHOLE, "total_tokens": WHOLE}, completion_tokens=WHOLE)
_TEXTS = _either(TEXT, listed(TEXT), listed(WHOLE), listed(listed(WHOLE)))
_SAMPLING = {
    **{"max_tokens": WHOLE, "temperature": NUMBER, "top_p": NUMBER, "seed": WHOLE},
    **{"stop": _either(TEXT, listed(TEXT)), "stream": FLAG, "stream_options": OBJECT},
}
_MESSAGE = _fields({"role": TEXT, "content": _either(TEXT, listed(OBJECT))})

SCHEMAS: dict[str, Schema] = {
    "Error": _fields({"error": TEXT, "status": TEXT}),
    "Live": _fields({"live": FLAG}),
    "Ready": _fields({"ready": FLAG}, name=TEXT),
    "Server": _fields({"name": TEXT, "version": TEXT, "extensions": listed(TEXT)}),
    "Model": _fields(
        {"name": TEXT, "versions": listed(TEXT), "platform": TEXT}
        | {"inputs": listed(_DESCRIBED_TENSOR), "outputs": listed(_DESCRIBED_TENSOR)}
    ),
    "InferenceRequest": _fields(
        {"inputs": listed(_TENSOR)},
        id=TEXT,
        parameters=OBJECT,
        outputs=listed(_fields({"name": TEXT}, parameters=OBJECT)),
    ),
    "InferenceResponse": _fields({"model_name": TEXT, "model_version": TEXT, "outputs": listed(_TENSOR)}, id=TEXT),
    "Statistics": _fields({"model_stats": listed(_fields({"name": TEXT, "version": TEXT, "inference_stats": OBJECT}))}),
    "IndexRequest": _fields({}, ready=FLAG),
    "Index": listed(_fields({"name": TEXT, "state": TEXT}, version=TEXT, reason=TEXT)),
    "Parameters": _fields({}, parameters=OBJECT),
    "Registration": _fields({"key": TEXT, "byte_size": WHOLE}, offset=WHOLE),
    "Regions": listed(_fields({"name": TEXT, "key": TEXT, "offset": WHOLE, "byte_size": WHOLE})),
    "Report": _fields({"status": TEXT, "message": TEXT, "nodes": listed(OBJECT), "partitions": listed(OBJECT)}),
    "TextError": _fields({"error": _fields({"message": TEXT, "type": TEXT})}),
    "TextModel": _fields({"id": TEXT, "object": TEXT}),
    "TextModels": _fields({"data": listed(named("TextModel"))}),
    "EmbeddingsRequest": _fields({"model": TEXT, "input": _TEXTS}, encoding_format={"enum": ["float", "base64"]}),
    "Embeddings": _fields(
        {"data": listed(_fields({"index": WHOLE, "embedding": _either(listed(NUMBER), TEXT)})), "usage": _USAGE}
    ),
    "RerankRequest": _fields({"query": TEXT, "documents": listed(_either(TEXT, OBJECT))}, model=TEXT, top_n=WHOLE),
    "Ranking": _fields({"results": listed(_fields({"index": WHOLE, "relevance_score": NUMBER}))}),
    "CompletionRequest": _fields({"model": TEXT, "prompt": _TEXTS}, **_SAMPLING),
    "ChatRequest": _fields({"model": TEXT, "messages": listed(_MESSAGE)}, max_completion_tokens=WHOLE, **_SAMPLING),
    "Completion": _fields(
        {"choices": listed(_fields({"index": WHOLE, "finish_reason": TEXT}, text=TEXT, message=_MESSAGE))}, usage=_USAGE
    ),
}
