"""The calls of `foxfire.onnxifi` made over gRPC, so that one test holds both doors to one contract."""

import grpc
import numpy as np

from foxfire import FoxfireError, Status
from foxfire.descriptors import as_inputs, as_outputs, code_of, succeeded
from foxfire.onnxifi import EventState
from foxfire_proto import STATUS_KEY, codec, messages
from foxfire_proto.messages import pb
from foxfire_proto.onnxifi_pb2_grpc import OnnxifiStub
from tests.support.graphs import parse_model

PATIENCE_SECONDS = 120


def doubling():
    return parse_model("double (float[N] x) => (float[N] y) { y = Add(x, x) }")


def difference():
    return parse_model("""
        difference (float[2,3] a, float[2,3] b) => (float[2,3] minus, float[2,3] plus) {
            minus = Sub(a, b)
            plus = Add(a, b)
        }""")


def lookup():
    """It fails at run time if an index is out of range."""
    text = "lookup (int64[N] index) => (float[N] y) { [first] i = Abs(index) [pick] y = Gather(table, i) }"
    return parse_model(text, table=np.float32([10, 20, 30]))


def counting_loop():
    """It runs for as long as its input says."""
    return parse_model("""
        counting (int64 steps) => (int64 count) {
            zero = Constant<value = int64 {0}>()
            one = Constant<value = int64 {1}>()
            count = Loop(steps, "", zero) <body = body (int64 i, bool c, int64 a) => (bool d, int64 b) {
                d = Identity(c)
                b = Add(a, one)
            }>
        }""")


ENDLESS = {"steps": np.int64(2**62)}


def status_of(failure):
    """The ONNXIFI status in the trailing metadata of a failed call."""
    return Status(int(dict(failure.trailing_metadata())[STATUS_KEY]))


def parts_of(model, weights=(), **options):
    yield pb.ModelPart(options=pb.GraphOptions(**options))
    yield pb.ModelPart(model=model if isinstance(model, bytes) else model.SerializeToString())
    for each in as_inputs(weights):
        shape = each.shape if each.offline else each.value.shape
        header = pb.Weight(name=each.name, data_type=code_of(each), shape=shape, offline=each.offline)
        messages.write_quantization(header, each.quantization)
        yield pb.ModelPart(weight=header)
        if not each.offline:
            data = codec.encode(each.value)
            yield from (pb.ModelPart(weight_data=piece) for piece in (data[:3], data[3:]))


def with_io(request, inputs, outputs=None):
    for each in as_inputs(inputs):
        messages.write_input(request.inputs.add(), each)
    for each in as_outputs(outputs):
        messages.write_output_request(request.outputs.add(), each)
    return request


def _options(priority=0, timeout=None, trace=False):
    level = 0 if trace is True else int(trace)
    return pb.RunOptions(priority=priority, timeout_ms=int(1000 * (timeout or 0)), trace=bool(trace), trace_level=level)


class Remote:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address)
        self.stub = OnnxifiStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def call(self, method, request):
        try:
            return getattr(self.stub, method)(request, timeout=PATIENCE_SECONDS)
        except grpc.RpcError as failure:
            raise FoxfireError(status_of(failure), failure.details()) from None

    def _on(self, method, handle):
        return self.call(method, pb.Handle(handle=handle))

    def get_backend_ids(self):
        return list(self.call("GetBackendIDs", pb.Empty()).handles)

    def release_backend_id(self, backend_id):
        self._on("ReleaseBackendID", backend_id)

    def get_backend_info(self, backend_id, key):
        (entry,) = self.call("GetBackendInfo", pb.GetBackendInfoRequest(backend_id=backend_id, keys=[key])).entries
        return getattr(entry, entry.WhichOneof("value"))

    def get_backend_compatibility(self, backend_id, model, *, plan=None):
        parts = parts_of(model, backend=backend_id, plan=plan)
        return messages.read_report(self.call("GetBackendCompatibility", parts))

    def get_option(self, name):
        return self.call("GetOption", pb.Option(name=name)).value

    def set_option(self, name, value):
        self.call("SetOption", pb.Option(name=name, value=value))

    def init_backend(self, backend_id, properties=None):
        return self.call("InitBackend", pb.InitBackendRequest(backend_id=backend_id, properties=properties)).handle

    def release_backend(self, backend):
        self._on("ReleaseBackend", backend)

    def init_graph(self, backend, model, weights=(), *, properties=None, plan=None):
        return self.call("InitGraph", parts_of(model, weights, backend=backend, properties=properties, plan=plan)).graph

    def get_graph_report(self, graph):
        return messages.read_report(self.call("GetGraphInfo", pb.GetGraphInfoRequest(graph=graph)).report)

    def get_current_batch_size(self, graph):
        return self.call("GetGraphInfo", pb.GetGraphInfoRequest(graph=graph)).current_batch_size

    def set_graph_io(self, graph, inputs, outputs=None):
        self.call("SetGraphIO", with_io(pb.SetGraphIORequest(graph=graph), inputs, outputs))

    def run_graph(self, graph, input_fence=None, **options):
        request = pb.RunGraphRequest(graph=graph, input_fence=input_fence, options=_options(**options))
        return self.call("RunGraph", request).handle

    def set_io_and_run(self, graph, inputs, outputs=None, **options):
        request = pb.RunRequest(graph=graph, options=_options(**options))
        return self.call("SetIOAndRun", with_io(request, inputs, outputs)).handle

    def release_graph(self, graph):
        self._on("ReleaseGraph", graph)

    def init_event(self, backend):
        return self._on("InitEvent", backend).handle

    def signal_event(self, event):
        self._on("SignalEvent", event)

    def cancel_event(self, event):
        self._on("CancelEvent", event)

    def get_event_state(self, event):
        return EventState(self._on("GetEventState", event).state)

    def wait_event(self, event):
        return succeeded(self.wait_event_for(event, 0))

    def wait_event_for(self, event, timeout_ms):
        answer = self.call("WaitEvent", pb.WaitEventRequest(event=event, timeout_ms=timeout_ms))
        return messages.read_result(answer.result) if answer.state == EventState.SIGNALLED else None

    def release_event(self, event):
        self._on("ReleaseEvent", event)
