"""An entry is one file: arrays, a pickle, where that starts, and a checksum of all these and of its key."""

import contextlib
import errno
import itertools
import logging
import mmap
import os
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from foxfire.cache.folder import Folder
from foxfire.cache.keys import digest_in_chunks, is_installation_unchanged, sha256
from foxfire.cache.restoring import MEMORY, Shared, restore
from foxfire.dtypes import Array
from foxfire.forking import importing
from foxfire.limits import LIMITS

FOLDER = Folder("models")
MAX_ENTRIES = 20_000
_CHECKSUM_BYTES, _OFFSET_BYTES, _ALIGNMENT = 32, 8, 64
# A smaller entry is read, since a mapping keeps a file descriptor.
_LEAST_MAPPED_BYTES = 1 << 20
# A trim looks at every entry, which a repository of many small models would feel.
_SMALL_WRITES_PER_TRIM = 16
_small_writes = itertools.count()

_log = logging.getLogger("foxfire.cache")


class Entry(NamedTuple):
    """The arrays in its `value` are read-only."""

    value: Any
    file_bytes: int


class NotStoredError(Exception):
    """Its message says why."""


def read(key: str, shared: Shared) -> Entry | None:
    """None unless the entry is there and whole."""
    try:
        with FOLDER.open(key) as file:
            size = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            if size < _OFFSET_BYTES or os.pread(file.fileno(), _CHECKSUM_BYTES, size) != _checksum(key, file, size):
                return None
            memory = _contents(file, size)
        start = int.from_bytes(memory[-_OFFSET_BYTES:].tobytes())
        return Entry(restore(memory[start:-_OFFSET_BYTES], {**shared, MEMORY: memory}), size + _CHECKSUM_BYTES)
    except FileNotFoundError:
        return None
    except Exception as error:
        _log.debug("an entry cannot be read: %r", error)
        return None


def write(key: str, value: object, shared: Shared, is_still_true: Callable[[], bool]) -> None:
    """`is_still_true` is asked last, whether the key stands for what `value` was made from."""
    with importing():
        from foxfire.cache.pickling import dump
    try:
        with FOLDER.draft(key) as file:
            file.write(dump(value, file, shared, LIMITS.max_cache_bytes).to_bytes(_OFFSET_BYTES))
            file.flush()
            file.write(_checksum(key, file, file.tell()))
            if not is_still_true():
                raise NotStoredError("its files changed while it was loaded")
            if not is_installation_unchanged():
                raise NotStoredError("Foxfire or one of its libraries has changed since this process started")
            size = file.tell()
        if size >= _LEAST_MAPPED_BYTES or not next(_small_writes) % _SMALL_WRITES_PER_TRIM:
            FOLDER.trim(LIMITS.max_cache_bytes, MAX_ENTRIES)
    except Exception as error:
        _log.debug("an entry cannot be written: %r", error)
        if getattr(error, "errno", None) == errno.ENOSPC:  # Or old entries would keep new ones out for ever.
            with contextlib.suppress(OSError):
                FOLDER.trim(LIMITS.max_cache_bytes, MAX_ENTRIES)
        raise NotStoredError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def _checksum(key: str, file: BinaryIO, size: int) -> bytes:
    """It reads the file and not its mapping, so weights that no run touches take none of this process's memory."""
    digest = digest_in_chunks(
        size, lambda offset, length: os.pread(file.fileno(), length, offset), lambda data: zlib.crc32(data).to_bytes(4)
    )
    return sha256(key.encode() + digest)


def _contents(file: BinaryIO, size: int) -> Array:
    if size >= _LEAST_MAPPED_BYTES:
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not on every file system.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    memory = block[-block.ctypes.data % _ALIGNMENT :][:size]
    memory[:] = np.frombuffer(os.pread(file.fileno(), size, 0), np.uint8)
    memory.flags.writeable = block.flags.writeable = False
    return memory
