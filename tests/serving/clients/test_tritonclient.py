"""NVIDIA's client, unmodified, over gRPC and over HTTP."""

import json
import queue
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

from tests.serving import models
from tests.serving.wire import X, occupied


class Triton:
    """One of the two clients, and its module as `api`."""

    def __init__(self, api, address):
        self.api, self.client = api, api.InferenceServerClient(address)

    def inputs(self, arrays, **options):
        tensors = [self.api.InferInput(k, list(v.shape), np_to_triton_dtype(v.dtype)) for k, v in arrays.items()]
        return [
            each.set_data_from_numpy(array, **options) for each, array in zip(tensors, arrays.values(), strict=True)
        ]

    def infer(self, model, arrays, **options):
        return self.client.infer(model, self.inputs(arrays), **options)


@pytest.fixture(params=["grpc", "http"])
def triton(request, server):
    triton = Triton(getattr(tritonclient, request.param), getattr(server, request.param))
    with triton.client:
        yield triton


def plain(answer, wrapper=None):
    if not isinstance(answer, Message):
        return answer
    fields = MessageToDict(answer, preserving_proto_field_name=True)
    return fields[wrapper] if wrapper else fields


def test_health_metadata_and_config(triton):
    client = triton.client
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("versioned", "2")
    assert not client.is_model_ready("broken") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in plain(client.get_server_metadata())["extensions"]
    assert plain(client.get_model_metadata("versioned"))["versions"] == ["1", "2", "10"]
    config = plain(client.get_model_config("scores"), "config")
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (8, "TYPE_FP32")


@pytest.mark.parametrize("datatype", [each for each in models.DATATYPES if each != "BF16"])
def test_each_datatype(triton, datatype):
    sent = models.example(datatype)[::-1].copy()
    if datatype == "BYTES":
        sent = np.array([each.encode() for each in sent], object)
    got = triton.infer("identities", {datatype: sent}).as_numpy(f"{datatype}_out")
    assert got.dtype == sent.dtype and got.tolist() == sent.tolist()


def test_scalars_empty_tensors_and_zipmap(triton):
    result = triton.infer("scalar", {"x": np.float32([1, 2]), "k": np.array(3, np.float32)})
    assert result.as_numpy("y").tolist() == [3, 6] and result.as_numpy("j").tolist() == -3
    assert triton.infer("affine", {"x": X[:0]}).as_numpy("y").shape == (0, 4)
    assert triton.infer("zipmap", {"x": X[:, :2]}).as_numpy("table").tolist() == [[1, 4]]


def test_versions_classification_and_parameters(triton):
    options = {"request_id": "mine", "priority": 1, "timeout": 60_000_000, "parameters": {"note": "hello"}}
    result = triton.infer("versioned", {"x": X}, model_version="2", **options)
    assert np.array_equal(result.as_numpy("y"), 2 * X + 2) and plain(result.get_response())["id"] == "mine"
    result = triton.infer("scores", {"x": X}, outputs=[triton.api.InferRequestedOutput("y", class_count=2)])
    assert result.as_numpy("y").tolist() == [[b"9.000000:1:east", b"7.000000:3:west"]]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, algorithm):
    prefixes = ["request_", "response_"] if triton.api is tritonclient.http else [""]
    options = {f"{prefix}compression_algorithm": algorithm for prefix in prefixes}
    many = X.repeat(500, 0)
    assert np.array_equal(triton.infer("affine", {"x": many}, **options).as_numpy("z"), -many)


def test_errors(triton, server, stub):
    def error_of(*arguments, **options):
        with pytest.raises(InferenceServerException) as caught:
            triton.infer(*arguments, **options)
        return caught.value.status().removeprefix("StatusCode."), caught.value.message()

    status, message = error_of("absent", {"x": X})
    assert status in ("NOT_FOUND", "404") and message.startswith("Request for unknown model")
    status, message = error_of("affine", {"x": X[:, :2]})
    assert status in ("INVALID_ARGUMENT", "400") and "expected shape [-1, 4]" in message
    with occupied(server, stub):
        status, message = error_of("affine", {"x": X}, timeout=1000)
    assert status in ("UNAVAILABLE", "503") and message.startswith("Request timeout expired")


def test_the_repository_and_statistics(triton, name):
    client = triton.client
    files = {"file:2/model.onnx": models.affine(5).SerializeToString()}
    client.load_model(name, config=json.dumps({"backend": "onnxruntime"}), files=files)
    assert {"name": name, "version": "2", "state": "READY"} in plain(client.get_model_repository_index(), "models")
    assert np.array_equal(triton.infer(name, {"x": X.repeat(3, 0)}).as_numpy("y")[0], 2 * X[0] + 5)
    (statistics,) = plain(client.get_inference_statistics(name))["model_stats"]
    assert (int(statistics["inference_count"]), int(statistics["execution_count"])) == (3, 1)
    client.unload_model(name)
    assert not client.is_model_ready(name)
    with pytest.raises(InferenceServerException, match="HTML"):
        client.load_model("broken")


def test_shared_memory(triton, name):
    handle = shared_memory.create_shared_memory_region(name, f"/{name}", 64)
    try:
        shared_memory.set_shared_memory_region(handle, [X])
        triton.client.register_system_shared_memory(name, f"/{name}", 64)
        assert name in str(triton.client.get_system_shared_memory_status())
        source, target = triton.api.InferInput("x", [1, 4], "FP32"), triton.api.InferRequestedOutput("z")
        source.set_shared_memory(name, 16)
        target.set_shared_memory(name, 16, offset=32)
        result = triton.client.infer("affine", [source], outputs=[target, triton.api.InferRequestedOutput("y")])
        assert np.array_equal(result.as_numpy("y"), 2 * X + 1)
        assert shared_memory.get_contents_as_numpy(handle, np.float32, [4], offset=32).tolist() == [-1, -4, -2, -3]
        triton.client.unregister_system_shared_memory()
        assert name not in str(triton.client.get_system_shared_memory_status())
    finally:
        shared_memory.destroy_shared_memory_region(handle)


def test_json_tensors_and_asynchronous_http(server):
    triton = Triton(tritonclient.http, server.http)
    sent = {"FP32": np.float32([np.nan, -np.inf, 0.1]), "BYTES": np.array(models.STRINGS, object)}
    outputs = [triton.api.InferRequestedOutput(f"{each}_out", binary_data=False) for each in sent]
    with triton.client:
        call = triton.client.async_infer("identities", triton.inputs(sent, binary_data=False), outputs=outputs)
        result = call.get_result()
    for datatype, array in sent.items():
        np.testing.assert_array_equal(result.as_numpy(f"{datatype}_out"), array)


def test_streaming(server):
    triton, replies = Triton(tritonclient.grpc, server.grpc), queue.SimpleQueue()
    with triton.client as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for index, model in enumerate(["affine", "absent", "versioned"]):
            client.async_stream_infer(model, triton.inputs({"x": X}), request_id=str(index))
        client.stop_stream()
    first, second, third = (replies.get_nowait() for _ in range(3))
    assert np.array_equal(first.as_numpy("y"), 2 * X + 1) and np.array_equal(third.as_numpy("y"), 2 * X + 10)
    assert "unknown model" in second.message() and third.get_response().id == "2"


@pytest.mark.parametrize("order", [1, -1])
def test_the_server_and_the_client_share_a_process(order):
    modules = ", ".join(["foxfire_server.server", "tritonclient.grpc"][::order])
    subprocess.run([sys.executable, "-c", f"import {modules}"], check=True)
