"""Keeps the same models in every worker.

One worker makes each change as a lone server would, and so fills the compile cache and logs the outcome. The others
then adopt a snapshot of what it serves, and so does a replacement.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from foxfire.errors import FoxfireError
from foxfire_server.door.logs import log
from foxfire_server.repository.snapshot import Mismatches, Snapshot
from foxfire_server.workers.crew import Crew, WorkerProcess, call_each

_MAX_RELOADS = 2  # Of files that keep changing while one worker after another reads them.


class SharedModels:
    """In the parent. One change is made at a time, and `on_change` is called after it."""

    def __init__(self, crew: Crew, on_change: Callable[[], None]) -> None:
        self._crew, self._on_change = crew, on_change
        self._lock = threading.Lock()
        self.snapshot = Snapshot()
        self._uploads: dict[str, Mapping[int, bytes]] = {}  # For replacements. They stay in memory.

    def change(self, method: str, *arguments: Any) -> None:
        """`method` is one of the worker's `_changes`."""
        with self._lock:
            before = self.snapshot
            fault = self._lead(method, *arguments)
            if method == "load":
                name, _, files = arguments
                if files and self.snapshot.origin(name) not in (None, before.origin(name)):
                    self._uploads[name] = files
            if self.snapshot != before:
                fault = self._spread() or fault
        if fault is not None:
            raise fault

    def upload(self, name: str) -> Mapping[int, bytes]:
        return self._uploads[name]

    @contextmanager
    def catching_up(self, newcomers: Sequence[WorkerProcess], *, at_start: bool) -> Iterator[None]:
        """Nothing changes during the block, in which they must join.

        Raises if a replacement lacks a model that others serve. At the start, such a model has failed to load.
        """
        with self._lock:
            outcomes = [each.link.start("adopt", self.snapshot).outcome for each in newcomers]
            mismatches: list[Mismatches] = [each.result() for each in outcomes]
            faults = [fault for each in mismatches for fault in each.failed.values()]
            if faults and not at_start and self._crew.serving():
                raise faults[0]
            yield
            if any(each.failed or each.stale for each in mismatches):
                self._spread(at_start)

    def _lead(self, method: str, *arguments: Any) -> FoxfireError | None:
        fault: FoxfireError | None
        fault, self.snapshot = self._crew.first().link.call("change", method, *arguments)
        return fault

    def _spread(self, at_start: bool = False) -> FoxfireError | None:
        """Until all agree. A model that cannot be the same in all of them is unloaded, and its fault given."""
        fault, reloads = None, 0
        while True:
            mismatches: list[Mismatches] = call_each(self._crew.serving(), "adopt", self.snapshot)
            failed = {name: error for each in mismatches for name, error in each.failed.items()}
            stale = {name: error for each in mismatches for name, error in each.stale.items() if name not in failed}
            if not failed and not stale:
                break
            if (reloads := reloads + 1) > _MAX_RELOADS:
                failed, stale = failed | stale, {}
            for name, error in failed.items():
                log("load failed", logging.ERROR, model=name, status=error.status.name, error=error.message)
                if fatal := self._lead("withdraw", name, error, at_start):
                    raise fatal
                fault = error
            for name in stale:
                if origin := self.snapshot.origin(name):
                    log("reloading changed files", logging.WARNING, model=name)
                    self._lead("reload", name, origin.config)
        origins = {name: self.snapshot.origin(name) for name in self._uploads}
        self._uploads = {name: self._uploads[name] for name, each in origins.items() if each and each.is_upload}
        self._on_change()
        return fault
