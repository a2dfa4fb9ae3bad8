"""The calls of foxfire.v1.Onnxifi, from request to response. Each has the name that the .proto file gives it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from foxfire.descriptors import Descriptor, Result, value_bytes
from foxfire.errors import FoxfireError, Status
from foxfire.onnxifi.binding import Binding
from foxfire.onnxifi.constants import BackendInfo, EventState
from foxfire.onnxifi.events import Event
from foxfire.onnxifi.graphs import Graph, RunOptions
from foxfire.onnxifi.library import Library
from foxfire_proto import messages
from foxfire_proto.messages import pb
from foxfire_server.door.budgets import Budget
from foxfire_server.door.shared_memory import SharedRegions
from foxfire_server.door.visit import Visit
from foxfire_server.onnxifi.regions import open_region
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.onnxifi.uploads import Upload
from foxfire_server.repository.manager import Repository

MAX_RESULT_BYTES = 2**31 - 2**20  # Protobuf's limit, less room for the rest of the message.


class OnnxifiCalls:
    """A call that returns None answers Empty."""

    def __init__(
        self, library: Library, settings: OnnxifiSettings, repository: Repository, regions: SharedRegions
    ) -> None:
        self._library = library
        self._settings = settings
        self._repository = repository
        self._regions = regions
        self._waits = Budget("max_waits", settings.max_waits)

    def GetBackendIDs(self, request: Any, visit: Visit) -> Any:
        return pb.Handles(handles=self._library.get_backend_ids())

    def ReleaseBackendID(self, request: Any, visit: Visit) -> None:
        self._library.release_backend_id(request.handle)

    def GetBackendInfo(self, request: Any, visit: Visit) -> Any:
        response = pb.BackendInfo()
        for key in dict.fromkeys(request.keys or BackendInfo):
            value = self._library.get_backend_info(request.backend_id, key)
            response.entries.add(
                key=key, name=BackendInfo(key).name, **{"text" if isinstance(value, str) else "number": value}
            )
        return response

    def GetBackendCompatibility(self, upload: Upload, visit: Visit) -> Any:
        options, model = upload.options(), upload.model()
        upload.refuse_weights()
        report = self._library.get_backend_compatibility(options.backend, model, plan=options.plan or None)
        return messages.report_message(report)

    def InitBackend(self, request: Any, visit: Visit) -> Any:
        return self._handle(self._library.init_backend(request.backend_id, request.properties))

    def ReleaseBackend(self, request: Any, visit: Visit) -> None:
        self._library.release_backend(request.handle)

    def InitGraph(self, upload: Upload, visit: Visit) -> Any:
        options = upload.options()
        handle = self._library.init_graph(
            options.backend,
            upload.model(),
            upload.weights(),
            properties=options.properties,
            plan=options.plan or None,
            carried=[messages.read_carried(each) for each in options.carried],
        )
        graph = self._library.graphs.get(handle)
        if visit.left:  # Nobody will ever have the handle.
            self._library.graphs.pop(handle).release()
        return self._describe(graph, handle)

    def GetGraphInfo(self, request: Any, visit: Visit) -> Any:
        with self._target(request, visit, counted=False) as graph:
            return self._describe(graph, request.graph)

    def ReleaseGraph(self, request: Any, visit: Visit) -> None:
        self._block(self._library.graphs.pop(request.handle).release(), None, visit)

    def Run(self, request: Any, visit: Visit) -> Any:
        with self._target(request, visit, counted=True) as graph:
            binding, options = graph.bind(*self._descriptors(request)), self._options(graph, request.options)
            run = graph.prepare(binding, options)
            visit.follow(run)
            result = binding.write(graph.network.execute(run), options.trace)
        response = pb.Result()
        _write_result(response, result)
        return response

    def SetIOAndRun(self, request: Any, visit: Visit) -> Any:
        with self._target(request, visit, counted=True) as graph:
            binding = graph.bind(*self._descriptors(request))
            return self._launch(graph, binding, self._options(graph, request.options), None, visit)

    def SetGraphIO(self, request: Any, visit: Visit) -> None:
        graph = self._library.graphs.get(request.graph)
        graph.clear_io()  # Also if the request does not decode.
        graph.set_io(*self._descriptors(request))

    def RunGraph(self, request: Any, visit: Visit) -> Any:
        graph = self._library.graphs.get(request.graph)
        visit.count_in(self._repository.other_runs)
        fence = self._library.events.get(request.input_fence) if request.input_fence else None
        return self._launch(graph, graph.bound(), self._options(graph, request.options), fence, visit)

    def InitSequence(self, request: Any, visit: Visit) -> Any:
        initial = {name: messages.read_value(value) for name, value in request.initial.items()}
        return self._handle(self._library.init_sequence(request.graph, initial, room=request.room))

    def ReleaseSequence(self, request: Any, visit: Visit) -> None:
        self._library.release_sequence(request.handle)

    def InitEvent(self, request: Any, visit: Visit) -> Any:
        return self._handle(self._library.init_event(request.handle))

    def SignalEvent(self, request: Any, visit: Visit) -> None:
        self._library.signal_event(request.handle)

    def CancelEvent(self, request: Any, visit: Visit) -> None:
        self._library.cancel_event(request.handle)

    def GetEventState(self, request: Any, visit: Visit) -> Any:
        result = self._library.events.get(request.handle).result
        return _event_status(result and Result(result.status, result.message))

    def WaitEvent(self, request: Any, visit: Visit) -> Any:
        event = self._library.events.get(request.event)
        if event.result is None:
            self._waits.take()
            try:
                self._block(event, request.timeout_ms / 1000, visit)
            finally:
                self._waits.give_back()
        result = event.result
        event.collected = result is not None
        return _event_status(result)

    def ReleaseEvent(self, request: Any, visit: Visit) -> None:
        self._library.release_event(request.handle)

    def KeepAlive(self, request: Any, visit: Visit) -> Any:
        tables = self._library.tables
        return pb.Handles(handles=[each for each in request.handles if not any(table.find(each) for table in tables)])

    def GetOption(self, request: Any, visit: Visit) -> Any:
        return pb.Option(name=request.name, value=self._library.get_option(request.name))

    def SetOption(self, request: Any, visit: Visit) -> None:
        self._library.set_option(request.name, request.value)

    @contextmanager
    def _target(self, request: Any, visit: Visit, *, counted: bool) -> Iterator[Graph]:
        """A request that is `counted` goes into the statistics of what it names."""
        if request.WhichOneof("target") == "model":
            visit.model, visit.version = request.model, request.model_version
            model = self._repository.acquire(request.model, request.model_version)
            try:
                if counted:
                    visit.count_in(model.statistics, model.version)
                yield self._library.served(model.network)
            finally:
                self._repository.release(model)
        elif not request.graph:
            raise FoxfireError(Status.INVALID_GRAPH, "the request names neither a graph nor a served model")
        else:
            graph = self._library.graphs.get(request.graph)
            if counted:
                visit.count_in(self._repository.other_runs)
            with graph.pinned():
                yield graph

    def _launch(self, graph: Graph, binding: Binding, options: RunOptions, fence: Event | None, visit: Visit) -> Any:
        """The call is answered at once, and its run is counted when the event fires."""
        sequel = visit.sequel()
        handle = self._library.launch(graph, binding, replace(options, on_prepared=sequel.follow), fence)
        event = self._library.events.get(handle)
        event.subscribe(lambda: _count(sequel, event.result))
        return self._handle(handle)

    def _descriptors(self, request: Any) -> tuple[list[Descriptor], list[Descriptor]]:
        inputs = [open_region(self._regions, "input", messages.read_input(each)) for each in request.inputs]
        outputs = [open_region(self._regions, "output", messages.read_output_request(each)) for each in request.outputs]
        return inputs, outputs

    def _options(self, graph: Graph, options: Any) -> RunOptions:
        trace = options.trace and (options.trace_level or True)
        return self._library.run_options(
            graph, options.priority, options.timeout_ms / 1000 or None, trace, options.sequence
        )

    def _handle(self, handle: str) -> Any:
        return pb.Handle(handle=handle, lifetime_seconds=self._settings.handle_seconds)

    def _describe(self, graph: Graph, handle: str) -> Any:
        return pb.GraphInfo(
            graph=handle,
            lifetime_seconds=self._settings.handle_seconds if handle else 0,
            inputs=map(messages.spec_message, graph.network.inputs),
            outputs=map(messages.spec_message, graph.network.outputs),
            report=messages.report_message(graph.network.report),
            current_batch_size=graph.batch_size,
        )

    def _block(self, event: Event, seconds: float | None, visit: Visit) -> None:
        """Until the event fires, the time is up or the client leaves."""
        wake, longest = threading.Event(), self._settings.max_wait_seconds
        visit.on_leave(wake.set)
        with event.pinned():
            event.wait(min(seconds or longest, longest), wake)


def _count(visit: Visit, result: Result | None) -> None:
    assert result is not None
    if result.status is Status.SUCCESS:
        visit.succeed()
    else:
        visit.fail(FoxfireError(result.status, result.message))


def _event_status(result: Result | None) -> Any:
    response = pb.EventStatus(state=EventState.NONSIGNALLED if result is None else EventState.SIGNALLED)
    if result is not None:
        _write_result(response.result, result)
    return response


def _write_result(message: Any, result: Result) -> None:
    if (size := value_bytes(result.outputs)) > MAX_RESULT_BYTES:
        cause = f"the outputs have {size} bytes, and a message holds {MAX_RESULT_BYTES}"
        raise FoxfireError(Status.NO_SYSTEM_MEMORY, f"{cause}; ask for fewer, or use shared memory")
    messages.write_result(message, result)
