"""Batches, priorities, timeouts and reloads as clients see them, and the figures that report them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.serving import models
from tests.serving.wire import (
    Code,
    X,
    arrays_of,
    assert_refused,
    fails,
    is_held,
    json_request,
    occupied,
    request,
    spin_request,
)
from tests.support.server import wait_until


def queue_up(server, stub, messages):
    """Calls that reach the queue in this order."""
    calls = []
    for message in messages:
        calls.append(stub.send.future(message))
        wait_until(lambda: server.metric("foxfire_host_queue_depth") == len(calls))
    return calls


def test_waiting_requests_are_merged_and_each_gets_its_own_rows(server, stub):
    before, rows = stub.statistics("affine"), server.metric("foxfire_batch_rows_sum", model="affine")
    asks = [(X.repeat(count, 0) + 10 * count, outputs) for count, outputs in ((1, "y"), (2, "z"), (3, "zy"))]
    with occupied(server, stub):
        calls = queue_up(server, stub, [request("affine", {"x": x}, outputs) for x, outputs in asks])
        with fails(Code.INVALID_ARGUMENT, "shape"):
            stub.infer("affine", {"x": X[:, :3]})
    for call, (x, outputs) in zip(calls, asks, strict=True):
        alone = {"y": (2 * x + 1).tolist(), "z": (-x).tolist()}
        assert [(k, v.tolist()) for k, v in arrays_of(call.result()).items()] == [(k, alone[k]) for k in outputs]
    after = stub.statistics("affine")
    assert (after.execution_count - before.execution_count, after.inference_count - before.inference_count) == (1, 6)
    assert after.inference_stats.success.count - before.inference_stats.success.count == 3
    assert after.inference_stats.fail.count - before.inference_stats.fail.count == 1
    assert 6 in [each.batch_size for each in after.batch_stats]
    assert server.metric("foxfire_batch_rows_sum", model="affine") == rows + 6


def test_a_request_that_fails_inside_a_batch_fails_alone(server, stub):
    with occupied(server, stub):
        first, bad, last = queue_up(server, stub, [request("lookup", {"i": [index]}) for index in (1, 99, 3)])
    assert [arrays_of(call.result())["y"].item() for call in (first, last)] == [1, 3]
    assert bad.code() == Code.INVALID_ARGUMENT


def test_config_can_add_a_delay(server, stub):
    (early,) = queue_up(server, stub, [request("patient", {"x": X})])
    stub.infer("patient", {"x": np.zeros((7, 4), np.float32)})
    assert np.array_equal(arrays_of(early.result())["z"], -X)


def test_config_cannot_merge_rows_that_affect_each_other(server, stub):
    alone = [stub.infer("quantizer", {"x": X * scale})["y"] for scale in (1, 1000)]
    with occupied(server, stub):
        calls = queue_up(server, stub, [request("quantizer", {"x": X * scale}) for scale in (1, 1000)])
    assert np.array_equal([arrays_of(call.result())["y"] for call in calls], alone)
    (warning,) = [each for each in server.events("batching is off") if each["model"] == "quantizer"]
    assert "DynamicQuantizeLinear" in warning["reason"]


def test_priority_one_overtakes(server, stub):
    with occupied(server, stub):
        endless, urgent = queue_up(server, stub, [spin_request(), spin_request(1, priority=1)])
    assert arrays_of(urgent.result(timeout=60))["y"] == 1
    endless.cancel()


def test_timeouts_pass_while_the_device_is_still_busy(server, stub):
    before = stub.statistics("affine").execution_count
    with occupied(server, stub) as running:
        with fails(Code.UNAVAILABLE, "Request timeout expired", "0.1 s"):
            stub.infer("affine", {"x": X}, timeout=100_000)
        fields = json_request({"x": X}, parameters={"timeout": 1000})
        assert_refused(server.request("POST", "/v2/models/affine/infer", fields), 503, "Request timeout expired")
        with fails(Code.DEADLINE_EXCEEDED):
            stub.send(request("affine", {"x": X}), timeout=0.1)
        wait_until(lambda: not server.metric("foxfire_host_queue_depth"))
        assert not running.done()
    assert stub.statistics("affine").execution_count == before


def test_a_deadline_stops_a_run_and_frees_the_device(stub):
    with fails(Code.DEADLINE_EXCEEDED):
        stub.send(spin_request(), timeout=0.1)
    assert np.array_equal(stub.infer("affine", {"x": X})["z"], -X)


def test_a_full_queue_refuses_at_once(server, stub):
    errors = server.metric("foxfire_errors_total", status="NO_DEVICE_RESOURCES")
    with occupied(server, stub):
        calls = [stub.send.future(request("affine", {"x": X})) for _ in range(16)]
        wait_until(lambda: server.metric("foxfire_queue_depth", model="affine") == 16)
        with fails(Code.UNAVAILABLE, "Exceeds maximum queue size", "max_queue is 16", status="NO_DEVICE_RESOURCES"):
            stub.infer("affine", {"x": X})
        assert stub.call("ServerReady").ready
    assert all(call.code() == Code.OK for call in calls)
    assert server.metric("foxfire_errors_total", status="NO_DEVICE_RESOURCES") > errors


@pytest.mark.parametrize(
    "name", ["foxfire_request_seconds", "foxfire_queue_seconds", "foxfire_compute_seconds", "foxfire_batch_rows"]
)
def test_histograms_count_each_request(server, stub, name):
    def read():
        return [server.metric(f"{name}_{each}", model="scalar", version="1") for each in ("count", "sum")]

    count, total = read()
    successes = server.metric("nv_inference_request_success", model="scalar")
    stub.infer("scalar", {"x": np.float32([1, 2]), "k": np.float32(3)})
    assert read()[0] == count + 1 == server.metric(f"{name}_bucket", model="scalar", le="+Inf")
    assert read()[1] >= total
    assert server.metric("nv_inference_request_success", model="scalar") == successes + 1


def test_device_memory_follows_loads(server, stub, name):
    before = server.metric("foxfire_device_memory_used_bytes")
    stub.load(name, **{"file:1/model.onnx": models.heavy(256, 1).SerializeToString()})
    loaded = server.metric("foxfire_device_memory_used_bytes")
    assert before + 4 * 256 * 256 <= loaded < server.metric("foxfire_device_memory_limit_bytes")
    stub.call("RepositoryModelUnload", model_name=name)
    assert server.metric("foxfire_device_memory_used_bytes") <= loaded - 4 * 256 * 256


def test_client_text_stays_text_in_logs_and_metrics(server, stub, name):
    forged = f'{name}\n{{"event": "forged"}}\x1b[2J'
    with fails(Code.INVALID_ARGUMENT):
        stub.infer("affine", {forged: X})
    server.request("GET", "/v2/models/a%0A%1B%5B2J")
    stub.load(quoted := name + '"} 1', **{"file:1/model.onnx": models.affine().SerializeToString()})
    stub.infer(quoted, {"x": X})
    assert server.metric("nv_inference_count", model=quoted) == 1
    assert name in server.log() and "\x1b" not in server.log() and not server.events("forged")
    assert len(server.events()) == server.log().count("\n")


def test_reloads_under_load_drop_nothing(stub, name):
    versions = {
        version: {f"file:{version}/model.onnx": models.affine(version).SerializeToString()} for version in (1, 2)
    }
    finished = threading.Event()

    def ask():
        seen = set()
        while not finished.wait(0.002):
            response = stub.send(request(name, {"x": X}))
            assert np.array_equal(arrays_of(response)["y"], 2 * X + int(response.model_version))
            seen.add(response.model_version)
        return seen

    stub.load(name, **versions[1])
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(ask) for _ in range(4)]
        try:
            for swap in range(50):
                stub.load(name, **versions[2 - swap % 2])
        finally:
            finished.set()
    assert set().union(*(client.result() for client in clients)) == {"1", "2"}


def test_unload_lets_queued_requests_finish(server, stub, name):
    stub.load(name, **{"file:1/model.onnx": models.affine().SerializeToString()})
    with ThreadPoolExecutor(1) as pool, occupied(server, stub):
        (call,) = queue_up(server, stub, [request(name, {"x": X})])
        unloading = pool.submit(stub.call, "RepositoryModelUnload", model_name=name)
        wait_until(lambda: not stub.call("ModelReady", name=name).ready)
        assert not unloading.done()
    assert np.array_equal(arrays_of(call.result())["z"], -X) and unloading.exception() is None


def test_other_models_are_answered_beside_an_endless_run_of_a_model_that_was_quick(server, stub):
    for _ in range(20):
        stub.send(spin_request(1))
    endless = stub.send.future(spin_request())
    try:
        wait_until(lambda: is_held(stub))
        assert np.array_equal(stub.infer("affine", {"x": X})["z"], -X)
        assert server.request("POST", "/v2/models/affine/infer", json_request({"x": X})).status == 200
        assert not endless.done()
    finally:
        endless.cancel()


def test_a_warm_up_goes_after_requests_of_any_priority(server, stub, name):
    samples = {"n": {"data_type": "TYPE_INT64", "zero_data": True}}
    samples["x"] = {"data_type": "TYPE_FP32", "dims": [1], "zero_data": True}
    config = json.dumps({"model_warmup": [{"name": "first", "inputs": samples}]})
    with ThreadPoolExecutor(1) as pool:
        endless = stub.send.future(spin_request(priority=1000))
        try:
            wait_until(lambda: is_held(stub, priority=1001))
            file = {"file:1/model.onnx": models.spin().SerializeToString()}
            loading = pool.submit(stub.load, name, config=config, **file)
            wait_until(lambda: loading.done() or server.metric("foxfire_host_queue_depth"))
            wait_until(lambda: is_held(stub, priority=1001))  # A turn has passed.
            assert not loading.done()
        finally:
            endless.cancel()
    loading.result()
