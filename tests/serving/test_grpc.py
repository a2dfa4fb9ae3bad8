"""Open Inference over gRPC."""

import json
import queue

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from foxfire_client import Client
from tests.serving import models
from tests.serving.wire import Code, X, arrays_of, fails, occupied, parameters, request, spin_request
from tests.support.server import wait_until


def test_health_and_reflection(stub):
    assert stub.call("ServerLive").live and stub.call("ServerReady").ready
    health = health_pb2_grpc.HealthStub(stub.channel)
    for service in ("", "inference.GRPCInferenceService", "foxfire.v1.Onnxifi"):
        assert health.Check(health_pb2.HealthCheckRequest(service=service)).status == 1
    with fails(Code.NOT_FOUND, "'other'"):
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    database = ProtoReflectionDescriptorDatabase(stub.channel)
    services = database.get_services()
    assert {"foxfire.v1.Onnxifi", "grpc.health.v1.Health", "inference.GRPCInferenceService"} < set(services)
    for service in services:
        assert database.FindFileContainingSymbol(service).service


@pytest.mark.parametrize(
    ("name", "version", "ready"),
    [
        ("affine", "", True),
        ("versioned", "2", True),
        ("versioned", "3", False),
        ("broken", "", False),
        ("?", "", False),
    ],
)
def test_model_ready(stub, name, version, ready):
    assert stub.call("ModelReady", name=name, version=version).ready is ready


def test_metadata_has_the_batch_axis_and_config_leaves_it_out(stub):
    metadata, config = stub.call("ModelMetadata", name="affine"), stub.call("ModelConfig", name="affine").config
    assert [(each.name, each.datatype, list(each.shape)) for each in metadata.inputs] == [("x", "FP32", [-1, 4])]
    assert [(each.name, list(each.dims)) for each in config.output] == [("y", [4]), ("z", [4])]
    assert config.max_batch_size == 32 and config.HasField("dynamic_batching")
    assert stub.call("ModelConfig", name="scalar").config.max_batch_size == 0
    assert "system_shared_memory" in stub.call("ServerMetadata").extensions


def test_versions(stub):
    assert stub.call("ModelMetadata", name="versioned").versions == ["1", "2", "10"]
    for asked, ran in (("", 10), ("2", 2)):
        response = stub.send(request("versioned", {"x": X}, ["y"], version=asked, id="mine"))
        assert (response.model_name, response.model_version, response.id) == ("versioned", str(ran), "mine")
        assert arrays_of(response).keys() == {"y"}
        assert np.array_equal(arrays_of(response)["y"], 2 * X + ran)


@pytest.mark.parametrize("datatype", models.DATATYPES)
@pytest.mark.parametrize("count", [2, 0])
def test_each_datatype_travels_raw(stub, datatype, count):
    sent = models.example(datatype)[::-1][3 - count :]
    (got,) = stub.infer("identities", {datatype: sent}, [f"{datatype}_out"]).values()
    assert got.dtype == sent.dtype and got.tolist() == sent.tolist()


@pytest.mark.parametrize(
    ("datatype", "field"),
    [("BOOL", "bool"), ("INT8", "int"), ("UINT16", "uint"), ("UINT64", "uint64"), ("FP64", "fp64"), ("BYTES", "bytes")],
)
def test_typed_contents(stub, datatype, field):
    sent = models.example(datatype)[::-1]
    message = request("identities", {datatype: sent}, [f"{datatype}_out"])
    del message.raw_input_contents[:]
    values = [each.encode() if isinstance(each, str) else each for each in sent.tolist()]
    getattr(message.inputs[0].contents, f"{field}_contents").extend(values)
    assert arrays_of(stub.send(message))[f"{datatype}_out"].tolist() == sent.tolist()


def test_scalars_over_both_services(server, stub):
    feed = {"x": np.array([1, 2], np.float32), "k": np.array(3, np.float32)}
    with Client(server.grpc) as client:
        for outputs in (stub.infer("scalar", feed), client.model("scalar").run(feed)):
            assert outputs["y"].tolist() == [3, 6] and outputs["j"].tolist() == -3


def test_zipmap_travels_as_its_table(stub):
    scores = np.array([[0.25, 0.75], [1, 0]], np.float32)
    response = stub.send(request("zipmap", {"x": scores}))
    assert np.array_equal(arrays_of(response)["table"], scores)
    assert json.loads(response.outputs[0].parameters["labels"].string_param) == ["cat", "dog"]
    best = stub.infer("zipmap", {"x": scores}, {"table": {"classification": 1}})
    assert best["table"].tolist() == [["0.750000:1:dog"], ["1.000000:0:cat"]]


def test_classification(stub):
    top = {"y": {"classification": 2}}
    assert stub.infer("scores", {"x": X}, top)["y"].tolist() == [["9.000000:1:east", "7.000000:3:west"]]
    unbatched = stub.infer("identities", {"INT8": np.int8([-128, 5, 5])}, {"INT8_out": {"classification": 9}})
    assert unbatched["INT8_out"].tolist() == ["5:1", "5:2", "-128:0"]


