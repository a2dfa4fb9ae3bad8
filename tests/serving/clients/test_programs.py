"""KServe's client, grpcurl and perf_analyzer, each in a process of its own."""

import base64
import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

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
