"""Offers a server more than it can serve, and watches its health meanwhile."""

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.serving import models
from tests.serving.wire import Stub, X, arrays_of, request
from tests.support.server import wait_until

WIDTH = 1024


def save_model(folder):
    """About 3 GFLOP a request, so that ten times what a server can do is still easy to send."""
    return models.save(models.heavy(WIDTH, depth=24), folder / "heavy.onnx")


def row(number):
    return np.full((1, WIDTH), number, np.float32)


def capacity(stub, seconds=1.0):
    """Requests per second."""
    start, count = time.monotonic(), 0
    while time.monotonic() - start < seconds:
        stub.infer("heavy", {"x": row(1)})
        count += 1
    return count / (time.monotonic() - start)


@dataclass
class Flood:
    """`outcomes` counts "right", "wrong" and the names of gRPC codes. `probes` are seconds, by protocol."""

    rate: float = 0.0
    outcomes: collections.Counter = field(default_factory=collections.Counter)
    probes: dict = field(default_factory=dict)
    peak_bytes: int = 0


def flood(server, rate, seconds, connections=1, beside=None):
    """Send `rate` requests a second, without waiting for their answers.

    `beside` names a served `models.affine`, which is probed too, and must give the right answer each time.
    """
    result, over, outcomes = Flood(), threading.Event(), []

    def record(number, call):
        if call.code() != grpc.StatusCode.OK:
            outcomes.append(call.code().name)
        else:
            outcomes.append("right" if np.allclose(arrays_of(call.result())["y"], row(number), 1e-4) else "wrong")

    def probe(check):
        times = []
        while not over.wait(0.02):
            start = time.monotonic()
            assert check()
            times.append(time.monotonic() - start)
            result.peak_bytes = max(result.peak_bytes, server.usage().resident_bytes)
        return times

    with ExitStack() as stack, Stub(server.grpc) as prober, ThreadPoolExecutor(3) as pool:
        stubs = [stack.enter_context(Stub(server.grpc)) for _ in range(connections)]
        health = health_pb2_grpc.HealthStub(prober.channel)
        probes = {
            "gRPC": pool.submit(probe, lambda: health.Check(health_pb2.HealthCheckRequest()).status == 1),
            "REST": pool.submit(probe, lambda: server.request("GET", "/v2/health/ready").status == 200),
        }
        if beside:
            probes["short run"] = pool.submit(probe, lambda: np.array_equal(prober.infer(beside, {"x": X})["z"], -X))
        start, count = time.monotonic(), round(rate * seconds)
        try:
            for number in range(count):
                time.sleep(max(start + number / rate - time.monotonic(), 0))
                call = stubs[number % connections].send.future(request("heavy", {"x": row(number)}))
                call.add_done_callback(lambda call, number=number: record(number, call))
            result.rate = count / (time.monotonic() - start)
        finally:
            over.set()
        wait_until(lambda: len(outcomes) == count, "every request to end")
    result.outcomes.update(outcomes)
    result.probes = {name: each.result() for name, each in probes.items()}
    return result
