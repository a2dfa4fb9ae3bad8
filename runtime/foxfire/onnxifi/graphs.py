"""A graph, and the events of its runs."""

import contextvars
import logging
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from foxfire.descriptors import Inputs, Outputs, Result, value_bytes
from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Network, Run, RunSequence
from foxfire.host.running.run import check_seconds
from foxfire.onnxifi.binding import Binding
from foxfire.onnxifi.events import Event
from foxfire.onnxifi.handles import Holdings, Resource
from foxfire.onnxifi.quantized import Scales
from foxfire.tracing import Trace

_log = logging.getLogger("foxfire.onnxifi")

# What an unfinished run and a span count as against max_held_bytes, beyond their tensors.
_RUN_BYTES = 4096
_SPAN_BYTES = 512


@dataclass(frozen=True)
class RunOptions:
    priority: int = 0
    timeout: float | None = None
    trace: Trace | None = None
    on_prepared: Callable[[Run], None] | None = None  # Behind a fence, that is long after the launch.
    sequence: RunSequence | None = None


class Graph(Resource):
    """Unless the caller `lends` its arrays, which means that it will not change them, a run copies its inputs."""

    def __init__(
        self, network: Network, scales: Scales, holdings: Holdings, *, lends: bool, backend: Resource | None = None
    ) -> None:
        super().__init__(backend)
        self.network = network
        self.holdings = holdings
        self.traces_every_run = False
        self.batch_size: int | None = None
        self.released = Event()
        self._scales = scales
        self._lends = lends
        self._binding: Binding | None = None
        self._unfinished: set[RunEvent] = set()
        self._closed = False
        self._lock = threading.Lock()

    def bind(self, inputs: Inputs, outputs: Outputs) -> Binding:
        return Binding(self.network, self._scales, inputs, outputs)

    def set_io(self, inputs: Inputs, outputs: Outputs) -> None:
        self.clear_io()
        binding = self.bind(inputs, outputs)
        self.network.binder.bind_inputs(binding.read(copy=False))
        with self._lock:
            self._check_open()
            self.holdings.hold(self, self.size_of([each.value for _, each in binding.inputs]))
            self._binding = binding

    def clear_io(self) -> None:
        with self._lock:
            self._binding = None
            self.holdings.hold(self, 0)

    def bound(self) -> Binding:
        if (binding := self._binding) is None:
            raise FoxfireError(Status.UNIDENTIFIED_NAME, "the graph has no inputs and outputs; call SetGraphIO first")
        return binding

    def prepare(self, binding: Binding, options: RunOptions) -> Run:
        """Read the inputs, and have the host check them."""
        inputs = binding.read(copy=not self._lends)
        run = self.network.prepare(
            inputs,
            binding.output_names,
            priority=options.priority,
            timeout=options.timeout,
            trace=options.trace,
            sequence=options.sequence,
        )
        if options.on_prepared is not None:
            options.on_prepared(run)
        first: Value = run.inputs[self.network.inputs[0].name] if run.inputs else None
        self.batch_size = next(iter(getattr(first, "shape", ())), None)
        return run

    def size_of(self, values: object) -> int:
        return value_bytes(values) if self.holdings.bounded else 0

    def enter(self, event: "RunEvent") -> None:
        with self._lock:
            self._check_open()
            self._unfinished.add(event)

    def leave(self, event: "RunEvent") -> None:
        with self._lock:
            last = self._closed and self._unfinished == {event}
            self._unfinished.discard(event)
        if last:
            self._unload()

    def release(self) -> Event:
        """Refuse new runs. The event fires when the others have finished and the memory is free."""
        with self._lock:
            idle = not self._closed and not self._unfinished
            self._closed = True
        self.clear_io()
        if idle:
            self._unload()
        return self.released

    def abandon(self, cause: FoxfireError) -> None:
        self.release()
        with self._lock:
            unfinished = list(self._unfinished)
        for event in unfinished:
            event.cancel(cause)

    def _unload(self) -> None:
        """It must not wait: there may be runs without events, whose worker is the caller."""
        self.network.release_then(self.released.signal)

    def _check_open(self) -> None:
        if self._closed:
            raise FoxfireError(Status.INVALID_GRAPH, "the graph has been released")


