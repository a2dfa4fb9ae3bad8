"""The host: its devices, and the networks loaded on them."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence

from foxfire import system
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.host.carried import Carrying, carry
from foxfire.host.devices.device import DeviceManager
from foxfire.host.devices.spec import parse_devices
from foxfire.host.network import Network
from foxfire.host.placing.placement import Placement, place
from foxfire.host.placing.plan import PlanSource, parse_plan
from foxfire.host.running.batching import Batcher, Batching, RaggedRows, StackedRows, SteppedSequences
from foxfire.host.running.itinerary import CompiledPartition
from foxfire.host.running.job import as_foxfire_error
from foxfire.host.running.lane import Lane
from foxfire.host.running.run import Run, RunTarget
from foxfire.host.running.scheduler import Scheduler
from foxfire.host.running.sequence import RunSequence
from foxfire.report import Report
from foxfire.state import Carried
from foxfire.tracing import Trace

__all__ = ["Batching", "HostManager", "Network", "Run", "RunSequence", "shared_host"]

MAX_QUEUE = 256
MAX_HOST_QUEUE = 1024
# The queue of a host whose callers wait for their results. Their number bounds it already.
MAX_CALLERS = 1 << 16


class HostManager:
    """`max_queue` bounds the requests that wait for each network, and `max_host_queue` those for all together.

    `tracer`, if it is set, is asked for a Trace for each run that comes without one. Each of `load_observers`
    is called with each new network and the Function that it was made from.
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
        self.load_observers: list[Callable[[Network, Function], None]] = []
        self._networks: dict[Network, object] = {}  # Each with the token that its memory is reserved under.
        self._loading: set[object] = set()
        self._closed = False
        _hosts.add(self)

    def __enter__(self) -> "HostManager":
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
        try:
            return self._place(carry(function, carried).function, plan).report
        except FoxfireError as error:
            return Report(error.status, error.message)

    def add(
        self,
        function: Function,
        *,
        name: str,
        plan: PlanSource = None,
        batching: Batching | Batcher | None = None,
        carried: Sequence[Carried] = (),
        max_queue: int | None = None,
    ) -> Network:
        """Optimise, place and compile a model. If that fails, the host is left as it was.

        `name` is a label, and need not be unique. `Batching` has effect only if `report.batchable`; a `Batcher` of the
        caller's own answers for itself. With `carried` pairs, each run belongs to a sequence.
        """
        token = object()
        try:
            self._loading.add(token)
            carrying = carry(function, carried, rows_first=isinstance(batching, Batching))
            placement = self._reserve(carrying.function, plan, token)
            partitions = [
                CompiledPartition.compile(index, partition.piece.function, partition.devices, placement.packed)
                for index, partition in enumerate(placement.partitions)
            ]
            batcher = _batcher(batching, carrying, placement.report)
            max_queue = self._max_queue if max_queue is None else max_queue
            lane = Lane(name, partitions, carrying.binder, carrying.states, batcher, max_queue)
            network = Network(self, lane, placement.report)
            for observer in self.load_observers:
                observer(network, function)
            self._publish(network, token)
        except BaseException as error:
            self._refund(token)
            if isinstance(error, Exception) and not isinstance(error, FoxfireError):
                raise as_foxfire_error(error, "compiling") from error
            raise
        finally:
            self._loading.discard(token)
        del placement, carrying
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

    def _place(self, function: Function, plan: PlanSource) -> Placement:
        try:
            return place(function, self.devices, parse_plan(plan))
        except FoxfireError:
            raise
        except Exception as error:
            raise as_foxfire_error(error, "placing the model") from error

    def _reserve(self, function: Function, plan: PlanSource, token: object) -> Placement:
        """Place a model and take its memory, on all of its devices or on none."""
        while True:
            before = [device.resident for device in self.devices]
            placement = self._place(function, plan)
            if not placement.report.ok:
                raise FoxfireError(placement.report.status, placement.report.message)
            with self.scheduler.lock:
                try:
                    for device, footprint in placement.footprints.items():
                        device.reserve(token, footprint)
                    return placement
                except FoxfireError:
                    self._refund(token)
                    if before == [device.resident for device in self.devices]:
                        raise
                    # Another load took the room meanwhile, and there may be room elsewhere.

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


def _batcher(batching: Batching | Batcher | None, carrying: Carrying, report: Report) -> Batcher | None:
    if not isinstance(batching, Batching):
        return batching
    if not report.batchable:
        return None
    inputs, defaults = carrying.function.inputs, carrying.function.defaults
    if carrying.states:
        return SteppedSequences(batching, inputs, defaults, [state.input for state in carrying.states])
    if report.unpadded_outputs:
        return RaggedRows(batching, inputs, defaults, report.unpadded_outputs)
    return StackedRows(batching, inputs, defaults)


_hosts: "weakref.WeakSet[HostManager]" = weakref.WeakSet()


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
