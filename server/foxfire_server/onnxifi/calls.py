"""The calls of foxfire.v1.Onnxifi, from request to response. Each has the name that the .proto file gives it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import grpc

from foxfire.descriptors import Descriptor, Result, value_bytes
from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Network
from foxfire.onnxifi.constants import BackendInfo, EventState
from foxfire.onnxifi.events import Event
from foxfire.onnxifi.graphs import Graph, RunOptions
from foxfire.onnxifi.library import Library
from foxfire_proto import messages
from foxfire_proto.messages import pb
from foxfire_server.door.budgets import Budget
from foxfire_server.door.shared_memory import Regions
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.onnxifi.uploads import Upload
from foxfire_server.onnxifi.windows import open_window

Context: TypeAlias = grpc.ServicerContext
# From a served model's name and version to its network, which accepts runs while it is entered.
Served: TypeAlias = Callable[[str, str], AbstractContextManager[Network]]

MAX_RESULT_BYTES = 2**31 - 2**20  # Protobuf's limit, less room for the rest of the message.


class Calls:
    """A call that returns None answers Empty."""

    def __init__(self, library: Library, settings: OnnxifiSettings, served: Served, regions: Regions) -> None:
        self._library = library
        self._settings = settings
        self._served = served
        self._regions = regions
        self._waits = Budget("max_waits", settings.max_waits)

    def GetBackendIDs(self, request: Any, context: Context) -> Any:
        return pb.Handles(handles=self._library.get_backend_ids())

    def ReleaseBackendID(self, request: Any, context: Context) -> None:
        self._library.release_backend_id(request.handle)

    def GetBackendInfo(self, request: Any, context: Context) -> Any:
        response = pb.BackendInfo()
        for key in dict.fromkeys(request.keys or BackendInfo):
            value = self._library.get_backend_info(request.backend_id, key)
            response.entries.add(
                key=key, name=BackendInfo(key).name, **{"text" if isinstance(value, str) else "number": value}
            )
        return response

    def GetBackendCompatibility(self, upload: Upload, context: Context) -> Any:
        options, model = upload.options(), upload.model()
        upload.refuse_weights()
        report = self._library.get_backend_compatibility(options.backend, model, plan=options.plan or None)
        return messages.report_message(report)

    def InitBackend(self, request: Any, context: Context) -> Any:
        return self._handle(self._library.init_backend(request.backend_id, request.properties))

    def ReleaseBackend(self, request: Any, context: Context) -> None:
        self._library.release_backend(request.handle)

    def InitGraph(self, upload: Upload, context: Context) -> Any:
        options = upload.options()
        handle = self._library.init_graph(
            options.backend, upload.model(), upload.weights(), properties=options.properties, plan=options.plan or None
        )
        graph = self._library.graphs.get(handle)
        if not context.is_active():  # Nobody will ever have the handle.
            self._library.graphs.pop(handle).release()
        return self._describe(graph, handle)

    def GetGraphInfo(self, request: Any, context: Context) -> Any:
        with self._target(request) as graph:
            return self._describe(graph, request.graph)

    def ReleaseGraph(self, request: Any, context: Context) -> None:
        self._block(self._library.graphs.pop(request.handle).release(), None, context)

    def Run(self, request: Any, context: Context) -> Any:
        with self._target(request) as graph:
            binding, options = graph.bind(*self._descriptors(request)), self._options(graph, request.options)
            run = graph.prepare(binding, options)
            if not context.add_callback(run.cancel):
                raise FoxfireError(Status.CANCELLED, "the client has left")
            result = binding.write(graph.network.execute(run), options.trace)
        response = pb.Result()
        _write_result(response, result)
        return response

    def SetIOAndRun(self, request: Any, context: Context) -> Any:
        with self._target(request) as graph:
            binding = graph.bind(*self._descriptors(request))
            return self._handle(self._library.launch(graph, binding, self._options(graph, request.options)))

    def SetGraphIO(self, request: Any, context: Context) -> None:
        graph = self._library.graphs.get(request.graph)
        graph.clear_io()  # Also if the request does not decode.
        graph.set_io(*self._descriptors(request))

    def RunGraph(self, request: Any, context: Context) -> Any:
        graph = self._library.graphs.get(request.graph)
        fence = self._library.events.get(request.input_fence) if request.input_fence else None
        return self._handle(self._library.launch(graph, graph.bound(), self._options(graph, request.options), fence))

    def InitEvent(self, request: Any, context: Context) -> Any:
        return self._handle(self._library.init_event(request.handle))

    def SignalEvent(self, request: Any, context: Context) -> None:
        self._library.signal_event(request.handle)

    def CancelEvent(self, request: Any, context: Context) -> None:
        self._library.cancel_event(request.handle)

    def GetEventState(self, request: Any, context: Context) -> Any:
        result = self._library.events.get(request.handle).result
        return _event_status(result and Result(result.status, result.message))

    def WaitEvent(self, request: Any, context: Context) -> Any:
        event = self._library.events.get(request.event)
        if event.result is None:
            self._waits.take()
            try:
                self._block(event, request.timeout_ms / 1000, context)
            finally:
                self._waits.give_back()
        result = event.result
        event.collected = result is not None
        return _event_status(result)

    def ReleaseEvent(self, request: Any, context: Context) -> None:
        self._library.release_event(request.handle)

    def KeepAlive(self, request: Any, context: Context) -> Any:
        tables = self._library.tables
        return pb.Handles(handles=[each for each in request.handles if not any(table.find(each) for table in tables)])

    def GetOption(self, request: Any, context: Context) -> Any:
        return pb.Option(name=request.name, value=self._library.get_option(request.name))

    def SetOption(self, request: Any, context: Context) -> None:
        self._library.set_option(request.name, request.value)

    @contextmanager
    def _target(self, request: Any) -> Iterator[Graph]:
        if request.WhichOneof("target") == "model":
            with self._served(request.model, request.model_version) as network:
                yield self._library.served(network)
        elif not request.graph:
            raise FoxfireError(Status.INVALID_GRAPH, "the request names neither a graph nor a served model")
        else:
            graph = self._library.graphs.get(request.graph)
            with graph.pinned():
                yield graph

    def _descriptors(self, request: Any) -> tuple[list[Descriptor], list[Descriptor]]:
        inputs = [open_window(self._regions, "input", messages.read_input(each)) for each in request.inputs]
        outputs = [open_window(self._regions, "output", messages.read_output_request(each)) for each in request.outputs]
        return inputs, outputs

    def _options(self, graph: Graph, options: Any) -> RunOptions:
        trace = options.trace and (options.trace_level or True)
        return self._library.run_options(graph, options.priority, options.timeout_ms / 1000 or None, trace)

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

    def _block(self, event: Event, seconds: float | None, context: Context) -> None:
        """Until the event fires, the time is up or the client leaves."""
        wake, longest = threading.Event(), self._settings.max_wait_seconds
        if context.add_callback(wake.set):
            with event.pinned():
                event.wait(min(seconds or longest, longest), wake)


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
