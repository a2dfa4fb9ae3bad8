"""The host: its devices, and the networks loaded on them."""

from __future__ import annotations

import functools
import gc
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from foxfire import progress, system
from foxfire.cache.sources import ModelSource, as_source
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.host.built import BuiltModel
from foxfire.host.caching import find_or_build
from foxfire.host.devices.device import DeviceManager, Footprint
from foxfire.host.devices.spec import parse_devices
from foxfire.host.network import Network
from foxfire.host.placing.plan import PlanSource, parse_plan
from foxfire.host.running.batching import Batcher, Batching
from foxfire.host.running.job import as_foxfire_error
from foxfire.host.running.run import Run, RunTarget
from foxfire.host.running.scheduler import Scheduler
from foxfire.host.running.sequence import RunSequence
from foxfire.report import Report
from foxfire.state import Carried
from foxfire.tracing import Trace

if TYPE_CHECKING:
    from foxfire.graph.function import Function

__all__ = ["Batching", "HostManager", "Network", "Run", "RunSequence", "shared_host"]

MAX_QUEUE = 256
MAX_HOST_QUEUE = 1024
# The queue of a host whose callers wait for their results. Their number bounds it already.
MAX_CALLERS = 1 << 16


class HostManager:
    """`max_queue` bounds the requests that wait for each network, and `max_host_queue` those for all together.

    `tracer`, if it is set, is asked for a Trace for each run that comes without one. Each of `load_observers`
    is called with each new network and the model that it was made from.
    """

    def __init__(
        self,
        devices: Sequence[str] = ("cpu",),
        *,
        threads: int | None = None,
        max_queue: int = MAX_QUEUE,
        max_host_queue: int | None = None,
    ) -> None:
        if max_host_queue is None:
            max_host_queue = max(MAX_HOST_QUEUE, max_queue)
        if min(max_queue, max_host_queue) < 0:
            raise FoxfireError(Status.INVALID_PROPERTY, "the size of a queue cannot be negative")
        specs = parse_devices(devices, threads)
        backends = [spec.backend for spec in specs]
        self.devices = tuple(DeviceManager(spec, own_pool=backends.count(spec.backend) > 1) for spec in specs)
        self.scheduler = Scheduler(max_host_queue)
        self._max_queue = max_queue
        self.tracer: Callable[[RunTarget], Trace | None] | None = None
        self.load_observers: list[Callable[[Network, ModelSource], None]] = []
        self._networks: dict[Network, object] = {}  # Each with the token that its memory is reserved under.
        self._loading: set[object] = set()
        self._closed = False
        _hosts.add(self)

    def __enter__(self) -> HostManager:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def networks(self) -> list[Network]:
        return list(self._networks)

    @property
    def queue_depth(self) -> int:
        return self.scheduler.queue_depth

    def add_observer(self, observer: Callable[[Run], None]) -> None:
        """Call `observer(run)` for each run that ends, refused ones too, before its waiters wake."""
        self.scheduler.observers += (observer,)

    def remove_observer(self, observer: Callable[[Run], None]) -> None:
        self.scheduler.observers = tuple(each for each in self.scheduler.observers if each != observer)

    def check(self, function: Function, plan: PlanSource = None, carried: Sequence[Carried] = ()) -> Report:
        """What `add` would do now. A fault in the model or the plan is the report's status."""
        with importing():
            from foxfire.host import building
        try:
            return building.check(function, self.devices, plan, carried)
        except FoxfireError as error:
            return Report(error.status, error.message)

    def add(
        self,
        model: Function | ModelSource,
        *,
        name: str,
        plan: PlanSource = None,
        batching: Batching | Batcher | None = None,
        carried: Sequence[Carried] = (),
        max_queue: int | None = None,
    ) -> Network:
        """Optimise, place and compile a model, or take it from the cache. If that fails, the host is left as it was.

        `name` is a label, and need not be unique. `Batching` has effect only if `report.batchable`; a `Batcher` of the
        caller's own answers for itself. With `carried` pairs, each run belongs to a sequence.
        """
        token, source, rows_first = object(), as_source(model), bool(carried) and isinstance(batching, Batching)
        reserve = functools.partial(self._reserve, token)

        def build() -> BuiltModel:
            with importing():
                from foxfire.host import building
            return building.build(source.value, self.devices, plan, carried, rows_first, reserve)

        try:
            self._loading.add(token)
            options = parse_plan(plan), carried, rows_first
            with progress.compiling(name):
                built, cache_use = find_or_build(source, self.devices, options, build, reserve)
            lane = built.start(name, batching, self._max_queue if max_queue is None else max_queue)
            network = Network(self, lane, built.report, cache_use)
            for observer in self.load_observers:
                observer(network, source)
            self._publish(network, token)
        except BaseException as error:
            self._refund(token)
            if isinstance(error, Exception) and not isinstance(error, FoxfireError):
                raise as_foxfire_error(error, "compiling") from error
            raise
        finally:
            self._loading.discard(token)
        del built
        if cache_use.is_worth_a_collection:
            gc.collect()  # The weights are mapped now, and only the cycles of a graph keep the copy that was stored.
        system.return_free_memory()
        return network

    def forget(self, network: Network) -> None:
        """The last step of `Network.release`."""
        if (token := self._networks.get(network)) is not None:
            self._refund(token)
            self._networks.pop(network, None)

    def close(self, *, cancel: bool = False) -> None:
        """Release every network, after its runs have finished or been cancelled."""
        with self.scheduler.lock:
            self._closed = True
            networks = self.networks
        for network in networks:
            network.lane.closed = True
            if cancel:
                network.cancel_runs(FoxfireError(Status.BACKEND_UNAVAILABLE, "the host is closing"))
        for network in networks:
            network.release()
        self.scheduler.close()

    def _reserve(self, token: object, footprints: Mapping[DeviceManager, Footprint]) -> None:
        """Take a model's memory, on all of its devices or on none."""
        with self.scheduler.lock:
            try:
                for device, footprint in footprints.items():
                    device.reserve(token, footprint)
            except FoxfireError:
                self._refund(token)
                raise

    def _publish(self, network: Network, token: object) -> None:
        with self.scheduler.lock:
            if self._closed:
                raise FoxfireError(Status.BACKEND_UNAVAILABLE, "the host has been closed")
            self._networks[network] = token

    def _refund(self, token: object) -> None:
        for device in self.devices:
            device.refund(token)
        system.return_free_memory()

    def _after_fork(self) -> None:
        """The threads that were running or loading a model exist only in the parent."""
        for device in self.devices:
            device.forget_runs()
        self.scheduler.after_fork([network.lane for network in self._networks])
        for token in self._loading.difference(self._networks.values()):
            self._refund(token)
        self._loading.clear()


_hosts: weakref.WeakSet[HostManager] = weakref.WeakSet()


def _after_fork() -> None:
    for host in list(_hosts):
        host._after_fork()


os.register_at_fork(after_in_child=_after_fork)


def shared_host(backend: str = "cpu", threads: int | None = None) -> HostManager:
    """The process's own host for one default device, so that all its users together keep to one thread budget."""
    return _shared_host(backend, system.default_threads() if threads is None else threads)


@functools.cache
def _shared_host(backend: str, threads: int) -> HostManager:
    return HostManager([backend], threads=threads, max_queue=MAX_CALLERS)
