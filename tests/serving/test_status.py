"""The status page as text, and the description of the routes. clients/test_browser.py has the page in a browser."""

import html
import json
import re
import subprocess

import jsonschema
import pytest

from foxfire_server.door import recent
from foxfire_server.status import openapi
from tests.serving import models
from tests.support.graphs import parse_model
from tests.support.server import Server, wait_until

ROW = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
SECOND = 10**9


def section_of(server, name):
    page = server.request("GET", "/").body.decode()
    return re.search(f'<section id="model {name} .*?</section>', page, re.S)[0]


def loaded(server, repository, name, model):
    models.save(model, repository / f"{name}.onnx")
    assert server.request("POST", f"/v2/repository/models/{name}/load").status == 200


def test_a_model_is_shown_with_its_state_and_why_it_failed(server):
    assert "Unavailable" in section_of(server, "broken")
    assert "HTML" in section_of(server, "broken")
    assert "<td>x</td><td>FP32</td><td>[?, 4]</td>" in section_of(server, "affine")
    assert "<td>3</td><td>native</td>" in section_of(server, "affine")
    assert "emulated ZipMap" in section_of(server, "zipmap")
    states = {name: server.metric("foxfire_model_state", model=name, state="READY") for name in ("affine", "broken")}
    assert states == {"affine": 1, "broken": 0}
    assert server.metric("foxfire_model_state", model="broken", state="UNAVAILABLE") == 1


@pytest.mark.parametrize("width", [3, 1000])
def test_the_request_to_copy_runs_as_it_stands(server, repository, name, width):
    model = parse_model(f"g (float[N,{width}] x) => (float[N,{width}] y) {{ y = Exp(x) }}")
    model.graph.input[0].name = model.graph.node[0].input[0] = 'it\'s "$(x)"\nEND\n'
    loaded(server, repository, name, model)
    command = html.unescape(re.search("<pre>(.*)</pre>", section_of(server, name), re.S)[1])
    printed = subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout
    assert json.loads(printed)["outputs"][0]["data"] == [1] * width


def test_a_slow_request_has_its_id_and_a_trace(server, repository, name):
    loaded(server, repository, name, models.affine())
    assert server.request("POST", f"/v2/models/{name}/infer", ROW | {"id": "<b>mine"}).status == 200
    section = section_of(server, name)
    assert "<td>&lt;b&gt;mine</td>" in section
    events = server.request("GET", "/" + re.search('href="(status/traces/\\d+)"', section)[1]).json()["traceEvents"]
    assert {each["name"] for each in events if each["ph"] == "X"} == {"request", "decode", "queue", "compute", "encode"}
    assert events[0]["args"] == {"request_id": "<b>mine"}
    assert server.request("GET", "/status/traces/0").status == 404


class Finished:
    request_id, trace, queued_ns, started_ns, ended_ns = "", None, 0, 0, 0


def test_the_pace_and_the_slowest_are_those_of_late():
    requests = recent.RecentRequests()
    requests.add(Finished, 0, 50 * SECOND)
    for number in range(1, 101):
        requests.add(Finished, 100 * SECOND - number * 1000, 100 * SECOND)
    assert requests.pace(101 * SECOND)[:3] == (10, 51_000, 100_000)
    assert requests.pace(111 * SECOND) is None
    slowest = [100_000, 99_000, 98_000, 97_000, 96_000]
    assert [each.total_ns for each in requests.slow(101 * SECOND)] == [50 * SECOND, *slowest]
    assert [each.total_ns for each in requests.slow(301 * SECOND)] == slowest
    assert requests.slow(361 * SECOND) == []


def test_the_rate_is_right_when_more_came_than_are_remembered():
    requests = recent.RecentRequests()
    for millisecond in range(5000):
        requests.add(Finished, 0, millisecond * 10**6)
    assert requests.pace(5 * SECOND).per_second == 1000


def test_a_token_guards_the_page_and_the_id_reaches_the_trace(tmp_path):
    model, traces = models.save(models.affine(), tmp_path / "affine.onnx"), tmp_path / "traces"
    token, rows = {"Authorization": "Bearer secret"}, {"shape": [7, 4], "data": [0] * 28}
    with Server(model, "--infer-token", "secret", "--trace-dir", traces) as server:
        for path in ("/", "/status/traces/1", "/openapi.json", "/metrics"):
            assert server.request("GET", path).status == 401
        assert server.request("GET", "/", headers=token).status == 200
        for id in ("first", "second"):
            request = {"inputs": [ROW["inputs"][0] | rows]}
            server.request("POST", "/v2/models/affine/infer", request, token | {"X-Request-Id": id})
        wait_until(lambda: any('"second"' in path.read_text() for path in traces.iterdir()))
    events = json.loads(next(traces.iterdir()).read_text())["traceEvents"]
    runs = {each["args"].get("request_id"): each for each in events if each["name"] == "run"}
    planned = [each["ts"] for each in events if each["name"] == "plan"]
    during = {id: sum(0 <= ts - run["ts"] <= run["dur"] for ts in planned) for id, run in runs.items() if id}
    assert during == {"first": 1, "second": 0}


@pytest.fixture(scope="module")
def description(server):
    return server.request("GET", "/openapi.json").json()


def operations(description):
    return [
        (method.upper(), path, each)
        for path, methods in description["paths"].items()
        for method, each in methods.items()
    ]


def test_nothing_is_described_that_is_not_served(description):
    served = {f"{method} {openapi._OPTIONAL_PARTS.sub('', path)}" for method, path, _ in operations(description)}
    assert served == set(openapi._MEANINGS)


def test_every_route_answers_as_it_is_described(server, repository, name, shared_object, description):
    def check(value, content):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": description["components"]})

    models.save(models.affine(), repository / f"{name}.onnx")
    bodies = {"infer": ROW, "register": {"key": name, "byte_size": 8}, "check": models.affine().SerializeToString()}
    refused = set()
    for method, path, operation in operations(description):
        server.request("POST", f"/v2/repository/models/{name}/load")
        body = bodies.get(path.rpartition("/")[2], {}) if method == "POST" else None
        reply = server.request(method, path.format(model=name, version=1, region=name, number=0), body)
        content = operation["responses"].get(str(reply.status), operation["responses"]["default"])["content"]
        assert reply.headers.get_content_type() in content, path
        if reply.headers.get_content_type() == "application/json":
            check(reply.json(), content)
        if reply.status == 200 and isinstance(body, dict) and "requestBody" in operation:
            check(body, operation["requestBody"]["content"])
        elif reply.status != 200:
            refused.add(path)
    assert {path for path in refused if not path.startswith(("/v1/", "/v2/cuda"))} == {"/status/traces/{number}"}
