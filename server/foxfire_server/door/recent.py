"""A model's latest requests, and its slowest of the last minutes."""

import heapq
import itertools
from collections import deque
from typing import NamedTuple

from foxfire.tracing import Trace, TraceLevel
from foxfire_server.door.counted import CountedWork

RATE_SECONDS = 10
SLOW_MINUTES = 5
SLOWEST = 5

_LATEST = 1024
_MINUTE_NS = 60 * 10**9
_numbers = itertools.count(1)


class SlowRequest(NamedTuple):
    """`moments` are when it arrived, was queued, began to compute, had its result, and was answered."""

    total_ns: int
    number: int
    id: str
    moments: tuple[int, int, int, int, int]
    recorded: Trace | None

    def stages(self) -> list[tuple[str, int, int]]:
        names = ("decode", "queue", "compute", "encode")
        return [(name, *bounds) for name, bounds in zip(names, itertools.pairwise(self.moments), strict=True)]

    def trace(self) -> Trace:
        """Its stages, with the spans of its run if that was traced."""
        trace = Trace(spans=list(self.recorded.spans) if self.recorded else [])
        trace.add("request", TraceLevel.REQUEST, self.moments[0], self.moments[-1], {"request_id": self.id})
        for name, start, end in self.stages():
            trace.add(name, TraceLevel.RUNTIME, start, end, {})
        return trace


class Pace(NamedTuple):
    per_second: float
    median_ns: int
    p99_ns: int
    times: list[int]  # Those that it was told from, in order.


class RecentRequests:
    """Of those that succeeded. The caller holds a lock. Times are those of `time.monotonic_ns`."""

    def __init__(self) -> None:
        self._latest: deque[tuple[int, int]] = deque(maxlen=_LATEST)
        self._slowest_by_minute: dict[int, list[SlowRequest]] = {}

    def add(self, run: CountedWork, arrived_ns: int, answered_ns: int) -> None:
        total_ns, minute = answered_ns - arrived_ns, answered_ns // _MINUTE_NS
        self._latest.append((answered_ns, total_ns))
        if (slowest := self._slowest_by_minute.get(minute)) is None:
            self._slowest_by_minute = self._since(minute)
            slowest = self._slowest_by_minute[minute] = []
        if len(slowest) < SLOWEST or total_ns > slowest[0].total_ns:
            queued_ns = run.queued_ns or arrived_ns
            moments = (arrived_ns, queued_ns, run.started_ns or queued_ns, run.ended_ns or answered_ns, answered_ns)
            keep = heapq.heappush if len(slowest) < SLOWEST else heapq.heapreplace
            keep(slowest, SlowRequest(total_ns, next(_numbers), run.request_id, moments, run.trace))

    def pace(self, now_ns: int) -> Pace | None:
        """Over the last RATE_SECONDS, or as much of them as is remembered. None if there was no request."""
        since_ns = now_ns - RATE_SECONDS * 10**9
        times = sorted(total_ns for answered_ns, total_ns in self._latest if answered_ns > since_ns)
        if not times:
            return None
        seconds = (now_ns - self._latest[0][0]) / 1e9 if len(times) == _LATEST else RATE_SECONDS
        return Pace(len(times) / seconds, times[len(times) // 2], times[len(times) * 99 // 100], times)

    def slow(self, now_ns: int) -> list[SlowRequest]:
        """All that are kept, slowest first."""
        return sorted(itertools.chain(*self._since(now_ns // _MINUTE_NS).values()), reverse=True)

    def _since(self, minute: int) -> dict[int, list[SlowRequest]]:
        return {each: kept for each, kept in self._slowest_by_minute.items() if each > minute - SLOW_MINUTES}
