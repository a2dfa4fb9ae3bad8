"""Every protocol's requests are counted and logged alike."""

import numpy as np
import pytest

from foxfire import Status
from foxfire_client import Client
from tests.serving import models
from tests.serving.wire import Code, X, fails, json_request, occupied, request, spin_request
from tests.support.graphs import refused
from tests.support.server import wait_until


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc) as client:
        yield client


def upload(stub, name, model):
    stub.load(name, **{"file:1/model.onnx": model.SerializeToString()})


def failures(server, name):
    reasons = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
    return {each: server.metric("nv_inference_request_failure", model=name, reason=each) for each in reasons}


def test_onnxifi_runs_of_a_served_model_are_counted(server, stub, client, name):
    upload(stub, name, models.lookup())
    model = client.model(name)
    model.run({"i": np.int64([1, 2])})
    model.set_io_and_run({"i": np.int64([3])}).wait()
    with refused(Status.INVALID_VALUE):
        model.run({"i": np.int64([99])})
    assert model.set_io_and_run({"i": np.int64([99])}).wait(check=False).status is Status.INVALID_VALUE
    wait_until(lambda: stub.statistics(name).inference_stats.fail.count == 2)
    statistics = stub.statistics(name)
    assert (statistics.inference_stats.success.count, statistics.inference_count) == (2, 3)
    assert server.metric("foxfire_request_seconds_count", model=name) == 2
    assert failures(server, name)["BACKEND"] == 2
    assert [each["version"] for each in server.events("request failed") if each.get("model") == name] == ["1", "1"]


def test_runs_of_a_clients_own_graph_are_counted_without_a_name(server, client):
    before = server.metric("nv_inference_request_success", model="")
    with client.init_graph(models.affine().SerializeToString()) as graph:
        graph.run({"x": X})
        graph.set_io({"x": X})
        fence = client.init_event()
        fenced = graph.run_graph(fence)
        assert server.metric("nv_inference_request_success", model="") == before + 1
        fence.signal()
        fenced.wait()
    wait_until(lambda: server.metric("nv_inference_request_success", model="") == before + 2)


def test_a_failure_has_tritons_reason(server, stub, name):
    upload(stub, name, models.lookup())
    with fails(Code.INVALID_ARGUMENT):
        stub.infer(name, {"i": [99]})
    with fails(Code.INVALID_ARGUMENT):
        stub.infer(name, {"other": [1]})
    with occupied(server, stub):
        with fails(Code.UNAVAILABLE):
            stub.infer(name, {"i": [1]}, timeout=1000)
        call = stub.send.future(request(name, {"i": [1]}))
        wait_until(lambda: server.metric("foxfire_queue_depth", model=name))
        call.cancel()
        wait_until(lambda: failures(server, name)["CANCELED"])
    assert failures(server, name) == {"REJECTED": 1, "CANCELED": 1, "BACKEND": 1, "OTHER": 1}


def test_a_deadline_in_the_queue_is_not_taken_for_the_queues_timeout(server, stub):
    with occupied(server, stub):
        before = server.metric("foxfire_errors_total", status="NO_DEVICE_RESOURCES")
        with fails(Code.DEADLINE_EXCEEDED):
            stub.send(spin_request(1, timeout=10**9), timeout=0.1)
        wait_until(lambda: server.metric("foxfire_admitted", limit="max_requests") == 1)
    assert server.metric("foxfire_errors_total", status="NO_DEVICE_RESOURCES") == before


def test_a_failures_log_line_names_its_request(server, stub, name):
    bad = {"x": X[:, :3]}
    with fails(Code.INVALID_ARGUMENT):
        stub.infer("versioned", bad, id=f"{name} unary")
    list(stub.stream(iter([request("versioned", bad, id=f"{name} stream")])))
    server.request("POST", "/v2/models/versioned/infer", json_request(bad, id=f"{name} body"))
    server.request("POST", "/v2/models/versioned/versions/10/infer", b"{", {"X-Request-Id": f"{name} header"})
    lines = [each for each in server.events("request failed") if each.get("request_id", "").startswith(name)]
    assert [(each["model"], each["version"], each["request_id"].split()[1]) for each in lines] == [
        ("versioned", "10", way) for way in ("unary", "stream", "body", "header")
    ]
