"""`/v1/embeddings` and `/v1/rerank`."""

import base64
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.text.embedding import Embedder
from foxfire.text.reranking import Reranker
from foxfire.text.tasks import as_task
from foxfire_server.door.http.json_text import dump
from foxfire_server.door.http.routes import Answer, json_answer
from foxfire_server.door.turns import in_turns
from foxfire_server.door.visit import Visit
from foxfire_server.openai.errors import FieldError
from foxfire_server.openai.fields import Fields, items, of_kind, texts_or_ids
from foxfire_server.openai.models import TextModels
from foxfire_server.openai.work import Work

MAX_TEXTS = 2048  # In one request, as at OpenAI.

_NUMBERS_IN_A_STEP = 1 << 12


def embeddings(models: TextModels, fields: Fields, visit: Visit) -> Answer:
    name = fields.required("model", str)
    with models.use(name, visit) as (model, task):
        embedder = as_task(task, Embedder, name)
        texts = texts_or_ids(fields.raw("input", required=True), MAX_TEXTS, embedder.limit, "input")
        encoding, dimensions = fields.optional("encoding_format", str) or "float", fields.whole("dimensions")
        if encoding not in ("float", "base64"):
            raise fields.invalid("encoding_format", "float or base64", encoding)
        prompt_name, truncate = fields.optional("prompt_name", str), bool(fields.optional("truncate", bool))
        fields.finish(idle=["user"])
        if dimensions is not None and dimensions != embedder.dimensions:
            message = f"'dimensions' is not supported other than as the model's own {embedder.dimensions}"
            raise FieldError("dimensions", message, "unsupported_parameter")
        work = Work(model, visit, len(texts))
        vectors, tokens = embedder.embed(texts, prompt_name=prompt_name, truncate=truncate, run_call=work.run)
    _check_finite(vectors, name)
    head = dump({"object": "list", "model": name, "usage": _usage(tokens)})[:-1] + b',"data":['
    steps = _entries(vectors, encoding)
    return Answer([head, *(steps if vectors.size <= _NUMBERS_IN_A_STEP else in_turns(steps)), b"]}"])


def rerank(models: TextModels, fields: Fields, visit: Visit) -> Answer:
    name = fields.optional("model", str) or models.only_one_for(Reranker) or fields.required("model", str)
    with models.use(name, visit) as (model, task):
        reranker = as_task(task, Reranker, name)
        query = fields.required("query", str)
        listed = items(fields.raw("documents", required=True), MAX_TEXTS, "documents")
        documents = [_document(each, f"documents[{index}]") for index, each in enumerate(listed)]
        top_n, truncate = fields.whole("top_n"), bool(fields.optional("truncate", bool))
        returns_documents = fields.optional("return_documents", bool)
        fields.finish(idle=["user"])
        work = Work(model, visit, len(documents))
        ranked, tokens = reranker.rerank(query, documents, top_n=top_n, truncate=truncate, run_call=work.run)
    _check_finite(np.array([each.relevance_score for each in ranked]), name)
    results = [each._asdict() for each in ranked]
    if returns_documents:
        results = [each | {"document": {"text": documents[each["index"]]}} for each in results]
    return json_answer({"id": f"rerank-{uuid.uuid4().hex}", "model": name, "results": results, "usage": _usage(tokens)})


def _document(value: Any, field: str) -> str:
    if not isinstance(value, dict):
        return of_kind(value, str, field)
    members = Fields(value, f"{field}.")
    text = members.required("text", str)
    members.finish()
    return text


def _entries(vectors: Array, encoding: str) -> Iterator[bytes]:
    """The items of `data`, a few at a time."""
    step = max(_NUMBERS_IN_A_STEP // max(vectors.shape[1], 1), 1)
    for start in range(0, len(vectors), step):
        rows = vectors[start : start + step].astype("<f4", copy=False)
        values = rows.tolist() if encoding == "float" else [base64.b64encode(row.tobytes()).decode() for row in rows]
        entries = [{"object": "embedding", "index": i, "embedding": value} for i, value in enumerate(values, start)]
        yield b"," * bool(start) + dump(entries)[1:-1]


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _check_finite(values: Array, name: str) -> None:
    """JSON cannot carry the others, and a vector store should never be given them."""
    if not np.isfinite(values).all():
        raise FoxfireError(Status.INVALID_MODEL, f"model {name!r} gives numbers that are not finite for this input")
