"""Requests as a client in another language might get them wrong, and the gRPC codes that go with the statuses."""

import grpc
import pytest

from foxfire import Status
from foxfire_proto import STATUS_NAME_KEY
from foxfire_proto.messages import pb
from tests.support.onnxifi import difference, status_of

Code = grpc.StatusCode


def failure_of(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        call(request)
    assert dict(caught.value.trailing_metadata())[STATUS_NAME_KEY] == status_of(caught.value).name
    return status_of(caught.value), caught.value.code()


def test_the_proto_has_the_statuses_of_the_runtime():
    assert dict(pb.Status.items()) == {f"STATUS_{status.name}": status.value for status in Status}


TENSORS = {
    "t2 an unknown type": ({"data_type": 99, "shape": [1], "data": bytes(4)}, Status.INVALID_DATATYPE),
    "t3 too few bytes": ({"data_type": 1, "shape": [2], "data": bytes(7)}, Status.INVALID_SIZE),
    "t3 too many bytes": ({"data_type": 1, "shape": [2], "data": bytes(12)}, Status.INVALID_SIZE),
    "t3 a product that wraps to 0": ({"data_type": 1, "shape": [2**32, 2**32], "data": b""}, Status.INVALID_SHAPE),
    "t3 negative dimensions": ({"data_type": 1, "shape": [-1, -1], "data": bytes(4)}, Status.INVALID_SHAPE),
    "t4 complex64 as 16 bytes": ({"data_type": 14, "shape": [1], "data": bytes(16)}, Status.INVALID_SIZE),
    "t8 elements but no data": ({"data_type": 1, "shape": [2]}, Status.INVALID_MEMORY_LOCATION),
    "a string past its end": ({"data_type": 8, "shape": [1], "data": b"\x09\0\0\0ab"}, Status.INVALID_SIZE),
}


@pytest.mark.parametrize(("tensor", "status"), TENSORS.values(), ids=TENSORS)
def test_a_malformed_tensor(remote, tensor, status):
    request = pb.RunRequest(model="double", inputs=[{"name": "x", "value": {"tensor": tensor}}])
    assert failure_of(remote.stub.Run, request) == (status, Code.INVALID_ARGUMENT)


def test_t8_an_empty_tensor_needs_no_data(remote):
    request = pb.RunRequest(model="double", inputs=[{"value": {"tensor": {"data_type": 1, "shape": [0]}}}])
    assert remote.stub.Run(request).outputs[0].value.tensor.shape == [0]


def test_each_kind_of_status_has_a_fitting_code(remote):
    stub, event = remote.stub, pb.Handle(handle=remote.init_event(""))
    stub.SignalEvent(event)
    assert failure_of(stub.SignalEvent, event) == (Status.INVALID_STATE, Code.FAILED_PRECONDITION)
    assert failure_of(stub.Run, pb.RunRequest()) == (Status.INVALID_GRAPH, Code.NOT_FOUND)
    unsupported = pb.GetBackendInfoRequest(keys=[44])
    assert failure_of(stub.GetBackendInfo, unsupported) == (Status.UNSUPPORTED_ATTRIBUTE, Code.UNIMPLEMENTED)
    raw = remote.channel.unary_unary("/foxfire.v1.Onnxifi/Run")
    assert failure_of(raw, b"\xff\xff") == (Status.INVALID_PROTOBUF, Code.INVALID_ARGUMENT)
    assert stub.KeepAlive(pb.Handles(handles=[event.handle, "event-0"])).handles == ["event-0"]


MODEL = {"model": difference().SerializeToString()}
WEIGHT = {"weight": {"name": "b", "data_type": 1, "shape": [2, 3]}}
UPLOADS = {
    "nothing": ([], Status.INVALID_SIZE),
    "a weight first": ([WEIGHT, MODEL], Status.INVALID_PROTOBUF),
    "options last": ([MODEL, {"options": {}}], Status.INVALID_PROTOBUF),
    "data without a weight": ([MODEL, {"weight_data": bytes(24)}], Status.INVALID_PROTOBUF),
    "an empty part": ([MODEL, {}], Status.INVALID_PROTOBUF),
    "too little data": ([MODEL, WEIGHT, {"weight_data": bytes(23)}], Status.INVALID_SIZE),
    "too much data": ([MODEL, WEIGHT, {"weight_data": bytes(24)}, {"weight_data": b"x"}], Status.INVALID_SIZE),
    "a terabyte announced": ([MODEL, {"weight": {"data_type": 2, "shape": [2**40]}}], Status.NO_SYSTEM_MEMORY),
    "a plan that names a file": ([{"options": {"plan": "plan.json"}}, MODEL], Status.INVALID_PROPERTY),
}


@pytest.mark.parametrize(("parts", "status"), UPLOADS.values(), ids=UPLOADS)
def test_a_malformed_upload(remote, parts, status):
    assert failure_of(remote.stub.InitGraph, (pb.ModelPart(**part) for part in parts))[0] == status
