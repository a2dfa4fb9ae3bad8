"""The cache's files. Entries are code, so they are read only from where no other user but root can write."""

import contextlib
import errno
import fcntl
import math
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from foxfire import progress

# A process waits so long for another that is making the same entry, and then makes it too.
MAX_WAIT_SECONDS = 600.0
_POLL_SECONDS = 0.02
_IDLE_SECONDS = 3600
_DRAFT, _LOCK = ".draft", ".lock"


def root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("FOXFIRE_CACHE_DIR") or Path(home, "foxfire", "kernels")))


class Folder:
    """One kind of entry. Each user has a folder for it, and also reads root's, which an image may have filled.

    Whatever fails raises OSError. An entry is replaced or removed, and never changed, since it may be mapped.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def path(self, user: int | None = None) -> Path:
        if str(top := root()).startswith("~"):  # Or weights would go to a folder of that name, wherever it is run.
            raise FileNotFoundError(errno.ENOENT, "there is no home folder; set FOXFIRE_CACHE_DIR")
        return top / f"{self._kind}-{os.geteuid() if user is None else user}"

    def open(self, key: str) -> BinaryIO:
        try:
            return self._open(key, os.geteuid())
        except OSError:
            return self._open(key, 0)

    def _open(self, key: str, user: int) -> BinaryIO:
        with self._of(user) as folder:
            descriptor = os.open(key, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            if not stat.S_ISREG(_check_owner(descriptor, user).st_mode):
                raise PermissionError(errno.EACCES, "an entry is not a file")
        except OSError:
            os.close(descriptor)
            raise
        with contextlib.suppress(OSError):
            os.utime(descriptor)  # For `trim`.
        return open(descriptor, "rb")

    @contextlib.contextmanager
    def draft(self, key: str) -> Iterator[BinaryIO]:
        """A file that becomes the entry if the block succeeds."""
        name = f"{key}.{os.urandom(8).hex()}{_DRAFT}"
        with self._own() as folder:
            try:
                with open(os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "w+b") as file:
                    yield file
                os.replace(name, key, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(name, dir_fd=folder)

    @contextlib.contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """Lets the first process make an entry while the others wait, so that they find it. It never fails."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                folder = stack.enter_context(self._own())
                lock = os.open(key + _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
                stack.callback(_unlock, lock, key + _LOCK, folder)
                _lock(lock)
            yield

    def trim(self, max_bytes: int, max_count: float = math.inf) -> None:
        """Remove what was used longest ago until the rest fits, and what a killed process has left.

        Idle entries must also fit in half of the room that the disk would have without this folder.
        """
        with self._own() as folder:
            entries = []
            for name in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):  # Others trim too.
                    entries.append((os.stat(name, dir_fd=folder), name))
            disk = os.fstatvfs(folder)
            fair_bytes = (disk.f_bavail * disk.f_frsize + sum(status.st_size for status, _ in entries)) // 2
            total = count = 0
            for status, name in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
                is_idle = time.time() - status.st_mtime > _IDLE_SECONDS
                is_in_the_way = name.endswith((_DRAFT, _LOCK)) or total + status.st_size > fair_bytes
                if (is_idle and is_in_the_way) or total + status.st_size > max_bytes or count >= max_count:
                    with contextlib.suppress(OSError):
                        os.unlink(name, dir_fd=folder)
                else:
                    total, count = total + status.st_size, count + 1

    def _own(self) -> contextlib.AbstractContextManager[int]:
        self.path().mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._of(os.geteuid())

    @contextlib.contextmanager
    def _of(self, user: int) -> Iterator[int]:
        """Files are named from this descriptor, so whoever can write the folder above cannot swap it once checked."""
        descriptor = os.open(self.path(user), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _check_owner(descriptor, user)
            yield descriptor
        finally:
            os.close(descriptor)


def _check_owner(descriptor: int, user: int) -> os.stat_result:
    status = os.fstat(descriptor)
    if status.st_uid != user or status.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "another user can write to the cache")
    return status


def _lock(descriptor: int) -> None:
    """Those who have waited go on together: an entry that could not be stored would have them compile one by one."""
    deadline, kind = time.monotonic() + MAX_WAIT_SECONDS, fcntl.LOCK_EX
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            kind = fcntl.LOCK_SH
            progress.reach("waiting for another load of it")
            time.sleep(_POLL_SECONDS)


def _unlock(descriptor: int, name: str, folder: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=folder)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not do if a forked child has the descriptor too.
    os.close(descriptor)
