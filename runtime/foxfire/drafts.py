"""Writes files as drafts that are renamed once whole, so that a failed write leaves the earlier file as it was."""

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from foxfire.errors import FoxfireError, Status

FileName: TypeAlias = str | os.PathLike[str]

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STANDARD_OUTPUTS = (1, 2)


def write_text(path: FileName, text: str) -> None:
    with draft(path) as file:
        file.write(text.encode())


@contextmanager
def draft(path: FileName, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that replaces `path` if the block succeeds. `mode`, less the umask, is for a file that is new.

    A link is followed, and an earlier file's permissions are kept. A pipe or a device is written to directly.
    """
    with drafts([path], mode=mode) as (file,):
        yield file


@contextmanager
def drafts(paths: Sequence[FileName], *, mode: int = 0o666) -> Iterator[list[BinaryIO]]:
    """As `draft`, for files that belong together: all are replaced or none. The first names the rest."""
    targets: dict[Path, Path] = {}
    with _writing(paths[0]), ExitStack() as cleanup:
        with ExitStack() as opened:
            files, on_disk = [], []
            for path in paths:
                if is_stream(path):
                    files.append(opened.enter_context(_open_stream(path)))
                    continue
                target = _writable(path)
                hidden = _hidden_beside(target)
                cleanup.callback(hidden.unlink, missing_ok=True)
                files.append(opened.enter_context(_open_draft(hidden, target, mode)))
                on_disk.append(files[-1])
                targets[hidden] = target
            yield files
            for file in on_disk:
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could leave the name on a file without its bytes.
        _publish(targets)


def check_targets(paths: Iterable[FileName], keep: Iterable[FileName] = ()) -> None:
    """Refuse beforehand to write where it cannot succeed, over a file in `keep`, or twice to one file."""
    kept = {identity(each): each for each in keep}
    written: set[object] = set()
    for path in paths:
        with _writing(path):
            if not is_stream(path):
                _writable(path)
            elif not os.path.isfile(path):  # Standard output may be a file that is read.
                continue
        name, file = os.fspath(path), identity(path)
        if file in kept:
            other = os.fspath(kept[file])
            victim = "a file that is read" if other == name else f"{other!r}, which is read"
            raise FoxfireError(Status.INVALID_NAME, f"writing {name!r} would overwrite {victim}")
        if file in written:
            raise FoxfireError(Status.INVALID_NAME, f"two results would be written to {name!r}")
        written.add(file)


def identity(path: FileName) -> object:
    """Equal for all the names of one file, through links and hard links, whether it exists yet or not."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def is_stream(path: FileName) -> bool:
    """Whether a rename would miss what `path` stands for: a pipe, a device, or a file that this process was handed."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    if not stat.S_ISREG(mode):
        return not stat.S_ISDIR(mode)
    return _standard_output(path) is not None or identity(path) != identity(os.path.realpath(path))


def _standard_output(path: FileName) -> int | None:
    for descriptor in _STANDARD_OUTPUTS:
        with suppress(OSError):  # It may be closed.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
    return None


def _open_stream(path: FileName) -> BinaryIO:
    descriptor = _standard_output(path)  # Opened anew, a file there would lose what was printed.
    return open(path if descriptor is None else os.dup(descriptor), "wb")


@contextmanager
def _writing(path: FileName) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        status = Status.NO_SYSTEM_RESOURCES if error.errno in _OUT_OF_ROOM else Status.INVALID_NAME
        raise FoxfireError(status, f"cannot write {os.fspath(path)!r}: {error.strerror or error}") from None


def _writable(path: FileName) -> Path:
    """The file that `path` leads to. A rename would replace a read-only file too, so that is refused here."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise OSError(errno.ENOENT, f"there is no folder {str(target.parent)!r}")
    if target.is_dir():
        raise OSError(errno.EISDIR, "it is a folder")
    if target.is_symlink():
        raise OSError(errno.ELOOP, "it is a link that leads to itself")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    if not os.access(target.parent, os.W_OK):
        raise OSError(errno.EACCES, f"the folder {str(target.parent)!r} is read-only")
    return target


def _hidden_beside(target: Path) -> Path:
    return target.with_name(f".foxfire-{secrets.token_hex(8)}.draft")


def _open_draft(hidden: Path, target: Path, mode: int) -> BinaryIO:
    earlier = target.stat() if target.exists() else None
    descriptor = os.open(hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if earlier else mode)
    if earlier:
        # Only root may give a file away, and some file systems have neither owners nor modes.
        for owner in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):
                os.fchown(descriptor, *owner)
        with suppress(OSError):
            os.fchmod(descriptor, earlier.st_mode & 0o777)
    return open(descriptor, "wb")


def _publish(targets: dict[Path, Path]) -> None:
    """Several files cannot be renamed at once. So the first goes first and comes last, and no reader sees a mixture."""
    earlier = [target for target in targets.values() if len(targets) > 1 and target.exists()]
    set_aside = {target: _hidden_beside(target) for target in earlier}
    with ExitStack() as undo:
        for source, destination in [*set_aside.items(), *reversed(targets.items())]:
            os.replace(source, destination)
            undo.callback(os.replace, destination, source)
        undo.pop_all()
    for file in set_aside.values():
        file.unlink()
