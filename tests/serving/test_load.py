"""Too much load, and a stop in the middle of it."""

import http.client
import statistics
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.serving import flood, models
from tests.serving.wire import Code, Stub, X, arrays_of, json_request, request
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow


def test_ten_times_the_load(tmp_path):
    with Server(flood.save_model(tmp_path), "--max-queue", 16) as server, Stub(server.grpc) as stub:
        rate, before = 10 * flood.capacity(stub), server.usage()
        result = flood.flood(server, rate, seconds=max(4, 200 / rate))
        assert result.outcomes.keys() == {"right", "UNAVAILABLE"}, result.outcomes
        assert result.peak_bytes < before.resident_bytes + (64 << 20)
        for times in result.probes.values():  # The worst case is a matter for benchmarks/overload.py.
            assert statistics.median(times) < 0.1
        assert np.allclose(stub.infer("heavy", {"x": flood.row(3)})["y"], 3)
        wait_until(lambda: not server.metric("foxfire_admitted"))


def unary_client(server, answered):
    with Stub(server.grpc) as stub:
        while True:
            try:
                assert np.allclose(stub.infer("heavy", {"x": flood.row(2)})["y"], 2)
            except grpc.RpcError as error:
                assert error.code() == Code.UNAVAILABLE, error
                return
            answered.append("unary")


def streaming_client(server, answered):
    with Stub(server.grpc) as stub, pytest.raises(grpc.RpcError) as ending:
        for reply in stub.stream(iter(lambda: request("affine", {"x": X}), None)):
            if reply.error_message:
                assert reply.error_message == "the server is stopping"
            else:
                assert np.array_equal(arrays_of(reply.infer_response)["z"], -X)
                answered.append("stream")
    assert ending.value.code() == Code.UNAVAILABLE


def rest_client(server, answered):
    while True:
        try:
            reply = server.request("POST", "/v2/models/heavy/infer", json_request({"x": flood.row(3)}))
        except (ConnectionError, http.client.RemoteDisconnected):
            return
        if reply.status == 503:
            return
        assert np.allclose(reply.json()["outputs"][0]["data"], 3)
        answered.append("rest")


def test_sigterm_under_load_finishes_every_accepted_request(tmp_path):
    flood.save_model(tmp_path)
    models.save(models.affine(), tmp_path / "affine.onnx")
    clients, answered = [unary_client] * 6 + [rest_client] * 4 + [streaming_client], []
    with ThreadPoolExecutor(len(clients)) as pool, Server(tmp_path, "--grace-seconds", 120) as server:
        calls = [pool.submit(client, server, answered) for client in clients]
        wait_until(lambda: len(set(answered)) == 3 and server.metric("foxfire_queue_depth", model="heavy") > 4)
        assert server.stop() == 0
        for call in calls:
            call.result()
        assert server.events("stopped")[0]["answered"] == len(answered)
        assert not server.events("requests cut off")
