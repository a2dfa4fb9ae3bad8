"""What clients leave behind is bounded and expires, and clients that vanish cost the server nothing."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from foxfire import FoxfireError, Status
from foxfire_client import Client
from foxfire_proto.messages import pb
from tests.support.graphs import parse_model, refused
from tests.support.onnxifi import ENDLESS, Remote, counting_loop, doubling, parts_of
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow
X = [np.float32([1, 2])]
BOUNDS = ("--max-graphs=2", "--max-events=4", "--max-held-bytes=1000000", "--max-waits=1", "--max-uploads=1")


@pytest.fixture(scope="module")
def strict():
    """Nothing expires while a test runs, so only noticing that a client has left can free what it held."""
    with Server(*BOUNDS, "--max-queue=1", "--handle-seconds=3600", "--max-wait-seconds=3600") as server:
        yield server


@pytest.fixture(scope="module")
def forgetful():
    with Server(*BOUNDS, "--handle-seconds=4", "--max-wait-seconds=1") as server:
        yield server


def used_bytes(server):
    return server.metric("foxfire_device_memory_used_bytes")


def calls_in_progress(server):
    return server.metric("foxfire_admitted", limit="max_requests")


def status_of_call(call, *arguments):
    try:
        call(*arguments)
    except FoxfireError as error:
        return error.status
    return Status.SUCCESS


def test_handles_are_bounded(strict):
    with Client(strict.grpc) as client:
        graphs, events = [client.init_graph(doubling()) for _ in range(2)], [client.init_event() for _ in range(4)]
        with refused(Status.NO_SYSTEM_RESOURCES, "max_graphs is 2"):
            client.init_graph(doubling())
        with refused(Status.NO_SYSTEM_RESOURCES, "max_events is 4"):
            graphs[0].set_io_and_run(X)
        assert_array_equal(graphs[0].run(X)["y"], [2, 4], "a one-round-trip run needs no event")
        events.pop().release()
        assert_array_equal(graphs[0].set_io_and_run(X).wait().outputs["y"], [2, 4])
    assert used_bytes(strict) == 0


def test_t10_a_full_queue_refuses_at_once(strict):
    with Client(strict.grpc) as client:
        graph = client.init_graph(counting_loop())
        blocker, queued = graph.set_io_and_run(ENDLESS), graph.set_io_and_run({"steps": 3})
        for run in (graph.run, graph.set_io_and_run):
            with refused(Status.NO_DEVICE_RESOURCES, "max_queue is 1"):
                run({"steps": 3})
        blocker.cancel()
        assert queued.wait().outputs["count"] == 3


def test_the_client_releases_what_its_user_drops(strict):
    with Client(strict.grpc) as client:
        for _ in range(6):
            client.init_graph(doubling()).set_io_and_run(X)
        assert_array_equal(client.init_graph(doubling()).run(X)["y"], [2, 4])


def test_the_client_polls_when_there_are_too_many_waits(strict):
    with Client(strict.grpc) as client, ThreadPoolExecutor(3) as pool:
        fences, before = [client.init_event() for _ in range(3)], strict.metric("foxfire_errors_total")
        waits = [pool.submit(each.wait) for each in fences]
        wait_until(lambda: strict.metric("foxfire_errors_total") >= before + 2, "two refusals")
        for fence in fences:
            fence.signal()
        assert [each.result().status for each in waits] == [Status.SUCCESS] * 3


def test_unread_outputs_are_bounded(strict):
    with Client(strict.grpc) as client:
        graph = client.init_graph(parse_model("zeros (int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }"))
        first = graph.set_io_and_run([[150_000]])
        wait_until(first.done)
        with refused(Status.NO_SYSTEM_RESOURCES, "max_held_bytes is 1000000"):
            graph.set_io_and_run([[150_000]]).wait()
        assert first.wait().outputs["y"].shape == (150_000,)
        assert graph.set_io_and_run([[150_000]]).wait().outputs["y"].shape == (150_000,)
        with refused(Status.NO_SYSTEM_RESOURCES, "max_held_bytes"):
            client.init_graph(doubling()).set_io([np.zeros(300_000, np.float32)])


@contextmanager
def doomed_client(server, tmp_path, script):
    """A client process, which is killed once it has printed a line and is inside a call."""
    onnx.save(counting_loop(), tmp_path / "model.onnx")
    preamble = f"""if True:
        import pathlib, threading, numpy, foxfire_client
        client, model = foxfire_client.Client({server.grpc!r}), pathlib.Path("model.onnx").read_bytes()
    """
    command = [sys.executable, "-u", "-c", preamble + script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            wait_until(lambda: calls_in_progress(server) == 1, "the client's call")
            yield line.strip()
        finally:
            process.kill()
    wait_until(lambda: calls_in_progress(server) == 0, "the server to notice")


def test_a_client_that_vanishes_mid_upload(strict, tmp_path):
    script = """
        def weights():
            yield foxfire_client.Descriptor("steps", numpy.int64(1))
            print("sent")
            threading.Event().wait()
        client.init_graph(model, weights())"""
    with Client(strict.grpc) as client:
        with doomed_client(strict, tmp_path, script), refused(Status.NO_DEVICE_RESOURCES, "max_uploads is 1"):
            client.init_graph(doubling())
        wait_until(lambda: used_bytes(strict) == 0, "no graph to be left")
        assert_array_equal(client.init_graph(doubling()).run(X)["y"], [2, 4])


def test_a_client_that_vanishes_mid_run(strict, tmp_path):
    script = """
        graph = client.init_graph(model)
        print(graph._handle())
        graph.run({"steps": 2**62}, priority=-1)"""  # Urgent, so that it keeps the device.
    with Client(strict.grpc) as client, Remote(strict.grpc) as remote:
        graph = client.init_graph(doubling())
        with doomed_client(strict, tmp_path, script) as handle:
            wait_until(lambda: status_of_call(lambda: graph.run(X, timeout=0.2)) == Status.DEADLINE_EXCEEDED)
        assert_array_equal(graph.run(X, timeout=60)["y"], [2, 4])
        remote.release_graph(handle)


def test_a_client_that_vanishes_mid_wait(strict, tmp_path):
    script = """
        event = client.init_event()
        print(event._handle)
        event.wait()"""
    with Remote(strict.grpc) as remote:
        with doomed_client(strict, tmp_path, script) as event, refused(Status.NO_DEVICE_RESOURCES, "max_waits is 1"):
            remote.wait_event_for(event, 1)
        assert remote.wait_event_for(event, 1) is None
        remote.release_event(event)


def test_what_is_left_behind_expires_and_its_runs_stop(forgetful):
    with Remote(forgetful.grpc) as remote:
        backend = remote.init_backend("")
        graph = remote.init_graph(backend, counting_loop())
        remote.set_graph_io(graph, ENDLESS)
        handles = [backend, graph, remote.run_graph(graph), fence := remote.init_event(backend)]
        handles.append(remote.run_graph(graph, fence))
        assert used_bytes(forgetful) > 0
        wait_until(lambda: used_bytes(forgetful) == 0, "the graph to expire")
        assert remote.call("KeepAlive", pb.Handles(handles=handles[1:])).handles == handles[1:]
        with refused(Status.INVALID_GRAPH, "expired after 4 s"):
            remote.run_graph(graph)


def test_a_client_that_is_present_keeps_its_handles_and_may_wait_for_long(forgetful):
    with Client(forgetful.grpc) as client, Remote(forgetful.grpc) as remote:
        graph, fence = client.init_graph(doubling()), client.init_event()
        unread, alone = graph.set_io_and_run(X), used_bytes(forgetful)
        remote.init_graph("", counting_loop())
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(fence.wait)
            wait_until(lambda: used_bytes(forgetful) == alone, "a younger graph to expire")
            fence.signal()
        assert waiting.result().status == Status.SUCCESS
        assert_array_equal(unread.wait().outputs["y"], graph.run(X)["y"])


def test_a_stalled_upload_is_cut_off(forgetful):
    ended = threading.Event()

    def stalling():
        yield from parts_of(doubling())
        ended.wait()

    with Remote(forgetful.grpc) as remote:
        try:
            assert remote.stub.InitGraph.future(stalling(), timeout=120).code() == grpc.StatusCode.CANCELLED
        finally:
            ended.set()
        wait_until(lambda: calls_in_progress(forgetful) == 0)
        wait_until(lambda: used_bytes(forgetful) == 0, "no graph to be left", seconds=3)


def test_sigterm_wakes_waits_and_lets_accepted_runs_be_collected():
    with Server() as server, Client(server.grpc) as client, ThreadPoolExecutor(2) as pool:
        graph, fence = client.init_graph(counting_loop()), client.init_event()
        blocker, queued = graph.set_io_and_run(ENDLESS), graph.set_io_and_run({"steps": 3})
        waits = [pool.submit(each.wait, check=False) for each in (fence, queued)]
        wait_until(lambda: calls_in_progress(server) == 2)
        server.terminate()
        assert waits[0].result().status == Status.BACKEND_UNAVAILABLE
        with refused(Status.BACKEND_UNAVAILABLE, "stopping"):
            graph.run({"steps": 3})
        blocker.cancel()
        assert waits[1].result().outputs["count"] == 3
        assert server.stop() == 0
