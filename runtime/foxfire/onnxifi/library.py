"""The ONNXIFI calls. `foxfire.onnxifi` is one Library, and each gRPC service is a door onto another."""

import logging
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from foxfire.cache.sources import ModelSource
from foxfire.descriptors import Inputs, Outputs, Result, succeeded
from foxfire.errors import FoxfireError, Status
from foxfire.graph.loader import Source, load
from foxfire.host.manager import HostManager, Network
from foxfire.host.placing.plan import PlanSource, parse_plan
from foxfire.onnxifi.backends import EXTENSIONS, InitializedBackend, backend_info, traces_every_run
from foxfire.onnxifi.binding import Binding
from foxfire.onnxifi.constants import EventState
from foxfire.onnxifi.events import Event
from foxfire.onnxifi.graphs import Graph, GraphSequence, RunEvent, RunOptions
from foxfire.onnxifi.handles import HandleLimits, HandleTable, Holdings
from foxfire.onnxifi.options import Options
from foxfire.onnxifi.quantized import Scales, find_scales
from foxfire.onnxifi.weights import supply_weights
from foxfire.report import Report
from foxfire.state import CarriedPairs, as_carried
from foxfire.tracing import Trace, trace_level

_log = logging.getLogger("foxfire.onnxifi")

# Graphs come and go with their clients, so in metrics and traces they share one name.
NETWORK_NAME = "onnxifi"


