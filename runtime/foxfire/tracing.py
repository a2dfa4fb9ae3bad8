"""The timed spans of one run."""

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
        return [
            {
                "name": span.name,
                "cat": str(span.level.name).capitalize(),
                "ph": "X",
                "ts": span.start_ns / 1000,
                "dur": span.duration_ns / 1000,
                "pid": 0,
                "tid": span.thread,
                "args": span.args,
            }
            for span in self.spans
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace format, which Perfetto opens."""
        write_text(path, json.dumps({"traceEvents": self.chrome_events()}))
