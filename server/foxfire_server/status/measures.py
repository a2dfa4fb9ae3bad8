"""The numbers that the metrics and the status page show."""

import time
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.entrance import Door
from foxfire_server.repository.manager import Repository
from foxfire_server.status.figures import Figures


class Measures:
    """Those of this process."""

    def __init__(self, door: Door, repository: Repository) -> None:
        self._door, self._repository = door, repository

    def metrics(self) -> bytes:
        return self._door.metrics.render()

    def figures(self) -> dict[tuple[str, str], Figures]:
        """By name and version."""
        figures = {}
        for model in self._repository.serving():
            statistics, waiting = model.statistics, model.queue_depth
            with statistics.lock:
                now_ns, counts = time.monotonic_ns(), (statistics.success.count, statistics.failure.count)
                recent = statistics.recent.pace(now_ns), statistics.recent.slow(now_ns)
            figures[model.name, model.version] = Figures(*counts, waiting, *recent)
        return figures

    def trace(self, number: int) -> list[dict[str, Any]]:
        return slow_trace(self._repository, number)


def slow_trace(repository: Repository, number: int) -> list[dict[str, Any]]:
    """The events of a slow request, for Perfetto."""
    for model in repository.serving():
        with model.statistics.lock:
            kept = model.statistics.recent.slow(time.monotonic_ns())
        for request in kept:
            if request.number == number:
                return request.trace().chrome_events()
    raise FoxfireError(Status.INVALID_ID, "that request is no longer among the slowest recent ones")