class Library:
    """A caller that `lends` its arrays promises not to change them, which saves copying them."""

    def __init__(self, options: Options, bounds: HandleLimits | None = None, *, lends: bool = False) -> None:
        self._options = options
        self._bounds = bounds = bounds or HandleLimits()
        self._lends = lends
        self._id = f"id-{secrets.token_hex(16)}"
        self._holdings = Holdings(bounds.max_held_bytes)
        self._served_scales: weakref.WeakKeyDictionary[Network, Scales] = weakref.WeakKeyDictionary()
        lifetime = bounds.handle_seconds
        self.backends = HandleTable[InitializedBackend](
            "backend", Status.INVALID_BACKEND, "max_events", bounds.max_events, lifetime
        )
        self.graphs = HandleTable[Graph]("graph", Status.INVALID_GRAPH, "max_graphs", bounds.max_graphs, lifetime)
        self.events = HandleTable[Event]("event", Status.INVALID_EVENT, "max_events", bounds.max_events, lifetime)
        self.sequences = HandleTable[GraphSequence](
            "sequence", Status.INVALID_STATE, "max_events", bounds.max_events, lifetime
        )
        self.tables: tuple[HandleTable[Any], ...] = (self.events, self.sequences, self.graphs, self.backends)

    def get_backend_ids(self) -> list[str]:
        """There is one, for all the devices together. It stays valid as long as the process runs."""
        return [self._id]

    def release_backend_id(self, backend_id: str) -> None:
        self._host_of(backend_id)

    def get_backend_info(self, backend_id: str, key: int) -> int | str:
        info = backend_info(self._host_of(backend_id), self._bounds.max_graphs)
        if key not in info:
            raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, f"backend info key {key!r} is not supported")
        return info[key]

    def get_backend_compatibility(self, backend_id: str, model: Source, *, plan: PlanSource = None) -> Report:
        """How and where each node would run. A fault in the model is not raised: it is the report's status."""
        host, plan = self._host_of(backend_id), parse_plan(plan)
        try:
            return host.check(load(model, weights=False), plan)
        except FoxfireError as error:
            return Report(error.status, error.message)

    def get_extension_function_address(self, backend_id: str, name: str) -> Callable[..., Any]:
        self._host_of(backend_id)
        if name not in EXTENSIONS:
            raise FoxfireError(Status.UNIDENTIFIED_NAME, f"there is no extension function {name!r}")
        return getattr(self, EXTENSIONS[name])

    def get_option(self, name: str) -> str:
        return self._options.get(name)

    def set_option(self, name: str, value: str) -> None:
        self._options.set(name, str(value))

    def init_backend(self, backend_id: str, properties: Mapping[int, int] | None = None) -> str:
        self._host_of(backend_id)
        return self.backends.add(InitializedBackend(properties or {}))

    def release_backend(self, backend: str) -> None:
        owner = self.backends.get(backend)
        if count := sum(graph.parent is owner for graph in self.graphs.values()):
            raise FoxfireError(Status.INVALID_STATE, f"the backend still has {count} graph(s); release them first")
        self.backends.pop(backend)

    def init_graph(
        self,
        backend: str,
        model: Source,
        weights: Inputs = (),
        *,
        properties: Mapping[int, int] | None = None,
        plan: PlanSource = None,
        carried: CarriedPairs = (),
    ) -> str:
        """Compile a model. `weights` is read one at a time, so it may be a generator. Every byte is copied."""
        owner, traced, plan = self._backend(backend), traces_every_run(properties or {}), parse_plan(plan)
        self.graphs.check_room()
        with owner.pinned():
            function = supply_weights(load(model), weights, copy=not self._lends)
            scales = find_scales(function)
            network = self._options.host.add(
                function, name=NETWORK_NAME, plan=plan, batching=owner.batching, carried=as_carried(carried)
            )
        graph = Graph(network, scales, self._holdings, lends=self._lends, backend=owner)
        graph.traces_every_run = traced
        if owner.logs_loads:
            _log.info("loaded a graph of %d nodes: %s", len(network.report.nodes), network.report.status.name)
        try:
            return self.graphs.add(graph)
        except FoxfireError:
            network.release()
            raise

    def get_graph_report(self, graph: str) -> Report:
        """How the graph was placed. Its status is the one that ONNXIFI has InitGraph return: SUCCESS or FALLBACK."""
        return self.graphs.get(graph).network.report

    def set_graph_io(self, graph: str, inputs: Inputs, outputs: Outputs = None) -> None:
        """Bind the buffers that `run_graph` uses. They are not copied. A failed call leaves the graph unbound."""
        self.graphs.get(graph).set_io(inputs, outputs)

    def run_graph(
        self,
        graph: str,
        input_fence: str | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        trace: bool | int = False,
        sequence: str | None = None,
    ) -> str:
        """Return the output event of a run that reads its inputs and starts when `input_fence` fires."""
        target, fence = self.graphs.get(graph), self.events.get(input_fence) if input_fence else None
        return self.launch(target, target.bound(), self.run_options(target, priority, timeout, trace, sequence), fence)

    def set_io_and_run(
        self,
        graph: str,
        inputs: Inputs,
        outputs: Outputs = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        trace: bool | int = False,
        sequence: str | None = None,
    ) -> str:
        """Copy the inputs, queue a run and return its output event. The binding of `set_graph_io` is left as it is."""
        target = self.graphs.get(graph)
        return self.launch(
            target, target.bind(inputs, outputs), self.run_options(target, priority, timeout, trace, sequence)
        )

    def get_current_batch_size(self, graph: str) -> int:
        """The first dimension of the first input of the graph's latest run."""
        if (size := self.graphs.get(graph).batch_size) is None:
            raise FoxfireError(Status.INVALID_STATE, "the graph has had no run whose first input has a dimension")
        return size

    def release_graph(self, graph: str) -> None:
        """Block until the graph's runs have finished, those behind an input fence too, and free it."""
        self.graphs.pop(graph).release().wait()

    def init_sequence(self, graph: str, initial: Mapping[str, Any] | None = None, *, room: int = 0) -> str:
        """A state for runs to carry, which starts from `initial` for the carried inputs named there."""
        sequence = GraphSequence(self.graphs.get(graph), initial, room)
        try:
            return self.sequences.add(sequence)
        except FoxfireError:
            sequence.release()
            raise

    def release_sequence(self, sequence: str) -> None:
        """Its state is freed once its queued runs have finished. Those still behind a fence will be refused."""
        self.sequences.pop(sequence).release()

    def init_event(self, backend: str) -> str:
        return self.events.add(Event(self._backend(backend)))

    def signal_event(self, event: str) -> None:
        self.events.get(event).signal()

    def cancel_event(self, event: str) -> None:
        """Stop the event's run. An event that has not fired yet fires with CANCELLED."""
        self.events.get(event).cancel(FoxfireError(Status.CANCELLED, "the event was cancelled"))

    def get_event_state(self, event: str) -> EventState:
        return EventState.NONSIGNALLED if self.events.get(event).result is None else EventState.SIGNALLED

    def wait_event(self, event: str) -> Result:
        """Block until the event fires, and raise its status if that is a failure. Ctrl-C cancels the event's run."""
        result = _wait(self.events.get(event), None)
        assert result is not None
        return succeeded(result)

    def wait_event_for(self, event: str, timeout_ms: float) -> Result | None:
        """The result, a failed run's too, or None if the time is up first. As in ONNXIFI, 0 waits for ever."""
        return _wait(self.events.get(event), timeout_ms / 1000 or None)

    def release_event(self, event: str) -> None:
        """Its run goes on. An event from `init_event` that has not fired is cancelled, with the runs behind it."""
        self.events.pop(event).release()

    # The rest is shared with the gRPC service.

    def run_options(
        self, graph: Graph, priority: int, timeout: float | None, trace: bool | int, sequence: str | None
    ) -> RunOptions:
        state = self.sequences.get(sequence).state if sequence else None
        if not trace and not graph.traces_every_run:
            return RunOptions(priority, timeout, sequence=state)
        level = self._options.trace_level if trace is True or not trace else trace_level(trace)
        return RunOptions(priority, timeout, Trace(level), sequence=state)

    def launch(self, graph: Graph, binding: Binding, options: RunOptions, fence: Event | None = None) -> str:
        event = RunEvent(graph, binding, options)
        handle = self.events.add(event)
        try:
            event.launch(fence)
        except BaseException:
            self.events.pop(handle)
            raise
        return handle

    def note_served(self, network: Network, model: ModelSource) -> None:
        """A load observer: a network keeps nothing of its graph, so this is when its quantization can be read."""
        self._served_scales[network] = model.fact(find_scales)

    def served(self, network: Network) -> Graph:
        """A graph without a handle, for one call, on a network that someone else owns."""
        return Graph(network, self._served_scales[network], self._holdings, lends=self._lends)

    def _backend(self, handle: str) -> InitializedBackend:
        return self.backends.get(handle) if handle else InitializedBackend({})

    def _host_of(self, backend_id: str) -> HostManager:
        if backend_id not in ("", self._id):
            raise FoxfireError(Status.INVALID_ID, "unknown backend ID; GetBackendIDs lists those that there are")
        return self._options.host


def _wait(event: Event, timeout: float | None) -> Result | None:
    try:
        return event.wait(timeout)
    except KeyboardInterrupt:
        if isinstance(event, RunEvent):
            event.cancel(FoxfireError(Status.CANCELLED, "the wait for the run was interrupted"))
        raise
