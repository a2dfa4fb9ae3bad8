"""Workers that start, end, are replaced and stop."""

import json
import os
import queue
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from foxfire import Status
from tests.serving import models
from tests.serving.pipelines import estate
from tests.serving.wire import Code, X, arrays_of, fails, request
from tests.serving.workers.placing import client_at, is_alive, stub_at
from tests.serving.workers.test_as_one import IDS, digit, in_region, number
from tests.support.graphs import parse_model, refused
from tests.support.server import PATIENCE_SECONDS, Server, wait_until

pytestmark = pytest.mark.slow

TWO = ("--workers", 2, "--device", "interpreter")


def replace_worker(server, index, how=signal.SIGKILL):
    pid = server.worker_pids()[index]
    os.kill(pid, how)
    wait_until(lambda: server.worker_pids()[index] != pid, "a replacement")


def test_a_killed_worker_is_replaced_and_catches_up(tmp_path, shared_object, name):
    root, scratch = tmp_path / "models", tmp_path / "scratch"
    for each in ("affine", "changed", "unloaded"):
        models.save(models.affine(), root / f"{each}.onnx")
    models.save_folder(root / "digits", {1: estate.digits()}, estate.digits_config())
    scratch.mkdir()
    places = {"FOXFIRE_CACHE_DIR": scratch, "TMPDIR": scratch}
    with Server(root, *TWO, "--allow-uploads", "--allow-shared-memory", env=places) as server:
        with stub_at(server, 0) as doomed:
            doomed.load("sent", **{"file:1/model.onnx": models.affine(1234.5).SerializeToString()})
            doomed.call("RepositoryModelUnload", model_name="unloaded")
            doomed.call("LogSettings", settings={"log_verbose_level": {"uint32_param": 1}})
            doomed.call("TraceSetting", settings={"trace_rate": {"value": ["9"]}})
            shared_object.write_bytes(X.tobytes())
            doomed.call("SystemSharedMemoryRegister", name=name, key=name, byte_size=16)
            for id in IDS:
                doomed.send(digit(id, 1, sequence_start=True))
            assert doomed.statistics("digits").inference_count == len(IDS)
        shared_object.unlink()
        shared_object.write_bytes(bytes(16))  # Another object under the same key.
        models.save(models.affine(3), root / "changed.onnx")

        with client_at(server, 1) as client, stub_at(server, 1) as survivor:
            graph, pid = client.init_graph(models.affine().SerializeToString()), server.worker_pids()[0]
            os.kill(pid, signal.SIGKILL)
            while server.worker_pids()[0] == pid:
                assert np.array_equal(survivor.infer("affine", {"x": X})["z"], -X)
                assert survivor.call("ServerReady").ready
            with refused(Status.INVALID_GRAPH, "unknown graph handle", "died with its worker"):
                graph.run({"x": X})
            with stub_at(server, 0) as replacement:
                assert replacement.statistics("digits").inference_count == len(IDS)
                assert np.array_equal(replacement.infer("sent", {"x": X})["y"], 2 * X + 1234.5)
                assert np.array_equal(arrays_of(replacement.send(in_region(name)))["z"], -X)
                assert replacement.call("TraceSetting").settings["trace_rate"].value == ["9"]
                assert replacement.index() == survivor.index()
                for stub in (replacement, survivor):
                    assert np.array_equal(stub.infer("changed", {"x": X})["y"], 2 * X + 3)
                with fails(Code.UNAVAILABLE, "unloaded"):
                    replacement.infer("unloaded", {"x": X})
                assert server.events("request failed")[-1]["model"] == "unloaded"
                replies = list(replacement.stream(digit(id, 2) for id in IDS))
            outcomes = {"died with its worker" in each.error_message or number(each.infer_response) for each in replies}
            assert outcomes == {True, 12}
        assert "signal 9" in server.events("worker ended")[0]["cause"]
        written = b"".join(each.read_bytes() for each in scratch.rglob("*") if each.is_file())
        assert np.float32(1234.5).tobytes() not in written

        replace_worker(server, 1, signal.SIGTERM)
        assert server.events("worker ended")[1]["cause"] == "exit status 0"
        pids = server.worker_pids()
        server.kill()
        wait_until(lambda: not any(map(is_alive, pids)), "the workers to end with their parent")


def test_a_worker_that_cannot_come_back_makes_the_server_unready(tmp_path):
    path = models.save(models.affine(), tmp_path / "affine.onnx")
    with Server(tmp_path, *TWO) as server, stub_at(server, 1) as stub, client_at(server, 1) as client:
        models.save(b"<html>", path)
        os.kill(server.worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: not stub.call("ServerReady").ready)
        assert "worker 0 has failed 5 times" in wait_until(lambda: server.events("not ready"))[0]["reason"]
        assert np.array_equal(stub.infer("affine", {"x": X})["z"], -X)
        with refused(Status.BACKEND_UNAVAILABLE, "worker 0", "being replaced"):
            client.init_event()
        models.save(models.affine(), path)
        wait_until(lambda: stub.call("ServerReady").ready)


