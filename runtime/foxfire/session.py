"""Running and checking a model in this process."""

import math
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from foxfire.cache.sources import model_source
from foxfire.dtypes import ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.host.devices.spec import with_precision
from foxfire.host.manager import MAX_CALLERS, Batching, HostManager, Network, shared_host
from foxfire.host.placing.plan import PlanSource, read_plan
from foxfire.report import Report
from foxfire.state import CarriedPairs, as_carried
from foxfire.tracing import Trace

if TYPE_CHECKING:
    import onnx

__all__ = ["Session", "SessionSequence", "check"]

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


class Session:
    """A compiled model, which any number of threads may run at once.

    Sessions that name no `devices` share one device for each `backend`, `precision` and number of `threads`. With
    `batching`, calls that are waiting at the same time are computed together, if the model's rows are independent.
    With `carried` pairs the model keeps state from run to run, and is run through `open_sequence`. With
    `precision="fast"`, `cpu` devices compute products and convolutions in scaled 16-bit integers, and `cuda`
    devices in tf32.
    """

    def __init__(
        self,
        model: Model,
        backend: str = "cpu",
        threads: int | None = None,
        *,
        devices: Sequence[str] | None = None,
        plan: PlanSource | os.PathLike[str] = None,
        batching: bool = False,
        carried: CarriedPairs = (),
        precision: str = "exact",
    ) -> None:
        host = _host(backend, threads, devices, precision)
        name = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
        self._network = host.add(
            model_source(model),
            name=name,
            plan=read_plan(plan),
            batching=Batching() if batching else None,
            carried=as_carried(carried),
        )
        self._output_names = [spec.name for spec in self._network.outputs]
        self._release = weakref.finalize(self, self._network.release if devices is None else host.close)
        self._release.atexit = False

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def report(self) -> Report:
        """How and where each node runs."""
        return self._network.report

    def get_inputs(self) -> list[ValueSpec]:
        """The inputs that a run must give."""
        return [spec for spec in self._network.inputs if spec.required or spec.declared.kind == "optional"]

    def get_overridable_initializers(self) -> list[ValueSpec]:
        """The inputs that have a default value in the model."""
        needed = self.get_inputs()
        return [spec for spec in self._network.inputs if spec not in needed]

    def get_outputs(self) -> list[ValueSpec]:
        return list(self._network.outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        priority: int = 0,
        timeout: float | None = None,
        trace: Trace | None = None,
    ) -> list[Any]:
        """The named outputs in that order, or all of them. A lower `priority` goes first; `timeout` is in seconds."""
        network = self._network
        run = network.prepare(input_feed, output_names, priority=priority, timeout=timeout, trace=trace)
        outputs = network.execute(run)
        return list(map(outputs.__getitem__, output_names or self._output_names))

    def open_sequence(self, initial: Mapping[str, Any] | None = None, *, room: int = 0) -> "SessionSequence":
        """A stream of runs with a state of its own, which starts from `initial` for the carried inputs named there.

        Each state that grows has `room` for so many positions from the start.
        """
        return SessionSequence(self, self._network, initial, room)

    def close(self) -> None:
        """Wait for the runs in progress and free the model, as collecting the Session would."""
        self._release()


class SessionSequence:
    """Its runs go one at a time, in order of arrival, and only one that succeeds changes its state."""

    def __init__(self, session: Session, network: Network, initial: Mapping[str, Any] | None, room: int) -> None:
        self._session, self._network = session, network  # Collecting the session would free the model.
        self._sequence = network.open_sequence(initial, room=room, idle_seconds=math.inf)
        self._close = weakref.finalize(self, network.close_sequence, self._sequence)
        self._close.atexit = False

    def __enter__(self) -> "SessionSequence":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        priority: int = 0,
        timeout: float | None = None,
        trace: Trace | None = None,
    ) -> list[Any]:
        """As `Session.run`, without the carried inputs."""
        outputs = self._network.run(
            input_feed, output_names, priority=priority, timeout=timeout, trace=trace, sequence=self._sequence
        )
        return [outputs[name] for name in output_names or outputs]

    def get_state(self) -> dict[str, Any]:
        """A copy of the state, by its inputs' names. Given to `open_sequence`, it resumes or forks this sequence."""
        return self._sequence.read()

    def close(self) -> None:
        """Free the state, as collecting the sequence would. The runs in progress finish first."""
        self._close()


def check(
    model: Model,
    backend: str = "cpu",
    threads: int | None = None,
    *,
    devices: Sequence[str] | None = None,
    plan: PlanSource | os.PathLike[str] = None,
    precision: str = "exact",
) -> Report:
    """What a Session with these arguments would do, found without compiling or reading large weights.

    A fault in the model is not raised: it is the report's status.
    """
    with importing():
        from foxfire.graph.loader import load
    host, plan = _host(backend, threads, devices, precision), read_plan(plan)
    try:
        return host.check(load(model, weights=False), plan)
    except FoxfireError as error:
        return Report(error.status, error.message)


def _host(backend: str, threads: int | None, devices: Sequence[str] | None, precision: str) -> HostManager:
    if not isinstance(backend, str):
        raise FoxfireError(Status.INVALID_PROPERTY, f"backend must be a name such as 'cpu', got {backend!r}")
    if devices is None:
        return shared_host(with_precision([backend], precision)[0], threads)
    host = HostManager(with_precision(devices, precision), threads=threads, max_queue=MAX_CALLERS)
    if backend != "cpu" and all(device.spec.backend != backend for device in host.devices):
        message = f"none of the devices has the backend {backend!r}; with devices, backend may be left out"
        raise FoxfireError(Status.INVALID_PROPERTY, message)
    return host
