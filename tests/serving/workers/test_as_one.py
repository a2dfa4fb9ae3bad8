"""From outside, two workers are one server."""

import json
import re
import socket
from pathlib import Path

import numpy as np
import pytest

from foxfire import Status
from foxfire_server.door import listening
from foxfire_server.settings import ServerSettings
from foxfire_server.workers.plan import share_of
from tests.serving import models
from tests.serving.pipelines import estate
from tests.serving.wire import Code, X, arrays_of, assert_refused, fails, json_request, parameters, request
from tests.serving.workers.placing import client_at, rest_at, stub_at
from tests.support.graphs import parse_model, refused
from tests.support.server import Server, wait_until

IDS = [1, 2, 3, 4, 5, 6]  # Each worker owns some.


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("workers")
    models.save_folder(root / "affine", {1: models.affine()}, estate.ROWS)
    models.save(models.spin(), root / "spin.onnx")
    models.save_folder(root / "digits", {1: estate.digits()}, estate.digits_config())
    estate.save_ensemble(root / "chain", estate.step("affine", {"x": "x"}, {"y": "y"}))
    return root


@pytest.fixture(scope="module")
def server(root):
    options = ("--allow-uploads", "--allow-shared-memory", "--watch", 0.1, "--metrics-port", 0)
    with Server(root, "--workers", 2, "--device", "interpreter:memory=1GiB", *options) as server:
        yield server


@pytest.fixture(scope="module")
def stubs(server):
    with stub_at(server, 0) as first, stub_at(server, 1) as second:
        yield first, second


def digit(id, value, **flags):
    return request("digits", {"digit": np.array([[value]])}, ["number"], sequence_id=id, **flags)


def number(response):
    return arrays_of(response)["number"].item()


def test_the_threads_the_cores_and_the_budgets_are_divided(monkeypatch):
    monkeypatch.setattr("foxfire.system.usable_cores", lambda: frozenset(range(16)))
    devices = ("cpu:cores=8-11,memory=1GiB", "cpu", "interpreter: threads=1")
    share = share_of(ServerSettings(workers=2, threads=11, device=devices), 1)
    assert share.device == ("cpu:memory=1GiB,threads=2,cores=10+11", "cpu:threads=3", "interpreter:threads=1")
    assert share.max_request_bytes == share.max_answer_bytes == 1 << 29


def test_a_reserved_port_is_refused_even_while_no_worker_listens():
    with listening.reserve("127.0.0.1", 0, "--http-port") as held:
        address = held.getsockname()
        for bind in (listening.listen, listening.reserve):
            with refused(Status.NO_SYSTEM_RESOURCES, "another --http-port"):
                bind(*address, "--http-port")
        with listening.listen_with_others(*address, "--http-port") as listener, socket.create_connection(address):
            listener.accept()[0].close()
    listening.reserve(*address, "--http-port").close()


def test_the_start_is_logged_once_and_the_memory_is_the_whole(server):
    assert [len(server.events(each)) for each in ("listening", "serving metrics", "ready")] == [1, 1, 1]
    assert [each["model"] for each in server.events("loaded")].count("digits") == 1
    assert server.metric("foxfire_device_memory_limit_bytes") == 1 << 30
    assert server.metric("foxfire_workers") == 2 and server.metric("foxfire_model_state", model="digits") == 1


def test_the_parent_stays_without_the_runtime(server):
    assert all(server.request("GET", path).status == 200 for path in ("/", "/metrics", "/v2/models/stats"))
    assert not re.search("llvmlite|onnx_cpp2py|ml_dtypes", Path(f"/proc/{server.pid}/maps").read_text())


