"""Chooses the runs to trace, and hands their traces to the exporters on a thread of its own."""

import logging
import queue
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from foxfire.host.running.run import Run, RunTarget
from foxfire.observers.sampling import TraceSampler
from foxfire.tracing import TRACEPARENT, Trace, TraceLevel

MAX_PENDING_TRACES = 256

_log = logging.getLogger("foxfire.observers")
_QUIET_SECONDS = 60


class Exporter(Protocol):
    def wants(self, traceparent: str) -> bool:
        """Whether a request with this header must be traced, whatever the sampling says."""

    def export(self, trace: Trace) -> None: ...

    def close(self) -> None: ...


class Complaint:
    """A warning that is logged at most once a minute, because its cause would repeat with every run."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._next = 0.0

    def __call__(self, cause: object) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _QUIET_SECONDS
            _log.warning("%s: %s", self._text, cause)


class Exports:
    """Every exporter gets every traced run, whoever asked for the trace. No run waits for an exporter."""

    def __init__(self, exporters: Sequence[Exporter], sampler: TraceSampler, level: TraceLevel) -> None:
        self._exporters = exporters
        self._sampler = sampler
        self._level = level
        self._pending: queue.Queue[Trace | None] = queue.Queue(MAX_PENDING_TRACES)
        self._complain = Complaint("traces are being lost")
        self._thread = threading.Thread(target=self._export_all, name="foxfire-traces", daemon=True)
        self._thread.start()

    def sample(self, model: RunTarget) -> Trace | None:
        parent = TRACEPARENT.get()
        is_wanted = bool(parent) and any(each.wants(parent) for each in self._exporters)
        return Trace(self._level) if self._sampler.takes(model.name, is_wanted) else None

    def observe(self, run: Run) -> None:
        if run.trace is None or run.is_step:
            return
        spans = [span for span in run.trace.spans if span.level in self._level]
        try:
            if spans:
                self._pending.put_nowait(Trace(self._level, spans, run.trace.traceparent))
        except queue.Full:
            self._complain(f"{MAX_PENDING_TRACES} are waiting for the exporters; raise trace_every")

    def close(self) -> None:
        self._pending.put(None)
        self._thread.join()
        for exporter in self._exporters:
            exporter.close()

    def _export_all(self) -> None:
        while (trace := self._pending.get()) is not None:
            for exporter in self._exporters:
                try:
                    exporter.export(trace)
                except Exception as error:
                    self._complain(error)