def test_one_drain_loses_nothing_that_was_accepted(tmp_path):
    """Each worker has requests in hand that the other is computing."""
    body = """def execute(self, requests):
        while not pathlib.Path(json.loads(requests[0].parameters())["gate"]).exists(): time.sleep(0.01)
        return [pb.InferenceResponse([pb.Tensor("y", each.inputs()[0].as_numpy())]) for each in requests]"""
    sequences = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    estate.save_python(tmp_path / "models" / "gated", body, estate.X_TO_Y + sequences)
    marks = {"sequence_start": True, "gate": str(tmp_path / "gate")}
    with Server(tmp_path / "models", *TWO, "--allow-python-models") as server:
        with stub_at(server, 0) as first, stub_at(server, 1) as second:
            calls = [
                (stub.send.future(request("gated", {"x": X + id}, sequence_id=id + offset, **marks)), id)
                for stub, offset in ((first, 0), (second, 10))
                for id in IDS
            ]
            lines = queue.SimpleQueue()
            stream = second.stream(iter(lines.get, None))
            for id in IDS:
                lines.put(request("gated", {"x": X + id}, sequence_id=id + 20, **marks))
            # Each worker computes a batch, and all the rest waits. That the last has come shows in the bytes held.
            size = sum(request("gated", {"x": X}, sequence_id=1, **marks).ByteSize() for _ in range(3 * len(IDS)))
            wait_until(lambda: server.metric("foxfire_admitted", limit="max_request_bytes") == size)
            pids = server.worker_pids()
            for pid in pids:  # As a service manager does.
                os.kill(pid, signal.SIGTERM)
            server.terminate()
            wait_until(lambda: not any(stub.call("ServerReady").ready for stub in (first, second)))
            (tmp_path / "gate").touch()
            assert all(np.array_equal(arrays_of(call.result())["y"], X + id) for call, id in calls)
            assert all(np.array_equal(arrays_of(next(stream).infer_response)["y"], X + id) for id in IDS)
            with fails(Code.UNAVAILABLE, "stopping"):
                next(stream)
            lines.put(None)
        assert server.stop() == 0 and not any(map(is_alive, pids))
        assert [each["answered"] for each in server.events("stopped")] == [3 * len(IDS)]
        assert not server.events("requests cut off") and not server.events("worker ended")


@pytest.mark.parametrize("fault", ["--grpc-port", "TLS needs both", "no file or folder"])
def test_a_start_that_fails_says_why_once(server, tmp_path, fault):
    arguments = {
        "--grpc-port": ["--grpc-port", server.grpc.rpartition(":")[2]],
        "TLS needs both": ["--tls-key", tmp_path],
        "no file or folder": [tmp_path / "absent.onnx"],
    }[fault]
    command = [sys.executable, "-m", "foxfire_server.cli", "serve", "--grpc-port=0", "--http-port=0", "--json"]
    done = subprocess.run(
        [*command, "--workers=2", *arguments], capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 1 and fault in json.loads(done.stdout)["message"]
    lines = [line for line in done.stderr.splitlines() if fault in line]
    assert len(lines) == 1 + (fault == "no file or folder") and "Traceback" not in done.stderr


def private_bytes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_"))


def test_the_weights_are_in_memory_once(tmp_path):
    weights = np.random.default_rng(0).standard_normal((4096, 8192), np.float32)  # 128 MiB.
    graph = "g (float[N,4096] x) => (float[N,8192] y) { y = MatMul(x, w) }"
    models.save(parse_model(graph, w=weights), tmp_path / "models" / "large.onnx")
    models.save(parse_model(graph.replace("8192", "8"), w=weights[:, :8]), tmp_path / "models" / "small.onnx")
    options = ("--workers", 2, "--load-model", "small")
    with Server(tmp_path / "models", *options, env={"FOXFIRE_CACHE_DIR": tmp_path / "cache"}) as server:
        before = sum(map(private_bytes, server.worker_pids()))
        with stub_at(server, 0) as first, stub_at(server, 1) as second:
            first.load("large")
            for stub in (first, second):
                y = stub.infer("large", {"x": np.eye(1, 4096, dtype=np.float32)})["y"]
                assert np.array_equal(y[0], weights[0])
        assert sum(map(private_bytes, server.worker_pids())) - before < weights.nbytes // 2
