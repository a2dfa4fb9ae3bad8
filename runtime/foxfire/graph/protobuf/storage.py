"""The bytes behind a model: its own file or buffer, and the external data files beside it."""

import io
import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status

# A model may have a file for each tensor. Those after the first few are opened only while they are read.
_FILES_KEPT_OPEN = 16
_MAX_LINKS = 40  # Linux's own.
_HUB_STORE_MARKER = ".huggingface-shared-blobs"


class InMemory:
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


# Given a size and a `read(offset, length)`.
Digester = Callable[[int, Callable[[int, int], Array]], bytes]


class File:
    """A regular file. It is read and never mapped, so a later change to it cannot reach a loaded model."""

    def __init__(self, path: Path, *, keep_open: bool = True) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.read_count = 0
        stream = self._open()
        self._identity = _identity(stream)
        self.size, self._touched_ns = self._identity[0], os.fstat(stream.fileno()).st_ctime_ns
        self._trusted_ns = self._touched_ns
        self._first_digest: tuple[Digester, bytes] | None = None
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
        self.read_count += 1
        with self._lock, self._opened() as stream:
            yield stream
        self._check_contents()

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        stream = self._kept or self._open()
        try:
            yield stream
            if _identity(stream) != self._identity:
                raise self._changed()
        finally:
            if stream is not self._kept:
                stream.close()

    def read(self, offset: int, length: int) -> Array:
        """Takes no lock and moves no position, either of which the child of a fork would share."""
        self.read_count += 1
        data = self._read(offset, length)
        self._check_contents()
        return data

    def _read(self, offset: int, length: int) -> Array:
        data, done = np.empty(length, np.uint8), 0
        with self._opened() as stream:
            while done < length and (count := os.preadv(stream.fileno(), [data[done:].data], offset + done)):
                done += count
        return data

    def was_touched(self) -> bool:
        """Since it was opened, by a time that no program can set back. Renaming it counts too."""
        return self._last_touched_ns() != self._touched_ns

    def digest(self, digester: Digester) -> bytes:
        """From the first one on, reads also notice a write that kept the file's size and set its time back."""
        digest = digester(self.size, self._read)
        self._first_digest = self._first_digest or (digester, digest)
        return digest

    def _check_contents(self) -> None:
        """A touch alone proves nothing: a file that was renamed, replaced or deleted still serves."""
        if self._first_digest is not None and (touched_ns := self._last_touched_ns()) != self._trusted_ns:
            digester, digest = self._first_digest
            if digester(self.size, self._read) != digest:
                raise self._changed()
            self._trusted_ns = touched_ns

    def _last_touched_ns(self) -> int:
        with self._opened() as stream:
            return os.fstat(stream.fileno()).st_ctime_ns

    def _changed(self) -> FoxfireError:
        return FoxfireError(Status.INVALID_MODEL, f"{self._path.name!r} changed while the model still needed it")


def _identity(stream: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


Storage = InMemory | File


def check_location(location: str) -> None:
    """Refuse an external data location that could name a file outside the model's folder."""
    path = PureWindowsPath(location)  # Knows both separators, and drives.
    if not location or "\0" in location or path.anchor or ".." in path.parts:
        message = f"external data location {location!r} must be a relative path inside the model's folder"
        raise FoxfireError(Status.INVALID_MODEL, message)


class Folder:
    """The files that a model on disk may name: those under its folder, or under one that its own file links to.

    Folders are compared by identity and never by a resolved path, because a link into another container's
    /proc/PID/root leads somewhere else than its text says.
    """

    def __init__(self, model_path: Path) -> None:
        self._base = model_path.absolute().parent
        # A Hugging Face cache links each file of a snapshot into one folder of blobs.
        self._roots = {_folder_id(hop.parent) for hop in _hops(model_path.absolute())} - {None}
        self._files: dict[str, File] = {}

    def opened(self) -> list[str]:
        return list(self._files)

    def has(self, location: str) -> bool:
        return os.path.lexists(self._base / location)

    def open(self, location: str) -> File:
        if location not in self._files:
            check_location(location)
            if not self.has(location):
                raise FoxfireError(Status.INVALID_MODEL, f"cannot read {str(self._base / location)!r}: no such file")
            hops = _hops(self._base / location)
            if self._roots.isdisjoint(_lineage(hops[-1].parent)) and not self._is_shared_blob(hops):
                message = f"external data location {location!r} is a link that leaves the model's folder"
                raise FoxfireError(Status.INVALID_MODEL, message)
            self._files[location] = File(hops[-1], keep_open=len(self._files) < _FILES_KEPT_OPEN)
        return self._files[location]

    def _is_shared_blob(self, hops: list[Path]) -> bool:
        """Whether the last link leads from the model's CACHE/REPOSITORY/blobs to the store CACHE/blobs/XX."""
        if len(hops) < 2 or _folder_id(hops[-2].parent) not in self._roots:
            return False
        store = hops[-2].parent / "../../blobs"
        return os.path.isfile(store / _HUB_STORE_MARKER) and _folder_id(store) == _folder_id(hops[-1].parent / "..")


class ModelFiles(NamedTuple):
    """A model on disk whose own file is open."""

    path: Path
    own: File
    folder: Folder

    @classmethod
    def open(cls, path: Path) -> "ModelFiles":
        return cls(path, File(path), Folder(path))


def _hops(path: Path) -> list[Path]:
    """A path, and each one that it links to in turn. The last is no link."""
    hops = [path]
    while os.path.islink(hops[-1]):
        if len(hops) > _MAX_LINKS:
            raise FoxfireError(Status.INVALID_MODEL, f"cannot read {str(path)!r}: its links go round in a circle")
        hops.append(hops[-1].parent / hops[-1].readlink())
    return hops


def _folder_id(folder: Path) -> tuple[int, int] | None:
    try:
        status = folder.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _lineage(folder: Path) -> Iterator[tuple[int, int]]:
    """The identities of a folder and of those above it."""
    below = None
    while (identity := _folder_id(folder)) is not None and identity != below:
        yield identity
        folder, below = folder / "..", identity