class GraphSequence(Resource):
    """The state of one stream of runs. It expires as handles do, so the host need not watch it."""

    def __init__(self, graph: Graph, initial: Mapping[str, Any] | None, room: int) -> None:
        super().__init__(graph)
        self._network = graph.network
        self.state = graph.network.open_sequence(initial, room=room, idle_seconds=math.inf)

    def release(self) -> None:
        self._network.close_sequence(self.state)

    def abandon(self, cause: FoxfireError) -> None:
        self.release()


class RunEvent(Event):
    """A run and its output fence. Once `launch` has returned, it is sure to fire, whatever becomes of its handle."""

    def __init__(self, graph: Graph, binding: Binding, options: RunOptions) -> None:
        super().__init__(graph)
        self._graph = graph
        self._binding: Binding | None = binding
        self._options = options
        self._context = contextvars.copy_context()  # A fence fires on another request's thread.
        self._fence: Event | None = None  # Set only while the run waits for it.
        self._run: Run | None = None
        self._cause: FoxfireError | None = None
        self._released = False

    def launch(self, fence: Event | None) -> None:
        check_seconds("timeout", self._options.timeout)
        self._graph.enter(self)
        try:
            if fence is None:
                self._start()
                return
            assert self._binding is not None
            self._hold([each.value for _, each in self._binding.inputs])
        except BaseException:
            self._graph.holdings.hold(self, 0)
            self._graph.leave(self)
            raise
        self._fence = fence
        fence.subscribe(self._pass_fence)
        if self._cause is not None:
            self.cancel(self._cause)

    def signal(self) -> None:
        raise FoxfireError(Status.INVALID_STATE, "the event belongs to a run, which will signal it")

    def cancel(self, cause: FoxfireError) -> None:
        with self._lock:
            self._cause = cause
            fence, self._fence, run = self._fence, None, self._run
        if fence is not None:
            fence.unsubscribe(self._pass_fence)
            self._finish(Result(cause.status, cause.message))
        elif run is not None:
            run.cancel(cause)

    def release(self) -> None:
        self._released = True
        if self.result is not None:
            self._graph.holdings.hold(self, 0)

    def _hold(self, values: object, spans: int = 0) -> None:
        self._graph.holdings.hold(self, _RUN_BYTES + spans * _SPAN_BYTES + self._graph.size_of(values))

    def _pass_fence(self) -> None:
        with self._lock:
            fence, self._fence = self._fence, None
        if fence is None or fence.result is None:  # The run was cancelled first.
            return
        if fence.result.status != Status.SUCCESS:
            prefix = "the input fence failed: "
            self._finish(Result(fence.result.status, prefix + fence.result.message.removeprefix(prefix)))
            return
        try:
            self._context.run(self._start)
        except Exception as error:
            self._finish(_failure(error))

    def _start(self) -> None:
        assert self._binding is not None
        run = self._graph.prepare(self._binding, self._options)
        self._hold(run.inputs)
        self._graph.network.start(run)
        with self._lock:
            self._run, cause = run, self._cause
        if cause is not None:
            run.cancel(cause)
        run.add_done_callback(self._collect)

    def _collect(self, run: Run) -> None:
        assert self._binding is not None
        try:
            result = _failure(run.error) if run.outputs is None else self._binding.write(run.outputs, None)
            if not self._released:
                self._hold(result.outputs, len(self._options.trace.spans) if self._options.trace else 0)
        except Exception as error:
            result = _failure(error)
        self._finish(result)

    def _finish(self, result: Result) -> None:
        self._binding = self._run = None
        trace = self._options.trace
        if result.status != Status.SUCCESS:
            try:
                self._hold(None, len(trace.spans) if trace else 0)
            except FoxfireError:
                trace = None
                self._graph.holdings.hold(self, 0)
        self.fire(replace(result, trace=trace))
        if self._released:
            self._graph.holdings.hold(self, 0)
        self._graph.leave(self)


def _failure(error: Exception | None) -> Result:
    if isinstance(error, FoxfireError):
        return Result(error.status, error.message)
    if isinstance(error, MemoryError):
        return Result(Status.NO_SYSTEM_MEMORY, "out of memory")
    _log.error("a run failed", exc_info=error)
    return Result(Status.INTERNAL_ERROR, f"internal error: {error!r}")
