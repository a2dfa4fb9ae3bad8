"""The timed spans of one run."""

import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

from foxfire.drafts import write_text
from foxfire.errors import FoxfireError, Status

# The W3C header of the request that this thread is serving. A new Trace remembers it.
TRACEPARENT: ContextVar[str] = ContextVar("traceparent", default="")


class TraceLevel(IntFlag):
    REQUEST = 0x01
    RUNTIME = 0x02
    COPY = 0x04
    OPERATOR = 0x08
    DEBUG = 0x10
    STANDARD = 0x0F


_ALL_LEVELS = int(TraceLevel.STANDARD | TraceLevel.DEBUG)
_FIRST_SPARE_TRACK = 1 << 30  # Above the numbers of threads.


def trace_level(mask: int) -> TraceLevel:
    if not 0 < mask <= _ALL_LEVELS:
        raise FoxfireError(Status.INVALID_VALUE, f"a trace level is a mask from 1 to {_ALL_LEVELS}, got {mask}")
    return TraceLevel(mask)


@dataclass(slots=True)
class Span:
    """`start_ns` counts from the Unix epoch. An operator's `args` hold `op_type` and the ONNX `nodes` it covers."""

    name: str
    level: TraceLevel
    start_ns: int
    duration_ns: int
    thread: int
    args: dict[str, str]


@dataclass
class Trace:
    """Keeps the spans that share a bit with `level`."""

    level: TraceLevel = TraceLevel.STANDARD
    spans: list[Span] = field(default_factory=list)
    traceparent: str = field(default_factory=TRACEPARENT.get, repr=False, compare=False)
    _epoch_ns: int = field(default_factory=lambda: time.time_ns() - time.monotonic_ns(), repr=False, compare=False)

    def add(self, name: str, level: TraceLevel, start_ns: int, end_ns: int, args: dict[str, str]) -> None:
        """Record a span that this thread timed with `time.monotonic_ns`."""
        if level in self.level:
            thread = threading.get_native_id()
            self.spans.append(Span(name, level, start_ns + self._epoch_ns, end_ns - start_ns, thread, args))

    @contextmanager
    def span(self, name: str, level: TraceLevel, **args: str) -> Iterator[None]:
        start_ns = time.monotonic_ns()
        try:
            yield
        finally:
            self.add(name, level, start_ns, time.monotonic_ns(), args)

    def chrome_events(self) -> list[dict[str, Any]]:
        return ChromeTracks().events(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace format, which Perfetto opens."""
        write_text(path, json.dumps({"traceEvents": self.chrome_events()}))


@dataclass(eq=False)
class _Track:
    """`free_from` is the end of its last event, and `open_ends` those of the events that enclose the next."""

    number: int
    free_from: int = 0
    open_ends: list[int] = field(default_factory=list)

    def encloses(self, start: int, end: int) -> bool:
        while self.open_ends and self.open_ends[-1] <= start and self.open_ends[-1] < end:
            self.open_ends.pop()
        return bool(self.open_ends) and end <= self.open_ends[-1]


class ChromeTracks:
    """Lays out one file. Perfetto drops an event that starts inside another of its track and ends outside it.

    A thread's spans can cross, because a run is recorded by the thread that ends it, which served others meanwhile.
    Such a span goes to a spare track of that thread, with all that it encloses.
    """

    def __init__(self) -> None:
        self._tracks: dict[int, list[_Track]] = {}
        self._spare_numbers = itertools.count(_FIRST_SPARE_TRACK)

    def events(self, trace: Trace) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        in_use: dict[int, list[_Track]] = {}  # By this trace, so that no run seems to be a part of another.
        for span in sorted(trace.spans, key=lambda each: (each.start_ns, -each.duration_ns)):
            # Since the epoch, a double holds only whole microseconds well. Both ends are rounded alike.
            start, end = span.start_ns // 1000, (span.start_ns + span.duration_ns) // 1000
            own = in_use.setdefault(span.thread, [])
            track = next((each for each in reversed(own) if each.encloses(start, end)), None)
            if track is None:
                track = self._free_track(span.thread, start, events)
                track.free_from, track.open_ends = end, []
                if track not in own:
                    own.append(track)
            track.open_ends.append(end)
            event = {"name": span.name, "cat": str(span.level.name).capitalize(), "ph": "X", "args": span.args}
            events.append(event | {"ts": start, "dur": end - start, "pid": 0, "tid": track.number})
        return events

    def _free_track(self, thread: int, start: int, events: list[dict[str, Any]]) -> _Track:
        """A spare track is named in `events` when it is made."""
        tracks = self._tracks.setdefault(thread, [_Track(thread)])
        for track in tracks:
            if track.free_from <= start:
                return track
        spare, name = _Track(next(self._spare_numbers)), f"thread {thread}, overlap {len(tracks)}"
        events.append({"name": "thread_name", "ph": "M", "pid": 0, "tid": spare.number, "args": {"name": name}})
        tracks.append(spare)
        return spare
