"""Open Inference over HTTP."""

import base64
import gzip
import json
import socket
import zlib

import numpy as np
import pytest

from tests.serving import models
from tests.serving.wire import X, assert_refused, json_request, occupied
from tests.support.graphs import parse_model
from tests.support.server import wait_until

INFER = "/v2/models/affine/infer"
LENGTH = "Inference-Header-Content-Length"
GOOD = json.dumps(json_request({"x": X}), indent=1).encode()


def body(**fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 4, 2, 3]} | fields
    return {"inputs": [{key: value for key, value in tensor.items() if value is not None}]}


def framed(fields, *binaries):
    head = json.dumps(fields).encode()
    return b"".join([head, *binaries]), {LENGTH: str(len(head))}


def test_probes_and_metadata(server):
    def get(path):
        reply = server.request("GET", path)
        return reply.status, reply.json()

    assert get("/v2/health/live") == (200, {"live": True})
    assert get("/v2/health/ready") == (200, {"ready": True})
    assert get("/v2/models/versioned/versions/2/ready") == (200, {"name": "versioned", "ready": True})
    assert get("/v2/models/broken/ready") == (503, {"name": "broken", "ready": False})
    assert get("/v2")[1]["name"] == "foxfire"
    assert get("/v2/models/affine")[1]["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    config = get("/v2/models/scores/config")[1]
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (8, [4])
    assert config["input"][0]["data_type"] == "TYPE_FP32"
    assert {"affine", "versioned"} < {each["name"] for each in get("/v2/models/stats")[1]["model_stats"]}
    assert_refused(server.request("GET", "/v3/models"), 404, "no route '/v3/models'")
    assert_refused(server.request("GET", INFER), 405, "POST")


AS_PEOPLE_SEND_IT = {
    "no Content-Type": (GOOD, {}),
    "curl's Content-Type": (GOOD, {"Content-Type": "application/x-www-form-urlencoded"}),
    "byte-order mark and CRLF": (b"\xef\xbb\xbf" + GOOD.replace(b"\n", b"\r\n") + b"\r\n", {}),
    "UTF-16, as PowerShell saves": (GOOD.decode().encode("utf-16"), {}),
    "sizes with a point": (body(shape=[1.0, 4.0]), {}),
    "nested": (body(data=[[1, 4.0, 2, 3]]), {}),
    "nulls and unknown members": (body(note="hello") | {"id": None, "parameters": None, "outputs": None, "a": 1}, {}),
    "gzip": (gzip.compress(GOOD), {"Content-Encoding": "gzip"}),
    "deflate": (zlib.compress(GOOD), {"Content-Encoding": "deflate"}),
    "binary": framed(body(data=None, parameters={"binary_data_size": 16}), X.tobytes()),
}


@pytest.mark.parametrize(("data", "headers"), AS_PEOPLE_SEND_IT.values(), ids=AS_PEOPLE_SEND_IT)
def test_forms_of_one_request(server, data, headers):
    assert server.request("POST", INFER, data, headers).json() == {
        "model_name": "affine",
        "model_version": "1",
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [1, 4], "data": [3, 9, 5, 7]},
            {"name": "z", "datatype": "FP32", "shape": [1, 4], "data": [-1, -4, -2, -3]},
        ],
    }


@pytest.mark.parametrize("datatype", models.DATATYPES)
def test_each_datatype_travels_as_json(server, datatype):
    sent = models.example(datatype)[::-1]
    fields = json_request({datatype: sent}, outputs=[{"name": f"{datatype}_out"}])
    (output,) = server.request("POST", "/v2/models/identities/infer", fields).json()["outputs"]
    assert (output["datatype"], output["data"]) == (datatype, sent.tolist())


