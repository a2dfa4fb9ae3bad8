"""KServe's client, grpcurl and perf_analyzer, each in a process of its own."""

import base64
import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import foxfire
from foxfire_server.demo import MODEL
from tests.serving.wire import X


def run(program, *arguments):
    command = [Path(sys.executable).with_name(program), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_kserve(server):
    printed = run("python", Path(__file__).with_name("kserve_calls.py"), server.grpc, server.http)
    answer = {"id": "mine", "FP32": [1.5, 4], "INT64": [-7], "BYTES": ["fox", "ž"]}
    assert json.loads(printed.splitlines()[-1]) == [{"probes": [True, True, True, False], "answers": [answer] * 2}] * 2


def test_grpcurl_needs_no_proto_file(server):
    def grpcurl(*arguments, data=None):
        return run("grpcurl", "-plaintext", *(["-d", json.dumps(data)] if data else []), server.grpc, *arguments)

    assert {"foxfire.v1.Onnxifi", "inference.GRPCInferenceService"} < set(grpcurl("list").split())
    assert "rpc InitGraph" in grpcurl("describe", "foxfire.v1.Onnxifi")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert json.loads(grpcurl("foxfire.v1.Onnxifi/GetBackendIDs"))
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "contents": {"fp32_contents": X[0].tolist()}}
    message = {"model_name": "affine", "inputs": [tensor], "outputs": [{"name": "z"}]}
    reply = json.loads(grpcurl("inference.GRPCInferenceService/ModelInfer", data=message))
    assert base64.b64decode(reply["rawOutputContents"][0]) == (-X).tobytes()


def test_the_manual_checks_loads_runs_and_waits_with_grpcurl(server, tmp_path):
    page = (Path(__file__).parents[3] / "docs/onnxifi.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    shutil.copy(MODEL, tmp_path)
    command = ["bash", "-euo", "pipefail", "-c", script.replace("localhost:8001", server.grpc)]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=120)
    support, state, *logits, _, _ = printed.split()
    assert (support, state) == ('["SUPPORT_NATIVE"]', "STATE_SIGNALLED")
    (expected,) = foxfire.Session(MODEL, "interpreter").run(None, {"image": np.zeros((1, 1, 8, 8), np.float32)})
    np.testing.assert_allclose(np.float32(logits), expected[0], atol=1e-4)


@pytest.mark.parametrize(
    ("protocol", "options"),
    [("grpc", []), ("grpc", ["--streaming"]), ("http", ["-b", "2"]), ("http", ["--shared-memory", "system"])],
)
def test_perf_analyzer(server, stub, tmp_path, protocol, options):
    before, report = stub.statistics("affine").inference_stats, tmp_path / "report.csv"
    window = ("--measurement-mode", "count_windows", "--measurement-request-count", "20", "-s", "999")
    address = ("-i", protocol, "-u", getattr(server, protocol))
    run("perf_analyzer", "-m", "affine", *address, "--concurrency-range", "2", *window, "-f", report, *options)
    (row,) = csv.DictReader(report.read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    after = stub.statistics("affine").inference_stats
    assert after.success.count >= before.success.count + 60 and after.fail.count == before.fail.count
