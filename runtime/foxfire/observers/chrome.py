"""Appends traces to a rotating set of files in Chrome's format, which Perfetto opens."""

import json
import secrets
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from foxfire.drafts import draft
from foxfire.tracing import ChromeTracks, Trace

_HEAD = b'{"traceEvents": [\n{"name": "process_name", "ph": "M", "pid": 0, "args": {"name": "foxfire"}}'
_TAIL = b"\n]}\n"


class ChromeFiles:
    """A file is whole JSON after each run, and no run is split over two. Only files made here are ever deleted."""

    def __init__(self, folder: Path, file_bytes: int, kept: int) -> None:
        self._folder = folder
        self._file_bytes = file_bytes
        self._kept = kept
        self._files: deque[Path] = deque()
        self._tracks = ChromeTracks()
        self._made = 0
        self._end = 0  # Where the tail of the newest file starts.

    def wants(self, traceparent: str) -> bool:
        return False

    def export(self, trace: Trace) -> None:
        if not self._files or self._end >= self._file_bytes or not self._files[-1].exists():
            self._rotate()
        events = b",\n" + json.dumps(self._tracks.events(trace))[1:-1].encode()
        try:
            self._write(events)
        except OSError:
            with suppress(OSError):  # On a full disk, the tail still fits where it was.
                self._write(b"")
            raise

    def close(self) -> None:
        """No file is kept open."""

    def _write(self, data: bytes) -> None:
        with self._files[-1].open("r+b") as file:
            file.seek(self._end)
            file.write(data + _TAIL)
            file.truncate()
        self._end += len(data)

    def _rotate(self) -> None:
        while len(self._files) >= self._kept:
            self._files.popleft().unlink(missing_ok=True)
        self._made += 1
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        path = self._folder / f"trace-{started}-{self._made:06}-{secrets.token_hex(4)}.json"
        with draft(path, mode=0o600) as file:
            file.write(_HEAD + _TAIL)
        self._files.append(path)
        self._tracks = ChromeTracks()
        self._end = len(_HEAD)
