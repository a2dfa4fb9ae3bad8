"""The blocking client, against a server process."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import foxfire
from foxfire_client import Client, Descriptor, SharedMemory, Status
from foxfire_client._upload import Upload
from tests.support.graphs import make_model, parse_model, refused
from tests.support.onnxifi import ENDLESS, counting_loop, difference, doubling, lookup

X = np.float32([1, 2])


@pytest.fixture
def double(client):
    with client.init_graph(doubling()) as graph:
        yield graph


def test_check_load_run_and_trace(client, tmp_path):
    onnx.save(doubling(), path := tmp_path / "model.onnx")
    assert client.check(path).status == client.check(path.read_bytes()).status == Status.SUCCESS
    with client.init_graph(str(path)) as graph:
        assert [(each.name, each.type, each.shape) for each in graph.inputs] == [("x", "tensor(float)", ["N"])]
        outputs = graph.run({"x": X}, timeout=60)
        event = graph.set_io_and_run({"x": X * 2}, trace=True)
        result = event.wait(timeout=60)
    outputs["y"] += 1
    assert_array_equal(outputs["y"], [3, 5])
    assert_array_equal(result.outputs["y"], [4, 8])
    assert event.done()
    assert event.wait() is result
    result.trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {each["cat"] for each in events} == {"Request", "Runtime", "Operator"}
    with refused(Status.INVALID_GRAPH, "released"):
        graph.run({"x": X})


def test_a_served_model_runs_by_name_and_onnx_is_not_imported(server):
    script = f"""if True:
        import sys, foxfire_client
        with foxfire_client.Client({server.grpc!r}) as client:
            model = client.model("double")
            print(model.run({{"x": [1, 2.5]}})["y"], model.set_io_and_run([[4]]).wait().outputs["y"])
        print({{"onnx", "ml_dtypes", "llvmlite"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[2. 5.] [8.]\nset()\n"


def test_an_unknown_model_or_version(client):
    with refused(Status.INVALID_GRAPH, "'triple'"):
        client.model("triple")
    with refused(Status.INVALID_GRAPH, "version '7'"):
        client.model("double", 7)
    assert client.backend_info()["DEVICE"] == "interpreter0 interpreter1"


BAD_FILES = {
    "missing": (None, Status.INVALID_MODEL, "no such file"),
    "Git LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", Status.INVALID_PROTOBUF, "LFS"),
    "HTML page": (b"<!DOCTYPE html>\n<html>Sign in</html>", Status.INVALID_PROTOBUF, "HTML"),
    "cut off": (lookup().SerializeToString()[:-30], Status.INVALID_PROTOBUF, "cut off"),
    "unknown operator": (
        parse_model("g (float x) => (float y) { y = test.Odd(x) }").SerializeToString(),
        Status.UNSUPPORTED_OPERATOR,
        "Odd",
    ),
}


@pytest.mark.parametrize(("content", "status", "word"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_one_line_and_the_server_carries_on(client, double, tmp_path, content, status, word):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    for source in (path, content)[: 1 if content is None else 2]:
        report, here = client.check(source), foxfire.check(source, "interpreter")
        assert (report.status, report.message) == (status, here.message)
        with refused(status, word):
            client.init_graph(source)
    assert_array_equal(double.run([X])["y"], [2, 4])


BAD_INPUTS = {
    "name": ({"image": X}, Status.INVALID_NAME, "no input 'image'; its inputs are 'x'"),
    "type": ({"x": X.astype(np.float64)}, Status.MISMATCHING_DATATYPE, "'x': expected float32[N], got float64[2]"),
    "shape": ({"x": X[None]}, Status.MISMATCHING_SHAPE, "'x': expected float32[N], got float32[1,2]"),
    "none": ({}, Status.UNIDENTIFIED_NAME, "'x' is missing"),
    "ragged": ({"x": [[1], [2, 3]]}, Status.MISMATCHING_SHAPE, "'x': its rows differ"),
    "text": ({"x": ["one"]}, Status.MISMATCHING_DATATYPE, "'x': expected float32[N]"),
    "not a value": ({"x": object()}, Status.INVALID_DATATYPE, "'x'"),
    "not a dict": (X, Status.INVALID_VALUE, "expected a dict"),
    "a name that is no string": ({3: X}, Status.INVALID_NAME, "3"),
    "too large": ({"x": np.zeros(3 << 20, np.float32)}, Status.NO_SYSTEM_MEMORY, "max_message_bytes"),
}


@pytest.mark.parametrize(("inputs", "status", "words"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_a_bad_input_gets_one_line_and_the_server_carries_on(double, inputs, status, words):
    for run in (double.run, double.set_io_and_run):
        with refused(status, words):
            run(inputs)
    assert_array_equal(double.run([X])["y"], [2, 4])


def test_a_wrong_address(server):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
        reserved.shutdown(socket.SHUT_RDWR)
        with Client(f"127.0.0.1:{port}") as client, refused(Status.BACKEND_UNAVAILABLE, f"127.0.0.1:{port}"):
            client.check(doubling())
    with Client(server.http) as client, refused(Status.BACKEND_UNAVAILABLE, server.http):
        client.backend_info()
    with refused(Status.INVALID_VALUE, "HOST:PORT"):
        Client(f"http://{server.grpc}")
    with refused(Status.INVALID_STATE, "closed"):
        client.backend_info()


def scattered_weights(count):
    """Weights in each place where a model can keep one. It gives 1 + 2 + 3 + 4 times the index."""
    tables = [numpy_helper.from_array(np.arange(count, dtype=np.float32) * k, "table") for k in (1, 2, 3, 4)]
    result = helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
    gather = helper.make_node("Gather", ["table", "i"], ["inner"])
    branches = {
        f"{side}_branch": helper.make_graph([gather], side, [], [result], [tables[2]]) for side in ("then", "else")
    }
    body = [helper.make_node("Constant", [], ["table"], value=tables[3]), gather]
    nodes = [
        helper.make_node("Gather", ["first", "i"], ["a"]),
        helper.make_node("Constant", [], ["second"], value=tables[1]),
        helper.make_node("Gather", ["second", "i"], ["b"]),
        helper.make_node("If", ["flag"], ["c"], **branches),
        helper.make_node("Look", ["i"], ["d"], domain="test"),
        helper.make_node("Sum", ["a", "b", "c", "d"], ["y"]),
    ]
    function = helper.make_function("test", "Look", ["i"], ["inner"], body, [helper.make_opsetid("", 21)])
    inputs = {"i": np.int64([0]), "flag": np.array(True)}
    return make_model(nodes, inputs, ["y"], {"first": numpy_helper.to_array(tables[0])}, functions=[function])


@pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])
@pytest.mark.parametrize("count", [100, 600_000])
def test_weights_travel_from_wherever_the_model_keeps_them(client, tmp_path, count, external):
    """The large model is over the server's limit for one message."""
    path = tmp_path / "model.onnx"
    onnx.save(scattered_weights(count), path, save_as_external_data=external, size_threshold=0, convert_attribute=True)
    assert sum(part.ByteSize() for part in Upload(path, None, None)._parts()) < 4000
    report = client.check(path)
    for source in [path] if external else [path, path.read_bytes()]:
        with client.init_graph(source) as graph:
            assert graph.run({"i": [-1], "flag": True})["y"] == 10 * (count - 1)
            assert graph.report == report


def test_a_data_file_that_is_cut_short_names_the_tensor(client, tmp_path):
    onnx.save(scattered_weights(2000), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").write_bytes(bytes(100))
    with refused(Status.INVALID_MODEL, "'first'", "cut off"):
        client.init_graph(tmp_path / "model.onnx")


def test_an_error_among_the_weights_is_raised_and_loads_nothing(server, client):
    def weights():
        yield Descriptor("b", np.ones((2, 3), np.float32))
        raise OSError("the disk is gone")

    before = server.metric("foxfire_device_memory_used_bytes")
    with pytest.raises(OSError, match="the disk is gone"):
        client.init_graph(difference(), weights())
    assert server.metric("foxfire_device_memory_used_bytes") == before


def test_a_wait_that_times_out_can_be_repeated(client):
    with client.init_graph(counting_loop()) as graph:
        event = graph.set_io_and_run(ENDLESS, trace=True)
        with refused(Status.DEADLINE_EXCEEDED, "0.02 s"):
            event.wait(0.02)
        assert not event.done()
        event.cancel()
        with refused(Status.CANCELLED):
            event.wait()
        assert event.wait(check=False).trace.spans[-1].args["status"] == "CANCELLED"
        with refused(Status.DEADLINE_EXCEEDED):
            graph.run(ENDLESS, timeout=0.02)


def test_fences(client, double):
    fence = client.init_event()
    double.set_io({"x": X})
    first = double.run_graph(fence)
    assert not first.done()
    fence.signal()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: first.wait(), range(4)))
    for result in [*results, double.run_graph(first).wait()]:
        assert_array_equal(result.outputs["y"], [2, 4])


def test_leaving_with_an_error_or_closing_stops_the_runs(server, client):
    with pytest.raises(KeyError), client.init_graph(counting_loop()) as graph:
        event = graph.set_io_and_run(ENDLESS)
        raise KeyError
    assert event.wait(check=False).status == Status.CANCELLED
    with Client(server.grpc) as other:
        event = other.init_graph(counting_loop()).set_io_and_run(ENDLESS)
    assert_array_equal(client.model("double").run([X], timeout=60)["y"], [2, 4])


def test_concurrent_requests_each_get_their_own_answer(double):
    """They have different numbers of rows, one is malformed, and the host may merge them."""

    def ask(rows):
        x = np.arange(rows, dtype=np.float32) + rows
        if rows == 5:
            with refused(Status.MISMATCHING_SHAPE):
                double.run([x[None]])
        else:
            assert_array_equal(double.run([x])["y"], 2 * x)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(ask, [1, 2, 3, 5] * 20))) == 80


def test_shared_memory(server, client, double):
    memory = shared_memory.SharedMemory(create=True, size=32)
    try:
        region = {"key": f"/{memory.name}", "offset": 0, "byte_size": 32}
        assert server.request("POST", "/v2/systemsharedmemory/region/io/register", region).status == 200
        inputs = [Descriptor("x", SharedMemory("io", 8), dtype=np.float32, shape=(2,))]
        double.set_io(inputs, [Descriptor("y", SharedMemory("io", 16, offset=16))])
        event = double.run_graph(fence := client.init_event())
        memory.buf[:8] = X.tobytes()
        fence.signal()
        written = event.wait().outputs["y"]
        assert (written.value, written.dtype, written.shape) == (SharedMemory("io", 8, 16), np.float32, (2,))
        assert bytes(memory.buf[16:]) == (2 * X).tobytes() + bytes(8)
        with refused(Status.INVALID_SIZE, "output 'y'"):
            double.run(inputs, [Descriptor("y", SharedMemory("io", 4))])
        for window in (SharedMemory("io", 8, offset=28), SharedMemory("other", 8)):
            with refused(Status.INVALID_MEMORY_LOCATION, "input 'x'"):
                double.run([Descriptor("x", window, dtype=np.float32, shape=(2,))])
    finally:
        server.request("POST", "/v2/systemsharedmemory/region/io/unregister")
        memory.close()
        memory.unlink()
