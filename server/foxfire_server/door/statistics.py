"""What one version of a model has done, for the statistics call and for Prometheus."""

import math
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from foxfire.errors import Status
from foxfire.host.running.run import Run
from foxfire_server.door.counted import CountedWork
from foxfire_server.door.recent import RecentRequests

_LATENCY_BOUNDS_NS = [int(step * 10**power) for power in range(5, 11) for step in (1, 2.5, 5)]  # 0.1 ms to 50 s.
_BATCH_BOUNDS = [2**power for power in range(11)]
_MAX_BATCH_SIZES = 1024
_TURNED_AWAY = (
    Status.NO_DEVICE_RESOURCES,
    Status.NO_SYSTEM_RESOURCES,
    Status.BACKEND_UNAVAILABLE,
    Status.DEADLINE_EXCEEDED,
)


class FailureReason(Enum):
    """Triton's, which its dashboards and alerts select on."""

    REJECTED = auto()
    CANCELED = auto()
    BACKEND = auto()
    OTHER = auto()


def failure_reason(status: Status, run: CountedWork | None) -> FailureReason:
    if status is Status.CANCELLED:
        return FailureReason.CANCELED
    if run is not None and run.started_ns and run.error is not None:
        return FailureReason.BACKEND
    return FailureReason.REJECTED if status in _TURNED_AWAY else FailureReason.OTHER


@dataclass(slots=True)
class Total:
    count: int = 0
    sum: int = 0

    def add(self, value: int) -> None:
        self.count += 1
        self.sum += value

    def as_duration(self) -> dict[str, int]:
        return {"count": self.count, "ns": self.sum}


class BucketedTotal(Total):
    """`buckets[i]` counts the values above bound i - 1 and up to bound i; the last has no upper bound."""

    def __init__(self, bounds: Sequence[int]) -> None:
        super().__init__()
        self.bounds = bounds
        self.buckets = [0] * (len(bounds) + 1)

    def add(self, value: int) -> None:
        self.count += 1
        self.sum += value
        self.buckets[bisect_left(self.bounds, value)] += 1


class Statistics:
    """Of runs and of requests, whichever protocol brought them. Times are in ns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.success, self.queue, self.compute = (BucketedTotal(_LATENCY_BOUNDS_NS) for _ in range(3))
        self.failure, self.decoding, self.encoding = Total(), Total(), Total()
        self.failures_by_reason = dict.fromkeys(FailureReason, 0)
        # perf_analyzer aborts unless a request's stages all have one count, so these count requests and not runs.
        self.waiting, self.computing = Total(), Total()
        self.batches = BucketedTotal(_BATCH_BOUNDS)
        self.recent = RecentRequests()
        self.rows = 0
        self.usual_compute_ns = math.inf  # It falls at once, and rises slowly: one run may just have been held up.
        self._last_request = 0.0
        self._by_batch_size: dict[int, Total] = defaultdict(Total)

    def add_run(self, run: Run) -> None:
        compute_ns = run.compute_ns
        if compute_ns:
            self.usual_compute_ns = min(compute_ns, self.usual_compute_ns + compute_ns / 16)
        with self.lock:
            self.queue.add(run.queue_ns)
            self.compute.add(compute_ns)
            if run.leads_batch:
                self.batches.add(run.batch_size)
                if run.batch_size in self._by_batch_size or len(self._by_batch_size) < _MAX_BATCH_SIZES:
                    self._by_batch_size[run.batch_size].add(compute_ns)

    def add_success(self, run: CountedWork, rows: int, started_ns: int, ended_ns: int) -> None:
        with self.lock:
            self.rows += rows
            self.success.add(ended_ns - started_ns)
            self.decoding.add(run.queued_ns - started_ns)
            self.waiting.add(run.queue_ns)
            self.computing.add(run.compute_ns)
            self.encoding.add(ended_ns - run.ended_ns)
            self.recent.add(run, started_ns, ended_ns)
            self._last_request = time.time()

    def add_failure(self, reason: FailureReason, total_ns: int) -> None:
        with self.lock:
            self.failure.add(total_ns)
            self.failures_by_reason[reason] += 1

    def describe(self) -> dict[str, Any]:
        """The fields of Triton's ModelStatistics."""
        nothing = Total().as_duration()
        with self.lock:
            totals = {
                **{"success": self.success, "fail": self.failure, "queue": self.waiting},
                **{"compute_input": self.decoding, "compute_infer": self.computing, "compute_output": self.encoding},
                **{"cache_hit": Total(), "cache_miss": Total()},
            }
            return {
                "last_inference": int(self._last_request * 1000),
                "inference_count": self.rows,
                "execution_count": self.batches.count,
                "inference_stats": {name: total.as_duration() for name, total in totals.items()},
                "batch_stats": [
                    {
                        "batch_size": size,
                        "compute_input": nothing,
                        "compute_infer": total.as_duration(),
                        "compute_output": nothing,
                    }
                    for size, total in sorted(self._by_batch_size.items())
                ],
            }
