"""Adds up what the workers have counted."""

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeAlias

from foxfire_server.workers.crew import Crew, WorkerProcess

REPORT_SECONDS = 5.0  # A worker that takes longer counts with its last report.
NO_MODEL = ("", "")

# By a model's name and version, or NO_MODEL: numbers that only grow, in dicts of any depth.
Counts: TypeAlias = dict[tuple[str, str], Any]


class Report(NamedTuple):
    """`present` is whatever is true only of a worker that is alive."""

    counts: Counts
    present: Any


def add(total: Mapping[Any, Any], more: Mapping[Any, Any]) -> dict[Any, Any]:
    sums = dict(total)
    for key, value in more.items():
        sums[key] = add(sums.get(key, {}), value) if isinstance(value, dict) else sums.get(key, 0) + value
    return sums


class Tally:
    """In the parent. It keeps the last report of a worker that has ended, so that no counter ever falls."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._lock = threading.Lock()
        self._latest: dict[str, dict[WorkerProcess | None, Counts]] = {}  # By topic. None stands for the ended.

    def gather(self, topic: str) -> tuple[Counts, dict[int, Any]]:
        """The sum of the counts, and each worker's `present`."""
        with self._lock:
            latest, present = self._latest.setdefault(topic, {}), {}
            outcomes = {worker: worker.link.start("report", topic).outcome for worker in self._crew.joined()}
            wait(outcomes.values(), REPORT_SECONDS)
            for worker, outcome in outcomes.items():
                if outcome.done() and outcome.exception() is None:
                    report = outcome.result()
                    latest[worker] = report.counts
                    if not worker.is_leaving:
                        present[worker.index] = report.present
            for ended in [each for each in latest if each is not None and each.link.closed.done()]:
                latest[None] = add(latest.get(None, {}), latest.pop(ended))
            total: Counts = {}
            for counts in latest.values():
                total = add(total, counts)
        return total, present

    def keep_only(self, served: Collection[tuple[str, str]]) -> None:
        """A model that is loaded again after an unload counts from nothing."""
        with self._lock:
            for latest in self._latest.values():
                for worker, counts in latest.items():
                    latest[worker] = {key: each for key, each in counts.items() if key == NO_MODEL or key in served}