def test_counts_are_summed(server, stubs, name):
    stubs[0].load(name, **{"file:1/model.onnx": models.affine().SerializeToString()})
    for stub, count in zip(stubs, (2, 3), strict=True):
        for index in range(count):
            stub.infer(name, {"x": X}, id=f"{name}-{count}-{index}")
        with fails(Code.INVALID_ARGUMENT):
            stub.infer(name, {"q": X})
    assert stubs[0].statistics(name) == stubs[1].statistics(name)
    counted = stubs[1].statistics(name)
    assert (counted.inference_stats.success.count, counted.inference_stats.fail.count) == (5, 2)
    assert [(each.batch_size, each.compute_infer.count) for each in counted.batch_stats] == [(1, 5)]
    assert server.metric("nv_inference_request_success", model=name) == 5
    assert server.metric("foxfire_request_seconds_bucket", model=name, le="+Inf") == 5
    for index in range(2):
        with rest_at(server, index) as rest:
            section = re.search(f'id="model {name} 1".*?</section>', rest.ask("GET", "/").body.decode(), re.S)[0]
            assert re.search("Answered</dt><dd>5<.*Failed</dt><dd>2<", section)
            traces = [rest.ask("GET", f"/{path}").body.decode() for path in re.findall(r"status/traces/\d+", section)]
            assert len({re.search(rf"{name}-\d-\d", each)[0] for each in traces}) == 5
    stubs[1].call("RepositoryModelUnload", model_name=name)


def test_loads_unloads_and_failures_reach_all(stubs, name):
    for offset, stub in enumerate(stubs):
        stub.load(name, **{"file:1/model.onnx": models.affine(offset).SerializeToString()})
        assert all(np.array_equal(each.infer(name, {"x": X})["y"], 2 * X + offset) for each in stubs)
    with fails(Code.INVALID_ARGUMENT, "failed to load"):
        stubs[1].load(name, **{"file:1/model.onnx": b"<html>"})
    assert stubs[0].index() == stubs[1].index() and stubs[1].index()[name, "1"].reason
    assert np.array_equal(stubs[1].infer(name, {"x": X})["y"], 2 * X + 1)
    stubs[1].call("RepositoryModelUnload", model_name=name)
    assert not any(each.call("ModelReady", name=name).ready for each in stubs)


def test_an_ensemble_follows_its_member_in_all(stubs):
    def outputs():
        return [each.infer("chain", {"x": X})["y"] - 2 * X for each in stubs]

    upload = {"file:1/model.onnx": models.affine(5).SerializeToString(), "config": '{"max_batch_size": 8}'}
    stubs[1].load("affine", **upload)
    assert np.all(np.equal(outputs(), 5))
    stubs[1].call("RepositoryModelUnload", model_name="affine")
    assert not any(each.call("ModelReady", name="chain").ready for each in stubs)
    stubs[0].load("affine")
    assert np.all(np.equal(outputs(), 1))


def test_polling_reaches_all(root, stubs, name):
    path = models.save(models.affine(7), root / f"{name}.onnx")
    wait_until(lambda: all(each.call("ModelReady", name=name).ready for each in stubs))
    path.unlink()
    wait_until(lambda: not any(each.call("ModelReady", name=name).ready for each in stubs))


def test_trace_and_log_settings_reach_all(server, stubs):
    changes = {"trace_rate": {"value": ["9"]}, "trace_count": {"value": ["5"]}}
    stubs[1].call("TraceSetting", model_name="affine", settings=changes)
    settings = stubs[0].call("TraceSetting", model_name="affine").settings
    assert [list(settings[key].value) for key in changes] == [["9"], ["5"]]
    with fails(Code.INVALID_ARGUMENT, "trace_rate"):
        stubs[1].call("TraceSetting", settings={"trace_rate": {"value": ["often"]}})
    stubs[1].call("LogSettings", settings={"log_verbose_level": {"uint32_param": 1}})
    for stub in stubs:
        with fails(Code.NOT_FOUND):
            stub.infer("logged", {"x": X})
    stubs[0].call("LogSettings", settings={"log_verbose_level": {"uint32_param": 0}})
    assert [each.get("model") for each in server.events("request failed")] == ["logged"] * 2


@pytest.mark.parametrize("id", IDS)
def test_a_sequence_goes_on_over_any_connection(server, stubs, id):
    before = stubs[0].statistics("digits").inference_stats.success.count
    assert number(stubs[0].send(digit(id, 1, sequence_start=True))) == 1
    assert number(stubs[1].send(digit(id, 2))) == 12
    for index, expected in enumerate((123, 1233)):
        body = json.dumps(json_request({"digit": [[3]]}, parameters={"sequence_id": id, "binary_data_output": True}))
        with rest_at(server, index) as rest:
            headers = {"inference-header-content-length": str(len(body))}
            reply = rest.ask("POST", "/v2/models/digits/infer", body.encode(), headers)
        binary = reply.body[int(reply.headers["Inference-Header-Content-Length"]) :]
        assert np.frombuffer(binary[:8], np.int64) == expected
    assert number(stubs[0].send(digit(id, 4, sequence_end=True))) == 12334
    assert stubs[1].statistics("digits").inference_stats.success.count == before + 5


