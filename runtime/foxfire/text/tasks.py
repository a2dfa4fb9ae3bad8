"""Tells from a model's outputs what it does with text."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias, TypeVar

from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError, Status
from foxfire.text.decoding import is_decoder
from foxfire.text.embedding import Embedder
from foxfire.text.encoder import Encoder
from foxfire.text.files import TextFiles
from foxfire.text.generating import TextGenerator
from foxfire.text.pooling import POOLINGS
from foxfire.text.reranking import Reranker, score_output

if TYPE_CHECKING:
    from foxfire.graph.function import Function

TextTask: TypeAlias = Embedder | Reranker | TextGenerator
_Task = TypeVar("_Task", Embedder, Reranker, TextGenerator)
_PURPOSES = {Embedder: "embeddings", Reranker: "reranking", TextGenerator: "completions and chat"}


def generates(model: ModelSource) -> bool:
    return model.fact(_generates)


def _generates(function: Function) -> bool:
    """An embedder that was made from a language model has a cache too, but gives vectors and no logits."""
    names = {spec.name for spec in function.outputs}
    embeds = "logits" not in names and not names.isdisjoint(("last_hidden_state", "sentence_embedding"))
    return not embeds and is_decoder(function)


def encoder_task(
    model: ModelSource, files: TextFiles, pooling: str | None, normalize: bool | None
) -> Embedder | Reranker:
    """Its `encoder` has yet to be given a network."""
    encoder = Encoder(model, files)
    if (scores := score_output(encoder.outputs)) is not None:
        return Reranker(encoder, files, scores)
    return Embedder(encoder, files, pooling, normalize)


def check_pooling(mode: str | None) -> None:
    if mode not in (None, *POOLINGS):
        raise FoxfireError(Status.INVALID_PROPERTY, f"pooling must be one of {', '.join(POOLINGS)}, got {mode!r}")


def as_task(task: TextTask, wanted: type[_Task], name: str) -> _Task:
    if not isinstance(task, wanted):
        message = f"model {name!r} is for {_PURPOSES[type(task)]}, not for {_PURPOSES[wanted]}"
        raise FoxfireError(Status.INVALID_VALUE, message)
    return task
