"""Compiled objects on disk. A damaged, missing or unwritable cache only costs time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_CACHE_BYTES = 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _private_folder() -> Path:
    """Entries are machine code, so a folder that another user can write to is not used."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("FOXFIRE_CACHE_DIR") or Path(home, "foxfire", "kernels"), f"objects-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    return folder


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (_private_folder() / key).read_bytes()
    except OSError:
        return None
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=_private_folder(), suffix=".draft") as draft:
        draft.write(_checksum(key, code) + code)
        draft.flush()
        os.replace(draft.name, Path(draft.name).with_name(key))


def trim() -> None:
    """Remove the oldest entries until the rest fit the limit."""
    with contextlib.suppress(OSError):
        entries = [(entry.stat(), entry.path) for entry in os.scandir(_private_folder())]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > MAX_CACHE_BYTES:
                os.unlink(path)
