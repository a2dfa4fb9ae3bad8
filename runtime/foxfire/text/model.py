"""A text model in this process."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foxfire import hub
from foxfire.cache.sources import model_source
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import MAX_CALLERS, Batching, HostManager, shared_host
from foxfire.text.decoding import Sampling
from foxfire.text.embedding import Embedder
from foxfire.text.fetching import fetch_text_files
from foxfire.text.files import TOKENIZER, TextFiles
from foxfire.text.generating import Completion, TextGenerator
from foxfire.text.reranking import Ranked, Reranker
from foxfire.text.tasks import TextTask, as_task, check_pooling, encoder_task, generates
from foxfire.text.templates import Message


class TextModel:
    """An embedder, a reranker or a language model, which any number of threads may call at once.

    `model` is an ONNX file with a tokenizer.json in or above its folder, such a folder, or hf://OWNER/REPO[/FILE].
    `pooling` and `normalize` overrule an embedder's files. `threads` and `devices` are as for a Session.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        threads: int | None = None,
        devices: Sequence[str] | None = None,
    ) -> None:
        check_pooling(pooling)
        self.name, path, files = _locate(os.fspath(model))
        source = model_source(path)
        if devices is None:
            host = shared_host("cpu", threads)
        else:
            host = HostManager(devices, threads=threads, max_queue=MAX_CALLERS)
        self._task: TextTask
        if generates(source):
            self._task = generator = TextGenerator(host, source, files, self.name)
            release = generator.decoder.release
        else:
            self._task = task = encoder_task(source, files, pooling, normalize)
            network = host.add(task.encoder.model or source, name=self.name, batching=Batching())
            task.encoder.attach(network)
            release = network.release

        def close() -> None:
            release()
            if devices is not None:
                host.close()

        self._close = weakref.finalize(self, close)
        self._close.atexit = False

    def __enter__(self) -> "TextModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def task(self) -> str:
        """One of "embeddings", "rerank" and "completions"."""
        return self._task.task

    @property
    def limit(self) -> int:
        """The most tokens of a text, of a query with a document, or of a prompt with its completion."""
        return self._task.limit

    def embed(
        self, texts: str | Sequence[str | Sequence[int]], *, prompt_name: str | None = None, truncate: bool = False
    ) -> Array:
        """A float32 row for each text or list of token ids. One string gives one vector."""
        embedder = as_task(self._task, Embedder, self.name)
        if isinstance(texts, str):
            return embedder.embed([texts], prompt_name=prompt_name, truncate=truncate).vectors[0]
        return embedder.embed(list(texts), prompt_name=prompt_name, truncate=truncate).vectors

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """The `index` and `relevance_score` of each document, the best first."""
        if isinstance(documents, str):
            raise FoxfireError(Status.INVALID_VALUE, "documents must be a list of strings, got one string")
        return as_task(self._task, Reranker, self.name).rerank(query, documents, top_n=top_n, truncate=truncate).results

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Completion:
        """Start to continue a text or token ids."""
        generator, sampling = as_task(self._task, TextGenerator, self.name), Sampling(temperature, top_p, seed)
        ids = generator.encode_prompt(prompt)
        return generator.start(ids, is_chat=False, max_tokens=max_tokens, sampling=sampling, stop=stop)

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Start to answer messages, each with a `role` and a `content`. A string is one message from the user."""
        generator, sampling = as_task(self._task, TextGenerator, self.name), Sampling(temperature, top_p, seed)
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        ids = generator.encode_chat(messages, chat_template_kwargs or {})
        return generator.start(ids, is_chat=True, max_tokens=max_tokens, sampling=sampling, stop=stop)

    def close(self) -> None:
        """Wait for the calls in progress and free the model, as collecting it would."""
        self._close()


def _locate(model: str) -> tuple[str, Path, TextFiles]:
    """The model's name, its ONNX file and its other files."""
    name = original = None
    if hub.is_address(model):
        download = hub.download(model)
        name, path, original = download.name, download.path, fetch_text_files(download)
    elif (path := Path(model)).is_dir():
        found = [*(path / usual for usual in hub.USUAL_FILES if (path / usual).is_file())][:1]
        found = found or sorted([*path.glob("*.onnx"), *path.glob("*/*.onnx")])
        if len(found) != 1:
            held = ", ".join(str(each.relative_to(path)) for each in found[:20]) or "no .onnx file"
            raise FoxfireError(Status.INVALID_MODEL, f"{model!r} holds {held}; name the model's file")
        path = found[0]
    elif not path.exists():
        raise FoxfireError(Status.INVALID_MODEL, f"there is no file or folder {model!r}")
    if (files := TextFiles.beside(path, original)) is None:
        raise FoxfireError(Status.INVALID_MODEL, f"{model!r} has no {TOKENIZER} in or above its folder")
    return name or files.home.name, path, files
