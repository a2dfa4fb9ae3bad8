"""A real server at the limits of its memory for answers, its open files and its address space."""

import contextlib
import queue
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.serving import models
from tests.serving.wire import Code, Stub, X, arrays_of, assert_refused, json_request, occupied, request
from tests.support.graphs import parse_model
from tests.support.server import PATIENCE_SECONDS, Server, wait_until

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pressure")
    fill = parse_model("g (int64[1] n) => (float[?] y) { y = Expand(k, n) }", k=np.float32([0.1]))
    for name, model in {"fill": fill, "spin": models.spin(), "affine": models.affine()}.items():
        models.save(model, folder / f"{name}.onnx")
    with Server(folder, "--threads", 1, "--max-answer-bytes", 20 * MIB) as server:
        yield server


@pytest.fixture
def stub(server):
    with Stub(server.grpc) as stub:
        yield stub


@contextlib.contextmanager
def limited(server, kind, value):
    before = resource.prlimit(server.pid, kind)
    resource.prlimit(server.pid, kind, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.pid, kind, before)


def test_the_unread_answers_of_a_stream_keep_to_the_budget(server, stub):
    lines = queue.SimpleQueue()
    stream = stub.stream(iter(lines.get, None))
    for line in [request("fill", {"n": [2 * MIB]})] * 12 + [None]:
        lines.put(line)
    wait_until(lambda: server.metric("nv_inference_request_failure", model="fill", reason="REJECTED") >= 6)
    assert 8 * MIB < server.metric("foxfire_admitted", limit="max_answer_bytes") <= 20 * MIB
    first, *others = stream
    assert arrays_of(first.infer_response)["y"].size == 2 * MIB and len(others) == 11
    assert all("max_answer_bytes" in each.error_message for each in others if each.error_message)
    wait_until(lambda: not server.metric("foxfire_admitted"))


@pytest.mark.parametrize("elements", [2 * MIB, 16 * MIB])
def test_an_answer_too_long_for_json_is_refused(server, elements):
    reply = server.request("POST", "/v2/models/fill/infer", json_request({"n": [elements]}))
    assert_refused(reply, 413, "max_answer_bytes", "binary")
    wait_until(lambda: not server.metric("foxfire_admitted"))


def test_long_typed_contents(stub):
    values, message = np.arange(80_000, dtype=np.float32).reshape(-1, 4), request("affine", {})
    message.inputs.add(name="x", datatype="FP32", shape=values.shape, contents={"fp32_contents": values.ravel()})
    assert np.array_equal(arrays_of(stub.send(message))["z"], -values)


@pytest.mark.parametrize("port", ["http", "grpc"])
def test_probes_are_answered_when_idle_connections_outnumber_the_open_files(server, port):
    host, _, number = getattr(server, port).rpartition(":")
    with limited(server, resource.RLIMIT_NOFILE, 128), contextlib.ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(socket.create_connection((host, int(number))))
        assert [server.request("GET", "/v2/health/live").status for _ in range(3)] == [200] * 3
    assert "Traceback" not in server.log()


def test_both_ports_recover_from_running_out_of_threads(server, stub):
    def post():
        return server.request("POST", "/v2/models/affine/infer", json_request({"x": X})).status

    with ThreadPoolExecutor(40) as pool:
        with occupied(server, stub):
            room = psutil.Process(server.pid).memory_info().vms + 100 * MIB
            with limited(server, resource.RLIMIT_AS, room):
                calls = [stub.send.future(request("affine", {"x": X}), timeout=PATIENCE_SECONDS) for _ in range(40)]
                posts = [pool.submit(post) for _ in range(40)]
                wait_until(lambda: any(each.done() for each in calls) and any(each.done() for each in posts))
        assert Code.UNAVAILABLE in (codes := {each.code() for each in calls}) and codes <= {Code.OK, Code.UNAVAILABLE}
        assert 503 in (statuses := {each.result() for each in posts}) and statuses <= {200, 503}
    assert post() == 200 and np.array_equal(stub.infer("affine", {"x": X})["z"], -X)
