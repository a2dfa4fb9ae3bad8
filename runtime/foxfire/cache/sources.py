"""Values that are worked out from a model only when they are needed, and whose keys are known without them."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from foxfire.cache import entries
from foxfire.cache.entries import Entry, NotStoredError
from foxfire.cache.keys import digest_in_chunks, key_of, sha256
from foxfire.cache.restoring import Shared
from foxfire.errors import FoxfireError
from foxfire.forking import importing
from foxfire.graph.protobuf.storage import File, ModelFiles
from foxfire.limits import LIMITS

if TYPE_CHECKING:
    from foxfire.graph.function import Function
    from foxfire.graph.loader import Source

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


class _Contents:
    """The digests of a model's files. They are read through the descriptors that the loader reads too."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        # By location. The model's own file has none.
        self.files: dict[str, File] = {}
        self._digests: dict[str, bytes] = {}
        # How often each had been read when it was last found unchanged.
        self._checked_reads: dict[str, int] = {}

    def key(self, load: Callable[[], object]) -> str | None:
        """Which data files a model names is an entry too. Without it, the model is loaded to find out."""
        if (listing := self.own_key()) is None:
            return None
        if (entry := entries.read(listing, {})) is not None:
            return self._key_with(entry.value, "model")
        load()
        locations = self._files.folder.opened()
        with contextlib.suppress(NotStoredError):
            entries.write(listing, locations, {}, self.is_unchanged)
        return self._key_with(locations, "model")

    def own_key(self) -> str | None:
        """Of the model's own file alone."""
        return self._key_with([""], "own file")

    def _key_with(self, locations: list[str], kind: str) -> str | None:
        try:
            self.files |= {name: self._files.folder.open(name) if name else self._files.own for name in locations}
            if sum(file.size for file in self.files.values()) > min(LIMITS.max_cache_bytes, LIMITS.max_model_bytes):
                return None
            self._digests |= {name: _digest(self.files[name]) for name in locations}
        except (FoxfireError, OSError):  # The loader will say what is wrong.
            return None
        return key_of(kind, self._digests)

    def is_unchanged(self) -> bool:
        """The times catch a change that was undone, and the digests one that was too quick for the times."""
        for name, file in self.files.items():
            if file.read_count != self._checked_reads.get(name):
                if _digest(file) != self._digests[name] or file.was_touched():
                    return False
                self._checked_reads[name] = file.read_count
        return True


def _digest(file: File) -> bytes:
    return file.digest(functools.partial(digest_in_chunks, digest=sha256))


class Derivation(Generic[_Value]):
    """Its `key` is None unless it stems from files alone. Without one, nothing of it is ever written to disk."""

    def __init__(
        self,
        make: Callable[[], _Value],
        key: Callable[[], str | None] = lambda: None,
        contents: _Contents | None = None,
    ) -> None:
        self._make, self._key, self._contents = make, key, contents

    @property
    def value(self) -> _Value:
        value = self._make()
        self._make = lambda: value
        return value

    @property
    def key(self) -> str | None:
        key = self._key()
        self._key = lambda: key
        return key

    def then(self, step: Callable[..., _Result], *arguments: Any) -> "Derivation[_Result]":
        """`step(value, *arguments)`. It is a function of a module, and must depend on nothing else."""
        return Derivation(
            lambda: step(self.value, *arguments), lambda: self.key and key_of(self.key, step, arguments), self._contents
        )

    def fact(self, question: Callable[..., _Result], *arguments: Any) -> _Result:
        """The value of `then`, from the cache if it is there. It must be small, and hold no graph."""
        answer = self.then(question, *arguments)
        if (key := answer.key) is not None and (entry := self.read(key, {})) is not None:
            return entry.value
        value = answer.value
        if key is not None:
            with contextlib.suppress(NotStoredError):
                self.write(key, value, {})
        return value

    def read(self, key: str, shared: Shared) -> Entry | None:
        return entries.read(key, self._with_files(shared))

    def write(self, key: str, value: object, shared: Shared) -> None:
        """`key` must cover this derivation's."""
        assert self._contents is not None
        entries.write(key, value, self._with_files(shared), self._contents.is_unchanged)

    def _with_files(self, shared: Shared) -> Shared:
        assert self._contents is not None
        return {**shared, **{("file", name): file for name, file in self._contents.files.items()}}


ModelSource: TypeAlias = "Derivation[Function]"


def model_source(source: "Source") -> ModelSource:
    """Only a model that is given as a path has a key. What clients send is never a path."""
    if (files := _files_of(source)) is None:
        return Derivation(lambda: _load(source))
    contents, loaded = _Contents(files), Derivation(lambda: _load(files))
    return Derivation(lambda: loaded.value, lambda: contents.key(lambda: loaded.value), contents)


def unread_source(source: "Source") -> "Derivation[Source]":
    """For facts of a model's own file that its Function does not keep. They must not depend on its data files."""
    if (files := _files_of(source)) is None:
        return Derivation(lambda: source)
    contents = _Contents(files)
    return Derivation(lambda: files, contents.own_key, contents)


def _files_of(source: "Source") -> ModelFiles | None:
    return ModelFiles.open(Path(source)) if isinstance(source, str | os.PathLike) and LIMITS.max_cache_bytes else None


def as_source(model: "Function | ModelSource") -> ModelSource:
    return model if isinstance(model, Derivation) else Derivation(lambda: model)


def _load(source: "Source") -> "Function":
    with importing():
        from foxfire.graph.loader import load
    return load(source)