@pytest.mark.parametrize("three", [3, [3]])
def test_a_scalar_beside_a_binary_input(server, three):
    x = {"name": "x", "datatype": "FP32", "shape": [2], "parameters": {"binary_data_size": 8}}
    fields = {
        "inputs": [{"name": "k", "datatype": "FP32", "shape": [], "data": three}, x],
        "parameters": {"binary_data_output": True},
        "outputs": [{"name": "j", "parameters": {"binary_data": False}}, {"name": "y"}],
    }
    reply = server.request("POST", "/v2/models/scalar/infer", *framed(fields, np.float32([1, 2]).tobytes()))
    length = int(reply.headers[LENGTH])
    assert json.loads(reply.body[:length])["outputs"] == [
        {"name": "j", "datatype": "FP32", "shape": [], "data": [-3]},
        {"name": "y", "datatype": "FP32", "shape": [2], "parameters": {"binary_data_size": 8}},
    ]
    assert reply.body[length:] == np.float32([3, 6]).tobytes()


@pytest.mark.parametrize(("model", "sent", "expected"), [("scores", X, 2 * X + 1), ("lookup", [4, 2], [4, 2])])
def test_a_body_of_bare_bytes(server, model, sent, expected):
    reply = server.request("POST", f"/v2/models/{model}/infer", np.array(sent).tobytes(), {LENGTH: "0"})
    assert reply.body[int(reply.headers[LENGTH]) :] == np.float32(expected).tobytes()


def test_a_compressed_answer(server):
    reply = server.request("POST", INFER, json_request({"x": X.repeat(99, 0)}), {"Accept-Encoding": "gzip"})
    assert json.loads(gzip.decompress(reply.body))["outputs"][0]["data"] == [3, 9, 5, 7] * 99


BINARY = body(data=None, parameters={"binary_data_size": 16})
MALFORMED = {
    "empty": (b"", {}, 400, "'inputs' is missing"),
    "the v1 protocol": ({"instances": [[1]]}, {}, 400, "found only 'instances'"),
    "trailing comma": (b'{"inputs": [],\n}', {}, 400, "line 2"),
    "single quotes": (b"{'inputs': []}", {}, 400, "double quotes"),
    "not text": (b'{"id": "\xff"}', {}, 400, "utf-8"),
    "an array": ([1], {}, 400, "must be an object"),
    "deep JSON": (b"[" * 200_000, {}, 400, "nested too deeply"),
    "deep data": (GOOD.replace(b"1.0", b"[" * 200 + b"1" + b"]" * 200), {}, 400, "input 'x'"),
    "no shape": (body(shape=None), {}, 400, "input 'x': 'shape' is missing"),
    "no data": (body(data=None), {}, 400, "no data"),
    "shape of text": (body(shape=["1", "4"]), {}, 400, "whole numbers"),
    "shape with a fraction": (body(shape=[1.5, 4]), {}, 400, "got [1.5, 4]"),
    "negative size": (body(shape=[-1, 4]), {}, 400, "negative"),
    "overflowing size": (body(shape=[1 << 62, 4]), {}, 400, "overflows"),
    "size beyond 64 bits": (body(shape=[10**400, 4]), {}, 400, "64 bits"),
    "too few elements": (body(data=[1, 2, 3]), {}, 400, "needs 4 elements, got 3"),
    "ragged": (body(shape=[2, 4], data=[[1, 2, 3], [4, 5, 6, 7, 8]]), {}, 400, "differ in length"),
    "transposed": (body(shape=[2, 4], data=[[1, 2]] * 4), {}, 400, "nested as [4, 2]"),
    "number in quotes": (body(data=["1", 4, 2, 3]), {}, 400, '"1" is not a FP32'),
    "out of range": (body(data=[1e39, 4, 2, 3]), {}, 400, "range of FP32"),
    "NumPy's name of the type": (body(datatype="float32"), {}, 400, "expected datatype FP32"),
    "repeated input": ({"inputs": body()["inputs"] * 2}, {}, 400, "given twice"),
    "outputs as names": (body() | {"outputs": ["y"]}, {}, 400, "outputs: each must be an object"),
    "binary cut off": (*framed(BINARY, bytes(15)), 400, "15 bytes are left"),
    "binary to spare": (*framed(BINARY, bytes(17)), 400, "1 bytes follow"),
    "negative binary size": (*framed(body(data=None, parameters={"binary_data_size": -1})), 400, "binary_data_size"),
    "header past the body": (GOOD, {LENGTH: "99999"}, 400, "the body has"),
    "negative header": (GOOD, {LENGTH: "-1"}, 400, "whole number"),
    "large JSON": (GOOD + b" " * (1 << 20), {}, 413, "max_json_bytes"),
    "large Content-Length": (None, {"Content-Length": str(1 << 40)}, 413, "max_message_bytes"),
    "gzip bomb": (gzip.compress(bytes(16 << 20), 1), {"Content-Encoding": "gzip"}, 413, "max_message_bytes"),
    "not gzip": (GOOD, {"Content-Encoding": "gzip"}, 400, "not gzip"),
    "gzip cut off": (gzip.compress(GOOD)[:-4], {"Content-Encoding": "gzip"}, 400, "cut off"),
    "unknown encoding": (GOOD, {"Content-Encoding": "br"}, 501, "'br'"),
}


