"""Prometheus metrics. They are worked out when scraped, so that a request pays only for its Statistics."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector

from foxfire.errors import Status
from foxfire.host.manager import HostManager
from foxfire_server.door.budgets import Budgets
from foxfire_server.door.stalls import Stalls
from foxfire_server.door.statistics import Statistics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MODEL = ("model", "version")
_STATES = ("READY", "LOADING", "UNLOADING", "UNAVAILABLE")
# Name, field of Statistics, units in one of the metric's, and help.
_HISTOGRAMS = (
    ("foxfire_request_seconds", "success", 1e9, "Time to answer an inference request that succeeded."),
    ("foxfire_queue_seconds", "queue", 1e9, "Time that a run waited."),
    ("foxfire_compute_seconds", "compute", 1e9, "Time that a run computed."),
    ("foxfire_batch_rows", "batches", 1, "Rows in one execution."),
)


class CountedModel(Protocol):
    name: str
    version: str
    statistics: Statistics

    @property
    def queue_depth(self) -> int: ...


class CountedModels(Protocol):
    other_runs: Statistics  # Of the graphs that clients load for themselves.

    def serving(self) -> Sequence[CountedModel]: ...

    def states(self) -> list[dict[str, str]]: ...


class Metrics(Collector):
    def __init__(self, budgets: Budgets, stalls: Stalls) -> None:
        self._budgets, self._stalls = budgets, stalls
        self._registry = CollectorRegistry()
        self._errors = Counter("foxfire_errors", "Requests that failed.", ["status"], registry=self._registry)
        self.http_connections = Gauge("foxfire_http_connections", "Open HTTP connections.", registry=self._registry)
        self.displaced_connections = Counter(
            "foxfire_http_connections_displaced", "Idle connections closed to make room.", registry=self._registry
        )
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def add_models(self, host: HostManager, models: CountedModels) -> None:
        self._registry.register(_ModelMetrics(host, models))

    def count_error(self, status: Status) -> None:
        self._errors.labels(status.name).inc()

    def families(self) -> Iterable[Metric]:
        return self._registry.collect()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        admitted = {(budget.name,): budget.used for budget in self._budgets}
        yield _gauge("foxfire_admitted", "How much of an admission limit is in use.", ("limit",), admitted)
        yield CounterMetricFamily("foxfire_stalled_clients", "Clients cut off for stalling.", self._stalls.count)


class _ModelMetrics(Collector):
    def __init__(self, host: HostManager, models: CountedModels) -> None:
        self._host, self._models = host, models

    def collect(self) -> Iterator[Metric]:
        models, others = self._models.serving(), self._models.other_runs
        served = {(model.name, model.version): model.statistics for model in models}
        everything = {**served, ("", ""): others}
        yield from _histograms(everything)
        # A dashboard that lists the models should not show a nameless one where nobody loads graphs.
        yield from _tritons_counters(everything if others.success.count or others.failure.count else served)
        current = {entry["name"]: entry["state"] for entry in self._models.states()}
        states = {(name, state): int(state == now) for name, now in current.items() for state in _STATES}
        yield _gauge("foxfire_model_state", "1 for the state that a model is in.", ("model", "state"), states)
        depths = {(model.name, model.version): model.queue_depth for model in models}
        yield _gauge("foxfire_queue_depth", "Runs that wait for a model.", _MODEL, depths)
        yield _gauge("nv_inference_pending_request_count", "As foxfire_queue_depth.", _MODEL, depths)
        yield _gauge("foxfire_host_queue_depth", "Runs that wait, in all.", (), {(): self._host.queue_depth})
        used = {(device.name,): device.used_bytes for device in self._host.devices}
        yield _gauge("foxfire_device_memory_used_bytes", "Memory accounted to a device.", ("device",), used)
        idle = {(device.name,): device.idle_bytes for device in self._host.devices}
        yield _gauge("foxfire_device_memory_idle_bytes", "Working memory kept between runs.", ("device",), idle)
        budgets = {(device.name,): device.memory_bytes for device in self._host.devices}
        yield _gauge("foxfire_device_memory_limit_bytes", "A device's memory budget.", ("device",), budgets)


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
    failures = UnknownMetricFamily("nv_inference_request_failure", "As in Triton.", labels=(*_MODEL, "reason"))
    for labels, each in models.items():
        for reason, count in each.failures_by_reason.items():
            failures.add_metric((*labels, reason.name), count)
        values = {
            "request_success": each.success.count,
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
    yield failures
