"""One pass over a network's partitions, for a request or for a batch of them."""

import logging
import time
import traceback
from collections.abc import Iterable

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.device import DeviceContext, DeviceManager
from foxfire.host.running.batching import Batcher, split
from foxfire.host.running.route import CompiledPartition, Route
from foxfire.host.running.run import Run
from foxfire.tracing import Trace, TraceLevel

_log = logging.getLogger("foxfire.host")

# What a partition gave, or why it failed.
Outcome = dict[str, Value] | FoxfireError


class Job:
    """`compute` is called without the scheduler's lock, and the other methods with it."""

    def __init__(self, runs: list[Run], route: Route, batcher: Batcher | None) -> None:
        self.runs = runs
        self.rows = runs[0].rows
        self.route = route
        self.ready = list(route.roots)
        self.computing: dict[CompiledPartition, DeviceContext] = {}
        self.error: FoxfireError | None = None
        self.trace = runs[0].trace
        self.results: list[dict[str, Value]] = []
        self._finished: set[CompiledPartition] = set()
        self._values = dict(runs[0].inputs)
        self._readers = dict(route.readers)
        self._batcher = batcher if len(runs) > 1 else None
        if self._batcher is not None:
            self.rows = sum([run.rows for run in runs])
            self._values = {}
            self.trace = Trace(~TraceLevel(0)) if any(run.trace is not None for run in runs) else None

    @property
    def over(self) -> bool:
        return not self.ready and not self.computing

    def begin(self, partition: CompiledPartition, device: DeviceManager) -> DeviceContext:
        """Take one of the device's slots."""
        self.ready.remove(partition)
        context = self.computing[partition] = DeviceContext(device, self.trace)
        device.busy.add(context)
        return context

    def compute(self, partition: CompiledPartition) -> Outcome:
        context, trace = self.computing[partition], self.trace
        device, start_ns = context.device, time.monotonic_ns()
        try:
            if self._batcher is not None and not self.route.parents[partition]:
                self._merge(self._batcher)
            inputs = {name: self._values[name] for name in partition.inputs}
            if self.route.parents[partition]:
                inputs = partition.binder.bind_inputs(inputs)  # Compiled code trusts their declarations.
                self._copied("transfer", start_ns, inputs.values(), device=device.name)
            start_ns = time.monotonic_ns()
            return device.run(partition.executables[device], inputs, self.route.gives[partition], context)
        except Exception as error:
            _forget_locals(error)
            return as_foxfire_error(error, f"device {device.name!r}")
        finally:
            if trace is not None:
                args = {"device": device.name, "requests": str(len(self.runs))}
                trace.add(f"partition {partition.index}", TraceLevel.RUNTIME, start_ns, time.monotonic_ns(), args)

    def end(self, partition: CompiledPartition, outcome: Outcome) -> None:
        context = self.computing[partition]
        context.device.busy.discard(context)
        del self.computing[partition]
        if isinstance(outcome, FoxfireError):
            self.stop(outcome)
        elif self.error is None:
            self._values.update(outcome)
            self._finished.add(partition)
            if len(self._finished) < len(self.route.parents):
                self._move_past(partition)
            else:
                self._share_out()

    def stop(self, cause: FoxfireError) -> None:
        self.error = self.error or cause
        self.ready.clear()
        for context in self.computing.values():
            context.cancel(cause)

    def abandon(self, thread: int, cause: FoxfireError) -> None:
        """Stop, and end the partitions that nobody else will: those of `thread`, and those that no worker has yet."""
        self.stop(cause)
        for partition, context in list(self.computing.items()):
            if context.thread in (None, thread):
                context.device.claim(context, 0)
                self.end(partition, cause)

    def _move_past(self, partition: CompiledPartition) -> None:
        for name in partition.inputs:
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._values[name]
        self.ready += [each for each in self.route.children[partition] if self.route.parents[each] <= self._finished]

    def _merge(self, batcher: Batcher) -> None:
        if not self._values:  # Two roots that start together may both merge, which does no harm.
            start_ns = time.monotonic_ns()
            merged = batcher.merge([run.inputs for run in self.runs])
            self._values.update(merged)
            self._copied("merge", start_ns, merged.values())

    def _share_out(self) -> None:
        if self._batcher is None:
            self.results = [{name: self._values[name] for name in self.runs[0].requested}]
            return
        start_ns = time.monotonic_ns()
        requested = [run.requested for run in self.runs]
        outputs = {name: self._values[name] for names in requested for name in names}
        try:
            self.results = split(outputs, [run.rows for run in self.runs], requested)
        except (FoxfireError, MemoryError) as error:
            self.stop(as_foxfire_error(error, "splitting the batch"))
        self._copied("split", start_ns, outputs.values())

    def _copied(self, name: str, start_ns: int, values: Iterable[Value], **args: str) -> None:
        if self.trace is not None:
            args["bytes"] = str(sum(getattr(value, "nbytes", 0) for value in values))
            self.trace.add(name, TraceLevel.COPY, start_ns, time.monotonic_ns(), args)


def _forget_locals(error: BaseException | None) -> None:
    """A failed run may be kept for long, and its traceback would keep every value that it had computed."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def as_foxfire_error(error: Exception, place: str) -> FoxfireError:
    if isinstance(error, FoxfireError):
        return error
    if isinstance(error, MemoryError):
        return FoxfireError(Status.NO_SYSTEM_MEMORY, f"{place}: the system has no more memory")
    _log.error("unexpected failure in %s", place, exc_info=error)
    failure = FoxfireError(Status.INTERNAL_ERROR, f"{place}: {type(error).__name__}: {' '.join(str(error).split())}")
    failure.__cause__ = error
    return failure
