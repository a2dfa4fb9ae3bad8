"""One pass over a network's partitions, for a request or for a batch of them."""

import logging
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from foxfire.backends.protocol import Executable
from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.host.binder import Binder
from foxfire.host.devices.device import DeviceContext, DeviceManager
from foxfire.host.running.batching import Batcher, split
from foxfire.host.running.run import Run
from foxfire.tracing import Trace, TraceLevel

_log = logging.getLogger("foxfire.host")


@dataclass(frozen=True, eq=False)
class CompiledPartition:
    """A compiled partition, with an Executable on each device that holds a replica of it."""

    index: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    executables: Mapping[DeviceManager, Executable]
    binder: Binder

    @classmethod
    def compile(cls, index: int, function: Function, devices: Iterable[DeviceManager]) -> "CompiledPartition":
        inputs, outputs = (tuple(spec.name for spec in specs) for specs in (function.inputs, function.outputs))
        executables = {device: device.backend.compile(function) for device in devices}
        return cls(index, inputs, outputs, executables, Binder(function.inputs, function.outputs, {}))

    def idle_device(self) -> DeviceManager | None:
        idlest = None
        for device in self.executables:
            if device.free_slots > (idlest.free_slots if idlest else 0):
                idlest = device
        return idlest


class Route:
    """The stages that some outputs depend on, what each must give, and which stages it waits for."""

    def __init__(self, stages: Sequence[CompiledPartition], outputs: Iterable[str]) -> None:
        self.readers = Counter(outputs)
        self.gives: dict[CompiledPartition, tuple[str, ...]] = {}
        for stage in reversed(stages):
            if names := tuple(name for name in stage.outputs if name in self.readers):
                self.gives[stage] = names
                self.readers.update(stage.inputs)
        self.parents: dict[CompiledPartition, set[CompiledPartition]] = {}
        self.children: dict[CompiledPartition, list[CompiledPartition]] = {}
        givers: dict[str, CompiledPartition] = {}
        for stage, names in reversed(self.gives.items()):
            self.parents[stage] = {givers[name] for name in stage.inputs if name in givers}
            self.children[stage] = []
            for parent in self.parents[stage]:
                self.children[parent].append(stage)
            givers |= dict.fromkeys(names, stage)
        self.roots = [stage for stage, parents in self.parents.items() if not parents]


class Job:
    """`compute` is called without the scheduler's lock, and the other methods with it."""

    def __init__(self, runs: list[Run], route: Route, batcher: Batcher | None) -> None:
        self.runs = runs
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
            self._values = {}
            self.trace = Trace(~TraceLevel(0)) if any(run.trace is not None for run in runs) else None

    @property
    def over(self) -> bool:
        return not self.ready and not self.computing

    def begin(self, stage: CompiledPartition, device: DeviceManager) -> None:
        self.ready.remove(stage)
        self.computing[stage] = DeviceContext(device, self.trace)

    def compute(self, stage: CompiledPartition) -> dict[str, Value] | FoxfireError:
        context, trace = self.computing[stage], self.trace
        device, start_ns = context.device, time.monotonic_ns()
        try:
            if self._batcher is not None and not self.route.parents[stage]:
                self._merge(self._batcher)
            inputs = {name: self._values[name] for name in stage.inputs}
            if self.route.parents[stage]:
                inputs = stage.binder.bind_inputs(inputs)  # Compiled code relies on what its inputs are declared to be.
                self._copied("transfer", start_ns, inputs.values(), device=device.name)
            start_ns = time.monotonic_ns()
            return device.run(stage.executables[device], inputs, self.route.gives[stage], context)
        except Exception as error:
            _forget_locals(error)
            return as_foxfire_error(error, f"device {device.name!r}")
        finally:
            if trace is not None:
                args = {"device": device.name, "requests": str(len(self.runs))}
                trace.add(f"partition {stage.index}", TraceLevel.RUNTIME, start_ns, time.monotonic_ns(), args)

    def end(self, stage: CompiledPartition, outcome: dict[str, Value] | FoxfireError) -> None:
        del self.computing[stage]
        if isinstance(outcome, FoxfireError):
            self.stop(outcome)
        elif self.error is None:
            self._values.update(outcome)
            self._finished.add(stage)
            if len(self._finished) < len(self.route.parents):
                self._move_past(stage)
            else:
                self._share_out()

    def stop(self, cause: FoxfireError) -> None:
        self.error = self.error or cause
        self.ready.clear()
        for context in self.computing.values():
            context.cancel(cause)

    def _move_past(self, stage: CompiledPartition) -> None:
        for name in stage.inputs:
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._values[name]
        self.ready += [each for each in self.route.children[stage] if self.route.parents[each] <= self._finished]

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
