"""The Ray Serve application, on a real cluster that examples/ray_cluster.py starts on loopback."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from foxfire import FoxfireError, Session
from foxfire_server.demo import MODEL, load_digits
from tests.support.server import PATIENCE_SECONDS, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

EXAMPLE = Path(__file__).parents[2] / "examples/ray_cluster.py"


class Cluster:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def request(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        try:
            connection.request(method, path, body and json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def replicas(self):
        return {each.pid for each in self.processes() if title(each.pid).startswith("ray::ServeReplica")}


def title(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


@pytest.fixture(scope="module")
def cluster():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-u", EXAMPLE, MODEL, str(port)]
    environment = os.environ | {"RAY_worker_niceness": "0"}  # Or the tests that run beside this one starve it.
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert any(line.startswith("Ready") for line in process.stdout)
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield Cluster(process, port)
        finally:
            process.stdin.write("\n")
            process.stdin.close()
            process.wait(PATIENCE_SECONDS)


def test_metadata_and_refusals_come_through(cluster):
    assert cluster.request("GET", "/v2/health/ready")[0] == 200
    assert json.loads(cluster.request("GET", "/v2/models/digits")[1])["inputs"][0]["shape"] == [-1, 1, 8, 8]
    status, body = cluster.request("POST", "/v2/models/letters/infer", {"inputs": []})
    assert (status, b"letters" in body) == (404, True)
    status, body = cluster.request("POST", "/v2/repository/models/digits/unload")
    assert (status, b"one replica" in body) == (403, True)


def test_the_cluster_keeps_to_loopback(cluster):
    hosts = {each.laddr.ip for process in cluster.processes() for each in process.net_connections()}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_replica_killed_under_load_is_replaced(cluster):
    images = load_digits("held_out")[0]
    (logits,) = Session(MODEL, "interpreter").run(None, {"image": images})
    answered, failed, stop = [], [], threading.Event()

    def send(row):
        while not stop.is_set():
            row = (row + 7) % len(images)
            tensor = {"name": "image", "datatype": "FP32", "shape": [1, 1, 8, 8], "data": images[row].ravel().tolist()}
            status, body = cluster.request("POST", "/v2/models/digits/infer", {"inputs": [tensor]})
            if status == 200:
                assert json.loads(body)["outputs"][0]["data"] == pytest.approx(logits[row], abs=1e-3)
                answered.append(row)
            else:
                failed.append(status)
            stop.wait(0.02)

    def answer_more(count):
        goal = len(answered) + count
        wait_until(lambda: len(answered) >= goal or any(each.done() for each in clients), "answers")

    victim, survivor = cluster.replicas()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(send, row) for row in range(4)]
        try:
            answer_more(40)
            os.kill(victim, signal.SIGKILL)
            answer_more(40)
            wait_until(lambda: cluster.replicas() - {victim, survivor}, "a new replica")
            os.kill(survivor, signal.SIGKILL)  # So that the next answers must come from a new one.
            answer_more(40)
        finally:
            stop.set()
    for each in clients:
        each.result()
    # Only requests that were inside a replica are lost: at most one for each client and kill.
    assert len(failed) <= 2 * len(clients) and all(status >= 500 for status in failed)


@pytest.mark.parametrize("arguments", [{}, {"models": "m", "replica": 2}, {"models": "m", "threads": "two"}])
def test_wrong_arguments_are_refused(arguments):
    from foxfire_server.ray_serve import app

    with pytest.raises(FoxfireError, match=r"models=PATH|whole number"):
        app(arguments)