@pytest.mark.parametrize(("data", "headers", "code", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_request_fails_alone(server, data, headers, code, cause):
    assert_refused(server.request("POST", INFER, data, headers), code, cause)
    assert server.request("POST", INFER, GOOD).status == 200


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_null_is_a_missing_value(server, datatype):
    fields = body(name=datatype, datatype=datatype, shape=[2], data=[None, 2])
    fields["outputs"] = [{"name": f"{datatype}_out"}]
    (output,) = server.request("POST", "/v2/models/identities/infer", fields).json()["outputs"]
    np.testing.assert_array_equal(output["data"], [np.nan, 2])


@pytest.mark.parametrize(
    ("datatype", "value"),
    [("INT8", 128), ("UINT64", -1), ("INT32", 1.5), ("BOOL", 2), ("INT64", None), ("BOOL", None), ("BYTES", None)],
)
def test_a_number_is_never_changed_to_fit(server, datatype, value):
    fields = body(name=datatype, datatype=datatype, shape=[1], data=[value])
    assert_refused(server.request("POST", "/v2/models/identities/infer", fields), 400, datatype)


@pytest.mark.parametrize("route", ["models/{}/infer", "repository/models/{}/load", "repository/models/{}/unload"])
def test_a_name_has_no_path_parts(server, route):
    assert_refused(server.request("POST", "/v2/" + route.format("..%2Faffine"), GOOD), 400, "path parts")


def test_the_compatibility_check(server):
    def check(data):
        return server.request("POST", "/v2/foxfire/check", data)

    report = check(models.quantizer().SerializeToString()).json()
    assert report["status"] in ("SUCCESS", "FALLBACK") and not report["batchable"]
    assert "DynamicQuantizeLinear" in report["batching_reason"]
    report = check(parse_model("g (float x) => (float y) { y = test.Odd(x) }").SerializeToString()).json()
    assert (report["status"], report["nodes"][0]["support"]) == ("UNSUPPORTED_OPERATOR", "unsupported")
    assert_refused(check(b"<html>Not found</html>"), 400, "HTML")


def test_too_long_a_file_name_has_tritons_answer_and_is_no_server_fault(server, name):
    key = "file:" + "A" * 256
    reply = server.request("POST", f"/v2/repository/models/{name}/load", {"parameters": {key: "YQ=="}})
    assert_refused(reply, 500, "failed to poll from model repository", "255")
    assert [each["level"] for each in server.events("request failed") if "failed to poll" in each["error"]] == ["debug"]


def test_upload_and_unload(server, name):
    def post(action, **values):
        return server.request("POST", f"/v2/repository/models/{name}/{action}", {"parameters": values})

    data = base64.b64encode(models.affine(5).SerializeToString()).decode()
    assert_refused(post("load", **{"file:../1/model.onnx": data}), 400, "file:VERSION/model.onnx")
    assert_refused(post("load", **{"file:1/model.onnx": "?"}), 400, "base64")
    assert post("load", config='{"max_batch_size": 2}', **{"file:3/model.onnx": data}).status == 200
    assert {"name": name, "version": "3", "state": "READY"} in server.request("POST", "/v2/repository/index").json()
    assert server.request("POST", f"/v2/models/{name}/infer", GOOD).json()["outputs"][0]["data"] == [7, 13, 9, 11]
    assert post("unload", unload_dependents=False).status == 200
    assert server.request("GET", f"/v2/models/{name}/ready").status == 503


@pytest.mark.parametrize("token", [{}, {"Authorization": "x"}, {"Authorization": "Bearer made-up"}])
def test_a_web_page_cannot_unload_a_model(server, token):
    reply = server.request("POST", "/v2/repository/models/affine/unload", headers={"Origin": "null", **token})
    assert_refused(reply, 403, "web page")


def test_a_foreign_host_gets_only_the_probes(server):
    foreign = {"Host": "page.example:8000"}
    assert_refused(server.request("POST", INFER, GOOD, foreign), 403, "page.example", "--allowed-host")
    assert server.request("GET", "/metrics", headers=foreign).status == 403
    assert server.request("GET", "/v2/health/ready", headers=foreign).status == 200


def test_long_headers_from_a_gateway(server, stub):
    long = {"x-access-token": "a" * 60_000, "cookie": "b" * 20_000}
    assert server.request("POST", INFER, GOOD, long).status == 200
    assert stub.call("ServerMetadata", list(long.items())).name == "foxfire"


ROWS = np.arange(60_000, dtype=np.float32).reshape(-1, 4)
LONG_DATA = {"flat": ROWS.ravel(), "in rows": ROWS, "in one row": ROWS.reshape(1, -1)}


@pytest.mark.parametrize("data", LONG_DATA.values(), ids=LONG_DATA)
def test_long_json_both_ways(server, data):
    answer = server.request("POST", INFER, body(shape=ROWS.shape, data=data.tolist()) | {"id": "long"}).json()
    assert answer["id"] == "long"
    for output, expected in zip(answer["outputs"], (2 * ROWS + 1, -ROWS), strict=True):
        assert (output["shape"], output["data"]) == ([15_000, 4], expected.ravel().tolist())


LONG_FAULTS = {
    "a short last row": ([*ROWS[1:].tolist(), [1, 2, 3]], "differ in length"),
    "transposed": (ROWS.reshape(4, -1).tolist(), "nested as [4, 15000]"),
    "one too many": ([*ROWS.ravel().tolist(), 1], "got 60001"),
    "text at the end": ([*ROWS.ravel()[1:].tolist(), "1"], '"1" is not a FP32'),
    "a long list after a number": ([1, ROWS.ravel().tolist()], "differ in length"),
}


@pytest.mark.parametrize(("data", "cause"), LONG_FAULTS.values(), ids=LONG_FAULTS)
def test_faults_in_long_json(server, data, cause):
    assert_refused(server.request("POST", INFER, body(shape=ROWS.shape, data=data)), 400, cause)


def send_and_linger(server, data, missing=0):
    host, _, port = server.http.rpartition(":")
    connection = socket.create_connection((host, int(port)))
    head = f"POST {INFER} HTTP/1.1\r\nHost: {server.http}\r\nContent-Length: {len(data) + missing}\r\n\r\n"
    connection.sendall(head.encode())
    connection.sendall(data)
    return connection


def test_a_client_that_leaves_mid_upload_leaves_nothing_behind(server):
    with send_and_linger(server, GOOD, missing=1):
        wait_until(lambda: server.metric("foxfire_admitted", limit="max_request_bytes") == len(GOOD))
    wait_until(lambda: not server.metric("foxfire_admitted"))


def test_the_run_of_a_client_that_left_is_dropped(server, stub):
    before = stub.statistics("affine").execution_count
    with occupied(server, stub):
        with send_and_linger(server, GOOD):
            wait_until(lambda: server.metric("foxfire_queue_depth", model="affine"))
        wait_until(lambda: not server.metric("foxfire_queue_depth", model="affine"))
    wait_until(lambda: not server.metric("foxfire_admitted"))
    assert stub.statistics("affine").execution_count == before