def test_parameters_of_the_user_and_compression_change_nothing(stub):
    message = request("affine", {"x": X}, mine="text", triton_enable_empty_final_response=True, sequence_id=0)
    assert np.array_equal(arrays_of(stub.send(message, compression=grpc.Compression.Gzip))["z"], -X)


def changed(edit):
    message = request("affine", {"x": X})
    edit(message)
    return message


def shaped(*shape, data=None):
    message = request("affine", {"x": X})
    message.inputs[0].shape[:] = shape
    message.raw_input_contents[0] = X.tobytes() if data is None else data
    return message


def strings(data):
    message = request("identities", {"BYTES": np.array(["a"], object)})
    message.raw_input_contents[0] = data
    return message


def repeat_input(message):
    message.inputs.append(message.inputs[0])
    message.raw_input_contents.append(X.tobytes())


BAD = Code.INVALID_ARGUMENT
MALFORMED = {
    "not protobuf": (b"\xff\xff\xff", BAD, "not a ModelInferRequest"),
    "too few bytes": (shaped(2, 4), BAD, "needs 32 bytes, got 16"),
    "too many bytes": (shaped(1, 4, data=bytes(17)), BAD, "needs 16 bytes, got 17"),
    "negative size": (shaped(-1, 4), BAD, "negative"),
    "two negative sizes": (shaped(-1, -4), BAD, "negative"),
    "size that wraps round to the data": (shaped((1 << 62) + 1, 4), BAD, "overflows"),
    "terabytes": (shaped(1 << 38, 4), Code.RESOURCE_EXHAUSTED, "max_tensor_bytes"),
    "too many axes": (shaped(*[1] * 100), BAD, "at most 64"),
    "wrong shape": (shaped(2, 2), BAD, "expected shape [-1, 4]"),
    "wrong type": (request("affine", {"x": X.astype(np.float64)}), BAD, "expected datatype FP32, got 'FP64'"),
    "wrong input name": (request("affine", {"image": X}), BAD, "no input 'image'; it has 'x'"),
    "missing input": (request("affine", {}), BAD, "'x' is missing"),
    "repeated input": (changed(repeat_input), BAD, "input 'x' is given twice"),
    "repeated output": (changed(lambda m: [m.outputs.add(name="y") for _ in "12"]), BAD, "output 'y' is given twice"),
    "wrong output name": (request("affine", {"x": X}, ["w"]), BAD, "no output 'w'"),
    "spare raw entry": (changed(lambda m: m.raw_input_contents.append(b"")), BAD, "expected 1 entries"),
    "raw and typed": (changed(lambda m: m.inputs[0].contents.fp32_contents.append(1)), BAD, "either"),
    "string longer than its data": (strings(b"\xff\xff\xff\xffa"), BAD, "4-byte length"),
    "string that is not UTF-8": (strings(b"\x01\0\0\0\xff"), BAD, "UTF-8"),
    "model name with path parts": (request("../affine", {"x": X}), BAD, "path parts"),
    "very long name": (request("affine", {"ž" * 100_000: X}), BAD, "it has 'x'"),
    "unknown model": (request("other", {"x": X}), Code.NOT_FOUND, "Request for unknown model"),
    "unknown version": (request("affine", {"x": X}, version="../1"), Code.NOT_FOUND, "no version '../1'"),
    "model that did not load": (request("broken", {"x": X}), Code.UNAVAILABLE, "HTML"),
    "more rows than configured": (request("scores", {"x": X.repeat(9, 0)}), BAD, "max_batch_size is 8"),
    "index out of range": (request("lookup", {"i": [5]}), BAD, "Gather"),
    "negative priority": (request("affine", {"x": X}, priority=-1), BAD, "'priority'"),
    "timeout as text": (request("affine", {"x": X}, timeout="1s"), BAD, "'timeout'"),
    "negative classification": (request("affine", {"x": X}, {"y": {"classification": -1}}), BAD, "'classification'"),
    "sequence": (request("affine", {"x": X}, sequence_id=7), Code.UNIMPLEMENTED, "sequence_id"),
}


