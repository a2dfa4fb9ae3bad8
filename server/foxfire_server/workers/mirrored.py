"""The settings and shared-memory regions that clients give one worker, and that all of them must have."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from foxfire_server.door.shared_memory import SharedRegion, SharedRegions
from foxfire_server.open_inference.diagnostics import LogSettings, TraceValues
from foxfire_server.workers.crew import Crew, WorkerProcess, call_each


class Mirrored:
    """In the parent, which opens each region itself, so that a replacement gets the same object as the rest."""

    def __init__(self, crew: Crew, allow_shared_memory: bool) -> None:
        self._crew = crew
        self._lock = threading.Lock()
        self._regions = SharedRegions(allow_shared_memory)
        self._logs = LogSettings()
        self._traces: dict[str, TraceValues] = {"": {}}  # By model, after the server's own.

    def register_region(self, name: str, key: str, offset: int, byte_size: int) -> None:
        with self._lock:
            self._regions.register(name, key, offset, byte_size)
            try:
                _give_region(self._crew.serving(), self._regions.get(name))
            except BaseException:
                self._unregister(name)
                raise

    def unregister_region(self, name: str) -> None:
        with self._lock:
            self._unregister(name)

    def exchange_log_settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            settings = self._logs.exchange(changes)
            if changes:
                call_each(self._crew.serving(), "set_logs", settings)
        return settings

    def exchange_trace_settings(self, model: str, changes: TraceValues) -> TraceValues:
        """Each worker takes a share of a `trace_count`."""
        with self._lock:
            first = self._crew.first()
            settings: TraceValues = first.link.call("set_traces", model, changes, False)
            if changes:
                self._traces[model] = self._traces.get(model, {}) | changes
            others = [each for each in self._crew.serving() if each is not first]
            reported = [settings, *call_each(others, "set_traces", model, changes, True)]
        return settings | {"trace_count": [str(max(sum(int(each["trace_count"][0]) for each in reported), -1))]}

    @contextmanager
    def catching_up(self, newcomers: Sequence[WorkerProcess]) -> Iterator[None]:
        """Nothing changes during the block, in which they must join."""
        with self._lock:
            for region in self._regions.status():
                _give_region(newcomers, region)
            call_each(newcomers, "set_logs", self._logs.exchange({}))
            for model, changes in self._traces.items():
                call_each(newcomers, "set_traces", model, changes, True)
            yield

    def _unregister(self, name: str) -> None:
        self._regions.unregister(name)
        call_each(self._crew.serving(), "drop_region", name)


def _give_region(workers: Sequence[WorkerProcess], region: SharedRegion) -> None:
    window = (region.name, region.key, region.offset, region.byte_size)
    call_each(workers, "add_region", *window, descriptor=region.descriptor)
