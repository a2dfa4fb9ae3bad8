"""Memory, threads and descriptors level off. `make soak` runs the first test with 100,000 requests."""

import collections
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from foxfire_client import Client
from tests.serving import flood, models
from tests.serving.pipelines import estate
from tests.serving.wire import Code, Stub, X, arrays_of, assert_refused, fails, json_request, request
from tests.support.graphs import parse_model
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 4000))
CLIENTS, ROUNDS, WARM_UP_ROUNDS = 4, 10, 3
WEIGHTS = np.random.default_rng(0).standard_normal((4, 256), np.float32)


def assert_level(before, after, mebibytes=16, workers=1):
    """Pools keep a thread for the most calls that they ever had at once, so a few more threads are no leak."""
    assert after.resident_bytes <= before.resident_bytes + workers * (mebibytes << 20), (before, after)
    assert after.threads <= before.threads + workers * 2 * CLIENTS, (before, after)
    assert after.descriptors <= before.descriptors + CLIENTS, (before, after)


def layer(version):
    graph = "g (float[N,4] x) => (float[N,256] y) { p = MatMul(x, w) r = Relu(p) y = Add(r, offset) }"
    return parse_model(graph, w=WEIGHTS, offset=np.float32(version)).SerializeToString()


def check_layer(x, y, version):
    np.testing.assert_allclose(y, np.maximum(x @ WEIGHTS, 0) + int(version), atol=1e-4)


class Mixer:
    """One client, with a method for each kind of request."""

    def __init__(self, server, stub, client, seed):
        self.server, self.stub, self.client, self.rng = server, stub, client, random.Random(seed)
        self.sequence_id = seed + 1

    def rows(self, most=40):
        return X.repeat(self.rng.randint(1, most), 0) * np.float32(self.rng.uniform(-1, 1))

    def unary(self):
        response = self.stub.send(request("layer", {"x": (x := self.rows())}))
        check_layer(x, arrays_of(response)["y"], response.model_version)

    def stream(self):
        (reply,) = self.stub.stream(iter([request("layer", {"x": (x := self.rows())})]))
        check_layer(x, arrays_of(reply.infer_response)["y"], reply.infer_response.model_version)

    def rest(self):
        answer = self.server.request("POST", "/v2/models/layer/infer", json_request({"x": (x := self.rows(2))})).json()
        check_layer(x, np.reshape(answer["outputs"][0]["data"], (-1, 256)), answer["model_version"])

    def onnxifi(self):
        event = self.client.model("affine").set_io_and_run({"x": (x := self.rows())}, trace=True)
        assert np.array_equal(event.wait(timeout=60).outputs["z"], -x)

    def long(self):
        """Hundreds of times the work of the others, which go on beside it."""
        x = flood.row(self.rng.randint(1, 1000))
        np.testing.assert_allclose(self.stub.infer("heavy", {"x": x})["y"], x, rtol=1e-4)

    def sequence(self):
        """Begun by itself, and ended on a stream."""
        digits = [self.rng.randint(1, 9) for _ in range(3)]
        marks = [{"sequence_start": True}, {}, {"sequence_end": True}]
        first, *rest = (
            request("digits", {"digit": [[digit]]}, sequence_id=self.sequence_id, **mark)
            for digit, mark in zip(digits, marks, strict=True)
        )
        self.stub.send(first)
        *_, last = self.stub.stream(iter(rest))
        assert arrays_of(last.infer_response)["number"].item() == int("".join(map(str, digits)))

    def malformed(self):
        with fails(Code.INVALID_ARGUMENT):
            self.stub.infer("lookup", {"i": [self.rng.randint(5, 1000)]})

    def malformed_rest(self):
        assert_refused(self.server.request("POST", "/v2/models/layer/infer", b"{" * 1000), 400)

    def abandoned(self):
        self.stub.send.future(request("layer", {"x": self.rows()})).cancel()

    def reload(self):
        version = self.rng.randint(1, 2)
        self.stub.load("layer", **{f"file:{version}/model.onnx": layer(version)})


@pytest.mark.parametrize("workers", [1, 2])
def test_mixed_requests_with_reloads(repository, tmp_path, workers):
    shares = {"unary": 45, "stream": 12, "rest": 15, "onnxifi": 10, "malformed": 5, "malformed_rest": 4}
    shares |= {"abandoned": 3.5, "reload": 0.5, "long": 1, "sequence": 4}

    def work(seed):
        with Stub(server.grpc) as stub, Client(server.grpc) as client:
            mixer = Mixer(server, stub, client, seed)
            kinds = mixer.rng.choices(list(shares), list(shares.values()), k=REQUESTS // ROUNDS // CLIENTS)
            for kind in kinds:
                getattr(mixer, kind)()
        return collections.Counter(kinds)

    paths = (repository / "affine.onnx", repository / "lookup.onnx", flood.save_model(tmp_path))
    digits = models.save_folder(tmp_path / "digits", {1: estate.digits()}, estate.digits_config())
    with Server(*paths, digits, "--allow-uploads", "--workers", workers) as server, ThreadPoolExecutor(CLIENTS) as pool:
        with Stub(server.grpc) as stub:
            stub.load("layer", **{"file:1/model.onnx": layer(1)})
        done, usages, start = collections.Counter(), [], time.monotonic()
        for first in range(0, ROUNDS * CLIENTS, CLIENTS):
            done = sum(pool.map(work, range(first, first + CLIENTS)), done)
            wait_until(lambda: not server.metric("foxfire_admitted"))
            usages.append(server.usage())
            print(f"{done.total()} requests, {done['reload']} reloads, {time.monotonic() - start:.0f} s: {usages[-1]}")
        assert_level(usages[WARM_UP_ROUNDS - 1], usages[-1], workers=workers)
        assert not server.events("worker ended")
        assert done.keys() == shares.keys() and not server.metric("foxfire_errors_total", status="INTERNAL_ERROR")


def test_loading_and_unloading_gives_all_back(server, stub, name):
    upload = {"file:1/model.onnx": models.heavy(width=1024, depth=1).SerializeToString()}  # 4 MiB of weights.
    usages, accounted = [], server.metric("foxfire_device_memory_used_bytes")
    for _ in range(50):
        stub.load(name, **upload)
        assert np.allclose(stub.infer(name, {"x": np.ones((1, 1024), np.float32)})["y"], 1)
        stub.call("RepositoryModelUnload", model_name=name)
        usages.append(server.usage())
    assert_level(usages[14], usages[-1], mebibytes=40)  # Keeping the weights would take 140.
    assert server.metric("foxfire_device_memory_used_bytes") <= accounted


def test_many_shapes_do_not_pile_up(server, stub):
    usages, counts = [], list(range(1, 2001))
    random.Random(0).shuffle(counts)
    for count in counts:
        assert stub.infer("affine", {"x": X.repeat(count, 0)}, ["z"])["z"].sum() == -10 * count
        usages.append(server.usage())
    assert_level(usages[600], usages[-1], mebibytes=8)


def test_models_share_the_compute_threads(tmp_path):
    path = models.save(models.heavy(), tmp_path / "heavy.onnx")
    with Server(path, "--threads", 2, "--allow-uploads") as server, Stub(server.grpc) as stub:
        counts = []
        for index in range(12):
            stub.load(f"copy{index}", **{"file:1/model.onnx": path.read_bytes()})
            stub.infer(f"copy{index}", {"x": np.ones((1, 512), np.float32)})
            counts.append(server.usage().threads)
        assert counts[-1] <= counts[0] + 4  # A pool for each model would add 11; gRPC's own may add a few.
