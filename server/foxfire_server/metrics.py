"""Prometheus metrics. They are worked out when scraped, so that a request pays only for its Statistics."""

import itertools
import logging
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager
from foxfire_server.door.budgets import Budget
from foxfire_server.door.logs import log
from foxfire_server.door.statistics import Statistics
from foxfire_server.repository.manager import Repository

_MODEL = ("model", "version")
# Name, field of Statistics, units in one of the metric's, and help.
_HISTOGRAMS = (
    ("foxfire_request_seconds", "success", 1e9, "Time to answer an Open Inference request that succeeded."),
    ("foxfire_queue_seconds", "queue", 1e9, "Time that a run waited."),
    ("foxfire_compute_seconds", "compute", 1e9, "Time that a run computed."),
    ("foxfire_batch_rows", "batches", 1, "Rows in one execution."),
)


class Metrics(Collector):
    def __init__(self, host: HostManager, repository: Repository, budgets: Sequence[Budget]) -> None:
        self._host, self._repository, self._budgets = host, repository, budgets
        self._registry = CollectorRegistry()
        self._errors = Counter("foxfire_errors", "Requests that failed.", ["status"], registry=self._registry)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def failure(self, error: Exception, call: str) -> FoxfireError:
        """Count and log a request's failure, and give what the client is told."""
        if isinstance(error, MemoryError):
            error = FoxfireError(Status.NO_SYSTEM_MEMORY, "the server has too little memory for this request")
        if not isinstance(error, FoxfireError):
            log("server fault", logging.ERROR, exc_info=error, call=call)
            error = FoxfireError(Status.INTERNAL_ERROR, f"{type(error).__name__} in the server; its log has the cause")
        self._errors.labels(error.status.name).inc()
        level = logging.ERROR if error.status is Status.INTERNAL_ERROR else logging.DEBUG
        log("request failed", level, call=call, status=error.status.name, error=error.message[:1000])
        return error

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        models = self._repository.serving()
        statistics = {(model.name, model.version): model.statistics for model in models}
        yield from _histograms({**statistics, ("", ""): self._repository.other_runs})
        yield from _tritons_counters(statistics)
        depths = {(model.name, model.version): model.network.queue_depth for model in models}
        yield _gauge("foxfire_queue_depth", "Runs that wait for a model.", _MODEL, depths)
        yield _gauge("nv_inference_pending_request_count", "As foxfire_queue_depth.", _MODEL, depths)
        yield _gauge("foxfire_host_queue_depth", "Runs that wait, in all.", (), {(): self._host.queue_depth})
        used = {(device.name,): device.used_bytes for device in self._host.devices}
        yield _gauge("foxfire_device_memory_used_bytes", "Memory accounted to a device.", ("device",), used)
        idle = {(device.name,): device.idle_bytes for device in self._host.devices}
        yield _gauge("foxfire_device_memory_idle_bytes", "Working memory kept between runs.", ("device",), idle)
        budgets = {(device.name,): device.memory_bytes for device in self._host.devices}
        yield _gauge("foxfire_device_memory_limit_bytes", "A device's memory budget.", ("device",), budgets)
        admitted = {(budget.name,): budget.used for budget in self._budgets}
        yield _gauge("foxfire_admitted", "How much of an admission limit is in use.", ("limit",), admitted)


def _gauge(name: str, help: str, labels: Sequence[str], values: dict) -> Metric:
    family = GaugeMetricFamily(name, help, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _histograms(models: dict[tuple[str, str], Statistics]) -> Iterator[Metric]:
    for name, field, unit, help in _HISTOGRAMS:
        family = HistogramMetricFamily(name, help, labels=_MODEL)
        for labels, statistics in models.items():
            histogram = getattr(statistics, field)
            with statistics.lock:
                counts, total = list(itertools.accumulate(histogram.buckets)), histogram.sum
            bounds = [*(str(bound / unit) for bound in histogram.bounds), "+Inf"]
            family.add_metric(labels, list(zip(bounds, counts, strict=True)), total / unit)
        yield family


def _tritons_counters(models: dict[tuple[str, str], Statistics]) -> Iterator[Metric]:
    """Under Triton's names, for existing dashboards. They are untyped because a counter's name must end in _total."""
    families: dict[str, UnknownMetricFamily] = {}
    for labels, each in models.items():
        values = {
            "request_success": each.success.count,
            "request_failure": each.failure.count,
            "count": each.rows,
            "exec_count": each.batches.count,
            "request_duration_us": each.success.sum // 1000,
            "queue_duration_us": each.queue.sum // 1000,
            "compute_input_duration_us": each.decoding.sum // 1000,
            "compute_infer_duration_us": each.compute.sum // 1000,
            "compute_output_duration_us": each.encoding.sum // 1000,
        }
        for name, value in values.items():
            if name not in families:
                families[name] = UnknownMetricFamily(f"nv_inference_{name}", "As in Triton.", labels=_MODEL)
            families[name].add_metric(labels, value)
    yield from families.values()