@pytest.mark.parametrize("index", range(2))
def test_a_stream_keeps_the_order_of_its_sequences_whoever_owns_them(stubs, index):
    sent = [digit(id, step, sequence_start=step == 1, sequence_end=step == 9) for step in range(1, 10) for id in IDS]
    replies = list(stubs[index].stream(iter([*sent, *(digit(id, 0) for id in IDS)])))
    expected = [int("123456789"[:step]) for step in range(1, 10) for _ in IDS]
    assert [number(each.infer_response) for each in replies[: len(sent)]] == expected
    assert ["START flag" in each.error_message for each in replies[len(sent) :]] == [True] * len(IDS)


def test_a_failure_that_was_passed_on_is_counted_once(server, stubs):
    def counts():
        return server.metric("foxfire_errors_total"), stubs[0].statistics("digits").inference_stats.fail.count

    before = counts()
    for index, stub in enumerate(stubs):
        with fails(Code.INVALID_ARGUMENT, "START flag", status="INVALID_VALUE"):
            stub.send(digit(404, 1))
        with rest_at(server, index) as rest:
            body = json_request({"digit": [[3]]}, parameters={"sequence_id": 404})
            assert_refused(rest.ask("POST", "/v2/models/digits/infer", body), 400)
    assert counts() == (before[0] + 4, before[1] + 4)


def test_onnxifi_works_through_a_worker_that_has_no_handles(server):
    weights = np.arange(4 << 19, dtype=np.float32).reshape(4, -1) % 7  # Several messages long.
    model = parse_model("g (float[N,4] x) => (float[N,M] y) { y = MatMul(x, w) }", w=weights).SerializeToString()
    with client_at(server, 1) as client, client.init_graph(model) as graph:
        assert np.array_equal(graph.run({"x": X})["y"], X @ weights)
        graph.set_io({"x": 2 * X})
        event = graph.run_graph(fence := client.init_event())
        assert not event.done()
        fence.signal()
        assert np.array_equal(event.wait().outputs["y"], 2 * X @ weights)
        assert np.array_equal(client.model("affine").run({"x": X})["z"], -X)
        with refused(Status.INVALID_PROTOBUF):
            client.init_graph(b"\xff\xff\xff")


def test_a_client_that_leaves_cancels_the_run_in_the_owner(server):
    with client_at(server, 1) as client, client.init_graph(models.spin().SerializeToString()) as graph:
        with refused(Status.DEADLINE_EXCEEDED):
            graph.run({"n": np.int64(models.FOREVER), "x": np.ones(1, np.float32)}, timeout=0.2)
        wait_until(lambda: not server.metric("foxfire_admitted"))
        assert graph.run({"n": np.int64(1), "x": np.ones(1, np.float32)})["y"] == 1


def in_region(name):
    message = request("affine", {"x": X}, ["z"])
    message.ClearField("raw_input_contents")
    for key, value in parameters(shared_memory_region=name, shared_memory_byte_size=16).items():
        message.inputs[0].parameters[key].MergeFrom(type(message.inputs[0].parameters[key])(**value))
    return message


def test_a_region_is_known_to_all(stubs, name, shared_object):
    shared_object.write_bytes(X.tobytes())
    stubs[1].call("SystemSharedMemoryRegister", name=name, key=name, byte_size=16)
    for stub in stubs:
        assert np.array_equal(arrays_of(stub.send(in_region(name)))["z"], -X)
        with fails(Code.INVALID_ARGUMENT, "already registered"):
            stub.call("SystemSharedMemoryRegister", name=name, key=name, byte_size=16)
    stubs[0].call("SystemSharedMemoryUnregister", name=name)
    assert not any(stub.call("SystemSharedMemoryStatus").regions for stub in stubs)
