"""The bytes behind a model: its own file or buffer, and the external data files beside it."""

import io
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status

# A model may have a file for each tensor. Those after the first few are opened only while they are read.
_FILES_KEPT_OPEN = 16


class Buffer:
    """A model sent as bytes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        yield io.BytesIO(self._data)

    def read(self, offset: int, length: int) -> Array:
        # A copy is aligned, and does not keep the whole model alive.
        return np.frombuffer(self._data, np.uint8, length, offset).copy()


class File:
    """A regular file. It is read and never mapped, so a later change to it cannot reach a loaded model."""

    def __init__(self, path: Path, *, keep_open: bool = True) -> None:
        self._path = path
        self._lock = threading.Lock()
        stream = self._open()
        self._identity = _identity(stream)
        self.size = self._identity[0]
        self._kept = stream if keep_open else None
        if keep_open:
            weakref.finalize(self, stream.close)
        else:
            stream.close()

    def _open(self) -> BinaryIO:
        try:
            mode = self._path.stat().st_mode
            if stat.S_ISREG(mode):
                return self._path.open("rb")
            cause = "it is a folder; name the .onnx file in it" if stat.S_ISDIR(mode) else "it is not a regular file"
        except FileNotFoundError:
            cause = "no such file"
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        raise FoxfireError(Status.INVALID_MODEL, f"cannot read {str(self._path)!r}: {cause}")

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        with self._lock:
            stream = self._kept or self._open()
            try:
                yield stream
                if _identity(stream) != self._identity:
                    raise FoxfireError(Status.INVALID_MODEL, f"{self._path.name!r} changed while the model was loading")
            finally:
                if stream is not self._kept:
                    stream.close()

    def read(self, offset: int, length: int) -> Array:
        data = np.empty(length, np.uint8)
        with self.stream() as stream:
            stream.seek(offset)
            stream.readinto(data)  # type: ignore[attr-defined]
        return data


def _identity(stream: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


Storage = Buffer | File


def check_location(location: str) -> None:
    """Refuse an external data location that could name a file outside the model's folder."""
    path = PureWindowsPath(location)  # Knows both separators, and drives.
    if not location or "\0" in location or path.anchor or ".." in path.parts:
        message = f"external data location {location!r} must be a relative path inside the model's folder"
        raise FoxfireError(Status.INVALID_MODEL, message)


class Folder:
    """The files that a model on disk may name."""

    def __init__(self, model_path: Path) -> None:
        self._base = model_path.absolute().parent
        # A Hugging Face cache links each file of a snapshot into one folder of blobs.
        self._roots = (self._base.resolve(), model_path.resolve().parent)
        self._files: dict[str, File] = {}

    def has(self, location: str) -> bool:
        return os.path.lexists(self._base / location)

    def open(self, location: str) -> File:
        if location not in self._files:
            check_location(location)
            path = Path(os.path.realpath(self._base / location))
            if not any(path.is_relative_to(root) for root in self._roots):
                message = f"external data location {location!r} is a link that leaves the model's folder"
                raise FoxfireError(Status.INVALID_MODEL, message)
            self._files[location] = File(path, keep_open=len(self._files) < _FILES_KEPT_OPEN)
        return self._files[location]
