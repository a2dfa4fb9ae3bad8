"""Compiled objects on disk. A damaged, missing or unwritable cache only costs time."""

import contextlib
import hashlib

from foxfire.cache.folder import Folder

MAX_CACHE_BYTES = 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_FOLDER = Folder("objects")


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        with _FOLDER.open(key) as file:
            entry = file.read()
    except OSError:
        return None
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError), _FOLDER.draft(key) as draft:
        draft.write(_checksum(key, code) + code)


def trim() -> None:
    with contextlib.suppress(OSError):
        _FOLDER.trim(MAX_CACHE_BYTES)
