"""Starting and stopping `foxfire serve`."""

import json
import os
import queue
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foxfire import Status
from foxfire_server.cli import main, serve
from foxfire_server.repository import hub
from tests.serving import models
from tests.serving.wire import Code, Stub, X, arrays_of, assert_refused, fails, json_request, occupied, request
from tests.support.graphs import refused
from tests.support.server import Server, wait_until


def test_every_option_is_a_variable():
    options = [each for each in serve.command.params if each.name != "as_json"]
    own = [each for each in options if not getattr(each, "hidden", False) and each.name != "metrics_port"]
    assert all(each.envvar == f"FOXFIRE_{each.name.upper()}" for each in own)
    defaults = {each.name: each.default for each in options}
    assert [defaults[each] for each in ("host", "grpc_port", "http_port")] == ["127.0.0.1", 8001, 8000]


@pytest.mark.parametrize("option", ["--grpc-port=65536", "--threads=0", "--watch=nan", "--log-format=xml"])
def test_a_wrong_option_exits_with_two(option):
    result = CliRunner().invoke(main, ["serve", option])
    assert result.exit_code == 2 and option.partition("=")[0] in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["--grpc-port", "--http-port", "no file or folder", "HTML"])
def test_a_start_that_cannot_serve_exits_with_the_cause(server, repository, fault):
    arguments = {
        "--grpc-port": ["--grpc-port", server.grpc.rpartition(":")[2]],
        "--http-port": ["--http-port", server.http.rpartition(":")[2]],
        "no file or folder": [repository / "absent.onnx"],
        "HTML": [repository / "broken.onnx"],
    }[fault]
    command = [sys.executable, "-m", "foxfire_server.cli", "serve", "--grpc-port=0", "--http-port=0", "--json"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=180)
    assert result.returncode == 1 and fault in json.loads(result.stdout)["message"]
    assert fault in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_the_life_of_a_server(tmp_path):
    """Unready, ready, following the disk, full, and stopping with work in hand."""
    folder, slow = tmp_path / "models", tmp_path / "models" / "affine"
    models.save(models.spin(), folder / "spin.onnx")
    models.save_folder(slow, {1: models.affine()}, 'output { name: "y" label_filename: "labels" }')
    os.mkfifo(slow / "labels")  # The load waits until the test writes to it.
    options = ("--watch", 0.05, "--max-requests", 4, "--verify")
    with Server(folder, tmp_path / "absent.onnx", *options, ready=False) as server, Stub(server.grpc) as stub:
        states = health_pb2_grpc.HealthStub(stub.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert stub.call("ServerLive").live and not stub.call("ServerReady").ready
        assert server.request("GET", "/v2/health/ready").status == 503
        with fails(Code.UNAVAILABLE, "loading"):
            stub.infer("affine", {"x": X})
        (slow / "labels").write_text("north")
        assert next(states).status == health_pb2.HealthCheckResponse.SERVING
        assert "absent.onnx" in server.events("load failed")[0]["error"] and len(server.events("verified")) == 2

        models.save(models.affine(7), folder / "late.onnx")
        wait_until(lambda: stub.call("ModelReady", name="late").ready)

        lines = queue.SimpleQueue()
        with occupied(server, stub):
            stream = stub.stream(iter(lines.get, None))
            lines.put(request("late", {"x": X}))
            calls = [stub.send.future(request("late", {"x": X})) for _ in range(2)]
            wait_until(lambda: server.metric("foxfire_queue_depth", model="late") == 3)
            with fails(Code.UNAVAILABLE, "max_requests is 4"):
                stub.infer("late", {"x": X})
            assert_refused(server.request("POST", "/v2/models/late/infer", json_request({"x": X})), 503, "max_requests")
            assert stub.call("ServerReady").ready and server.request("GET", "/v2/health/ready").status == 200

            server.terminate()
            assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert server.request("GET", "/v2/health/ready").status == 503
        for response in (next(stream).infer_response, *(call.result() for call in calls)):
            assert np.array_equal(arrays_of(response)["y"], 2 * X + 7)
        with fails(Code.UNAVAILABLE, "stopping"):
            next(stream)
        lines.put(None)
        assert not list(states)
        assert server.stop() == 0 and not server.events("requests cut off")


@pytest.mark.slow
def test_the_drain_serves_and_the_grace_ends(repository):
    paths = (repository / "spin.onnx", repository / "affine.onnx")
    options = ("--drain-seconds", 3, "--grace-seconds", 0.2)
    with Server(*paths, *options) as server, Stub(server.grpc) as stub, occupied(server, stub) as endless:
        server.terminate()
        wait_until(lambda: not stub.call("ServerReady").ready)
        assert stub.call("ModelMetadata", name="affine").name == "affine"
        assert server.stop() == 0 and endless.code() in (Code.UNAVAILABLE, Code.CANCELLED)
        assert server.events("requests cut off")[0]["count"] == 1


def test_only_loopback_is_bound_by_default(server):
    sockets = {os.readlink(each) for each in Path(f"/proc/{server.pid}/fd").iterdir() if each.exists()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    bound = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert len(bound) == 2 and all(each.endswith(socket.inet_aton("127.0.0.1")[::-1].hex().upper()) for each in bound)


@pytest.fixture
def cached_hub(tmp_path, monkeypatch):
    """A Hugging Face cache that holds one repository, and no way out to the hub."""
    repository, commit = tmp_path / "models--owner--tiny", "0" * 40
    for file in ("onnx/model.onnx", "onnx/model.onnx_data", "onnx/small.onnx"):
        models.save(models.affine(), repository / "snapshots" / commit / file)
    models.save(commit.encode(), repository / "refs" / "main")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_hub_addresses(cached_hub):
    for address, name, file in (("", "tiny", "model.onnx"), ("@main/onnx/small.onnx", "tiny-small", "small.onnx")):
        root = hub.download(f"hf://owner/tiny{address}")
        assert (root.name, root.path.name) == (name, file)
    with refused(Status.INVALID_NAME, "no file 'big.onnx'", "onnx/small.onnx"):
        hub.download("hf://owner/tiny/big.onnx")
    with refused(Status.INVALID_NAME, "OWNER/REPO"):
        hub.download("hf://tiny")
    with refused(Status.INVALID_MODEL, "hf://owner/other"):
        hub.download("hf://owner/other")


@pytest.mark.models
def test_a_model_from_the_hub():
    ids = np.array([[101, 7592, 102]])
    with Server("hf://Xenova/all-MiniLM-L6-v2") as server, Stub(server.grpc) as stub:
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        assert stub.infer("all-MiniLM-L6-v2", feed)["last_hidden_state"].shape == (1, 3, 384)