@pytest.mark.parametrize(("message", "code", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_request_fails_alone(stub, message, code, cause):
    with fails(code, cause):
        stub.send(message)
    good = request("affine", {"x": X})
    before, bad, after = stub.stream(iter([good, message, good]))
    assert cause in bad.error_message
    for reply in (before, after):
        assert np.array_equal(arrays_of(reply.infer_response)["z"], -X)


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_message_over_the_limit_is_refused(stub, compression):
    with fails(Code.RESOURCE_EXHAUSTED):
        stub.send(request("affine", {"x": np.zeros((1 << 20, 4), np.float32)}), compression=compression)
    assert stub.infer("affine", {"x": np.zeros((5 << 16, 4), np.float32)})["y"].min() == 1  # Over gRPC's default.


def test_a_stream_answers_in_order_across_models(stub):
    sent = [request(("affine", "versioned")[index % 2], {"x": X + index}, id=str(index)) for index in range(12)]
    first, *replies = stub.stream(iter([spin_request(500), *sent]))
    assert first.infer_response.model_name == "spin"
    assert [each.infer_response.id for each in replies] == [each.id for each in sent]
    for index, reply in enumerate(replies):
        assert reply.infer_response.parameters["triton_final_response"].bool_param
        assert np.array_equal(arrays_of(reply.infer_response)["z"], -X - index)


def test_a_stream_can_end_with_the_status_of_its_first_failure(stub):
    (reply,) = stub.stream(iter([request("other", {}, id="mine")]))
    assert reply.infer_response.id == "mine"
    with fails(Code.NOT_FOUND, "'other'"):
        list(stub.stream(iter([request("other", {})]), metadata=[("triton_grpc_error", "true")]))


def test_idle_streams_are_bounded_and_hold_nothing_else_up(server, stub):
    idle = queue.SimpleQueue()
    streams = [stub.stream(iter(idle.get, None)) for _ in range(4)]
    wait_until(lambda: server.metric("foxfire_admitted", limit="max_streams") == 4)
    with fails(Code.UNAVAILABLE, "max_streams is 4"):
        list(stub.stream(iter([])))
    assert np.array_equal(stub.infer("affine", {"x": X})["z"], -X)
    for stream in streams:
        stream.cancel()
        idle.put(None)
    wait_until(lambda: not server.metric("foxfire_admitted"))


def test_a_cancelled_stream_drops_its_queued_work(server, stub):
    before = stub.statistics("affine").execution_count
    with occupied(server, stub):
        stream = stub.stream(iter([request("affine", {"x": X})] * 3))
        wait_until(lambda: server.metric("foxfire_queue_depth", model="affine"))
        stream.cancel()
        wait_until(lambda: not server.metric("foxfire_admitted", limit="max_streams"))
    wait_until(lambda: not server.metric("foxfire_admitted"))
    assert stub.statistics("affine").execution_count == before


def test_shared_memory(stub, name, shared_object):
    def window(offset, size):
        return {"shared_memory_region": name, "shared_memory_offset": offset, "shared_memory_byte_size": size}

    def through(source, target):
        message = request("scalar", {"x": np.float32([0, 0]), "k": np.float32(3)}, {"y": target, "j": {}})
        del message.raw_input_contents[0]
        for key, value in parameters(**source).items():
            message.inputs[0].parameters[key].MergeFrom(type(message.inputs[0].parameters[key])(**value))
        return stub.send(message)

    shared_object.write_bytes(bytes(72) + np.float32([1, 2]).tobytes() + bytes(176))
    stub.call("SystemSharedMemoryRegister", name=name, key=f"/{name}", offset=64, byte_size=64)
    assert stub.call("SystemSharedMemoryStatus").regions[name].byte_size == 64
    response = through(window(8, 8), window(32, 32))
    assert list(response.raw_output_contents) == [b"", np.float32(-3).tobytes()]
    assert np.frombuffer(shared_object.read_bytes(), np.float32)[24:27].tolist() == [3, 6, 0]
    refusals = {
        "do not fit shared memory region": (window(60, 8), {}),
        "at offset 9223372036854775807": (window(8, 8), window((1 << 63) - 1, 8)),
        "'shared_memory_offset'": (window(-8, 8), {}),
        "needs 8 bytes, got 4": (window(8, 4), {}),
        "8 bytes do not fit the 4": (window(8, 8), window(0, 4)),
        "needs both": ({"shared_memory_region": name}, {}),
        "classification": (window(8, 8), window(0, 8) | {"classification": 1}),
    }
    for cause, windows in refusals.items():
        with fails(BAD, cause):
            through(*windows)
    shared_object.write_bytes(b"")
    with fails(BAD, "has 0"):
        through(window(8, 8), {})
    stub.call("SystemSharedMemoryUnregister", name=name)
    with fails(BAD, "not registered"):
        through(window(8, 8), {})


def test_a_region_must_lie_inside_a_shared_memory_object(stub, name, shared_object):
    refusals = {
        "reaches byte 257": (name, 1, 256),
        "reaches byte 18446744073709551616": (name, (1 << 64) - 1, 1),
        "one name": (f"../shm/{name}", 0, 1),
        "No such file": (f"{name}-absent", 0, 1),
    }
    for cause, (key, offset, size) in refusals.items():
        with fails(BAD, cause):
            stub.call("SystemSharedMemoryRegister", name=name, key=key, offset=offset, byte_size=size)


def test_the_stages_of_requests_have_one_count_even_after_a_failed_run(stub):
    stub.infer("lookup", {"i": [0]})
    with fails(Code.INVALID_ARGUMENT):
        stub.infer("lookup", {"i": [1000]})
    found = stub.statistics("lookup").inference_stats
    stages = found.queue, found.compute_input, found.compute_infer, found.compute_output
    assert {each.count for each in stages} == {found.success.count}
